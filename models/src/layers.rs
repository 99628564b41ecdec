//! The layers that the families build alike.

use shardwise_parallel::{Embedding, Linear, Weights};
use shardwise_tensor::Result;

use crate::Config;

pub(crate) fn linear(
    weights: Weights,
    inputs: usize,
    outputs: usize,
    bias: bool,
) -> Result<Linear> {
    match bias {
        true => Linear::new(weights, inputs, outputs),
        false => Linear::without_bias(weights, inputs, outputs),
    }
}

/// The layer that gives the logits, which may share its weight with `embedding`.
pub(crate) fn head(config: &Config, weights: &Weights, embedding: &Embedding) -> Result<Linear> {
    let weights = weights.at("lm_head");
    match config.tied {
        true => Linear::from_params(weights, embedding.weight().clone(), None),
        false => Linear::without_bias(weights, config.width, config.vocabulary),
    }
}
