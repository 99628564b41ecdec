//! A conversation, as chat templates take it.

use minijinja::Value;
use minijinja::value::ValueKind;
use serde::Deserialize;

/// Turns of a conversation, for [`Tokenizer::encode_chat`](super::Tokenizer::encode_chat).
///
/// It is read from JSON as `{"messages": [{"role": .., "content": ..}]}`, perhaps with `tools`. A
/// message's other keys reach the template too.
#[derive(Clone, Debug, Default, Deserialize)]
#[must_use]
pub struct Chat {
    pub(crate) messages: Vec<Message>,
    pub(crate) tools: Option<Value>,
}

impl Chat {
    /// With no turn yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a turn of `role`, such as "system", "user" or "assistant".
    pub fn with(mut self, role: &str, content: &str) -> Self {
        self.messages.push(Message(minijinja::context! { role, content }));
        self
    }

    /// Starts with this system turn, unless it starts with one of its own.
    pub fn or_system(mut self, content: &str) -> Self {
        if !self.messages.first().is_some_and(|first| first.has_role("system")) {
            self.messages.splice(..0, Self::new().with("system", content).messages);
        }
        self
    }

    /// About how much text it holds.
    pub(crate) fn bytes(&self) -> usize {
        self.messages.iter().map(|message| &message.0).chain(&self.tools).map(bytes).sum()
    }
}

fn bytes(value: &Value) -> usize {
    let items = || value.try_iter().into_iter().flatten();
    match value.kind() {
        ValueKind::Map => items()
            .map(|key| bytes(&key) + value.get_item(&key).map_or(0, |item| bytes(&item)))
            .sum(),
        ValueKind::Seq => items().map(|item| bytes(&item)).sum(),
        _ => value.as_str().map_or(8, |text| text.len() + 8),
    }
}

/// An object with a role, whose keys keep their order.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "Value")]
pub(crate) struct Message(pub Value);

impl Message {
    /// Undefined if it has no such key.
    pub fn get(&self, key: &str) -> Value {
        self.0.get_attr(key).unwrap_or_default()
    }

    pub fn has_role(&self, role: &str) -> bool {
        self.get("role").as_str() == Some(role)
    }

    /// The same with `key` set to `value`.
    pub fn with(&self, key: &str, value: impl Into<Value>) -> Self {
        let keys = self.0.try_iter().into_iter().flatten();
        let pairs = keys.map(|key| (key.clone(), self.0.get_item(&key).unwrap_or_default()));
        Self(Value::from_pairs(pairs.chain([(key.into(), value.into())])))
    }
}

impl TryFrom<Value> for Message {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        /// What other formats call the assistant. Such a turn would silently not be trained on.
        const ALIASES: [&str; 5] = ["assistant", "gpt", "bot", "ai", "model"];
        let message = Self(value);
        let (role, content) = (message.get("role"), message.get("content"));
        let role =
            role.as_str().ok_or("a message needs a \"role\", such as \"user\" or \"assistant\"")?;
        if role != "assistant" && ALIASES.contains(&role.trim().to_lowercase().as_str()) {
            return Err(format!("the role {role:?} should be \"assistant\""));
        }
        match content.kind() {
            ValueKind::String | ValueKind::Seq => {}
            ValueKind::None | ValueKind::Undefined if message.get("tool_calls").is_true() => {}
            _ => return Err("a message needs a \"content\" that is text".into()),
        }
        // Templates know the reasoning before an answer under either name.
        let names = ["reasoning_content", "thinking", "reasoning"].map(|key| message.get(key));
        Ok(match names.iter().find(|reasoning| !reasoning.is_undefined() && !reasoning.is_none()) {
            Some(reasoning) if names[1].is_undefined() => message
                .with("thinking", reasoning.clone())
                .with("reasoning_content", reasoning.clone()),
            Some(reasoning) => message.with("reasoning_content", reasoning.clone()),
            None => message,
        })
    }
}
