//! A parameter in a compiled step.

use std::sync::atomic::Ordering::Relaxed;

use shardwise_dtensor::DTensor;
use shardwise_dtensor::seam::State;

use super::{Slot, Value};
use crate::lock;
use crate::source::Source;

/// The bits of the settings that a step may change.
const FROZEN: u64 = 1;
const HAS_TERMS_ELSEWHERE: u64 = 2;

impl State for Slot {
    fn settings(&self) -> Option<u64> {
        let (home, has_supplier) =
            (self.home.get(), self.supplier.upgrade().is_some_and(|it| it.get().is_some()));
        let has_terms_elsewhere = home.is_some_and(|home| home.has_terms_elsewhere.load(Relaxed));
        let flags = [
            self.frozen.load(Relaxed),
            has_terms_elsewhere,
            home.is_some(),
            has_supplier,
            self.first_run.get().is_some(),
        ];
        let settings = flags
            .into_iter()
            .rfold(self.compute_dtype() as u64, |all, flag| all << 1 | u64::from(flag));
        // Clipping has left a norm for the optimizer to look at.
        lock(&self.measured_norm).is_none().then_some(settings)
    }

    fn visit(&self, each: &mut dyn FnMut(&mut DTensor)) {
        if let Value::Held(tensor) = &mut *lock(&self.value) {
            each(tensor);
        }
    }

    fn clear(&self) {
        self.will_change();
        let mut value = lock(&self.value);
        if let Value::Held(tensor) = &*value {
            *value = Value::Unread(Source::Lent, tensor.layout().clone());
        }
    }

    fn set(&self, tensors: Vec<DTensor>, settings: u64) {
        self.frozen.store(settings & FROZEN != 0, Relaxed);
        self.home.get().inspect(|home| {
            home.has_terms_elsewhere.store(settings & HAS_TERMS_ELSEWHERE != 0, Relaxed)
        });
        for tensor in tensors {
            *lock(&self.value) = Value::Held(tensor);
            self.revision.fetch_add(1, Relaxed);
        }
    }
}
