//! What `--model` names: a folder, or a model on the Hugging Face hub.

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};

use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClientSync, HFError, split_id};
use indicatif::{HumanBytes, ProgressBar, ProgressStyle};
use shardwise::models::{Config, Pretrained};
use shardwise::{Error, ErrorKind, Result, ensure, usage};

use crate::output;
use crate::tokenizer::Tokenizer;

pub const DEFAULT_MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

/// Where a model's files are.
pub enum Source {
    Path(PathBuf),
    Hub(String),
}

impl Source {
    /// A path if there is one of that name, or if no hub id looks like it.
    pub fn new(name: &Path) -> Self {
        let is_word = |part: &str| {
            part.starts_with(|letter: char| letter.is_ascii_alphanumeric())
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
        };
        let is_id = |id: &&str| id.splitn(2, '/').all(is_word) && !id.ends_with(".json");
        match name.to_str().map(str::trim).filter(is_id) {
            Some(id) if !name.exists() => Self::Hub(id.to_owned()),
            _ => Self::Path(name.to_owned()),
        }
    }

    /// The configuration alone, for which a path may be the file itself.
    pub fn config(&self) -> Result<Config> {
        match self {
            Self::Path(path) if !path.is_dir() => Config::read(path),
            _ => Config::read(self.require("config.json", "")?),
        }
    }

    /// The configuration and the weights.
    pub fn pretrained(&self) -> Result<Pretrained> {
        match self {
            Self::Path(folder) => Pretrained::open(folder),
            Self::Hub(id) => Pretrained::fetch(id, |name| download(id, name)),
        }
    }

    pub fn tokenizer(&self) -> Result<Tokenizer> {
        let path = self.require("tokenizer.json", ", so it takes token ids but no text")?;
        let settings = self.file("tokenizer_config.json")?;
        settings.as_deref().into_iter().try_fold(Tokenizer::read(&path)?, Tokenizer::configured)
    }

    /// The model's file `name`, if it has one.
    pub fn file(&self, name: &str) -> Result<Option<PathBuf>> {
        match self {
            Self::Path(folder) => {
                folder.read_dir().map_err(|cause| Error::io(folder, cause))?;
                Ok(Some(folder.join(name)).filter(|path| path.exists()))
            }
            Self::Hub(id) => download(id, name),
        }
    }

    fn require(&self, name: &str, consequence: &str) -> Result<PathBuf> {
        self.file(name)?.ok_or_else(|| match self {
            Self::Path(folder) => usage!("{} has no {name}{consequence}", folder.display()),
            Self::Hub(id) => usage!("{id} has no {name}{consequence}"),
        })
    }
}

/// Takes a file from the cache that all Hugging Face tools share, and asks the hub only if the
/// cache knows nothing of it.
fn download(id: &str, file: &str) -> Result<Option<PathBuf>> {
    let (owner, name) = split_id(id);
    let repository = HFClientSync::new().map_err(|cause| refusal(id, cause))?.model(owner, name);
    let request = || repository.download_file().filename(file);
    let found = match request().local_files_only(true).send() {
        Err(HFError::LocalEntryNotFound { .. }) => {
            ensure!(
                !std::env::var("HF_HUB_OFFLINE").is_ok_and(|value| is_true(&value)),
                "{file} of {id} is not in the cache, and HF_HUB_OFFLINE is set"
            );
            let bar = ProgressBar::no_length().with_message(file.to_owned());
            let downloaded = request().progress(Download(bar.clone())).send();
            bar.finish_and_clear();
            downloaded
        }
        cached => cached,
    };
    match found {
        Ok(path) => Ok(Some(path)),
        // The hub says the same of a missing model as of a missing file, and every model has this.
        Err(HFError::EntryNotFound { .. }) if file != "config.json" => Ok(None),
        Err(cause) => Err(refusal(id, cause)),
    }
}

fn is_true(value: &str) -> bool {
    ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str())
}

fn refusal(id: &str, cause: HFError) -> Error {
    match cause {
        HFError::RepoNotFound { .. } | HFError::EntryNotFound { .. } => {
            usage!("{id} is neither a folder nor a model on the hub with a config.json")
        }
        HFError::AuthRequired { .. } | HFError::Forbidden { .. } => usage!(
            "{id} is no folder, and on the hub it is unknown, private or gated; check the name, or \
             accept the model's terms and set HF_TOKEN"
        ),
        HFError::Io(cause) => Error::io(format!("the cache of {id}"), cause),
        cause => {
            let cause = cause.to_string().split_whitespace().collect::<Vec<_>>().join(" ");
            Error::new(
                ErrorKind::Network,
                format!("{id} is no folder, and can't be downloaded: {cause}"),
            )
        }
    }
}

struct Download(ProgressBar);

impl ProgressHandler for Download {
    fn on_progress(&self, event: &ProgressEvent) {
        const TEMPLATE: &str = "{msg} {wide_bar} {bytes}/{total_bytes}, {eta} left";
        let (Self(bar), ProgressEvent::Download(event)) = (self, event) else { return };
        match event {
            DownloadEvent::Start { total_bytes, .. } => {
                ProgressStyle::with_template(TEMPLATE).into_iter().for_each(|s| bar.set_style(s));
                bar.set_length(*total_bytes);
                if !io::stderr().is_terminal() {
                    let (file, size) = (bar.message(), HumanBytes(*total_bytes));
                    output::note(format_args!("downloading {file} ({size})"));
                }
            }
            DownloadEvent::Progress { files } => {
                files.iter().for_each(|file| bar.set_position(file.bytes_completed));
            }
            DownloadEvent::AggregateProgress { bytes_completed, .. } => {
                bar.set_position(*bytes_completed);
            }
            DownloadEvent::Complete => {}
        }
    }
}
