//! MPI's life in this process, which may span several launches.
//!
//! One thread starts MPI, keeps messages moving while the rank computes, and ends MPI when the
//! process exits. Starting can block for ever, which is why no caller's thread does it.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Once, OnceLock, TryLockError};
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{fs, io, io::Write};

use shardwise_tensor::{Result, ensure, usage};

use super::calls::Library;
use super::traffic::{STAGES, Traffic};
use crate::launcher::variable;
use crate::members::{fingerprint, name_ranks};
use crate::monitor::Monitor;
use crate::sync::{lock, no_thread};

/// The longest message, unless `SHARDWISE_MPI_MESSAGE_BYTES` is less.
const MESSAGE_BYTES: usize = 1 << 30;

/// How often the thread looks at MPI while collectives are on their way, and otherwise.
const BUSY: Duration = Duration::from_micros(500);
const QUIET: Duration = Duration::from_millis(5);

/// How long the ranks that abort wait for the one that says why.
const LAST_WORDS: Duration = Duration::from_secs(2);

static STARTED: OnceLock<Result<Place>> = OnceLock::new();
static SESSION: Mutex<Option<Session>> = Mutex::new(None);
static THREAD: Mutex<Option<JoinHandle<()>>> = Mutex::new(None);
static EXITING: AtomicBool = AtomicBool::new(false);

/// This process's place among the others.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub rank: usize,
    /// How many processes run on the same cores, this one included.
    pub neighbours: usize,
    /// How many groups each rank may be the first member of, for the tags that MPI has.
    pub max_groups: usize,
    size: usize,
    message_bytes: usize,
}

struct Session {
    library: Library,
    /// The launch under way. One that ended badly stays, since MPI may still use its buffers.
    traffic: Option<Traffic>,
    /// Why the job must be aborted, and whether this process is the one to say so.
    broken: Option<(String, bool)>,
}

/// Starts MPI, unless an earlier launch has.
pub(super) fn start(monitor: &Arc<Monitor>) -> Result<Place> {
    static START: Once = Once::new();
    START.call_once(|| match thread::Builder::new().name("mpi".into()).spawn(serve) {
        Ok(thread) => *lock(&THREAD) = Some(thread),
        Err(cause) => drop(STARTED.set(Err(no_thread(cause)))),
    });
    let started = || STARTED.get().cloned().transpose();
    let place = monitor.poll_until("every process to start MPI", &[], started)?;
    ensure!(
        place.size == monitor.size(),
        "MPI joined {} of the {} processes that were started; use the mpirun of the library that \
         this program was built with, or `srun --mpi=pmix`",
        place.size,
        monitor.size()
    );
    ensure!(
        monitor.local_ranks().contains(&place.rank),
        "MPI makes this process rank {}, and its launcher does not; use the mpirun of the library \
         that this program was built with",
        place.rank
    );
    Ok(place)
}

/// Begins a launch, and returns once every process has done the same.
pub(super) fn join(monitor: &Arc<Monitor>, place: Place) -> Result<()> {
    match &mut *lock(&SESSION) {
        Some(Session { library, traffic: traffic @ None, .. }) => {
            *traffic = Some(Traffic::new(library, monitor, place.message_bytes)?);
        }
        Some(Session { broken: None, .. }) => {
            return Err(usage!("a launch on MPI is under way in this process already"));
        }
        _ => return Err(usage!("an earlier launch left MPI unusable; restart the job")),
    }
    let open = || Ok(with_traffic(monitor, |t| t.advance().map(|()| t.is_open()))?.then_some(()));
    (monitor.poll_until("every process to launch", &[], open))
        .inspect_err(|error| give_up(error.to_string(), place.rank == 0))
}

/// Runs `work` on the traffic of the launch that `monitor` belongs to, if that is still on.
pub(super) fn with_traffic<T: Default>(
    monitor: &Monitor,
    work: impl FnOnce(&mut Traffic) -> Result<T>,
) -> Result<T> {
    match &mut *lock(&SESSION) {
        Some(Session { traffic: Some(traffic), broken: None, .. })
            if std::ptr::eq(&**traffic.monitor(), monitor) =>
        {
            work(traffic)
        }
        _ => Ok(T::default()),
    }
}

/// Ends the launch, and returns the failure of any process. If some process does not end too, the
/// job is aborted when this one exits.
pub(super) fn leave(monitor: &Monitor, rank: usize) -> Result<()> {
    let is_closed = monitor.close(|| with_traffic(monitor, |traffic| Ok(traffic.is_idle())));
    let staying = is_closed.and_then(|is| (!is).then(|| monitor.stragglers()).transpose());
    let failure = monitor.failure();
    match staying {
        Ok(None) => {
            if let Some(session) = &mut *lock(&SESSION) {
                session.traffic.take().map(Traffic::close).transpose()?;
            }
        }
        Ok(Some(staying)) => {
            // Programs print from rank 0, so the cause is repeated only if that rank is missing.
            let cause = failure.iter().filter(|_| rank > 0).map(|error| format!("{error}\n"));
            let who = if staying.is_empty() { "a process".into() } else { name_ranks(&staying) };
            let words = format!("{}{who} did not stop", String::from_iter(cause));
            give_up(words, (0..rank).all(|lower| staying.contains(&lower)));
        }
        Err(error) => {
            give_up(error.to_string(), true);
            return Err(error);
        }
    }
    failure.map_or(Ok(()), Err)
}

fn give_up(why: String, speaks: bool) {
    if let Some(session) = &mut *lock(&SESSION) {
        session.broken.get_or_insert((why, speaks));
    }
}

fn serve() {
    if STARTED.get_or_init(initialise).is_err() {
        return;
    }
    let mut pause = QUIET;
    while !EXITING.load(Ordering::Acquire) {
        thread::park_timeout(pause);
        let mut session = match SESSION.try_lock() {
            Ok(session) => session,
            // The rank is at work on MPI itself.
            Err(TryLockError::WouldBlock) => continue,
            Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
        };
        pause = QUIET;
        if let Some(Session { traffic: Some(traffic), broken: None, .. }) = &mut *session {
            if let Err(error) = traffic.advance() {
                let monitor = traffic.monitor().clone();
                drop(session);
                monitor.halt(&error);
            } else if traffic.has_work() {
                pause = BUSY;
            }
        }
    }
    let session = lock(&SESSION).take();
    if let Some(Err(error)) = session.map(end) {
        tracing::warn!("{error}");
    }
}

fn initialise() -> Result<Place> {
    let mut library = Library::new()?;
    // SAFETY: the handler is a plain function. Coming after MPI's own, it runs before them.
    unsafe { libc::atexit(at_exit) };
    let (wanted, cores) = (message_bytes(), cores_id());
    let all = library.gather([cores, *wanted.as_ref().unwrap_or(&MESSAGE_BYTES) as u64])?;
    let neighbours = all.iter().filter(|[theirs, _]| *theirs == cores).count();
    let least = all.iter().map(|[_, bytes]| *bytes as usize).fold(wanted?, usize::min);
    let (rank, size) = (library.rank, library.size);
    let max_groups = library.last_tag as usize / STAGES / size;
    let place = Place { rank, neighbours, max_groups, size, message_bytes: least };
    *lock(&SESSION) = Some(Session { library, traffic: None, broken: None });
    Ok(place)
}

/// Finalising waits for every process, so it is only for a job in which none is stuck.
fn end(Session { library, traffic, broken }: Session) -> Result<()> {
    let Some(traffic) = traffic else { return library.finalize() };
    std::mem::forget(traffic);
    let exited = || (format!("rank {} exited during a launch", library.rank), true);
    match broken.unwrap_or_else(exited) {
        (why, true) => drop(writeln!(io::stderr(), "error: {why}; aborting the job")),
        (_, false) => thread::sleep(LAST_WORDS),
    }
    library.abort()
}

extern "C" fn at_exit() {
    EXITING.store(true, Ordering::Release);
    if let Some(thread) = lock(&THREAD).take() {
        thread.thread().unpark();
        drop(thread.join());
    }
}

fn message_bytes() -> Result<usize> {
    let Some(text) = variable("SHARDWISE_MPI_MESSAGE_BYTES") else { return Ok(MESSAGE_BYTES) };
    text.parse().ok().filter(|bytes| (1..=MESSAGE_BYTES).contains(bytes)).ok_or_else(|| {
        usage!("SHARDWISE_MPI_MESSAGE_BYTES is {text:?}, not a number from 1 to {MESSAGE_BYTES}")
    })
}

/// The same for processes on one host that the launcher bound to the same cores, or to none.
fn cores_id() -> u64 {
    let read = |path| fs::read_to_string(path).unwrap_or_default();
    let status = read("/proc/self/status");
    let cores = status.lines().find(|line| line.starts_with("Cpus_allowed_list"));
    fingerprint((read("/proc/sys/kernel/hostname"), cores))
}
