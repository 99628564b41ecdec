//! A trained model as a folder that transformers loads.

use std::fs;
use std::path::Path;

use shardwise_parallel::{Export, Module};
use shardwise_tensor::{Call, DType, Error, Result};

use crate::json::Object;
use crate::{Architecture, LanguageModel, Pretrained};

impl Pretrained {
    /// The files that an [`export`](Self::export) copies, if the model's folder has them.
    pub const COPIED_FILES: &[&str] = &[
        "generation_config.json",
        "tokenizer.json",
        "tokenizer_config.json",
        "special_tokens_map.json",
        "added_tokens.json",
        "chat_template.jinja",
        "tokenizer.model",
        "vocab.json",
        "merges.txt",
    ];

    /// Writes `model`, which was loaded from this folder, to another that transformers and
    /// [`open`](Self::open) both load. All ranks must call it.
    ///
    /// The weights keep the dtype that they were trained in. No file is replaced but an earlier
    /// export's.
    #[track_caller]
    pub fn export(&self, model: &LanguageModel, folder: impl AsRef<Path>) -> Result<()> {
        let (_call, mut export) = (Call::enter("Pretrained::export"), self.small_files(model)?);
        let is_gpt2 = model.config().architecture() == Architecture::Gpt2;
        for (path, param) in model.named_parameters() {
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
        export.write(folder)
    }

    /// Fails now if an [`export`](Self::export) to `folder` would be refused after the training.
    #[track_caller]
    pub fn prepare_export(&self, model: &LanguageModel, folder: impl AsRef<Path>) -> Result<()> {
        let _call = Call::enter("Pretrained::prepare_export");
        self.small_files(model)?.prepare(folder)
    }

    fn small_files(&self, model: &LanguageModel) -> Result<Export> {
        let path = self.folder().join("config.json");
        let Object(mut config) = Object::read(&path, Ok)?;
        // transformers would round the weights to the dtype that the configuration names.
        let dtype = match model.parameters()[0].dtype() {
            DType::BF16 => "bfloat16",
            DType::F16 => "float16",
            DType::F64 => "float64",
            _ => "float32",
        };
        config.insert("dtype".into(), dtype.into());
        config.entry("torch_dtype").and_modify(|old| *old = dtype.into());
        let text = format!("{:#}\n", serde_json::Value::Object(config));

        let mut export = Export::new(model.mesh()).file("config.json", text);
        for name in Self::COPIED_FILES {
            let path = self.folder().join(name);
            if path.is_file() {
                export =
                    export.file(name, fs::read(&path).map_err(|cause| Error::io(&path, cause))?);
            }
        }
        Ok(export)
    }
}
