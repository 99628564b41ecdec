//! `shardwise bench`: the collectives' latency and bandwidth, and the cost of a small operator.

use std::collections::BTreeMap;
use std::fmt;
use std::hint::black_box;
use std::time::Instant;

use serde::Serialize;
use shardwise::{
    DTensor, DType, Device, DeviceMesh, FakeWorld, Group, Handle, MeshShape, ReduceOp, Result,
    Tensor,
};

use crate::global::Global;

/// Each figure is the median of this many batches of calls, after one more to warm up.
const BATCHES: usize = 9;
const SIZES: [(&str, usize); 3] = [("4kib", 4 << 10), ("256kib", 256 << 10), ("16mib", 16 << 20)];

/// Measure the collectives and the dispatch of operators on this backend and device
#[derive(clap::Args)]
pub struct Args {
    /// The ranks that take part; all of them form one group
    #[arg(long, default_value = "tp=2")]
    mesh: MeshShape,
}

struct Kind {
    name: &'static str,
    start: fn(&Group, &Tensor) -> Result<Handle>,
    /// Whether the input is one rank's share of the stated size, rather than all of it.
    takes_share: bool,
    /// The traffic on a link for each byte of the stated size, given the number of ranks.
    bus_factor: fn(f64) -> f64,
}

const KINDS: [Kind; 5] = {
    const fn kind(name: &'static str, start: fn(&Group, &Tensor) -> Result<Handle>) -> Kind {
        Kind { name, start, takes_share: false, bus_factor: |n| (n - 1.0) / n }
    }
    [
        Kind {
            bus_factor: |n| 2.0 * (n - 1.0) / n,
            ..kind("all_reduce", |group, x| group.all_reduce(x, ReduceOp::Sum))
        },
        Kind { takes_share: true, ..kind("all_gather", Group::all_gather) },
        kind("reduce_scatter", |group, x| group.reduce_scatter(x, ReduceOp::Sum)),
        kind("all_to_all", Group::all_to_all),
        Kind { bus_factor: |_| 1.0, ..kind("broadcast", |group, x| group.broadcast(x, 0)) },
    ]
};

#[derive(Serialize)]
struct Report {
    backend: String,
    device: String,
    ranks: usize,
    collectives: Vec<Row>,
    /// Every time again, under a key such as `all_reduce_4kib_us`.
    #[serde(flatten)]
    times: BTreeMap<String, f64>,
}

#[derive(Serialize)]
struct Row {
    name: &'static str,
    bytes: usize,
    time_us: f64,
    algorithm_gb_per_s: f64,
    bus_gb_per_s: f64,
}

pub fn run(args: Args, global: &Global) -> Result<()> {
    let Some((mut report, device)) = global.run(&args.mesh, collectives)? else { return Ok(()) };
    report.times.extend(dispatch(device)?.map(|(name, time)| (format!("{name}_us"), time)));
    global.print(&report)
}

fn collectives(mesh: &DeviceMesh) -> Result<(Report, Device)> {
    let (world, device) = (mesh.world(), mesh.device());
    let (group, ranks) = (world.all(), world.size());
    let (mut collectives, mut times) = (Vec::new(), BTreeMap::new());
    for kind in &KINDS {
        for (label, bytes) in SIZES {
            let share = bytes.div_ceil(4 * ranks);
            let length = if kind.takes_share { share } else { share * ranks };
            let input = Tensor::full(&[length], 1, DType::F32, device)?;
            group.barrier()?.wait()?;
            let calls = if bytes > 1 << 20 { 5 } else { 100 };
            let time_us = median_us(calls, device, || (kind.start)(&group, &input)?.wait())?;
            let (name, bytes) = (kind.name, 4 * share * ranks);
            let algorithm_gb_per_s = bytes as f64 / time_us / 1e3;
            let bus_gb_per_s = algorithm_gb_per_s * (kind.bus_factor)(ranks as f64);
            collectives.push(Row { name, bytes, time_us, algorithm_gb_per_s, bus_gb_per_s });
            times.insert(format!("{name}_{label}_us"), time_us);
        }
    }
    let backend = world.backend().to_string();
    Ok((Report { backend, device: device.to_string(), ranks, collectives, times }, device))
}

/// Operators on pieces of 8 x 8, kernel included, as one rank of a fake world of 4.
fn dispatch(device: Device) -> Result<[(&'static str, f64); 2]> {
    let mesh = DeviceMesh::new(&FakeWorld::new(0, 4).device(device).build()?, [("tp", 4)])?;
    let (rows, whole) =
        (DTensor::ones([32, 8], &mesh, "S(0)")?, DTensor::ones([8, 8], &mesh, "R")?);
    Ok([
        ("add", median_us(1000, device, || rows.add(&rows))?),
        ("matmul", median_us(1000, device, || rows.matmul(&whole))?),
    ])
}

fn median_us<T>(calls: usize, device: Device, call: impl Fn() -> Result<T>) -> Result<f64> {
    let marker = Tensor::zeros(&[1], DType::F32, device)?;
    let mut times = [0.0; BATCHES + 1];
    for time in &mut times {
        let start = Instant::now();
        (0..calls).try_for_each(|_| call().map(|result| drop(black_box(result))))?;
        // A read waits for all that the device was given before it.
        marker.to_bytes()?;
        *time = start.elapsed().as_secs_f64() * 1e6 / calls as f64;
    }
    times[1..].sort_by(f64::total_cmp);
    Ok(times[1 + BATCHES / 2])
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{} ranks, {} backend, {}, f32\n", self.ranks, self.backend, self.device)?;
        writeln!(
            f,
            "{:16}{:>10}{:>12}{:>14}{:>14}",
            "", "bytes", "time (µs)", "algbw (GB/s)", "busbw (GB/s)"
        )?;
        for Row { name, bytes, time_us, algorithm_gb_per_s, bus_gb_per_s } in &self.collectives {
            writeln!(
                f,
                "{name:16}{bytes:>10}{time_us:>12.1}{algorithm_gb_per_s:>14.2}{bus_gb_per_s:>14.2}"
            )?;
        }
        let (add, matmul) = (self.times["add_us"], self.times["matmul_us"]);
        writeln!(f, "\nOn pieces of 8 x 8, add takes {add:.2} µs and matmul {matmul:.2} µs.")
    }
}
