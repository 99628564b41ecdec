//! A second model with the same values, layouts and wrappers.

use std::any::Any;
use std::collections::{BTreeMap, HashMap};
use std::fmt::Display;
use std::sync::Arc;

use itertools::Itertools;
use shardwise_dtensor::seam::spoil_recording;
use shardwise_tensor::{Call, Result};

use crate::{Module, Param};

/// A module that can be copied with parameters of its own, as for an average of its weights or a
/// frozen reference. Derive it; fields that are marked `#[module(skip)]` are cloned.
///
/// ```
/// # use shardwise_mesh::{DeviceMesh, World};
/// # use shardwise_parallel::{DeepCopy, Linear, Module, Weights};
/// #[derive(Module, DeepCopy)]
/// struct Stack {
///     layers: Vec<Linear>,
/// }
///
/// # let mesh = DeviceMesh::new(&World::solo(), [("tp", 1)])?;
/// let stack = Stack { layers: vec![Linear::new(Weights::random(&mesh, 0), 4, 4)?] };
/// let copy = stack.deep_copy()?;
/// assert!(!copy.layers[0].weight().same(stack.layers[0].weight()));
/// # Ok::<(), shardwise_tensor::Error>(())
/// ```
#[diagnostic::on_unimplemented(note = "add `#[derive(DeepCopy)]` to the type")]
pub trait DeepCopy: Module + Sized {
    /// Builds it again from the copies of its fields, each by this method.
    fn copy_with(&self, copier: &mut Copier) -> Result<Self>;

    /// A module with the same values, layouts and wrappers, which changes apart from this one. What is
    /// tied or frozen here is so there, and it has no gradients.
    ///
    /// All ranks must call it. Nothing is sent, and a value takes more memory only once one of the two
    /// changes it.
    #[track_caller]
    fn deep_copy(&self) -> Result<Self> {
        let _call = Call::enter("deep_copy");
        spoil_recording("it copied a module");
        let (mut copier, params) = (Copier { made: HashMap::new() }, self.parameters());
        // The parameters come first, since data parallelism is copied for those that have a copy.
        let _copies: Vec<_> = params.iter().map(|it| it.copy_with(&mut copier)).try_collect()?;
        params.iter().try_for_each(|param: &Param| param.copy_supplier(&mut copier))?;
        self.copy_with(&mut copier)
    }
}

/// What one [`DeepCopy::deep_copy`] has made so far, so that what is shared is copied once.
pub struct Copier {
    /// By the address of the original.
    made: HashMap<usize, Box<dyn Any>>,
}

impl Copier {
    /// The copy of what lies at `original`, which `make` gives the first time.
    pub(crate) fn once<T: Clone + 'static>(
        &mut self,
        original: *const impl Sized,
        make: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        if let Some(copy) = self.get(original) {
            return Ok(copy);
        }
        let copy = make(self)?;
        self.made.insert(original.addr(), Box::new(copy.clone()));
        Ok(copy)
    }

    pub(crate) fn get<T: Clone + 'static>(&self, original: *const impl Sized) -> Option<T> {
        self.made.get(&original.addr())?.downcast_ref().cloned()
    }
}

impl<T: DeepCopy> DeepCopy for Option<T> {
    fn copy_with(&self, copier: &mut Copier) -> Result<Self> {
        self.as_ref().map(|module| module.copy_with(copier)).transpose()
    }
}

impl<T: DeepCopy> DeepCopy for Vec<T> {
    fn copy_with(&self, copier: &mut Copier) -> Result<Self> {
        self.iter().map(|module| module.copy_with(copier)).collect()
    }
}

impl<T: DeepCopy, const N: usize> DeepCopy for [T; N] {
    fn copy_with(&self, copier: &mut Copier) -> Result<Self> {
        let copies: Vec<_> = self.iter().map(|module| module.copy_with(copier)).try_collect()?;
        Ok(copies.into_iter().collect_array().expect("there is a copy of each"))
    }
}

impl<K: Clone + Display + Ord, T: DeepCopy> DeepCopy for BTreeMap<K, T> {
    fn copy_with(&self, copier: &mut Copier) -> Result<Self> {
        self.iter().map(|(key, module)| Ok((key.clone(), module.copy_with(copier)?))).collect()
    }
}

impl<T: DeepCopy> DeepCopy for Box<T> {
    fn copy_with(&self, copier: &mut Copier) -> Result<Self> {
        T::copy_with(self, copier).map(Box::new)
    }
}

impl<T: DeepCopy + 'static> DeepCopy for Arc<T> {
    fn copy_with(&self, copier: &mut Copier) -> Result<Self> {
        copier.once(Arc::as_ptr(self), |copier| T::copy_with(self, copier).map(Arc::new))
    }
}
