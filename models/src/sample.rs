//! Choosing the next token.

use shardwise_tensor::{DType, Device, Distribution, RandomKey, Result, Tensor, ensure};

/// How the next token is chosen.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sampler {
    /// 0 is greedy.
    pub temperature: f64,
    pub top_p: f64,
    pub seed: u64,
}

impl Sampler {
    pub fn check(&self) -> Result<()> {
        let Self { temperature, top_p, .. } = *self;
        ensure!(
            temperature >= 0.0 && temperature.is_finite(),
            "the temperature must be 0 or more, not {temperature}"
        );
        ensure!(top_p > 0.0 && top_p <= 1.0, "top-p must be above 0 and at most 1, not {top_p}");
        Ok(())
    }

    /// The `step`-th token from one row of logits, and its log probability under the model.
    pub fn choose(&self, logits: &Tensor, step: usize) -> Result<(u32, f32)> {
        let logits = logits.reshape(&[1, logits.numel()])?.to_dtype(DType::F32)?;
        let total = logits.logsumexp()?.to_vec::<f32>()?[0];
        ensure!(
            total.is_finite(),
            "the model's logits are not finite: its weights are damaged, or overflow this dtype"
        );
        if self.temperature == 0.0 {
            let (best, token) = logits.topk(1, 1, true)?;
            return Ok((token.to_vec::<i64>()?[0] as u32, best.to_vec::<f32>()?[0] - total));
        }
        let logits = logits.to_vec::<f32>()?;
        let token = self.draw(&logits, step)?;
        Ok((token as u32, logits[token] - total))
    }

    /// A race in which each token has its own noise, a function of seed, step and id. Meshes round
    /// logits differently; that decides a race only in a near tie, whereas it would shift every
    /// boundary of a cumulative distribution.
    fn draw(&self, logits: &[f32], step: usize) -> Result<usize> {
        let runners = self.nucleus(logits);
        let ids = runners.iter().map(|&(token, _)| token as u64).collect();
        let uniform = Distribution::Uniform { low: 0.0, high: 1.0 };
        let key = RandomKey { seed: self.seed, stream: step as u64 };
        let noise =
            Tensor::random(uniform, key, &[ids], DType::F64, Device::Cpu)?.to_vec::<f64>()?;
        let times = runners.iter().zip(noise).map(|(&(token, speed), u)| (token, -u.ln() / speed));
        Ok(times.min_by(|a, b| a.1.total_cmp(&b.1)).map_or(0, |(token, _)| token))
    }

    /// The fewest likeliest tokens that have `top_p` of the probability, with their weights.
    fn nucleus(&self, logits: &[f32]) -> Vec<(usize, f64)> {
        let largest = logits.iter().copied().fold(f32::MIN, f32::max);
        let weight = |logit: &f32| (f64::from(logit - largest) / self.temperature).exp();
        let mut tokens: Vec<(usize, f64)> = logits.iter().map(weight).enumerate().collect();
        let total: f64 = tokens.iter().map(|token| token.1).sum();
        // Tokens at or under this floor hold at most 1 - top_p together, so they need no sorting.
        let floor = ((1.0 - self.top_p) * total / logits.len() as f64).min(0.5);
        tokens.retain(|token| token.1 > floor);
        if self.top_p < 1.0 {
            tokens.sort_by(|a, b| b.1.total_cmp(&a.1));
            let mut before = 0.0;
            tokens.retain(|token| {
                let wanted = before < self.top_p * total;
                before += token.1;
                wanted
            });
        }
        tokens
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn draws_follow_the_tempered_nucleus() -> Result<()> {
        // At temperature 2 the shares are 0.1, 0.4, 0.2 and 0.3, and top-p 0.8 leaves out the first.
        let logits = [0.1_f32, 0.4, 0.2, 0.3].map(|share| 2.0 * share.ln());
        let sampler = Sampler { temperature: 2.0, top_p: 0.8, seed: 7 };
        let mut counts = [0_usize; 4];
        for step in 0..9000 {
            counts[sampler.draw(&logits, step)?] += 1;
        }
        assert_eq!(counts[0], 0);
        for (count, expected) in counts.into_iter().zip([0, 4000, 2000, 3000]) {
            assert!(count.abs_diff(expected) < 200, "{counts:?}");
        }
        Ok(())
    }
}
