//! The meshes and options that a search considers.

use std::fmt;

use itertools::{Itertools, iproduct};
use shardwise_mesh::MeshShape;
use shardwise_parallel::{Pipeline, PipelineSchedule, Recompute};
use shardwise_tensor::Result;

use super::Estimate;
use crate::positions::divisors;
use crate::{Config, Parallelism};

/// The fewest positions that a search leaves to a rank along `cp`.
const LEAST_POSITIONS: usize = 128;

/// What [`Estimate::rank`] chooses among.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Search {
    /// The meshes without `pp`, under the estimate's own [`Parallelism`].
    #[default]
    Meshes,
    /// For training, all meshes with each [`Choice`].
    All,
}

/// The options of a training step that [`Search::All`] tries.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Choice {
    /// As for [`Parallelism::recompute`].
    pub recompute: Option<Recompute>,
    /// As for [`Pipeline::micro_batches`].
    pub micro_batches: usize,
    /// As for [`Pipeline::schedule`].
    pub schedule: PipelineSchedule,
    /// As for [`Pipeline::reduce_once`].
    pub reduce_once: bool,
}

impl Choice {
    /// `base` with these options.
    pub fn applied_to(&self, base: Parallelism) -> Parallelism {
        let pipeline = Pipeline::new().micro_batches(self.micro_batches).schedule(self.schedule);
        base.recompute(self.recompute.clone()).pipeline(pipeline.reduce_once(self.reduce_once))
    }
}

impl fmt::Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { recompute, micro_batches, schedule, reduce_once } = self;
        let recompute = match recompute {
            None => "no",
            Some(how) if *how == Recompute::new() => "full",
            Some(_) => "selective",
        };
        let plural = if *micro_batches == 1 { "" } else { "es" };
        write!(f, "{recompute} recomputation and {micro_batches} micro-batch{plural}")?;
        if *schedule != PipelineSchedule::OneFOneB {
            write!(f, " in the {schedule} schedule")?;
        }
        f.write_str(if *reduce_once { " that are reduced once" } else { "" })
    }
}

/// The sizes of a mesh's axes. Those that talk most come last, where their ranks share a host.
#[derive(Clone, Copy, Debug)]
pub(super) struct Axes {
    pub pp: usize,
    pub dp: usize,
    /// `None` if there is no such axis, which differs from one of size 1 where `ep` or `cp` would replicate.
    pub fsdp: Option<usize>,
    pub ep: usize,
    pub cp: usize,
    pub tp: usize,
}

impl Axes {
    pub fn shape(&self, config: &Config) -> Result<MeshShape> {
        let Self { pp, dp, fsdp, ep, cp, tp } = *self;
        let used = |size: usize| (size > 1).then_some(size);
        let sizes = [used(pp), used(dp), fsdp, used(ep), used(cp), used(tp)];
        let names = ["pp", "dp", "fsdp", "ep", "cp", "tp"].into_iter().zip(sizes);
        let axes = names.filter_map(|(name, size)| Some((name, size?))).pad_using(1, |_| ("tp", 1));
        Parallelism::mesh_for(config, &MeshShape::new(axes)?)
    }

    /// Into how many parts the rows are cut.
    pub fn data_ranks(&self) -> usize {
        self.dp * self.fsdp.unwrap_or(1) * self.ep
    }
}

impl Estimate {
    /// Each mesh of `ranks` ranks, with each choice if those are searched.
    pub(super) fn candidates(&self, config: &Config, ranks: usize) -> Vec<(Axes, Option<Choice>)> {
        let with_choices = |axes| match self.search {
            Search::Meshes => vec![(axes, None)],
            Search::All => self.choices(config, &axes).map(|choice| (axes, Some(choice))).collect(),
        };
        self.meshes(config, ranks).into_iter().flat_map(with_choices).collect()
    }

    /// No axis has more ranks than there are layers, experts, positions or heads for it to deal out, but
    /// `cp` and `tp` may always fill a host.
    fn meshes(&self, config: &Config, ranks: usize) -> Vec<Axes> {
        let (is_wide, host) = (self.search == Search::All, self.hardware.ranks_per_host);
        let experts = config.mixture.as_ref().map_or(1, |mixture| mixture.experts);
        let most_cp =
            if self.new_tokens.is_some() { 1 } else { (self.seq_len / LEAST_POSITIONS).max(host) };
        let all = divisors(ranks);
        let of = |number: usize, most: usize| {
            all.iter().copied().filter(move |&size| size <= most && number.is_multiple_of(size))
        };
        let mut meshes = Vec::new();
        for tp in of(ranks, config.heads.max(host)) {
            for cp in of(ranks / tp, most_cp) {
                for ep in of(ranks / tp / cp, experts) {
                    for pp in of(ranks / tp / cp / ep, if is_wide { config.layers } else { 1 }) {
                        let data = ranks / tp / cp / ep / pp;
                        meshes.push(Axes { pp, dp: data, fsdp: None, ep, cp, tp });
                        let cutting = of(data, data)
                            .filter(|&fsdp| fsdp > 1 || self.new_tokens.is_none() && cp * ep > 1);
                        meshes.extend(cutting.map(|fsdp| Axes {
                            pp,
                            dp: data / fsdp,
                            fsdp: Some(fsdp),
                            ep,
                            cp,
                            tp,
                        }));
                    }
                }
            }
        }
        meshes
    }

    fn choices(&self, config: &Config, axes: &Axes) -> impl Iterator<Item = Choice> + use<> {
        use PipelineSchedule::{GPipe, Interleaved, OneFOneB};
        let (Axes { pp, fsdp, .. }, layers) = (*axes, config.layers);
        let rows = self.batch.div_ceil(axes.data_ranks());
        let powers = (0..rows.ilog2()).flat_map(|bits| [1 << bits, rows.div_ceil(1 << bits)]);
        // The fewest micro-batches of each small size.
        let few = (1..=rows.min(8)).flat_map(|small| [small, rows.div_ceil(small)]);
        let counts = few.chain(divisors(rows)).chain(powers).sorted().dedup();
        iproduct!(recomputes(), counts, [OneFOneB, Interleaved, GPipe], [false, true])
            .map(|(recompute, micro_batches, schedule, reduce_once)| Choice {
                recompute,
                micro_batches,
                schedule,
                reduce_once,
            })
            .filter(move |&Choice { micro_batches, schedule, reduce_once, .. }| {
                // The others do the same as one that stays, or have stages without a layer.
                (schedule == OneFOneB || pp > 1 && micro_batches > 1)
                    && (schedule != Interleaved || 2 * pp <= layers)
                    && (!reduce_once || fsdp.is_some() && micro_batches > 1)
            })
    }
}

pub(super) fn recomputes() -> [Option<Recompute>; 3] {
    [None, Some(Recompute::selective()), Some(Recompute::new())]
}
