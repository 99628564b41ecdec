//! The tests of the dtensor crate. One device is the oracle.

mod autograd;
mod checkpoint;
mod fused;
mod layout;
mod local;
mod masks;
mod misuse;
mod operators;
mod passes;
mod pitfalls;
mod programs;
mod random;
mod redistribute;
mod strict;
mod threads;

use fastrand::Rng;
use shardwise_dtensor::{DTensor, Layout};
use shardwise_mesh::{DeviceMesh, Launch, MeshShape, World};
use shardwise_tensor::{DType, Result, Tensor};

/// Runs `body` on each rank of a mesh such as `dp=2,tp=3`.
#[track_caller]
fn on<T: Send>(mesh: &str, body: impl Fn(&DeviceMesh) -> Result<T> + Sync) -> Vec<T> {
    let shape: MeshShape = mesh.parse().unwrap();
    let launch = Launch::new(shape.size()).threads(1);
    match launch.run(|world| body(&DeviceMesh::new(&world, &shape)?)) {
        Ok(results) => results,
        Err(error) => panic!("on {mesh}: {error}"),
    }
}

/// The mesh as `rank` of a fake world sees it.
fn fake(rank: usize, mesh: &str) -> DeviceMesh {
    let shape: MeshShape = mesh.parse().unwrap();
    DeviceMesh::new(&World::fake(rank, shape.size()).unwrap(), &shape).unwrap()
}

fn vector(values: &[f32], mesh: &DeviceMesh, placements: &str) -> Result<DTensor> {
    DTensor::from_vec(values.to_vec(), [values.len()], mesh, placements)
}

/// A pending sum on a mesh of one axis, of which each rank has its term.
fn pending(terms: &[&[f32]], dtype: DType, mesh: &DeviceMesh) -> Result<DTensor> {
    let term = terms[mesh.world().rank()];
    let piece = Tensor::from_slice(term, &[term.len()])?.to_dtype(dtype)?;
    DTensor::from_local_in(&piece, &Layout::new([term.len()], mesh, "P(sum)")?)
}

/// Multiples of 1/8 from -2 to 2, so that ties occur and sums are exact.
fn eighths(shape: &[usize], rng: &mut Rng) -> Tensor {
    let values = (0..shape.iter().product()).map(|_| f32::from(rng.i8(-16..=16)) / 8.0);
    Tensor::from_vec(values.collect(), shape).unwrap()
}

fn read(tensor: &DTensor) -> Result<Vec<f32>> {
    tensor.to_dtype(DType::F32)?.to_vec()
}

fn gradient(leaf: &DTensor) -> Result<Vec<f32>> {
    read(&leaf.grad().expect("a gradient"))
}

#[track_caller]
fn assert_close(tensor: &DTensor, wanted: &[f32]) {
    approx::assert_abs_diff_eq!(&read(tensor).unwrap()[..], wanted, epsilon = 1e-4);
}

#[track_caller]
fn assert_refused<T>(result: Result<T>, words: &str) {
    let Err(error) = result else { panic!("no error, where one should say {words:?}") };
    assert!(error.to_string().contains(words), "{error:#} doesn't say {words:?}");
}
