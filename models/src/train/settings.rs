//! What decides a run's results, but doesn't show in the shapes of its weights. A resume must not
//! change it.

use std::collections::BTreeMap;
use std::path::Path;

use shardwise_tensor::{Result, ensure, usage};

use super::Train;
use crate::LanguageModel;
use crate::adapter::Adapted;
use crate::window::Window;

struct Setting {
    /// What checkpoints store it under. Neither this nor the form of its value may ever change.
    key: &'static str,
    /// What messages call it, and what sets it.
    label: &'static str,
    set_by: &'static str,
    value: String,
}

/// The first release stored these under other keys.
const FIRST_KEYS: [(&str, &str); 7] = [
    ("number of heads", "heads"),
    ("activation", "activation"),
    ("epsilon", "epsilon"),
    ("lowest rope frequency", "rope_lowest"),
    ("scaling by width", "scale_by_width"),
    ("scaling by layer", "scale_by_layer"),
    ("number of experts for a token", "experts_per_token"),
];

/// Checkpoints may have this key, whose setting a resume is free to change.
const RETIRED_KEY: &str = "loss_scaling";

pub(super) struct Settings {
    of_model: Vec<Setting>,
    of_run: Vec<Setting>,
}

impl Settings {
    #[rustfmt::skip]
    pub fn of(model: &LanguageModel, options: &Train) -> Self {
        let (config, rope) = (model.config(), "rope_theta and rope_scaling");
        let window = config.window.as_ref().map_or("none".into(), Window::to_string);
        let padding = config.padding.map_or("none".into(), |row| row.to_string());
        let experts = config.mixture.as_ref().map_or(0, |mixture| mixture.per_token);
        let compute_dtype = model.compute_dtype.unwrap_or(model.dtype());
        let new = |key, label, set_by, value: &dyn ToString| {
            Setting { key, label, set_by, value: value.to_string() }
        };
        let of_model = vec![
            new("heads", "number of heads", "num_attention_heads", &config.heads),
            new("activation", "activation", "hidden_act or activation_function", &config.activation.name),
            new("epsilon", "epsilon", "rms_norm_eps or layer_norm_epsilon", &format!("{:e}", config.eps)),
            new("rope_lowest", "lowest rope frequency", rope, &format!("{:.2e}", config.rope.lowest_frequency())),
            new("rope_mean", "mean rope frequency", rope, &config.rope.mean_frequency()),
            new("window", "sliding window", "sliding_window", &window),
            new("padding", "padding token", "pad_token_id", &padding),
            new("scale_by_width", "scaling by width", "scale_attn_weights", &config.scale_by_width),
            new("scale_by_layer", "scaling by layer", "scale_attn_by_inverse_layer_idx", &config.scale_by_layer),
            new("experts_per_token", "number of experts for a token", "num_experts_per_tok", &experts),
            new("factors", "list of factors", "config.json", &config.factors()),
        ];
        let of_run = vec![
            new("compute_dtype", "compute dtype", "Parallelism::compute_dtype", &compute_dtype),
            new("weight_decay", "weight decay", "Train::weight_decay", &options.weight_decay),
            new("clip", "limit on the gradient norm", "Train::clip", &options.clip),
            new("router_loss", "factor on the router loss", "Train::router_loss", &options.router_loss),
            new("adapter", "adapter", "LanguageModel::adapt", &model.adapted.as_ref().map_or("none".into(), Adapted::summary)),
        ];
        Self { of_model, of_run }
    }

    pub fn stored(&self) -> BTreeMap<&str, &str> {
        self.of_model.iter().chain(&self.of_run).map(|s| (s.key, &s.value[..])).collect()
    }

    /// Refuses a checkpoint that has any other. One that it lacks came after it was saved.
    pub fn check(&self, mut stored: BTreeMap<String, String>, folder: &Path) -> Result<()> {
        for (first, key) in FIRST_KEYS {
            let moved = stored.remove(first).map(|value| (key.to_owned(), value));
            stored.extend(moved);
        }
        stored.remove(RETIRED_KEY);
        for (key, before) in [("adapter", "none"), ("router_loss", "0")] {
            stored.entry(key.into()).or_insert_with(|| before.into());
        }
        let folder = folder.display();
        let of_model = self.of_model.iter().map(|setting| (setting, "is of another model"));
        let of_run = self.of_run.iter().map(|setting| (setting, "was trained with other options"));
        for (Setting { key, label, set_by, value: ours }, fault) in of_model.chain(of_run) {
            let Some(theirs) = stored.remove(*key) else { continue };
            ensure!(
                agree(ours, &theirs),
                "the checkpoint in {folder} {fault}: its {label} is {}, not {ours} ({set_by})",
                theirs.escape_debug()
            );
        }
        stored.keys().next().map_or(Ok(()), |key| {
            Err(usage!("the checkpoint in {folder} has the setting {key:?} of a later version"))
        })
    }
}

/// Hosts may differ in the last bits of a rope frequency.
fn agree(ours: &str, theirs: &str) -> bool {
    let numbers = ours.parse::<f64>().ok().zip(theirs.parse::<f64>().ok());
    ours == theirs || numbers.is_some_and(|(a, b)| (a / b - 1.0).abs() < 5e-7)
}
