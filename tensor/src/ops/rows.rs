//! Fused operators over the last dim.

use super::device_of;
use crate::kernel::{Norm, Softmax};
use crate::{DType, Kernel, Result, Tensor, dispatch, ensure, usage};

impl Tensor {
    /// The length of a row of floats.
    fn row_len(&self, op: &str) -> Result<usize> {
        self.expect_float(op)?;
        self.shape.last().copied().ok_or_else(|| usage!("{op} needs at least one dim, not {self}"))
    }

    /// The softmax over the last dim, or its logarithm.
    pub fn softmax(&self, log: bool) -> Result<Self> {
        self.row_len("softmax")?;
        let kind = if log { Softmax::Log } else { Softmax::Probabilities };
        Self::empty(self.shape(), self.dtype, self.device())?
            .computed(Kernel::Softmax(kind), &[&*self.dense()?])
    }

    /// `ln(sum(exp(x)))` over the last dim, which stays with size 1, in the accumulator dtype.
    pub fn logsumexp(&self) -> Result<Self> {
        let len = self.row_len("logsumexp")?;
        let mut shape = self.shape.clone();
        shape[self.ndim() - 1] = 1;
        let out = Self::empty(&shape, self.dtype.accumulator(), self.device())?;
        if len == 0 {
            return out.filled(f64::NEG_INFINITY);
        }
        out.computed(Kernel::Softmax(Softmax::LogSumExp), &[&*self.dense()?])
    }
}

/// `scale * (exp(x - lse) - on_target * onehot(target) - everywhere)` of logits `[n, c]`.
///
/// `lse` and `scale` are `[n, 1]` in the accumulator dtype. `target` is `I64` `[n]`, with -1 for a
/// class that is not here.
pub fn cross_entropy_grad(
    logits: &Tensor,
    lse: &Tensor,
    target: &Tensor,
    scale: &Tensor,
    on_target: f64,
    everywhere: f64,
) -> Result<Tensor> {
    logits.expect_float("cross entropy")?;
    ensure!(logits.ndim() == 2, "logits must be [rows, classes], not {logits}");
    let rows = logits.shape[0];
    lse.expect("the logsumexp", logits.dtype.accumulator(), &[rows, 1])?;
    scale.expect("the scale", logits.dtype.accumulator(), &[rows, 1])?;
    target.expect("the target", DType::I64, &[rows])?;
    let device = device_of(&[logits, lse, target, scale])?;
    Tensor::empty(logits.shape(), logits.dtype, device)?.computed(
        Kernel::CrossEntropyGrad { on_target, everywhere },
        &[&*logits.dense()?, &*lse.dense()?, &*target.dense()?, &*scale.dense()?],
    )
}

/// LayerNorm over the last dim if `center`, else RMSNorm.
pub fn norm(
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    eps: f64,
    center: bool,
) -> Result<Tensor> {
    let (len, kernel) = (x.row_len("norm")?, Kernel::Norm(Norm { eps, center }));
    weight.expect("the norm's weight", x.dtype, &[len])?;
    bias.map(|bias| bias.expect("the norm's bias", x.dtype, &[len])).transpose()?;
    let out = Tensor::empty(x.shape(), x.dtype, device_of(&[x, weight, bias.unwrap_or(weight)])?)?;
    let (x, weight) = (x.dense()?, weight.dense()?);
    match bias {
        Some(bias) => out.computed(kernel, &[&x, &weight, &*bias.dense()?]),
        None => out.computed(kernel, &[&x, &weight]),
    }
}

/// The gradients of [`norm`] for its input and its weight.
pub fn norm_backward(
    x: &Tensor,
    weight: &Tensor,
    grad: &Tensor,
    eps: f64,
    center: bool,
) -> Result<(Tensor, Tensor)> {
    let len = x.row_len("norm")?;
    weight.expect("the norm's weight", x.dtype, &[len])?;
    grad.expect("the gradient", x.dtype, x.shape())?;
    let device = device_of(&[x, weight, grad])?;
    let mut dweight = Tensor::empty(&[len], x.dtype, device)?;
    let mut dx = Tensor::empty(x.shape(), x.dtype, device)?;
    if x.numel() == 0 {
        return Ok((dx, dweight.filled(0)?));
    }
    let reads = [&*x.dense()?, &*weight.dense()?, &*grad.dense()?];
    dispatch::run(Kernel::NormBackward(Norm { eps, center }), [&mut dx, &mut dweight], &reads)?;
    Ok((dx, dweight))
}

/// Rotary position embedding of `[.., s, d]`: element `i` turns with element `i + d / 2`.
///
/// The tables are `[s, d / 2]` in the accumulator dtype. `inverse` turns the other way. The
/// result's rows lie in the order that those of `x` do, so heads that were split off merge as a view.
pub fn rope(x: &Tensor, cos: &Tensor, sin: &Tensor, inverse: bool) -> Result<Tensor> {
    let len = x.row_len("rope")?;
    ensure!(x.ndim() >= 2 && len % 2 == 0, "rope needs [.., positions, an even size], not {x}");
    let table = [x.shape[x.ndim() - 2], len / 2];
    cos.expect("the table of cosines", x.dtype.accumulator(), &table)?;
    sin.expect("the table of sines", x.dtype.accumulator(), &table)?;
    let (mut order, last) = (x.dims_outermost_first(), x.ndim() - 1);
    order.sort_by_key(|&dim| dim == last);
    let mut back = order.clone();
    back.sort_by_key(|&dim| order[dim]);
    let device = device_of(&[x, cos, sin])?;
    let out = Tensor::empty(x.permute(&order)?.shape(), x.dtype, device)?.permute(&back)?;
    out.computed(Kernel::Rope { inverse }, &[&x.with_dense_rows()?, &*cos.dense()?, &*sin.dense()?])
}
