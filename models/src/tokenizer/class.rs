//! Which class reads a model's `tokenizer.json`, and what it replaces there.
//!
//! In transformers 5, a family's own class keeps only the vocabulary, the merges and the
//! post-processor of that file. How text is normalized, split and decoded is the class's.

use serde_json::{Value, json};
use shardwise_tensor::{Result, ensure, usage};

use self::Class::{Gemma, Generic, Gpt2, Llama, Qwen2};
use super::File;
use crate::Architecture;
use crate::Family;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Class {
    /// Takes the file as it is.
    Generic,
    Llama,
    Gpt2,
    Qwen2,
    Gemma,
}

/// The values of `tokenizer_class`, each of which may end in `Fast`.
const NAMES: [(&str, Class); 8] = [
    ("TokenizersBackend", Generic),
    ("PreTrainedTokenizer", Generic),
    ("LLaMATokenizer", Generic),
    ("BloomTokenizer", Generic),
    ("LlamaTokenizer", Llama),
    ("GPT2Tokenizer", Gpt2),
    ("Qwen2Tokenizer", Qwen2),
    ("GemmaTokenizer", Gemma),
];

/// What Qwen2 takes for a word.
const QWEN2_WORD: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

impl Class {
    pub fn choose(config: &File, settings: &File, saved: &File) -> Result<Self> {
        let architecture = match config.json.mentions("model_type") {
            true => Family::of(&config.json).map_err(|e| e.about(&config.name))?.architecture,
            false => Architecture::Llama,
        };
        // The family's class, and whether a `tokenizer_class` goes before it.
        let (own, may_differ) = match architecture {
            Architecture::Llama => (Generic, true),
            Architecture::Gpt2 => (Gpt2, true),
            Architecture::Mistral | Architecture::Mixtral => (Generic, false),
            Architecture::Qwen2 => (Qwen2, false),
            Architecture::Qwen3 | Architecture::Qwen3Moe => (Qwen2, true),
            Architecture::Gemma3 => (Gemma, true),
        };
        let name_in = |file: &File| {
            Ok(file.get::<String>("tokenizer_class")?.filter(|name| !name.is_empty()))
        };
        let (name, file) = match name_in(settings)? {
            None => (name_in(config)?, config),
            name => (name, settings),
        };
        // A model's own code is never run. Its mere mention makes the named class hold.
        let code = settings.get::<Value>("auto_map")?.unwrap_or_default();
        let has_code = code.is_array() || !code["AutoTokenizer"].is_null();
        let Some(name) = name.filter(|_| may_differ || has_code) else {
            ensure!(!has_code, "{}: a tokenizer in auto_map is not supported", settings.name);
            return Ok(own);
        };
        match NAMES.iter().find(|(known, _)| *known == name.trim_end_matches("Fast")) {
            // Many models whose tokens are bytes name Llama's class by mistake.
            Some((_, Llama)) if !has_code && saved.text.contains("\"ByteLevel\"") => Ok(Generic),
            Some(&(_, class)) => Ok(class),
            None => Err(usage!(
                "{}: tokenizer_class {name:?} is not supported; TokenizersBackend would take tokenizer.json as it is",
                file.name
            )),
        }
    }

    /// The special tokens that the class has where no file says otherwise.
    pub fn default_tokens(self) -> &'static [(&'static str, Option<&'static str>)] {
        const END: Option<&str> = Some("<|endoftext|>");
        match self {
            Generic => &[],
            Llama => &[
                ("bos_token", Some("<s>")),
                ("eos_token", Some("</s>")),
                ("unk_token", Some("<unk>")),
            ],
            Gpt2 => {
                &[("bos_token", END), ("eos_token", END), ("unk_token", END), ("pad_token", None)]
            }
            Qwen2 => &[("eos_token", END), ("unk_token", END), ("pad_token", END)],
            Gemma => &[
                ("bos_token", Some("<bos>")),
                ("eos_token", Some("<eos>")),
                ("unk_token", Some("<unk>")),
                ("pad_token", Some("<pad>")),
                ("mask_token", Some("<mask>")),
            ],
        }
    }

    /// Puts the class's own steps in place of those in `saved`.
    pub fn rebuild(self, settings: &File, saved: &mut File) -> Result<()> {
        if self == Generic {
            return Ok(());
        }
        let space = settings.get("add_prefix_space")?.unwrap_or(self == Llama);
        let bytes = |splits: bool| json!({"type": "ByteLevel", "add_prefix_space": space, "trim_offsets": true, "use_regex": splits});
        let (normalizer, pre_tokenizer, decoder) = match self {
            Llama => {
                let scheme = match (space, settings.get("legacy")?.unwrap_or(false)) {
                    (false, _) => "never",
                    (true, false) => "first",
                    (true, true) => "always",
                };
                let marks = json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": false});
                let decoders = json!([
                    {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
                    {"type": "ByteFallback"},
                    {"type": "Fuse"},
                    {"type": "Strip", "content": " ", "start": u8::from(space), "stop": 0},
                ]);
                (Value::Null, marks, json!({"type": "Sequence", "decoders": decoders}))
            }
            Qwen2 => {
                let words = json!({"type": "Split", "pattern": {"Regex": QWEN2_WORD}, "behavior": "Isolated", "invert": false});
                let steps = json!({"type": "Sequence", "pretokenizers": [words, bytes(false)]});
                (json!({"type": "NFC"}), steps, bytes(true))
            }
            Gemma => {
                let replace = |from, to| json!({"type": "Replace", "pattern": {"String": from}, "content": to});
                let words = json!({"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": false});
                let decoders =
                    json!([replace("▁", " "), {"type": "ByteFallback"}, {"type": "Fuse"}]);
                (replace(" ", "▁"), words, json!({"type": "Sequence", "decoders": decoders}))
            }
            Gpt2 | Generic => (Value::Null, bytes(true), bytes(true)),
        };

        let json = &mut saved.json.0;
        let Some(model) = json.get_mut("model").and_then(Value::as_object_mut) else {
            return Err(usage!("{}: model is missing", saved.name));
        };
        ensure!(
            model.contains_key("merges"),
            "{}: model has no merges, which this model's tokenizer_class needs",
            saved.name
        );
        model.retain(|key, _| key == "vocab" || key == "merges");
        model.insert("type".into(), "BPE".into());
        model.insert("byte_fallback".into(), matches!(self, Llama | Gemma).into());
        if self == Gemma {
            let unknown = settings
                .json
                .0
                .get("unk_token")
                .and_then(|token| token.get("content").unwrap_or(token).as_str());
            model.extend([
                ("unk_token".into(), unknown.unwrap_or("<unk>").into()),
                ("fuse_unk".into(), true.into()),
            ]);
        }
        json.insert("normalizer".into(), normalizer);
        json.insert("pre_tokenizer".into(), pre_tokenizer);
        json.insert("decoder".into(), decoder);
        json.remove("added_tokens");
        Ok(())
    }
}

/// Refuses `fix_mistral_regex` where it has an effect: on the large vocabularies of Mistral models
/// that were saved before transformers 5.
pub(super) fn refuse_regex_fix(
    config: &File,
    settings: &File,
    tokenizer: &tokenizers::Tokenizer,
) -> Result<()> {
    if settings.get("fix_mistral_regex")? == Some(true) {
        let version = config.get::<String>("transformers_version")?;
        let major = version.and_then(|version| version.split('.').next()?.parse::<u32>().ok());
        let has_effect = config.get::<String>("model_type")?.is_none_or(|name| name == "mistral")
            && major.is_none_or(|major| major < 5)
            && tokenizer.get_vocab_size(true) > 100_000;
        ensure!(!has_effect, "{}: fix_mistral_regex is not supported", settings.name);
    }
    Ok(())
}
