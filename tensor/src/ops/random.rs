//! Random numbers that are a function of their position.

use crate::random::Draw;
use crate::tensor::Dims;
use crate::{DType, Device, Kernel, Result, Tensor, ensure};

/// Random floats, with one dim for each list of offsets.
pub fn random(draw: Draw, dtype: DType, device: Device) -> Result<Tensor> {
    ensure!(dtype.is_float(), "random numbers are floats, not {dtype}");
    let (start, spread) = draw.distribution.start_and_spread();
    ensure!(
        start.is_finite() && spread.is_finite() && spread >= 0.0,
        "cannot draw from {:?}: it must be finite, and its spread not negative",
        draw.distribution
    );
    let shape: Dims = draw.offsets.iter().map(Vec::len).collect();
    Tensor::empty(&shape, dtype, device)?.computed(Kernel::Random(draw.into()), &[])
}
