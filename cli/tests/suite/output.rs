//! What a model's files can put on a terminal.

use std::fs::{self, File};
use std::io::Read;
use std::os::fd::FromRawFd;
use std::process::Command;
use std::ptr::null_mut;

use serde_json::{Map, Value, json};

use crate::{assert_refused, llama_with_words, printed, report, shardwise};

const CODES: &str = "\x1b]0;title\x07\u{9b}2J\r\u{202e}";
const ESCAPED: &str = r"\u001b]0;title\u0007\u009b2J\u000d\u202e";

/// What a run writes to standard output if that is a terminal.
fn on_terminal(mut command: Command) -> String {
    let (mut ours, mut theirs) = (0, 0);
    // SAFETY: the first two pointers are to live integers, and the others may be null.
    let status =
        unsafe { libc::openpty(&mut ours, &mut theirs, null_mut(), null_mut(), null_mut()) };
    assert_eq!(status, 0);
    // SAFETY: both descriptors were just opened, and nothing else owns them.
    let [mut ours, theirs] = [ours, theirs].map(|fd| unsafe { File::from_raw_fd(fd) });
    printed(command.stdout(theirs));
    // Processes of other tests may hold the terminal open, so the line's end marks the end.
    let (mut shown, mut byte) = (Vec::new(), [0]);
    while !shown.ends_with(b"\r\n") {
        ours.read_exact(&mut byte).unwrap();
        shown.extend(byte);
    }
    String::from_utf8(shown).unwrap()
}

#[test]
fn an_error_is_one_short_line_without_control_characters() {
    let model = llama_with_words();
    fs::remove_file(model.path().join("model.safetensors")).unwrap();
    let run = || {
        let mut command = shardwise("generate --tokens 1 --model .");
        command.current_dir(&model);
        command
    };
    let index = json!({"weight_map": {"a": format!("{CODES}\nerror: forged")}});
    fs::write(model.path().join("model.safetensors.index.json"), index.to_string()).unwrap();
    assert_refused(&mut run(), ESCAPED);
    assert_refused(run().args(["--mesh", "\u{9b}2J"]), r"\u009b2J");

    let config = fs::read_to_string(model.path().join("config.json")).unwrap();
    let mut config: Value = serde_json::from_str(&config).unwrap();
    config["vocab_size"] = "é".repeat(1 << 20).into();
    fs::write(model.path().join("config.json"), config.to_string()).unwrap();
    let error = String::from_utf8(run().output().unwrap().stderr).unwrap();
    assert!(error.len() < 1000 && error.contains("vocab_size"), "{}", error.len());
    assert!(error.contains("bytes left out") && error.contains("expected"), "{error}");
}

#[test]
fn generated_text_is_escaped_on_a_terminal_and_nowhere_else() {
    let model = llama_with_words();
    let vocabulary = Map::from_iter((0..101).map(|id| (format!("{CODES}{id}"), json!(id))));
    let words = json!({"type": "WordLevel", "vocab": vocabulary, "unk_token": format!("{CODES}1")});
    fs::write(model.path().join("tokenizer.json"), json!({"model": words}).to_string()).unwrap();
    let run = |more: &str| {
        let mut command =
            shardwise(&format!("generate --prompt a --max-new-tokens 2 {more} --model"));
        command.arg(model.path());
        command
    };
    let text = report(&mut run(""))["text"].as_str().unwrap().to_owned();
    assert_eq!(text.matches(CODES).count(), 2);
    assert_eq!(printed(&mut run("")).0, format!("a{text}\n"));
    assert_eq!(on_terminal(run("")), format!("a{}\r\n", text.replace(CODES, ESCAPED)));
    let json = on_terminal(run("--json"));
    assert!(json.is_ascii(), "{json:?}");
    assert_eq!(serde_json::from_str::<Value>(&json).unwrap()["text"], text);
}
