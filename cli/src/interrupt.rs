//! Ctrl-C stops a running job through its abort handle. With no job to stop, or a second time, it
//! ends the process.

use std::process;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use shardwise::{Abort, Error, ErrorKind, Result};

/// The exit status that shells give a process that SIGINT ended.
pub const STATUS: u8 = 130;

static ABORT: LazyLock<Abort> = LazyLock::new(Abort::new);
static JOB_RUNS: AtomicBool = AtomicBool::new(false);

pub fn install() -> Result<()> {
    let handler = || match JOB_RUNS.swap(false, SeqCst) {
        true => ABORT.abort("interrupted"),
        false => process::exit(STATUS.into()),
    };
    ctrlc::set_handler(handler)
        .map_err(|cause| Error::new(ErrorKind::Backend, format!("can't handle Ctrl-C: {cause}")))
}

/// Runs `job`, which is to stop when the handle that it is given is aborted.
pub fn guarding<T>(job: impl FnOnce(&Abort) -> T) -> T {
    JOB_RUNS.store(true, SeqCst);
    let result = job(&ABORT);
    JOB_RUNS.store(false, SeqCst);
    result
}

/// Whether Ctrl-C stopped a job.
pub fn happened() -> bool {
    ABORT.is_aborted()
}
