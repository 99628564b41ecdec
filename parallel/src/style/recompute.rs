//! Computing a module's activations again in backward, instead of keeping them.

use std::fmt;

use shardwise_dtensor::DTensor;
use shardwise_dtensor::seam::recomputed;
use shardwise_tensor::Result;
use shardwise_tensor::seam::program::Policy;

use super::{Site, Style};
use crate::{Inner, Level, Module, Visitor, Wrapper};

/// Has a module keep only its inputs for backward, which computes the rest again. This is
/// activation checkpointing, for any module that has a [`Scope`](crate::Scope).
///
/// The module's `forward` runs once, as the closure of a [`checkpoint`](shardwise_dtensor::checkpoint)
/// does, and no bit of any result changes. Inputs are kept as the caller gave them, before any
/// style gathers them. Under [`fully_shard`](crate::fully_shard), it takes no further gather.
///
/// ```
/// # use shardwise_dtensor::DTensor;
/// # use shardwise_mesh::{DeviceMesh, World};
/// # use shardwise_parallel::*;
/// # let mesh = DeviceMesh::new(&World::solo(), [("tp", 1)])?;
/// let mut layers = vec![Linear::new(Weights::random(&mesh, 0), 4, 4)?];
/// parallelize_module(&mut layers, &mesh, &Plan::new().with("*", Recompute::new()))?;
/// layers[0].forward(&DTensor::ones([2, 4], &mesh, "R")?)?.sum(..)?.backward()?;
/// # Ok::<(), shardwise_tensor::Error>(())
/// ```
#[derive(Clone, Default, PartialEq, Eq)]
#[must_use]
pub struct Recompute(Policy);

impl Recompute {
    /// Full recomputation, which also repeats the collectives that lead to a saved value.
    pub fn new() -> Self {
        Self(Policy::Full)
    }

    /// Keeps those results of matrix products, attention and collectives that backward needs, and
    /// computes the rest again from them. It multiplies no matrix twice, and sends nothing more.
    pub fn selective() -> Self {
        Self(Policy::Selective)
    }
}

impl fmt::Debug for Recompute {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Recompute::{}()", if self.0 == Policy::Full { "new" } else { "selective" })
    }
}

impl Style for Recompute {
    fn apply(&self, site: &mut Site) -> Result<()> {
        site.wrap(Recomputing(self.0))
    }
}

struct Recomputing(Policy);

impl Module for Recomputing {
    fn visit(&self, _: &mut Visitor) {}
}

impl Wrapper for Recomputing {
    fn forward(&self, inputs: Vec<DTensor>, inner: Inner) -> Result<Vec<DTensor>> {
        recomputed(self.0, || inner.run(inputs))
    }

    /// Within `fully_shard`, whose gather for backward then serves the replay too.
    fn level(&self) -> Level {
        Level::Caller
    }

    fn passes_outputs(&self) -> bool {
        true
    }
}
