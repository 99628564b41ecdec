//! An adapter's folder, as peft has it.

use std::path::{Path, PathBuf};

use itertools::Itertools;
use serde_json::{Value, json};
use shardwise_tensor::{Result, ensure};

use super::{Adapted, Adapter, last_name};
use crate::json::Keys;

pub(crate) const CONFIG: &str = "adapter_config.json";
const WEIGHTS: &str = "adapter_model.safetensors";
/// What the name of each stored tensor starts with.
pub(crate) const PREFIX: &str = "base_model.model.";

/// The options that are applied, or that change nothing once the weights are known. Any other must be off.
const KNOWN: [&str; 18] = [
    "r",
    "lora_alpha",
    "lora_dropout",
    "use_rslora",
    "target_modules",
    "exclude_modules",
    "layers_to_transform",
    "layers_pattern",
    "fan_in_fan_out",
    "auto_mapping",
    "base_model_name_or_path",
    "revision",
    "inference_mode",
    "peft_version",
    "runtime_config",
    "megatron_core",
    "qalora_group_size",
    "eva_config",
];

/// Options with the values at which they are applied. Other ways to start change the model's own weights.
const FIXED: [(&str, &[&str]); 4] = [
    ("peft_type", &["LORA"]),
    ("task_type", &["CAUSAL_LM"]),
    ("bias", &["none"]),
    ("init_lora_weights", &["true", "gaussian", "eva", "orthogonal"]),
];

pub(super) fn read(folder: &Path) -> Result<Adapter> {
    Keys::read(&folder.join(CONFIG), |keys| {
        // The kind of adapter is judged first, since all else follows from it.
        for (key, value) in keys.0.iter().sorted_by_key(|(key, _)| *key != "peft_type") {
            let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
            let is_applied =
                FIXED.iter().any(|(name, values)| name == key && values.contains(&&text[..]));
            ensure!(
                KNOWN.contains(&&key[..]) || is_applied || *value == false || keys.is_empty_at(key),
                "{}: {value} is not implemented",
                key.escape_debug()
            );
        }
        // peft matches a string as a regular expression. The stored tensors say what came of that.
        let targets = keys.0.get("target_modules").filter(|targets| targets.is_array());
        Ok(Adapter {
            alpha: keys.get_or("lora_alpha", 8.0)?,
            is_rank_stabilized: keys.get_or("use_rslora", false)?,
            dropout: keys.get_or("lora_dropout", 0.0)?,
            targets: targets.map(|_| keys.require("target_modules")).transpose()?,
            folder: Some(folder.to_owned()),
            ..Adapter::new(keys.size_or("r", 8)?)
        })
    })
}

pub(crate) fn weights_in(folder: &Path) -> Result<PathBuf> {
    let path = folder.join(WEIGHTS);
    ensure!(
        path.exists(),
        "{} has no {WEIGHTS}; weights in other formats are not supported",
        folder.display()
    );
    Ok(path)
}

/// The configuration of an adapter of the model `base`, whose weights may be stored `transposed`.
pub(crate) fn config(
    Adapted { adapter, layers, others }: &Adapted,
    base: &str,
    transposed: bool,
) -> Value {
    // A short name serves only if the adapter is on all layers that have it.
    let target = |path| {
        Some(last_name(path))
            .filter(|name| others.iter().all(|other| last_name(other) != *name))
            .unwrap_or(path)
    };
    json!({
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": adapter.rank,
        "lora_alpha": if adapter.alpha.fract() == 0.0 { json!(adapter.alpha as i64) } else { json!(adapter.alpha) },
        "use_rslora": adapter.is_rank_stabilized,
        "lora_dropout": 0.0,
        "bias": "none",
        "fan_in_fan_out": transposed,
        "target_modules": layers.iter().map(|path| target(path)).unique().collect_vec(),
    })
}
