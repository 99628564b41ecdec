//! The names under which a model's files store its parameters.
//!
//! They depend on the class that did the saving, on what wrapped it, and on the version of
//! transformers. A stored name and a parameter's path are the same if their `plain` forms are.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Mutex, MutexGuard, PoisonError};

use itertools::Itertools;
use shardwise_parallel::Weights;
use shardwise_tensor::{Result, ensure};

/// What `torch.compile`, DDP, FSDP and activation checkpointing put into a name, at any depth.
const WRAPPERS: [&str; 4] =
    ["_orig_mod", "module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"];
/// What a class with a head, or peft, calls the network under it.
const NETWORKS: [&str; 3] = ["model", "transformer", "base_model"];
/// Modules that have a second name.
const SYNONYMS: [(&str, &str); 4] =
    [("block_sparse_moe", "mlp"), ("w1", "gate_proj"), ("w2", "down_proj"), ("w3", "up_proj")];

/// The names in the weights' files, and which of them the model has asked for.
pub(crate) struct Names {
    /// By their plain forms.
    stored: BTreeMap<String, String>,
    used: Mutex<BTreeSet<String>>,
}

impl Names {
    pub fn of(weights: &Weights) -> Result<Self> {
        let mut stored = BTreeMap::new();
        for name in weights.names() {
            if let Some(twin) = stored.insert(plain(&name), name.clone()) {
                ensure!(
                    !is_parameter(&name) || weights.stores_alike(&twin, &name)?,
                    "the weights {twin:?} and {name:?} stand for one parameter, but they differ"
                );
            }
        }
        Ok(Self { stored, used: Mutex::default() })
    }

    /// The stored name of the parameter at `path`.
    pub fn find(&self, path: &str) -> Option<&str> {
        let name = self.stored.get(&plain(path))?;
        self.used().insert(name.clone());
        Some(name)
    }

    /// A parameter within the network that was never asked for, as of one layer too many. Other
    /// heads beside the network change no result.
    pub fn left_over(&self) -> Option<&String> {
        let used = self.used();
        let roots: BTreeSet<_> = used.iter().map(|name| unwrapped(name).next()).collect();
        self.stored.values().find(|name| {
            is_parameter(name) && !used.contains(*name) && roots.contains(&unwrapped(name).next())
        })
    }

    /// Any entry that was never asked for.
    pub fn unused(&self) -> Option<&String> {
        let used = self.used();
        self.stored.values().find(|name| !used.contains(*name))
    }

    fn used(&self) -> MutexGuard<'_, BTreeSet<String>> {
        self.used.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn unwrapped(name: &str) -> impl Iterator<Item = &str> {
    name.split('.').filter(|part| !WRAPPERS.contains(part))
}

fn plain(name: &str) -> String {
    let parts = unwrapped(name).skip_while(|part| NETWORKS.contains(part));
    parts
        .map(|part| SYNONYMS.iter().find(|pair| pair.0 == part).map_or(part, |pair| pair.1))
        .join(".")
}

/// As against a buffer, such as GPT-2's mask.
fn is_parameter(name: &str) -> bool {
    let name = plain(name);
    [".weight", ".bias", "_proj"].iter().any(|end| name.ends_with(end))
        && !name.ends_with(".attn.bias")
}
