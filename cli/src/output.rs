//! Reports on standard output, errors on standard error. A closed pipe never panics.
//!
//! Much of what is written here comes from a model's files, so none of it may drive a terminal.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use serde::Serialize;
use shardwise::{Error, ErrorKind, Result};

use crate::interrupt;

/// Set once nobody reads standard output any more, as after `| head`.
static READER_LEFT: AtomicBool = AtomicBool::new(false);

/// The bytes that a long line keeps of its start, which names a subject, and of its end, which
/// gives a cause.
const KEPT: (usize, usize) = (600, 300);
/// The most lines of an error.
const MAX_LINES: usize = 200;

/// `text` with an escape in place of each character that moves a cursor, starts a command or turns
/// the direction of writing, except those `allowed`. The escapes are JSON's, so JSON stays valid.
fn escaped(text: &str, allowed: &[char]) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        let turns = matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        match (c.is_control() || turns) && !allowed.contains(&c) {
            true => shown += &format!("\\u{:04x}", c as u32),
            false => shown.push(c),
        }
    }
    shown
}

/// `text` as one line of bounded length that a terminal only shows.
pub fn one_line(text: impl Display) -> String {
    let text = escaped(&text.to_string(), &[]);
    let start = text.floor_char_boundary(KEPT.0);
    let end = text.ceil_char_boundary(text.len().saturating_sub(KEPT.1));
    match start < end {
        true => format!("{} [{} bytes left out] {}", &text[..start], end - start, &text[end..]),
        false => text,
    }
}

/// Writes `text` to standard output at once: escaped for a terminal, and as it is for a program.
pub fn write(text: &str) -> Result<()> {
    let mut stdout = io::stdout().lock();
    let shown = stdout.is_terminal().then(|| escaped(text, &['\n', '\t']));
    let text = shown.as_deref().unwrap_or(text);
    stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()).map_err(|cause| {
        READER_LEFT.store(cause.kind() == io::ErrorKind::BrokenPipe, SeqCst);
        Error::io("standard output", cause)
    })
}

/// Writes [`one_line`] to standard error.
pub fn note(line: impl Display) {
    note_all([line]);
}

/// Writes lines in one piece, which other ranks can't break. A failure has nobody to be told to.
fn note_all(lines: impl IntoIterator<Item = impl Display>) {
    let text: String = lines.into_iter().map(|line| one_line(line) + "\n").collect();
    let _ = io::stderr().write_all(text.as_bytes());
}

/// Writes a report that ends in one newline.
pub fn report(report: &(impl Serialize + Display), json: bool) -> Result<()> {
    let text = match json {
        true => serde_json::to_string(report).map_err(|e| Error::io("standard output", e))?,
        false => report.to_string(),
    };
    write(&format!("{}\n", text.trim_end()))
}

/// Tells of the error that ended a subcommand, and gives the exit status.
pub fn fail(error: &Error) -> ExitCode {
    if READER_LEFT.load(SeqCst) {
        return interrupt::status().unwrap_or(0).into();
    }
    let in_lines = |text: &dyn Display| note_all(format!("error: {text}").lines().take(MAX_LINES));
    match error.kind() {
        // The rank and the library's line help only where ranks fared differently.
        ErrorKind::Mismatch | ErrorKind::Timeout => in_lines(error),
        // These may quote another rank's report, or a compiler's.
        ErrorKind::PeerFailed | ErrorKind::Backend => in_lines(&error.message()),
        _ => note(format_args!("error: {}", error.message())),
    }
    interrupt::status().map_or(ExitCode::FAILURE, ExitCode::from)
}

/// Prints the help that was asked for, or what is wrong with the arguments on one line.
pub fn refuse_arguments(error: &clap::Error) -> ExitCode {
    let text = error.to_string();
    if text.starts_with("error:") {
        let is_advice = |line: &str| line.starts_with("Usage:") || line.starts_with("For more");
        let lines = text.lines().take_while(|line| !is_advice(line)).map(str::trim);
        note(lines.filter(|line| !line.is_empty()).collect::<Vec<_>>().join(" "));
    } else {
        let _ = error.print();
    }
    ExitCode::from(error.exit_code() as u8)
}
