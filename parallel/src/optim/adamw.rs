//! Adam with decoupled weight decay, in one pass over all parameters.

use shardwise_tensor::seam::fused::{self, AdamWStep, AdamWUpdate};
use shardwise_tensor::{Result, ensure};

use super::batch::{Batch, Pieces};
use super::members::check_rate;
use super::{Formula, Optim, State, Update};
use crate::Param;

/// AdamW, with PyTorch's formula and defaults.
///
/// For a half-precision parameter it keeps the moments and a master value in f32.
pub type AdamW = Optim<AdamWFormula>;

#[derive(Debug)]
pub struct AdamWFormula {
    betas: [f64; 2],
    eps: f64,
}

impl AdamW {
    /// With betas 0.9 and 0.999, eps 1e-8 and weight decay 0.01.
    pub fn new(params: impl IntoIterator<Item = Param>, learning_rate: f64) -> Self {
        let formula = AdamWFormula { betas: [0.9, 0.999], eps: 1e-8 };
        Self::from_formula(formula, params, learning_rate).weight_decay(0.01)
    }

    /// The decay of the first and second moments.
    pub fn betas(self, first: f64, second: f64) -> Self {
        self.with(|formula| formula.betas = [first, second])
    }

    /// What is added to the root of the second moment.
    pub fn eps(self, eps: f64) -> Self {
        self.with(|formula| formula.eps = eps)
    }
}

impl Formula for AdamWFormula {
    fn state(&self, _: &Param) -> Vec<State> {
        vec![State::new("exp_avg"), State::new("exp_avg_sq")]
    }

    fn update(&self, p: &mut Update) -> Result<()> {
        let mut unbiased = |at: usize, term| {
            let beta = self.betas[at];
            p.state[at] = p.state[at].mul(beta)?.add(((1.0 - beta) * term)?)?;
            p.state[at].div((1.0 - p.step.mul(beta.ln())?.exp()?)?)
        };
        let (mean, square) = (unbiased(0, p.gradient.clone())?, unbiased(1, p.gradient.pow(2)?)?);
        let direction =
            mean.div(square.sqrt()?.add(self.eps)?)?.add(p.value.mul(p.weight_decay)?)?;
        p.value = p.value.sub(direction.mul(&p.learning_rate)?)?;
        Ok(())
    }

    fn check(&self) -> Result<()> {
        let [first, second] = self.betas;
        ensure!(
            self.betas.iter().all(|beta| (0.0..1.0).contains(beta)),
            "AdamW's betas must be at least 0 and below 1, not {first} and {second}"
        );
        check_rate("AdamW's eps", self.eps)
    }

    fn update_all(&self, batch: &mut Batch) -> Result<()> {
        batch.in_place(&[self.betas[0], self.betas[1], self.eps], |pieces, numbers| {
            let updates =
                pieces.iter_mut().map(|Pieces { row, gradient, stored, state, .. }| {
                    let (first, rest) = state.split_at_mut(1);
                    let (second, master) = rest.split_at_mut(1);
                    let (value, rounded) = match master {
                        [master] => (master, Some(stored)),
                        _ => (stored, None),
                    };
                    let state = [value, &mut first[0], &mut second[0]];
                    AdamWUpdate { state, rounded, grad: gradient, row: *row }
                });
            let step = AdamWStep { betas: self.betas, eps: self.eps, numbers: numbers.clone() };
            fused::adamw(&mut updates.collect::<Vec<_>>(), &step)
        })
    }
}

#[cfg(test)]
mod tests {
    use shardwise_dtensor::DTensor;
    use shardwise_mesh::{DeviceMesh, World};
    use shardwise_tensor::DType;

    use super::*;
    use crate::Optimizer;

    struct Unfused(AdamWFormula);

    impl Formula for Unfused {
        fn state(&self, param: &Param) -> Vec<State> {
            self.0.state(param)
        }

        fn update(&self, param: &mut Update) -> Result<()> {
            self.0.update(param)
        }
    }

    fn master_after_steps(formula: impl Formula, gradient_dtype: DType) -> Result<Vec<f32>> {
        let mesh = DeviceMesh::new(&World::solo(), [("tp", 1)])?;
        let start = DTensor::from_vec(vec![1_f32, -2.0, 0.5], [3], &mesh, "R")?;
        let param = Param::new("w", &start.to_dtype(DType::BF16)?);
        let mut optimizer = Optim::from_formula(formula, [param.clone()], 0.1).weight_decay(0.2);
        for factor in [1.0, f64::NAN, -3.0, 0.25] {
            param.gradient().replace(Some(start.mul(factor)?.to_dtype(gradient_dtype)?));
            optimizer.clip_and_step(2.0)?;
        }
        let master = &optimizer.state(&param)?.tensors["master"];
        assert!(master.to_dtype(DType::BF16)?.eq(param.value()?)?.all(..)?.item::<bool>()?);
        master.to_vec()
    }

    #[test]
    fn the_kernel_follows_the_formula_with_gradients_of_either_width() -> Result<()> {
        let formula = || AdamWFormula { betas: [0.8, 0.9], eps: 1e-3 };
        for dtype in [DType::BF16, DType::F32] {
            let fused = master_after_steps(formula(), dtype)?;
            let plain = master_after_steps(Unfused(formula()), dtype)?;
            approx::assert_relative_eq!(fused[..], plain[..], epsilon = 1e-6);
        }
        Ok(())
    }
}
