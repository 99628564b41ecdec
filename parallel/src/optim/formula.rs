//! What the author of an optimizer writes.

use shardwise_dtensor::{DTensor, Layout, Placement};
use shardwise_tensor::{DType, Result, Scalar};

use super::batch::Batch;
use crate::Param;

/// The arithmetic of an optimizer. [`Optim::from_formula`](super::Optim::from_formula) adds groups,
/// master values, reduction, clipping and checkpoints.
///
/// ```
/// # use shardwise_dtensor::DTensor;
/// # use shardwise_mesh::{DeviceMesh, World};
/// # use shardwise_parallel::{Formula, Optim, Optimizer, Param, State, Update};
/// # use shardwise_tensor::Result;
/// struct Adagrad;
///
/// impl Formula for Adagrad {
///     fn state(&self, _: &Param) -> Vec<State> {
///         vec![State::new("squares")]
///     }
///
///     fn update(&self, p: &mut Update) -> Result<()> {
///         p.state[0] = p.state[0].add(p.gradient.pow(2)?)?;
///         let direction = p.gradient.div(p.state[0].sqrt()?.add(1e-10)?)?;
///         p.value = p.value.sub(direction.mul(&p.learning_rate)?)?;
///         Ok(())
///     }
/// }
///
/// # let mesh = DeviceMesh::new(&World::solo(), [("tp", 1)])?;
/// let gain = Param::new("gain", &DTensor::ones([2], &mesh, "R")?);
/// let mut optimizer = Optim::from_formula(Adagrad, [gain.clone()], 0.25);
/// gain.get()?.mul(3.0)?.sum(..)?.backward()?;
/// optimizer.step()?;
/// assert_eq!(gain.value()?.to_vec::<f32>()?, [0.75, 0.75]);
/// # Ok::<(), shardwise_tensor::Error>(())
/// ```
pub trait Formula {
    /// The tensors that it keeps for `param`, from one step to the next.
    fn state(&self, param: &Param) -> Vec<State>;

    /// Gives one parameter its new value and state, as it would on one device.
    fn update(&self, param: &mut Update) -> Result<()>;

    /// Refuses options that make no sense. It is asked before a step changes anything.
    fn check(&self) -> Result<()> {
        Ok(())
    }

    /// Updates all parameters of a step. A formula of the library may have a kernel for that.
    fn update_all(&self, batch: &mut Batch) -> Result<()> {
        batch.each(|param| self.update(param))
    }
}

/// One parameter's step. A [`Formula`] replaces `value` and `state`, with tensors of the same
/// shapes in any layout. They are then converted to the dtypes that they came in.
#[derive(Debug)]
#[non_exhaustive]
pub struct Update {
    /// The value. For a half-precision parameter it is the master value, in f32.
    pub value: DTensor,
    /// The tensors that [`Formula::state`] declared, in its order.
    pub state: Vec<DTensor>,
    /// The gradient, reduced and clipped, in the dtype and the layout of `value`.
    pub gradient: DTensor,
    /// The rate of the parameter's group, as a 0-D tensor in the dtype of `value`.
    pub learning_rate: DTensor,
    /// Which update of this parameter it is, counting from 1, as a tensor like `learning_rate`.
    pub step: DTensor,
    /// The weight decay of the parameter's group, which the formula is to apply.
    pub weight_decay: f64,
}

/// A tensor that a [`Formula`] keeps for a parameter.
///
/// It is cut as the parameter is along each dim in which both have the same size, and whole along
/// the others. So for a matrix, `[rows, 1]` follows its rows and `[1, columns]` its columns.
#[derive(Clone, Debug)]
#[must_use]
pub struct State {
    name: &'static str,
    shape: Option<Vec<usize>>,
    dtype: Option<DType>,
    initial: Scalar,
}

/// A [`State`] of a given parameter.
pub(crate) struct Declared {
    pub name: &'static str,
    pub layout: Layout,
    pub dtype: DType,
    initial: Scalar,
}

impl State {
    /// Zeros of the parameter's shape, in the dtype of [`Update::value`]. Checkpoints store it
    /// under `name`.
    pub fn new(name: &'static str) -> Self {
        Self { name, shape: None, dtype: None, initial: 0.into() }
    }

    /// With another shape.
    pub fn shape(self, shape: impl AsRef<[usize]>) -> Self {
        Self { shape: Some(shape.as_ref().to_vec()), ..self }
    }

    /// With another dtype.
    pub fn dtype(self, dtype: DType) -> Self {
        Self { dtype: Some(dtype), ..self }
    }

    /// With `value` in each element before the first update.
    pub fn initial(self, value: impl Into<Scalar>) -> Self {
        Self { initial: value.into(), ..self }
    }

    pub(super) fn of(self, param: &Param) -> Result<Declared> {
        let (Self { name, shape, dtype, initial }, mut layout) = (self, param.layout().reduced());
        if let Some(shape) = shape.filter(|shape| shape != param.shape()) {
            let is_shared = |dim: usize| shape.get(dim) == param.shape().get(dim);
            let kept = layout.placements().into_iter().map(|placement| match &placement {
                Placement::Shard(shard) if is_shared(shard.dim() as usize) => placement,
                _ => Placement::Replicate,
            });
            layout = Layout::new(&shape, layout.mesh(), Vec::from_iter(kept))?;
        }
        Ok(Declared { name, layout, dtype: dtype.unwrap_or(param.dtype().accumulator()), initial })
    }
}

impl Declared {
    pub fn fresh(&self) -> Result<DTensor> {
        DTensor::full_in(&self.layout, self.initial, self.dtype)
    }
}
