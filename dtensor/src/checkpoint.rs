//! Recomputation: backward replays a closure's calls, instead of forward keeping their results.

use shardwise_tensor::seam::program::{Policy, Recomputation, optional};
use shardwise_tensor::{Result, context};

use crate::autograd::tail;
use crate::{DTensor, is_grad_enabled, local};

/// Runs `body` on `inputs` without keeping what its operators save. When backward gets there, it
/// makes the kernel calls and collectives again that lead to those values.
///
/// `body` itself runs once, so it may borrow, read values, draw random numbers, change state and
/// return anything. The gradients are those without `checkpoint`, bit for bit, also if a weight has
/// changed since. Only what `body` took from outside is kept, whether or not through `inputs`.
///
/// ```
/// # use shardwise_dtensor::{DTensor, checkpoint};
/// # use shardwise_mesh::{DeviceMesh, World};
/// # let mesh = DeviceMesh::new(&World::solo(), [("tp", 1)])?;
/// let x = DTensor::zeros([3], &mesh, "R")?.requires_grad()?;
/// checkpoint(&[&x], |inputs| inputs[0].sin()?.exp())?.sum(..)?.backward()?;
/// assert_eq!(x.grad().unwrap().to_vec::<f32>()?, [1.0; 3]);
/// # Ok::<(), shardwise_tensor::Error>(())
/// ```
pub fn checkpoint<T>(inputs: &[&DTensor], body: impl FnOnce(&[DTensor]) -> Result<T>) -> Result<T> {
    let inputs: Vec<DTensor> = inputs.iter().copied().cloned().collect();
    recorded(Policy::Full, || body(&inputs))
}

/// [`checkpoint`] for a module, which keeps the results that `policy` names. Since its outputs are
/// known, a redistribution that leads only to them, and to no saved value, is not repeated.
pub fn recomputed(
    policy: Policy,
    body: impl FnOnce() -> Result<Vec<DTensor>>,
) -> Result<Vec<DTensor>> {
    recorded(policy, || {
        let _known = context::provide(OutputsKnown);
        let outputs = body()?;
        if let Some(recomputation) = Recomputation::current().filter(|_| is_grad_enabled()) {
            recomputation.spare(|oldest| tail(&outputs, oldest));
        }
        Ok(outputs)
    })
}

/// Provided within [`recomputed`].
struct OutputsKnown;

/// Runs the redistribution of `tensor`, such that [`recomputed`] can leave it out.
pub(crate) fn moving<T>(tensor: &DTensor, redistribute: impl FnOnce() -> T) -> T {
    match tensor.edge().filter(|_| context::provided::<OutputsKnown>().is_some()) {
        Some(edge) => optional(edge.order(), redistribute),
        None => redistribute(),
    }
}

fn recorded<T>(policy: Policy, body: impl FnOnce() -> Result<T>) -> Result<T> {
    if !is_grad_enabled() {
        return body();
    }
    Recomputation::record(policy, || {
        let outputs = body()?;
        // The replay may communicate, so a rank with nothing to differentiate must join it too.
        local::have_backward_visit();
        Ok(outputs)
    })
}
