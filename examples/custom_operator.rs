//! An operator of your own: a rule, a local function and a backward formula.

use shardwise::prelude::*;
use shardwise::testing::LayoutCheck;
use shardwise::{Binary, Reduction, Rule};

/// The dot product of each row of `a` with the same row of `b`.
fn row_dot(a: &DTensor, b: &DTensor) -> Result<DTensor> {
    // All that sharding needs to know: `d` is summed over, and a pending sum may pass through
    // either input.
    const RULE: Rule = Rule::new("nd,nd->n").linear_in_each(&[0, 1]);
    let operands = RULE.align("row_dot", &[a, b])?;

    // The local function sees plain tensors: this rank's pieces.
    let products = operands.piece(0).binary(Binary::Mul, operands.piece(1))?;
    let result = operands.output(
        products.reduce(Reduction::Sum, &[1], a.dtype())?.reshape(&products.shape()[..1])?,
    )?;

    // The formula is written for one device, and holds on every mesh.
    Ok(result.with_gradient(&[a, b], [a, b], |input, [a, b], gradient| {
        gradient.unsqueeze(1)?.mul(if input == 0 { b } else { a })
    }))
}

fn main() -> Result<()> {
    let a = Tensor::from_vec((0..15).map(|i| i as f32 / 4.0).collect(), &[5, 3])?;
    let b = Tensor::from_vec((0..15).map(|i| 2.0 - i as f32 / 2.0).collect(), &[5, 3])?;
    let tried = LayoutCheck::new([a, b]).run(|inputs| row_dot(&inputs[0], &inputs[1]))?;
    println!(
        "row_dot matches one device, in value and gradient, in {tried} combinations of layouts"
    );
    Ok(())
}
