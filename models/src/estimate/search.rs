//! Finding the quickest ways that fit, by branch and bound.
//!
//! Each candidate has a floor under its time and its memory. The most promising is looked at more
//! closely: first with a few layers if that is much less work, and then whole. So every figure that is
//! reported comes from a whole run, and the search ends once no floor is below the results that it has.

use bytesize::ByteSize;
use itertools::Itertools;
use rayon::prelude::*;
use serde::Serialize;
use shardwise_mesh::{Hardware, MAX_RANKS};
use shardwise_parallel::seam::DryStep;
use shardwise_tensor::{Call, Result, ensure, usage};

use super::choices::{Axes, Choice, Search};
use super::floor::Floor;
use super::frontier::{Family, Frontier};
use super::stages::Model;
use super::{Cost, Estimate};
use crate::Config;

/// How many rows a ranking has.
const LISTED: usize = 8;
/// How many candidates are run side by side. It is fixed, so that every machine gives the same ranking.
const AT_ONCE: usize = 4;
/// From this depth on, FSDP has as many layers in flight as it ever will, and each layer adds no less than
/// the one before it.
const SHALLOW: usize = 4;

/// The best ways to use a number of ranks.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Ranking {
    /// Up to eight that fit, the quickest first.
    pub meshes: Vec<Cost>,
    /// How many there were to choose from.
    pub considered: usize,
    /// None of them that fits is quicker than this. It is the first row's time, unless the search stopped
    /// among very many that are about as quick.
    pub least_seconds: f64,
    /// The rates behind the modelled times.
    pub hardware: Hardware,
}

impl Estimate {
    /// The quickest ways to use `ranks` ranks in which each needs at most `memory` bytes. It is an
    /// error if there is none.
    #[track_caller]
    pub fn rank(&self, config: &Config, ranks: usize, memory: usize) -> Result<Ranking> {
        self.rank_with(config, ranks, memory, |_, _| ())
    }

    /// [`rank`](Self::rank), which tells `progress` how many candidates it has run, and how many are still
    /// worth running.
    #[track_caller]
    pub fn rank_with(
        &self,
        config: &Config,
        ranks: usize,
        memory: usize,
        mut progress: impl FnMut(usize, usize),
    ) -> Result<Ranking> {
        let _call = Call::enter("Estimate::rank");
        let model = Model::new(self, config)?;
        ensure!(
            (1..=MAX_RANKS).contains(&ranks),
            "a world has 1 to {MAX_RANKS} ranks, not {ranks}"
        );
        ensure!(
            self.search == Search::Meshes || self.new_tokens.is_none(),
            "generation has only meshes to search; the other choices are those of training"
        );
        let mut candidates = self.candidates(config, ranks);
        // The others are past the limits of a pipeline.
        candidates.retain(|(axes, choice)| {
            choice
                .as_ref()
                .is_none_or(|choice| axes.pp <= 512 && axes.pp * choice.micro_batches <= 1 << 20)
        });
        let floors = self.floors(&model, &candidates)?;
        let hunt = Hunt { estimate: self, model, ranks, candidates };

        let (mut meshes, mut least_seconds) =
            hunt.best(&floors, |floor| floor.seconds, memory, LISTED, &mut progress)?;
        if meshes.is_empty() {
            (meshes, _) = hunt.best(&floors, |floor| floor.bytes, usize::MAX, 1, &mut progress)?;
            let leanest = meshes.first().ok_or_else(|| usage!("{ranks} ranks form no mesh"))?;
            let hint = match (self.search, self.new_tokens) {
                (Search::Meshes, None) => {
                    "; recomputation, micro-batches or a pipeline may fit, so search those too (Search::All)"
                }
                _ => "",
            };
            ensure!(
                leanest.peak_bytes <= memory,
                "no mesh of {ranks} ranks fits in {} a rank; the leanest, {}{}, needs {}{hint}",
                ByteSize(memory as u64),
                leanest.mesh,
                leanest.choice.iter().map(|choice| format!(" with {choice}")).join(""),
                ByteSize(leanest.peak_bytes as u64)
            );
            least_seconds = leanest.modelled_seconds;
        }
        Ok(Ranking {
            meshes,
            considered: floors.len(),
            least_seconds,
            hardware: self.hardware.clone(),
        })
    }
}

struct Hunt<'a> {
    estimate: &'a Estimate,
    model: Model<'a>,
    ranks: usize,
    candidates: Vec<(Axes, Option<Choice>)>,
}

/// What a closer look at a candidate gives.
enum Seen {
    Floor(Floor),
    Cost(Box<Cost>),
}

impl Hunt<'_> {
    /// Up to `wanted` candidates within `memory`, the least `by` some measure first, and a floor under that
    /// measure for all.
    fn best(
        &self,
        floors: &[Floor],
        by: fn(Floor) -> f64,
        memory: usize,
        wanted: usize,
        progress: &mut dyn FnMut(usize, usize),
    ) -> Result<(Vec<Cost>, f64)> {
        let of_cost = |cost: &Cost| {
            by(Floor { seconds: cost.modelled_seconds, bytes: cost.peak_bytes as f64 })
        };
        let (mut open, fits) = (Frontier::default(), |floor: Floor| floor.bytes <= memory as f64);
        for (at, floor) in floors.iter().enumerate().filter(|(_, floor)| fits(**floor)) {
            open.insert(Family::of(&self.candidates[at].0), by(*floor), at);
        }
        let (mut found, mut runs) = (Vec::<Cost>::new(), 0);
        loop {
            if let Some(last) = found.get(wanted - 1) {
                open.keep_below(of_cost(last));
            }
            progress(runs, open.len());
            // Past its budget it only fills the list, from the candidates of which it knows most.
            let is_late = open.spent() > self.budget();
            let is_over = is_late
                && (found.len() == wanted || !found.is_empty() && open.spent() / 2 > self.budget());
            let batch = open.take(if is_over { 0 } else { AT_ONCE }, is_late);
            if batch.is_empty() {
                let least = found.first().map(of_cost).into_iter().fold(open.least(), f64::min);
                return Ok((found, least));
            }
            let seen: Vec<_> = batch
                .par_iter()
                .map(|lead| self.look(lead.at, lead.family == Family::Probed))
                .collect::<Result<_>>()?;
            for (lead, (seen, work)) in batch.into_iter().zip(seen) {
                runs += 1;
                match seen {
                    Seen::Floor(floor) => {
                        open.learn(&lead, by(floor), work);
                        if fits(floor) {
                            open.insert(Family::Probed, by(floor), lead.at);
                        }
                    }
                    Seen::Cost(cost) => {
                        open.learn(&lead, of_cost(&cost), work);
                        found.extend((cost.peak_bytes <= memory).then_some(*cost));
                    }
                }
            }
            found.sort_by_key(|cost| {
                (of_cost(cost).to_bits(), cost.peak_bytes, cost.modelled_seconds.to_bits())
            });
            found.truncate(wanted);
        }
    }

    /// How many layers it may take through forward and backward. Each takes about half a millisecond.
    fn budget(&self) -> usize {
        match self.estimate.search {
            Search::Meshes => usize::MAX,
            Search::All if self.ranks <= 8 && self.candidates.len() <= 8_000 => usize::MAX,
            Search::All => self.candidates.len().clamp(48_000, 240_000) / 4,
        }
    }

    /// Looks at a candidate more closely, and gives the work that it took.
    fn look(&self, at: usize, is_seen: bool) -> Result<(Seen, usize)> {
        let ((axes, choice), config) = (&self.candidates[at], self.model.config);
        let (mut estimate, shape) = (self.estimate.clone(), axes.shape(config)?);
        estimate.parallelism =
            choice.iter().fold(estimate.parallelism, |base, choice| choice.applied_to(base));
        let is_uniform =
            (0..config.layers).map(|layer| config.mixture_of(layer).is_some()).all_equal();
        if is_seen || axes.pp > 1 || !is_uniform || config.layers < 4 * SHALLOW {
            let (cost, work) = estimate.on_mesh(&self.model, &shape)?;
            return Ok((Seen::Cost(Box::new(Cost { choice: choice.clone(), ..cost })), work));
        }
        let [a, b] =
            [SHALLOW, SHALLOW + 1].map(|layers| estimate.shallow(&self.model, &shape, layers));
        let ((a, first), (b, second)) = (a?, b?);
        // Buckets of gradients fall differently at each depth.
        let extend =
            |a: f64, b: f64| 0.99 * (a + (b - a) * (config.layers - SHALLOW) as f64).max(b);
        let seconds = extend(DryStep::seconds(&[&a.step]), DryStep::seconds(&[&b.step]));
        Ok((
            Seen::Floor(Floor { seconds, bytes: extend(a.peak_bytes as f64, b.peak_bytes as f64) }),
            first + second,
        ))
    }
}
