//! New tensors.

use crate::{DType, Device, Result, Scalar, Tensor, tape};

impl Tensor {
    /// A tensor of arbitrary values, which costs nothing to fill.
    #[inline]
    pub fn empty(shape: &[usize], dtype: DType, device: Device) -> Result<Self> {
        Self::allocate(shape, dtype, device).inspect(tape::record_new)
    }

    /// A tensor that holds `value` everywhere.
    pub fn full(
        shape: &[usize],
        value: impl Into<Scalar>,
        dtype: DType,
        device: Device,
    ) -> Result<Self> {
        Self::empty(shape, dtype, device)?.filled(value)
    }

    /// A tensor of zeros.
    pub fn zeros(shape: &[usize], dtype: DType, device: Device) -> Result<Self> {
        Self::full(shape, 0, dtype, device)
    }
}
