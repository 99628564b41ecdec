//! Adam with decoupled weight decay, in one pass over all parameters.

use shardwise_tensor::seam::fused::{self, AdamWStep, AdamWUpdate};
use shardwise_tensor::{Call, Result, ensure};

use super::members::{Members, check_rate, with_master};
use super::{Optimizer, OptimizerState, ParamGroup};
use crate::Param;

const MOMENTS: &[&str] = &["exp_avg", "exp_avg_sq"];

/// AdamW, with PyTorch's formula and defaults.
///
/// For a half-precision parameter it keeps the moments and a master value in f32.
#[derive(Debug)]
#[must_use]
pub struct AdamW {
    members: Members,
    betas: (f64, f64),
    eps: f64,
}

impl AdamW {
    /// With betas 0.9 and 0.999, eps 1e-8 and weight decay 0.01.
    pub fn new(params: impl IntoIterator<Item = Param>, learning_rate: f64) -> Self {
        Self { members: Members::new(params, learning_rate, 0.01), betas: (0.9, 0.999), eps: 1e-8 }
    }

    /// The decay of the first and second moments.
    pub fn betas(self, first: f64, second: f64) -> Self {
        Self { betas: (first, second), ..self }
    }

    /// What is added to the root of the second moment.
    pub fn eps(self, eps: f64) -> Self {
        Self { eps, ..self }
    }

    /// Each step shrinks a parameter by this share of the learning rate.
    pub fn weight_decay(mut self, weight_decay: f64) -> Self {
        self.members.weight_decay = weight_decay;
        self
    }

    /// Gives some parameters options of their own.
    pub fn group(mut self, group: ParamGroup) -> Self {
        self.members.add(group);
        self
    }
}

impl Optimizer for AdamW {
    #[track_caller]
    fn step_scaled(&mut self, grad_scale: f64) -> Result<()> {
        let (_call, (beta1, beta2), eps) = (Call::enter("AdamW::step"), self.betas, self.eps);
        ensure!(
            (0.0..1.0).contains(&beta1) && (0.0..1.0).contains(&beta2),
            "AdamW's betas must be at least 0 and below 1, not {beta1} and {beta2}"
        );
        check_rate("AdamW's eps", eps)?;
        self.members.step(MOMENTS, |updates| {
            let fused = updates.iter_mut().map(|update| {
                let (first, second) = update.state.split_at_mut(1);
                AdamWUpdate {
                    state: [&mut update.value, &mut first[0], &mut second[0]],
                    rounded: update.rounded.as_mut(),
                    grad: &update.gradient,
                    lr: update.lr,
                    weight_decay: update.weight_decay,
                    count: update.step,
                }
            });
            let step = AdamWStep { betas: [beta1, beta2], eps, grad_scale };
            fused::adamw(&mut fused.collect::<Vec<_>>(), &step)
        })
    }

    fn parameters(&self) -> Vec<Param> {
        self.members.parameters()
    }

    fn learning_rate(&self) -> f64 {
        self.members.lr
    }

    fn set_learning_rate(&mut self, learning_rate: f64) {
        self.members.lr = learning_rate;
    }

    fn state_names(&self, param: &Param) -> Vec<&'static str> {
        with_master(MOMENTS, param)
    }

    fn state(&self, param: &Param) -> Result<OptimizerState> {
        self.members.state(param)
    }

    fn set_state(&mut self, param: &Param, state: OptimizerState) -> Result<()> {
        self.members.set_state(param, state)
    }
}
