//! What `train --data` names.

use std::path::Path;
use std::sync::OnceLock;

use shardwise::models::{Config, Data, Dataset, Source, Train, read_tokens};
use shardwise::{DeviceMesh, Result};

use crate::output;

/// The first release read every file as one text, and some tokenizers gave other ids. A run that began
/// so keeps those ids.
pub struct TrainingFile<'a> {
    path: &'a Path,
    source: &'a Source,
    resumes: bool,
    dataset: Result<Dataset>,
    of_first_release: OnceLock<Result<Vec<u32>>>,
}

impl<'a> TrainingFile<'a> {
    /// If the run `resumes`, errors wait until it is known how it needs the file read.
    pub fn read(
        path: &'a Path,
        source: &'a Source,
        config: &Config,
        resumes: bool,
    ) -> Result<Self> {
        let dataset = Dataset::open(path, config, || source.tokenizer());
        let dataset = if resumes { dataset } else { Ok(dataset?) };
        Ok(Self { path, source, resumes, dataset, of_first_release: OnceLock::new() })
    }

    /// The file as it is read today, if that is sure to be how the run takes it.
    pub fn settled(&self) -> Option<&Dataset> {
        self.dataset.as_ref().ok().filter(|_| !self.resumes)
    }

    /// What the run takes, and whether that is records. All ranks must call it.
    pub fn data(&self, options: &Train, mesh: &DeviceMesh) -> Result<(Data<'_>, bool)> {
        let encode = |text: &str| self.source.tokenizer_of_first_release()?.encode(text, false);
        let earlier = || {
            let read = self.of_first_release.get_or_init(|| read_tokens(self.path, encode));
            read.as_deref().unwrap_or_default()
        };
        if !(self.resumes && options.resumes_first_release(mesh, earlier)?) {
            let dataset = self.dataset.as_ref().map_err(Clone::clone)?;
            return Ok((dataset.into(), matches!(dataset, Dataset::Records(_))));
        }
        let is_same = matches!(&self.dataset, Ok(Dataset::Tokens(tokens)) if tokens == earlier());
        if mesh.world().rank() == 0 && !is_same {
            output::note("this run keeps the token ids of the release that began it");
        }
        Ok((earlier().into(), false))
    }
}
