//! `shardwise estimate`

use std::fmt;
use std::path::PathBuf;

use bytesize::ByteSize;
use indicatif::HumanCount;
use itertools::Itertools;
use serde::Serialize;
use shardwise::models::{Cost, Estimate, Footprint, Hardware, Parallelism, Ranking};
use shardwise::{DType, MeshShape, Result};

use crate::global::Global;
use crate::hub::{self, DEFAULT_MODEL};
use crate::parallelism::Step;

/// Dry-run a model on a mesh of any size: memory, collectives, bytes and FLOPs
#[derive(clap::Args)]
pub struct Args {
    /// A config.json, a folder that has one, or a hub id; no weights are read
    #[arg(long, value_name = "CONFIG|DIR|ID", default_value = DEFAULT_MODEL)]
    model: PathBuf,
    /// The branch, tag or commit of a model on the hub [default: main]
    #[arg(long, value_name = "REV")]
    revision: Option<String>,
    /// The ranks, on axes among pp, dp, fsdp, ep, cp, tp and tp2
    #[arg(long, default_value = "tp=1", conflicts_with = "ranks")]
    mesh: MeshShape,
    /// In place of a mesh: rank the meshes of this many ranks
    #[arg(long, value_name = "N", requires = "memory")]
    ranks: Option<usize>,
    /// What each of those ranks may hold, such as 80GiB
    #[arg(long, value_name = "SIZE", requires = "ranks", conflicts_with = "mesh")]
    memory: Option<ByteSize>,
    /// The rows of the whole batch
    #[arg(long, value_name = "B")]
    batch: usize,
    /// The tokens in a row, or in a prompt
    #[arg(long, value_name = "L")]
    seq_len: usize,
    /// Estimate generating this many tokens, rather than a training step
    #[arg(long, value_name = "N", conflicts_with_all = ["recompute", "micro_batches", "reduce_once"])]
    max_new_tokens: Option<usize>,
    /// The dtype of the weights
    #[arg(long, default_value = "f32")]
    dtype: DType,
    #[command(flatten)]
    step: Step,
    #[command(flatten)]
    rates: Rates,
}

#[derive(clap::Args)]
#[command(next_help_heading = "The model of time")]
struct Rates {
    /// What a rank sustains, in TFLOP/s
    #[arg(long, default_value_t = Hardware::default().flops_per_s / 1e12)]
    tflops: f64,
    /// How fast a rank reads its memory
    #[arg(long, value_name = "GB/S", default_value_t = Hardware::default().memory_bytes_per_s / 1e9)]
    memory_bandwidth: f64,
    /// How many consecutive ranks share a host
    #[arg(long, value_name = "N", default_value_t = Hardware::default().ranks_per_host)]
    ranks_per_host: usize,
    /// What a rank receives within its host
    #[arg(long, value_name = "GB/S", default_value_t = Hardware::default().host_bytes_per_s / 1e9)]
    host_bandwidth: f64,
    /// What a rank receives across hosts
    #[arg(long, value_name = "GB/S", default_value_t = Hardware::default().network_bytes_per_s / 1e9)]
    network_bandwidth: f64,
    /// The latency of one hop
    #[arg(long, value_name = "MICROSECONDS", default_value_t = Hardware::default().latency_s * 1e6)]
    latency: f64,
}

impl Rates {
    fn hardware(&self) -> Hardware {
        let mut hardware = Hardware::default();
        hardware.flops_per_s = self.tflops * 1e12;
        hardware.memory_bytes_per_s = self.memory_bandwidth * 1e9;
        hardware.ranks_per_host = self.ranks_per_host;
        hardware.host_bytes_per_s = self.host_bandwidth * 1e9;
        hardware.network_bytes_per_s = self.network_bandwidth * 1e9;
        hardware.latency_s = self.latency / 1e6;
        hardware
    }
}

pub fn run(args: Args, global: &Global) -> Result<()> {
    let config = hub::source(&args.model, args.revision.as_deref())?.config()?;
    let hardware = args.rates.hardware();
    let (estimate, parallelism) = match args.max_new_tokens {
        Some(new) => {
            (Estimate::generation(args.batch, args.seq_len, new), Parallelism::inference())
        }
        None => (Estimate::training(args.batch, args.seq_len), Parallelism::training()),
    };
    let parallelism = args.step.applied_to(parallelism);
    let estimate = estimate.dtype(args.dtype).parallelism(parallelism).hardware(hardware.clone());
    match args.ranks.zip(args.memory) {
        Some((ranks, memory)) => {
            global.print(&Table(estimate.rank(&config, ranks, memory.0 as usize)?))
        }
        None => {
            let cost = estimate.run(&config, &Parallelism::mesh_for(&config, &args.mesh)?)?;
            global.print(&Report { cost: on_mesh_as_given(cost, args.mesh), hardware })
        }
    }
}

/// `cost` without the axis `tp2`, if that was only split off `tp`.
fn on_mesh_as_given(mut cost: Cost, mesh: MeshShape) -> Cost {
    if cost.mesh != mesh {
        for (axes, bytes) in std::mem::take(&mut cost.bytes_per_axis) {
            let axes = axes
                .split(',')
                .map(|axis| if axis == "tp2" { "tp" } else { axis })
                .dedup()
                .join(",");
            *cost.bytes_per_axis.entry(axes).or_default() += bytes;
        }
    }
    cost.mesh = mesh;
    cost
}

#[derive(Serialize)]
struct Report {
    #[serde(flatten)]
    cost: Cost,
    hardware: Hardware,
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cost = &self.cost;
        let Footprint { weights, gradients, optimizer, kv_cache, activations, .. } =
            cost.peak_bytes_by_kind;
        let kinds = [
            ("weights", weights),
            ("gradients", gradients),
            ("optimizer", optimizer),
            ("kv cache", kv_cache),
            ("activations", activations),
        ];
        let parameters = HumanCount(cost.parameters as u64);
        writeln!(
            f,
            "{parameters} parameters on {}. The fullest rank of {}, in one step:\n",
            cost.mesh,
            cost.mesh.size()
        )?;
        let mut row = |name: &str, value: String| writeln!(f, "{name:<22}{value:>12}");
        row("peak memory", size(cost.peak_bytes))?;
        for (kind, bytes) in kinds.into_iter().filter(|kind| kind.1 > 0) {
            row(&format!("  {kind}"), size(bytes))?;
        }
        row("collectives", cost.collectives_per_step.values().sum::<usize>().to_string())?;
        for (name, count) in &cost.collectives_per_step {
            row(&format!("  {name}"), count.to_string())?;
        }
        row("received", size(received(cost)))?;
        for (axes, bytes) in &cost.bytes_per_axis {
            row(&format!("  on {axes}"), size(*bytes))?;
        }
        row("FLOPs", format!("{:.3e}", cost.flops as f64))?;
        row("modelled time", time(cost))?;
        caveat(f, &self.hardware)
    }
}

#[derive(Serialize)]
struct Table(Ranking);

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Ranking { meshes, considered, hardware, .. } = &self.0;
        writeln!(
            f,
            "The quickest that fit, of {considered} meshes. The fullest rank, in one step:\n"
        )?;
        let names = meshes.iter().map(|cost| cost.mesh.to_string()).collect_vec();
        let width = names.iter().map(String::len).max().unwrap_or(0);
        let mut row =
            |[a, b, c, d, e]: [&str; 5]| writeln!(f, "{a:width$}{b:>15}{c:>13}{d:>13}{e:>13}");
        row(["mesh", "modelled time", "peak memory", "collectives", "received"])?;
        for (name, cost) in names.iter().zip(meshes) {
            let collectives = cost.collectives_per_step.values().sum::<usize>().to_string();
            row([name, &time(cost), &size(cost.peak_bytes), &collectives, &size(received(cost))])?;
        }
        caveat(f, hardware)
    }
}

fn caveat(f: &mut fmt::Formatter<'_>, hardware: &Hardware) -> fmt::Result {
    write!(f, "\nTime is a model, not a measurement. It assumes no overlap, and\n{hardware}.")
}

fn received(cost: &Cost) -> usize {
    cost.bytes_per_axis.values().copied().fold(0, usize::saturating_add)
}

fn size(bytes: usize) -> String {
    ByteSize(bytes as u64).to_string()
}

fn time(cost: &Cost) -> String {
    match cost.modelled_seconds {
        seconds @ 1.0.. => format!("{seconds:.2} s"),
        seconds => format!("{:.2} ms", seconds * 1e3),
    }
}
