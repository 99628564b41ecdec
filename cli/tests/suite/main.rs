//! The command, run as users run it.

mod doctor;
mod estimate;
mod generate;
mod hub;
mod mock_hub;
mod output;
mod prompts;
mod runs;
mod stand_in;
mod text;
mod train;
mod tune;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use serde_json::{Map, Value, json};
use tempfile::TempDir;

fn cases() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/cases")
}

/// The command with the words of `line`, in `tests/cases` and with the hub out of reach.
fn shardwise(line: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_shardwise"));
    command.args(line.split_whitespace()).current_dir(cases()).env("HF_HUB_OFFLINE", "1");
    command.env("SHARDWISE_NO_SAVE", "1");
    command
}

/// What a run that must succeed wrote to standard output and to standard error.
#[track_caller]
fn printed(command: &mut Command) -> (String, String) {
    let Output { status, stdout, stderr } = command.output().unwrap();
    let [stdout, stderr] = [stdout, stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(status.success(), "{command:?}: {stderr}");
    (stdout, stderr)
}

#[track_caller]
fn report(command: &mut Command) -> Value {
    serde_json::from_str(&printed(command.arg("--json")).0).unwrap()
}

/// The run must fail with one line that names `cause`, and print nothing else.
#[track_caller]
fn assert_refused(command: &mut Command, cause: &str) {
    let Output { status, stdout, stderr } = command.output().unwrap();
    let stderr = String::from_utf8(stderr).unwrap();
    assert!(matches!(status.code(), Some(1 | 2)) && stdout.is_empty(), "{command:?}: {stderr}");
    assert!(stderr.contains(cause) && stderr.lines().count() == 1, "{command:?}: {stderr}");
}

/// The tiny Llama with a tokenizer in which token `n` is the word `wn`.
fn llama_with_words() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for name in ["config.json", "model.safetensors"] {
        fs::copy(cases().join("models/llama").join(name), folder.path().join(name)).unwrap();
    }
    let vocabulary = Map::from_iter((0..101).map(|id| (format!("▁w{id}"), json!(id))));
    let spaces = json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"});
    let tokenizer = json!({
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "▁w0"},
        "pre_tokenizer": spaces,
        "decoder": spaces,
        "truncation": {"max_length": 1, "strategy": "LongestFirst", "stride": 0},
    });
    fs::write(folder.path().join("tokenizer.json"), tokenizer.to_string()).unwrap();
    folder
}
