//! The learning rate, which a compiled step finds anew in each replay.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use shardwise_dtensor::seam::{Number, at_start, on_host, spoil_recording};
use shardwise_mesh::DeviceMesh;
use shardwise_tensor::{Result, Scalar, Tensor};

/// The bits of an f64.
#[derive(Debug)]
pub(super) struct Rate(Arc<AtomicU64>);

struct Fed(Weak<AtomicU64>);

impl Number for Fed {
    fn get(&self) -> Option<Scalar> {
        let rate = f64::from_bits(self.0.upgrade()?.load(Relaxed));
        (rate.is_finite() && rate >= 0.0).then_some(rate.into())
    }
}

impl Rate {
    pub fn new(rate: f64) -> Self {
        Self(Arc::new(rate.to_bits().into()))
    }

    /// For checks, on which nothing that is computed depends.
    pub fn peek(&self) -> f64 {
        f64::from_bits(self.0.load(Relaxed))
    }

    pub fn get(&self) -> f64 {
        spoil_recording("the host read the learning rate");
        self.peek()
    }

    pub fn set(&mut self, rate: f64) {
        spoil_recording("the learning rate was set within it");
        self.0.store(rate.to_bits(), Relaxed);
    }

    /// As a 0-D tensor of `F64` on the device of `mesh`, whose ranks share it.
    pub fn on(&self, mesh: &DeviceMesh) -> Result<Tensor> {
        let fed = at_start((Arc::as_ptr(&self.0).addr(), 0), Some(mesh), || {
            Fed(Arc::downgrade(&self.0))
        })?;
        fed.map_or_else(|| on_host(self.peek().into()), |(_, rate)| Ok(rate))?
            .to_device(mesh.device())
    }
}
