//! Random numbers that are a function of their position.

use crate::context::UNCOUNTED;
use crate::random::Draw;
use crate::tensor::Dims;
use crate::{DType, Device, Kernel, Result, Tensor, ensure};

/// Random floats, with one dim for each list of offsets.
pub fn random(draw: Draw, dtype: DType, device: Device) -> Result<Tensor> {
    let none = {
        let _uncounted = UNCOUNTED.set(true);
        Tensor::from_slice(&[0_i64], &[])?.to_device(device)?
    };
    random_after(draw, &none, dtype)
}

/// [`random`] for the sequence that is so many `streams` after that of `draw`, on the device of that
/// 0-D `I64` tensor.
pub fn random_after(draw: Draw, streams: &Tensor, dtype: DType) -> Result<Tensor> {
    ensure!(dtype.is_float(), "random numbers are floats, not {dtype}");
    let (start, spread) = draw.distribution.start_and_spread();
    ensure!(
        start.is_finite() && spread.is_finite() && spread >= 0.0,
        "cannot draw from {:?}: it must be finite, and its spread not negative",
        draw.distribution
    );
    let shape: Dims = draw.offsets.iter().map(Vec::len).collect();
    let out = Tensor::empty(&shape, dtype, streams.device())?;
    if !matches!(out.device(), Device::Cuda(_)) || shape.is_empty() {
        return out.computed(Kernel::Random(draw.into()), &[streams]);
    }
    let (_uncounted, table) = (UNCOUNTED.set(true), draw.table());
    let table = Tensor::from_slice(&table, &[table.len()])?.to_device(out.device())?;
    out.computed(Kernel::Random(draw.into()), &[streams, &table])
}
