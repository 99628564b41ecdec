//! The command gives the reference answers on MPI and on NCCL. `.ci/hosts` runs these tests.

use std::fs;
use std::net::TcpListener;
use std::ops::Range;
use std::path::Path;
use std::process::Command;

use itertools::Itertools;
use serde_json::Value;

const CASES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/cases");
const TWO_HOSTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/hosts/two-hosts");
const TWO_AGENTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/hosts/two-agents");
const NCCL: &str = "--device cuda --backend nccl";

fn mpirun(ranks: &str) -> Vec<&str> {
    let mpirun = "mpirun --allow-run-as-root --oversubscribe --bind-to none \
                  --mca btl self,vader --mca pml ob1 -n";
    mpirun.split_whitespace().chain([ranks]).collect()
}

/// The cases of `file` for these models.
fn cases(file: &str, models: &[&str]) -> Vec<Value> {
    let text = fs::read_to_string(format!("{CASES}/{file}")).unwrap();
    let all = text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()).collect_vec();
    let of = |name| all.iter().find(|case| case["model"] == format!("models/{name}")).unwrap();
    models.iter().map(of).cloned().collect()
}

/// A job on the model of `case`, which `launcher` starts. If it hangs, it is ended.
fn shardwise(launcher: &[&str], arguments: &str, case: &Value) -> Command {
    let mut command = Command::new("timeout");
    command.args(["--kill-after=5", "200"]).args(launcher).arg(env!("CARGO_BIN_EXE_shardwise"));
    command.args(arguments.split_whitespace()).args(["--dtype", "f32", "--json", "--model"]);
    command.arg(case["model"].as_str().unwrap()).current_dir(CASES);
    command.env("SHARDWISE_NO_SAVE", "1").env("SHARDWISE_TOKEN", "a-token-for-tests");
    command
}

/// What the job prints, which must be one report however many processes it has.
fn report(mut command: Command) -> Value {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}\n{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

#[track_caller]
fn assert_close(report: &Value, case: &Value, key: &str) {
    let [found, expected] = [report, case].map(|of| of[key].as_array().unwrap());
    for (a, b) in found.iter().zip_eq(expected) {
        let (a, b) = (a.as_f64().unwrap(), b.as_f64().unwrap());
        assert!((a - b).abs() <= 1e-3 * b.abs().max(1.), "{key} of {}: {report}", case["model"]);
    }
}

fn generates(launcher: &[&str], options: &str, models: &[&str]) {
    for case in cases("generate.jsonl", models) {
        let prompt = case["prompt_tokens"].as_array().unwrap().iter().join(",");
        let count = case["tokens"].as_array().unwrap().len();
        let arguments = format!("generate {options} --tokens {prompt} --max-new-tokens {count}");
        let report = report(shardwise(launcher, &arguments, &case));
        assert_eq!(report["tokens"], case["tokens"], "{} with {options}", case["model"]);
        assert_close(&report, &case, "logprobs");
    }
}

/// Runs these `steps`. With a `checkpoint`, an earlier run has made those before them.
fn trains(
    launcher: &[&str],
    options: &str,
    model: &str,
    steps: Range<usize>,
    checkpoint: Option<&Path>,
) {
    let mut case = cases("train.jsonl", &[model]).remove(0);
    let [data, batch, length, rate] = ["data", "batch", "seq_len", "lr"].map(|key| &case[key]);
    let arguments = format!(
        "train {options} --data {} --steps {} --batch {batch} --seq-len {length} --lr {rate}",
        data.as_str().unwrap(),
        steps.end
    );
    let mut command = shardwise(launcher, &arguments, &case);
    command.args(checkpoint.into_iter().flat_map(|folder| [Path::new("--checkpoint"), folder]));
    let report = report(command);
    for key in ["losses", "grad_norms"] {
        case[key] = case[key].as_array().unwrap()[steps.clone()].into();
        assert_close(&report, &case, key);
    }
}

#[test]
#[ignore = "needs mpirun, and root for network namespaces"]
fn mpi_generates_the_reference_tokens_across_two_hosts() {
    generates(&[TWO_HOSTS], "--mesh tp=2", &["llama", "mixtral"]);
}

#[test]
#[ignore = "needs mpirun"]
fn mpi_trains_to_the_reference_losses() {
    trains(&mpirun("4"), "--mesh fsdp=2,tp=2", "llama", 0..8, None);
    trains(&mpirun("3"), "--mesh ep=3", "mixtral", 0..8, None);
}

#[test]
#[ignore = "needs tests/gpu/stand-in"]
fn nccl_generates_the_reference_tokens_on_two_and_three_gpus() {
    for ranks in [2, 3] {
        let models = ["llama", "llama3", "qwen2", "gpt2", "mixtral"];
        generates(&[], &format!("{NCCL} --mesh tp={ranks}"), &models);
    }
}

#[test]
#[ignore = "needs tests/gpu/stand-in, mpirun, and root for network namespaces"]
fn nccl_generates_the_reference_tokens_across_two_hosts() {
    generates(&[TWO_HOSTS], &format!("{NCCL} --mesh tp=2"), &["llama"]);
}

#[test]
#[ignore = "needs tests/gpu/stand-in"]
fn nccl_trains_to_the_reference_losses_with_a_thread_for_each_gpu() {
    trains(&[], &format!("{NCCL} --mesh dp=2,cp=2"), "gpt2", 0..2, None);
    trains(&[], &format!("{NCCL} --mesh ep=3"), "mixtral", 0..2, None);
    for lock in ["STANDIN_LOCK=context", "STANDIN_LOCK=process"] {
        trains(&["env", lock], &format!("{NCCL} --mesh fsdp=2,tp=2"), "llama", 0..3, None);
    }
}

#[test]
#[ignore = "needs tests/gpu/stand-in and mpirun"]
fn nccl_processes_train_and_save_what_mpi_resumes() {
    let folder = tempfile::tempdir().unwrap();
    let checkpoint = Some(folder.path());
    trains(&mpirun("4"), &format!("{NCCL} --mesh fsdp=2,tp=2"), "llama", 0..3, checkpoint);
    trains(&mpirun("3"), "--mesh tp=3", "llama", 3..8, checkpoint);
}

/// On rank 0's host its name may stand for a loopback address, as `127.1` does.
#[test]
#[ignore = "needs tests/gpu/stand-in, mpirun, and root for network namespaces"]
fn nccl_generates_on_two_hosts_that_listen_only_towards_each_other() {
    for name in ["10.0.0.1", "127.1"] {
        let rename =
            format!(r#"[ "$OMPI_COMM_WORLD_RANK" = 1 ] || MASTER_ADDR={name}; exec "$0" "$@""#);
        let arguments = format!("generate {NCCL} --mesh tp=2 --tokens 1 --max-new-tokens 1");
        let case = cases("generate.jsonl", &["llama"]).remove(0);
        let mut command = shardwise(&[TWO_HOSTS, "sh", "-c", &rename], &arguments, &case);
        let output = command.env("SHARDWISE_LOG", "debug").output().unwrap();
        let log = String::from_utf8_lossy(&output.stderr);
        let listened = ["10.0.0.1:", "10.0.0.2:"].iter().all(|address| log.contains(address));
        assert!(output.status.success() && listened, "{log}");
    }
}

#[test]
#[ignore = "needs tests/gpu/stand-in and torchrun"]
fn two_agents_survive_three_restarts_with_uneven_exits() {
    let folder = tempfile::tempdir().unwrap();
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port().to_string();
    let launcher = [TWO_AGENTS, folder.path().to_str().unwrap(), &port];
    let checkpoint = folder.path().join("checkpoint");
    trains(&launcher, &format!("{NCCL} --mesh tp=2"), "llama", 6..8, Some(&checkpoint));
    let counts = ["counts-0", "counts-1"].map(|name| fs::read_to_string(folder.path().join(name)));
    let [first, second] = counts.map(Result::unwrap);
    assert!(first.lines().count() == 4 && first != second, "{first:?} and {second:?}");
}
