//! Random programs, in value and gradient, against one device.

use fastrand::Rng;
use itertools::Itertools;
use shardwise_dtensor::testing::{LayoutCheck, random_layout};
use shardwise_dtensor::{DTensor, Generator, Keep, Placement, checkpoint};
use shardwise_tensor::{DType, Device, Result, Tensor};

use crate::eighths;

/// A new value from `x`, which has at least one dim. Choices depend on shapes alone, never on
/// layouts, so a seed names one program on every mesh.
fn step(x: &DTensor, earlier: &[DTensor], rng: &mut Rng) -> Result<DTensor> {
    let dim = rng.usize(..x.ndim()) as isize;
    let size = x.size(dim)?;
    let alike = earlier.iter().filter(|other| other.shape() == x.shape()).collect_vec();
    let other = alike[rng.usize(..alike.len())];
    match rng.usize(..20) {
        0 => x.add(other),
        1 => x.mul(other),
        2 => x.sub(x.mean(Keep(dim))?),
        3 => x.sum(Keep(dim)),
        4 => x.tanh(),
        5 => x.softmax(dim),
        6 => x.cumsum(dim),
        7 => x.transpose(dim, -1),
        8 => x.flatten(0, dim),
        9 => {
            let divisors = (1..=size).filter(|&d| size.is_multiple_of(d)).collect_vec();
            let (outer, mut shape) = (rng.choice(divisors).unwrap_or(1), x.shape().to_vec());
            shape.splice(dim as usize..=dim as usize, [outer, size / outer]);
            x.reshape(shape)
        }
        10 => {
            let start = rng.usize(..=size / 2);
            x.narrow(dim, start, (size - start).saturating_sub(rng.usize(..2)))
        }
        11 => DTensor::cat(&[x, other], dim),
        12 if x.ndim() > 1 => x.matmul(&other.transpose(-1, -2)?)?.mul(0.25),
        13 => {
            let like = Tensor::empty(x.shape(), DType::F32, Device::Meta)?;
            x.to_layout(&random_layout(&like, x.mesh(), rng.u64(..))?)
        }
        14 => x.dropout(0.25, &Generator::resume(rng.u64(..), 0)),
        15 => checkpoint(&[x, other], move |x| x[0].log_softmax(dim)?.mul(&x[1])),
        16 => x.div(other.mul(other)?.add(1)?),
        17 => x.unsqueeze(0)?.expand([&[2], x.shape()].concat()),
        18 if size > 0 => {
            let indices = (0..3).map(|_| rng.i64(0..size as i64)).collect();
            x.index_select(
                dim,
                &DTensor::from_vec(indices, [3], x.mesh(), [("a", Placement::shard(0))])?,
            )
        }
        _ => x.mul(-0.5),
    }
}

fn program(seed: u64, inputs: &[DTensor]) -> Result<DTensor> {
    let (mut rng, mut values) = (Rng::with_seed(seed), inputs.to_vec());
    let mut last = inputs[0].clone();
    for _ in 0..8 {
        last = step(&last, &values, &mut rng)?;
        values.push(last.clone());
    }
    // An earlier value is used twice, so that gradients in different layouts meet.
    last.add(values[rng.usize(..values.len())].sin()?.sum(..)?)
}

#[test]
fn random_programs_match_one_device() {
    let count = std::env::var("SHARDWISE_TEST_PROGRAMS").map_or(120, |n| n.parse().unwrap());
    let meshes: [&[usize]; 6] = [&[2], &[3], &[5], &[7], &[2, 3], &[2, 2, 2]];
    for seed in 0..count {
        let mut rng = Rng::with_seed(seed);
        let shape =
            (0..rng.usize(1..4)).map(|_| *rng.choice(&[0, 1, 2, 3, 3, 4, 4, 5, 6, 6]).unwrap());
        let shape = shape.collect_vec();
        let check = LayoutCheck::new([eighths(&shape, &mut rng), eighths(&shape, &mut rng)]);
        let check = check.meshes(&[meshes[rng.usize(..6)]]).samples(3).seed(seed).tolerance(1e-3);
        if let Err(error) = check.run(|inputs| program(seed, inputs)) {
            panic!("program {seed} on {shape:?}: {error}");
        }
    }
}
