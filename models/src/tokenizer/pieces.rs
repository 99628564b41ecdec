//! The ids of a long text, in little memory.
//!
//! A tokenizer needs over 100 bytes for each byte that it is given. No place is safe to cut for
//! all tokenizers: a start may gain a space, and an end may break a word. So pieces overlap, and
//! the overlap is also tokenized alone:
//!
//! ```text
//! one piece    a b c d e f g h ?
//! the overlap        ? e f g h ?      ends as the one piece does
//! the next           ? e f g h i j k  starts as the overlap does
//! ```
//!
//! Where all three agree, neither edge has had an effect, and the ids go over to the next piece.

use tokenizers::{Result, Tokenizer};

/// The bytes of a piece, and of its overlap with the next.
const SIZES: (usize, usize) = (1 << 16, 1 << 10);
/// The tokens in a row on which the pieces must agree.
const AGREED: usize = 4;
/// The starts that are tried for an overlap. In a run of one letter or of digits, tokens repeat
/// with a period, and only some starts are in step with it.
const STARTS: usize = 300;
/// The longest run of white space that a piece takes in rather than end in it. What follows a run
/// can change how its start is split.
const MAX_RUN: usize = 1 << 19;

/// An id, and whether a word ends before it.
type Token = (u32, bool);

pub(super) fn encode(tokenizer: &Tokenizer, text: &str) -> Result<Vec<u32>> {
    // Pieces that never agree are made larger. At worst, one is the whole text.
    let (mut piece, mut overlap) = SIZES;
    loop {
        if let Some(ids) = join(tokenizer, text, piece, overlap)? {
            return Ok(ids);
        }
        (piece, overlap) = (piece * 4, overlap * 4);
    }
}

fn join(
    tokenizer: &Tokenizer,
    text: &str,
    size: usize,
    overlap: usize,
) -> Result<Option<Vec<u32>>> {
    let mut end = end_after(text, size, overlap);
    // The ids of all pieces before this one, and those of this one that are still to be taken.
    let (mut ids, mut piece) = (Vec::new(), tokens(tokenizer, &text[..end])?);
    while end < text.len() {
        let latest = text.floor_char_boundary(end - overlap);
        let mut seam = None;
        for (start, _) in text[..latest].char_indices().rev().take(STARTS) {
            let shared = tokens(tokenizer, &text[start..end])?;
            let same_end = common(piece.iter().rev(), shared.iter().rev());
            if same_end > 0 && 2 * same_end >= shared.len() {
                seam = Some((start, shared, same_end));
                break;
            }
        }
        let Some((start, shared, same_end)) = seam else { return Ok(None) };
        end = end_after(text, end + size, overlap);
        let mut next = tokens(tokenizer, &text[start..end])?;
        let differing = shared.len() - same_end;
        if common(shared.iter(), next.iter()) < differing + AGREED.min(same_end) {
            return Ok(None);
        }
        ids.extend(piece[..piece.len() - same_end].iter().map(|(id, _)| id));
        piece = next.split_off(differing);
    }
    ids.extend(piece.iter().map(|(id, _)| id));
    Ok(Some(ids))
}

/// Where a piece ends that reaches at least to `at`.
fn end_after(text: &str, at: usize, overlap: usize) -> usize {
    let at = text.floor_char_boundary(at);
    let ahead = &text[at..text.floor_char_boundary(at + MAX_RUN)];
    let run = ahead.len() - ahead.trim_start().len();
    text.floor_char_boundary(at + run + overlap / 2)
}

fn tokens(tokenizer: &Tokenizer, text: &str) -> Result<Vec<Token>> {
    let encoding = tokenizer.encode(text, false)?;
    let words = encoding.get_word_ids();
    let follows_word = |at: usize| at > 0 && words[at] != words[at - 1];
    Ok(encoding.get_ids().iter().enumerate().map(|(at, &id)| (id, follows_word(at))).collect())
}

fn common<'a>(a: impl Iterator<Item = &'a Token>, b: impl Iterator<Item = &'a Token>) -> usize {
    a.zip(b).take_while(|(a, b)| a == b).count()
}
