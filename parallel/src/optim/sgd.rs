//! Stochastic gradient descent.

use shardwise_dtensor::DTensor;
use shardwise_tensor::Result;

use super::members::check_rate;
use super::{Formula, Optim, State, Update};
use crate::Param;

/// Stochastic gradient descent, with PyTorch's formula: weight decay is added to the gradient.
///
/// For a half-precision parameter it keeps the momentum and a master value in f32.
pub type Sgd = Optim<SgdFormula>;

#[derive(Debug)]
pub struct SgdFormula {
    momentum: f64,
    nesterov: bool,
}

impl Sgd {
    /// With no momentum and no weight decay.
    pub fn new(params: impl IntoIterator<Item = Param>, learning_rate: f64) -> Self {
        Self::from_formula(SgdFormula { momentum: 0.0, nesterov: false }, params, learning_rate)
    }

    /// The share of each step's direction that carries over to the next.
    pub fn momentum(self, momentum: f64) -> Self {
        self.with(|formula| formula.momentum = momentum)
    }

    /// Whether the momentum is Nesterov's.
    pub fn nesterov(self, nesterov: bool) -> Self {
        self.with(|formula| formula.nesterov = nesterov)
    }
}

/// `base + factor * term`.
fn plus(base: &DTensor, factor: f64, term: &DTensor) -> Result<DTensor> {
    if factor == 0.0 { Ok(base.clone()) } else { base.add(term.mul(factor)?) }
}

impl Formula for SgdFormula {
    fn state(&self, _: &Param) -> Vec<State> {
        Vec::from_iter((self.momentum != 0.0).then(|| State::new("momentum_buffer")))
    }

    fn update(&self, p: &mut Update) -> Result<()> {
        let Self { momentum, nesterov } = *self;
        let mut direction = plus(&p.gradient, p.weight_decay, &p.value)?;
        if let [buffer] = &mut p.state[..] {
            *buffer = plus(&direction, momentum, buffer)?;
            direction = if nesterov { plus(&direction, momentum, buffer)? } else { buffer.clone() };
        }
        p.value = p.value.sub(direction.mul(&p.learning_rate)?)?;
        Ok(())
    }

    fn check(&self) -> Result<()> {
        check_rate("the momentum", self.momentum)
    }
}
