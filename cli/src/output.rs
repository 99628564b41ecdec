//! Reports on standard output, errors on standard error. A closed pipe never panics.

use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use serde::Serialize;
use shardwise::{Error, ErrorKind, Result};

use crate::interrupt;

/// Set once nobody reads standard output any more, as after `| head`.
static READER_LEFT: AtomicBool = AtomicBool::new(false);

/// Writes `text` to standard output at once.
pub fn write(text: &str) -> Result<()> {
    let mut stdout = io::stdout().lock();
    stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()).map_err(|cause| {
        READER_LEFT.store(cause.kind() == io::ErrorKind::BrokenPipe, SeqCst);
        Error::io("standard output", cause)
    })
}

/// Writes a line to standard error, where a failure has nobody to be told to.
pub fn note(line: impl Display) {
    let _ = io::stderr().write_all(format!("{line}\n").as_bytes());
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
        return ExitCode::SUCCESS;
    }
    // The rank and the library's line help only where ranks fared differently.
    match error.kind() {
        ErrorKind::Mismatch | ErrorKind::Timeout => note(format_args!("error: {error}")),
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
