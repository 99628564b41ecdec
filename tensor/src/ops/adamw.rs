//! The fused AdamW update.

use super::device_of;
use crate::kernels::{self, AdamWTensors};
use crate::{Result, Tensor, ensure};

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

/// One parameter's part in [`Tensor::adamw`].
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
    /// Its own three of the `factors` of [`Kernels::adamw`](kernels::Kernels::adamw).
    fn factors(&self, step: &AdamWStep) -> [f64; 3] {
        let [first, second] = step.betas.map(|beta| 1.0 - beta.powf(self.count as f64));
        [self.lr / first, second.sqrt().recip(), 1.0 - self.lr * self.weight_decay]
    }

    /// Checks the tensors, and readies them to be written. Gives them if they have values.
    fn prepare(&mut self) -> Result<Option<AdamWTensors<'_>>> {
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
        let (state, rounded) = (state.each_ref().map(|x| &**x), rounded.as_deref());
        let tensors = || Ok(AdamWTensors { state, rounded, grad: grad.contiguous()? });
        state[0].needs_values().then(tensors).transpose()
    }
}

impl Tensor {
    /// Updates parameters and their moments by PyTorch's formula, in place under the rule of
    /// [`write`](Self::write). If one of them is refused, none has changed.
    #[doc(hidden)]
    pub fn adamw(updates: &mut [AdamWUpdate<'_>], step: &AdamWStep) -> Result<()> {
        let AdamWStep { betas: [beta1, beta2], eps, grad_scale } = *step;
        let shared = [eps, grad_scale, 1.0 - beta1, beta2, 1.0 - beta2];
        let mut kinds: Vec<(Vec<AdamWTensors>, Vec<f64>)> = Vec::new();
        let kind = |tensors: &AdamWTensors| (tensors.grad.device(), tensors.grad.dtype);
        for update in updates {
            let factors = update.factors(step);
            let Some(tensors) = update.prepare()? else { continue };
            match kinds.iter_mut().find(|(alike, _)| kind(&alike[0]) == kind(&tensors)) {
                Some((alike, numbers)) => {
                    alike.push(tensors);
                    numbers.extend(factors);
                }
                None => kinds.push((vec![tensors], [&shared[..], &factors].concat())),
            }
        }
        kinds.into_iter().try_for_each(|(alike, numbers)| {
            let device = alike[0].grad.device();
            let factors = {
                // The host's copy takes none of a GPU's memory.
                let _uncounted = crate::Memory::new().install();
                Self::from_slice(&numbers, &[numbers.len()])?
            };
            kernels::of(device)?.adamw(&alike, &factors.to_device(device)?)
        })
    }
}
