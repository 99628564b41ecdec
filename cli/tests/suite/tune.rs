//! `train` on records, and with an adapter.

use std::fs;

use serde_json::{Value, json};

use crate::{assert_refused, llama_with_words, printed, report, shardwise};

const TEMPLATE: &str = "{% for m in messages %}{{ {'user': 'w1', 'assistant': 'w2'}[m.role] }} {{ m.content }} w3 {% endfor %}{% if add_generation_prompt %}w2{% endif %}";

#[test]
fn an_adapter_learns_a_chat_and_generate_gives_the_answer() {
    let model = llama_with_words();
    let turn = |role, content| json!({"role": role, "content": content});
    let records = [("w10", "w20 w21"), ("w11", "w30 w31")].map(
        |(asked, answer)| json!({"messages": [turn("user", asked), turn("assistant", answer)]}),
    );
    fs::write(model.path().join("chat.jsonl"), format!("{}\n{}\n", records[0], records[1]))
        .unwrap();
    fs::write(model.path().join("chat_template.jinja"), TEMPLATE).unwrap();
    let run = |line: &str| {
        let mut command = shardwise(line);
        command.current_dir(&model);
        command
    };
    let train = "train --model . --data chat.jsonl --eval-data chat.jsonl --eval-every 25 --lr 0.03 --epochs 40 --shuffle \
                 --lora-rank 4 --mesh tp=2 --checkpoint saved --log log.jsonl";
    let (_, steps) = printed(&mut run(&format!("{train} --steps 30 --export adapter")));
    assert!(steps.contains("step 30/30  loss") && steps.contains("after step 25"), "{steps}");
    let end = report(&mut run(&format!("{train} --merge --export whole")));
    assert_eq!((&end["resumed_from"], &end["eval_steps"]), (&json!(30), &json!([40])));

    let log = fs::read_to_string(model.path().join("log.jsonl")).unwrap();
    let log = Vec::from_iter(log.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()));
    assert_eq!(
        (log.len(), &log[41]["loss"], &log[42]["eval_loss"]),
        (43, &end["losses"][9], &end["eval_losses"][0])
    );
    for model in ["--model . --adapter adapter", "--model whole"] {
        let line = format!("generate {model} --chat --prompt w11 --max-new-tokens 2");
        assert_eq!(printed(&mut run(&line)).0, " w30 w31\n");
    }
    assert_refused(&mut run("generate --model adapter --tokens 1"), "give it as --adapter");

    // An export in place replaces the adapter alone, and no model goes beside one.
    let (again, kept) = (
        "train --model . --data chat.jsonl --adapter adapter --export adapter",
        model.path().join("adapter/tokenizer.json"),
    );
    fs::write(&kept, "{}").unwrap();
    report(&mut run(&format!("{again} --log logs/again.jsonl")));
    assert!(kept.exists() && model.path().join("logs/again.jsonl").exists());
    assert_refused(&mut run(&format!("{again} --merge --overwrite")), "holds an adapter");
}

#[test]
fn what_cannot_be_done_is_refused_before_the_first_step() {
    let train =
        |line: &str| shardwise(&format!("train --model models/deep --data data/ids.jsonl {line}"));
    for (line, cause) in [
        ("--merge", "--lora-rank"),
        ("--adapter adapters/deep --lora-rank 2", "cannot be used with"),
        ("--adapter adapters/qwen3 --model models/llama", "lora_A"),
        ("--lora-targets q_proj,w9", "\"w9\" names no linear layer"),
        ("--lora-rank 0", "rank is from 1"),
        ("--steps 12", "enough for 11 steps; for more, go through them more often (--epochs)"),
        ("--epochs 0", "at least one epoch"),
        ("--eval-every 2", "--eval-data"),
        ("--eval-data batch.jsonl", "batch.jsonl, line 1: a record needs"),
        ("--log data/ids.jsonl", "--log names the file of --data"),
        ("--log tune.jsonl", "no log"),
        ("--router-loss 0.1", "this one has none"),
    ] {
        let mut command = if line.contains("--model") {
            shardwise(&format!("train --data data/ids.jsonl {line}"))
        } else {
            train(line)
        };
        assert_refused(&mut command, cause);
    }
}
