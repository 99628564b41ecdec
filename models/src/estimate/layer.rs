//! What one layer takes under `ep`, `cp` and `tp` alone, from a run of a model that has few others.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use itertools::Itertools;
use shardwise_dtensor::DTensor;
use shardwise_mesh::seam::{Tally, Timeline};
use shardwise_parallel::{
    Inner, Level, Module, Pipeline, Plan, Recompute, Site, Style, Visitor, Wrapper,
    parallelize_module,
};
use shardwise_tensor::Result;

use super::Estimate;
use super::choices::Axes;
use super::rank::ids;
use super::stages::Model;
use crate::{Parallelism, plans};

/// From so many tokens on, more rows only add their share.
const LINEAR_FROM: usize = 1 << 17;

/// A rank's share of a layer, for some rows.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Work {
    /// The seconds of forward and of backward.
    pub seconds: [f64; 2],
    /// The part of each before its first collective, which waits for those of FSDP that started earlier.
    pub leads: [f64; 2],
    /// The bytes that it keeps for backward.
    pub kept: f64,
}

/// One kind of layer, dense or sparse.
#[derive(Default)]
pub(super) struct Layer {
    /// For 1, 2, 4 and more rows.
    work: Vec<Work>,
    /// Those of its parameters on a rank.
    pub elements: f64,
}

impl Layer {
    /// It is convex in the rows, so past a power of two, it is above the line through the last two.
    pub fn work(&self, rows: usize) -> Work {
        let at = (rows.ilog2() as usize).min(self.work.len().saturating_sub(1));
        let Some(&known) = self.work.get(at) else { return Work::default() };
        let (before, beyond) =
            (self.work[at.saturating_sub(1)], rows as f64 / (1 << at) as f64 - 1.0);
        let line = |known: f64, before: f64| known + 2.0 * beyond * (known - before).max(0.0);
        Work {
            seconds: [0, 1].map(|pass| line(known.seconds[pass], before.seconds[pass])),
            leads: known.leads.map(|lead| lead * (1.0 + beyond)),
            kept: line(known.kept, before.kept),
        }
    }
}

pub(super) struct Layers {
    /// A dense layer and a sparse one.
    pub kinds: [Layer; 2],
    /// The elements of the embedding and the head on a rank.
    pub ends: f64,
}

impl Estimate {
    /// For up to so many `rows` on each rank.
    pub(super) fn layers(
        &self,
        model: &Model,
        [ep, cp, tp]: [usize; 3],
        recompute: Option<Recompute>,
        rows: usize,
    ) -> Result<Layers> {
        // Weights in the compute dtype need no cast, and gradients that nothing reduces no collective.
        let parallelism =
            Parallelism { trains: false, compute_dtype: None, ..self.parallelism.clone() };
        let parallelism = parallelism.recompute(recompute).pipeline(Pipeline::new());
        let bare = self.clone().dtype(self.compute_dtype()).parallelism(parallelism);
        let shape = Axes { pp: 1, dp: 1, fsdp: None, ep, cp, tp }.shape(model.config)?;
        let kind = |layer: &usize| usize::from(model.config.mixture_of(*layer).is_some());
        // The first is left out, since it may also finish the embedding.
        let chosen = [0].into_iter().chain((0..model.config.layers).unique_by(kind)).collect_vec();
        let (key, mut kinds) = (plans::layers(model.config), [Layer::default(), Layer::default()]);

        bare.as_rank(&model.config.with_layers(&chosen), (&shape, 0), |mut shallow| {
            Timeline::play(&model.rates, model.unmasked, |timeline| {
                let (mesh, stopwatch) = (
                    shallow.mesh().clone(),
                    Stopwatch { timeline: timeline.clone(), laps: Arc::default() },
                );
                parallelize_module(&mut shallow, &mesh, &Plan::new().with(key, stopwatch.clone()))?;
                shallow.materialize()?;
                let elements = |start: &str| {
                    let params = shallow
                        .named_parameters()
                        .into_iter()
                        .filter(|(path, _)| path.starts_with(start));
                    params
                        .map(|(_, param)| {
                            param.layout().local_shape().iter().product::<usize>() as f64
                        })
                        .sum::<f64>()
                };
                for bits in 0..=rows.min((LINEAR_FROM / self.seq_len).max(2)).ilog2() {
                    shallow
                        .hidden(&ids(&shallow, [ep << bits, self.seq_len])?)?
                        .sum(..)?
                        .backward()?;
                    shallow.parameters().iter().for_each(|param| param.zero_grad());
                    for (at, work) in
                        std::mem::take(&mut *stopwatch.laps()).into_iter().enumerate().skip(1)
                    {
                        let layer = &mut kinds[kind(&chosen[at])];
                        layer.elements = elements(&key.replace('*', &format!("{at}.")));
                        layer.work.push(work);
                    }
                }
                Ok(Layers { kinds, ends: elements("") - elements(key.trim_end_matches('*')) })
            })
        })
    }
}

/// Takes a lap around each pass of the modules that it wraps.
#[derive(Clone, Debug)]
struct Stopwatch {
    timeline: Arc<Timeline>,
    laps: Arc<Mutex<Vec<Work>>>,
}

impl Stopwatch {
    fn laps(&self) -> MutexGuard<'_, Vec<Work>> {
        self.laps.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn stop(&self, module: usize, pass: usize) {
        let (Tally { seconds, lead_seconds, .. }, work) =
            (self.timeline.lap(), &mut self.laps()[module]);
        (work.seconds[pass], work.leads[pass]) = (seconds, lead_seconds.unwrap_or(seconds));
    }
}

impl Wrapper for Stopwatch {
    fn forward(&self, inputs: Vec<DTensor>, inner: Inner) -> Result<Vec<DTensor>> {
        let (world, module) = (inputs[0].mesh().world().clone(), self.laps().len());
        let (before, ending, timeline) =
            (world.memory().live(), self.clone(), self.timeline.clone());
        self.timeline.lap();
        let input = inputs[0].on_backward(move || {
            ending.stop(module, 1);
            Ok(())
        });
        let output = inner.run(vec![input])?.swap_remove(0);
        self.laps().push(Work {
            kept: world.memory().live().saturating_sub(before) as f64,
            ..Work::default()
        });
        self.stop(module, 0);
        Ok(vec![output.on_backward(move || {
            timeline.lap();
            Ok(())
        })])
    }

    fn level(&self) -> Level {
        Level::Parameters
    }
}

impl Style for Stopwatch {
    fn apply(&self, site: &mut Site) -> Result<()> {
        site.wrap(self.clone())
    }
}

impl Module for Stopwatch {
    fn visit(&self, _: &mut Visitor) {}
}
