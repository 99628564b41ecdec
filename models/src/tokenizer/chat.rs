//! A conversation, as chat templates take it.

use minijinja::Value;
use minijinja::value::ValueKind;
use serde::de::Error;
use serde::{Deserialize, Deserializer};

/// Turns of a conversation, for [`Tokenizer::encode_chat`](super::Tokenizer::encode_chat).
///
/// It is read from JSON as `{"messages": [{"role": .., "content": ..}]}`, perhaps with `tools`. A
/// message's other keys reach the template too.
#[derive(Clone, Debug, Default, Deserialize)]
#[must_use]
pub struct Chat {
    pub(crate) messages: Vec<Message>,
    #[serde(default, deserialize_with = "read_tools")]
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

/// A list of objects. Data sets often store it as JSON within a string.
pub(crate) fn read_tools<'a, D: Deserializer<'a>>(from: D) -> Result<Option<Value>, D::Error> {
    let given = Value::deserialize(from)?;
    let tools = match given.as_str().map(str::trim) {
        Some("") => return Ok(None),
        Some(text) => serde_json::from_str(text).unwrap_or_default(),
        None => given,
    };
    let are_objects =
        || tools.try_iter().into_iter().flatten().all(|it| it.kind() == ValueKind::Map);
    match tools.kind() {
        ValueKind::None => Ok(None),
        ValueKind::Seq if are_objects() => Ok(Some(tools)),
        _ => Err(D::Error::custom("tools must be a list of objects")),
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
        /// What other formats call each role. A template may silently drop such a turn.
        const ALIASES: [&[&str]; 4] = [
            &["assistant", "gpt", "bot", "ai", "model"],
            &["user", "human"],
            &["system"],
            &["tool"],
        ];
        let mut message = Self(value);
        let (role, content) = (message.get("role"), message.get("content"));
        let role =
            role.as_str().ok_or("a message needs a \"role\", such as \"user\" or \"assistant\"")?;
        let meant = ALIASES.iter().find(|names| names.contains(&&*role.trim().to_lowercase()));
        if let Some(meant) = meant.map(|names| names[0]).filter(|meant| *meant != role) {
            return Err(format!("the role {role:?} should be {meant:?}"));
        }
        // Most templates drop a list of parts, or print it as a list.
        let parts = content.try_iter().ok().filter(|_| content.kind() == ValueKind::Seq);
        let text = |part: Value| part.get_attr("text").ok()?.as_str().map(str::to_owned);
        match (content.kind(), parts.and_then(|parts| parts.map(text).collect::<Option<String>>()))
        {
            (_, Some(text)) => message = message.with("content", text),
            (ValueKind::String, _) => {}
            (ValueKind::Seq, _) if role == "tool" || role == "ipython" => {}
            (ValueKind::None | ValueKind::Undefined, _) if message.get("tool_calls").is_true() => {}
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
