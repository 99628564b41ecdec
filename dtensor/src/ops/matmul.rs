//! Matrix products. A product over a factor that is cut is a pending sum, whose terms are f32.

use shardwise_tensor::context::NARROW;
use shardwise_tensor::seam::fused;
use shardwise_tensor::{Call, DType, Result, Tensor, ensure};

use crate::{DTensor, Layout, Operands, Rule};

pub(super) const LINEAR: Rule = Rule::new("...i,oi->...o").linear_in_each(&[0, 1]);
const MATRIX: Rule = Rule::new("...i,io->...o").linear_in_each(&[0, 1]);
const WEIGHT_GRADIENT: Rule = Rule::new("...o,...i->oi").linear_in_each(&[0, 1]);
const BATCHED: Rule = Rule::new("...mk,...kn->...mn").linear_in_each(&[0, 1]);

impl DTensor {
    /// `self @ weight.T`, for `self` of shape `[..., in]` and `weight` of shape `[out, in]`.
    #[track_caller]
    pub fn linear(&self, weight: &DTensor) -> Result<DTensor> {
        let _call = Call::enter("linear");
        self.times_matrix(weight, true)
    }

    /// The matrix product, as `torch.matmul`: leading dims broadcast, and either side may be 1-D.
    #[track_caller]
    pub fn matmul(&self, other: &DTensor) -> Result<DTensor> {
        let _call = Call::enter("matmul");
        let inner = other.shape().get(other.ndim().saturating_sub(2));
        ensure!(
            inner.is_some() && self.shape().last() == inner,
            "matmul can't take {} and {}: their inner sizes differ",
            self.summary(),
            other.summary()
        );
        match (self.ndim(), other.ndim()) {
            (_, 1) => self.linear(&other.unsqueeze(0)?)?.squeeze(-1),
            (_, 2) => self.times_matrix(other, false),
            (1, _) => self.unsqueeze(0)?.batched(other)?.squeeze(-2),
            _ => self.batched(other),
        }
    }

    /// `self @ matrix`, or `self @ matrix.T` if it `is_transposed`.
    fn times_matrix(&self, matrix: &DTensor, is_transposed: bool) -> Result<DTensor> {
        let (rule, name) = if is_transposed { (LINEAR, "linear") } else { (MATRIX, "matmul") };
        let operands = align(rule, name, self, matrix)?;
        let (x, w) = (&operands.inputs()[0], &operands.inputs()[1]);
        let y = product(&operands, x.dtype(), |dtype| match is_transposed {
            true => each_row_times(operands.piece(0), &operands.piece(1).transpose(0, 1)?, dtype),
            false => each_row_times(operands.piece(0), operands.piece(1), dtype),
        })?;
        let wanted = w.gradient_dtype();
        Ok(y.with_slope(&[x, w], [x, w], move |input, [x, w], g| match input {
            0 => g.times_matrix(w, !is_transposed),
            _ if is_transposed => weight_gradient(g, x, wanted),
            _ => weight_gradient(x, g, wanted),
        }))
    }

    fn batched(&self, other: &DTensor) -> Result<DTensor> {
        let operands = align(BATCHED, "matmul", self, other)?;
        let y = product(&operands, self.dtype(), |dtype| {
            operands.piece(0).matmul(operands.piece(1), dtype)
        })?;
        let (a, b) = (&operands.inputs()[0], &operands.inputs()[1]);
        Ok(y.with_slope(&[a, b], [a, b], |input, [a, b], g| match input {
            0 => g.batched(&b.transpose(-1, -2)?)?.unrounded().sum_to(a.shape()),
            _ => a.transpose(-1, -2)?.batched(g)?.unrounded().sum_to(b.shape()),
        }))
    }
}

/// [`fused::grouped_matmul`] of a rank's own tensors, without history.
#[track_caller]
pub fn grouped_matmul(a: &DTensor, b: &DTensor, counts: &[usize]) -> Result<DTensor> {
    let _call = Call::enter("grouped_matmul");
    a.check_local().and(b.check_local())?;
    let piece = fused::grouped_matmul(a.local_tensor(), b.local_tensor(), counts)?;
    let layout = Layout::replicated(piece.shape(), a.mesh());
    Ok(DTensor::new(piece, layout).made_by("grouped_matmul", &[a, b]))
}

fn weight_gradient(gradient: &DTensor, x: &DTensor, dtype: DType) -> Result<DTensor> {
    let operands = align(WEIGHT_GRADIENT, "weight_gradient", gradient, x)?;
    let (gradient, x) = (rows(operands.piece(0))?, rows(operands.piece(1))?);
    product(&operands, dtype, |dtype| gradient.transpose(0, 1)?.matmul(&x, dtype))
}

/// The result, in `dtype`, of the product that `multiply` gives in the dtype that it is told.
pub(super) fn product(
    operands: &Operands,
    dtype: DType,
    multiply: impl FnOnce(DType) -> Result<Tensor>,
) -> Result<DTensor> {
    // Terms stay f32, so that their sum is rounded once, as on one device.
    let is_wide =
        dtype.is_float() && dtype != dtype.accumulator() && operands.gives_terms() && !NARROW.get();
    operands.output_as(multiply(if is_wide { dtype.accumulator() } else { dtype })?, dtype)
}

pub(super) fn align(rule: Rule, name: &'static str, a: &DTensor, b: &DTensor) -> Result<Operands> {
    ensure!(
        a.dtype() == b.dtype(),
        "{name} can't take {} and {}: convert one with to_dtype",
        a.summary(),
        b.summary()
    );
    rule.align(name, &[a, b])
}

fn each_row_times(x: &Tensor, matrix: &Tensor, dtype: DType) -> Result<Tensor> {
    match x.ndim() {
        1 => rows(x)?.matmul(matrix, dtype)?.reshape(&matrix.shape()[1..]),
        _ => x.matmul(matrix, dtype),
    }
}

/// `piece` as a matrix, with all dims but the last merged.
pub(super) fn rows(piece: &Tensor) -> Result<Tensor> {
    let (leading, last) = piece.shape().split_at(piece.ndim() - 1);
    piece.reshape(&[leading.iter().product(), last[0]])
}
