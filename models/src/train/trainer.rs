//! One training step.

use shardwise_dtensor::DTensor;
use shardwise_dtensor::seam::Replayer;
use shardwise_mesh::seam::fingerprint;
use shardwise_parallel::{AdamW, Clip, Module, Optimizer};
use shardwise_tensor::{Call, DType, Result};

use super::{LossScale, Train};
use crate::model::Batch;
use crate::{Execution, LanguageModel, execution};

/// A model with its optimizer, for a loop of one's own. It runs on the fake backend too.
#[derive(Debug)]
pub struct Trainer<'a> {
    model: &'a LanguageModel,
    optimizer: AdamW,
    clip: Clip,
    loss_scale: Option<LossScale>,
    router_loss: f64,
    replayer: Replayer,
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
    /// With the learning rate, weight decay, clipping, loss scaling and router loss of `options`. Its steps
    /// are compiled, unless those say [`eager`](Train::eager).
    pub fn new(model: &'a LanguageModel, options: &Train) -> Result<Self> {
        let (params, scales) = (model.trained().parameters(), options.scales_loss(model));
        options.check_model(model)?;
        Ok(Self {
            model,
            optimizer: AdamW::new(params, options.learning_rate).weight_decay(options.weight_decay),
            clip: Clip::l2(options.clip),
            loss_scale: scales.then_some(LossScale::FIRST),
            router_loss: options.router_loss,
            replayer: execution::replayer(model.mesh(), options.eager),
        })
    }

    /// The optimizer, whose rate may be set and whose state may be saved or restored.
    pub fn optimizer(&mut self) -> &mut AdamW {
        &mut self.optimizer
    }

    /// The loss scale, if the loss is scaled, to be saved or restored.
    pub fn loss_scale(&mut self) -> Option<&mut LossScale> {
        self.loss_scale.as_mut()
    }

    /// As [`Compiled::free_memory`](shardwise_dtensor::Compiled::free_memory).
    pub fn free_memory(&mut self) {
        self.replayer.free_memory();
    }

    /// How the last step was taken.
    pub fn execution(&self) -> Execution {
        Execution::of(&self.replayer)
    }

    /// Forward, backward, clipping and the update, on ids from [`LanguageModel::batch`]. If scaled
    /// gradients overflow, it is taken again with half the scale.
    #[track_caller]
    pub fn step(&mut self, inputs: &DTensor, targets: &DTensor) -> Result<Step> {
        let _call = Call::enter("Trainer::step");
        self.step_on(&Batch { inputs: inputs.clone(), targets: targets.clone(), positions: None })
    }

    /// [`step`](Self::step) on rows that are [packed](LanguageModel::packed_loss_terms).
    #[track_caller]
    pub fn packed_step(
        &mut self,
        inputs: &DTensor,
        targets: &DTensor,
        positions: &DTensor,
    ) -> Result<Step> {
        let _call = Call::enter("Trainer::packed_step");
        self.step_on(&Batch {
            inputs: inputs.clone(),
            targets: targets.clone(),
            positions: Some(positions.clone()),
        })
    }

    pub(crate) fn step_on(&mut self, batch: &Batch) -> Result<Step> {
        let Some(mut scale) = self.loss_scale else { return self.attempt(batch, 1.0) };
        loop {
            let step = self.attempt(batch, scale.factor())?;
            if step.grad_norm.local_tensor().is_meta() || number(&step.grad_norm)?.is_finite() {
                self.loss_scale = Some(scale.after_step());
                return Ok(step);
            }
            // If no scale helps, the batch is at fault, and the next one starts where this one did.
            let Some(halved) = scale.halved() else { return Ok(step) };
            scale = halved;
        }
    }

    /// It leaves no gradient behind, also if it fails.
    fn attempt(&mut self, batch: &Batch, scale: f64) -> Result<Step> {
        let &mut Self { model, clip, router_loss, .. } = self;
        let inputs =
            Vec::from_iter([&batch.inputs, &batch.targets].into_iter().chain(&batch.positions));
        let step = |optimizer: &mut AdamW, given: &[DTensor]| {
            let batch = Batch {
                inputs: given[0].clone(),
                targets: given[1].clone(),
                positions: given.get(2).cloned(),
            };
            let loss = model.step(&batch, scale, router_loss)?;
            let grad_norm = optimizer.clip_and_step_with(clip.loss_scale(scale))?;
            optimizer.zero_grad();
            Ok(vec![loss, grad_norm])
        };
        let hash = |optimizer: &AdamW| fingerprint((optimizer, scale.to_bits()));
        let outputs = self.replayer.run(&mut self.optimizer, &inputs, hash, step);
        let outputs = outputs.inspect_err(|_| self.optimizer.zero_grad())?;
        Ok(Step { loss: outputs[0].clone(), grad_norm: outputs[1].clone() })
    }
}

pub(super) fn number(scalar: &DTensor) -> Result<f64> {
    Ok(scalar.full_tensor()?.to_dtype(DType::F64)?.to_vec()?[0])
}
