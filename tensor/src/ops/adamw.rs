//! The fused AdamW update.

use super::device_of;
use crate::{Result, Tensor, ensure, kernels};

/// The numbers that one AdamW update needs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AdamWStep {
    /// The learning rate.
    pub lr: f64,
    /// The decay of the first moment.
    pub beta1: f64,
    /// The decay of the second moment.
    pub beta2: f64,
    /// What is added to the denominator.
    pub eps: f64,
    /// The decoupled weight decay.
    pub weight_decay: f64,
    /// Which update this is, counting from 1.
    pub step: u64,
    /// A factor on the gradient, as from clipping.
    pub grad_scale: f64,
}

impl AdamWStep {
    /// The step size, and the factor on the root of the second moment, both corrected for bias.
    pub(crate) fn corrections(&self) -> (f64, f64) {
        let unbiased = |beta: f64| 1.0 - beta.powf(self.step as f64);
        (self.lr / unbiased(self.beta1), unbiased(self.beta2).sqrt().recip())
    }
}

impl Tensor {
    /// Updates `param` and its moments by PyTorch's formula, in place under the rule of
    /// [`write`](Self::write). The moments are in the parameter's accumulator dtype, and the gradient
    /// in either.
    #[doc(hidden)]
    pub fn adamw(
        param: &mut Tensor,
        first: &mut Tensor,
        second: &mut Tensor,
        grad: &Tensor,
        step: &AdamWStep,
    ) -> Result<()> {
        param.expect_float("adamw")?;
        let wide = param.dtype.accumulator();
        first.expect("the first moment", wide, param.shape())?;
        second.expect("the second moment", wide, param.shape())?;
        grad.expect(
            "the gradient",
            if grad.dtype == wide { wide } else { param.dtype },
            param.shape(),
        )?;
        ensure!(step.step > 0, "AdamW counts its steps from 1");
        let device = device_of(&[param, first, second, grad])?;
        for state in [&mut *param, first, second] {
            if state.device() != device {
                *state = state.to_device(device)?;
            }
            state.make_exclusive()?;
        }
        if param.needs_values() {
            kernels::of(device)?.adamw([param, first, second], &*grad.dense()?, step)?;
        }
        Ok(())
    }
}
