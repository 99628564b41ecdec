use itertools::Itertools;
use serde_json::{Value, json};

use crate::{assert_refused, cases, llama_with_words, printed, report, shardwise};

#[test]
fn the_report_has_the_reference_tokens_however_the_ids_are_written() {
    let answers = std::fs::read_to_string(cases().join("generate.jsonl")).unwrap();
    let answer: Value = serde_json::from_str(answers.lines().next().unwrap()).unwrap();
    let ids = answer["prompt_tokens"].as_array().unwrap();
    for ids in [ids.iter().join(","), format!(" [{}]\n", ids.iter().join(", "))] {
        let mut command = shardwise("generate --model models/llama --max-new-tokens 12");
        let report = report(command.args(["--mesh", "tp = 4", "--tokens", &ids]));
        assert_eq!(report["prompt_tokens"], answer["prompt_tokens"]);
        assert_eq!(report["tokens"], answer["tokens"]);
        assert_eq!(report["text"], Value::Null);
        assert_eq!(report["collectives_per_token"], json!({"all_gather": 1, "all_reduce": 5}));
        assert!(report["decode_tokens_per_s"].as_f64().unwrap() > 0.0);
    }
}

#[test]
fn the_streamed_text_is_the_prompt_and_the_reported_text() {
    let folder = llama_with_words();
    let command = || {
        let mut command = shardwise("generate --mesh tp=2 --max-new-tokens 5 --prompt");
        command.args(["w5 w17", "--model"]).arg(folder.path());
        command
    };
    let report = report(&mut command());
    let words = report["tokens"].as_array().unwrap().iter().map(|id| format!(" w{id}")).join("");
    assert_eq!((&report["prompt_tokens"], &report["text"]), (&json!([5, 17]), &json!(words)));
    let (text, figures) = printed(&mut command());
    assert_eq!(text, format!("w5 w17{words}\n"));
    assert!(figures.contains("6 collectives a token"), "{figures}");
}

#[test]
fn bad_input_gets_one_line_that_names_the_cause() {
    for (arguments, cause) in [
        ("--tokens 1 --mesh tp=2,sp=2", "\"sp\""),
        ("--tokens 1 --mesh tp=2,tp=2", "\"tp\""),
        ("--tokens 1,101 --mesh tp=3", "token id 101"),
        ("--tokens 1,-2", "\"-2\" is not a token id"),
        ("--tokens 1 --dtype i64 --mesh tp=2", "not i64"),
        ("--tokens 1 --temperature -1", "temperature"),
        ("--prompt hello", "has no tokenizer.json"),
        ("", "--prompt"),
    ] {
        assert_refused(
            &mut shardwise(&format!("generate --model models/llama {arguments}")),
            cause,
        );
    }
    let long = format!("generate --model models/llama --tokens {}", ["1"; 129].join(","));
    assert_refused(&mut shardwise(&long), "context of 128");
    assert_refused(&mut shardwise("generate --tokens 1 --model ./absent"), "./absent");
    assert_refused(&mut shardwise("generate --tokens 1 --model models"), "has no config.json");
}
