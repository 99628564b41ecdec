//! One rank's dry run.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use itertools::Itertools;
use shardwise_dtensor::{DTensor, Placement};
use shardwise_mesh::MeshShape;
use shardwise_mesh::seam::Timeline;
use shardwise_parallel::seam::{DryStep, on_shapes};
use shardwise_parallel::{Module, Param, Weights};
use shardwise_tensor::{DType, Memory, Result};

use super::stages::Model;
use super::{Estimate, Footprint, exact};
use crate::model::Batch;
use crate::parallelism::{context_ranks, data_ranks};
use crate::{Cache, Config, LanguageModel, Train, Trainer, positions};

/// What a rank needs.
pub(super) struct Played {
    pub step: DryStep,
    pub peak_bytes: usize,
    pub kinds: Footprint,
    pub save_bytes: usize,
}

impl Estimate {
    /// Runs `body` with the model of `config`, as `rank` of a mesh has it.
    pub(super) fn as_rank<T>(
        &self,
        config: &Config,
        (shape, rank): (&MeshShape, usize),
        body: impl FnOnce(LanguageModel) -> Result<T>,
    ) -> Result<T> {
        on_shapes(shape, rank, |mesh| {
            let weights = Weights::random(mesh, 0).dtype(self.dtype);
            let mut model = LanguageModel::new(config, &weights)?;
            model.parallelize(&self.parallelism)?;
            body(model)
        })
    }

    /// Runs `rank` with the layers of `whole` that `config` has.
    pub(super) fn play(
        &self,
        whole: &Model,
        config: &Config,
        place: (&MeshShape, usize),
    ) -> Result<Played> {
        self.as_rank(config, place, |model| {
            model.materialize()?;
            let memory = model.mesh().world().memory();
            let mut kinds = Footprint { weights: live_bytes(memory)?, ..Footprint::default() };
            let step = match self.new_tokens {
                None => self.train(whole, &model, &mut kinds)?,
                Some(new_tokens) => self.generate(whole, &model, new_tokens, &mut kinds)?,
            };
            let steady = [kinds.weights, kinds.gradients, kinds.optimizer, kinds.kv_cache];
            kinds.activations = steady.into_iter().fold(memory.peak(), usize::saturating_sub);
            let saved = if self.new_tokens.is_none() {
                kinds.weights as f64 + kinds.optimizer as f64
            } else {
                0.0
            };
            let save_bytes = (saved * share_to_write(&model)) as usize;
            Ok(Played { step, peak_bytes: memory.peak(), kinds, save_bytes })
        })
    }

    fn train(
        &self,
        whole: &Model,
        model: &LanguageModel,
        kinds: &mut Footprint,
    ) -> Result<DryStep> {
        let mut trainer = Trainer::new(model, &Train::new(self.batch, self.seq_len).eager(true))?;
        let memory = model.mesh().world().memory();
        // A training loop reads the loss, which is one more collective.
        let mut step =
            |rows| trainer.step_on(&self.batch_of(model, rows)?)?.loss.full_tensor().map(drop);
        // The first step makes the optimizer's state, and teaches the prefetch its order.
        step(self.batch.min(data_ranks(model.mesh())))?;
        let step = Timeline::play(&whole.rates, whole.unmasked, |timeline| {
            DryStep::of(timeline, || step(self.batch))
        })?;
        let with_state = live_bytes(memory)?;
        drop(trainer);
        (kinds.gradients, kinds.optimizer) = (kinds.weights, with_state - memory.live());
        Ok(step)
    }

    fn generate(
        &self,
        whole: &Model,
        model: &LanguageModel,
        new: usize,
        kinds: &mut Footprint,
    ) -> Result<DryStep> {
        let (memory, mut cache) =
            (model.mesh().world().memory(), Cache::new(self.seq_len + new - 1));
        let mut pass = |length| {
            let logits = || {
                model
                    .forward_cached(&ids(model, [self.batch, length])?, &mut cache)?
                    .full_tensor()
                    .map(drop)
            };
            Timeline::play(&whole.rates, whole.unmasked, |timeline| DryStep::of(timeline, logits))
        };
        let prompt = pass(self.seq_len)?;
        let step = if new > 1 { pass(1)? } else { prompt };
        let with_cache = live_bytes(memory)?;
        drop(cache);
        kinds.kv_cache = with_cache - memory.live();
        Ok(step)
    }

    /// So many full rows, padded as `train` pads them.
    fn batch_of(&self, model: &LanguageModel, rows: usize) -> Result<Batch> {
        let length = positions::padded(self.seq_len, context_ranks(model.mesh()));
        let ids = || ids(model, [rows, length]);
        Ok(Batch {
            inputs: ids()?,
            targets: ids()?,
            positions: (length > self.seq_len).then(ids).transpose()?,
        })
    }
}

pub(super) fn ids(model: &LanguageModel, shape: [usize; 2]) -> Result<DTensor> {
    DTensor::full_in(&model.batch_layout(shape)?, 0, DType::I64)
}

/// Replicas share the writing of a checkpoint: each piece, the largest first, goes to the one that has least.
fn share_to_write(model: &LanguageModel) -> f64 {
    let piece = |param: Param| {
        let layout = param.layout();
        let axes = layout.placements().into_iter().zip(layout.mesh().sizes());
        let replicas: usize =
            axes.filter(|(on, _)| *on == Placement::Replicate).map(|(_, size)| size).product();
        let held: usize =
            layout.mesh().coordinate().map_or(0, |_| layout.local_shape().iter().product());
        // The weight and AdamW's two averages.
        [(replicas, held); 3]
    };
    let (mut most, mut held) = (0.0, 0.0);
    for (replicas, pieces) in
        model.parameters().into_iter().flat_map(piece).into_group_map().into_iter().sorted()
    {
        let mut loads = BinaryHeap::from(vec![Reverse(0_u128); replicas.min(pieces.len())]);
        for &piece in pieces.iter().sorted().rev() {
            loads.peek_mut().into_iter().for_each(|mut least| least.0 += piece as u128);
        }
        most += loads.iter().map(|load| load.0).fold(0, u128::max) as f64;
        held += loads.iter().map(|load| load.0).sum::<u128>() as f64;
    }
    most / held.max(1.0)
}

/// The peak shows whether the count has ever overflowed.
fn live_bytes(memory: &Memory) -> Result<usize> {
    exact(memory.peak(), "bytes on a rank").map(|_| memory.live())
}
