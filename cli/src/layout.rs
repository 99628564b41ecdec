//! `shardwise layout`: who holds what.

use std::fmt;
use std::str::FromStr;

use itertools::Itertools;
use serde::Serialize;
use shardwise::{DeviceMesh, Error, Layout, MeshShape, Result, World, ensure, usage};

use crate::global::Global;

/// The report lists each rank's runs of indices: this many in all, at most.
const MAX_RUNS: usize = 1 << 23;
/// How many ranks, and how many runs of a dim, people are shown.
const SHOWN_RANKS: usize = 32;
const SHOWN_RUNS: usize = 6;

/// Draw which rank holds which part of a tensor
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    tensor: TensorArgs,
    /// A placement for each axis, such as 'S(0),R'
    #[arg(long)]
    layout: String,
}

/// A tensor on a mesh, still without a layout.
#[derive(clap::Args)]
pub struct TensorArgs {
    /// The mesh's axes, such as dp=2,tp=2
    #[arg(long)]
    pub mesh: MeshShape,
    /// The tensor's shape, such as 8,16 or 8x16
    #[arg(long, allow_hyphen_values = true)]
    pub shape: Shape,
}

impl TensorArgs {
    /// The mesh as its first rank sees it, with nobody else there.
    pub fn fake_mesh(&self) -> Result<DeviceMesh> {
        DeviceMesh::new(&World::fake(0, self.mesh.size())?, &self.mesh)
    }
}

#[derive(Clone)]
pub struct Shape(pub Vec<usize>);

impl FromStr for Shape {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let list = text.trim().trim_start_matches(['[', '(']).trim_end_matches([']', ')']).trim();
        let size = |size: &str| {
            let size = size.trim();
            size.parse()
                .map_err(|_| usage!("{size:?} is not a size; write a shape as 8,16 or 8x16"))
        };
        list.split_terminator([',', 'x', 'X', '×']).map(size).collect::<Result<_>>().map(Self)
    }
}

#[derive(Serialize)]
struct Report {
    mesh: String,
    shape: Vec<usize>,
    layout: String,
    /// For each rank and dim, the `[start, end)` runs that it holds.
    ranks: Vec<Vec<Vec<[usize; 2]>>>,
    #[serde(skip)]
    picture: String,
}

pub fn run(args: Args, global: &Global) -> Result<()> {
    let mesh = args.tensor.fake_mesh()?;
    let layout = Layout::new(&args.tensor.shape.0, &mesh, args.layout.as_str())?;
    check_size(&layout)?;
    let held_by = |&rank: &usize| {
        let dims = layout.held_by(rank).into_iter().flatten();
        dims.map(|runs| runs.iter().map(|run| [run.start, run.end]).collect()).collect()
    };
    global.print(&Report {
        mesh: mesh.to_string(),
        shape: layout.shape().to_vec(),
        layout: layout.to_string(),
        ranks: mesh.ranks().iter().map(held_by).collect(),
        picture: layout.picture(),
    })
}

/// Refuses a layout that would take long to go through. No rank holds more than the first.
pub fn check_size(layout: &Layout) -> Result<()> {
    let runs = layout.held().iter().map(Vec::len).sum::<usize>() * layout.mesh().size();
    ensure!(runs <= MAX_RUNS, "{layout:?} has {runs} runs of indices; the limit is {MAX_RUNS}");
    Ok(())
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{:?} as {} on {}\n\n{}\n", self.shape, self.layout, self.mesh, self.picture)?;
        for (rank, dims) in self.ranks.iter().enumerate().take(SHOWN_RANKS) {
            let length = |runs: &Vec<[usize; 2]>| runs.iter().map(|[a, b]| b - a).sum::<usize>();
            let piece = dims.iter().map(length).collect_vec();
            match piece.contains(&0) {
                true => writeln!(f, "rank {rank}: {piece:?}, empty")?,
                false => writeln!(
                    f,
                    "rank {rank}: {piece:?} at [{}]",
                    dims.iter().map(show).format(", ")
                )?,
            }
        }
        match self.ranks.len().saturating_sub(SHOWN_RANKS) {
            0 => Ok(()),
            more => writeln!(f, "and {more} more ranks, which --json lists"),
        }
    }
}

fn show(runs: impl AsRef<[[usize; 2]]>) -> String {
    let runs = runs.as_ref();
    let shown = runs.iter().take(SHOWN_RUNS).map(|[start, end]| format!("{start}..{end}"));
    shown.chain((runs.len() > SHOWN_RUNS).then(|| "…".to_owned())).join(" ")
}
