//! A product with a matrix of low rank, which is given as its two factors.
//!
//! Two separate products would reduce what lies between them wherever a layer is cut. Here each rank
//! multiplies its own term on, so the result is cut or pending just as the whole matrix would leave it.

use shardwise_tensor::{Binary, Call, Result, Tensor, ensure};

use super::matmul::{product, rows};
use crate::{DTensor, Rule};

const FORWARD: Rule = Rule::new("...i,ri,or->...o").whole("r");
const FIRST_FACTOR: Rule = Rule::new("...i,...o,or->ri").whole("r");

/// `scale * x @ (b @ a).T`, for `a` of shape `[rank, in]` and `b` of shape `[out, rank]`. Half precision is
/// rounded only at the end.
#[track_caller]
pub fn low_rank_linear(x: &DTensor, a: &DTensor, b: &DTensor, scale: f64) -> Result<DTensor> {
    let _call = Call::enter("low_rank_linear");
    ensure!(
        [a, b].iter().all(|factor| factor.dtype() == x.dtype()),
        "low_rank_linear needs one dtype, unlike {}, {} and {}",
        x.summary(),
        a.summary(),
        b.summary()
    );
    let operands = FORWARD.align("low_rank_linear", &[x, a, b])?;
    let y = product(&operands, x.dtype(), |dtype| {
        let [x, a, b] = [0, 1, 2].map(|input| operands.piece(input));
        let inner =
            widely(&rows(x)?, &a.transpose(0, 1)?)?.binary_scalar(Binary::Mul, scale.into())?;
        let shape = [&x.shape()[..x.ndim() - 1], &b.shape()[..1]].concat();
        widely(&inner, &b.transpose(0, 1)?)?.to_dtype(dtype)?.reshape(&shape)
    })?;
    let [x, a, b] = [0, 1, 2].map(|input| &operands.inputs()[input]);
    Ok(y.depending_on(scale.to_bits()).with_slope(
        &[x, a, b],
        [x, a, b],
        move |input, [x, a, b], g| match input {
            0 => low_rank_linear(g, &b.transpose(0, 1)?, &a.transpose(0, 1)?, scale),
            1 => first_factor_gradient(x, g, b, scale),
            _ => first_factor_gradient(g, x, &a.transpose(0, 1)?, scale)?.transpose(0, 1),
        },
    ))
}

fn first_factor_gradient(
    x: &DTensor,
    gradient: &DTensor,
    b: &DTensor,
    scale: f64,
) -> Result<DTensor> {
    let operands = FIRST_FACTOR.align("low_rank_gradient", &[x, gradient, b])?;
    product(&operands, x.dtype().accumulator(), |dtype| {
        let inner = widely(&rows(operands.piece(1))?, operands.piece(2))?
            .binary_scalar(Binary::Mul, scale.into())?;
        widely(&inner.transpose(0, 1)?, &rows(operands.piece(0))?)?.to_dtype(dtype)
    })
}

/// The product in the accumulator's dtype, which `a` may have already.
fn widely(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    a.matmul(&b.to_dtype(a.dtype())?, a.dtype().accumulator())
}
