//! Operators that treat each element alone.

use super::device_of;
use crate::view::{broadcast_shape, same};
use crate::{Binary, DType, Kernel, Reduction, Result, Scalar, Tensor, Unary, ensure, usage};

impl Tensor {
    /// `op` of each element.
    pub fn unary(&self, op: Unary) -> Result<Self> {
        if !op.takes_integers() {
            self.expect_float(op.name())?;
        }
        ensure!(
            op != Unary::Neg || self.dtype != DType::Bool,
            "{self} has no negative: to invert a mask, compare it with false, or else cast it first"
        );
        Self::empty(self.shape(), self.dtype, self.device())?.computed(Kernel::Unary(op), &[self])
    }

    /// `op` of each pair of elements. The shapes broadcast, and the dtypes must be equal.
    pub fn binary(&self, op: Binary, other: &Tensor) -> Result<Self> {
        self.expect_dtype_of(other, op.name())?;
        let (dtype, device) = (self.binary_dtype(op)?, device_of(&[self, other])?);
        if same(&self.shape, &other.shape) {
            return Self::empty(&self.shape, dtype, device)?
                .computed(Kernel::Binary(op, None), &[self, other]);
        }
        let shape = broadcast_shape(&self.shape, &other.shape)
            .ok_or_else(|| usage!("{op}: {self} and {other} do not broadcast to one shape"))?;
        Self::empty(&shape, dtype, device)?
            .computed(Kernel::Binary(op, None), &[&self.expand(&shape)?, &other.expand(&shape)?])
    }

    /// `op` of each element and `scalar`, which is not rounded to half precision first.
    pub fn binary_scalar(&self, op: Binary, scalar: Scalar) -> Result<Self> {
        ensure!(
            self.dtype.is_float() || scalar.to_f64().fract() == 0.0,
            "{op} of {self} and {scalar} needs floats: cast the tensor first"
        );
        Self::empty(self.shape(), self.binary_dtype(op)?, self.device())?
            .computed(Kernel::Binary(op, Some(scalar)), &[self])
    }

    #[inline]
    fn binary_dtype(&self, op: Binary) -> Result<DType> {
        if !op.takes_integers() {
            self.expect_float(op.name())?;
        }
        Ok(if op.is_comparison() { DType::Bool } else { self.dtype })
    }

    /// `yes` where this bool tensor is true, and `no` elsewhere. The shapes broadcast.
    pub fn where_else(&self, yes: &Tensor, no: &Tensor) -> Result<Self> {
        ensure!(self.dtype == DType::Bool, "a condition must be bool, not {self}");
        yes.expect_dtype_of(no, "where_else")?;
        let shape = broadcast_shape(&yes.shape, &no.shape)
            .and_then(|shape| broadcast_shape(&shape, &self.shape))
            .ok_or_else(|| {
                usage!("where_else: {self}, {yes} and {no} do not broadcast to one shape")
            })?;
        Self::empty(&shape, yes.dtype, device_of(&[self, yes, no])?)?.computed(
            Kernel::Select,
            &[&self.expand(&shape)?, &yes.expand(&shape)?, &no.expand(&shape)?],
        )
    }
}

/// Reduces tensors of one shape elementwise, in the order given. Half precision is rounded once.
pub fn combine(op: Reduction, parts: &[&Tensor]) -> Result<Tensor> {
    let first = *parts.first().ok_or_else(|| usage!("combine needs at least one tensor"))?;
    for part in parts {
        part.expect("each tensor to combine", first.dtype, first.shape())?;
    }
    if parts.len() == 1 {
        return first.contiguous();
    }
    let out = Tensor::empty(first.shape(), first.dtype, device_of(parts)?)?;
    if parts.iter().all(|part| part.is_contiguous()) {
        return out.computed(Kernel::Combine(op), parts);
    }
    let dense = parts.iter().map(|part| part.contiguous()).collect::<Result<Vec<_>>>()?;
    out.computed(Kernel::Combine(op), &Vec::from_iter(&dense))
}
