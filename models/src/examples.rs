//! Sequences that are trained on apart from each other.

use shardwise_tensor::{Result, ensure};

use crate::{Config, LanguageModel};

/// A sequence of tokens, and which of them the model is to learn.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Example {
    /// The tokens.
    pub ids: Vec<u32>,
    /// For each, what should be predicted in its place, or [`LanguageModel::IGNORED`]. The first is
    /// never used, since nothing comes before it.
    pub labels: Vec<i64>,
}

impl Example {
    /// One in which every token is a target.
    pub fn new(ids: Vec<u32>) -> Self {
        Self { labels: ids.iter().map(|&id| id.into()).collect(), ids }
    }

    /// With these labels, one for each token.
    #[must_use]
    pub fn labels(self, labels: Vec<i64>) -> Self {
        Self { labels, ..self }
    }

    /// The labels that count in the loss.
    pub(crate) fn targets(&self) -> usize {
        self.labels.iter().skip(1).filter(|&&label| label != LanguageModel::IGNORED).count()
    }

    pub(crate) fn check(&self, config: &Config) -> Result<()> {
        let (ids, labels) = (self.ids.len(), self.labels.len());
        ensure!(ids == labels, "there are {ids} input_ids, but {labels} labels");
        config.check_tokens(&self.ids)?;
        let labels =
            self.labels.iter().map(|&id| if id == LanguageModel::IGNORED { 0 } else { id });
        config.check_ids(labels).map_err(|error| error.about("labels"))
    }
}

/// [`Example`]s that can be fetched in any order, so that they need not all be in memory.
pub trait Examples: Sync {
    /// How many there are.
    fn count(&self) -> usize;

    /// The one at `index`. If it has more than `enough` tokens, later ones than that may be left out.
    fn get(&self, index: usize, enough: usize) -> Result<Example>;

    /// A checksum of the first `count`, by which a resumed run knows its data.
    fn checksum(&self, count: usize) -> Result<u32> {
        let mut hasher = crc32fast::Hasher::new();
        for index in 0..count {
            let Example { ids, labels } = self.get(index, usize::MAX)?;
            let numbers =
                [ids.len() as i64].into_iter().chain(ids.into_iter().map(i64::from)).chain(labels);
            hasher.update(&numbers.flat_map(i64::to_le_bytes).collect::<Vec<_>>());
        }
        Ok(hasher.finalize())
    }
}

impl Examples for Vec<Example> {
    fn count(&self) -> usize {
        self.len()
    }

    fn get(&self, index: usize, _: usize) -> Result<Example> {
        ensure!(index < self.len(), "there are {} examples, so none is at {index}", self.len());
        Ok(self[index].clone())
    }
}
