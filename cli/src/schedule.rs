//! `shardwise schedule`: who runs which pass when.

use std::fmt;

use serde::Serialize;
use shardwise::{Action, Pipeline, Result, Timetable};

use crate::global::Global;
use crate::parallelism::Stages;

/// Draw the schedule of a pipeline
#[derive(clap::Args)]
pub struct Args {
    /// The ranks along the pp axis
    #[arg(long, value_name = "N")]
    pp: usize,
    /// The parts into which a batch is cut [default: the ranks along pp]
    #[arg(long, value_name = "N")]
    micro_batches: Option<usize>,
    #[command(flatten)]
    stages: Stages,
}

#[derive(Serialize)]
struct Report<'a> {
    ranks: Vec<&'a [Action]>,
    idle_share: f64,
    most_held: usize,
    #[serde(skip)]
    timetable: &'a Timetable,
}

pub fn run(args: Args, global: &Global) -> Result<()> {
    let pipeline =
        args.micro_batches.into_iter().fold(args.stages.pipeline(), Pipeline::micro_batches);
    let timetable = &pipeline.timetable(args.pp)?;
    global.print(&Report {
        ranks: (0..args.pp).map(|rank| timetable.actions(rank)).collect(),
        idle_share: timetable.idle_share(),
        most_held: (0..args.pp).map(|rank| timetable.most_held(rank)).max().unwrap_or(0),
        timetable,
    })
}

impl fmt::Display for Report<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { timetable, idle_share, most_held, .. } = self;
        write!(
            f,
            "{timetable}\n\nWith equal stages, ranks wait for {:.1}% of a step, and hold the activations of \
             up to {most_held} passes.",
            100.0 * idle_share
        )
    }
}
