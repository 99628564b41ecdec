//! `shardwise estimate`

use std::fmt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use bytesize::ByteSize;
use indicatif::HumanCount;
use itertools::Itertools;
use serde::Serialize;
use shardwise::models::{Cost, Estimate, Footprint, Hardware, Parallelism, Ranking, Search};
use shardwise::{DType, MeshShape, Result, usage};

use crate::global::Global;
use crate::hub::{self, DEFAULT_MODEL};
use crate::parallelism::Step;
use crate::{output, progress};

/// Dry-run a model on a mesh of any size: memory, collectives, bytes and FLOPs
#[derive(clap::Args)]
#[command(args_override_self = true)]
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
    /// What to choose among
    #[arg(long, value_enum, default_value = "meshes", requires = "ranks", conflicts_with = "mesh")]
    search: Searched,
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

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Searched {
    /// The meshes without pp, under the options given
    Meshes,
    /// All meshes, with recomputation, micro-batches and pipelines
    All,
}

#[derive(clap::Args)]
#[command(next_help_heading = "The model of time")]
struct Rates {
    /// Sets all the rates below, for hosts of eight cards: a100, h100, h200 or b200
    #[arg(long, value_name = "NAME", default_value = "h100")]
    hardware: Hardware,
    /// What a rank sustains in products of the compute dtype, in TFLOP/s
    #[arg(long)]
    tflops: Option<f64>,
    /// The bandwidth of a rank's memory
    #[arg(long, value_name = "GB/S")]
    memory_bandwidth: Option<f64>,
    /// How many consecutive ranks share a host
    #[arg(long, value_name = "N")]
    ranks_per_host: Option<usize>,
    /// What a rank can receive within its host
    #[arg(long, value_name = "GB/S")]
    host_bandwidth: Option<f64>,
    /// What a rank's own network card can receive
    #[arg(long, value_name = "GB/S")]
    network_bandwidth: Option<f64>,
    /// The latency of one hop
    #[arg(long, value_name = "MICROSECONDS")]
    latency: Option<f64>,
}

impl Rates {
    fn hardware(&self, compute: DType) -> Hardware {
        let mut hardware = self.hardware.clone();
        let products = match compute {
            DType::F32 => &mut hardware.f32_flops_per_s,
            DType::F64 => &mut hardware.f64_flops_per_s,
            _ => &mut hardware.flops_per_s,
        };
        for (rate, given, unit) in [
            (products, self.tflops, 1e12),
            (&mut hardware.memory_bytes_per_s, self.memory_bandwidth, 1e9),
            (&mut hardware.host_bytes_per_s, self.host_bandwidth, 1e9),
            (&mut hardware.network_bytes_per_s, self.network_bandwidth, 1e9),
            (&mut hardware.latency_s, self.latency, 1e-6),
        ] {
            *rate = given.map_or(*rate, |given| given * unit);
        }
        hardware.ranks_per_host = self.ranks_per_host.unwrap_or(hardware.ranks_per_host);
        hardware
    }
}

pub fn run(args: Args, global: &Global) -> Result<()> {
    let config = hub::source(&args.model, args.revision.as_deref())?.config()?;
    let hardware = args.rates.hardware(args.step.compute_dtype.unwrap_or(args.dtype));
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
            if let Some(flag) = args.step.searched_flag().filter(|_| args.search == Searched::All) {
                return Err(usage!("--search all chooses {flag} itself; leave out one of the two"));
            }
            let search = if args.search == Searched::All { Search::All } else { Search::Meshes };
            let ranking =
                estimate.search(search).rank_with(&config, ranks, memory.0 as usize, shown())?;
            global.print(&Table::new(ranking, &args))
        }
        None => {
            let cost = estimate.run(&config, &Parallelism::mesh_for(&config, &args.mesh)?)?;
            global.print(&Report { cost: on_mesh_as_given(cost, args.mesh), hardware })
        }
    }
}

/// Shows how a search is going, once it has taken long.
fn shown() -> impl FnMut(usize, usize) {
    let (bar, mut told) = (progress::spinner(), Instant::now());
    move |run, left| {
        let line = format!(
            "searching: {run} runs so far, and {left} choices could still be among the best"
        );
        if bar.is_hidden() && told.elapsed() > Duration::from_secs(2) {
            output::note(&line);
            told = Instant::now();
        }
        bar.set_message(line);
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
        if cost.save_bytes > 0 {
            row("host copy of a save", size(cost.save_bytes))?;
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
        row("tokens/s a rank", format!("{:.0}", cost.tokens_per_s_per_rank))?;
        caveat(f, &self.hardware)
    }
}

#[derive(Serialize)]
struct Table {
    meshes: Vec<Row>,
    considered: usize,
    least_seconds: f64,
    hardware: Hardware,
}

#[derive(Serialize)]
struct Row {
    #[serde(flatten)]
    cost: Cost,
    /// The arguments of `estimate` or `train` that give this row, beside the model and the workload.
    options: Vec<String>,
}

impl Table {
    fn new(
        Ranking { meshes, considered, least_seconds, hardware, .. }: Ranking,
        args: &Args,
    ) -> Self {
        let given = &args.step;
        let dtype =
            (args.dtype != DType::F32).then(|| ["--dtype".to_owned(), args.dtype.to_string()]);
        let row = |cost: Cost| {
            let step =
                cost.choice.as_ref().map(|choice| given.with(choice, cost.mesh.axis("pp").is_ok()));
            let mesh = ["--mesh".to_owned(), cost.mesh.to_string()];
            Row {
                options: mesh
                    .into_iter()
                    .chain(dtype.iter().flatten().cloned())
                    .chain(step.as_ref().unwrap_or(given).flags())
                    .collect(),
                cost,
            }
        };
        Self { meshes: meshes.into_iter().map(row).collect(), considered, least_seconds, hardware }
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "The quickest that fit, of {} choices. The fullest rank, in one step:\n",
            self.considered
        )?;
        let mut row = |[a, b, c, d, e]: [&str; 5]| writeln!(f, "{a:>13}{b:>17}{c:>13}{d:>12}  {e}");
        row(["modelled time", "tokens/s a rank", "peak memory", "received", "options"])?;
        for Row { cost, options } in &self.meshes {
            let speed = format!("{:.0}", cost.tokens_per_s_per_rank);
            row([
                &time(cost),
                &speed,
                &size(cost.peak_bytes),
                &size(received(cost)),
                &options.join(" "),
            ])?;
        }
        let gap = self
            .meshes
            .first()
            .map_or(0.0, |best| 1.0 - self.least_seconds / best.cost.modelled_seconds);
        if gap > 0.0 {
            writeln!(
                f,
                "\nNot every choice was run. None of the others is more than {:.0}% quicker than the first.",
                (100.0 * gap).ceil()
            )?;
        }
        caveat(f, &self.hardware)
    }
}

fn caveat(f: &mut fmt::Formatter<'_>, hardware: &Hardware) -> fmt::Result {
    write!(f, "\nTime is a model, not a measurement. It assumes\n{hardware}.")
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
