//! Operators that stand for several others, against those and on every layout.

use shardwise_dtensor::DTensor;
use shardwise_dtensor::seam::low_rank_linear;
use shardwise_dtensor::testing::LayoutCheck;
use shardwise_tensor::{Result, Tensor, ensure};

fn numbers(shape: &[usize]) -> Result<Tensor> {
    let count = shape.iter().product();
    Tensor::from_vec(
        (0..count).map(|at| ((at * 7 + count) % 11) as f32 / 8.0 - 0.5).collect(),
        shape,
    )
}

fn same(got: DTensor, wanted: DTensor) -> Result<DTensor> {
    ensure!(got.sub(wanted)?.abs()?.amax(..)?.item::<f32>()? < 1e-5, "the results differ");
    Ok(got)
}

#[test]
fn a_low_rank_product_is_two_products() -> Result<()> {
    let check =
        LayoutCheck::new([numbers(&[2, 3, 5])?, numbers(&[2, 5])?, numbers(&[4, 2])?]).samples(8);
    check
        .run(|x| {
            same(
                low_rank_linear(&x[0], &x[1], &x[2], 1.5)?,
                x[0].linear(&x[1])?.linear(&x[2])?.mul(1.5)?,
            )
        })
        .map(drop)
}

#[test]
fn rope_with_tables_for_each_row_turns_each_row_by_its_own() -> Result<()> {
    let check = LayoutCheck::new([numbers(&[2, 3, 5, 4])?, numbers(&[2, 5, 2])?]).samples(8);
    let turned = |inputs: &[DTensor]| {
        let (x, angles) = (&inputs[0], inputs[1].detach());
        let (cos, sin) = (angles.cos()?, angles.sin()?);
        let row = |at| x.select(0, at)?.rope(&cos.select(0, at)?, &sin.select(0, at)?);
        same(x.rope(&cos, &sin)?, DTensor::stack(&[&row(0)?, &row(1)?], 0)?)
    };
    check.run(turned).map(drop)
}
