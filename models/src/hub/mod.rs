//! Where a model's files are: in a folder, or on the Hugging Face hub.
//!
//! | module | job |
//! |---|---|
//! | `repository` | one commit of a model: each file from the cache, or else from the hub |
//! | `cache` | the folders that all Hugging Face tools share |
//! | `client` | requests to the hub |
//! | `environment` | the variables that those tools read |

mod cache;
mod client;
mod environment;
mod repository;

use std::collections::BTreeSet;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use shardwise_parallel::Export;
use shardwise_tensor::{Result, ensure, usage};

use self::repository::{Lookup, Repository};
use crate::pretrained::{CONFIG, Fetch, TEMPLATES, file_in};
use crate::{Config, Pretrained};

/// A model's files: those in a folder, or those of one commit on the hub.
///
/// A hub file is downloaded when it is first needed, by one process of those that share the cache.
#[derive(Debug)]
pub struct Source(Place);

#[derive(Debug)]
enum Place {
    Path(PathBuf),
    Hub(Box<Repository>),
}

/// How the download of a file is going.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Download<'a> {
    /// Another process is fetching the file.
    #[non_exhaustive]
    Waiting {
        /// Its name in the model.
        file: &'a str,
    },
    /// This process starts to fetch a file.
    #[non_exhaustive]
    Started {
        /// Its name in the model.
        file: &'a str,
        /// Its bytes, if the hub tells.
        size: Option<u64>,
    },
    /// More of that file has come.
    #[non_exhaustive]
    Received {
        /// The bytes so far.
        bytes: u64,
    },
    /// That file is whole, or has failed.
    Ended,
}

impl Source {
    /// The path `name` if it exists or looks like no hub id, and otherwise the model of that id
    /// [`at`](Self::at) `main`.
    pub fn open(name: impl AsRef<Path>) -> Result<Self> {
        match hub_id(name.as_ref()) {
            Some(_) => Self::at(name, "main"),
            None => Ok(Self(Place::Path(Export::location(name)))),
        }
    }

    /// The hub's model `id` at a branch, a tag or a commit. A branch or a tag stands for the commit
    /// that the cache has for it, so the hub is asked only the first time.
    pub fn at(id: impl AsRef<Path>, revision: &str) -> Result<Self> {
        let name = id.as_ref().display();
        let id = hub_id(id.as_ref())
            .ok_or_else(|| usage!("{name} is a path, and only a model on the hub has revisions"))?;
        let revision = revision.trim();
        ensure!(cache::stays_inside(revision), "{revision:?} is not a branch, a tag or a commit");
        Ok(Self(Place::Hub(Box::new(Repository::pin(id, revision)?))))
    }

    /// Tells `watcher` of downloads.
    #[must_use]
    pub fn on_download(mut self, watcher: impl Fn(Download<'_>) + Send + Sync + 'static) -> Self {
        if let Place::Hub(repository) = &mut self.0 {
            repository.watcher = Box::new(watcher);
        }
        self
    }

    /// The commit that all files are of, for a model on the hub.
    pub fn commit(&self) -> Option<&str> {
        match &self.0 {
            Place::Path(_) => None,
            Place::Hub(repository) => Some(&repository.commit),
        }
    }

    /// The configuration alone, for which a path may be the file itself.
    pub fn config(&self) -> Result<Config> {
        match &self.0 {
            Place::Path(path) if !path.is_dir() => Config::read(path),
            _ => self.read(|file| {
                Config::read(file(CONFIG)?.ok_or_else(|| usage!("{self} has no {CONFIG}"))?)
            }),
        }
    }

    /// The configuration and the weights.
    pub fn pretrained(&self) -> Result<Pretrained> {
        match &self.0 {
            Place::Path(folder) => Pretrained::open(folder),
            Place::Hub(repository) => {
                let mut pretrained = self.read(|file| Pretrained::fetch(self, file))?;
                pretrained.fetch_copied_files = Some(Self::fetch_for_export(repository));
                Ok(pretrained)
            }
        }
    }

    /// The model's tokenizer.
    #[cfg(feature = "tokenizer")]
    pub fn tokenizer(&self) -> Result<crate::Tokenizer> {
        self.read(|file| crate::Tokenizer::fetch(self, file))
    }

    /// The tokenizer with the ids that the first release gave, for resuming its runs.
    #[cfg(feature = "tokenizer")]
    #[doc(hidden)]
    pub fn tokenizer_of_first_release(&self) -> Result<crate::Tokenizer> {
        self.read(|file| crate::Tokenizer::of_first_release(file))
    }

    /// The model's file `name`, if it has one.
    pub fn file(&self, name: &str) -> Result<Option<PathBuf>> {
        match self.look_up(name)? {
            Lookup::Found(path) => Ok(Some(path)),
            Lookup::Absent => Ok(None),
            Lookup::Unknown(error) => Err(error),
        }
    }

    /// What an export runs first, unless the files that it copies have been fetched by then.
    fn fetch_for_export(repository: &Repository) -> Fetch {
        let (id, commit) = (repository.id.clone(), repository.commit.clone());
        let is_done = repository.has_copied_files.clone();
        Fetch(Arc::new(move || {
            if is_done.load(Ordering::Relaxed) {
                return Ok(());
            }
            let unknown = Self::at(&id, &commit)?.fetch_copied_files()?.join(", ");
            ensure!(
                unknown.is_empty(),
                "the hub does not give these files, so an export would lack them even if {id} has them: \
                 {unknown}; to accept that, call Source::fetch_copied_files first"
            );
            Ok(())
        }))
    }

    /// Fetches the files that an export copies, which it otherwise does itself. Where the hub is out of
    /// reach or lists no files, it gives the names of those that the model may have and the cache does not.
    pub fn fetch_copied_files(&self) -> Result<Vec<String>> {
        let Place::Hub(repository) = &self.0 else { return Ok(Vec::new()) };
        let mut unknown = BTreeSet::new();
        let mut fetch = |name: &str| match repository.look_up(name) {
            Ok(Lookup::Found(_) | Lookup::Absent) => Ok(()),
            Err(error) if !repository.is_out_of_reach() => Err(error),
            _ => {
                unknown.insert(name.to_owned());
                Ok(())
            }
        };
        Pretrained::COPIED_FILES.iter().try_for_each(|name| fetch(name))?;
        let [top, templates] = ["", TEMPLATES].map(|folder| repository.copied_files(folder));
        top.iter().chain(&templates).flatten().try_for_each(|name| fetch(name))?;
        unknown.extend(templates.is_none().then(|| TEMPLATES.to_owned()));
        repository.has_copied_files.store(true, Ordering::Relaxed);
        Ok(unknown.into_iter().collect())
    }

    fn look_up(&self, name: &str) -> Result<Lookup> {
        ensure!(cache::stays_inside(name), "{name:?} is not a file inside the model's folder");
        match &self.0 {
            Place::Path(folder) => Ok(file_in(folder, name)?.map_or(Lookup::Absent, Lookup::Found)),
            Place::Hub(repository) => repository.look_up(name),
        }
    }

    /// Runs a reader that asks for files by name. A cache need not record what a model lacks, so a
    /// file of which nothing can be learned counts as absent. If the reader can't go on without
    /// it, the error says why it is not there.
    fn read<T>(
        &self,
        reader: impl FnOnce(&mut dyn FnMut(&str) -> Result<Option<PathBuf>>) -> Result<T>,
    ) -> Result<T> {
        let mut doubt = None;
        let result = reader(&mut |name| {
            let earlier = doubt.take();
            match self.look_up(name)? {
                Lookup::Found(path) => return Ok(Some(path)),
                Lookup::Absent => doubt = earlier,
                Lookup::Unknown(error) => doubt = Some(error),
            }
            Ok(None)
        });
        result.map_err(|error| doubt.unwrap_or(error))
    }
}

/// The path or the hub id.
impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Place::Path(path) => path.display().fmt(f),
            Place::Hub(repository) => repository.id.fmt(f),
        }
    }
}

fn hub_id(name: &Path) -> Option<&str> {
    // Two dashes stand for the slash in the cache, so no id has them.
    let is_word = |part: &str| {
        part.starts_with(|letter: char| letter.is_ascii_alphanumeric())
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
            && !part.contains("--")
    };
    let is_id = |id: &&str| id.splitn(2, '/').all(is_word) && !id.ends_with(".json");
    name.to_str().map(str::trim).filter(is_id).filter(|_| !name.exists())
}
