//! What a model's makers ask of generation, in `generation_config.json`.
//!
//! A setting that would change a greedy answer is applied or refused. The refusal waits for a
//! generation, since training has no use for any of this. Lengths and the settings of sampling are
//! the caller's to give, so those of the file are not read.

use std::path::Path;

use serde_json::Value;
use shardwise_tensor::{Error, Result, ensure};

use crate::json::Keys;

type DoesNothing = fn(&Value) -> bool;

/// The settings that are not implemented, each with the values at which it does nothing.
const UNIMPLEMENTED: [(&str, DoesNothing); 25] = [
    ("num_beams", is_one),
    ("penalty_alpha", is_off),
    ("dola_layers", is_off),
    ("constraints", is_off),
    ("force_words_ids", is_off),
    ("guidance_scale", is_one),
    ("sequence_bias", is_off),
    ("encoder_repetition_penalty", is_one),
    ("no_repeat_ngram_size", is_off),
    ("encoder_no_repeat_ngram_size", is_off),
    ("bad_words_ids", is_off),
    // The prompt counts towards this length, and is never empty.
    ("min_length", |length| is_off(length) || is_one(length)),
    ("min_new_tokens", is_off),
    ("forced_bos_token_id", |_| false),
    ("forced_eos_token_id", |_| false),
    ("exponential_decay_length_penalty", is_off),
    ("suppress_tokens", is_off),
    ("begin_suppress_tokens", is_off),
    ("watermarking_config", |_| false),
    ("stop_strings", is_off),
    ("max_time", |_| false),
    ("token_healing", is_off),
    ("is_assistant", is_off),
    ("assistant_ensemble_weight", |_| false),
    ("cache_implementation", |kind| kind != "quantized"),
];

fn is_one(value: &Value) -> bool {
    value.as_f64() == Some(1.0)
}

fn is_off(value: &Value) -> bool {
    value == false || value.as_f64() == Some(0.0) || value.as_array().is_some_and(Vec::is_empty)
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Decoding {
    pub stop_tokens: Vec<u32>,
    pub repetition_penalty: Option<f32>,
    /// Why the model can't generate as its makers meant.
    refusal: Option<Error>,
}

impl Decoding {
    /// The settings in a `generation_config.json`, or in the `config.json` of a model that has none.
    pub fn read(path: &Path) -> Self {
        Keys::read(path, |json| Self::all_of(&json)).unwrap_or_else(Self::refused)
    }

    /// The stop tokens of a `config.json` whose folder is not at hand. Its other settings count for
    /// nothing if there is a `generation_config.json` there.
    pub fn stop_tokens_of(json: &Keys) -> Self {
        let stopping_at = |stop_tokens| Self { stop_tokens, ..Self::default() };
        json.tokens("eos_token_id").map_or_else(Self::refused, stopping_at)
    }

    pub fn check(&self) -> Result<()> {
        self.refusal.as_ref().map_or(Ok(()), |why| Err(Error::new(why.kind(), why.message())))
    }

    fn all_of(json: &Keys) -> Result<Self> {
        for (key, does_nothing) in UNIMPLEMENTED {
            ensure!(
                json.0.get(key).is_none_or(|value| value.is_null() || does_nothing(value)),
                "{key} is not implemented; remove it to generate without it"
            );
        }
        let penalty = json.get_or("repetition_penalty", 1_f32)?;
        ensure!(
            penalty > 0.0 && penalty.is_finite(),
            "repetition_penalty is {penalty}, not a positive number"
        );
        Ok(Self {
            stop_tokens: json.tokens("eos_token_id")?,
            repetition_penalty: (penalty != 1.0).then_some(penalty),
            refusal: None,
        })
    }

    fn refused(why: Error) -> Self {
        Self { refusal: Some(why), ..Self::default() }
    }
}
