//! One record of a training file, and the example that it gives.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use minijinja::Value;
use rayon::prelude::*;
use serde::Deserialize;
use shardwise_tensor::{Error, Result, ensure, usage};

use super::{file, turns};
use crate::tokenizer::template::Renderer;
use crate::tokenizer::{Chat, Message, read_tools};
use crate::{Example, LanguageModel, Tokenizer};

pub(super) enum Record {
    Ids(Example),
    Words(Words),
}

/// A record that needs the tokenizer.
#[derive(Clone)]
pub(super) enum Words {
    /// Only the answers from this message on count.
    Chat(Chat, usize),
    /// Only the text from this byte on counts.
    Plain(String, usize),
}

/// The text of a record, and the bytes of it that count.
pub(super) struct Text {
    pub text: String,
    pub counted: Vec<Range<usize>>,
    /// Whether it gets the special tokens that go around a text. A chat template writes its own.
    is_framed: bool,
}

/// A number or a truth value for each token.
type Mask = Option<Vec<serde_json::Value>>;

#[derive(Deserialize)]
struct Fields {
    input_ids: Option<Vec<u32>>,
    labels: Option<serde_json::Value>,
    attention_mask: Mask,
    completion_mask: Mask,
    assistant_masks: Mask,
    messages: Option<Vec<Message>>,
    #[serde(default, deserialize_with = "read_tools")]
    tools: Option<Value>,
    prompt: Option<Value>,
    completion: Option<Value>,
    text: Option<Value>,
}

impl Record {
    /// Data sets often keep a record in several forms, so the one that is furthest along counts.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let Fields {
            input_ids,
            labels,
            attention_mask,
            completion_mask,
            assistant_masks,
            messages,
            tools,
            prompt,
            completion,
            text,
        } = file::parse(bytes)?;
        if let Some(ids) = input_ids {
            let counted =
                [("completion_mask", completion_mask), ("assistant_masks", assistant_masks)];
            return of_ids(ids, labels, attention_mask, counted).map(Self::Ids);
        }
        let words = match (messages, prompt, completion, text) {
            (Some(messages), ..) => Words::Chat(Chat { messages, tools }, 0),
            (_, Some(prompt), Some(completion), _) => {
                match (prompt.as_str(), completion.as_str()) {
                    (Some(prompt), Some(completion)) => {
                        Words::Plain([prompt, completion].concat(), prompt.len())
                    }
                    _ => {
                        let turns = |list| {
                            Vec::<Message>::deserialize(list).map_err(|_| usage!("prompt and completion must both be text, or both be lists of messages"))
                        };
                        let (prompt, completion) = (turns(prompt)?, turns(completion)?);
                        let first = prompt.len();
                        Words::Chat(Chat { messages: [prompt, completion].concat(), tools }, first)
                    }
                }
            }
            (.., Some(text)) => Words::Plain(
                text.as_str().ok_or_else(|| usage!("text must be a string"))?.to_owned(),
                0,
            ),
            _ => {
                return Err(usage!(
                    "a record needs messages, prompt with completion, text, or input_ids"
                ));
            }
        };
        Ok(Self::Words(words))
    }
}

fn of_ids(
    ids: Vec<u32>,
    labels: Option<serde_json::Value>,
    shown: Mask,
    counted: [(&str, Mask); 2],
) -> Result<Example> {
    let (count, mut example) = (ids.len(), Example::new(ids));
    if let Some(labels) = labels {
        example.labels = Vec::deserialize(labels).map_err(|cause| usage!("labels: {cause}"))?;
    }
    let flags = |name: &str, mask: Vec<serde_json::Value>| {
        ensure!(mask.len() == count, "there are {count} input_ids, but {name} has {}", mask.len());
        let flag = |value: &serde_json::Value| value.as_bool().or(value.as_f64().map(|x| x != 0.0));
        let flags = mask.iter().map(flag).collect::<Option<Vec<_>>>();
        flags.ok_or_else(|| usage!("{name} must be a list of zeros and ones"))
    };
    for (name, mask) in counted {
        let Some(mask) = mask else { continue };
        let ignored =
            example.labels.iter_mut().zip(flags(name, mask)?).filter(|(_, counts)| !counts);
        ignored.for_each(|(label, _)| *label = LanguageModel::IGNORED);
    }
    let Some(shown) = shown.filter(|_| count == example.labels.len()) else { return Ok(example) };
    let tokens = example.ids.into_iter().zip(example.labels).zip(flags("attention_mask", shown)?);
    let (ids, labels) = tokens.filter_map(|(token, shown)| shown.then_some(token)).unzip();
    Ok(Example { ids, labels })
}

impl Words {
    /// The text of each of `all`. Those after one that fails may be left out. So may what counts beyond
    /// byte `reach`, once anything does.
    pub fn texts(all: Vec<Self>, tokenizer: &Tokenizer, reach: usize) -> Vec<Result<Text>> {
        let has_chat = all.iter().any(|words| matches!(words, Self::Chat(..)));
        match tokenizer.templates() {
            Ok(templates) if has_chat => {
                let texts = templates.run(move |renderer| {
                    let failed = AtomicUsize::new(usize::MAX);
                    let wanted = all
                        .into_par_iter()
                        .enumerate()
                        .filter(|(at, _)| *at < failed.load(Relaxed));
                    let text = |(at, words): (usize, Self)| {
                        words
                            .text(Ok(renderer), reach)
                            .inspect_err(|_| _ = failed.fetch_min(at, Relaxed))
                    };
                    wanted.map(text).collect()
                });
                texts.unwrap_or_else(|error| vec![Err(error)])
            }
            other => {
                let lack = other.err().unwrap_or_else(|| usage!("no record is a chat"));
                all.into_iter().map(|words| words.text(Err(&lack), reach)).collect()
            }
        }
    }

    fn text(self, renderer: Result<&Renderer, &Error>, reach: usize) -> Result<Text> {
        match self {
            Self::Plain(text, start) => {
                Ok(Text { counted: Vec::from_iter(Some(start..text.len())), text, is_framed: true })
            }
            Self::Chat(chat, first) => {
                let (text, counted) =
                    turns::answers(renderer.map_err(Error::clone)?, &chat, first, reach)?;
                Ok(Text { text, counted, is_framed: false })
            }
        }
    }
}

impl Text {
    /// From its `own` first tokens, each with the byte at which it ends.
    pub fn example(&self, tokenizer: &Tokenizer, own: Vec<(u32, usize)>) -> Result<Example> {
        let [before, after] = if self.is_framed { tokenizer.frame()? } else { Default::default() };
        // A token that starts in a prompt and ends in its answer belongs to the answer.
        let counts =
            |end: usize| self.counted.iter().any(|bytes| bytes.start < end && end <= bytes.end);
        let own = own.into_iter().map(|(id, end)| (id, counts(end)));
        let mut tokens: Vec<_> = before
            .into_iter()
            .map(|id| (id, false))
            .chain(own)
            .chain(after.into_iter().map(|id| (id, true)))
            .collect();
        let is_open = |end: &u32| {
            self.is_framed
                && !self.text.is_empty()
                && tokens.last().is_none_or(|(last, _)| last != end)
        };
        tokens.extend(tokenizer.end().filter(is_open).map(|end| (end, true)));
        let (ids, labels) = tokens
            .into_iter()
            .map(|(id, counts)| (id, if counts { id.into() } else { LanguageModel::IGNORED }))
            .unzip();
        Ok(Example { ids, labels })
    }
}
