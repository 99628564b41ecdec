//! The tokens of `train --data`.

use std::path::Path;
use std::sync::OnceLock;

use shardwise::models::{Config, Source, Train, read_tokens};
use shardwise::{DeviceMesh, Result};

use crate::output;

/// Some tokenizers gave other ids in the first release. A run that began with those keeps them.
pub struct Data<'a> {
    path: &'a Path,
    source: &'a Source,
    resumes: bool,
    tokens: Result<Vec<u32>>,
    of_first_release: OnceLock<Result<Vec<u32>>>,
}

impl<'a> Data<'a> {
    /// If the run `resumes`, errors wait until it is known which ids it needs.
    pub fn read(
        path: &'a Path,
        source: &'a Source,
        (options, config): (&Train, &Config),
        resumes: bool,
    ) -> Result<Self> {
        let tokens = read_tokens(path, |text| source.tokenizer()?.encode(text, false))
            .and_then(|tokens| options.check(config, &tokens).map(|()| tokens));
        let tokens = if resumes { tokens } else { Ok(tokens?) };
        Ok(Self { path, source, resumes, tokens, of_first_release: OnceLock::new() })
    }

    /// All ranks must call it.
    pub fn tokens(&self, options: &Train, mesh: &DeviceMesh) -> Result<&[u32]> {
        let encode = |text: &str| self.source.tokenizer_of_first_release()?.encode(text, false);
        let earlier = || {
            let read = self.of_first_release.get_or_init(|| read_tokens(self.path, encode));
            read.as_deref().unwrap_or_default()
        };
        let today = self.tokens.as_deref().map_err(Clone::clone);
        if !(self.resumes && options.resumes_first_release(mesh, earlier)?) {
            return today;
        }
        if mesh.world().rank() == 0 && today.ok() != Some(earlier()) {
            output::note("this run keeps the token ids of the release that began it");
        }
        Ok(earlier())
    }
}
