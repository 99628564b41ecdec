//! The stream of tokens, and a run's place in it.

use std::path::Path;

use serde::{Deserialize, Serialize};
use shardwise_dtensor::DTensor;
use shardwise_tensor::{Result, ensure, usage};

use crate::LanguageModel;
use crate::json::read_text;

/// The tokens in a file. A `.json` file is a list of ids; any other is text, for `tokenize`.
///
/// The file is UTF-8, or UTF-16 with a byte order mark. The mark is dropped and each line end
/// becomes `\n`, so a text gives the same tokens wherever it was saved.
pub fn read_tokens(
    path: impl AsRef<Path>,
    tokenize: impl FnOnce(&str) -> Result<Vec<u32>>,
) -> Result<Vec<u32>> {
    let (path, name) = (path.as_ref(), path.as_ref().display());
    let mut text = read_text(path)?;
    ensure!(
        !text.contains('\0'),
        "{name} is binary, or UTF-16 without a byte order mark; save it as UTF-8"
    );
    if path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json")) {
        let ids = serde_json::from_str(&text);
        return ids.map_err(|cause| usage!("{name} is not a list of token ids: {cause}"));
    }
    for line_end in ["\r\n", "\r"] {
        text = text.replace(line_end, "\n");
    }
    tokenize(&text)
}

/// How far a run has come in its tokens. It counts tokens rather than rows, so it holds for any
/// batch and length.
#[derive(Serialize, Deserialize)]
pub(super) struct Position {
    pub tokens: usize,
    /// Of those tokens, so that other data is noticed, while more may be appended.
    crc32: u32,
}

impl Position {
    pub fn after(used: &[u32]) -> Self {
        let mut hasher = crc32fast::Hasher::new();
        for part in used.chunks(1 << 12) {
            hasher.update(&part.iter().flat_map(|id| id.to_le_bytes()).collect::<Vec<_>>());
        }
        Self { tokens: used.len(), crc32: hasher.finalize() }
    }

    pub fn is_in(&self, tokens: &[u32]) -> bool {
        tokens.get(..self.tokens).is_some_and(|used| Self::after(used).crc32 == self.crc32)
    }
}

/// The inputs and targets in whole rows of `length + 1` tokens.
pub(super) fn batch(model: &LanguageModel, tokens: &[u32], length: usize) -> Result<[DTensor; 2]> {
    let rows = tokens.chunks_exact(length + 1);
    let from = |start: usize| {
        let ids = rows.clone().flat_map(|row| &row[start..start + length]);
        model.batch(ids.map(|&id| id.into()).collect(), [rows.len(), length])
    };
    Ok([from(0)?, from(1)?])
}
