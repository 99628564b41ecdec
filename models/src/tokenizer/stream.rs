//! The text of tokens that come one by one.

use std::mem;

use shardwise_tensor::Result;

use super::{Tokenizer, failed};

/// What loses its spaces if the tokenizer cleans up, in this order.
const SPACED: [&str; 10] = [" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're"];

/// Turns generated tokens into text, and holds back what a later token could still change.
///
/// All that [`push`](Self::push) and [`finish`](Self::finish) give is, joined, the
/// [`continuation`](Tokenizer::continuation). Bytes that make no character become U+FFFD.
#[derive(Debug)]
pub struct TextStream<'a> {
    tokenizer: &'a Tokenizer,
    /// The tokens whose text was given last, which tell a decoder that it is not at the start.
    before: Vec<u32>,
    held: Vec<u32>,
}

impl<'a> TextStream<'a> {
    pub(super) fn new(tokenizer: &'a Tokenizer, prompt: &[u32]) -> Self {
        Self { tokenizer, before: prompt.to_vec(), held: Vec::new() }
    }

    /// The text that is settled once `token` has come, which may be none.
    pub fn push(&mut self, token: u32) -> Result<String> {
        let Tokenizer { inner, cleans_up, .. } = self.tokenizer;
        let is_shown = |piece: &String| !inner.get_added_vocabulary().is_special_token(piece);
        let Some(piece) = inner.id_to_token(token).filter(is_shown) else {
            return Ok(String::new());
        };
        self.held.push(token);
        // A run of tokens such as <0x0A> is decoded as one, and a bad byte spoils all of it.
        if piece.len() == 6 && piece.starts_with("<0x") && piece.ends_with('>') {
            return Ok(String::new());
        }
        let text = self.decode(&[&self.before[..], &self.held].concat())?;
        let may_lose_space = *cleans_up && text.chars().rev().take(3).any(|c| c == ' ');
        if text.ends_with(char::REPLACEMENT_CHARACTER) || may_lose_space {
            return Ok(String::new());
        }
        let added = self.added(text)?;
        self.before = mem::take(&mut self.held);
        Ok(added)
    }

    /// The text that was still held back.
    pub fn finish(self) -> Result<String> {
        self.added(self.decode(&[&self.before[..], &self.held].concat())?)
    }

    /// The part of `text` that the held tokens gave. They can't change what came before them, so
    /// if they would, they are decoded alone.
    fn added(&self, text: String) -> Result<String> {
        let mut added = match text.strip_prefix(&self.decode(&self.before)?) {
            Some(added) => added.to_owned(),
            None => self.decode(&self.held)?,
        };
        for spaced in SPACED.iter().filter(|_| self.tokenizer.cleans_up) {
            added = added.replace(spaced, spaced.trim());
        }
        Ok(added)
    }

    fn decode(&self, ids: &[u32]) -> Result<String> {
        self.tokenizer.inner.decode(ids, true).map_err(failed)
    }
}
