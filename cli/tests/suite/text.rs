//! Text on its way to a model and back.

use std::fs;
use std::os::unix::process::CommandExt;

use serde_json::{Map, json};

use crate::{llama_with_words, printed, report, shardwise};

#[test]
fn streamed_bytes_that_make_no_character_are_printed_as_they_are_reported() {
    let model = llama_with_words();
    // All tokens but the first ten are bytes within characters.
    let piece = |id: u8| match id {
        0..10 => char::from(b'a' + id).to_string(),
        _ => format!("<0x{:02X}>", 0x80 + id),
    };
    let vocabulary = Map::from_iter((0..101).map(|id| (piece(id), json!(id))));
    let tokenizer = json!({
        "model": {"type": "BPE", "vocab": vocabulary, "merges": [], "byte_fallback": true},
        "decoder": {"type": "ByteFallback"},
    });
    fs::write(model.path().join("tokenizer.json"), tokenizer.to_string()).unwrap();
    for count in [1, 30] {
        let run = || {
            let mut command = shardwise("generate --prompt aé --temperature 9 --model");
            command.arg(model.path()).arg(format!("--max-new-tokens={count}"));
            command
        };
        let text = report(&mut run())["text"].as_str().unwrap().to_owned();
        assert!(text.contains('\u{fffd}'), "{text}");
        assert_eq!(printed(&mut run()).0, format!("aé{text}\n"));
    }
}

#[test]
fn a_long_text_without_spaces_takes_little_memory() {
    let model = llama_with_words();
    let words = json!({"type": "BPE", "vocab": {"a": 1, "b": 2, "ab": 3}, "merges": ["a b"]});
    fs::write(model.path().join("tokenizer.json"), json!({"model": words}).to_string()).unwrap();
    fs::write(model.path().join("long.txt"), "abb".repeat(700_000)).unwrap();
    let mut command =
        shardwise("train --model . --data long.txt --steps 1 --seq-len 8 --threads 1");
    // Tokenized whole, this text takes over 300 MB.
    let limit = libc::rlimit { rlim_cur: 150 << 20, rlim_max: 150 << 20 };
    // SAFETY: the closure makes one system call, with a pointer to a live value.
    unsafe {
        command.pre_exec(move || match libc::setrlimit(libc::RLIMIT_DATA, &limit) {
            0 => Ok(()),
            _ => Err(std::io::Error::last_os_error()),
        })
    };
    let report = report(command.current_dir(&model).env("RAYON_NUM_THREADS", "1"));
    assert_eq!(report["losses"].as_array().unwrap().len(), 1);
}
