//! The repetition penalty, which makes the tokens of the text so far less likely.

use shardwise_tensor::seam::fused::{self};
use shardwise_tensor::{Binary, DType, Device, Result, Tensor};

/// It learns of each token on the device, so all steps launch the same kernels on the same shapes.
pub(crate) struct RepetitionPenalty {
    /// `[1, vocabulary]`: the penalty for a token that has occurred, however often, and else 1.
    factors: Tensor,
    /// `[1, 1]`
    penalty: Tensor,
}

impl RepetitionPenalty {
    pub fn new(penalty: f32, prompt: &[u32], vocabulary: usize, device: Device) -> Result<Self> {
        let mut factors = vec![1.0; vocabulary];
        prompt.iter().for_each(|&token| factors[token as usize] = penalty);
        Ok(Self {
            factors: Tensor::from_vec(factors, &[1, vocabulary])?.to_device(device)?,
            penalty: Tensor::full(&[1, 1], penalty, DType::F32, device)?,
        })
    }

    /// Divides the positive of the f32 `logits` by their factors, and multiplies the negative ones.
    pub fn apply(&self, logits: &Tensor) -> Result<Tensor> {
        let by = |op| logits.binary(op, &self.factors);
        logits.binary_scalar(Binary::Lt, 0.into())?.where_else(&by(Binary::Mul)?, &by(Binary::Div)?)
    }

    /// Adds a token, of shape `[1]`, to the text.
    pub fn note(&mut self, token: &Tensor) -> Result<()> {
        fused::index_copy(&mut self.factors, 1, token, &self.penalty)
    }
}
