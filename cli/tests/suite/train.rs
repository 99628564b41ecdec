//! `shardwise train`

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};

use serde_json::{Value, json};
use tempfile::tempdir;

use crate::{assert_refused, cases, llama_with_words, printed, report, shardwise};

const TRAIN: &str =
    "train --model models/llama --data train.json --batch 5 --seq-len 11 --lr 0.003";

fn train(line: &str, checkpoint: &Path) -> Command {
    let mut command = shardwise(&format!("{TRAIN} {line}"));
    command.arg("--checkpoint").arg(checkpoint);
    command
}

/// The run's losses and norms must be PyTorch's from where it resumed up to step 8.
#[track_caller]
fn assert_ends_as_reference(report: &Value) {
    let lines = fs::read_to_string(cases().join("train.jsonl")).unwrap();
    let reference: Value = serde_json::from_str(lines.lines().next().unwrap()).unwrap();
    let done = report["resumed_from"].as_u64().unwrap() as usize;
    for key in ["losses", "grad_norms"] {
        let [got, wanted] = [report, &reference].map(|all| all[key].as_array().unwrap());
        let gap = |(a, b): (&Value, &Value)| (a.as_f64().unwrap() - b.as_f64().unwrap()).abs();
        assert_eq!(done + got.len(), 8);
        assert!(got.iter().zip(&wanted[done..]).map(gap).all(|gap| gap < 1e-3), "{report}");
    }
}

#[test]
fn a_run_reports_resumes_on_another_mesh_and_exports() {
    let folder = tempdir().unwrap();
    let (summary, progress) = printed(&mut train("--mesh fsdp=2,tp=2 --steps 4", folder.path()));
    assert!(summary.starts_with("loss 5.3367 at step 1, 5.4860 at step 4\n"), "{summary}");
    assert!(progress.contains("step 4/4  loss 5.4860") && progress.ends_with("saved step 4\n"));

    let export = folder.path().join("tuned model");
    let resumed =
        report(train("--mesh tp=3 --steps 8", folder.path()).arg("--export").arg(&export));
    assert_ends_as_reference(&resumed);
    assert_eq!(resumed["resumed_from"], 4);
    for figure in ["/peak_bytes", "/train_tokens_per_s", "/collectives_per_step/all_reduce"] {
        assert!(resumed.pointer(figure).unwrap().as_f64().unwrap() > 0.0, "{figure}");
    }
    let generated =
        report(shardwise("generate --tokens 1,2 --max-new-tokens 2 --model").arg(export));
    assert_eq!(generated["tokens"].as_array().unwrap().len(), 2);
}

#[test]
fn a_resume_may_change_what_is_recomputed_and_which_axes_cut_the_state() {
    let folder = tempdir().unwrap();
    report(&mut train("--mesh dp=2,cp=2 --steps 3", folder.path()));
    report(&mut train("--mesh fsdp=2,cp=3 --steps 5 --recompute full", folder.path()));
    let last = report(&mut train("--mesh tp=2 --steps 8 --recompute selective", folder.path()));
    assert_eq!(last["resumed_from"], 5);
    assert_ends_as_reference(&last);
}

#[test]
fn a_run_that_is_interrupted_or_killed_resumes() {
    for (signal, status) in [("INT", Some(130)), ("KILL", None)] {
        let folder = tempdir().unwrap();
        let mut first = train("--mesh fsdp=2,tp=2 --save-every 1", folder.path());
        let mut child = first.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(child.stderr.take().unwrap()).lines().map(Result::unwrap);
        lines.find(|line| line == "saved step 1").unwrap();
        printed(Command::new("sh").arg("-c").arg(format!("kill -{signal} {}", child.id())));
        assert_eq!(child.wait().unwrap().code(), status);

        let resumed = report(&mut train("--mesh dp=2 --steps 16", folder.path()));
        assert!((1..16).contains(&resumed["resumed_from"].as_u64().unwrap()), "{resumed}");
        let unbroken = report(&mut shardwise(TRAIN));
        let last = |report: &Value| report["losses"].as_array().unwrap().last().unwrap().as_f64();
        assert!((last(&resumed).unwrap() - last(&unbroken).unwrap()).abs() < 1e-3);
    }
}

#[test]
fn text_from_windows_trains_as_its_ids_do_and_the_tokenizer_is_exported() {
    let model = llama_with_words();
    let losses = |name: &str, bytes: Vec<u8>| {
        fs::write(model.path().join(name), bytes).unwrap();
        let line = format!("train --model . --data {name} --batch 1 --seq-len 2");
        let line = line + " --export tuned --overwrite";
        report(shardwise(&line).current_dir(&model))["losses"].clone()
    };
    let text = "\u{feff}w1 w2 w3 w4 w5 w6 \r\n".encode_utf16().flat_map(u16::to_le_bytes);
    assert_eq!(losses("notes.txt", text.collect()), losses("ids.json", "[1,2,3,4,5,6]".into()));
    assert!(model.path().join("tuned/tokenizer.json").is_file());
}

#[test]
fn the_class_of_gpt2_splits_text_as_it_does_in_transformers() {
    let model = llama_with_words();
    let write = |name: &str, text: String| fs::write(model.path().join(name), text).unwrap();
    let tokenizer = json!({
        "model": {"type": "BPE", "vocab": {"1": 1, "2": 2, "12": 3, "a": 4}, "merges": ["1 2"]},
        "pre_tokenizer": {"type": "Digits", "individual_digits": true},
    });
    write("tokenizer.json", tokenizer.to_string());
    let losses = |name: &str, text: &str| {
        write(name, text.into());
        let line = format!("train --model . --data {name} --batch 1 --seq-len 2");
        report(shardwise(&line).current_dir(&model))["losses"].clone()
    };
    assert_eq!(losses("notes.txt", "12a12"), losses("ids.json", "[1,2,4]"));
    write("tokenizer_config.json", json!({"tokenizer_class": "GPT2Tokenizer"}).to_string());
    assert_eq!(losses("notes.txt", "12a12"), losses("ids.json", "[3,4,3]"));
}

#[test]
fn what_cannot_be_trained_is_refused_in_one_line() {
    let refusals = [
        ("--steps 17", "too little data"),
        ("--mesh sp=2", "\"sp\""),
        ("--mesh ep=2", "has none"),
        ("--dtype i64", "i64"),
        ("--weight-decay -1", "weight decay"),
        ("--min-lr 0", "--schedule cosine"),
        ("--save-every 2", "--checkpoint"),
    ];
    for (line, cause) in refusals {
        assert_refused(&mut shardwise(&format!("{TRAIN} {line}")), cause);
    }
    assert_refused(&mut shardwise("train --model models/llama --data absent.txt"), "absent.txt");
    assert_refused(&mut shardwise("train --model models/llama --data README.md"), "tokenizer.json");
}

#[cfg(feature = "mpi")]
#[test]
fn processes_save_what_other_processes_resume() {
    let folder = tempdir().unwrap();
    let under_mpirun = |ranks: &str, line: &str| {
        let (mut mpirun, rank) = (Command::new("mpirun"), train(line, folder.path()));
        mpirun.args(["--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", ranks]);
        mpirun.args(["--mca", "btl", "self,vader", "--mca", "pml", "ob1"]);
        report(mpirun.arg(rank.get_program()).args(rank.get_args()).current_dir(cases()))
    };
    under_mpirun("4", "--mesh fsdp=2,tp=2 --steps 4");
    let resumed = under_mpirun("3", "--mesh tp=3 --steps 8");
    assert_eq!(resumed["resumed_from"], 4);
    assert_ends_as_reference(&resumed);
}

#[test]
fn a_trace_is_checked_before_the_work_and_written_after_a_failure() {
    let (folder, line) =
        (tempfile::tempdir().unwrap(), "train --model models/llama --data train.json");
    let train = |trace: &str| {
        let mut command = shardwise(&format!("{line} --mesh tp=2 --seq-len 5 --steps 1 --lr 1e39"));
        command.arg("--trace").arg(folder.path().join(trace));
        command
    };
    assert_refused(&mut train("absent/trace.json"), "absent/trace.json");
    assert!(!train("trace.json").output().unwrap().status.success());
    let trace = std::fs::read(folder.path().join("trace.json")).unwrap();
    let trace: serde_json::Value = serde_json::from_slice(&trace).unwrap();
    let events = trace["traceEvents"].as_array().unwrap();
    assert!(events.iter().any(|event| event["tid"] == 1 && event["cat"] == "collective"));
    assert_refused(&mut shardwise("doctor --trace trace.json"), "commands that start ranks");
}
