//! Which parts of a conversation's text the assistant wrote.

use std::ops::Range;

use shardwise_tensor::{Result, ensure, usage};

use crate::tokenizer::Chat;
use crate::tokenizer::template::Renderer;

/// Each answer takes two more renderings.
const MAX_MESSAGES: usize = 1024;
/// A character that no template has.
const MARK: char = '\u{10fffd}';

/// The text of `chat`, and the bytes of it that are the assistant's turns, from message `first` on.
///
/// A turn is what the template adds for it beyond the generation prompt.
pub(super) fn answers(
    renderer: &Renderer,
    chat: &Chat,
    first: usize,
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
        turns.push(match asked {
            Some(asked) if whole.starts_with(&answered) && answered.starts_with(&asked) => {
                asked.len()..answered.len()
            }
            _ => by_content(renderer, chat, at, [&whole, &answered], asked.as_deref())?,
        });
    }
    Ok((whole, turns))
}

/// The turn `at` for a template that writes it differently once more has been said, as those do that
/// drop earlier reasoning. It is the content, and as much as follows it wherever the turn stands.
fn by_content(
    renderer: &Renderer,
    chat: &Chat,
    at: usize,
    [whole, answered]: [&str; 2],
    asked: Option<&str>,
) -> Result<Range<usize>> {
    let (message, content) = (&chat.messages[at], chat.messages[at].get("content"));
    let content = content.as_str().or((!content.is_true()).then_some(""));
    let content = content.ok_or_else(|| {
        usage!("with this chat template, the content of an answer must be one string")
    })?;
    let mut marked = chat.clone();
    marked.messages[at] = message.with("content", format!("{MARK}{content}{MARK}"));
    let (marked_whole, marked_answer) =
        (renderer.render(&marked, false)?, renderer.render(&start_of(&marked, at + 1), false)?);
    let marks = marked_whole.matches(MARK).count();
    if marks == 0 {
        return Ok(0..0);
    }
    let shared_end = |a: &str, b: &str| shared(a.bytes().rev(), b.bytes().rev());
    let end = whole.len() - shared_end(whole, &marked_whole);
    let closing = &answered.as_bytes()[answered.len() - shared_end(answered, &marked_answer)..];
    let closed = end + shared(whole.bytes().skip(end), closing.iter().copied());
    // Where the template has dropped the start of the content, its mark has gone too.
    let before =
        asked.filter(|asked| marks == 1 || whole.starts_with(asked)).unwrap_or(&marked_whole);
    Ok(shared(whole.bytes(), before.bytes()).min(closed)..closed)
}

fn start_of(chat: &Chat, messages: usize) -> Chat {
    Chat { messages: chat.messages[..messages].to_vec(), tools: chat.tools.clone() }
}

fn shared(a: impl Iterator<Item = u8>, b: impl Iterator<Item = u8>) -> usize {
    a.zip(b).take_while(|(a, b)| a == b).count()
}
