//! One device's result, or an error that names the cause: in programs, and not only in operators.
//!
//! `borders`, `drift`, `half` and `pipelines::four` use four ranks, so `.ci/hosts` can run them under mpirun. With
//! `SHARDWISE_TEST_DEVICE=cuda` they run on GPUs.

mod borders;
mod costs;
mod drift;
mod half;
mod model;
mod pipelines;
mod programs;
mod schedules;

use shardwise::prelude::*;
use shardwise::{ErrorKind, MeshShape};

/// Runs `body` on each rank of a mesh such as `dp=2,tp=2`.
fn on<T: Send>(mesh: &str, body: impl Fn(&DeviceMesh) -> Result<T> + Sync) -> Result<Vec<T>> {
    let shape: MeshShape = mesh.parse()?;
    let device = std::env::var("SHARDWISE_TEST_DEVICE").as_deref().unwrap_or("cpu").parse()?;
    Launch::new(shape.size()).device(device).run(|world| body(&DeviceMesh::new(&world, &shape)?))
}

/// One CPU, with the axes of `mesh`.
fn alone(mesh: &DeviceMesh) -> Result<DeviceMesh> {
    DeviceMesh::new(&World::solo(), mesh.names().iter().map(|name| (name, 1)).collect::<Vec<_>>())
}

fn read(tensor: &DTensor) -> Result<Vec<f64>> {
    tensor.full_tensor()?.to_dtype(DType::F64)?.to_vec()
}

fn gradient(leaf: &DTensor) -> Result<Vec<f64>> {
    read(&leaf.grad().expect("a gradient"))
}

#[track_caller]
fn assert_mismatch<T>(outcome: Result<T>, words: &[&str]) {
    let Err(error) = outcome else { panic!("no error, where one should say {words:?}") };
    let says = words.iter().all(|words| error.message().contains(words));
    assert!(says && error.kind() == ErrorKind::Mismatch, "{words:?} is not all in {error:?}");
}

fn seeds() -> std::ops::Range<u64> {
    0..std::env::var("SHARDWISE_TEST_SAMPLES").map_or(44, |count| count.parse().unwrap())
}
