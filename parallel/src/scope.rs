//! What wraps a module's `forward`.

use std::fmt;
use std::sync::{Arc, Mutex};

use shardwise_dtensor::DTensor;
use shardwise_mesh::context;
use shardwise_tensor::{Call, Result};

use crate::data::Unit;
use crate::lock;

/// Changes a module's inputs or outputs.
pub(crate) type Hook = Arc<dyn Fn(&mut [DTensor]) -> Result<()> + Send + Sync>;

/// The place where styles, `fully_shard` and the recorder attach to a module.
///
/// The built-in layers have one. A module of your own needs one only to have its inputs or outputs
/// prepared, to be a unit of `fully_shard`, or to have a row in recordings. Clones share it.
///
/// ```
/// # use shardwise_dtensor::DTensor;
/// # use shardwise_parallel::{Linear, Module, Scope};
/// # use shardwise_tensor::Result;
/// #[derive(Module)]
/// struct Residual {
///     inner: Linear,
///     scope: Scope,
/// }
///
/// impl Residual {
///     fn forward(&self, x: &DTensor) -> Result<DTensor> {
///         self.scope.run(x, |x| x.add(self.inner.forward(x)?))
///     }
/// }
/// ```
#[derive(Clone, Default)]
pub struct Scope(Arc<Mutex<Arc<Wrapping>>>);

#[derive(Clone, Default)]
pub(crate) struct Wrapping {
    label: Option<Arc<str>>,
    pub on_inputs: Vec<Hook>,
    pub on_outputs: Vec<Hook>,
    /// What is gathered while the body runs.
    pub units: Vec<Arc<Unit>>,
}

impl Scope {
    /// A scope that does nothing yet. It gets its path when its model is parallelized.
    pub fn new() -> Self {
        Self::default()
    }

    /// A scope that recordings show as `path`, such as that of the module's
    /// [`Weights`](crate::Weights).
    pub fn named(path: impl fmt::Display) -> Self {
        let scope = Self::new();
        scope.set_label(&path.to_string());
        scope
    }

    /// Runs a module's body on its input.
    #[track_caller]
    pub fn run(
        &self,
        input: &DTensor,
        body: impl FnOnce(&DTensor) -> Result<DTensor>,
    ) -> Result<DTensor> {
        let [output] = self.run_many([input], |[input]| Ok([body(input)?]))?;
        Ok(output)
    }

    /// [`run`](Self::run) for several inputs or outputs.
    #[track_caller]
    pub fn run_many<const N: usize, const M: usize>(
        &self,
        inputs: [&DTensor; N],
        body: impl FnOnce([&DTensor; N]) -> Result<[DTensor; M]>,
    ) -> Result<[DTensor; M]> {
        let wrapping = lock(&self.0).clone();
        let _module = wrapping.label.clone().map(|label| context::module(Some(label)));
        let mut inputs = inputs.map(DTensor::clone);
        for unit in &wrapping.units {
            let _call = Call::enter("Scope::run");
            unit.enter()?;
        }
        wrapping.apply(&wrapping.on_inputs, &mut inputs)?;
        let mut outputs = body(inputs.each_ref())?;
        wrapping.apply(&wrapping.on_outputs, &mut outputs)?;
        wrapping.units.iter().try_for_each(|unit| unit.exit(&mut outputs))?;
        Ok(outputs)
    }

    pub(crate) fn change(&self, change: impl FnOnce(&mut Wrapping)) {
        change(Arc::make_mut(&mut lock(&self.0)));
    }

    pub(crate) fn label(&self) -> Option<Arc<str>> {
        lock(&self.0).label.clone()
    }

    pub(crate) fn set_label(&self, path: &str) {
        self.change(|wrapping| wrapping.label = (!path.is_empty()).then(|| path.into()));
    }

    pub(crate) fn id(&self) -> *const () {
        Arc::as_ptr(&self.0).cast()
    }
}

impl Wrapping {
    #[track_caller]
    fn apply(&self, hooks: &[Hook], tensors: &mut [DTensor]) -> Result<()> {
        let _call = Call::enter("Scope::run");
        hooks.iter().try_for_each(|hook| hook(tensors)).map_err(|error| match &self.label {
            Some(label) => error.about(label),
            None => error,
        })
    }
}

impl fmt::Debug for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Scope({})", self.label().as_deref().unwrap_or_default())
    }
}
