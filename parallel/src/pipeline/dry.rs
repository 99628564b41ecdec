//! Timing a step on shapes alone. Micro-batches that only repeat what earlier ones did are not run, so
//! a thousand of them take no longer than a few.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use itertools::Itertools;
use shardwise_mesh::seam::{Tally, Timeline};
use shardwise_tensor::{Result, context};

use super::schedule::{Action, Timetable};
use crate::lock;

/// What one fake rank did in a step.
#[derive(Clone, Debug, Default)]
pub struct DryStep {
    /// All of it.
    pub total: Tally,
    /// How many of its passes were run.
    pub passes_run: usize,
    /// Its schedule, if it had several micro-batches or stages.
    timetable: Option<Timetable>,
    /// The seconds before its first pass.
    before: f64,
    /// Those of each pass, by which of the rank's stages it is in, its direction and its micro-batch.
    passes: HashMap<(usize, bool, usize), f64>,
    /// Those after its last.
    after: f64,
}

/// Provided while a step is timed.
pub(super) struct DryRun {
    timeline: Arc<Timeline>,
    step: Mutex<DryStep>,
}

/// The passes of one rank in a dry run.
pub(super) struct Passes {
    run: Arc<DryRun>,
    ranks: usize,
    /// Whether each micro-batch is run.
    pub is_run: Vec<bool>,
    /// The last pass that was run, of each stage and direction.
    latest: HashMap<(usize, bool), Tally>,
}

impl DryStep {
    /// Runs `step`, which is on `timeline`, and may run one batch through a pipeline.
    pub fn of(timeline: &Arc<Timeline>, step: impl FnOnce() -> Result<()>) -> Result<Self> {
        let run = Arc::new(DryRun { timeline: timeline.clone(), step: Mutex::default() });
        let _run = context::provide::<DryRun>(run.clone());
        timeline.lap();
        step()?;
        let (last, mut step) = (timeline.lap(), std::mem::take(&mut *lock(&run.step)));
        step.total += &last;
        Ok(Self { after: last.seconds, ..step })
    }

    /// The time of a step in which the `ranks` along the axis of the stages each do this.
    pub fn seconds(ranks: &[&DryStep]) -> f64 {
        let most = |of: fn(&DryStep) -> f64| ranks.iter().map(|rank| of(rank)).fold(0.0, f64::max);
        // Without a schedule, the stages take turns.
        let Some(timetable) = &ranks[0].timetable else {
            return ranks.iter().map(|rank| rank.total.seconds + rank.total.message_seconds).sum();
        };
        let takes = |&Action { stage, is_backward, micro_batch, .. }: &Action| {
            ranks[stage % ranks.len()].passes[&(stage / ranks.len(), is_backward, micro_batch)]
        };
        let ends = timetable.ends_if(takes, most(|rank| rank.total.message_seconds));
        let ends = ends.into_iter().zip(ranks).map(|(end, rank)| end + rank.after);
        most(|rank| rank.before) + ends.fold(0.0, f64::max)
    }
}

impl Passes {
    /// `None` unless the step is a dry run. It is on the rank at `index`, and has these micro-batches.
    pub fn begin(timetable: &Timetable, index: usize, parts: &[Range<usize>]) -> Option<Self> {
        let (run, actions) = (context::provided::<DryRun>()?, timetable.actions(index));
        // By the second backward pass of its first stage, a rank has all its gradients and as many
        // micro-batches in flight as it ever will. The last one has the reductions that waited.
        let is_early = |action: &&Action| {
            (action.is_backward, action.stage, action.micro_batch) != (true, index, 1)
        };
        let early = actions
            .iter()
            .take_while(is_early)
            .map(|action| action.micro_batch)
            .fold(1, usize::max);
        let is_run = |at: usize| {
            at <= early || at + 1 == parts.len() || parts[at].len() != parts[at - 1].len()
        };

        let (before, mut step) = (run.timeline.lap(), lock(&run.step));
        (step.timetable, step.before) = (Some(timetable.clone()), before.seconds);
        step.total += &before;
        drop(step);
        let is_run = (0..parts.len()).map(is_run).collect_vec();
        Some(Self { run, ranks: timetable.ranks(), is_run, latest: HashMap::new() })
    }

    /// Runs `pass`, or counts the last one of its kind again.
    pub fn take(&mut self, action: &Action, pass: impl FnOnce() -> Result<()>) -> Result<()> {
        let (&Action { stage, is_backward, micro_batch, .. }, timeline) =
            (action, &self.run.timeline);
        let messages = timeline.lap();
        if self.is_run[micro_batch] {
            pass()?;
            self.latest.insert((stage, is_backward), timeline.lap());
        }
        let (tally, mut step) = (&self.latest[&(stage, is_backward)], lock(&self.run.step));
        step.passes.insert((stage / self.ranks, is_backward, micro_batch), tally.seconds);
        step.passes_run += usize::from(self.is_run[micro_batch]);
        step.total += tally;
        step.total += &messages;
        Ok(())
    }
}
