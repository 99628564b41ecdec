//! A parameter in a deep copy.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use shardwise_tensor::Result;

use super::home::Home;
use super::{Param, Slot};
use crate::{Copier, DeepCopy, lock};

impl DeepCopy for Param {
    fn copy_with(&self, copier: &mut Copier) -> Result<Self> {
        copier.once(self.id(), |copier| {
            let Slot { name, dtype, is_trainable, .. } = &*self.slot;
            // A tensor never changes while it is shared, so both can start with the same one.
            let value = lock(&self.slot.value).clone();
            let copy = Self::with_value(name, *dtype, *is_trainable, value);
            let (from, to) = (&self.slot, &copy.slot);
            to.frozen.store(from.frozen.load(Relaxed), Relaxed);
            *lock(&to.compute_dtype) = *lock(&from.compute_dtype);
            if let Some(Home { stages, meshes, .. }) = from.home.get() {
                let (stages, meshes) = (stages.clone(), meshes.clone());
                to.home.get_or_init(|| Home {
                    stages,
                    meshes,
                    has_terms_elsewhere: Arc::default(),
                });
            }
            for (follower, dim) in self.followers() {
                let follower = follower.copy_with(copier)?;
                lock(&to.followers).push((follower.downgrade(), dim));
            }
            Ok(copy)
        })
    }
}

impl Param {
    /// Gives its copy a supplier like its own, if it has one.
    pub(crate) fn copy_supplier(&self, copier: &mut Copier) -> Result<()> {
        self.supplier.get().map_or(Ok(()), |supplier| supplier.supply_copies(copier))
    }
}
