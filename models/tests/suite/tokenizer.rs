//! Tokenizers against transformers' answers, and against the `tokenizers` crate on whole texts.

use std::fs;

use serde_json::{Value, json};
use shardwise_models::Tokenizer;
use shardwise_tensor::Result;

use crate::case;

/// One of the small tokenizers in `tests/cases`: `bytes`, like GPT-2's, or `marks`, like Llama 2's.
fn saved(name: &str) -> Value {
    let text = fs::read_to_string(case(format!("tokenizers/{name}.json"))).unwrap();
    serde_json::from_str(&text).unwrap()
}

/// Opens `saved` beside the other `files`, as `encode` writes them.
fn open_as(saved: &Value, files: &Value, encode: fn(String) -> Vec<u8>) -> Result<Tokenizer> {
    let folder = tempfile::tempdir().unwrap();
    let others = files.as_object().unwrap().iter().map(|(name, json)| (name.as_str(), json));
    for (name, json) in others.chain([("tokenizer.json", saved)]) {
        fs::write(folder.path().join(name), encode(format!("{json:#}"))).unwrap();
    }
    Tokenizer::open(folder.path())
}

fn open(saved: &Value, files: Value) -> Result<Tokenizer> {
    open_as(saved, &files, String::into_bytes)
}

fn whole(saved: &Value) -> tokenizers::Tokenizer {
    saved.to_string().parse().unwrap()
}

#[test]
fn ids_and_text_are_those_of_transformers() -> Result<()> {
    let from_windows = |text: String| {
        let text = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        text.encode_utf16().flat_map(u16::to_le_bytes).collect()
    };
    let answers = fs::read_to_string(case("tokenizers/answers.jsonl")).unwrap();
    let mut lines = answers.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    let text = lines.next().unwrap()["text"].as_str().unwrap().to_owned();
    for answer in lines {
        for encode in [String::into_bytes, from_windows] {
            let saved = saved(answer["tokenizer"].as_str().unwrap());
            let tokenizer = open_as(&saved, &answer["files"], encode)?;
            let ids = tokenizer.encode(&text, true)?;
            assert_eq!(json!(ids), answer["ids"], "{}", answer["files"]);
            assert_eq!(
                tokenizer.continuation(&[], &ids)?,
                answer["decoded"],
                "{}",
                answer["files"]
            );
        }
    }
    Ok(())
}

#[test]
fn what_is_not_covered_is_refused_by_name() {
    let refusal = |saved: &Value, files: Value, cause: &str| {
        let error = open(saved, files).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    };
    for (settings, cause) in [
        (json!({"tokenizer_class": "CodeLlamaTokenizer"}), "\"CodeLlamaTokenizer\" is not"),
        (json!({"auto_map": {"AutoTokenizer": ["own.Tokenizer", null]}}), "auto_map"),
        (json!({"fast_tokenizer_files": ["tokenizer.4.json"]}), "fast_tokenizer_files"),
        (json!({"eos_token": 2}), "tokenizer_config.json: eos_token"),
        (json!({"added_tokens_decoder": {"x": {"content": "a"}}}), "added_tokens_decoder"),
        (json!({"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": 1}), "add_prefix_space"),
    ] {
        refusal(&saved("marks"), json!({"tokenizer_config.json": settings}), cause);
    }
    refusal(&saved("marks"), json!({"config.json": {"model_type": "bert"}}), "\"bert\"");
    for (pointer, value, cause) in [
        ("/model/merges", json!(["<0x0A> <0x0A>"]), "gives no token"),
        ("/normalizer", json!({"type": "Precompiled"}), "precompiled_charsmap"),
        ("/decoder", json!({"type": "Strip", "content": " ", "start": 1, "stop": 1}), "strips"),
        ("/model/dropout", json!(0.1), "dropout"),
        ("/post_processor/special_tokens", json!({}), "post_processor"),
    ] {
        let mut saved = saved("marks");
        *saved.pointer_mut(pointer).unwrap() = value;
        refusal(&saved, json!({}), cause);
    }
    let words = json!({"model": {"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "a"}});
    refusal(&words, json!({"config.json": {"model_type": "gpt2"}}), "no merges");
}

/// Numbers that look random, and are the same in every run.
fn numbers() -> impl Iterator<Item = usize> {
    let next = |state: &u64| Some(state.wrapping_mul(6364136223846793005).wrapping_add(1));
    std::iter::successors(Some(1), next).map(|state| (state >> 33) as usize)
}

#[test]
fn a_long_text_has_the_ids_that_it_has_when_tokenized_whole() -> Result<()> {
    const LENGTH: usize = 70_000;
    let mut threes = saved("bytes");
    let pattern = json!({"Regex": r"\p{N}{1,3}| ?\p{L}+|\s*\n+|\s+(?!\S)|\s+"});
    threes["pre_tokenizer"]["pretokenizers"][0] =
        json!({"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": false});
    threes["pre_tokenizer"]["pretokenizers"][1]["use_regex"] = false.into();
    let mut stripping = saved("marks");
    stripping["added_tokens"][1]["lstrip"] = true.into();
    stripping["added_tokens"][2]["rstrip"] = true.into();

    let parts =
        ["hi", " hi", "12", "1", "\n", "  ", "é", "€", "<s>", "</s>", "<|endoftext|>", "aa"];
    let mixed: String = numbers().take(LENGTH / 2).map(|n| parts[n % parts.len()]).collect();
    let spaces = " ".repeat(LENGTH);
    for (saved, text) in [
        (saved("bytes"), mixed.clone()),
        (saved("marks"), mixed),
        (saved("marks"), "a".repeat(LENGTH)),
        (saved("marks"), format!("ha{}", "a".repeat(LENGTH))),
        (saved("marks"), format!("a{}a", "z".repeat(LENGTH))),
        (threes.clone(), "1".repeat(LENGTH) + &"12".repeat(9)),
        (threes, format!("a\n{spaces}\nb")),
        (stripping.clone(), format!("a{spaces}<s>b")),
        (stripping, format!("a</s>{spaces}{}", "b".repeat(2000))),
    ] {
        let ids = open(&saved, json!({}))?.encode(&text, true)?;
        assert!(ids == whole(&saved).encode_fast(&*text, true).unwrap().get_ids(), "{text:.20}");
    }
    Ok(())
}

#[test]
fn streamed_text_is_that_of_all_tokens_decoded_at_once() -> Result<()> {
    for saved in [saved("bytes"), saved("marks")] {
        let (tokenizer, whole) = (open(&saved, json!({}))?, whole(&saved));
        let prompt = tokenizer.encode("hi", true)?;
        // Some ids are past the vocabulary, as those of a padded embedding are.
        let mut ids = numbers().map(|n| (n % (whole.get_vocab_size(true) + 2)) as u32);
        for length in (0..1000).map(|round| round % 20) {
            let tokens: Vec<_> = ids.by_ref().take(length).collect();
            let text = whole.decode(&[&prompt[..], &tokens].concat(), true).unwrap();
            assert_eq!(format!("hi{}", tokenizer.continuation(&prompt, &tokens)?), text);
        }
    }
    Ok(())
}

#[test]
fn a_stream_holds_back_only_what_may_change_and_keeps_the_prompt() -> Result<()> {
    let saved = saved("marks");
    let tokenizer = open(&saved, json!({}))?;
    for (prompt, pieces, wanted) in [
        ("hi\n", &["<0xE2>", "▁a", "▁b"][..], &["", "\u{fffd} a", " b", ""][..]),
        ("hi\n", &["<0xE2>", "<0x82>", "</s>", "<0xAC>", "▁a"], &["", "", "", "", "€ a", ""]),
        ("hi\u{fffd}", &["▁a", "▁b"], &[" a", " b", ""]),
        ("hi", &["▁a", "\u{fffd}"], &[" a", "", "\u{fffd}"]),
        ("hi", &["<0xE2>", "<0x82>"], &["", "", "\u{fffd}\u{fffd}"]),
    ] {
        let mut stream = tokenizer.stream(&tokenizer.encode(prompt, true)?);
        let ids = pieces.iter().map(|&piece| saved["model"]["vocab"][piece].as_u64().unwrap());
        let mut texts = ids.map(|id| stream.push(id as u32)).collect::<Result<Vec<_>>>()?;
        texts.push(stream.finish()?);
        assert_eq!(texts, wanted);
    }
    Ok(())
}
