//! Each operator's checks and result shape, written once above the devices.

mod adamw;
mod attention;
mod elementwise;
mod index;
mod matmul;
mod movement;
mod random;
mod reduce;
mod rows;
mod sample;

pub use adamw::{AdamWStep, AdamWUpdate};
pub use attention::Attention;
pub use random::{Distribution, RandomKey};
pub use reduce::Reduction;
pub use sample::Sampling;

use crate::kernels::{self, Kernels};
use crate::{DType, Device, Result, Tensor, ensure};

impl Tensor {
    /// Whether a kernel has anything to write here.
    #[inline]
    pub(crate) fn needs_values(&self) -> bool {
        !self.is_meta() && self.numel() > 0
    }

    /// Has `kernel` write this new tensor's values, if it has any.
    #[inline]
    pub(crate) fn computed(
        self,
        kernel: impl FnOnce(&dyn Kernels, &Tensor) -> Result<()>,
    ) -> Result<Self> {
        if self.needs_values() {
            kernel(kernels::of(self.device())?, &self)?;
        }
        Ok(self)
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
fn device_of(operands: &[&Tensor]) -> Result<Device> {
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

/// Whether the shapes are equal, but perhaps for `dim`.
fn same_but_for(dim: usize, a: &[usize], b: &[usize]) -> bool {
    a.len() == b.len() && a.iter().zip(b).enumerate().all(|(d, (a, b))| d == dim || a == b)
}
