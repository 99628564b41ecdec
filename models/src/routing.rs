//! The router loss, which is least when tokens are spread evenly over the experts.

use shardwise_dtensor::{DTensor, Placement};
use shardwise_tensor::{DType, Result};

/// What the routers of a pass have chosen, added up over its layers and tokens.
pub(crate) struct Routing {
    /// `[rows, length, 1]`: 1 for a token, and 0 for padding.
    weights: DTensor,
    /// For each layer so far and each expert, the tokens that chose it and the sum of its probabilities.
    sums: Option<[DTensor; 2]>,
    layers: usize,
}

impl Routing {
    /// For a pass in which the elements of `is_token`, `[rows, length]`, are true for all but padding.
    pub fn new(is_token: &DTensor) -> Result<Self> {
        Ok(Self { weights: is_token.to_dtype(DType::F32)?.unsqueeze(-1)?, sums: None, layers: 0 })
    }

    /// Adds a router's `scores`, `[rows, length, experts]`, and its `choices`, `[rows, length, k]`.
    pub fn note(&mut self, scores: &DTensor, choices: &DTensor) -> Result<()> {
        let probabilities = scores.to_dtype(scores.dtype().accumulator())?.softmax(-1)?;
        let experts =
            DTensor::arange(0..scores.size(-1)? as i64, self.weights.mesh(), Placement::Replicate)?;
        let is_chosen = choices.unsqueeze(-1)?.eq(experts)?.any(-2)?;
        let total = |each: DTensor| each.mul(&self.weights)?.sum([0, 1]);
        let [visits, shares] = [total(is_chosen)?, total(probabilities)?];
        self.sums = Some(match self.sums.take() {
            Some([earlier_visits, earlier_shares]) => {
                [earlier_visits.add(visits)?, earlier_shares.add(shares)?]
            }
            None => [visits, shares],
        });
        self.layers += 1;
        Ok(())
    }

    /// As in transformers: the number of experts, times the sum over them of the share of tokens that
    /// chose each, times its mean probability.
    pub fn loss(&self) -> Result<Option<DTensor>> {
        let Some([visits, shares]) = &self.sums else { return Ok(None) };
        let tokens = self.weights.sum(..)?.mul(self.layers)?;
        visits.mul(shares)?.sum(..)?.mul(visits.numel())?.div(&tokens)?.div(&tokens).map(Some)
    }
}
