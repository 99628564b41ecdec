//! Several leaves whose gradients are handed over together.

use std::fmt;
use std::sync::Arc;

use shardwise_tensor::{Call, DType, Result, ensure};

use super::graph::{Action, Node};
use super::{Backward, Edge};
use crate::{DTensor, Layout};

/// Leaves whose gradients are handed over together, as soon as they are complete. Data parallelism
/// uses one for each bucket, to start a reduction while backward goes on.
///
/// Backward comes to a sink after everything that was computed since it was made, and before all
/// that is older. Any number of backward calls may do so.
///
/// ```
/// # use shardwise_dtensor::{DTensor, seam::{Gradient, Sink}};
/// # use shardwise_mesh::{DeviceMesh, World};
/// # let mesh = DeviceMesh::new(&World::solo(), [("dp", 1)])?;
/// let (x, total) = (DTensor::ones([2], &mesh, "R")?, Gradient::new());
/// let sum = total.clone();
/// let sink = Sink::new([(x.layout().clone(), x.dtype())], move |gradients| {
///     gradients.iter().flatten().try_for_each(|gradient| sum.add(gradient))
/// });
/// sink.track(0, &x, || Ok(()))?.mul(3.0)?.sum(..)?.backward()?;
/// sink.track(0, &x, || Ok(()))?.sum(..)?.backward()?;
/// assert_eq!(total.get().unwrap().to_vec::<f32>()?, [4.0, 4.0]);
/// # Ok::<(), shardwise_tensor::Error>(())
/// ```
#[derive(Clone)]
pub struct Sink(Arc<Node>);

impl Sink {
    /// A sink for values of these layouts, with gradients of these dtypes: a value's own, or its
    /// accumulator. `receive` gets an entry for each: `None` if no gradient came, else one that is
    /// cut as the value is, with any pending sum left pending.
    pub fn new(
        leaves: impl IntoIterator<Item = (Layout, DType)>,
        receive: impl Fn(Vec<Option<DTensor>>) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        let leaves = leaves.into_iter().map(|(layout, dtype)| (layout.reduced(), dtype)).collect();
        let action = Action::Receive(Box::new(receive));
        Self(Node::for_layouts(Backward::new(&[]).keep_pending(), leaves, action))
    }

    /// `value` as the leaf at `index`. Each backward call that comes to it calls `hook`.
    #[track_caller]
    pub fn track(
        &self,
        index: usize,
        value: &DTensor,
        hook: impl Fn() -> Result<()> + Send + Sync + 'static,
    ) -> Result<DTensor> {
        let _call = Call::enter("Sink::track");
        let fits = |(layout, dtype): &(Layout, DType)| {
            let dtypes = [value.dtype(), value.dtype().accumulator()];
            layout.shape() == value.shape() && dtypes.contains(dtype) && dtype.is_float()
        };
        ensure!(
            self.0.outputs.get(index).is_some_and(fits),
            "{} is not a float of the shape and dtype of the sink's leaf {index}",
            value.summary()
        );
        let mut leaf = value.clone();
        leaf.parts_mut().history = Some(Edge { node: self.0.clone(), output: index });
        let backward = Backward::new(&[&leaf]).keep_pending().taking(leaf.gradient_dtype());
        Ok(backward.attach_action(value.detach(), || Action::Pass(Box::new(hook))))
    }

    /// `value`, such that a backward call which passes it comes to this sink too, even if none of
    /// the leaves gets a gradient.
    #[must_use]
    pub fn reached_from(&self, value: &DTensor) -> DTensor {
        let backward = Backward::new(&[value]).keep_pending();
        if !backward.is_needed() {
            return value.clone();
        }
        let backward = backward.leading_to([Edge { node: self.0.clone(), output: 0 }]);
        backward.attach_one(value.detach(), |gradient| Ok(vec![Some(gradient)]))
    }
}

impl fmt::Debug for Sink {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Sink").field(&self.0.outputs).finish()
    }
}
