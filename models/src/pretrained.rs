//! A folder that transformers saved.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Component, Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use shardwise_mesh::DeviceMesh;
use shardwise_parallel::{Export, Weights};
use shardwise_tensor::{DType, Error, Result, ensure, usage};

use crate::json::Object;
use crate::{Architecture, Config, LanguageModel};

const CONFIG: &str = "config.json";
const GENERATION_CONFIG: &str = "generation_config.json";
const WEIGHTS: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
const HEAD: &str = "lm_head.weight";

/// A model's folder: its configuration, and its weights in one or many safetensors files.
#[derive(Clone, Debug)]
pub struct Pretrained {
    folder: PathBuf,
    config: Config,
    files: Vec<PathBuf>,
}

impl Pretrained {
    /// Reads the configuration in `folder`, and finds the weights' files.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self> {
        let folder = &Export::location(folder);
        fs::read_dir(folder).map_err(|cause| Error::io(folder, cause))?;
        Self::fetch(folder.display(), |name| {
            Ok(Some(folder.join(name)).filter(|path| path.exists()))
        })
    }

    /// [`open`](Self::open) for a model whose files come one by one, as from a hub. `file` is asked
    /// for those that are needed, and gives each one's path, or `None` if the model has no such
    /// file. Errors name the model by `name`.
    pub fn fetch(
        name: impl std::fmt::Display,
        mut file: impl FnMut(&str) -> Result<Option<PathBuf>>,
    ) -> Result<Self> {
        let path = file(CONFIG)?.ok_or_else(|| usage!("{name} has no {CONFIG}"))?;
        let (mut config, folder) = (Config::read(&path)?, path.with_file_name(""));
        if let Some(path) = file(GENERATION_CONFIG)?
            && let Some(tokens) = Object::read(&path, |json| json.tokens("eos_token_id"))?
        {
            config.stop_tokens = tokens;
        }
        let files = if let Some(path) = file(WEIGHTS)? {
            vec![path]
        } else if let Some(index) = file(INDEX)? {
            let missing = |part: &str| usage!("{name} has no {part}, which its {INDEX} names");
            let parts = Object::read(&index, indexed_files)?;
            parts
                .iter()
                .map(|part| file(part)?.ok_or_else(|| missing(part)))
                .collect::<Result<_>>()?
        } else {
            return Err(usage!(
                "{name} has no {WEIGHTS} and no {INDEX}; weights in other formats (pytorch_model.bin, \
                 GGUF) are not supported, so convert them to safetensors"
            ));
        };
        Ok(Self { folder, config, files })
    }

    /// The folder that holds the configuration.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The configuration, with the stop tokens of `generation_config.json` if it has any.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// The model on `mesh`, still replicated. Only the files' headers are read now, so shard the
    /// model before its first use, and each rank will read only its own part.
    pub fn load(&self, mesh: &DeviceMesh, dtype: DType) -> Result<LanguageModel> {
        ensure!(dtype.is_float(), "a model's dtype is f32, bf16, f16 or f64, not {dtype}");
        let weights = Weights::safetensors(mesh, &self.files)?.dtype(dtype);
        let stored = weights.names().into_iter().collect();
        let (prefix, embedding) = match self.config.architecture {
            Architecture::Gpt2 => ("transformer.", "transformer.wte.weight"),
            _ => ("model.", "model.embed_tokens.weight"),
        };
        let names = Arc::new(Names { stored, prefix, used: Mutex::default() });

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

/// The names in the weights' files, and which of them the model has asked for.
struct Names {
    stored: BTreeSet<String>,
    /// What a parameter's path starts with, and a stored name may lack.
    prefix: &'static str,
    used: Mutex<BTreeSet<String>>,
}

impl Names {
    fn find(&self, path: &str) -> Option<&str> {
        let name =
            self.stored.get(path).or_else(|| self.stored.get(path.strip_prefix(self.prefix)?))?;
        self.used().insert(name.clone());
        Some(name)
    }

    /// A parameter within the network that was never asked for, as of one layer too many. Other
    /// heads beside the network and stored buffers, such as GPT-2's mask, change no result.
    fn left_over(&self) -> Option<&String> {
        let (used, root) = (self.used(), |name: &str| name.split('.').next().map(str::to_owned));
        let roots: BTreeSet<_> = used.iter().map(|name| root(name)).collect();
        self.stored.iter().find(|name| {
            let is_parameter = name.ends_with(".weight")
                || name.ends_with(".bias") && !name.ends_with(".attn.bias");
            is_parameter && !used.contains(*name) && roots.contains(&root(name))
        })
    }

    fn used(&self) -> MutexGuard<'_, BTreeSet<String>> {
        self.used.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The files that an index names, each once.
fn indexed_files(index: Object) -> Result<BTreeSet<String>> {
    let files: BTreeSet<_> =
        index.require::<BTreeMap<String, String>>("weight_map")?.into_values().collect();
    for file in &files {
        let inside = Path::new(file).components().all(|part| matches!(part, Component::Normal(_)));
        ensure!(inside && !file.is_empty(), "{file:?} is not a file inside the model's folder");
    }
    Ok(files)
}
