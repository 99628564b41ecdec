//! Recomputation: backward replays a closure's calls, instead of forward keeping their results.

use shardwise_tensor::Result;
use shardwise_tensor::seam::program::{Policy, Recomputation};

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
    recomputed(Policy::Full, || body(&inputs))
}

/// [`checkpoint`], keeping the results that `policy` names.
pub fn recomputed<T>(policy: Policy, body: impl FnOnce() -> Result<T>) -> Result<T> {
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
