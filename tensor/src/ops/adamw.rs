//! The fused AdamW update.

use super::device_of;
use crate::context::UNCOUNTED;
use crate::{DType, Device, Kernel, Result, Tensor, dispatch, ensure};

/// The numbers that all parameters of one AdamW step share.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AdamWStep {
    /// The decay of the first and of the second moment.
    pub betas: [f64; 2],
    /// What is added to the denominator.
    pub eps: f64,
    /// A factor on the gradients, as from clipping.
    pub grad_scale: f64,
}

/// One parameter's part in [`adamw`].
#[derive(Debug)]
pub struct AdamWUpdate<'a> {
    /// The value and its two moments, in the gradient's accumulator dtype.
    pub state: [&'a mut Tensor; 3],
    /// Gets the new value in the gradient's dtype.
    pub rounded: Option<&'a mut Tensor>,
    /// The gradient.
    pub grad: &'a Tensor,
    /// The learning rate.
    pub lr: f64,
    /// The decoupled weight decay.
    pub weight_decay: f64,
    /// Which update of this parameter it is, counting from 1.
    pub count: u64,
}

impl AdamWUpdate<'_> {
    /// Its own three of the factors of [`Kernel::AdamW`].
    fn factors(&self, step: &AdamWStep) -> [f64; 3] {
        let [first, second] = step.betas.map(|beta| 1.0 - beta.powf(self.count as f64));
        [self.lr / first, second.sqrt().recip(), 1.0 - self.lr * self.weight_decay]
    }

    /// Checks the tensors, and readies them to be written. Gives their device.
    fn prepare(&mut self) -> Result<Device> {
        let Self { state, rounded, grad, count, .. } = self;
        grad.expect_float("adamw")?;
        for (role, tensor) in
            ["the value", "the first moment", "the second moment"].iter().zip(&*state)
        {
            tensor.expect(role, grad.dtype.accumulator(), grad.shape())?;
        }
        rounded.iter().try_for_each(|x| x.expect("the rounded value", grad.dtype, grad.shape()))?;
        ensure!(*count > 0, "AdamW counts its steps from 1");
        let device =
            device_of(&[state[0], state[1], state[2], rounded.as_deref().unwrap_or(grad), grad])?;
        for tensor in state.iter_mut().chain(rounded.iter_mut()) {
            **tensor = tensor.to_device(device)?;
            tensor.make_exclusive()?;
        }
        Ok(device)
    }
}

/// The updates that one kernel call can take.
struct Batch<'a> {
    /// The device, the gradients' dtype, and whether values are rounded to it.
    kind: (Device, DType, bool),
    writes: Vec<&'a mut Tensor>,
    grads: Vec<Tensor>,
    factors: Vec<f64>,
}

/// Updates parameters and their moments by PyTorch's formula, in place under the rule of
/// [`Tensor::write`]. If one of them is refused, none has changed.
pub fn adamw(updates: &mut [AdamWUpdate<'_>], step: &AdamWStep) -> Result<()> {
    let AdamWStep { betas: [beta1, beta2], eps, grad_scale } = *step;
    let mut batches = Vec::<Batch>::new();
    for update in updates {
        let kind = (update.prepare()?, update.grad.dtype, update.rounded.is_some());
        if update.grad.numel() == 0 {
            continue;
        }
        let at = batches.iter().position(|batch| batch.kind == kind).unwrap_or_else(|| {
            let factors = vec![eps, grad_scale, 1.0 - beta1, beta2, 1.0 - beta2];
            batches.push(Batch { kind, writes: Vec::new(), grads: Vec::new(), factors });
            batches.len() - 1
        });
        batches[at].factors.extend(update.factors(step));
        batches[at].grads.push(update.grad.contiguous()?);
        let tensors = update.state.iter_mut().chain(&mut update.rounded);
        batches[at].writes.extend(tensors.map(|tensor| &mut **tensor));
    }
    for Batch { kind: (device, _, rounds), writes, grads, factors } in batches {
        let factors = {
            // The host's copy takes none of a GPU's memory.
            let _uncounted = UNCOUNTED.set(true);
            Tensor::from_slice(&factors, &[factors.len()])?
        };
        let factors = factors.to_device(device)?;
        let reads: Vec<_> = [&factors].into_iter().chain(&grads).collect();
        dispatch::run_all(&Kernel::AdamW { rounds }, writes, &reads)?;
    }
    Ok(())
}
