//! One training step.

use shardwise_dtensor::DTensor;
use shardwise_parallel::{AdamW, Clip, Module, Optimizer};
use shardwise_tensor::{Call, DType, Result};

use super::Train;
use crate::LanguageModel;

/// Large enough to lift most gradients into the range of f16, and halved whenever one overflows.
const FIRST_LOSS_SCALE: f64 = 4096.0;

/// A model with its optimizer, for a loop of one's own. It runs on the fake backend too.
#[derive(Debug)]
pub struct Trainer<'a> {
    model: &'a LanguageModel,
    optimizer: AdamW,
    clip: Clip,
    loss_scale: f64,
}

/// What a step measured. Reading a value takes all ranks.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Step {
    /// The loss before the update.
    pub loss: DTensor,
    /// The norm of the gradients before clipping. If it is not finite, nothing was updated.
    pub grad_norm: DTensor,
}

impl<'a> Trainer<'a> {
    /// With the learning rate, weight decay, clipping and loss scaling of `options`.
    pub fn new(model: &'a LanguageModel, options: &Train) -> Result<Self> {
        let (params, scales) = (model.parameters(), options.scales_loss(model));
        Ok(Self {
            model,
            optimizer: AdamW::new(params, options.learning_rate).weight_decay(options.weight_decay),
            clip: Clip::l2(options.clip),
            loss_scale: if scales { FIRST_LOSS_SCALE } else { 1.0 },
        })
    }

    /// The optimizer, whose rate may be set and whose state may be saved or restored.
    pub fn optimizer(&mut self) -> &mut AdamW {
        &mut self.optimizer
    }

    /// Forward, backward, clipping and the update, on ids from [`LanguageModel::batch`].
    #[track_caller]
    pub fn step(&mut self, inputs: &DTensor, targets: &DTensor) -> Result<Step> {
        let _call = Call::enter("Trainer::step");
        loop {
            let (loss, scale) = (self.model.loss(inputs, targets)?, self.loss_scale);
            loss.backward_with(&DTensor::full_in(&loss.layout().reduced(), scale, loss.dtype())?)?;
            let grad_norm = self.optimizer.clip_and_step_with(self.clip.loss_scale(scale))?;
            self.optimizer.zero_grad();
            let may_have_overflowed = scale > 1.0 && !grad_norm.local_tensor().is_meta();
            if !may_have_overflowed || number(&grad_norm)?.is_finite() {
                return Ok(Step { loss: loss.detach(), grad_norm });
            }
            self.loss_scale /= 2.0;
        }
    }
}

pub(super) fn number(scalar: &DTensor) -> Result<f64> {
    Ok(scalar.full_tensor()?.to_dtype(DType::F64)?.to_vec()?[0])
}
