//! Operators that fold or rank the entries of a dim.

use super::device_of;
use crate::tensor::Dims;
use crate::{DType, Kernel, Reduction, Result, Tensor, ensure};

impl Tensor {
    /// Reduces `dims`, which stay with size 1, into dtype `out`. Nothing reduces to the identity.
    pub fn reduce(&self, op: Reduction, dims: &[usize], out: DType) -> Result<Self> {
        let mut shape = self.shape.clone();
        for (i, &dim) in dims.iter().enumerate() {
            self.size(dim)?;
            ensure!(!dims[..i].contains(&dim), "dim {dim} is named twice in {dims:?}");
            shape[dim] = 1;
        }
        let result = Self::empty(&shape, out, self.device())?;
        if self.numel() == 0 {
            return result.filled(op.identity(out));
        }
        // Bring the reduced dims together, at the last of them.
        let last = dims.iter().copied().max().unwrap_or(0);
        let mut order: Dims = (0..self.ndim()).collect();
        order.sort_by_key(|dim| (*dim > last, dims.contains(dim)));
        let inner: usize = self.shape.iter().skip(last + 1).product();
        let grouped = [result.numel() / inner, self.numel() / result.numel(), inner];
        let x = self.permute(&order)?.contiguous()?.reshape(&grouped)?;
        result.computed(Kernel::Reduce(op), &[&x])
    }

    /// Running sums along `dim`, from its end if `reverse`.
    pub fn cumsum(&self, dim: usize, reverse: bool) -> Result<Self> {
        let x = self.swap_with_last(dim)?;
        Self::empty(x.shape(), self.dtype, self.device())?
            .computed(Kernel::CumSum { reverse }, &[&*x.dense()?])?
            .swap_with_last(dim)
    }

    /// The `k` largest or smallest entries along `dim`, in order, and their `I64` indices.
    ///
    /// Ties keep the lower index first. NaN counts as largest, but when `k` is 1 it wins in both
    /// directions, as in `argmax` and `argmin`.
    pub fn topk(&self, k: usize, dim: usize, largest: bool) -> Result<(Self, Self)> {
        ensure!(k <= self.size(dim)?, "cannot take the top {k} along dim {dim} of {self}");
        let mut shape = self.shape.clone();
        shape[dim] = k;
        shape.swap(dim, self.ndim() - 1);
        let indices = Self::empty(&shape, DType::I64, self.device())?
            .computed(Kernel::TopK { largest }, &[&*self.swap_with_last(dim)?.dense()?])?
            .swap_with_last(dim)?;
        Ok((self.gather(dim, &indices)?, indices))
    }

    fn swap_with_last(&self, dim: usize) -> Result<Self> {
        self.transpose(dim, self.ndim().saturating_sub(1))
    }
}

/// The sum of the squares of all elements of one or more tensors, with no dims, as `out`.
pub fn sum_of_squares(parts: &[&Tensor], out: DType) -> Result<Tensor> {
    ensure!(!parts.is_empty(), "sum_of_squares needs at least one tensor");
    parts.iter().try_for_each(|part| part.expect_float("sum_of_squares"))?;
    let out = Tensor::empty(&[], out, device_of(parts)?)?;
    // Order is of no account, so a transposed tensor needs no copy.
    let dense = |part: &&Tensor| part.permute(&part.dims_outermost_first())?.contiguous();
    let parts = parts.iter().filter(|part| part.numel() > 0).map(dense);
    match &parts.collect::<Result<Vec<_>>>()?[..] {
        [] => out.filled(0),
        parts => out.computed(Kernel::SumOfSquares, &Vec::from_iter(parts)),
    }
}
