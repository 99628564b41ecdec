//! Ctrl-C, SIGTERM and SIGHUP. The first signal stops a running job, at once or when it has saved its
//! work. With no job to stop, or a second time, a signal ends the process.

use std::sync::{LazyLock, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};
use std::{mem, process, ptr, thread};

use shardwise::{Abort, Error, ErrorKind, Result};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGXFSZ};
use signal_hook::iterator::Signals;

use crate::output;

/// `timeout` and some launchers signal a process and then its group, which counts as once.
const ECHO: Duration = Duration::from_millis(20);

/// What the next signal does.
#[derive(Clone, Copy, PartialEq)]
enum Response {
    Exit,
    Abort,
    Stop,
}

static RESPONSE: Mutex<Response> = Mutex::new(Response::Exit);
static FIRST: OnceLock<(i32, Instant)> = OnceLock::new();
static ABORT: LazyLock<Abort> = LazyLock::new(Abort::new);

/// What a signal sets in place of aborting the job, after [`defer`].
pub static STOP: LazyLock<Abort> = LazyLock::new(Abort::new);

fn response() -> MutexGuard<'static, Response> {
    RESPONSE.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn install() -> Result<()> {
    let listen = |mut signals: Signals| {
        thread::Builder::new().spawn(move || signals.forever().for_each(respond)).map(drop)
    };
    let hangup = (!is_ignored(SIGHUP)).then_some(SIGHUP);
    (Signals::new([SIGINT, SIGTERM, SIGXFSZ].into_iter().chain(hangup)).and_then(listen))
        .map_err(|cause| Error::new(ErrorKind::Backend, format!("can't handle signals: {cause}")))
}

/// As under `nohup`.
fn is_ignored(signal: i32) -> bool {
    // SAFETY: zeros are a valid `sigaction`, and with no new action the call only reads the old one.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(signal, ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}

fn respond(signal: i32) {
    // The write that passed the limit on a file's size fails, and is reported with its path.
    if signal == SIGXFSZ {
        return;
    }
    if FIRST.set((signal, Instant::now())).is_err() {
        if FIRST.get().is_some_and(|(_, first)| first.elapsed() < ECHO) {
            return;
        }
        process::exit(status_after(signal).into());
    }
    let response = *response();
    match response {
        Response::Exit => process::exit(status_after(signal).into()),
        Response::Abort => ABORT.abort("interrupted"),
        Response::Stop => {
            STOP.abort("interrupted");
            // A full pipe must not keep this thread from the second signal.
            let _ = thread::Builder::new().spawn(|| {
                output::note("saving at the end of this step; a second signal exits at once");
            });
        }
    }
}

/// Runs `job`, which is to stop when the handle that it is given is aborted.
pub fn guarding<T>(job: impl FnOnce(&Abort) -> T) -> T {
    *response() = Response::Abort;
    let result = job(&ABORT);
    *response() = Response::Exit;
    result
}

/// From now on the running job has work to lose, and looks at [`STOP`].
pub fn defer() {
    *response() = Response::Stop;
}

/// The exit status for the signal that came, if one did.
pub fn status() -> Option<u8> {
    FIRST.get().map(|&(signal, _)| status_after(signal))
}

/// As shells report a process that the signal ended.
fn status_after(signal: i32) -> u8 {
    128 + signal as u8
}
