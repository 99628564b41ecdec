//! The tuned kernels as a user meets them. These tests need `tests/gpu/stand-in`.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use itertools::Itertools;
use serde_json::Value;
use tempfile::TempDir;

use crate::{assert_refused, printed, report, shardwise};

const GENERATE: &str =
    "generate --device cuda --dtype bf16 --model models/window --tokens 1,2,3 --stop-tokens=";

/// A machine that has compiled the kernels, and tried none of them.
struct Machine(TempDir);

impl Machine {
    fn new() -> Self {
        let (folder, usual) =
            (tempfile::tempdir().unwrap(), std::env::var_os("SHARDWISE_CACHE_DIR"));
        let kernels = PathBuf::from(usual.expect("not on the stand-in")).join("kernels");
        fs::create_dir_all(&kernels).unwrap();
        std::os::unix::fs::symlink(kernels, folder.path().join("kernels")).unwrap();
        Self(folder)
    }

    fn command(&self, line: &str) -> Command {
        let mut command = shardwise(line);
        command.env("SHARDWISE_CACHE_DIR", self.0.path()).env("STANDIN_DEVICES", "1");
        command
    }

    /// The log probabilities of a generation, what it said, and the kernels that it used.
    fn generate(&self, variables: &[(&str, &str)]) -> (Vec<f64>, String, Vec<String>) {
        let witness = self.0.path().join("witness");
        fs::write(&witness, "").unwrap();
        let mut command = self.command(&format!("{GENERATE} --max-new-tokens 3 --json"));
        let (stdout, stderr) =
            printed(command.envs(variables.to_vec()).env("STANDIN_WITNESS", &witness));
        let logprobs = serde_json::from_str::<Value>(&stdout).unwrap()["logprobs"].take();
        let kernels = fs::read_to_string(witness).unwrap().lines().map_into().collect();
        (serde_json::from_value(logprobs).unwrap(), stderr, kernels)
    }
}

fn has(kernels: &[String], name: &str) -> bool {
    kernels.iter().any(|kernel| kernel == name)
}

#[test]
#[ignore = "needs the stand-in"]
fn a_kernel_is_tried_once_and_then_runs_without_its_twin() {
    let machine = Machine::new();
    let (first, said, kernels) = machine.generate(&[]);
    assert!(has(&kernels, "tuned_attend_split") && has(&kernels, "attend_few") && said.is_empty());
    let (again, _, kernels) = machine.generate(&[]);
    assert!(has(&kernels, "tuned_attend_split") && !has(&kernels, "attend_few"), "{kernels:?}");
    assert_eq!(first, again);
}

#[test]
#[ignore = "needs the stand-in"]
fn a_kernel_that_differs_gives_way_to_its_twin_with_a_warning() {
    let machine = Machine::new();
    let (plain, _, kernels) = machine.generate(&[("SHARDWISE_KERNELS", "plain")]);
    assert!(kernels.iter().all(|kernel| !kernel.starts_with("tuned_")), "{kernels:?}");
    // What a sound card has shown says nothing of another model.
    machine.generate(&[]);
    for is_tried in [true, false] {
        let (got, said, kernels) = machine.generate(&[("STANDIN_BROKEN", "tuned_attend_split")]);
        assert!(got.iter().zip(&plain).all(|(a, b)| (a - b).abs() < 0.05), "{got:?} and {plain:?}");
        assert!(
            said.starts_with("warning: on cuda:0 the tuned bf16 kernel attend_split_64"),
            "{said}"
        );
        assert_eq!(said.lines().count(), 1, "{said}");
        assert_eq!(has(&kernels, "tuned_attend_split"), is_tried);
        assert!(has(&kernels, "attend_few") && has(&kernels, "tuned_binary"));
    }
}

#[test]
#[ignore = "needs the stand-in"]
fn doctor_names_each_kernel_that_differs() {
    let machine = Machine::new();
    let sound = &report(&mut machine.command("doctor --device cuda"))["tuned_kernels"][0];
    assert!(sound["compared"].as_u64() > Some(50) && sound["differing"] == Value::Array(vec![]));

    let mut doctor = machine.command("doctor --device cuda --json");
    let output = doctor.env("STANDIN_BROKEN", "tuned_attend_key_grad").output().unwrap();
    let found: Value = serde_json::from_slice(&output.stdout).unwrap();
    let differing = found["tuned_kernels"][0]["differing"].as_array().unwrap();
    let names = differing.iter().map(|kernel| kernel["kernel"].as_str().unwrap()).dedup();
    assert_eq!(names.collect_vec(), ["attend_grad_64", "attend_grad_128"]);
    assert!(
        String::from_utf8(output.stderr)
            .unwrap()
            .contains("bf16 attend_grad_64, f16 attend_grad_64")
    );
    assert_eq!(output.status.code(), Some(1));
}

#[test]
#[ignore = "needs the stand-in"]
fn a_setting_that_names_no_kind_of_kernel_is_refused() {
    let cause = "SHARDWISE_KERNELS is \"plian\", not plain or tuned";
    assert_refused(Machine::new().command(GENERATE).env("SHARDWISE_KERNELS", "plian"), cause);
}

/// The work that a command queues for each step, which ends with the reads after `last_kernel`.
fn steps(line: &str, last_kernel: &str) -> Vec<String> {
    let (machine, ledger) = (Machine::new(), tempfile::NamedTempFile::new().unwrap());
    printed(machine.command(line).env("STANDIN_LEDGER", ledger.path()));
    let ledger = fs::read_to_string(ledger).unwrap();
    ledger.split(&format!("\n{last_kernel} ")).map_into().collect()
}

#[test]
#[ignore = "needs the stand-in"]
fn later_steps_repeat_the_same_launches_with_the_same_numbers() {
    let tokens = steps(
        &format!("{GENERATE} --temperature 1 --top-p 0.5 --eager --max-new-tokens 12"),
        "sample",
    );
    assert!(tokens.len() == 13 && tokens[2..12].iter().all_equal(), "{tokens:#?}");

    let train = "train --device cuda --compute-dtype bf16 --model models/llama --data train.json \
                 --batch 2 --seq-len 20 --steps 6 --eager";
    let updates = steps(train, "tuned_adamw");
    let last = &updates[updates.len() - 5..updates.len() - 1];
    assert!(last.iter().all_equal() && last[0].contains("tuned_attend_key_grad"), "{last:#?}");
}

#[test]
#[ignore = "needs the stand-in"]
fn steps_with_a_repetition_penalty_repeat_the_same_launches() {
    let (folder, model) = (
        tempfile::tempdir().unwrap(),
        concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/cases/models/window"),
    );
    for file in ["config.json", "model.safetensors"] {
        fs::copy(format!("{model}/{file}"), folder.path().join(file)).unwrap();
    }
    fs::write(folder.path().join("generation_config.json"), r#"{"repetition_penalty": 1.3}"#)
        .unwrap();
    let plain = format!("{GENERATE} --eager --max-new-tokens 12");
    let tokens = steps(&plain.replace("models/window", folder.path().to_str().unwrap()), "sample");
    assert!(tokens.len() == 13 && tokens[2..12].iter().all_equal(), "{tokens:#?}");
    assert_ne!(tokens[2], steps(&plain, "sample")[2]);
}

#[test]
#[ignore = "needs the stand-in"]
fn a_replay_asks_for_one_graph_and_for_copies() {
    let train = "train --device cuda --compute-dtype bf16 --model models/llama --data train.json \
                 --batch 2 --seq-len 20 --steps 8";
    for line in [&format!("{GENERATE} --temperature 1 --max-new-tokens 12"), train] {
        // A ledger has no values, so the trials have to come first.
        let (machine, ledger) = (Machine::new(), tempfile::NamedTempFile::new().unwrap());
        printed(&mut machine.command(line));
        printed(machine.command(line).env("STANDIN_LEDGER", ledger.path()));
        let ledger = fs::read_to_string(ledger).unwrap();
        let steps = ledger.split("\ngraph ").collect_vec();
        let asked = steps[steps.len() - 2].lines().skip(1).filter(|line| !line.starts_with(' '));
        let asked = asked.filter_map(|line| line.split(' ').next()).counts();
        assert!(steps.len() > 4 && asked.values().sum::<usize>() < 30, "{asked:?}");
        assert!(
            asked
                .keys()
                .all(|name| ["allocate", "upload", "memcpy", "download", "cast"].contains(name)),
            "{asked:?}"
        );
    }
}

#[test]
#[ignore = "needs the stand-in"]
fn graphs_and_merged_calls_that_fail_give_way_with_a_warning() {
    let run = |broken| {
        let machine = Machine::new();
        let mut command = machine.command(&format!("{GENERATE} --max-new-tokens 8 --json"));
        let (stdout, stderr) = printed(command.env("STANDIN_BROKEN", broken));
        let report: Value = serde_json::from_str(&stdout).unwrap();
        assert_eq!(report["compiled"], true);
        (report["tokens"].clone(), stderr)
    };
    let (wanted, said) = run("");
    assert_eq!(said, "");
    for (broken, way) in
        [("graph", "graphs"), ("capture", "graphs"), ("rope_pair", "merged bf16 calls")]
    {
        let (got, said) = run(broken);
        assert!(
            said.starts_with(&format!("warning: on cuda:0 {way} give way to plain launches")),
            "{said}"
        );
        assert_eq!((&got, said.lines().count()), (&wanted, 1), "{said}");
    }
}
