//! Random programs, in value and gradient, against one device.

use fastrand::Rng;
use itertools::Itertools;
use shardwise_dtensor::testing::{LayoutCheck, random_layout, spread};
use shardwise_dtensor::{DTensor, Generator, Keep, Placement, checkpoint, compile};
use shardwise_mesh::DeviceMesh;
use shardwise_tensor::{DType, Device, Result, Tensor};

use crate::{eighths, gradient, on, read};

/// A new value from `x`, which has at least one dim. Choices depend on shapes alone, never on
/// layouts, so a seed names one program on every mesh.
fn step(x: &DTensor, earlier: &[DTensor], rng: &mut Rng, noise: &Generator) -> Result<DTensor> {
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
        14 => x.dropout(0.25, noise),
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
    program_with(seed, inputs, &Generator::resume(seed, 0))
}

fn program_with(seed: u64, inputs: &[DTensor], noise: &Generator) -> Result<DTensor> {
    let (mut rng, mut values) = (Rng::with_seed(seed), inputs.to_vec());
    let mut last = inputs[0].clone();
    for _ in 0..8 {
        last = step(&last, &values, &mut rng, noise)?;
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

/// Runs `check` on an awkward mesh for each seed, with a way to draw two inputs in random layouts.
fn for_each_seed(check: impl Fn(u64, &dyn Fn(u64) -> Result<[DTensor; 2]>) -> Result<()> + Sync) {
    for seed in 0..100 {
        let mut rng = Rng::with_seed(seed);
        let shape = (0..rng.usize(1..4)).map(|_| rng.usize(..7)).collect_vec();
        let draw = |mesh: &DeviceMesh, input: u64, values: u64| {
            let whole = eighths(&shape, &mut Rng::with_seed(2 * values + input));
            spread(&whole, &random_layout(&whole, mesh, 2 * seed + input)?, values)
        };
        on(["a=2", "a=3", "a=5", "a=7", "a=2,b=3"][rng.usize(..5)], |mesh| {
            let inputs = |values| Ok([draw(mesh, 0, values)?, draw(mesh, 1, values)?]);
            check(seed, &inputs).map_err(|error| error.about(format!("program {seed}")))
        });
    }
}

fn bits(values: Vec<f32>) -> Vec<u32> {
    values.into_iter().map(f32::to_bits).collect()
}

#[test]
fn recomputed_programs_have_the_bits_of_their_gradients() {
    for_each_seed(|seed, inputs| {
        let run = |recomputes: bool| {
            let [a, b] = inputs(0)?.map(|x| x.to_layout(&x.layout().reduced())?.requires_grad());
            let (a, b, body) = (a?, b?, |x: &[DTensor]| program(seed, x)?.mul(x[1].sum(..)?));
            let y = if recomputes {
                checkpoint(&[&a, &b], body)
            } else {
                body(&[a.clone(), b.clone()])
            };
            y?.sum(..)?.backward()?;
            Result::<_>::Ok([bits(gradient(&a)?), bits(gradient(&b)?)])
        };
        assert_eq!(run(true)?, run(false)?, "program {seed}");
        Ok(())
    });
}

#[test]
fn replayed_programs_have_the_bits_of_eager_ones_on_other_inputs() {
    for_each_seed(|seed, inputs| {
        let dtype = [DType::F32, DType::BF16, DType::F16][seed as usize % 3];
        let step = |noise: &Generator, x: [&DTensor; 2]| {
            let [a, b] =
                x.map(|x| x.to_layout(&x.layout().reduced())?.to_dtype(dtype)?.requires_grad());
            let leaves = [a?, b?];
            let y = program_with(seed, &leaves, noise)?.mul(leaves[1].sum(..)?)?;
            y.sum(..)?.backward()?;
            let [a, b] = leaves.map(|leaf| leaf.grad().expect("a gradient"));
            Ok([y.detach(), a, b])
        };
        let (mesh, noises) =
            (inputs(0)?[0].mesh().clone(), [0; 3].map(|_| Generator::resume(seed, 0)));
        let mut exact = compile(&mesh, |(), x| step(&noises[0], x)).exact();
        // On a CPU, a chain rounds as its operators do.
        let mut fused = compile(&mesh, |(), x| step(&noises[1], x));
        for values in 0..6 {
            let given = inputs(values)?;
            let all = |outputs: [DTensor; 3]| {
                outputs.iter().map(|it| read(it).map(bits)).collect::<Result<Vec<_>>>()
            };
            let wanted = all(step(&noises[2], given.each_ref())?)?;
            assert_eq!(all(exact.run(&mut (), given.each_ref())?)?, wanted, "program {seed}");
            assert_eq!(
                all(fused.run(&mut (), given.each_ref())?)?,
                wanted,
                "program {seed}:\n{fused}"
            );
        }
        // It takes one more run if ranks with uneven shards would coalesce differently.
        assert!(
            exact.replays() == 3 && fused.replays() >= 2,
            "program {seed}: {:?}",
            exact.eager_because()
        );
        Ok(())
    });
}
