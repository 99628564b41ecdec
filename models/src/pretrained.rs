//! A folder that transformers saved.

use std::panic::RefUnwindSafe;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fmt, fs};

use shardwise_mesh::DeviceMesh;
use shardwise_parallel::{Export, Weights};
use shardwise_tensor::{DType, Error, Result, ensure, usage};

use crate::decoding::Decoding;
use crate::json::Keys;
use crate::names::Names;
use crate::{Architecture, Config, LanguageModel, weight_files};

pub(crate) const CONFIG: &str = "config.json";
/// The subfolder of the chat templates beside the default one.
pub(crate) const TEMPLATES: &str = "additional_chat_templates";
const GENERATION_CONFIG: &str = "generation_config.json";
const HEAD: &str = "lm_head.weight";

/// A model's folder: its configuration, and its weights in one or many safetensors files.
#[derive(Clone, Debug)]
pub struct Pretrained {
    /// Its id on the hub, or its folder.
    pub(crate) name: String,
    folder: PathBuf,
    config: Config,
    files: Vec<PathBuf>,
    /// For a model on the hub, of which the folder has only what has been asked for.
    pub(crate) fetch_copied_files: Option<Fetch>,
}

#[derive(Clone)]
pub(crate) struct Fetch(pub Arc<dyn Fn() -> Result<()> + Send + Sync + RefUnwindSafe>);

impl fmt::Debug for Fetch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Fetch")
    }
}

impl Pretrained {
    /// Reads the configuration in `folder`, and finds the weights' files.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self> {
        let folder = &Export::location(folder);
        Self::fetch(folder.display(), |name| file_in(folder, name))
    }

    /// [`open`](Self::open) for a model whose files come one by one, as from a hub. `file` is asked
    /// for those that are needed, and gives each one's path, or `None` if the model has no such
    /// file. Errors name the model by `name`.
    pub fn fetch(
        name: impl fmt::Display,
        mut file: impl FnMut(&str) -> Result<Option<PathBuf>>,
    ) -> Result<Self> {
        let path = file(CONFIG)?.ok_or_else(|| usage!("{name} has no {CONFIG}"))?;
        let (chosen, mut config) =
            Keys::read(&path, |json| Ok((weight_files::chosen(&json)?, Config::from_json(json)?)))?;
        let folder = path.with_file_name("");
        config.decoding = Decoding::read(&file(GENERATION_CONFIG)?.unwrap_or(path));
        let files = weight_files::find(&name, &folder, chosen, file)?;
        Ok(Self { name: name.to_string(), folder, config, files, fetch_copied_files: None })
    }

    /// The folder that holds the configuration.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The configuration, with the stop tokens and the other settings of `generation_config.json`.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// The model on `mesh`, still replicated. Only the files' headers are read now, so shard the
    /// model before its first use, and each rank will read only its own part.
    pub fn load(&self, mesh: &DeviceMesh, dtype: DType) -> Result<LanguageModel> {
        ensure!(dtype.is_float(), "a model's dtype is f32, bf16, f16 or f64, not {dtype}");
        let weights = Weights::safetensors(mesh, &self.files)?.dtype(dtype);
        let names = Arc::new(Names::of(&weights)?);
        let embedding = match self.config.architecture {
            Architecture::Gpt2 => "transformer.wte.weight",
            _ => "model.embed_tokens.weight",
        };
        ensure!(
            self.config.tied || names.find(HEAD).is_some() || names.find(embedding).is_none(),
            "the weights in {} have no {HEAD:?} to give logits, and without tie_word_embeddings the \
             embedding can't stand in for it",
            self.folder.display()
        );

        // Files may keep either of two tied weights, or both. transformers unties two that differ.
        let mut config = self.config.clone();
        if let Some(embedding) = names.find(embedding).filter(|_| config.tied)
            && let Some(head) = names.find(HEAD)
        {
            config.tied = weights.stores_alike(embedding, head)?;
        }
        let (finder, tied) = (names.clone(), config.tied);
        let weights = weights.renamed(move |path| {
            let twin = || finder.find(HEAD).filter(|_| tied && path == embedding);
            finder.find(path).or_else(twin).unwrap_or(path).to_owned()
        });
        let model = LanguageModel::new(&config, &weights)?;
        match names.left_over() {
            None => Ok(model),
            Some(name) => Err(usage!(
                "the weights in {} have {name:?}, for which its {CONFIG} has no place",
                self.folder.display()
            )),
        }
    }
}

/// The file `name` of the model in `folder`, if it has one. A folder that can't be read is an error.
pub(crate) fn file_in(folder: &Path, name: &str) -> Result<Option<PathBuf>> {
    fs::read_dir(folder).map_err(|cause| Error::io(folder, cause))?;
    Ok(Some(folder.join(name)).filter(|path| path.exists()))
}
