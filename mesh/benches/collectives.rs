//! Latency and bandwidth of the collectives on threads, and what the checks cost.
//!
//! Run it on an idle machine: `cargo bench -p shardwise-mesh`.

use std::hint::black_box;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use shardwise_mesh::{Group, Handle, Launch, ReduceOp, World};
use shardwise_tensor::seam::fused;
use shardwise_tensor::{DType, Device, Reduction, Result, Tensor};

type Start = fn(&Group, &Tensor) -> Result<Handle>;

const COLLECTIVES: [(&str, Start); 5] = [
    ("all_reduce", |group, x| group.all_reduce(x, ReduceOp::Sum)),
    ("reduce_scatter", |group, x| group.reduce_scatter(x, ReduceOp::Sum)),
    ("all_gather", Group::all_gather),
    ("all_to_all", Group::all_to_all),
    ("broadcast", |group, x| group.broadcast(x, 0)),
];

const BATCHES: usize = 15;

fn main() -> Result<()> {
    println!(
        "{} cores; microseconds a call, median of {BATCHES} batches",
        std::thread::available_parallelism().map_or(1, usize::from)
    );
    checks()?;
    let sizes = [64, 4 << 10, 256 << 10, 8 << 20];
    print!("\n{:16}{:>6}", "bytes a rank", "ranks");
    sizes.iter().for_each(|bytes| print!("{bytes:>11}"));
    for (name, start) in COLLECTIVES {
        for ranks in [2, 4, 8] {
            print!("\n{name:16}{ranks:>6}");
            for bytes in sizes {
                let calls = ((8 << 20) / bytes / ranks).clamp(1, 2000 / ranks);
                let time = on_ranks(ranks, |world| {
                    let (group, x) =
                        (world.all(), Tensor::full(&[bytes / 4], 1, DType::F32, Device::Cpu)?);
                    median(calls, || start(&group, &x)?.wait())
                })?;
                print!("{time:>11.2}");
            }
        }
    }
    println!();
    Ok(())
}

/// The checks cannot be turned off, so they are measured against an all-reduce written out here
/// without them: no signature, no numbering, no handle, no deadline.
fn checks() -> Result<()> {
    let input = || Tensor::full(&[16], 1, DType::F32, Device::Cpu);
    let (arrivals, slots) = (AtomicUsize::new(0), <[[Mutex<Option<Tensor>>; 2]; 2]>::default());
    let bare = on_ranks(2, |world| {
        let (me, x) = (world.rank(), input()?);
        median(2000, || {
            // Alternate slots, since the peer may still be reading the last call's.
            let call = arrivals.load(Ordering::Acquire) / 2;
            *slots[call % 2][me].lock().unwrap() = Some(x.clone());
            arrivals.fetch_add(1, Ordering::AcqRel);
            for tries in (0..).take_while(|_| arrivals.load(Ordering::Acquire) < 2 * call + 2) {
                if tries < 1000 { std::hint::spin_loop() } else { std::thread::yield_now() }
            }
            let theirs = slots[call % 2][1 - me].lock().unwrap().take().unwrap();
            fused::combine(Reduction::Sum, &[&x, &theirs])
        })
    })?;
    let checked = on_ranks(2, |world| {
        let (group, x) = (world.all(), input()?);
        median(2000, || group.all_reduce(&x, ReduceOp::Sum)?.wait())
    })?;
    let cost = checked - bare;
    println!("a small all_reduce of 2 ranks: {bare:.2} bare, {checked:.2} checked, {cost:.2} more");
    Ok(())
}

/// The time of the slowest rank.
fn on_ranks(ranks: usize, time: impl Fn(World) -> Result<f64> + Sync) -> Result<f64> {
    Ok(Launch::new(ranks).threads(1).run(time)?.into_iter().fold(0., f64::max))
}

fn median<T>(calls: usize, call: impl Fn() -> Result<T>) -> Result<f64> {
    let mut times = [0.; BATCHES];
    for time in &mut times {
        let start = Instant::now();
        for _ in 0..calls {
            black_box(call()?);
        }
        *time = start.elapsed().as_secs_f64() * 1e6 / calls as f64;
    }
    times.sort_by(f64::total_cmp);
    Ok(times[BATCHES / 2])
}
