//! Ranks that disagree, die or freeze. None may hang the others or give them a wrong number.
//!
//! `scenarios` has the faults that every backend must report alike. `.ci/hosts` runs the tests
//! that need MPI, a launcher or the stand-in for NCCL.

#[cfg(any(feature = "cuda", feature = "mpi"))]
#[path = "../../mesh/tests/suite/body.rs"]
mod body;
mod join;
#[cfg(feature = "cuda")]
mod launchers;
mod logging;
#[cfg(feature = "mpi")]
mod mpi;
#[cfg(feature = "cuda")]
mod nccl;
#[cfg(feature = "cuda")]
mod nccl_processes;
#[cfg(feature = "cuda")]
mod nccl_stand_in;
#[cfg(any(feature = "cuda", feature = "mpi"))]
mod processes;
mod scenarios;
mod soak;
mod threads;

use std::env;
use std::process::{Command, Output};
use std::thread;

use shardwise_tensor::{Error, ErrorKind, Result};

#[track_caller]
fn assert_fails<T>(result: Result<T>, kind: ErrorKind, words: &str) -> Error {
    let Err(error) = result else { panic!("expected an error that says {words:?}") };
    assert!(error.kind() == kind && error.message().contains(words), "{error:?}");
    error
}

/// Runs the calling test again in a process of its own, and returns that process's output. In that
/// process it returns `None`.
fn in_own_process(variables: &[(&str, &str)]) -> Option<Output> {
    const MARK: &str = "SHARDWISE_TEST_IS_ALONE";
    if env::var_os(MARK).is_some() {
        return None;
    }
    let mut command = Command::new(env::current_exe().unwrap());
    command.args([
        thread::current().name().unwrap(),
        "--exact",
        "--nocapture",
        "--include-ignored",
    ]);
    Some(command.env(MARK, "1").envs(variables.iter().copied()).output().unwrap())
}

/// Runs `test` where no other test's threads, memory or environment can disturb it.
fn alone(variables: &[(&str, &str)], test: impl FnOnce()) {
    let Some(output) = in_own_process(variables) else { return test() };
    let [out, err] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success() && out.contains("1 passed"), "{out}{err}");
}
