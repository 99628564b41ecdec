//! The cost on a mesh, from as few ranks and layers as give it.
//!
//! Of the ranks of a pipeline that have the same layers, the first holds most. It is run with its own
//! layers, and with one of each stage beside its own, so that it sends and receives what it would.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use itertools::Itertools;
use shardwise_mesh::MeshShape;
use shardwise_mesh::seam::Rates;
use shardwise_parallel::seam::{DryStep, stage_count};
use shardwise_parallel::{Module, Pipeline};
use shardwise_tensor::Result;

use super::rank::Played;
use super::{Cost, Estimate, exact};
use crate::{Config, Parallelism, plans};

/// What all runs of one model and workload share.
pub(super) struct Model<'a> {
    pub config: &'a Config,
    pub rates: Rates,
    /// The share of attention's scores that its masks leave, over all layers.
    pub unmasked: f64,
    parameters: usize,
    /// The layers of each stage, by the number of stages.
    stages: Mutex<HashMap<usize, Arc<[Range<usize>]>>>,
}

impl<'a> Model<'a> {
    pub fn new(estimate: &Estimate, config: &'a Config) -> Result<Self> {
        let (rates, length) = (estimate.check(config)?, estimate.seq_len as f64);
        let unmasked = |layer| {
            let window = config.window.as_ref().filter(|_| config.slides(layer));
            let seen = window.map_or(length, |window| length.min(window.size as f64));
            match estimate.new_tokens {
                Some(new @ 2..) => seen / (length + new as f64),
                _ => seen / length * (1.0 - seen / length / 2.0),
            }
        };
        let alone = Estimate { parallelism: Parallelism::inference(), ..estimate.clone() };
        let parameters = alone.as_rank(config, (&MeshShape::new([("tp", 1)])?, 0), |model| {
            let sizes = model.parameters().into_iter().map(|param| param.shape().iter().product());
            exact(sizes.fold(0, usize::saturating_add), "parameters")
        })?;
        let unmasked = (0..config.layers).map(unmasked).sum::<f64>() / config.layers as f64;
        Ok(Self { config, rates, unmasked, parameters, stages: Mutex::default() })
    }

    /// The layers of each stage of `pipeline` on so many `ranks`.
    pub fn stages(
        &self,
        estimate: &Estimate,
        pipeline: &Pipeline,
        ranks: usize,
    ) -> Result<Arc<[Range<usize>]>> {
        let known = || self.stages.lock().unwrap_or_else(PoisonError::into_inner);
        let count = stage_count(pipeline, ranks)?;
        if let Some(stages) = known().get(&count) {
            return Ok(stages.clone());
        }
        let alone =
            estimate.clone().parallelism(Parallelism::inference().pipeline(pipeline.clone()));
        let sizes =
            alone.as_rank(self.config, (&MeshShape::new([("pp", ranks)])?, 0), |model| {
                let is_layer = |path: &&String| {
                    path.starts_with(plans::layers(self.config).trim_end_matches('*'))
                };
                let sizes = model
                    .pipeline()
                    .stages()
                    .iter()
                    .map(|paths| paths.iter().filter(is_layer).count());
                Ok(if ranks > 1 { sizes.collect() } else { vec![self.config.layers] })
            })?;
        let ends =
            sizes.into_iter().scan(0, |end, size| Some(std::mem::replace(end, *end + size)..*end));
        Ok(known().entry(count).or_insert(ends.collect()).clone())
    }
}

impl Estimate {
    /// The cost, and how many layers were run for it, times the micro-batches.
    pub(super) fn on_mesh(&self, model: &Model, shape: &MeshShape) -> Result<(Cost, usize)> {
        self.parallelism.check(model.config, shape)?;
        let axis = shape.axis("pp").ok();
        let ranks = axis.map_or(1, |axis| shape.sizes()[axis]);
        let stride: usize = axis.map_or(1, |axis| shape.sizes()[axis + 1..].iter().product());
        let stages = model.stages(self, &self.parallelism.pipeline, ranks)?;

        let (mut played, mut places, mut work) = (Vec::new(), HashMap::new(), 0);
        let mut place_of = |rank: usize| {
            let is_sparse = |layer| model.config.mixture_of(layer).is_some();
            let own = stages[rank..]
                .iter()
                .step_by(ranks)
                .map(|stage| stage.clone().map(is_sparse).collect_vec());
            let kind = (rank == 0, rank + 1 == ranks, own.collect_vec());
            if let Some(&place) = places.get(&kind) {
                return Ok(place);
            }
            let kept = kept_by(rank, ranks, &stages);
            let config = model.config.with_layers(&kept.concat());
            let mut estimate = self.clone();
            if ranks > 1 {
                estimate.parallelism.pipeline =
                    estimate.parallelism.pipeline.sizes(kept.iter().map(Vec::len));
            }
            let rank = estimate.play(model, &config, (shape, rank * stride))?;
            work += rank.work(config.layers);
            played.push(rank);
            Result::Ok(*places.entry(kind).or_insert(played.len() - 1))
        };
        let places: Vec<usize> = (0..ranks).map(&mut place_of).try_collect()?;
        let seconds =
            DryStep::seconds(&places.iter().map(|&place| &played[place].step).collect_vec());
        Ok((self.cost(model, shape, played, seconds)?, work))
    }

    /// The cost with only the first so many `layers`, on a mesh without `pp`.
    pub(super) fn shallow(
        &self,
        model: &Model,
        shape: &MeshShape,
        layers: usize,
    ) -> Result<(Played, usize)> {
        let played =
            self.play(model, &model.config.with_layers(&Vec::from_iter(0..layers)), (shape, 0))?;
        let work = played.work(layers);
        Ok((played, work))
    }

    fn cost(
        &self,
        model: &Model,
        shape: &MeshShape,
        mut ranks: Vec<Played>,
        seconds: f64,
    ) -> Result<Cost> {
        let fullest =
            ranks.iter().position_min_by_key(|rank| usize::MAX - rank.peak_bytes).unwrap_or(0);
        let save_bytes = ranks.iter().map(|rank| rank.save_bytes).fold(0, usize::max);
        let Played { step: DryStep { total, .. }, peak_bytes, kinds, .. } =
            ranks.swap_remove(fullest);
        exact(total.bytes.values().copied().fold(0, usize::saturating_add), "bytes to receive")?;
        let length = if self.new_tokens > Some(1) { 1 } else { self.seq_len };
        Ok(Cost {
            mesh: shape.clone(),
            parameters: model.parameters,
            peak_bytes,
            peak_bytes_by_kind: kinds,
            save_bytes,
            collectives_per_step: total.collectives,
            bytes_per_axis: total
                .bytes
                .into_iter()
                .map(|(axes, bytes)| (axes.join(","), bytes))
                .collect(),
            flops: total.flops,
            modelled_seconds: seconds,
            tokens_per_s_per_rank: (self.batch * length) as f64 / seconds / shape.size() as f64,
            choice: None,
        })
    }
}

impl Played {
    /// About how many layers it took through forward and backward. The ends of the model count as two, and
    /// the first step and the plans as three micro-batches.
    fn work(&self, layers: usize) -> usize {
        (layers + 2) * (self.step.passes_run / 2 + 3)
    }
}

/// For each of the `stages`, the layers with which `rank` of `ranks` is run.
fn kept_by(rank: usize, ranks: usize, stages: &[Range<usize>]) -> Vec<Vec<usize>> {
    let is_own = |stage: usize| stage % ranks == rank;
    let filled = (0..stages.len()).filter(|&stage| !stages[stage].is_empty());
    let mut kept = vec![Vec::new(); stages.len()];
    for (before, stage, after) in
        [None].into_iter().chain(filled.map(Some)).chain([None]).tuple_windows()
    {
        let Some(stage) = stage else { continue };
        let is_beside = [before, after].into_iter().flatten().any(is_own);
        // A model needs a layer, also for a rank that has none.
        let count =
            if is_own(stage) { usize::MAX } else { usize::from(is_beside || before.is_none()) };
        kept[stage] = stages[stage].clone().take(count).collect();
    }
    kept
}
