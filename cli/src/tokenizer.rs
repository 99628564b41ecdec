//! Between text and token ids.

use std::path::Path;

use shardwise::{Error, Result, usage};

pub struct Tokenizer(tokenizers::Tokenizer);

impl Tokenizer {
    /// Reads a `tokenizer.json`. Any truncation or padding that was saved with it is turned off.
    pub fn read(path: &Path) -> Result<Self> {
        let read = || {
            let text = std::fs::read_to_string(path)?;
            let mut tokenizer: tokenizers::Tokenizer =
                text.trim_start_matches('\u{feff}').parse()?;
            tokenizer.with_padding(None).with_truncation(None)?;
            tokenizers::Result::Ok(Self(tokenizer))
        };
        read().map_err(|cause| Error::io(path, cause))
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

fn failed(cause: tokenizers::Error) -> Error {
    usage!("the tokenizer failed: {cause}")
}
