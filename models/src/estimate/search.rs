//! Finding the quickest meshes that fit.
//!
//! A world of thousands of ranks has hundreds of meshes. Each is first tried on a model of two
//! layers and of three, and what the third layer adds is taken for every other layer. The most
//! promising are then run whole, so every figure that is reported comes from a whole run.

use bytesize::ByteSize;
use itertools::Itertools;
use rayon::prelude::*;
use serde::Serialize;
use shardwise_mesh::{MAX_RANKS, MeshShape};
use shardwise_tensor::{Call, Result, ensure, usage};

use super::{Cost, Estimate, Hardware};
use crate::Config;

/// How many meshes a ranking lists.
const LISTED: usize = 8;
/// A mesh that is guessed to need this much more than there is still gets a whole run.
const SLACK: f64 = 1.02;

/// The best meshes for a number of ranks.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Ranking {
    /// Up to eight meshes that fit, the quickest first.
    pub meshes: Vec<Cost>,
    /// How many meshes were tried.
    pub considered: usize,
    /// The rates behind the modelled times.
    pub hardware: Hardware,
}

struct Guess {
    mesh: MeshShape,
    peak_bytes: f64,
    seconds: f64,
}

impl Estimate {
    /// The quickest meshes of `ranks` ranks on which a rank needs at most `memory` bytes. It is an
    /// error if there is none.
    #[track_caller]
    pub fn rank(&self, config: &Config, ranks: usize, memory: usize) -> Result<Ranking> {
        let _call = Call::enter("Estimate::rank");
        self.check(config)?;
        ensure!(
            (1..=MAX_RANKS).contains(&ranks),
            "a world has 1 to {MAX_RANKS} ranks, not {ranks}"
        );
        let meshes = self.meshes(config, ranks)?;
        let guesses: Vec<Guess> =
            meshes.into_par_iter().map(|mesh| self.guess(config, mesh)).collect::<Result<_>>()?;

        let hopeful = guesses.iter().filter(|guess| guess.peak_bytes <= SLACK * memory as f64);
        let hopeful = hopeful.sorted_by(|a, b| a.seconds.total_cmp(&b.seconds)).collect_vec();
        let mut meshes = Vec::new();
        for batch in hopeful.chunks(LISTED) {
            let costs = batch.par_iter().map(|guess| self.run(config, &guess.mesh));
            let costs = costs.collect::<Result<Vec<_>>>()?;
            meshes.extend(costs.into_iter().filter(|cost| cost.peak_bytes <= memory));
            if meshes.len() >= LISTED {
                break;
            }
        }
        if meshes.is_empty() {
            let leanest = guesses.iter().min_by(|a, b| a.peak_bytes.total_cmp(&b.peak_bytes));
            let leanest = leanest.ok_or_else(|| usage!("{ranks} ranks form no mesh"))?;
            let cost = self.run(config, &leanest.mesh)?;
            ensure!(
                cost.peak_bytes <= memory,
                "no mesh of {ranks} ranks fits in {} a rank; the leanest, {}, needs {}",
                ByteSize(memory as u64),
                cost.mesh,
                ByteSize(cost.peak_bytes as u64)
            );
            meshes.push(cost);
        }
        meshes.sort_by(|a, b| a.modelled_seconds.total_cmp(&b.modelled_seconds));
        meshes.truncate(LISTED);
        Ok(Ranking { meshes, considered: guesses.len(), hardware: self.hardware.clone() })
    }

    fn guess(&self, config: &Config, mesh: MeshShape) -> Result<Guess> {
        let shallow = |layers: usize| self.run(&Config { layers, ..config.clone() }, &mesh);
        let (first, layers) = (config.layers.min(2), config.layers);
        let (a, b) = (shallow(first)?, shallow(layers.min(first + 1))?);
        let extend = |a: f64, b: f64| a + (b - a) * (layers - first) as f64;
        Ok(Guess {
            peak_bytes: extend(a.peak_bytes as f64, b.peak_bytes as f64),
            seconds: extend(a.modelled_seconds, b.modelled_seconds),
            mesh,
        })
    }

    /// The meshes that give every rank work, or all of them if none does. The axes that talk most
    /// come last, where their ranks share a host.
    fn meshes(&self, config: &Config, ranks: usize) -> Result<Vec<MeshShape>> {
        let experts = config.mixture.as_ref().map_or(1, |mixture| mixture.experts);
        let most_cp = if self.new_tokens.is_some() { 1 } else { self.seq_len };
        let mut all = Vec::new();
        for tp in divisors(ranks) {
            for cp in divisors(ranks / tp).filter(|&cp| cp <= most_cp) {
                for ep in divisors(ranks / tp / cp).filter(|&ep| ep <= experts) {
                    let data = ranks / tp / cp / ep;
                    all.extend(divisors(data).map(|fsdp| [data / fsdp, fsdp, ep, cp, tp]));
                }
            }
        }
        let is_busy = |&[dp, fsdp, ep, _, tp]: &[usize; 5]| {
            dp * fsdp * ep <= self.batch && tp <= config.heads
        };
        if all.iter().any(is_busy) {
            all.retain(is_busy);
        }
        let shape = |[dp, fsdp, ep, cp, tp]: [usize; 5]| {
            // Past the kv heads, a second axis saves replicating keys and values.
            let shares = config.heads > config.kv_heads && tp.is_multiple_of(config.kv_heads);
            let first = if shares && config.kv_heads > 1 { config.kv_heads } else { tp };
            let axes = [
                ("dp", dp),
                ("fsdp", fsdp),
                ("ep", ep),
                ("cp", cp),
                ("tp", first),
                ("tp2", tp / first),
            ];
            MeshShape::new(
                axes.into_iter().filter(|&(name, size)| size > 1 || name == "tp" && ranks == 1),
            )
        };
        all.into_iter().map(shape).collect()
    }
}

fn divisors(number: usize) -> impl Iterator<Item = usize> {
    (1..=number).filter(move |divisor| number.is_multiple_of(*divisor))
}
