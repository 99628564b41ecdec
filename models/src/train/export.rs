//! A trained model as a folder that transformers loads.

use std::fs;
use std::path::{Path, PathBuf};

use shardwise_dtensor::Placement;
use shardwise_parallel::{Export, Module, OutputFolder};
use shardwise_tensor::{Call, DType, Error, Result};

use crate::family::Family;
use crate::json::Object;
use crate::pretrained::{CONFIG, TEMPLATES};
use crate::{Architecture, LanguageModel, Pretrained, lineage, weight_files};

/// The files that an export copies whose names vary, by how those start and end.
const FAMILIES: [(&str, &str); 7] = [
    ("additional_chat_templates/", ".jinja"),
    ("tokenizer.", ".json"),
    ("tokenizer.model.", ""),
    ("", ".tiktoken"),
    ("configuration_", ".py"),
    ("modeling_", ".py"),
    ("tokenization_", ".py"),
];

impl Pretrained {
    /// The files with fixed names that an [`export`](Self::export) copies, if the model has them.
    pub const COPIED_FILES: &[&str] = &[
        "generation_config.json",
        "tokenizer.json",
        "tokenizer_config.json",
        "special_tokens_map.json",
        "added_tokens.json",
        "chat_template.jinja",
        "chat_template.json",
        "tokenizer.model",
        "tekken.json",
        "vocab.json",
        "merges.txt",
    ];

    /// Whether an export copies the file `name`: those, further chat templates, other versions of
    /// the tokenizer, and the model's own code.
    pub fn copies(name: &str) -> bool {
        let fits = |(start, end): &(&str, &str)| {
            name.strip_prefix(start).is_some_and(|rest| rest.ends_with(end) && !rest.contains('/'))
        };
        Self::COPIED_FILES.contains(&name) || FAMILIES.iter().any(fits)
    }

    /// Writes `model`, which was loaded from this folder, to one that transformers and
    /// [`open`](Self::open) both load. All ranks must call it.
    ///
    /// The weights keep the dtype that they were trained in. It replaces an earlier export of the
    /// same run, or this folder's own model, and nothing else. With
    /// [`Train::export`](super::Train::export), a folder that won't do is refused before the run.
    #[track_caller]
    pub fn export(&self, model: &LanguageModel, folder: impl AsRef<Path>) -> Result<()> {
        let _call = Call::enter("Pretrained::export");
        let mut exporter = Exporter::claim(self, model, folder.as_ref())?;
        model.own_weights()?;
        exporter.judge(false)?;
        exporter.write()
    }
}

/// What an export may replace.
#[derive(Clone, Copy)]
enum Replaces {
    Nothing,
    Export,
    Anything,
}

/// An export for which all is at hand but the weights.
pub(super) struct Exporter<'a> {
    model: &'a LanguageModel,
    folder: OutputFolder,
    is_source: bool,
    replaces: Replaces,
    /// On the first rank.
    files: Vec<(String, Vec<u8>)>,
}

impl<'a> Exporter<'a> {
    pub fn claim(source: &Pretrained, model: &'a LanguageModel, path: &Path) -> Result<Self> {
        let (mesh, from) = (model.mesh(), source.folder());
        let folder = OutputFolder::claim(mesh, path)?;
        let is_first = mesh.world().rank() == mesh.ranks()[0];
        let files = is_first.then(|| small_files(from, model)).transpose()?.unwrap_or_default();
        let is_source = Export::location(path).canonicalize().ok() == from.canonicalize().ok();
        Ok(Self { model, folder, is_source, replaces: Replaces::Nothing, files })
    }

    /// Settles whose model the folder holds, and fails if it must stay or there is no room.
    pub fn judge(&mut self, overwrite: bool) -> Result<()> {
        // Hosts may differ in `is_source`, so it must not decide whether ranks communicate.
        let is_own = !overwrite && self.holds_own_weights()?;
        self.replaces = match (overwrite || self.is_source, is_own) {
            (true, _) => Replaces::Anything,
            (_, true) => Replaces::Export,
            _ => Replaces::Nothing,
        };
        self.export(self.replaces)?.prepare(&self.folder)
    }

    pub fn write(&self) -> Result<()> {
        self.export(self.replaces)?.write(&self.folder)
    }

    /// Writes the weights of a run that was cut short. They replace no model, and go to a subfolder
    /// if there is one. Gives where they went.
    pub fn write_unfinished(&self, step: u64) -> Result<PathBuf> {
        let (export, path) = (self.export(Replaces::Nothing)?, self.path());
        if export.prepare(path).is_ok() {
            return export.write(path).map(|()| path.to_owned());
        }
        self.write_aside(step)
    }

    /// Writes to a new subfolder, and gives its path.
    pub fn write_aside(&self, step: u64) -> Result<PathBuf> {
        let (export, name) = (self.export(Replaces::Nothing)?, format!("step-{step}"));
        let subfolder = OutputFolder::fresh(self.model.mesh(), self.path().join(name))?;
        export.write(&subfolder).map(|()| subfolder.as_ref().to_owned())
    }

    pub fn path(&self) -> &Path {
        self.folder.as_ref()
    }

    fn holds_own_weights(&self) -> Result<bool> {
        let (mesh, own) = (self.model.mesh(), self.model.lineage().own.clone());
        if own.is_empty() {
            return Ok(false);
        }
        let share = || {
            let theirs = Pretrained::open(self.path())?.load(mesh, self.model.dtype())?;
            let cuts = mesh.shape().names().iter().map(|axis| (axis, Placement::shard(0)));
            theirs.parameters().iter().try_for_each(|param| param.place(cuts.clone()))?;
            lineage::share(&theirs)
        };
        Ok(lineage::fingerprint(mesh, share().ok())?.is_some_and(|theirs| own.contains(&theirs)))
    }

    fn export(&self, replaces: Replaces) -> Result<Export> {
        let mut export = Export::new(self.model.mesh());
        export = match replaces {
            Replaces::Nothing => export.refuse_earlier(),
            Replaces::Export => export,
            Replaces::Anything => {
                // Code beside a model may well be the user's own.
                let stale = companions(&Export::location(self.path()));
                export.overwrite(stale.into_iter().filter(|name| !name.ends_with(".py")))
            }
        };
        for (name, bytes) in &self.files {
            export = export.file(name, &bytes[..]);
        }
        let is_gpt2 = self.model.config().architecture() == Architecture::Gpt2;
        for (path, param) in self.model.named_parameters() {
            let value = param.value()?;
            export = match (value.ndim(), path.rsplit_once('.')) {
                (3, Some((experts, name))) => {
                    export.stack(|at| format!("{experts}.{at}.{name}.weight"), &value)
                }
                (2, _) if is_gpt2 && path.starts_with("transformer.h.") => {
                    export.tensor(&path, &value.transpose(0, 1)?)
                }
                _ => export.tensor(&path, &value),
            };
        }
        Ok(export)
    }
}

/// The files in `folder` that an export copies.
fn companions(folder: &Path) -> Vec<String> {
    let names = |folder: &Path| {
        let entries = fs::read_dir(folder).into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().into_string().ok())
    };
    let templates = names(&folder.join(TEMPLATES)).map(|name| format!("{TEMPLATES}/{name}"));
    names(folder).chain(templates).filter(|name| Pretrained::copies(name)).collect()
}

fn small_files(folder: &Path, model: &LanguageModel) -> Result<Vec<(String, Vec<u8>)>> {
    let Object(mut config) = Object::read(&folder.join(CONFIG), |mut json| {
        Family::name_language_model(&mut json).map(|()| json)
    })?;
    // transformers would round the weights to the dtype that the configuration names.
    let dtype = match model.dtype() {
        DType::BF16 => "bfloat16",
        DType::F16 => "float16",
        DType::F64 => "float64",
        _ => "float32",
    };
    config.insert("dtype".into(), dtype.into());
    config.entry("torch_dtype").and_modify(|old| *old = dtype.into());
    // It names the source's file of weights.
    config.remove(weight_files::CHOSEN);
    let text = format!("{:#}\n", serde_json::Value::Object(config));

    let read = |name: String| {
        let path = folder.join(&name);
        fs::read(&path).map(|bytes| (name, bytes)).map_err(|cause| Error::io(&path, cause))
    };
    companions(folder).into_iter().map(read).chain([Ok((CONFIG.into(), text.into()))]).collect()
}
