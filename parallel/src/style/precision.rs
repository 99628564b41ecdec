//! Computing in another dtype than the weights are stored in.

use shardwise_dtensor::DTensor;
use shardwise_tensor::{DType, Result};

use super::hook::Hook;
use super::{Site, Style};
use crate::{Level, param};

/// Computes a module in `dtype`, while its weights, their gradients and the optimizer's state keep
/// their own.
///
/// Float inputs are cast as they enter, and [`Param::get`](crate::Param::get) casts each weight.
/// Backward casts it again, so that no second copy of the model is held. Under
/// [`fully_shard`](crate::fully_shard), weights are cast before they travel. Of two such styles,
/// that of the inner module decides.
///
/// ```
/// # use shardwise_dtensor::DTensor;
/// # use shardwise_mesh::{DeviceMesh, World};
/// # use shardwise_parallel::*;
/// # use shardwise_tensor::DType;
/// # let mesh = DeviceMesh::new(&World::solo(), [("tp", 1)])?;
/// let mut layer = Linear::new(Weights::random(&mesh, 0), 4, 4)?;
/// parallelize_module(&mut layer, &mesh, &Plan::new().with("", MixedPrecision::new(DType::BF16)))?;
/// let y = layer.forward(&DTensor::ones([2, 4], &mesh, "R")?)?;
/// y.sum(..)?.backward()?;
/// assert_eq!((y.dtype(), layer.weight().grad()?.unwrap().dtype()), (DType::BF16, DType::F32));
/// # Ok::<(), shardwise_tensor::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct MixedPrecision(DType);

impl MixedPrecision {
    /// With this dtype, which must be a float.
    pub fn new(dtype: DType) -> Self {
        Self(dtype)
    }
}

impl Style for MixedPrecision {
    fn apply(&self, site: &mut Site) -> Result<()> {
        let dtype = param::check_compute_dtype(self.0)?;
        site.compute_in(dtype);
        site.wrap(Hook(Level::Caller, move |inputs: &mut [DTensor]| {
            for input in inputs.iter_mut().filter(|input| input.dtype().is_float()) {
                *input = input.to_dtype(dtype)?;
            }
            Ok(())
        }))
    }
}
