//! The least time and memory that a way to train can take.
//!
//! To the work of a layer, formulas add what data parallelism and a pipeline cannot avoid. A floor only
//! orders the search and ends it. One that is too low costs time, and one that is too high may hide the winner.

use std::collections::HashMap;
use std::ops::Range;

use itertools::Itertools;
use rayon::prelude::*;
use shardwise_mesh::seam::Spread;
use shardwise_parallel::PipelineSchedule::{GPipe, Interleaved, OneFOneB};
use shardwise_parallel::seam::micro_batching;
use shardwise_tensor::Result;

use super::Estimate;
use super::choices::{Axes, Choice, recomputes};
use super::layer::{Layer, Layers};
use super::stages::Model;
use crate::Parallelism;

/// Thresholds, such as the size from which a reduction is split, make costs a little less than convex.
const SLACK: f64 = 0.98;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Floor {
    pub seconds: f64,
    pub bytes: f64,
}

impl Estimate {
    /// The floor of each candidate.
    pub(super) fn floors(
        &self,
        model: &Model,
        candidates: &[(Axes, Option<Choice>)],
    ) -> Result<Vec<Floor>> {
        if self.new_tokens.is_some() {
            return Ok(vec![Floor::default(); candidates.len()]);
        }
        let (micro_batches, reduce_once) = micro_batching(&self.parallelism.pipeline);
        let recompute = self.parallelism.recompute.clone();
        let given = Choice {
            recompute,
            micro_batches: micro_batches.unwrap_or(1),
            schedule: OneFOneB,
            reduce_once,
        };
        let steps =
            || candidates.iter().map(|(axes, choice)| (axes, choice.as_ref().unwrap_or(&given)));
        let cut = |axes: &Axes| [axes.ep, axes.cp, axes.tp];
        let place = |choice: &Choice| {
            recomputes().iter().position(|it| *it == choice.recompute).unwrap_or(0)
        };

        let rows = steps().flat_map(|(axes, choice)| {
            [0, place(choice)]
                .map(|place| ((cut(axes), place), self.batch.div_ceil(axes.data_ranks())))
        });
        let layers =
            rows.into_grouping_map().max().into_par_iter().map(|(key @ (cut, place), rows)| {
                Ok((key, self.layers(model, cut, recomputes()[place].clone(), rows)?))
            });
        let layers: HashMap<_, _> = layers.collect::<Result<_>>()?;
        let floor = |(axes, choice): (&Axes, &Choice)| {
            let pipeline = choice.applied_to(Parallelism::inference()).pipeline;
            let stages = &model.stages(self, &pipeline, axes.pp)?;
            let [plain, layers] = [0, place(choice)].map(|place| &layers[&(cut(axes), place)]);
            Ok(Step { estimate: self, model, axes, choice, stages, layers, plain }.floor())
        };
        steps().collect_vec().into_par_iter().map(floor).collect()
    }
}

/// One candidate.
struct Step<'a> {
    estimate: &'a Estimate,
    model: &'a Model<'a>,
    axes: &'a Axes,
    choice: &'a Choice,
    stages: &'a [Range<usize>],
    layers: &'a Layers,
    /// The same without recomputation.
    plain: &'a Layers,
}

impl Step<'_> {
    fn floor(&self) -> Floor {
        let (rates, pp) = (&self.model.rates, self.axes.pp);
        let rows = self.estimate.batch.div_ceil(self.axes.data_ranks());
        let count = self.choice.micro_batches.clamp(1, rows);
        // The larger micro-batches come first.
        let (first, last, larger) = (rows.div_ceil(count), rows / count, (rows % count) as f64);
        let reduces_each = self.axes.fsdp.is_some() && !self.choice.reduce_once;
        let mut known = HashMap::new();

        let (mut floor, mut filling, mut draining) = (Floor::default(), 0.0, 0.0);
        for rank in 0..pp {
            let own = || (rank..self.stages.len()).step_by(pp);
            let passes = own().map(|stage| {
                let kind = (
                    self.kinds(self.layers, stage).map(|it| it.0 as usize),
                    stage == 0,
                    stage + 1 == self.stages.len(),
                );
                let all = || {
                    [(first, reduces_each), (last, reduces_each), (last, true)]
                        .map(|it| self.passes(stage, it))
                };
                *known.entry(kind).or_insert_with(all)
            });
            let passes = passes.collect_vec();
            let both = |at: usize| passes.iter().flat_map(|stage| stage[at]).sum::<f64>();
            let elements = own().map(|stage| self.elements(stage)).sum::<f64>();
            let stored = elements / self.shards();
            let gradients =
                self.size() * if reduces_each || count == 1 { stored } else { elements };

            let busy = larger * both(0)
                + (count as f64 - larger) * both(1)
                + rates.memory((count - 1) as f64 * 3.0 * gradients);
            let ending =
                both(2) - both(1) + rates.memory(2.0 * stored * (self.state() + self.size()));
            floor.seconds = floor.seconds.max(filling + busy + ending.max(draining));
            (filling, draining) = (filling + passes[0][0][0], draining + passes[0][1][1]);

            let kept = |stage, rows| self.sum(self.layers, stage, |layer| layer.work(rows).kept);
            let (round, later) = (count.div_ceil((count / pp).max(1)), pp - 1 - rank);
            let held = match self.choice.schedule {
                GPipe => [count, 0],
                Interleaved if pp > 1 => [
                    (round + (2 * later + 1).saturating_sub(round)).min(count),
                    round.min(2 * later + 1),
                ],
                _ => [count.min(later + 1), 0],
            };
            let held = own()
                .zip(held)
                .map(|(stage, held)| kept(stage, first) + (held - 1) as f64 * kept(stage, last));
            let (held, is_steady) =
                (held.sum::<f64>(), self.choice.schedule != GPipe && count >= 3 * pp - 1);
            let less = own().map(|stage| kept(stage, first) - kept(stage, last)).sum::<f64>();
            let working =
                own().map(|stage| self.working(stage, last)).fold(f64::INFINITY, f64::min);
            let passing = if is_steady {
                gradients + held - less + working
            } else {
                gradients.max(held + working)
            };
            floor.bytes = floor.bytes.max(stored * self.state() + passing);
        }
        Floor { seconds: SLACK * floor.seconds, bytes: SLACK * floor.bytes }
    }

    /// The seconds of a stage's forward pass, and of its backward pass, which perhaps `reduces`.
    fn passes(&self, stage: usize, (rows, reduces): (usize, bool)) -> [f64; 2] {
        let Self { estimate, model: Model { rates, config, .. }, axes, .. } = *self;
        let (compute, is_sharded) = (estimate.compute_dtype(), axes.fsdp.is_some());
        // `ep` is left out, since no expert travels along it.
        let (cutting, replicas) = match axes.fsdp {
            Some(fsdp) => ((fsdp * axes.cp, axes.tp), (axes.dp, fsdp * axes.cp * axes.tp)),
            None => ((1, 1), (axes.dp * axes.cp, axes.tp)),
        };
        let ring = |bytes: f64, (ranks, stride): (usize, usize)| {
            let per_host = estimate.hardware.ranks_per_host.div_ceil(stride).min(ranks);
            rates.ring(bytes * (ranks - 1) as f64 / ranks as f64, Spread { ranks, per_host })
        };
        let gather = |elements: f64| ring(elements * compute.size() as f64, cutting);
        let reduce = |elements: f64| match reduces {
            true => {
                ring(elements * self.wire(), cutting)
                    + ring(2.0 * elements / self.shards() * self.wire(), replicas)
            }
            false => 0.0,
        };
        let again = |elements| {
            if estimate.parallelism.reshard_after_forward { gather(elements) } else { 0.0 }
        };
        let cast = if compute == estimate.dtype {
            0.0
        } else {
            (self.size() + compute.size() as f64) / self.shards()
        };

        // A layer's gather runs beside the layer before it, and its scatter beside the one that backward comes to next.
        let count = self.stages[stage].len().max(1) as f64;
        let forward = self.sum(self.layers, stage, |layer| {
            let (work, first) = (layer.work(rows), if stage > 0 { 1.0 / count } else { 0.0 });
            let waits = (gather(layer.elements) - work.leads[0]).max(0.0) * (1.0 - 1.0 / count);
            work.seconds[0]
                + rates.memory(cast * layer.elements)
                + waits
                + first * gather(layer.elements)
        });
        let backward = self.sum(self.layers, stage, |layer| {
            let (work, elements) = (layer.work(rows), layer.elements);
            match is_sharded {
                true => {
                    let waits = (again(elements) + reduce(elements) - work.leads[1]).max(0.0)
                        * (1.0 - 1.0 / count);
                    work.seconds[1] + waits + if stage > 0 { reduce(elements) / count } else { 0.0 }
                }
                false => work.seconds[1].max(reduce(elements)),
            }
        });
        // The unit of the embedding and the head is gathered before all else, and reduced after.
        let ends = if is_sharded { self.ends(stage) } else { 0.0 };
        let tokens = (rows * estimate.seq_len) as f64 / axes.cp as f64;
        let head = 2.0 * tokens * (config.width * config.vocabulary) as f64 / axes.tp as f64;
        let head =
            if stage + 1 == self.stages.len() { rates.arithmetic(head, compute) } else { 0.0 };
        let (gathered, reduced) =
            if ends > 0.0 { (gather(ends), reduce(ends)) } else { (0.0, 0.0) };
        [forward + head + if stage == 0 { gathered } else { 0.0 }, backward + 2.0 * head + reduced]
    }

    /// The bytes that a stage takes, beyond those that it keeps, while backward is at its last layer.
    fn working(&self, stage: usize, rows: usize) -> f64 {
        let (count, compute) =
            (self.stages[stage].len().max(1) as f64, self.estimate.compute_dtype().size() as f64);
        let mean = |layers, of: &dyn Fn(&Layer) -> f64| self.sum(layers, stage, of) / count;
        let [own, plain] =
            [self.layers, self.plain].map(|layers| mean(layers, &|layer| layer.work(rows).kept));
        let recomputed = (plain - own).max(0.0);
        if self.axes.fsdp.is_none() {
            return recomputed;
        }
        let elements = mean(self.layers, &|layer| layer.elements);
        // Where gradients wait for the last micro-batch, they have been counted whole.
        let wire = if self.choice.reduce_once { 0.0 } else { self.wire() };
        let head = if stage + 1 == self.stages.len() { self.layers.ends / 2.0 * wire } else { 0.0 };
        (count.min(2.0) * elements + self.ends(stage)) * compute
            + head
            + recomputed.max(elements * wire)
    }

    /// How many layers of each kind a stage has.
    fn kinds<'a>(&self, layers: &'a Layers, stage: usize) -> [(f64, &'a Layer); 2] {
        let (own, mixture) = (self.stages[stage].clone(), self.model.config.mixture.as_ref());
        let sparse =
            mixture.map_or(0, |it| it.layers[own.clone()].iter().filter(|it| **it).count());
        [((own.len() - sparse) as f64, &layers.kinds[0]), (sparse as f64, &layers.kinds[1])]
    }

    fn sum(&self, layers: &Layers, stage: usize, of: impl Fn(&Layer) -> f64) -> f64 {
        let kinds = self.kinds(layers, stage).into_iter().filter(|(count, _)| *count > 0.0);
        kinds.map(|(count, layer)| count * of(layer)).sum()
    }

    /// Those of a stage's parameters, before `fsdp` cuts them.
    fn elements(&self, stage: usize) -> f64 {
        self.sum(self.layers, stage, |layer| layer.elements) + self.ends(stage)
    }

    /// The part of those in the embedding and the head.
    fn ends(&self, stage: usize) -> f64 {
        self.layers.ends / 2.0 * (f64::from(stage == 0) + f64::from(stage + 1 == self.stages.len()))
    }

    /// The most parts into which `fsdp` cuts a parameter.
    fn shards(&self) -> f64 {
        self.axes.fsdp.map_or(1, |fsdp| fsdp * self.axes.ep * self.axes.cp) as f64
    }

    /// The bytes of an element of a weight.
    fn size(&self) -> f64 {
        self.estimate.dtype.size() as f64
    }

    /// The same with the optimizer's state.
    fn state(&self) -> f64 {
        let wide = self.estimate.dtype.accumulator().size() as f64;
        3.0 * wide + if wide > self.size() { self.size() } else { 0.0 }
    }

    /// The same for a gradient that is being reduced.
    fn wire(&self) -> f64 {
        let narrow = self.estimate.parallelism.narrow_wire.then(|| self.estimate.compute_dtype());
        narrow.unwrap_or(self.estimate.dtype.accumulator()).size() as f64
    }
}
