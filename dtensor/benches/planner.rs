//! The time to plan a redistribution on a fake mesh of 16,384 ranks and 4 axes.
//!
//! Run it on an idle machine: `cargo bench -p shardwise-dtensor`.

use std::hint::black_box;
use std::time::{Duration, Instant};

use fastrand::Rng;
use shardwise_dtensor::testing::random_layout;
use shardwise_dtensor::{DTensor, Layout, Redistribution};
use shardwise_mesh::{DeviceMesh, FakeWorld, MeshShape};
use shardwise_tensor::{DType, Device, Result, Tensor};

const MESHES: [&str; 3] = ["a=16,b=16,c=8,d=8", "a=2,b=128,c=8,d=8", "a=2,b=2,c=2,d=2048"];
const SHAPES: [&[usize]; 4] = [&[16384, 16384], &[2048, 8191, 128], &[96, 50, 7, 1000], &[1000]];
const PAIRS: usize = 250;

fn main() -> Result<()> {
    let mut rng = Rng::with_seed(0);
    let (mut planning, mut running) = (Vec::new(), Vec::new());
    for mesh in MESHES {
        let shape: MeshShape = mesh.parse()?;
        let world = FakeWorld::new(rng.usize(..shape.size()), shape.size());
        let mesh = DeviceMesh::new(&world.device(Device::Meta).build()?, &shape)?;
        for shape in SHAPES {
            let like = Tensor::empty(shape, DType::F32, Device::Meta)?;
            for _ in 0..PAIRS {
                let from = random_layout(&like, &mesh, rng.u64(..))?;
                let to = random_layout(&like, &mesh, rng.u64(..))?;
                let x = DTensor::full_in(&from, 0, DType::F32)?;
                planning.push((
                    best_of_3(|| Redistribution::new(&from, &to))?,
                    [from.clone(), to.clone()],
                ));
                running.push((best_of_3(|| x.to_layout(&to))?, [from, to]));
            }
        }
    }
    report("planning", planning);
    report("planning, then working out this rank's every message", running);
    Ok(())
}

fn best_of_3<T>(work: impl Fn() -> Result<T>) -> Result<Duration> {
    (0..3).try_fold(Duration::MAX, |best, _| {
        let start = Instant::now();
        black_box(work()?);
        Ok(best.min(start.elapsed()))
    })
}

fn report(what: &str, mut times: Vec<(Duration, [Layout; 2])>) {
    times.sort_by_key(|(time, _)| *time);
    let (median, (worst, [from, to])) = (times[times.len() / 2].0, &times[times.len() - 1]);
    println!("{what}, {} pairs: median {median:.1?}, worst {worst:.1?}", times.len());
    println!("  the worst is {from:?} to {to}");
}
