//! What wraps a module's `forward`.

use std::fmt;
use std::sync::{Arc, Mutex};

use itertools::Itertools;
use shardwise_dtensor::DTensor;
use shardwise_dtensor::seam::{State, uses};
use shardwise_tensor::context::MODULE;
use shardwise_tensor::{Call, Result, ensure, usage};

use crate::{Copier, DeepCopy, Module, lock};

/// Something that runs around a module's `forward`. Styles, mixed precision and `fully_shard` are
/// wrappers, and a [`Style`](crate::Style) adds one of yours with [`Site::wrap`](crate::Site::wrap).
///
/// Its parameters become the wrapped module's, under the names that it gives them.
///
/// ```
/// # use shardwise_dtensor::DTensor;
/// # use shardwise_mesh::{DeviceMesh, World};
/// # use shardwise_parallel::*;
/// # use shardwise_tensor::Result;
/// #[derive(Module)]
/// struct Gained {
///     gain: Param,
/// }
///
/// impl Wrapper for Gained {
///     fn forward(&self, inputs: Vec<DTensor>, inner: Inner) -> Result<Vec<DTensor>> {
///         inner.run(inputs)?.iter().map(|output| output.mul(self.gain.get()?)).collect()
///     }
/// }
///
/// # let mesh = DeviceMesh::new(&World::solo(), [("tp", 1)])?;
/// let weights = Weights::random(&mesh, 0);
/// let layer = Linear::without_bias(&weights, 4, 4)?;
/// layer.named_modules()[0].wrap(Gained { gain: weights.param("gain", [4], Init::Ones)? })?;
/// assert_eq!(layer.named_parameters()[1].0, "gain");
/// # Ok::<(), shardwise_tensor::Error>(())
/// ```
pub trait Wrapper: Module + Send + Sync + 'static {
    /// Gives the module's outputs, usually by way of [`inner.run`](Inner::run).
    fn forward(&self, inputs: Vec<DTensor>, inner: Inner) -> Result<Vec<DTensor>>;

    /// Where it stands among the module's other wrappers.
    fn level(&self) -> Level {
        Level::Body
    }

    /// Whether it hands on whatever [`inner.run`](Inner::run) gives, and asks nothing of its shape
    /// or values. A module may then give a loss where it would give logits.
    fn passes_outputs(&self) -> bool {
        false
    }

    /// The wrapper that a [deep copy](DeepCopy::deep_copy) of its module gets, or `None` if the two
    /// can share this one. One that has parameters gives `Some(Box::new(self.copy_with(copier)?))`.
    fn for_copy(&self, _copier: &mut Copier) -> Result<Option<Box<dyn Wrapper>>> {
        Ok(None)
    }
}

/// Where a [`Wrapper`] stands, from the outside in, whenever it was added.
///
/// Within a level, a later wrapper goes around the earlier ones. At `Inputs` it goes within them,
/// so that both inputs and outputs are changed in the order of a plan.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Level {
    /// It makes the parameters ready, as `fully_shard` does.
    Parameters,
    /// It brings the inputs to the module's pipeline stage.
    Stage,
    /// It sees inputs and outputs as the module's caller does.
    Caller,
    /// It lays out the outputs, as styles do.
    Outputs,
    /// It lays out the inputs.
    Inputs,
    /// It sees inputs and outputs as the module's own code does. What it adds to a pending sum is
    /// reduced with it.
    Body,
}

type Body<'a> = dyn FnMut(Vec<DTensor>) -> Result<Vec<DTensor>> + 'a;

/// What a [`Wrapper`] is around: the wrappers within it, and then the module's own code.
pub struct Inner<'a> {
    path: Option<&'a str>,
    wrappers: &'a [Arc<dyn Wrapper>],
    body: &'a mut Body<'a>,
}

impl<'a> Inner<'a> {
    /// Runs it, on as many inputs as the wrapper got.
    pub fn run(self, inputs: Vec<DTensor>) -> Result<Vec<DTensor>> {
        match self.wrappers {
            [] => (self.body)(inputs),
            [next, wrappers @ ..] => next.forward(inputs, Self { wrappers, ..self }),
        }
    }

    /// The module's path, if it has one.
    pub fn path(&self) -> Option<&'a str> {
        self.path
    }
}

/// The place where [`Wrapper`]s attach to a module, and from which recordings take its name.
///
/// The built-in layers have one. A module of your own needs one only to be wrapped, as it is to
/// have its inputs prepared or to be a unit of `fully_shard`, or to have a row in recordings.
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
pub struct Scope(Arc<Shared>);

#[derive(Default)]
struct Shared(Mutex<Arc<Wrapping>>);

impl State for Shared {
    /// A wrapper is never taken off.
    fn settings(&self) -> Option<u64> {
        Some(lock(&self.0).wrappers.len() as u64)
    }
}

#[derive(Clone, Default)]
struct Wrapping {
    label: Option<Arc<str>>,
    is_built_in: bool,
    /// Outermost first.
    wrappers: Vec<Arc<dyn Wrapper>>,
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
        uses(&self.0);
        let wrapping = lock(&self.0.0).clone();
        let _module = wrapping.label.clone().map(|label| MODULE.set(Some(label)));
        if wrapping.wrappers.is_empty() {
            return body(inputs);
        }
        // What the wrappers do is the work of this call, but the body's calls are its own.
        let (outer, _call, mut body) = (Call::current(), Call::enter("Scope::run"), Some(body));
        let mut body = |inputs: Vec<DTensor>| {
            let inputs: [DTensor; N] = wrapping.counted("inputs", inputs)?;
            let (body, _call) = (body.take().expect("an `Inner` runs once"), Call::resume(outer));
            body(inputs.each_ref()).map(Vec::from)
        };
        let (path, wrappers) = (wrapping.label.as_deref(), &wrapping.wrappers);
        let inputs = inputs.into_iter().cloned().collect_vec();
        wrapping.counted("outputs", Inner { path, wrappers, body: &mut body }.run(inputs)?)
    }

    /// Whether all its wrappers [pass the outputs on](Wrapper::passes_outputs).
    pub fn passes_outputs(&self) -> bool {
        self.wrappers().iter().all(|wrapper| wrapper.passes_outputs())
    }

    /// That of a layer of this crate, whose `forward` is known to run it.
    pub(crate) fn built_in(path: impl fmt::Display) -> Self {
        let scope = Self::named(path);
        Arc::make_mut(&mut lock(&scope.0.0)).is_built_in = true;
        scope
    }

    pub(crate) fn is_built_in(&self) -> bool {
        lock(&self.0.0).is_built_in
    }

    pub(crate) fn add(&self, wrapper: Arc<dyn Wrapper>) {
        let (mut wrapping, level) = (lock(&self.0.0), wrapper.level());
        let wrappers = &mut Arc::make_mut(&mut wrapping).wrappers;
        let stays_outside =
            |other: Level| other < level || other == level && level == Level::Inputs;
        wrappers.insert(wrappers.partition_point(|other| stays_outside(other.level())), wrapper);
    }

    pub(crate) fn wrappers(&self) -> Vec<Arc<dyn Wrapper>> {
        lock(&self.0.0).wrappers.clone()
    }

    pub(crate) fn label(&self) -> Option<Arc<str>> {
        lock(&self.0.0).label.clone()
    }

    pub(crate) fn set_label(&self, path: &str) {
        Arc::make_mut(&mut lock(&self.0.0)).label = (!path.is_empty()).then(|| path.into());
    }

    pub(crate) fn id(&self) -> *const () {
        Arc::as_ptr(&self.0).cast()
    }
}

impl DeepCopy for Scope {
    fn copy_with(&self, copier: &mut Copier) -> Result<Self> {
        let mut wrapping = Wrapping::clone(&lock(&self.0.0));
        for wrapper in &mut wrapping.wrappers {
            let copy = wrapper.for_copy(copier)?;
            ensure!(
                copy.is_some() || wrapper.parameters().is_empty(),
                "a wrapper of {} has parameters, which a copy must not share; implement \
                 `Wrapper::for_copy` for it",
                wrapping.label.as_deref().unwrap_or("the module")
            );
            if let Some(copy) = copy {
                *wrapper = copy.into();
            }
        }
        Ok(Self(Arc::new(Shared(Mutex::new(Arc::new(wrapping))))))
    }
}

impl Wrapping {
    fn counted<const N: usize>(&self, side: &str, tensors: Vec<DTensor>) -> Result<[DTensor; N]> {
        tensors.try_into().map_err(|tensors: Vec<_>| {
            let module = self.label.as_deref().unwrap_or("the module");
            usage!("a wrapper of {module} gave {} {side}, but its scope has {N}", tensors.len())
        })
    }
}

impl fmt::Debug for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Scope({})", self.label().as_deref().unwrap_or_default())
    }
}
