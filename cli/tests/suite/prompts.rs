//! `generate --prompts`

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::Stdio;

use serde_json::{Value, json};

use crate::{assert_refused, llama_with_words, printed, report, shardwise};

#[test]
fn each_kind_of_prompt_gives_what_it_gives_alone() {
    let model = llama_with_words();
    let template = "{% for m in messages %}{{ 'w1' if m.role == 'system' else 'w2' }} {{ m.content }} {% endfor %}w3";
    let lines = [
        json!({"tokens": [4]}),
        json!({"prompt": "w5 w6"}),
        json!({"messages": [{"role": "user", "content": "w7"}]}),
    ];
    fs::write(model.path().join("chat_template.jinja"), template).unwrap();
    fs::write(model.path().join("prompts.jsonl"), lines.map(|line| format!("{line}\r\n")).concat())
        .unwrap();
    let generate = |words: &[&str]| {
        let mut command =
            shardwise("generate --model . --max-new-tokens 5 --top-k 9 --repetition-penalty 1.5");
        command.args(words).current_dir(&model);
        command
    };
    let all = ["--prompts", "prompts.jsonl", "--mesh", "dp=2,tp=6", "--batch", "2"];
    let results = &report(&mut generate(&all))["results"];
    for (index, alone) in
        [&["--tokens", "4"][..], &["--prompt", "w5 w6"], &["--chat", "--prompt", "w7"]]
            .into_iter()
            .enumerate()
    {
        let alone = report(&mut generate(alone));
        assert!(alone.as_object().unwrap().keys().eq(results[index].as_object().unwrap().keys()));
        for key in ["prompt_tokens", "tokens", "text"] {
            assert_eq!(results[index][key], alone[key]);
        }
    }
    for line in printed(&mut generate(&all))
        .0
        .lines()
        .map(|line| serde_json::from_str::<Value>(line).unwrap())
    {
        assert_eq!(line["tokens"], results[line["index"].as_u64().unwrap() as usize]["tokens"]);
    }
    let results =
        &report(&mut generate(&["--prompts", "prompts.jsonl", "--system", "w8"]))["results"];
    assert_eq!(results[1]["prompt_tokens"], json!([1, 8, 2, 5, 6, 3]));
    assert_eq!(results[2]["prompt_tokens"], json!([1, 8, 2, 7, 3]));
    fs::write(model.path().join("prompts.jsonl"), "{\"tokens\": [1]}\n{\"tokens\": [101]}")
        .unwrap();
    assert_refused(&mut generate(&all), "prompts.jsonl, line 2: the prompt: token id 101");
}

#[test]
fn answers_are_written_while_later_ones_are_still_to_come() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("prompts.jsonl"), "{\"tokens\": [1]}\n".repeat(20_000)).unwrap();
    let mut command = shardwise("generate --model models/llama --batch 2 --prompts");
    let mut child =
        command.arg(folder.path().join("prompts.jsonl")).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    let first: Value = serde_json::from_str(&lines.next().unwrap().unwrap()).unwrap();
    assert!(child.try_wait().unwrap().is_none());
    child.kill().and_then(|()| child.wait()).unwrap();
    assert_eq!((&first["index"], first["tokens"].as_array().unwrap().len()), (&json!(0), 64));
}

#[test]
fn a_template_that_never_ends_within_one_instruction_is_given_up() {
    let model = llama_with_words();
    let template = format!("{{% set a = 1 %}}{}{{{{ a }}}}", "{% set a = [a, a] %}".repeat(60));
    fs::write(model.path().join("chat_template.jinja"), template).unwrap();
    let mut command = shardwise("generate --chat --prompt w1 --model");
    assert_refused(command.arg(model.path()), "the chat template does too much work");
}
