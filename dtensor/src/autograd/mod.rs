//! Reverse-mode differentiation, above sharding.
//!
//! Formulas are written in `DTensor` operators on global values, so they hold on every mesh. Before
//! a formula runs, its gradient is brought to the layout in which the value was made. Until then,
//! contributions add up as they are, pending or not, so a value with many uses is reduced once.
//!
//! `graph` records the nodes, `engine` walks them in their `order`, and `saved` holds what formulas
//! need. Contributions wait in `sums`, and `terms` relates those that lie beyond one mesh. A leaf's end
//! in a `gradient`, and a `sink` takes those of several leaves together. `tail` finds what no saved
//! value comes of.

mod engine;
mod gradient;
mod graph;
mod order;
mod saved;
mod sink;
mod staged;
mod sums;
mod tail;
pub(crate) mod terms;

use std::sync::atomic::Ordering::Relaxed;

use shardwise_mesh::DeviceMesh;
use shardwise_mesh::seam::check_owner;
use shardwise_tensor::context::NO_GRAD;
use shardwise_tensor::{Call, DType, Result, ensure, usage};

use crate::DTensor;

pub use engine::after_backward;
pub use gradient::Gradient;
pub use graph::Backward;
pub(crate) use graph::{Crossed, Edge, Part};
pub use saved::{Saved, from_source};
pub use sink::Sink;
pub use staged::{on_stage, stand_in};
pub(crate) use tail::tail;
pub(crate) use terms::Terms;

/// Runs `body` without recording any history. A thread that it spawns must enter the
/// [context](shardwise_mesh::World::context) to be part of that.
pub fn no_grad<T>(body: impl FnOnce() -> T) -> T {
    let _no_grad = (NO_GRAD.set(true), graph::NoGradElsewhere::announce());
    body()
}

/// Whether operators on this thread record history: not within [`no_grad`], nor within backward.
#[inline]
pub fn is_grad_enabled() -> bool {
    !NO_GRAD.get()
}

/// Marks the gradients that the rank of `mesh` has so far as incomplete, as a failed backward does.
pub fn abandon_gradients(mesh: &DeviceMesh) {
    gradient::Calls::of(mesh).failed.fetch_add(1, Relaxed);
}

impl Gradient {
    /// `value` as a leaf whose gradient is added here as `dtype`, cut as `value` is but with any
    /// pending sum left pending. Parameters use it, so that their gradients can be reduced together
    /// and once a step.
    pub fn track(&self, value: &DTensor, dtype: DType) -> Result<DTensor> {
        value.leaf(self.clone(), Backward::new(&[]).keep_pending().taking(dtype))
    }
}

impl DTensor {
    /// This value as a leaf: after backward, [`grad`](Self::grad) has its gradient, in its layout.
    #[track_caller]
    pub fn requires_grad(&self) -> Result<DTensor> {
        let _call = Call::enter("requires_grad");
        self.leaf(Gradient::of_leaf(self), Backward::new(&[]))
    }

    /// Whether a gradient would flow back through this tensor.
    pub fn is_tracked(&self) -> bool {
        self.parts().history.is_some()
    }

    /// The gradient of a leaf, summed over the backward calls so far.
    pub fn grad(&self) -> Option<DTensor> {
        self.parts().history.as_ref()?.gradient()?.get()
    }

    /// The same value without its history.
    #[must_use]
    pub fn detach(&self) -> DTensor {
        let mut detached = self.clone();
        if self.is_tracked() {
            detached.parts_mut().history = None;
        }
        detached
    }

    /// Adds the gradient of this one-element tensor to the leaves that it came from. What the
    /// graph saved is freed on the way, so a graph serves one backward call.
    #[track_caller]
    pub fn backward(&self) -> Result<()> {
        let _call = Call::enter("backward");
        ensure!(
            self.numel() == 1,
            "backward needs one element, but got {}; reduce it, or use backward_with",
            self.summary()
        );
        self.backward_with(&DTensor::constant(self.layout(), 1.into(), self.dtype())?)
    }

    /// [`backward`](Self::backward) from a tensor of any shape, given its gradient.
    #[track_caller]
    pub fn backward_with(&self, gradient: &DTensor) -> Result<()> {
        let _call = Call::enter("backward");
        let root = self.parts().history.as_ref().ok_or_else(|| {
            usage!(
                "{} has no history: nothing that it came from requires a gradient",
                self.summary()
            )
        })?;
        check_owner(self.mesh().world())?;
        gradient::Calls::of(self.mesh()).begun.fetch_add(1, Relaxed);
        engine::run(root, self, gradient).inspect_err(|_| abandon_gradients(self.mesh()))
    }

    /// Gives an operator's result its backward formula.
    ///
    /// `formula(i, saved, gradient)` returns the gradient of `inputs[i]`, and is called only for
    /// inputs that need one. `gradient` is cut as the result is, and is not pending.
    ///
    /// ```
    /// # use shardwise_dtensor::{DTensor, Rule};
    /// # use shardwise_tensor::{Binary, Result};
    /// fn square(x: &DTensor) -> Result<DTensor> {
    ///     let operands = Rule::new("...->...").align("square", &[x])?;
    ///     let y = operands.output(operands.piece(0).binary(Binary::Mul, operands.piece(0))?)?;
    ///     let x = &operands.inputs()[0];
    ///     Ok(y.with_gradient(&[x], [x], |_, [x], gradient| gradient.mul(x)?.mul(2.0)))
    /// }
    /// ```
    #[must_use]
    pub fn with_gradient<const N: usize>(
        self,
        inputs: &[&DTensor],
        saved: [&DTensor; N],
        formula: impl Fn(usize, &[DTensor; N], &DTensor) -> Result<DTensor> + Send + 'static,
    ) -> DTensor {
        self.with_formula(Backward::new(inputs), saved, formula)
    }

    /// [`with_gradient`](Self::with_gradient) for a formula that is written in operators alone, and
    /// so takes a gradient in any layout.
    #[must_use]
    pub(crate) fn with_slope<const N: usize>(
        self,
        inputs: &[&DTensor],
        saved: [&DTensor; N],
        formula: impl Fn(usize, &[DTensor; N], &DTensor) -> Result<DTensor> + Send + 'static,
    ) -> DTensor {
        self.with_formula(Backward::new(inputs).taking_any_cut(), saved, formula)
    }

    fn with_formula<const N: usize>(
        self,
        backward: Backward,
        saved: [&DTensor; N],
        formula: impl Fn(usize, &[DTensor; N], &DTensor) -> Result<DTensor> + Send + 'static,
    ) -> DTensor {
        if !backward.is_needed() || !self.dtype().is_float() {
            return self;
        }
        let (saved, wanted) = (saved.map(Saved::new), backward.wanted());
        let backward = if N == 0 { backward.saving_nothing() } else { backward };
        backward.attach_one(self, move |gradient| {
            let saved = Saved::load_all(saved)?;
            let of =
                |(index, wanted): (usize, bool)| wanted.then(|| formula(index, &saved, &gradient));
            wanted.into_iter().enumerate().map(of).map(Option::transpose).collect()
        })
    }

    /// This value, with `hook` to be called when backward reaches it: after all that used the
    /// result, and before all that made this value.
    #[must_use]
    pub fn on_backward(&self, hook: impl FnOnce() -> Result<()> + Send + 'static) -> DTensor {
        let backward = Backward::new(&[self]).keep_pending().taking(self.gradient_dtype());
        backward.attach_one(self.detach(), |gradient| {
            hook()?;
            Ok(vec![Some(gradient)])
        })
    }

    /// The dtype in which this tensor's gradient is wanted: its own, or that one's accumulator. A
    /// formula that sums in the latter anyway can then save a rounding and a pass over memory.
    pub(crate) fn gradient_dtype(&self) -> DType {
        let (wanted, own) = (self.edge().map(Edge::dtype), self.dtype());
        wanted.filter(|&dtype| dtype == own.accumulator()).unwrap_or(own)
    }

    /// The result of an operator that has nothing to do: this tensor, with its history only if
    /// history is being recorded.
    pub(crate) fn unchanged(&self) -> DTensor {
        if self.is_tracked() && !is_grad_enabled() { self.detach() } else { self.clone() }
    }

    /// Where this tensor's gradient would go, if history is being recorded.
    pub(crate) fn edge(&self) -> Option<&Edge> {
        self.parts().history.as_ref().filter(|_| is_grad_enabled())
    }

    fn leaf(&self, gradient: Gradient, backward: Backward) -> Result<DTensor> {
        ensure!(self.dtype().is_float(), "only floats have gradients, not {}", self.summary());
        let mut leaf = self.clone();
        leaf.parts_mut().history = Some(Edge::leaf(self, gradient, backward));
        Ok(leaf)
    }
}
