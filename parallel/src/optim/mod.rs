//! Optimizers, whose state is cut as their parameters are, so that a step is each rank's own work.
//!
//! `gradients` finishes and measures the gradients, `members` walks the parameters and keeps their
//! state, and `adamw` and `sgd` are the formulas.

mod adamw;
mod gradients;
mod members;
mod schedule;
mod sgd;

use std::collections::BTreeMap;

use shardwise_dtensor::DTensor;
use shardwise_tensor::{Call, DType, Result};

use crate::Param;
pub use adamw::AdamW;
pub use gradients::{Clip, clip_grad_norm, reduce_gradients};
pub use members::ParamGroup;
pub use schedule::Schedule;
pub use sgd::Sgd;

/// Something that updates parameters from their gradients. All ranks must step together.
///
/// A parameter that is frozen or has no gradient is left alone. An optimizer may be made before or
/// after its parameters are sharded.
///
/// ```
/// # use shardwise_dtensor::DTensor;
/// # use shardwise_mesh::{DeviceMesh, launch};
/// # use shardwise_parallel::{AdamW, Optimizer, Param};
/// launch(2, |world| {
///     let mesh = DeviceMesh::new(&world, [("tp", 2)])?;
///     let weight = Param::new("weight", &DTensor::ones([4], &mesh, "S(0)")?);
///     let mut optimizer = AdamW::new([weight.clone()], 1e-3);
///
///     weight.get()?.sum(..)?.backward()?;
///     let norm = optimizer.clip_and_step(1.0)?;
///     optimizer.zero_grad();
///     assert_eq!(norm.item::<f32>()?, 2.0);
///     Ok(())
/// })?;
/// # Ok::<(), shardwise_tensor::Error>(())
/// ```
pub trait Optimizer {
    /// The parameters that it updates, each once.
    fn parameters(&self) -> Vec<Param>;

    /// The learning rate, before any group's scale.
    fn learning_rate(&self) -> f64;

    /// Sets the learning rate of the steps that follow.
    fn set_learning_rate(&mut self, learning_rate: f64);

    /// [`step`](Self::step), as if each gradient had been multiplied by `scale`.
    fn step_scaled(&mut self, scale: f64) -> Result<()>;

    /// The names of the tensors that it keeps for `param` once it has updated it.
    fn state_names(&self, param: &Param) -> Vec<&'static str>;

    /// What it keeps for `param`, for a checkpoint.
    fn state(&self, param: &Param) -> Result<OptimizerState>;

    /// Replaces what it keeps for `param`, whose value has been restored already.
    fn set_state(&mut self, param: &Param, state: OptimizerState) -> Result<()>;

    /// Updates the parameters. Gradients that are still pending are reduced first, together.
    #[track_caller]
    fn step(&mut self) -> Result<()> {
        let _call = Call::enter("step");
        self.step_scaled(1.0)
    }

    /// Steps with gradients whose 2-norm is clipped to `limit`, and gives the norm before clipping.
    ///
    /// It is [`clip_grad_norm`] and [`step`](Self::step) with one pass fewer: the update takes the
    /// factor along, and the gradients stay as they are. For that the host waits for the norm,
    /// unless it is shape-only. If the norm is not finite, nothing is updated.
    #[track_caller]
    fn clip_and_step(&mut self, limit: f64) -> Result<DTensor> {
        self.clip_and_step_with(Clip::l2(limit))
    }

    /// [`clip_and_step`](Self::clip_and_step) with another norm, or a scaled loss.
    #[track_caller]
    fn clip_and_step_with(&mut self, clip: Clip) -> Result<DTensor> {
        let _call = Call::enter("clip_and_step");
        let norm = clip.measure(&self.parameters())?;
        let value = norm.full_tensor()?.to_dtype(DType::F64)?;
        let value = if value.is_meta() { 0.0 } else { value.to_vec::<f64>()?[0] };
        if value.is_finite() {
            self.step_scaled(clip.factor(value))?;
        }
        Ok(norm)
    }

    /// Forgets the gradients of its parameters.
    fn zero_grad(&self) {
        self.parameters().iter().for_each(Param::zero_grad);
    }
}

/// What an [`Optimizer`] keeps for one parameter.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct OptimizerState {
    /// How many times the parameter has been updated.
    pub steps: u64,
    /// Tensors of the parameter's shape, in its accumulator dtype. There are none before the first
    /// update.
    pub tensors: BTreeMap<&'static str, DTensor>,
}

impl OptimizerState {
    /// The state after `steps` updates.
    pub fn new(steps: u64, tensors: impl IntoIterator<Item = (&'static str, DTensor)>) -> Self {
        Self { steps, tensors: tensors.into_iter().collect() }
    }
}
