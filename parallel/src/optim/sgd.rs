//! Stochastic gradient descent.

use shardwise_tensor::{Binary, Call, Result, Tensor};

use super::members::{Members, Update, check_rate, with_master};
use super::{Optimizer, OptimizerState, ParamGroup};
use crate::Param;

/// Stochastic gradient descent, with PyTorch's formula.
///
/// For a half-precision parameter it keeps the momentum and a master value in f32.
#[derive(Debug)]
#[must_use]
pub struct Sgd {
    members: Members,
    momentum: f64,
    nesterov: bool,
}

impl Sgd {
    /// With no momentum and no weight decay.
    pub fn new(params: impl IntoIterator<Item = Param>, learning_rate: f64) -> Self {
        Self { members: Members::new(params, learning_rate, 0.0), momentum: 0.0, nesterov: false }
    }

    /// The share of each step's direction that carries over to the next.
    pub fn momentum(self, momentum: f64) -> Self {
        Self { momentum, ..self }
    }

    /// Whether the momentum is Nesterov's.
    pub fn nesterov(self, nesterov: bool) -> Self {
        Self { nesterov, ..self }
    }

    /// This multiple of a parameter is added to its gradient.
    pub fn weight_decay(mut self, weight_decay: f64) -> Self {
        self.members.weight_decay = weight_decay;
        self
    }

    /// Gives some parameters options of their own.
    pub fn group(mut self, group: ParamGroup) -> Self {
        self.members.add(group);
        self
    }

    fn names(&self) -> &'static [&'static str] {
        if self.momentum == 0.0 { &[] } else { &["momentum_buffer"] }
    }
}

fn times(tensor: &Tensor, factor: f64) -> Result<Tensor> {
    if factor == 1.0 {
        Ok(tensor.clone())
    } else {
        tensor.binary_scalar(Binary::Mul, factor.into())
    }
}

/// `base + factor * term`.
fn plus(base: &Tensor, factor: f64, term: &Tensor) -> Result<Tensor> {
    if factor == 0.0 { Ok(base.clone()) } else { base.binary(Binary::Add, &times(term, factor)?) }
}

impl Optimizer for Sgd {
    #[track_caller]
    fn step_scaled(&mut self, scale: f64) -> Result<()> {
        let (_call, momentum, nesterov) = (Call::enter("Sgd::step"), self.momentum, self.nesterov);
        check_rate("the momentum", momentum)?;
        self.members.step(self.names(), |updates| {
            for Update { value, rounded, gradient, state, lr, weight_decay, .. } in updates {
                let gradient = times(&gradient.to_dtype(value.dtype())?, scale)?;
                let mut direction = plus(&gradient, *weight_decay, value)?;
                if let [buffer] = &mut state[..] {
                    *buffer = plus(&direction, momentum, buffer)?;
                    direction =
                        if nesterov { plus(&direction, momentum, buffer)? } else { buffer.clone() };
                }
                *value = plus(value, -*lr, &direction)?;
                if let Some(rounded) = rounded {
                    *rounded = value.to_dtype(rounded.dtype())?;
                }
            }
            Ok(())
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
        with_master(self.names(), param)
    }

    fn state(&self, param: &Param) -> Result<OptimizerState> {
        self.members.state(param)
    }

    fn set_state(&mut self, param: &Param, state: OptimizerState) -> Result<()> {
        self.members.set_state(param, state)
    }
}
