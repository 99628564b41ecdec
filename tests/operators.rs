//! Operators that the reference programs lack, and i32: known values, every layout, shapes alone, and
//! replays.
//!
//! `SHARDWISE_TEST_DEVICE` picks the device: `cpu` (the default) or `cuda`.

use shardwise::prelude::*;
use shardwise::testing::LayoutCheck;
use shardwise::{Device, Element, FakeWorld};

fn device() -> Result<DeviceKind> {
    std::env::var("SHARDWISE_TEST_DEVICE").map_or(Ok(DeviceKind::Cpu), |name| name.parse())
}

fn on<T: Send>(ranks: usize, body: impl Fn(&DeviceMesh) -> Result<T> + Sync) -> Result<Vec<T>> {
    let launch = Launch::new(ranks).threads(1).device(device()?);
    launch.run(|world| body(&DeviceMesh::new(&world, [("tp", ranks)])?))
}

fn tensor<T: Element>(values: &[T], shape: &[usize]) -> Tensor {
    Tensor::from_slice(values, shape).unwrap()
}

fn vector<T: Element>(values: &[T]) -> Tensor {
    tensor(values, &[values.len()])
}

fn layouts(inputs: &[Tensor]) -> Result<LayoutCheck> {
    let check = LayoutCheck::new(inputs.iter().cloned()).device(device()?);
    Ok(check.meshes(&[&[3], &[5], &[7], &[2, 2]]).samples(6))
}

/// `program` gives `output` from every layout. With the gradient 1, 2, 3 and so on for that, its inputs
/// get `gradients`, unless there are none.
fn gives(
    inputs: &[Tensor],
    program: impl Fn(&[DTensor]) -> Result<DTensor> + Sync,
    output: Tensor,
    gradients: &[&[f32]],
) -> Result<()> {
    let ramp = Tensor::from_vec((1..=output.numel()).map(|i| i as f32).collect(), output.shape())?;
    let each = gradients.iter().zip(inputs).map(|(values, x)| Some(tensor(values, x.shape())));
    let backward = (!gradients.is_empty()).then(|| (ramp, each.collect()));
    layouts(inputs)?.expect(output, backward).run(program).map(|tried| assert!(tried > 0))
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T>, words: &str) {
    let error = result.unwrap_err();
    assert!(error.message().contains(words), "{error}");
}

#[test]
fn a_remainder_has_the_sign_of_the_divisor() -> Result<()> {
    let pair = [vector(&[5.5_f32, -5.5, 5.5, -5.5, 1.]), vector(&[2_f32, 2., -2., -2., 0.1])];
    // The f32 that is nearest to 0.1 is above it, and so fits into 1 only nine times.
    let gradients: [&[f32]; 2] = [&[1., 2., 3., 4., 5.], &[-2., 6., 9., -8., -45.]];
    gives(&pair, |x| x[0].remainder(&x[1]), vector(&[1.5_f32, 0.5, -0.5, -1.5, 0.1]), &gradients)?;
    let whole = [vector(&[7, -7, 6, i32::MIN])];
    gives(&whole, |x| x[0].remainder(-3), vector(&[-2, -1, 0, -2]), &[])?;
    gives(&whole, |x| x[0].remainder(4.0), vector(&[3_f32, 1., 2., 0.]), &[])?;
    let broadcast = [tensor(&[1_f32, -2.25, 3., 4.5, -5., 6.], &[3, 2]), vector(&[1.75_f32, -4.])];
    layouts(&broadcast)?.run(|x| x[0].remainder(&x[1])).map(drop)
}

#[test]
fn pointwise_operators_give_known_values_and_slopes() -> Result<()> {
    let x = [vector(&[-0.5_f32, 0., 1., 200.])];
    gives(&x, |x| x[0].floor(), vector(&[-1_f32, 0., 1., 200.]), &[&[0.; 4]])?;
    let logs = vector(&[0.5_f32, 1., 2., 201.].map(f32::ln));
    gives(&x, |x| x[0].log1p(), logs, &[&[2., 2., 1.5, 4. / 201.]])?;
    let soft = vector(&[0.474_077, 2_f32.ln(), 1.313_262, 200.]);
    gives(&x, |x| x[0].softplus(), soft, &[&[0.377_541, 1., 3. * 0.731_059, 4.]])?;
    gives(&x, |x| x[0].logical_not(), vector(&[false, true, false, false]), &[])?;
    gives(&[vector(&[true, false])], |x| x[0].logical_not(), vector(&[false, true]), &[])?;
    let large = vector(&[i64::MAX, -3]);
    gives(std::slice::from_ref(&large), |x| x[0].floor(), large.clone(), &[])
}

#[test]
fn pad_flip_and_roll_move_values_and_gradients() -> Result<()> {
    let matrix = |values: &[f32]| tensor(values, &[values.len() / 2, 2]);
    let x = [matrix(&[1., 2., 3., 4., 5., 6.])];
    let padded = matrix(&[9., 9., 1., 2., 3., 4., 5., 6., 9., 9., 9., 9.]);
    gives(&x, |x| x[0].pad(0, 1, 2, 9), padded, &[&[3., 4., 5., 6., 7., 8.]])?;
    let flipped = [5., 6., 3., 4., 1., 2.];
    gives(&x, |x| x[0].flip(0), matrix(&flipped), &[&flipped])?;
    for shift in [1, -2, 7, isize::MIN] {
        let rolled = matrix(&[5., 6., 1., 2., 3., 4.]);
        gives(&x, |x| x[0].roll(-2, shift), rolled, &[&[3., 4., 5., 6., 1., 2.]])?;
    }
    let flags = [vector(&[true, false, false])];
    let moved = vector(&[true, true, false, false]);
    gives(&flags, |x| x[0].flip(0)?.roll(0, 1)?.pad(0, 1, 0, true), moved, &[])?;
    let nothing = [matrix(&[])];
    let program = |x: &[DTensor]| x[0].flip(0)?.roll(0, 3)?.sort(0, true)?.0.pad(0, 0, 1, -1);
    gives(&nothing, program, matrix(&[-1., -1.]), &[&[]])
}

#[test]
fn sorting_is_stable_and_takes_nan_for_the_largest() -> Result<()> {
    let x = [vector(&[2_f32, f32::NAN, -1., 2., 0., -1.])];
    let rising = vector(&[-1_f32, -1., 0., 2., 2., f32::NAN]);
    gives(&x, |x| Ok(x[0].sort(0, false)?.0), rising, &[&[4., 6., 1., 5., 3., 2.]])?;
    gives(&x, |x| Ok(x[0].sort(0, false)?.1), vector(&[2_i64, 5, 4, 0, 3, 1]), &[])?;
    gives(&x, |x| Ok(x[0].sort(0, true)?.1), vector(&[1_i64, 0, 3, 4, 2, 5]), &[])?;

    let keys = Vec::from_iter((0..600).map(|i| i * i % 17 - 8));
    let mut order = Vec::from_iter(0..300_i64);
    let columns = [0, 1].map(|column| {
        order.sort_by_key(|&row| (keys[2 * row as usize + column], row));
        order.clone()
    });
    let wanted = tensor(&columns.concat(), &[2, 300]).transpose(0, 1)?;
    gives(&[tensor(&keys, &[300, 2])], |x| Ok(x[0].sort(0, false)?.1), wanted, &[])
}

#[test]
fn randint_is_uniform_and_the_same_on_any_mesh() -> Result<()> {
    let draw = |range: std::ops::Range<i64>, ranks, placements| {
        let drawn = on(ranks, |mesh| {
            let generator = Generator::new(mesh, 3)?;
            DTensor::randint(range.clone(), [4, 500], mesh, placements, &generator)?.to_vec::<i64>()
        });
        drawn.map(|mut ranks| ranks.remove(0))
    };
    let few = draw(-2..3, 1, "R")?;
    for (ranks, placements) in [(3, "S(1)"), (5, "S(0)"), (7, "P(sum)")] {
        assert_eq!(draw(-2..3, ranks, placements)?, few);
    }
    // Five standard deviations are 90 here, and 106 below.
    let counts = (-2..3).map(|number| few.iter().filter(|&&drawn| drawn == number).count());
    assert!(counts.clone().all(|count| count.abs_diff(400) < 90) && counts.sum::<usize>() == 2000);
    // With only 32 bits, the lowest third of this range would get half of the draws.
    let lowest = draw(0..3 << 30, 3, "S(0)")?.into_iter().filter(|&drawn| drawn < 1 << 30);
    assert!(lowest.count().abs_diff(667) < 106);
    Ok(())
}

#[test]
fn i32_is_promoted_reduced_and_taken_for_indices() -> Result<()> {
    let x = [vector(&[i32::MAX, -5, i32::MAX]), vector(&[u32::MAX, 1, 0])];
    gives(&x, |x| x[0].add(&x[1]), vector(&[(3_i64 << 31) - 2, -4, (1 << 31) - 1]), &[])?;
    gives(&x, |x| x[0].sum(..), tensor(&[(1_i64 << 32) - 7], &[]), &[])?;
    gives(&x, |x| x[0].neg()?.amin(..), tensor(&[-i32::MAX], &[]), &[])?;
    let lookup = [tensor(&[1_f32, 2., 3.], &[3, 1]), vector(&[2, 0, 2])];
    gives(&lookup, |x| x[1].embedding(&x[0]), tensor(&[3_f32, 1., 3.], &[3, 1]), &[&[2., 0., 4.]])?;
    assert_eq!(lookup[0].index_select(0, &lookup[1])?.to_vec::<f32>()?, [3., 1., 3.]);
    Ok(())
}

/// Has each of the operators, forward and backward.
fn all(x: &DTensor, generator: &Generator) -> Result<[DTensor; 2]> {
    let leaf = x.requires_grad()?;
    let steps = DTensor::randint(0..3, x.shape(), x.mesh(), "S(1)", generator)?;
    let y = leaf.softplus()?.log1p()?.mul(5)?.remainder(1.5)?.add(leaf.floor()?)?;
    let y = y.masked_fill(&steps.logical_not()?, 0)?.roll(1, 2)?.flip(0)?.pad(1, 1, 0, 0.5)?;
    let (sorted, indices) = y.sort(0, true)?;
    sorted.mul(&indices)?.sum(..)?.backward()?;
    Ok([sorted.detach(), leaf.grad().expect("a gradient")])
}

#[test]
fn they_are_replayed() -> Result<()> {
    for ranks in [1, 5] {
        on(ranks, |mesh| {
            let [inputs, eager, replayed] = [1, 2, 2].map(|seed| Generator::resume(seed, 0));
            let mut step = compile(mesh, |(): &mut (), [x]| all(x, &replayed));
            for _ in 0..6 {
                let x = DTensor::randn([4, 3], mesh, "S(0)", &inputs)?;
                for (got, wanted) in step.run(&mut (), [&x])?.iter().zip(all(&x, &eager)?) {
                    assert_eq!(got.to_vec::<f32>()?, wanted.to_vec::<f32>()?);
                }
            }
            assert!(step.replays() >= 3, "{:?}", step.eager_because());
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn they_run_on_shapes_alone() -> Result<()> {
    let shapes = |world: World, rows| {
        let mesh = DeviceMesh::new(&world, [("tp", 7)])?;
        let x = DTensor::ones([rows, 3], &mesh, "S(0)")?;
        let [y, gradient] = all(&x, &Generator::resume(0, 0))?;
        assert_eq!([y.shape(), gradient.shape()], [[rows, 4], [rows, 3]]);
        Ok(())
    };
    verify(7, |world| shapes(world, 4))?;
    shapes(FakeWorld::new(6, 7).device(Device::Meta).build()?, 1 << 40)
}

#[test]
fn bad_arguments_are_named() -> Result<()> {
    let mesh = DeviceMesh::new(&World::solo(), [("tp", 1)])?;
    let (x, generator) = (DTensor::ones([2], &mesh, "R")?, Generator::resume(0, 0));
    for range in [3..3, i64::MIN..i64::MAX] {
        assert_refused(DTensor::randint(range, [2], &mesh, "R", &generator), "needs a range");
    }
    assert_refused(x.pad(0, usize::MAX, 1, 0), "more than 2^56 elements");
    for result in [x.pad(1, 0, 0, 0), x.flip(1), x.roll(1, 0), x.sort(1, true).map(|it| it.0)] {
        assert_refused(result, "dim 1");
    }
    Ok(())
}

#[test]
fn moving_the_rows_of_a_micro_batch_is_refused() -> Result<()> {
    type Move = fn(&DTensor, isize) -> Result<DTensor>;
    let moves: [Move; 4] = [
        |x, dim| x.flip(dim),
        |x, dim| x.roll(dim, 2),
        |x, dim| Ok(x.sort(dim, true)?.0),
        |x, dim| x.pad(dim, 1, 0, 0)?.narrow(dim, 0, x.size(dim)?),
    ];
    let mesh = DeviceMesh::new(&World::solo(), [("pp", 1)])?;
    let x = DTensor::ones([4, 3], &mesh, "R")?;
    for (moved, count) in moves.into_iter().flat_map(|moved| [(moved, 2), (moved, 4)]) {
        let mut layer = Linear::new(Weights::random(&mesh, 0), 3, 3)?;
        let pipeline = Pipeline::new().micro_batches(count).apply(&mut layer, &mesh)?;
        let along = |dim| {
            pipeline.run([&x], |[x]| {
                let sum = moved(&layer.forward(x)?, dim)?.mul(x)?.sum(..)?;
                let count = DTensor::full([], x.size(0)?, DType::I64, &mesh, "R")?;
                Ok(shardwise::LossTerms { sum, count })
            })
        };
        along(1)?;
        assert_refused(along(0), "couples the rows");
    }
    Ok(())
}
