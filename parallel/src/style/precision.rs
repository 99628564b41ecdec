//! Computing in another dtype than the weights are stored in, and what then travels.

use std::collections::HashMap;
use std::fmt;

use shardwise_dtensor::DTensor;
use shardwise_tensor::context::NARROW;
use shardwise_tensor::{DType, Result, ensure};

use super::hook::{Hook, Within};
use super::{Site, Style};
use crate::module::Tree;
use crate::{Level, Param, param};

/// Computes a module in `dtype`, while its weights, their gradients and the optimizer's state keep
/// their own.
///
/// Float inputs are cast as they enter, and [`Param::get`](crate::Param::get) casts each trainable
/// weight. Backward casts it again, so that no second copy of the model is held. Under
/// [`fully_shard`](crate::fully_shard), weights are cast before they travel. Of two such styles,
/// that of the inner module decides, whichever came first.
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
#[derive(Clone)]
#[must_use]
pub struct MixedPrecision(DType);

impl MixedPrecision {
    /// With this dtype, which must be a float.
    pub fn new(dtype: DType) -> Self {
        Self(dtype)
    }
}

impl fmt::Debug for MixedPrecision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "MixedPrecision::new(DType::{})", self.0.to_string().to_uppercase())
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

/// The compute dtype of each parameter within the modules that have one, by their paths, and how
/// many parameters the module has that decides it.
pub(super) fn assign(
    tree: &Tree,
    dtypes: &HashMap<&str, DType>,
) -> Result<Vec<(Param, DType, usize)>> {
    let mut innermost = vec![None; tree.params.len()];
    for node in &tree.nodes {
        if let Some(&dtype) = dtypes.get(node.path.as_str()) {
            innermost[node.params.clone()].fill(Some((dtype, node.params.len())));
        }
    }
    let (mut assigned, mut first_of) = (Vec::new(), HashMap::new());
    for ((path, param), chosen) in tree.params.iter().zip(innermost) {
        let Some((dtype, extent)) = chosen.filter(|_| param.is_trainable()) else { continue };
        let (first, other) = *first_of.entry(param.id()).or_insert((path, dtype));
        ensure!(
            other == dtype,
            "{first} and {path} are one parameter, so it can't compute in both {other} and {dtype}"
        );
        assigned.push((param.clone(), dtype, extent));
    }
    Ok(assigned)
}

/// Rounds each rank's term of a half-precision sum, and sums the terms as they are.
///
/// Within the module, forward and backward, reductions then move half the bytes. In return, results
/// depend on the mesh in their last places, and a term can overflow where the sum would not.
#[derive(Clone, Default)]
#[must_use]
#[non_exhaustive]
pub struct NarrowWire;

impl NarrowWire {
    /// The style.
    pub fn new() -> Self {
        Self
    }
}

impl fmt::Debug for NarrowWire {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("NarrowWire::new()")
    }
}

impl Style for NarrowWire {
    fn apply(&self, site: &mut Site) -> Result<()> {
        site.wrap(Within(Level::Caller, || NARROW.set(true)))
    }
}
