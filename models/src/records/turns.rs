//! Which parts of a conversation's text the assistant wrote.

use std::ops::Range;

use minijinja::Value;
use shardwise_tensor::{Result, ensure};

use crate::tokenizer::template::Renderer;
use crate::tokenizer::{Chat, Message};

/// Each answer takes two more renderings.
const MAX_MESSAGES: usize = 1024;
/// A character that no template has.
const MARK: char = '\u{10fffd}';

/// The text of `chat`, and the bytes of it that are the assistant's turns, from message `first` on.
///
/// A turn is what the template adds for it beyond the generation prompt. The search ends with the first
/// that gets to byte `reach`.
pub(super) fn answers(
    renderer: &Renderer,
    chat: &Chat,
    first: usize,
    reach: usize,
) -> Result<(String, Vec<Range<usize>>)> {
    let count = chat.messages.len();
    ensure!(
        (1..=MAX_MESSAGES).contains(&count),
        "a conversation has from 1 to {MAX_MESSAGES} messages, not {count}"
    );
    let whole = renderer.render(chat, false)?;
    let mut turns = Vec::new();
    for (at, message) in chat.messages.iter().enumerate().skip(first) {
        if !message.has_role("assistant")
            || f64::try_from(message.get("weight")).is_ok_and(|weight| weight == 0.0)
        {
            continue;
        }
        // Some templates refuse a conversation that has not begun.
        let asked = renderer.render(&start_of(chat, at), true).ok();
        let answered = if at + 1 == count {
            whole.clone()
        } else {
            renderer.render(&start_of(chat, at + 1), false)?
        };
        match asked {
            Some(asked) if whole.starts_with(&answered) && answered.starts_with(&asked) => {
                turns.push(asked.len()..answered.len());
            }
            _ => {
                let turn =
                    Rewritten { renderer, chat, at, whole: &whole, answered: &answered, asked };
                turns.extend([turn.content()?, turn.calls()?]);
            }
        }
        turns.retain(|turn| !turn.is_empty());
        if turns.last().is_some_and(|turn| turn.end >= reach) {
            break;
        }
    }
    Ok((whole, turns))
}

/// The turn `at` under a template that writes it differently once more has been said, as those do that
/// drop earlier reasoning. Marks in the message show where it went.
struct Rewritten<'a> {
    renderer: &'a Renderer,
    chat: &'a Chat,
    at: usize,
    /// The text of the whole conversation, of it up to the end of the turn, and up to the start.
    whole: &'a str,
    answered: &'a str,
    asked: Option<String>,
}

impl Rewritten<'_> {
    /// The content, and as much as follows it wherever the turn stands.
    fn content(&self) -> Result<Range<usize>> {
        let (&Self { whole, answered, .. }, message) = (self, &self.chat.messages[self.at]);
        let content = message.get("content").as_str().unwrap_or("").to_owned();
        if content.is_empty() && message.get("tool_calls").is_true() {
            return Ok(0..0);
        }
        let [marked_whole, marked_answer] =
            self.with(message.with("content", format!("{MARK}{content}{MARK}")))?;
        let marks = marked_whole.matches(MARK).count();
        if marks == 0 {
            return Ok(0..0);
        }
        let end = whole.len() - shared_end(whole, &marked_whole);
        let closing = &answered.as_bytes()[answered.len() - shared_end(answered, &marked_answer)..];
        let closed = end + shared_start(&whole.as_bytes()[end..], closing);
        // Where the template has dropped the start of the content, its mark has gone too.
        let before = self.asked.as_ref().filter(|asked| marks == 1 || whole.starts_with(*asked));
        Ok(shared_start(whole, before.unwrap_or(&marked_whole)).min(closed)..closed)
    }

    /// The name of the first tool that it calls, and as much as is around it wherever the turn stands.
    fn calls(&self) -> Result<Range<usize>> {
        let message = &self.chat.messages[self.at];
        let mut calls = Vec::from_iter(message.get("tool_calls").try_iter().into_iter().flatten());
        let Some(first) = calls.first_mut() else { return Ok(0..0) };
        *first = with_marked_name(first.clone());
        let [marked_whole, marked_answer] = self.with(message.with("tool_calls", calls))?;
        let (whole, answered) = (self.whole.as_bytes(), self.answered.as_bytes());
        let (before, after) = answered.split_at(shared_start(answered, marked_answer));
        let before =
            &before[self.asked.as_ref().map_or(before.len(), |it| shared_start(before, it))..];
        let name = shared_start(whole, marked_whole);
        let opening = &whole[name - shared_end(&whole[..name], before)..name];
        let closed = name + shared_start(&whole[name..], after);
        Ok(if closed > name { name - opening.trim_ascii_start().len()..closed } else { 0..0 })
    }

    /// What `whole` and `answered` become with `message` for the turn.
    fn with(&self, message: Message) -> Result<[String; 2]> {
        let mut chat = self.chat.clone();
        chat.messages[self.at] = message;
        let render = |chat| self.renderer.render(chat, false);
        Ok([render(&chat)?, render(&start_of(&chat, self.at + 1))?])
    }
}

fn with_marked_name(call: Value) -> Value {
    let mark = |it: Message| it.with("name", format!("{MARK}{}", it.get("name"))).0;
    let call = Message(call);
    match call.get("function") {
        function if function.is_true() => call.with("function", mark(Message(function))).0,
        _ => mark(call),
    }
}

fn start_of(chat: &Chat, messages: usize) -> Chat {
    Chat { messages: chat.messages[..messages].to_vec(), tools: chat.tools.clone() }
}

fn shared_start(a: impl AsRef<[u8]>, b: impl AsRef<[u8]>) -> usize {
    a.as_ref().iter().zip(b.as_ref()).take_while(|(a, b)| a == b).count()
}

fn shared_end(a: impl AsRef<[u8]>, b: impl AsRef<[u8]>) -> usize {
    a.as_ref().iter().rev().zip(b.as_ref().iter().rev()).take_while(|(a, b)| a == b).count()
}
