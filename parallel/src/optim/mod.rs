//! Optimizers, whose state is cut as their parameters are, so that a step is each rank's own work.
//!
//! | module | job |
//! |---|---|
//! | `formula` | what an optimizer's author writes; `adamw` and `sgd` are ours |
//! | `gradients` | finishes and measures the gradients |
//! | `member`, `counts` | a parameter's state and master value, and the steps that each has taken |
//! | `batch` | takes a step's parameters through a formula |
//! | `members` | groups, and the course of a step |
//! | `rate`, `schedule` | learning rates |

mod adamw;
mod batch;
mod counts;
mod formula;
mod gradients;
mod member;
mod members;
mod rate;
mod schedule;
mod sgd;

use std::hash::{Hash, Hasher};

use shardwise_dtensor::DTensor;
use shardwise_tensor::seam::program::when_run_again;
use shardwise_tensor::{Call, DType, Result};

use crate::Param;
pub use adamw::AdamW;
pub(crate) use formula::Declared;
pub use formula::{Formula, State, Update};
use gradients::unless_infinite;
pub use gradients::{Clip, clip_grad_norm, reduce_gradients};
pub(crate) use member::MASTER;
use members::Members;
pub use members::{OptimizerState, ParamGroup};
pub use schedule::Schedule;
pub use sgd::Sgd;

/// An [`Optimizer`] that follows a [`Formula`], as [`AdamW`] and [`Sgd`] do.
#[derive(Debug)]
#[must_use]
pub struct Optim<F> {
    formula: F,
    members: Members,
}

impl<F: Formula> Optim<F> {
    /// With no weight decay.
    pub fn from_formula(
        formula: F,
        params: impl IntoIterator<Item = Param>,
        learning_rate: f64,
    ) -> Self {
        Self { formula, members: Members::new(params, learning_rate) }
    }

    /// The weight decay of the parameters whose group sets none. With AdamW, each step shrinks a
    /// parameter by this share of the learning rate.
    pub fn weight_decay(mut self, weight_decay: f64) -> Self {
        self.members.weight_decay = weight_decay;
        self.members.renew();
        self
    }

    /// Changes an option of the formula.
    fn with(mut self, change: impl FnOnce(&mut F)) -> Self {
        change(&mut self.formula);
        self.members.renew();
        self
    }

    /// Gives some parameters options of their own.
    pub fn group(mut self, group: ParamGroup) -> Self {
        self.members.add(group);
        self
    }
}

/// For [`compile`](shardwise_dtensor::compile). It says which optimizer this is, and not how far it has got.
impl<F> Hash for Optim<F> {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.members.identity.hash(hasher);
    }
}

/// What an [`Optimizer`] is made of. Other crates can't name it, so they write a [`Formula`].
pub trait FromFormula {
    fn parts(&self) -> (&dyn Formula, &Members);
    fn parts_mut(&mut self) -> (&dyn Formula, &mut Members);
}

impl<F: Formula> FromFormula for Optim<F> {
    fn parts(&self) -> (&dyn Formula, &Members) {
        (&self.formula, &self.members)
    }

    fn parts_mut(&mut self) -> (&dyn Formula, &mut Members) {
        (&self.formula, &mut self.members)
    }
}

impl<F: Formula> Optimizer for Optim<F> {}

/// Something that updates parameters from their gradients. All ranks must step together.
///
/// A parameter that is frozen or has no gradient is left alone. An optimizer may be made before or
/// after its parameters are sharded. For one of your own, write a [`Formula`].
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
pub trait Optimizer: FromFormula {
    /// The parameters that it updates, each once.
    fn parameters(&self) -> Vec<Param> {
        self.parts().1.parameters()
    }

    /// The learning rate, before any group's scale.
    fn learning_rate(&self) -> f64 {
        self.parts().1.rate.get()
    }

    /// Sets the learning rate of the steps that follow.
    fn set_learning_rate(&mut self, learning_rate: f64) {
        self.parts_mut().1.rate.set(learning_rate);
    }

    /// What it keeps for `param`. All ranks of the parameter's mesh must call it.
    #[track_caller]
    fn state(&self, param: &Param) -> Result<OptimizerState> {
        let (_call, (formula, members)) = (Call::enter("Optimizer::state"), self.parts());
        members.state(formula, param)
    }

    /// Updates the parameters. Gradients that are still pending are reduced first, together.
    ///
    /// It leaves alone the parameters for which [`clip_grad_norm`] found a norm that is not finite.
    /// After a backward call has failed, it is refused until [`zero_grad`](Self::zero_grad).
    #[track_caller]
    fn step(&mut self) -> Result<()> {
        let (_call, (formula, members)) = (Call::enter("step"), self.parts_mut());
        members.check(formula)?;
        members.step(formula, None)
    }

    /// Steps with gradients whose 2-norm is clipped to `limit`, and gives the norm before clipping.
    ///
    /// It is [`clip_grad_norm`] and [`step`](Self::step) with one pass fewer: the update takes the
    /// factor along, and the gradients stay as they are. If the norm is not finite, nothing is
    /// updated. The host first waits for the device, so that a failure there changes no weight.
    #[track_caller]
    fn clip_and_step(&mut self, limit: f64) -> Result<DTensor> {
        self.clip_and_step_with(Clip::l2(limit))
    }

    /// [`clip_and_step`](Self::clip_and_step) with another norm, or a scaled loss.
    #[track_caller]
    fn clip_and_step_with(&mut self, clip: Clip) -> Result<DTensor> {
        let (_call, (formula, members)) = (Call::enter("clip_and_step"), self.parts_mut());
        members.check(formula)?;
        let norm = clip.measure(&members.parameters())?;
        let world = norm.mesh().world().clone();
        world.synchronize()?;
        if world.size() > 1 {
            when_run_again(move || world.synchronize());
        }
        let wide = norm.local_tensor().to_dtype(DType::F64)?;
        members.step(formula, Some(unless_infinite(&clip.factor(&wide)?, &wide)?))?;
        Ok(norm)
    }

    /// Forgets the gradients of its parameters.
    fn zero_grad(&self) {
        self.parameters().iter().for_each(Param::zero_grad);
    }
}
