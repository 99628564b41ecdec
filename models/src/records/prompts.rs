//! A file of prompts.

use std::path::Path;

use minijinja::Value;
use serde::Deserialize;
use shardwise_tensor::{Result, ensure, usage};

use super::file::{self, Input};
use crate::tokenizer::{Chat, Message, read_tools};

/// What a model is to continue.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Prompt {
    /// Token ids.
    Tokens(Vec<u32>),
    /// Text as it stands.
    Text(String),
    /// A conversation, which goes through the chat template.
    Chat(Chat),
}

#[derive(Deserialize)]
struct Fields {
    tokens: Option<Vec<u32>>,
    messages: Option<Vec<Message>>,
    #[serde(default, deserialize_with = "read_tools")]
    tools: Option<Value>,
    prompt: Option<Value>,
}

/// What `each` makes of every record of a JSONL file, which has `tokens`, `messages` or `prompt`. An
/// error names the line.
pub fn read_prompts<T>(
    path: impl AsRef<Path>,
    mut each: impl FnMut(Prompt) -> Result<T>,
) -> Result<Vec<T>> {
    let (input, mut prompts) = (Input::open(path.as_ref())?.in_utf8()?, Vec::new());
    input.scan(|records| {
        for record in records {
            let prompt = file::parse(record.bytes).and_then(prompt).and_then(&mut each);
            prompts.push(prompt.map_err(|error| input.at_line(record.line, error))?);
        }
        Ok(())
    })?;
    ensure!(!prompts.is_empty(), "{} holds no prompt", input.path.display());
    Ok(prompts)
}

fn prompt(Fields { tokens, messages, tools, prompt }: Fields) -> Result<Prompt> {
    match (tokens, messages, prompt) {
        (Some(tokens), ..) => Ok(Prompt::Tokens(tokens)),
        (_, Some(messages), _) => Ok(Prompt::Chat(Chat { messages, tools })),
        (.., Some(prompt)) => match prompt.as_str() {
            Some(text) => Ok(Prompt::Text(text.to_owned())),
            None => Vec::deserialize(prompt)
                .map(|messages| Prompt::Chat(Chat { messages, tools }))
                .map_err(|_| usage!("prompt must be text, or a list of messages")),
        },
        _ => Err(usage!("a record needs tokens, messages or prompt")),
    }
}
