//! LoRA adapters of a whole model. `peft` reads and writes their folders.

pub(crate) mod peft;

use std::path::{Path, PathBuf};

use itertools::Itertools;
use shardwise_parallel::Export;
use shardwise_tensor::{Result, usage};

use crate::Config;

/// A [`Lora`](shardwise_parallel::Lora) on some of a model's linear layers, for [`adapt`](crate::LanguageModel::adapt): a new one, or one that
/// peft saved.
#[derive(Clone, Debug)]
#[must_use]
pub struct Adapter {
    pub(crate) rank: usize,
    alpha: f64,
    /// Whether it is scaled by `alpha / sqrt(rank)`.
    is_rank_stabilized: bool,
    /// What peft would apply in training.
    pub(crate) dropout: f64,
    pub(crate) targets: Option<Vec<String>>,
    pub(crate) seed: u64,
    pub(crate) folder: Option<PathBuf>,
}

impl Adapter {
    /// A new one of this rank, with `alpha` twice that. It is on every linear layer but the head and
    /// routers, and in a model with experts, on those of attention alone.
    pub fn new(rank: usize) -> Self {
        Self {
            rank,
            alpha: 2.0 * rank as f64,
            is_rank_stabilized: false,
            dropout: 0.0,
            targets: None,
            seed: 0,
            folder: None,
        }
    }

    /// The one that peft, or an export, saved in `folder`. An option that isn't applied is refused by name.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self> {
        peft::read(&Export::location(folder))
    }

    /// What it adds is scaled by `alpha / rank`.
    pub fn alpha(self, alpha: f64) -> Self {
        Self { alpha, ..self }
    }

    /// It is on the linear layers whose paths end in one of these names, such as `q_proj`.
    pub fn targets(self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { targets: Some(names.into_iter().map_into().collect()), ..self }
    }

    /// The seed of a new one's first values, which are the same on any mesh.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    pub(crate) fn scale(&self) -> f64 {
        self.alpha
            / if self.is_rank_stabilized { (self.rank as f64).sqrt() } else { self.rank as f64 }
    }

    /// Which of the `linears` a new adapter is on.
    pub(crate) fn chosen(&self, linears: &[String], config: &Config) -> Result<Vec<String>> {
        let Some(targets) = &self.targets else {
            let is_usual = |path: &&String| {
                *path != "lm_head" && (config.mixture.is_none() || path.contains(".self_attn."))
            };
            return Ok(linears.iter().filter(is_usual).cloned().collect());
        };
        if let Some(target) =
            targets.iter().find(|target| !linears.iter().any(|path| names(target, path)))
        {
            let known = linears.iter().map(|path| last_name(path)).unique().join(", ");
            return Err(usage!(
                "the adapter's target {target:?} names no linear layer; this model's are {known}"
            ));
        }
        Ok(linears
            .iter()
            .filter(|path| targets.iter().any(|target| names(target, path)))
            .cloned()
            .collect())
    }
}

/// Whether `target` names the module at `path`, as in peft.
pub(crate) fn names(target: &str, path: &str) -> bool {
    path.strip_suffix(target).is_some_and(|start| start.is_empty() || start.ends_with('.'))
}

pub(crate) fn last_name(path: &str) -> &str {
    path.rsplit('.').next().unwrap_or(path)
}

/// The adapter that a model has.
pub(crate) struct Adapted {
    pub adapter: Adapter,
    /// The paths of the layers that it is on, and of the linear layers that it is not on.
    pub layers: Vec<String>,
    pub others: Vec<String>,
}

impl Adapted {
    /// What decides a run's results, as text. Checkpoints store it.
    pub fn summary(&self) -> String {
        let Self { adapter, layers, .. } = self;
        let names = layers.iter().map(|path| last_name(path)).unique().join(", ");
        format!(
            "of rank {} and scale {:.6} on {} layers among {names}",
            adapter.rank,
            adapter.scale(),
            layers.len()
        )
    }
}
