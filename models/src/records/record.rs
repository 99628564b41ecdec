//! One record of a training file, and the example that it gives.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use minijinja::Value;
use rayon::prelude::*;
use serde::Deserialize;
use shardwise_tensor::{Error, Result, ensure, usage};

use super::{file, turns};
use crate::tokenizer::template::Renderer;
use crate::tokenizer::{Chat, Message};
use crate::{Example, LanguageModel, Tokenizer};

/// The keys of which a record has some.
pub(super) const KEYS: [&str; 5] = ["input_ids", "messages", "prompt", "completion", "text"];

pub(super) enum Record {
    Ids(Example),
    Words(Words),
}

/// A record that needs the tokenizer.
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

#[derive(Deserialize)]
struct Fields {
    input_ids: Option<Vec<u32>>,
    labels: Option<serde_json::Value>,
    attention_mask: Option<Vec<serde_json::Value>>,
    messages: Option<Vec<Message>>,
    tools: Option<Value>,
    prompt: Option<Value>,
    completion: Option<Value>,
    text: Option<Value>,
}

impl Record {
    /// Data sets often keep a record in several forms, so the one that is furthest along counts.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let Fields { input_ids, labels, attention_mask, messages, tools, prompt, completion, text } =
            file::parse(bytes)?;
        if let Some(ids) = input_ids {
            return of_ids(ids, labels, attention_mask).map(Self::Ids);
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
    mask: Option<Vec<serde_json::Value>>,
) -> Result<Example> {
    let mut example = Example::new(ids);
    if let Some(labels) = labels {
        example.labels = Vec::deserialize(labels).map_err(|cause| usage!("labels: {cause}"))?;
    }
    let Some(mask) = mask.filter(|_| example.ids.len() == example.labels.len()) else {
        return Ok(example);
    };
    ensure!(
        mask.len() == example.ids.len(),
        "there are {} input_ids, but attention_mask has {}",
        example.ids.len(),
        mask.len()
    );
    let tokens = example.ids.into_iter().zip(example.labels).zip(mask);
    let (ids, labels) =
        tokens.filter(|(_, shown)| *shown != 0 && *shown != false).map(|(token, _)| token).unzip();
    Ok(Example { ids, labels })
}

impl Words {
    /// The text of each of `all`. Those after one that fails may be left out.
    pub fn texts(all: Vec<Self>, tokenizer: &Tokenizer) -> Vec<Result<Text>> {
        let has_chat = all.iter().any(|words| matches!(words, Self::Chat(..)));
        match tokenizer.templates() {
            Ok(templates) if has_chat => {
                let texts = templates.run(|renderer| {
                    let failed = AtomicUsize::new(usize::MAX);
                    let wanted = all
                        .into_par_iter()
                        .enumerate()
                        .filter(|(at, _)| *at < failed.load(Relaxed));
                    let text = |(at, words): (usize, Self)| {
                        words.text(Ok(renderer)).inspect_err(|_| _ = failed.fetch_min(at, Relaxed))
                    };
                    wanted.map(text).collect()
                });
                texts.unwrap_or_else(|error| vec![Err(error)])
            }
            other => {
                let lack = other.err().unwrap_or_else(|| usage!("no record is a chat"));
                all.into_iter().map(|words| words.text(Err(&lack))).collect()
            }
        }
    }

    fn text(self, renderer: Result<&Renderer, &Error>) -> Result<Text> {
        match self {
            Self::Plain(text, start) => {
                Ok(Text { counted: Vec::from_iter(Some(start..text.len())), text, is_framed: true })
            }
            Self::Chat(chat, first) => {
                let (text, counted) =
                    turns::answers(renderer.map_err(Error::clone)?, &chat, first)?;
                Ok(Text { text, counted, is_framed: false })
            }
        }
    }
}

impl Text {
    /// With more than `enough` tokens, it may lack later ones.
    pub fn example(&self, tokenizer: &Tokenizer, enough: usize) -> Result<Example> {
        let [before, after] = if self.is_framed { tokenizer.frame()? } else { Default::default() };
        // A token that starts in a prompt and ends in its answer belongs to the answer.
        let counts =
            |end: usize| self.counted.iter().any(|bytes| bytes.start < end && end <= bytes.end);
        let own = tokenizer
            .encode_start(&self.text, enough)?
            .into_iter()
            .map(|(id, end)| (id, counts(end)));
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
