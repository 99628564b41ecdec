//! `shardwise doctor`, with any GPUs hidden.

use std::process::Command;

use serde_json::{Value, json};

use crate::{printed, report, shardwise};

fn doctor(options: &str) -> Command {
    let mut command = shardwise(&format!("doctor {options}"));
    command.env("CUDA_VISIBLE_DEVICES", "").env("STANDIN_DEVICES", "0");
    command
}

/// Why no GPU can be used.
fn problem(report: &Value) -> &str {
    let cuda = &report["cuda"];
    cuda.get("devices").unwrap_or(cuda)["problem"].as_str().unwrap()
}

#[test]
fn a_machine_with_no_gpu_is_described() {
    let found = report(&mut doctor(""));
    let has = |name| found["backends"].as_array().unwrap().contains(&json!(name));
    assert_eq!(
        ["threads", "nccl", "mpi"].map(has),
        [true, cfg!(feature = "cuda"), cfg!(feature = "mpi")]
    );
    assert!(found["launcher"].is_null() && found["trial"].is_null(), "{found}");
    assert!(printed(&mut doctor("")).0.contains(problem(&found)));
}

#[test]
fn asking_for_a_missing_gpu_gives_the_report_and_then_one_line() {
    let output = doctor("--device cuda --json").output().unwrap();
    let found: Value = serde_json::from_slice(&output.stdout).unwrap();
    let cause = found["trial"]["problem"].as_str().unwrap();
    assert!(["driver", "no GPU", "`cuda` feature"].iter().any(|words| cause.contains(words)));
    assert_eq!(String::from_utf8(output.stderr).unwrap(), format!("error: {cause}\n"));
    assert_eq!(output.status.code(), Some(1));
}

#[test]
fn a_backend_that_is_named_is_tried() {
    let trial = json!({"device": "cpu", "backend": "threads", "ranks": 1});
    assert_eq!(report(&mut doctor("--backend threads"))["trial"], trial);
}

#[test]
fn rank_0_reports_the_launcher_and_a_malformed_variable_is_named() {
    let as_rank = |rank| {
        let mut command = doctor("");
        command.envs([("RANK", rank), ("WORLD_SIZE", "2")]);
        command
    };
    let launcher = &report(&mut as_rank("0"))["launcher"];
    assert_eq!((&launcher["kind"], &launcher["size"]), (&json!("torchrun"), &json!(2)));
    assert_eq!(printed(&mut as_rank("1")).0, "");
    assert!(printed(&mut as_rank("two")).0.contains("RANK is \"two\""));
}
