//! Sliding windows, and which layers have them.

use std::fmt;

use shardwise_tensor::{Result, ensure, usage};

use crate::Architecture;
use crate::json::Keys;

/// A query of a layer that has the window sees the last `size` positions, its own included.
#[derive(Clone, Debug)]
pub(crate) struct Window {
    pub size: usize,
    /// The layers that see all positions, in order.
    full_layers: Vec<usize>,
}

impl Window {
    /// What the families have unless their configuration says otherwise.
    pub const USUAL_SIZE: usize = 4096;

    /// A window on every layer. Here alone a null is not an absent key: it turns the default off.
    pub fn read(config: &Keys, default: Option<usize>) -> Result<Option<Self>> {
        let default = default.filter(|_| !config.mentions("sliding_window"));
        let size = config.get::<usize>("sliding_window")?.or(default);
        ensure!(size != Some(0), "sliding_window is 0, so no position would see any other");
        // No context is nearly as long, and positions less this must not overflow.
        Ok(size.map(|size| Self { size: size.min(1 << 32), full_layers: Vec::new() }))
    }

    pub fn read_mistral(config: &Keys, layers: usize) -> Result<Option<Self>> {
        let window = Self::read(config, Some(Self::USUAL_SIZE))?;
        Ok(Self::on_layers(window, full_layers(config, layers)?.unwrap_or_default(), layers))
    }

    pub fn read_qwen(config: &Keys, layers: usize) -> Result<Option<Self>> {
        let window = match config.get_or("use_sliding_window", false)? {
            true => Self::read(config, Some(Self::USUAL_SIZE))?,
            false => None,
        };
        let full_layers = match (full_layers(config, layers)?, &window) {
            (None, None) => return Ok(None),
            (None, Some(_)) => (0..config.get_or("max_window_layers", 28)?.min(layers)).collect(),
            (Some(full_layers), _) => full_layers,
        };
        ensure!(
            window.is_some() || full_layers.len() == layers,
            "layer_types has sliding_attention, which needs use_sliding_window and a sliding_window"
        );
        Ok(Self::on_layers(window, full_layers, layers))
    }

    pub fn read_gemma3(config: &Keys, layers: usize) -> Result<Option<Self>> {
        let period = config.size_or("sliding_window_pattern", 6)?;
        let usual = || (period - 1..layers).step_by(period).collect();
        let (window, full_layers) = (
            Self::read(config, Some(Self::USUAL_SIZE))?,
            full_layers(config, layers)?.unwrap_or_else(usual),
        );
        ensure!(
            window.is_some() || full_layers.len() == layers,
            "layers with sliding_attention need a sliding_window"
        );
        Ok(Self::on_layers(window, full_layers, layers))
    }

    fn on_layers(window: Option<Self>, full_layers: Vec<usize>, layers: usize) -> Option<Self> {
        let window = window.filter(|_| full_layers.len() < layers);
        window.map(|window| Self { full_layers, ..window })
    }

    pub fn applies_to(&self, layer: usize) -> bool {
        self.full_layers.binary_search(&layer).is_err()
    }
}

/// The layers that `layer_types` gives no window, if it is there.
fn full_layers(config: &Keys, layers: usize) -> Result<Option<Vec<usize>>> {
    let Some(kinds) = config.get::<Vec<String>>("layer_types")? else { return Ok(None) };
    ensure!(kinds.len() == layers, "layer_types lists {} layers, not {layers}", kinds.len());
    let is_full = |kind: &str| ["full_attention", "attention"].contains(&kind);
    let is_known = |kind: &&String| is_full(kind) || *kind == "sliding_attention";
    match kinds.iter().find(|kind| !is_known(kind)) {
        None => Ok(Some((0..layers).filter(|&layer| is_full(&kinds[layer])).collect())),
        Some(kind) => Err(usage!(
            "layer_types has {kind:?}, which is not implemented; full_attention and \
             sliding_attention are"
        )),
    }
}

/// A window that the family's attention ignores, but to which transformers trims its cache all the
/// same. Past it, a token depends on whether those before it were given or generated.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CacheLimit {
    key: &'static str,
    positions: u64,
}

impl CacheLimit {
    pub fn read(config: &Keys, architecture: Architecture) -> Option<Self> {
        let limit = |key| Some(Self { key, positions: config.0.get(key)?.as_u64()? });
        let chunks = || limit("attention_chunk_size");
        let kinds = config.0.get("layer_types").and_then(|kinds| kinds.as_array());
        match architecture {
            _ if kinds.is_some_and(|kinds| kinds.iter().all(|kind| kind == "full_attention")) => {
                None
            }
            Architecture::Llama | Architecture::Gpt2 => limit("sliding_window").or_else(chunks),
            Architecture::Mistral | Architecture::Mixtral | Architecture::Qwen3Moe => chunks(),
            Architecture::Qwen2 | Architecture::Qwen3 | Architecture::Gemma3 => None,
        }
    }

    pub fn check(&self, wanted: usize) -> Result<()> {
        let Self { key, positions } = *self;
        ensure!(
            wanted as u64 <= positions,
            "{key} is not implemented for this family, so it generates up to {positions} positions, \
             not {wanted}; remove the key from config.json to attend to all"
        );
        Ok(())
    }
}

/// Checkpoints store this text, so it must never change.
impl fmt::Display for Window {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.size)?;
        match &self.full_layers[..] {
            [] => Ok(()),
            full_layers => write!(f, " outside layers {full_layers:?}"),
        }
    }
}
