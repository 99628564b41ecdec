//! A trained model as a folder that transformers loads, or its adapter as one that peft does.

use std::fs;
use std::path::{Path, PathBuf};

use shardwise_dtensor::Placement;
use shardwise_parallel::{Export, Init, Module, OutputFolder, Param};
use shardwise_tensor::{Call, DType, Error, Result, ensure};

use crate::Family;
use crate::adapt;
use crate::adapter::{Adapted, peft};
use crate::json::Keys;
use crate::lineage::Named;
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
    pub(crate) const COPIED_FILES: &[&str] = &[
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

    /// Whether an export copies the file `name`, as it does the generation settings, the tokenizer's
    /// files, the chat templates and the model's own code.
    pub fn copies(name: &str) -> bool {
        let fits = |(start, end): &(&str, &str)| {
            name.strip_prefix(start).is_some_and(|rest| rest.ends_with(end) && !rest.contains('/'))
        };
        Self::COPIED_FILES.contains(&name) || FAMILIES.iter().any(fits)
    }

    /// Writes `model`, which was loaded from this folder, to one that transformers and
    /// [`open`](Self::open) both load. Of a model that has an adapter, it writes only that, for peft and
    /// [`Adapter::open`](crate::Adapter::open). All ranks must call it.
    ///
    /// The weights keep the dtype that they were trained in. It replaces an earlier export of the
    /// same run, or this folder's own model, and nothing else. With
    /// [`Train::export`](super::Train::export), a folder that won't do is refused before the run.
    #[track_caller]
    pub fn export(&self, model: &LanguageModel, folder: impl AsRef<Path>) -> Result<()> {
        let _call = Call::enter("Pretrained::export");
        Exporter::claim(self, model, folder.as_ref(), false)?.write_now()
    }

    /// [`export`](Self::export) for a whole model, with its adapter added to its weights.
    #[track_caller]
    pub fn export_merged(&self, model: &LanguageModel, folder: impl AsRef<Path>) -> Result<()> {
        let _call = Call::enter("Pretrained::export_merged");
        Exporter::claim(self, model, folder.as_ref(), true)?.write_now()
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
    /// The model's adapter, if that alone is exported.
    adapter: Option<&'a Adapted>,
    is_source: bool,
    replaces: Replaces,
    /// On the first rank.
    files: Vec<(String, Vec<u8>)>,
}

impl<'a> Exporter<'a> {
    pub fn claim(
        source: &Pretrained,
        model: &'a LanguageModel,
        path: &Path,
        merges: bool,
    ) -> Result<Self> {
        let (mesh, adapter) = (model.mesh(), model.adapted.as_ref().filter(|_| !merges));
        let is_at = |folder: &Path| {
            Export::location(path)
                .canonicalize()
                .is_ok_and(|at| folder.canonicalize().is_ok_and(|it| it == at))
        };
        if let Some(Adapted { layers, .. }) = &model.adapted {
            ensure!(
                !is_at(source.folder()),
                "won't replace the model in {}, on which the adapter builds; choose another folder",
                path.display()
            );
            ensure!(
                !(merges && model.config().tied && layers.iter().any(|layer| layer == "lm_head")),
                "an adapter on lm_head can't be merged, since that weight is the embedding's too"
            );
        }
        let folder = OutputFolder::claim(mesh, path)?;
        let files = match adapter {
            _ if mesh.world().rank() != mesh.ranks()[0] => Vec::new(),
            Some(adapter) => vec![(peft::CONFIG.into(), adapter_config(source, adapter).into())],
            None => {
                source.fetch_copied_files.iter().try_for_each(|fetch| fetch.0())?;
                small_files(source.folder(), model)?
            }
        };
        let is_source = adapter
            .map_or(Some(source.folder()), |it| it.adapter.folder.as_deref())
            .is_some_and(is_at);
        Ok(Self { model, folder, adapter, is_source, replaces: Replaces::Nothing, files })
    }

    fn write_now(mut self) -> Result<()> {
        self.own_weights()?;
        self.judge(false)?;
        self.write()
    }

    /// Counts the weights as they are now among their run's.
    pub fn own_weights(&self) -> Result<()> {
        let whole = self.model.fingerprint()?;
        self.model.lineage().add(whole);
        self.own_export()
    }

    /// With an adapter, what is exported is not all that the model has.
    fn own_export(&self) -> Result<()> {
        if self.model.adapted.is_some() {
            let exported = lineage::fingerprint_of(self.model.mesh(), &self.values(true)?)?;
            self.model.lineage().add(exported);
        }
        Ok(())
    }

    /// What is exported. Unless they must be `exact`, the values only have the right shapes.
    fn values(&self, exact: bool) -> Result<Named> {
        match self.adapter {
            Some(_) => lineage::values(&self.model.trained()),
            None => self.model.merged(exact),
        }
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
        self.export(self.replaces, false)?.prepare(&self.folder)
    }

    pub fn write(&self) -> Result<()> {
        self.export(self.replaces, true)?.write(&self.folder)
    }

    /// Writes the weights of a run that was cut short. They replace no model, and go to a subfolder
    /// if there is one. Gives where they went.
    pub fn write_unfinished(&self, step: u64) -> Result<PathBuf> {
        let (export, path) = (self.export(Replaces::Nothing, true)?, self.path());
        if export.prepare(path).is_ok() {
            return export.write(path).map(|()| path.to_owned());
        }
        self.write_aside(step)
    }

    /// Writes to a new subfolder, and gives its path.
    pub fn write_aside(&self, step: u64) -> Result<PathBuf> {
        let (export, name) = (self.export(Replaces::Nothing, true)?, format!("step-{step}"));
        let subfolder = OutputFolder::fresh(self.model.mesh(), self.path().join(name))?;
        export.write(&subfolder).map(|()| subfolder.as_ref().to_owned())
    }

    pub fn path(&self) -> &Path {
        self.folder.as_ref()
    }

    fn holds_own_weights(&self) -> Result<bool> {
        if self.model.lineage().own.is_empty() {
            return Ok(false);
        }
        self.own_export()?;
        let (mesh, own) = (self.model.mesh(), self.model.lineage().own.clone());
        let share = || {
            let theirs = self.stored()?;
            let cuts = mesh.shape().names().iter().map(|axis| (axis, Placement::shard(0)));
            let value = |(path, param): (String, Param)| {
                param.place(cuts.clone()).and_then(|()| Ok((path, param.value()?)))
            };
            lineage::share(&theirs.into_iter().map(value).collect::<Result<_>>()?)
        };
        Ok(lineage::fingerprint(mesh, share().ok())?.is_some_and(|theirs| own.contains(&theirs)))
    }

    /// The parameters of the model or the adapter that the folder holds, still unread.
    fn stored(&self) -> Result<Vec<(String, Param)>> {
        let (mesh, dtype, folder) =
            (self.model.mesh(), self.model.dtype(), Export::location(self.path()));
        let Some(Adapted { layers, .. }) = self.adapter else {
            return Ok(Pretrained::open(self.path())?.load(mesh, dtype)?.named_parameters());
        };
        let weights = adapt::stored(&folder, mesh, layers, None)?.0.dtype(dtype);
        let theirs = |(path, ours): (String, Param)| {
            weights.param(&path, ours.shape(), Init::Zeros).map(|param| (path, param))
        };
        self.model.trained().named_parameters().into_iter().map(theirs).collect()
    }

    fn export(&self, replaces: Replaces, exact: bool) -> Result<Export> {
        let mut export = Export::new(self.model.mesh());
        export = match replaces {
            Replaces::Nothing => export.refuse_earlier(),
            Replaces::Export => export,
            Replaces::Anything if self.adapter.is_some() => export.overwrite([peft::CONFIG]),
            Replaces::Anything => {
                // Code beside a model may well be the user's own.
                let stale = companions(&Export::location(self.path()));
                let stale = stale.into_iter().chain([CONFIG.to_owned()]);
                export.overwrite(stale.filter(|name| !name.ends_with(".py")))
            }
        };
        for (name, bytes) in &self.files {
            export = export.file(name, &bytes[..]);
        }
        if self.adapter.is_some() {
            let add = |export: Export, (path, value): (String, _)| {
                export.tensor(&format!("{}{path}", peft::PREFIX), &value)
            };
            return Ok(self.values(exact)?.into_iter().fold(export.adapter(), add));
        }
        let config = self.model.config();
        for (path, value) in self.values(exact)? {
            export = match (value.ndim(), path.rsplit_once('.'), &config.mixture) {
                (3, Some((experts, name)), Some(mixture)) => {
                    let mut names = ["w1", "w2", "w3"].into_iter().zip(mixture.stored_names);
                    let name =
                        names.find(|(ours, _)| *ours == name).map_or(name, |(_, stored)| stored);
                    export.stack(|at| format!("{experts}.{at}.{name}.weight"), &value)
                }
                (2, ..)
                    if config.architecture == Architecture::Gpt2
                        && path.starts_with("transformer.h.") =>
                {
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

fn adapter_config(source: &Pretrained, adapter: &Adapted) -> String {
    // peft finds the model by this name, from any working directory.
    let base = Path::new(&source.name)
        .canonicalize()
        .map_or(source.name.clone(), |path| path.display().to_string());
    format!(
        "{:#}\n",
        peft::config(adapter, &base, source.config().architecture == Architecture::Gpt2)
    )
}

fn small_files(folder: &Path, model: &LanguageModel) -> Result<Vec<(String, Vec<u8>)>> {
    let Keys(mut config) = Keys::read(&folder.join(CONFIG), |mut json| {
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
