//! Operators that fold or rank the entries of a dim.

use std::fmt;

use super::device_of;
use crate::tensor::Dims;
use crate::{Binary, DType, Result, Scalar, Tensor, ensure};

/// A way to make one number of many. `Max` and `Min` keep NaN, and on `Bool` are "or" and "and".
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reduction {
    /// Addition.
    Sum,
    /// The largest.
    Max,
    /// The smallest.
    Min,
    /// Multiplication.
    Product,
}

impl Reduction {
    /// The value of `dtype` that changes nothing.
    #[doc(hidden)]
    pub fn identity(self, dtype: DType) -> Scalar {
        let (lowest, highest) = match dtype {
            DType::I64 => (i64::MIN.into(), i64::MAX.into()),
            DType::U32 => (0.into(), u32::MAX.into()),
            DType::U8 => (0.into(), u8::MAX.into()),
            DType::Bool => (false.into(), true.into()),
            _ => (f64::NEG_INFINITY.into(), f64::INFINITY.into()),
        };
        match self {
            Self::Sum => 0.into(),
            Self::Product => 1.into(),
            Self::Max => lowest,
            Self::Min => highest,
        }
    }

    /// The operator that joins two values.
    #[doc(hidden)]
    pub fn binary(self) -> Binary {
        match self {
            Self::Sum => Binary::Add,
            Self::Max => Binary::Maximum,
            Self::Min => Binary::Minimum,
            Self::Product => Binary::Mul,
        }
    }
}

impl fmt::Display for Reduction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Sum => "sum",
            Self::Max => "max",
            Self::Min => "min",
            Self::Product => "product",
        })
    }
}

impl Tensor {
    /// Reduces `dims`, which stay with size 1, into dtype `out`. Nothing reduces to the identity.
    pub fn reduce(&self, op: Reduction, dims: &[usize], out: DType) -> Result<Self> {
        let mut shape = self.shape.clone();
        for (i, &dim) in dims.iter().enumerate() {
            self.size(dim)?;
            ensure!(!dims[..i].contains(&dim), "dim {dim} is named twice in {dims:?}");
            shape[dim] = 1;
        }
        Self::empty(&shape, out, self.device())?.computed(|kernels, result| {
            if self.numel() == 0 {
                return kernels.fill(result, op.identity(out));
            }
            // Bring the reduced dims together, at the last of them.
            let last = dims.iter().copied().max().unwrap_or(0);
            let mut order: Dims = (0..self.ndim()).collect();
            order.sort_by_key(|dim| (*dim > last, dims.contains(dim)));
            let inner: usize = self.shape.iter().skip(last + 1).product();
            let grouped = [result.numel() / inner, self.numel() / result.numel(), inner];
            let x = self.permute(&order)?.contiguous()?.reshape(&grouped)?;
            kernels.reduce(result, op, &x)
        })
    }

    /// The sum of the squares of all elements of one or more tensors, with no dims, as `out`.
    #[doc(hidden)]
    pub fn sum_of_squares(parts: &[&Tensor], out: DType) -> Result<Self> {
        ensure!(!parts.is_empty(), "sum_of_squares needs at least one tensor");
        parts.iter().try_for_each(|part| part.expect_float("sum_of_squares"))?;
        Self::empty(&[], out, device_of(parts)?)?.computed(|kernels, out| {
            // Order is of no account, so a transposed tensor needs no copy.
            let dense = |part: &&Tensor| part.permute(&part.dims_outermost_first())?.contiguous();
            let parts = parts.iter().filter(|part| part.numel() > 0).map(dense);
            match &parts.collect::<Result<Vec<_>>>()?[..] {
                [] => kernels.fill(out, 0.into()),
                parts => kernels.sum_of_squares(out, parts),
            }
        })
    }

    /// Running sums along `dim`, from its end if `reverse`.
    pub fn cumsum(&self, dim: usize, reverse: bool) -> Result<Self> {
        let x = self.swap_with_last(dim)?;
        Self::empty(x.shape(), self.dtype, self.device())?
            .computed(|kernels, out| kernels.cumsum(out, &*x.dense()?, reverse))?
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
            .computed(|kernels, out| {
                kernels.top_k(out, &*self.swap_with_last(dim)?.dense()?, largest)
            })?
            .swap_with_last(dim)?;
        Ok((self.gather(dim, &indices)?, indices))
    }

    fn swap_with_last(&self, dim: usize) -> Result<Self> {
        self.transpose(dim, self.ndim().saturating_sub(1))
    }
}
