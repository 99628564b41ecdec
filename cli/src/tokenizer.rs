//! Between text and token ids.

use std::path::Path;

use serde::Deserialize;
use shardwise::{Error, Result, usage};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;

pub struct Tokenizer(tokenizers::Tokenizer);

/// What a `tokenizer_config.json` adds to a `tokenizer.json`.
#[derive(Deserialize)]
struct Settings {
    tokenizer_class: Option<String>,
    add_prefix_space: Option<bool>,
}

impl Tokenizer {
    /// Reads a `tokenizer.json`. Any truncation or padding that was saved with it is turned off.
    pub fn read(path: &Path) -> Result<Self> {
        read_with(path, |text| {
            let mut tokenizer: tokenizers::Tokenizer = text.parse()?;
            tokenizer.with_padding(None).with_truncation(None)?;
            Ok(Self(tokenizer))
        })
    }

    /// Applies a `tokenizer_config.json`. If it names GPT-2's class, transformers splits text as
    /// GPT-2 does, whatever `tokenizer.json` says, and the ids here must be the same.
    pub fn configured(mut self, path: &Path) -> Result<Self> {
        let settings: Settings = read_with(path, |text| Ok(serde_json::from_str(text)?))?;
        if let Some("GPT2Tokenizer" | "GPT2TokenizerFast") = settings.tokenizer_class.as_deref() {
            let space = settings.add_prefix_space.unwrap_or(false);
            self.0.with_pre_tokenizer(Some(ByteLevel::default().add_prefix_space(space)));
        }
        Ok(self)
    }

    /// With `special_tokens`, those that the model expects around a text are added.
    pub fn encode(&self, text: &str, special_tokens: bool) -> Result<Vec<u32>> {
        let encoding = self.0.encode_fast(text, special_tokens).map_err(failed)?;
        Ok(encoding.get_ids().to_vec())
    }

    /// The text that `tokens` add to `prompt`. Alone they could lose a leading space.
    pub fn continuation(&self, prompt: &[u32], tokens: &[u32]) -> Result<String> {
        let decode = |ids: &[u32]| self.0.decode(ids, true).map_err(failed);
        match decode(&[prompt, tokens].concat())?.strip_prefix(&decode(prompt)?) {
            Some(added) => Ok(added.to_owned()),
            None => decode(tokens),
        }
    }

    /// A function from each token after `prompt` to the text that it completes, which is empty
    /// within a character.
    pub fn stream(&self, prompt: &[u32]) -> Result<impl FnMut(u32) -> Result<String>> {
        let mut stream = self.0.decode_stream(true);
        let mut step = move |id| Ok(stream.step(id).map_err(failed)?.unwrap_or_default());
        prompt.iter().try_for_each(|&id| step(id).map(drop))?;
        Ok(step)
    }
}

fn read_with<T>(path: &Path, parse: impl FnOnce(&str) -> tokenizers::Result<T>) -> Result<T> {
    let text = std::fs::read_to_string(path).map_err(|cause| Error::io(path, cause))?;
    parse(text.trim_start_matches('\u{feff}')).map_err(|cause| Error::io(path, cause))
}

fn failed(cause: tokenizers::Error) -> Error {
    usage!("the tokenizer failed: {cause}")
}
