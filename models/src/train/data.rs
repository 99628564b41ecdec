//! What a run trains on.

use std::path::Path;

use shardwise_tensor::{Result, ensure, usage};

use crate::json::read_text;
use crate::{Example, Examples};

/// The tokens in a file. A `.json` file is a list of ids; any other is text, for `tokenize`. For a
/// file that may have records, use `Dataset::open`.
///
/// The file is UTF-8, or UTF-16 with a byte order mark. The mark is dropped and each line end
/// becomes `\n`, so a text gives the same tokens wherever it was saved.
pub fn read_tokens(
    path: impl AsRef<Path>,
    tokenize: impl FnOnce(&str) -> Result<Vec<u32>>,
) -> Result<Vec<u32>> {
    tokens_in(path.as_ref(), read_text(path.as_ref())?, tokenize)
}

/// [`read_tokens`] for the `text` of the file.
pub(crate) fn tokens_in(
    path: &Path,
    mut text: String,
    tokenize: impl FnOnce(&str) -> Result<Vec<u32>>,
) -> Result<Vec<u32>> {
    let name = path.display();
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

/// What [`Train`](super::Train) takes. It is made from a reference to a stream of tokens, or to
/// [`Examples`].
#[derive(Clone, Copy)]
#[must_use]
pub struct Data<'a> {
    pub(super) training: Source<'a>,
    pub(super) evaluation: Option<Source<'a>>,
}

impl<'a> Data<'a> {
    /// With data that is not trained on, and on which the run measures its loss.
    pub fn evaluated_on(self, held_out: impl Into<Data<'a>>) -> Self {
        Self { evaluation: Some(held_out.into().training), ..self }
    }
}

impl<'a> From<&'a [u32]> for Data<'a> {
    fn from(tokens: &'a [u32]) -> Self {
        Self { training: Source::Tokens(tokens), evaluation: None }
    }
}

impl<'a> From<&'a Vec<u32>> for Data<'a> {
    fn from(tokens: &'a Vec<u32>) -> Self {
        tokens[..].into()
    }
}

impl<'a, const N: usize> From<&'a [u32; N]> for Data<'a> {
    fn from(tokens: &'a [u32; N]) -> Self {
        tokens[..].into()
    }
}

impl<'a, T: Examples> From<&'a T> for Data<'a> {
    fn from(examples: &'a T) -> Self {
        Self { training: Source::Examples(examples), evaluation: None }
    }
}

impl std::fmt::Debug for Data<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Data({} {})", self.training.len(), self.training.items())
    }
}

/// A list of items, which are tokens or examples.
#[derive(Clone, Copy)]
pub(super) enum Source<'a> {
    Tokens(&'a [u32]),
    Examples(&'a dyn Examples),
}

impl Source<'_> {
    pub fn len(&self) -> usize {
        match self {
            Self::Tokens(tokens) => tokens.len(),
            Self::Examples(examples) => examples.count(),
        }
    }

    /// What messages call the items.
    pub fn items(&self) -> &'static str {
        if self.has_examples() { "records" } else { "tokens" }
    }

    pub fn has_examples(&self) -> bool {
        matches!(self, Self::Examples(_))
    }

    /// The items that make up a sequence of at most `length` inputs.
    pub fn unit(&self, length: usize) -> usize {
        if self.has_examples() { 1 } else { length + 1 }
    }

    /// The sequence that starts at `item`. An example may be longer than `length` allows.
    pub fn sequence(&self, item: usize, length: usize) -> Result<Example> {
        match self {
            Self::Tokens(tokens) => {
                Ok(Example::new(tokens[item..].iter().take(length + 1).copied().collect()))
            }
            Self::Examples(examples) => examples.get(item, length + 1),
        }
    }

    /// That of the first `count` items.
    pub fn checksum(&self, count: usize) -> Result<u32> {
        let tokens = match self {
            Self::Tokens(tokens) => &tokens[..count],
            Self::Examples(examples) => return examples.checksum(count),
        };
        let mut hasher = crc32fast::Hasher::new();
        for part in tokens.chunks(1 << 12) {
            hasher.update(&part.iter().flat_map(|id| id.to_le_bytes()).collect::<Vec<_>>());
        }
        Ok(hasher.finalize())
    }
}
