//! Fused operators over the last dim.

use super::device_of;
use crate::kernels::{Norm, Softmax};
use crate::{DType, Result, Tensor, ensure, usage};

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
            .computed(|kernels, out| kernels.softmax(out, kind, &*self.dense()?))
    }

    /// `ln(sum(exp(x)))` over the last dim, which stays with size 1, in the accumulator dtype.
    pub fn logsumexp(&self) -> Result<Self> {
        let len = self.row_len("logsumexp")?;
        let mut shape = self.shape.clone();
        shape[self.ndim() - 1] = 1;
        Self::empty(&shape, self.dtype.accumulator(), self.device())?.computed(|kernels, out| {
            if len == 0 {
                return kernels.fill(out, f64::NEG_INFINITY.into());
            }
            kernels.softmax(out, Softmax::LogSumExp, &*self.dense()?)
        })
    }

    /// `scale * (exp(x - lse) - on_target * onehot(target) - everywhere)` of logits `[n, c]`.
    ///
    /// `lse` and `scale` are `[n, 1]` in the accumulator dtype. `target` is `I64` `[n]`, with -1
    /// for a class that is not here.
    #[doc(hidden)]
    pub fn softmax_cross_entropy_grad(
        &self,
        lse: &Tensor,
        target: &Tensor,
        scale: &Tensor,
        on_target: f64,
        everywhere: f64,
    ) -> Result<Self> {
        self.expect_float("cross entropy")?;
        ensure!(self.ndim() == 2, "logits must be [rows, classes], not {self}");
        let rows = self.shape[0];
        lse.expect("the logsumexp", self.dtype.accumulator(), &[rows, 1])?;
        scale.expect("the scale", self.dtype.accumulator(), &[rows, 1])?;
        target.expect("the target", DType::I64, &[rows])?;
        let device = device_of(&[self, lse, target, scale])?;
        Self::empty(self.shape(), self.dtype, device)?.computed(|kernels, out| {
            let operands = [&*self.dense()?, &*lse.dense()?, &*target.dense()?, &*scale.dense()?];
            kernels.cross_entropy_grad(out, operands, on_target, everywhere)
        })
    }

    /// LayerNorm over the last dim if `center`, else RMSNorm.
    #[doc(hidden)]
    pub fn norm(
        &self,
        weight: &Tensor,
        bias: Option<&Tensor>,
        eps: f64,
        center: bool,
    ) -> Result<Self> {
        let len = self.row_len("norm")?;
        weight.expect("the norm's weight", self.dtype, &[len])?;
        bias.map(|bias| bias.expect("the norm's bias", self.dtype, &[len])).transpose()?;
        let device = device_of(&[self, weight, bias.unwrap_or(weight)])?;
        Self::empty(self.shape(), self.dtype, device)?.computed(|kernels, out| {
            let norm = Norm { weight: &*weight.dense()?, eps, center };
            kernels.norm(out, &*self.dense()?, norm, bias.map(Self::dense).transpose()?.as_deref())
        })
    }

    /// The gradients of [`norm`](Self::norm) for its input and its weight.
    #[doc(hidden)]
    pub fn norm_backward(
        &self,
        weight: &Tensor,
        grad: &Tensor,
        eps: f64,
        center: bool,
    ) -> Result<(Self, Self)> {
        let len = self.row_len("norm")?;
        weight.expect("the norm's weight", self.dtype, &[len])?;
        grad.expect("the gradient", self.dtype, self.shape())?;
        let device = device_of(&[self, weight, grad])?;
        let dweight = match self.numel() {
            0 => Self::zeros(&[len], self.dtype, device)?,
            _ => Self::empty(&[len], self.dtype, device)?,
        };
        let dx = Self::empty(self.shape(), self.dtype, device)?.computed(|kernels, dx| {
            let norm = Norm { weight: &*weight.dense()?, eps, center };
            kernels.norm_backward([dx, &dweight], &*self.dense()?, norm, &*grad.dense()?)
        })?;
        Ok((dx, dweight))
    }

    /// Rotary position embedding of `[.., s, d]`: element `i` turns with element `i + d / 2`.
    ///
    /// The tables are `[s, d / 2]` in the accumulator dtype. `inverse` turns the other way. The
    /// result's rows lie in the order that these do, so heads that were split off merge as a view.
    #[doc(hidden)]
    pub fn rope(&self, cos: &Tensor, sin: &Tensor, inverse: bool) -> Result<Self> {
        let len = self.row_len("rope")?;
        ensure!(
            self.ndim() >= 2 && len % 2 == 0,
            "rope needs [.., positions, an even size], not {self}"
        );
        let table = [self.shape[self.ndim() - 2], len / 2];
        cos.expect("the table of cosines", self.dtype.accumulator(), &table)?;
        sin.expect("the table of sines", self.dtype.accumulator(), &table)?;
        let (mut order, last) = (self.dims_outermost_first(), self.ndim() - 1);
        order.sort_by_key(|&dim| dim == last);
        let mut back = order.clone();
        back.sort_by_key(|&dim| order[dim]);
        let device = device_of(&[self, cos, sin])?;
        let out = Self::empty(self.permute(&order)?.shape(), self.dtype, device)?;
        out.permute(&back)?.computed(|k, out| {
            k.rope(out, &self.with_dense_rows()?, [&*cos.dense()?, &*sin.dense()?], inverse)
        })
    }
}
