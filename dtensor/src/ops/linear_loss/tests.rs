//! Tiles of a few elements, against whole logits.

use fastrand::Rng;
use shardwise_mesh::{DeviceMesh, launch};
use shardwise_tensor::{DType, Result, Tensor};

use super::Sizes;
use crate::testing::LayoutCheck;
use crate::{CrossEntropy, DTensor, LossReduction, Placement};

const TINY: Sizes = Sizes { held: 0, tile: 24 };

/// Hidden states, a weight, a bias, targets and weights for the classes.
fn inputs() -> Result<[Tensor; 5]> {
    let mut rng = Rng::with_seed(1);
    let mut eighths = |shape: &[usize], from: i8| {
        let values = (0..shape.iter().product()).map(|_| f32::from(rng.i8(from..=12)) / 8.0);
        Tensor::from_vec(values.collect(), shape)
    };
    let targets = Tensor::from_vec(vec![6_i64, -100, 0, 2, 3, 5, -100, 1, 6, 4], &[2, 5])?;
    let [x, weight, bias] = [&[2, 5, 3][..], &[7, 3], &[7]].map(|shape| eighths(shape, -12));
    Ok([x?, weight?, bias?, targets, eighths(&[7], 1)?])
}

fn loss(sizes: Option<Sizes>, x: &[DTensor], options: &CrossEntropy) -> Result<DTensor> {
    match sizes {
        Some(sizes) => sizes.loss([&x[0], &x[1]], Some(&x[2]), &x[3], options),
        None => x[0].linear(&x[1])?.add(&x[2])?.cross_entropy_with(&x[3], options),
    }
}

#[test]
fn tiles_on_any_layout_give_what_whole_logits_give_on_one_device() -> Result<()> {
    let cases = [
        (LossReduction::Mean, 0.0, false),
        (LossReduction::None, 0.1, false),
        (LossReduction::Sum, 0.0, true),
        (LossReduction::Mean, 0.2, true),
    ];
    for (seed, (reduction, smoothing, is_weighted)) in (0..).zip(cases) {
        let check = LayoutCheck::new(inputs()?).seed(seed);
        check.meshes(&[&[1], &[3], &[8], &[2, 3]]).run(|x| {
            let options = CrossEntropy::new().reduction(reduction).label_smoothing(smoothing);
            let options = if is_weighted { options.weights(&x[4].detach()) } else { options };
            loss((x[0].mesh().size() > 1).then_some(TINY), x, &options)
        })?;
    }
    Ok(())
}

#[test]
fn in_half_precision_tiles_round_and_send_as_whole_logits_do() -> Result<()> {
    launch(6, |world| {
        let mesh = DeviceMesh::new(&world, [("dp", 3), ("tp", 2)])?;
        let run = |sizes| {
            let mut x = Vec::new();
            let placements = ["S(0),R", "R,S(0)", "R,S(0)", "S(0),R"];
            for (input, placements) in inputs()?.iter().zip(placements) {
                let input = DTensor::from_whole(input, &mesh, placements)?;
                let is_float = input.dtype().is_float();
                x.push(if is_float {
                    input.to_dtype(DType::BF16)?.requires_grad()?
                } else {
                    input
                });
            }
            let ((), log) = world.record(|| loss(sizes, &x, &CrossEntropy::new())?.backward())?;
            let read = |x: &DTensor| x.grad().unwrap().to_dtype(DType::F32)?.to_vec::<f32>();
            let gradients = x[..3].iter().map(read).collect::<Result<Vec<_>>>()?;
            Result::Ok((gradients, log.counts(), log.bytes()))
        };
        assert_eq!(run(Some(TINY))?, run(None)?);
        Ok(())
    })
    .map(drop)
}

#[test]
fn a_rank_outside_the_mesh_runs_the_tiles_without_values() -> Result<()> {
    launch(3, |world| {
        let mesh = DeviceMesh::with_ranks(&world, [("tp", 2)], vec![0, 2])?;
        let [x, weight, _, targets, _] = inputs()?;
        let whole = |x| DTensor::from_whole(x, &mesh, Placement::Replicate);
        let weight = DTensor::from_whole(&weight, &mesh, "S(0)")?.requires_grad()?;
        TINY.loss([&whole(&x)?, &weight], None, &whole(&targets)?, &CrossEntropy::new())?
            .backward()?;
        assert_eq!(weight.grad().unwrap().local_tensor().is_meta(), world.rank() == 1);
        Ok(())
    })
    .map(drop)
}

#[test]
fn targets_and_biases_that_do_not_fit_are_refused() -> Result<()> {
    launch(1, |world| {
        let mesh = DeviceMesh::new(&world, [("tp", 1)])?;
        let [x, weight, bias, targets, _] = inputs()?.map(|x| DTensor::from_whole(&x, &mesh, "R"));
        let (x, weight, bias, targets) = (x?, weight?, bias?, targets?);
        for (bias, targets, cause) in [
            (bias.narrow(0, 0, 1)?, targets.clone(), "is no bias for"),
            (bias.clone(), targets.narrow(1, 0, 4)?, "one integer target a row"),
            (bias, targets.maximum(0)?.add(1)?, "index 7 is out of range for size 7"),
        ] {
            let refused = TINY.loss([&x, &weight], Some(&bias), &targets, &CrossEntropy::new());
            assert!(refused.unwrap_err().message().contains(cause), "{cause}");
        }
        Ok(())
    })
    .map(drop)
}
