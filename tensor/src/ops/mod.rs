//! Each operator's checks and result shape, written once above the devices.

pub(crate) mod adamw;
pub(crate) mod attention;
mod create;
pub(crate) mod elementwise;
pub(crate) mod index;
pub(crate) mod matmul;
pub(crate) mod movement;
pub(crate) mod random;
pub(crate) mod reduce;
pub(crate) mod rows;
pub(crate) mod sample;

use crate::{DType, Device, Kernel, Result, Scalar, Tensor, dispatch, ensure};

impl Tensor {
    /// This new tensor, with the values that `kernel` computes from `reads`.
    #[inline]
    pub(crate) fn computed(mut self, kernel: Kernel, reads: &[&Tensor]) -> Result<Self> {
        dispatch::run(kernel, [&mut self], reads)?;
        Ok(self)
    }

    /// This new tensor, with `value` everywhere.
    fn filled(self, value: impl Into<Scalar>) -> Result<Self> {
        self.computed(Kernel::Fill(value.into()), &[])
    }

    /// Checks that the operand called `role` has this dtype and shape.
    fn expect(&self, role: &str, dtype: DType, shape: &[usize]) -> Result<()> {
        ensure!(
            self.dtype == dtype && self.shape() == shape,
            "{role} must be {dtype}{shape:?}, not {self}"
        );
        Ok(())
    }

    fn expect_float(&self, op: &str) -> Result<()> {
        ensure!(self.dtype.is_float(), "{op} needs floats, not {self}: cast it first");
        Ok(())
    }

    #[inline]
    fn expect_dtype_of(&self, other: &Tensor, op: &str) -> Result<()> {
        ensure!(
            self.dtype == other.dtype,
            "{op} needs one dtype, not {self} and {other}: cast one of them"
        );
        Ok(())
    }

    /// This tensor, or a copy of it, with adjacent elements along the last dim.
    fn with_dense_rows(&self) -> Result<Self> {
        if self.strides.last() == Some(&1) { Ok(self.clone()) } else { self.contiguous() }
    }
}

/// Where the result of these operands lives.
#[inline]
pub(crate) fn device_of(operands: &[&Tensor]) -> Result<Device> {
    if operands.iter().any(|operand| operand.is_meta()) {
        return Ok(Device::Meta);
    }
    let first = operands[0];
    for other in &operands[1..] {
        ensure!(
            other.device() == first.device(),
            "operands are on different devices, {first:?} and {other:?}: move one with to_device"
        );
    }
    Ok(first.device())
}
