//! Between text and token ids, as transformers' `AutoTokenizer` has it.
//!
//! | module | job |
//! |---|---|
//! | `class` | which class reads a model's `tokenizer.json`, and what it replaces there |
//! | `added` | the tokens that the other files add |
//! | `pieces` | the ids of a long text, in little memory |
//! | `stream` | the text of tokens that come one by one |
//! | `chat` | a conversation |
//! | `to_json`, `template` | a model's chat templates, which give its text |

mod added;
mod chat;
mod class;
mod pieces;
mod stream;
pub(crate) mod template;
mod to_json;

use std::fmt;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::Value;
use shardwise_parallel::Export;
use shardwise_tensor::{Error, Result, ensure, usage};
use tokenizers::{Encoding, ModelWrapper, Token};

use self::added::Added;
pub use self::chat::Chat;
pub(crate) use self::chat::{Message, read_tools};
use self::class::Class;
pub use self::stream::TextStream;
use self::template::Templates;
use crate::json::{Keys, read_text};
use crate::pretrained::{CONFIG, file_in};

/// Keys of `tokenizer_config.json` that would change the ids, and are not applied.
const REFUSED: [&str; 4] = ["fast_tokenizer_files", "gguf_file", "init_inputs", "post_processor"];

/// A model's tokenizer, which gives the ids that transformers 5 gives.
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    /// Whether decoded text loses the spaces before punctuation.
    cleans_up: bool,
    /// What is wrong with them matters only to a chat.
    templates: Result<Templates>,
    /// The token that ends a text.
    end: Option<u32>,
}

impl Tokenizer {
    /// Reads the `tokenizer.json` in a model's folder, with the files that configure it. Any
    /// truncation or padding that was saved with it is turned off.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self> {
        let folder = &Export::location(folder);
        Self::fetch(folder.display(), |name| file_in(folder, name))
    }

    /// [`open`](Self::open) for a model whose files come one by one, as for
    /// [`Pretrained::fetch`](crate::Pretrained::fetch).
    pub fn fetch(
        name: impl fmt::Display,
        mut file: impl FnMut(&str) -> Result<Option<PathBuf>>,
    ) -> Result<Self> {
        let mut read = |name| File::read(name, file(name)?);
        let (config, settings) = (read(CONFIG)?, read("tokenizer_config.json")?);
        let older = match settings.json.mentions("added_tokens_decoder") {
            true => None,
            false => Some([read("special_tokens_map.json")?, read("added_tokens.json")?]),
        };
        let sources = template::Sources::fetch(&name, &settings, &mut file);
        // It is asked for last, so a cache that has it has the others too.
        let mut saved = File::read("tokenizer.json", file("tokenizer.json")?)?;
        ensure!(
            !saved.text.is_empty(),
            "{name} has no tokenizer.json, so it takes token ids but no text"
        );
        for key in REFUSED {
            let value = settings.get::<Value>(key)?;
            let is_set = value.is_some_and(|value| value.as_array().is_none_or(|v| !v.is_empty()));
            ensure!(!is_set, "{}: {key} is not supported", settings.name);
        }

        let class = Class::choose(&config, &settings, &saved)?;
        let added = Added::read(class, &settings, older.as_ref(), &saved)?;
        class.rebuild(&settings, &mut saved)?;
        let mut inner = parse(saved.json).map_err(|error| error.about(saved.name))?;
        added.add_to(&mut inner).map_err(failed)?;
        inner.set_encode_special_tokens(settings.get("split_special_tokens")?.unwrap_or(false));
        class::refuse_regex_fix(&config, &settings, &inner)?;

        const FORCED: &str =
            "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output";
        let is_bpe = matches!(inner.get_model(), ModelWrapper::BPE(_));
        let cleans_up = settings.get("clean_up_tokenization_spaces")? == Some(true)
            && (!is_bpe || settings.get(FORCED)? == Some(true));
        let end = added.by_role.get("eos_token").and_then(|token| inner.token_to_id(token));
        let templates = sources.map(|sources| Templates::new(sources, added.by_role));
        Ok(Self { inner, cleans_up, templates, end })
    }

    /// The tokenizer as the first release read it, which its runs need to resume: `tokenizer.json`
    /// alone, but for GPT-2's way of splitting.
    #[cfg(feature = "hub")]
    pub(crate) fn of_first_release(
        mut file: impl FnMut(&str) -> Result<Option<PathBuf>>,
    ) -> Result<Self> {
        use tokenizers::pre_tokenizers::byte_level::ByteLevel;
        let mut read = |name| File::read(name, file(name)?);
        let (settings, saved) = (read("tokenizer_config.json")?, read("tokenizer.json")?);
        let mut inner = parse(saved.json).map_err(|error| error.about(saved.name))?;
        let class = settings.get::<String>("tokenizer_class")?;
        if let Some("GPT2Tokenizer" | "GPT2TokenizerFast") = class.as_deref() {
            let space = settings.get("add_prefix_space")?.unwrap_or(false);
            inner.with_pre_tokenizer(Some(ByteLevel::default().add_prefix_space(space)));
        }
        Ok(Self {
            inner,
            cleans_up: false,
            templates: Err(usage!("that release had no chat templates")),
            end: None,
        })
    }

    /// The ids of `text`. With `special_tokens`, those that the model expects around a text are
    /// added. A long text takes little more memory than its ids.
    pub fn encode(&self, text: &str, special_tokens: bool) -> Result<Vec<u32>> {
        let ids = pieces::encode(&self.inner, text).map_err(failed)?;
        if !special_tokens {
            return Ok(ids);
        }
        let [before, after] = self.frame()?;
        Ok([before, ids, after].concat())
    }

    /// The ids with which the model is asked to answer `chat`: its chat template's text, with the
    /// generation prompt. A special token that is typed in a message counts as that token.
    pub fn encode_chat(&self, chat: &Chat) -> Result<Vec<u32>> {
        let chat = chat.clone();
        self.encode(&self.templates()?.run(move |renderer| renderer.render(&chat, true))??, false)
    }

    pub(crate) fn templates(&self) -> Result<&Templates> {
        self.templates.as_ref().map_err(Error::clone)
    }

    pub(crate) fn end(&self) -> Option<u32> {
        self.end
    }

    /// The special tokens that the model expects before a text and after it.
    pub(crate) fn frame(&self) -> Result<[Vec<u32>; 2]> {
        // One token stands in for the text while the others are put around it.
        const TEXT: u32 = u32::MAX;
        let text = Encoding::from_tokens(vec![Token::new(TEXT, String::new(), (0, 0))], 0);
        let frame = self.inner.post_process(text, None, true).map_err(failed)?;
        let mut parts = frame.get_ids().split(|&id| id == TEXT).map(Vec::from);
        Ok([parts.next(), parts.next_back()].map(Option::unwrap_or_default))
    }

    /// The ids of `text`, each with the byte at which it ends. If there are more than `enough`, the
    /// later ones may be left out.
    pub(crate) fn encode_start(&self, text: &str, enough: usize) -> Result<Vec<(u32, usize)>> {
        /// Tokens this far before a cut are those of the whole text.
        const MARGIN: usize = 256;
        let mut bytes = enough.saturating_add(MARGIN).saturating_mul(6);
        loop {
            let start = &text[..text.floor_char_boundary(bytes)];
            let encoding = self.inner.encode(start, false).map_err(failed)?;
            if start.len() == text.len() || encoding.len() > enough.saturating_add(MARGIN) {
                let ends = encoding.get_offsets().iter().map(|&(_, end)| end);
                return Ok(encoding.get_ids().iter().copied().zip(ends).collect());
            }
            bytes = bytes.saturating_mul(2);
        }
    }

    /// The added tokens whose ids are from `size` on, or `None` if there are other such tokens.
    pub(crate) fn added_beyond(&self, size: usize) -> Option<Vec<String>> {
        let added = self.inner.get_added_tokens_decoder().into_iter();
        let beyond = added.filter(|(id, _)| *id as usize >= size).map(|(_, token)| token.content);
        (self.inner.get_vocab_size(false) <= size).then(|| beyond.collect())
    }

    /// The text that `tokens` add to `prompt`, without special tokens. Decoded alone, they could
    /// lose a leading space.
    pub fn continuation(&self, prompt: &[u32], tokens: &[u32]) -> Result<String> {
        let mut stream = self.stream(prompt);
        let text = tokens.iter().map(|&token| stream.push(token)).collect::<Result<String>>()?;
        Ok(text + &stream.finish()?)
    }

    /// The [`continuation`](Self::continuation) of `prompt` for tokens that come one by one.
    pub fn stream(&self, prompt: &[u32]) -> TextStream<'_> {
        TextStream::new(self, prompt)
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tokenizer").finish_non_exhaustive()
    }
}

/// A JSON file that errors name. One that the model lacks has no text and no keys.
struct File {
    name: String,
    text: String,
    json: Keys,
}

impl File {
    fn read(name: &str, path: Option<PathBuf>) -> Result<Self> {
        let Some(path) = path else {
            return Ok(Self { name: name.into(), text: String::new(), json: Keys::default() });
        };
        let (name, text) = (path.display().to_string(), read_text(&path)?);
        let json = Keys::parse(&text).map_err(|error| error.about(&name))?;
        Ok(Self { name, text, json })
    }

    fn get<T: serde::de::DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        self.json.get(key).map_err(|error| error.about(&self.name))
    }
}

fn parse(Keys(mut json): Keys) -> Result<tokenizers::Tokenizer> {
    json.retain(|key, _| key != "truncation" && key != "padding");
    let json = Value::Object(json);
    ensure!(
        json["model"]["dropout"].as_f64().is_none_or(|dropout| dropout == 0.0),
        "dropout is not supported, since it gives other ids each time"
    );
    check_merges(&json["model"])?;
    check_template(&json["post_processor"])?;
    check_step(&json["normalizer"]).and(check_step(&json["decoder"]))?;
    tokenizers::Tokenizer::deserialize(&json).map_err(|cause| usage!("{cause}"))
}

/// The `tokenizers` crate panics on some merges that give no token.
fn check_merges(model: &Value) -> Result<()> {
    let prefix = model["continuing_subword_prefix"].as_str().unwrap_or_default();
    for merge in model["merges"].as_array().into_iter().flatten() {
        let pair = merge.as_str().and_then(|merge| merge.split_once(' '));
        if let Some((left, right)) = pair.or(merge[0].as_str().zip(merge[1].as_str())) {
            let token = right.get(prefix.len()..).map(|right| [left, right].concat());
            let is_known = token.is_some_and(|token| model["vocab"].get(token).is_some());
            ensure!(is_known || left == "#version:", "the merge {merge} gives no token of vocab");
        }
    }
    Ok(())
}

/// It also panics on a template that names what is not there.
fn check_template(processor: &Value) -> Result<()> {
    for piece in processor["single"].as_array().into_iter().flatten() {
        let token = piece["SpecialToken"]["id"].as_str();
        let is_known = token.is_some_and(|token| processor["special_tokens"].get(token).is_some());
        ensure!(is_known || piece["Sequence"]["id"] == "A", "post_processor has no {piece}");
    }
    processor["processors"].as_array().into_iter().flatten().try_for_each(check_template)
}

/// And on a table of characters that is missing, and on stripping a token that is too short.
fn check_step(step: &Value) -> Result<()> {
    let has_table = step["precompiled_charsmap"].as_str().is_some_and(|table| !table.is_empty());
    ensure!(step["type"] != "Precompiled" || has_table, "precompiled_charsmap is missing");
    ensure!(step["stop"].as_u64().unwrap_or(0) == 0, "a decoder that strips ends is not supported");
    let inner = ["normalizers", "decoders"].into_iter().filter_map(|key| step[key].as_array());
    inner.flatten().try_for_each(check_step)
}

fn failed(cause: tokenizers::Error) -> Error {
    usage!("the tokenizer failed: {cause}")
}
