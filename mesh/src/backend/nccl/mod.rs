//! GPU ranks, as threads of one process or as a process each.
//!
//! Collectives run on a stream of their own. Waiting for a handle only makes the rank's stream wait
//! for that one, so the host runs ahead until it reads a value.
//!
//! | module | job |
//! |---|---|
//! | `plan` | a collective's calls and buffers |
//! | `engine`, `lane` | launching them in order, watching them, and giving up |
//! | `communicators` | making and ending a communicator for each group |
//! | `library` | the foreign functions |

mod communicators;
mod engine;
mod lane;
mod library;
mod plan;

use std::collections::HashMap;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::{self, JoinHandle, Thread};
use std::time::{Duration, Instant};
use std::{fmt, ptr};

use shardwise_tensor::seam::raw::Gpu;
use shardwise_tensor::{Device, Error, ErrorKind, Result, Tensor, ensure};

use super::{Backend, Checks, Job, Settings, Transfer, Transport};
use crate::board::{Board, Seat, Ticket};
use crate::meeting::Meeting;
use crate::{Launcher, lock};
use communicators::Ids;
use engine::Engine;
use lane::Flight;
use library::Nccl;

/// A launch that takes longer than this needs its peers, so the rank waits for them on the board.
const PATIENCE: Duration = Duration::from_millis(10);

pub(super) struct NcclJob {
    board: Arc<Board>,
    /// Set if the other ranks are in other processes.
    among_others: Option<(Launcher, Meeting)>,
    ids: Arc<Mutex<Ids>>,
    checks: Checks,
    engines: Mutex<Vec<(Arc<Engine>, JoinHandle<()>)>>,
    _turn: Turn,
}

impl NcclJob {
    pub(super) fn new(
        settings: &Settings,
        launcher: Option<Launcher>,
        board: &Arc<Board>,
    ) -> Result<Self> {
        let _turn = Turn::take(board)?;
        let (among_others, ids) = match launcher.filter(|launcher| launcher.size() > 1) {
            // A process that lacks a GPU or NCCL still comes, so that the others hear why it fails.
            Some(launcher) => {
                let (meeting, store) = Meeting::join(&launcher, board)?;
                (Some((launcher, meeting)), Ids::Processes(store))
            }
            None => {
                let (ranks, gpus) = (settings.ranks, Gpu::count()?);
                ensure!(
                    ranks <= gpus,
                    "the nccl backend needs a GPU for each of {ranks} ranks, but this process sees \
                     {gpus}; on the threads backend they share one"
                );
                (None, Ids::Threads(HashMap::new()))
            }
        };
        // Within a process NCCL writes straight into its peers' buffers, so calls that disagree
        // could overrun them. There the check costs next to nothing.
        let beside = among_others.is_some() && !settings.synchronous_checks;
        let checks = if beside { Checks::Beside } else { Checks::Before };
        let (board, ids, engines) = (board.clone(), Arc::new(Mutex::new(ids)), Mutex::default());
        Ok(Self { board, among_others, ids, checks, engines, _turn })
    }

    fn launcher(&self) -> Option<&Launcher> {
        self.among_others.as_ref().map(|(launcher, _)| launcher)
    }
}

impl Job for NcclJob {
    fn backend(&self) -> Backend {
        Backend::Nccl
    }

    fn local_ranks(&self) -> Range<usize> {
        self.launcher().map_or(0..self.board.size(), |l| l.rank()..l.rank() + 1)
    }

    fn ranks_on_host(&self) -> usize {
        self.launcher().map_or(self.board.size(), Launcher::local_size)
    }

    fn connect(&self, seat: &Arc<Seat>) -> Result<(Device, Box<dyn Transport>)> {
        // A scheduler may show each process only its own GPUs.
        let ordinal =
            self.launcher().map_or(seat.rank(), Launcher::local_rank) % Gpu::count()?.max(1);
        let gpu = Gpu::get(ordinal)?;
        if self.launcher().is_none() {
            self.local_ranks().try_for_each(|peer| gpu.admit(peer))?;
        }
        let engine = Arc::new(Engine::new(gpu, seat, self.ids.clone()));
        Nccl::get()?;
        let watched = engine.clone();
        let watchdog =
            thread::Builder::new().name("nccl".into()).spawn(move || watched.keep_watch());
        let watchdog = watchdog.map_err(|cause| {
            Error::new(ErrorKind::Backend, format!("could not start a thread: {cause}"))
        })?;
        let (device, checks) = (Device::Cuda(ordinal), self.checks);
        let rank =
            Rank { engine: engine.clone(), device, checks, watchdog: watchdog.thread().clone() };
        lock(&self.engines).push((engine, watchdog));
        Ok((device, Box::new(rank)))
    }

    /// NCCL ends a communicator on all its members together, so that waits until no rank is at work.
    fn close(&self, failure: Option<&Error>) -> Result<()> {
        let parted = self.among_others.as_ref().map_or(Ok(()), |(_, meeting)| meeting.leave());
        let mut all = Vec::new();
        for (engine, watchdog) in std::mem::take(&mut *lock(&self.engines)) {
            all.extend(engine.stop());
            watchdog.thread().unpark();
            drop(watchdog.join());
        }
        if failure.is_none() && parted.is_ok() {
            return communicators::destroy(all, &self.board);
        }
        communicators::abort(all);
        parted
    }
}

/// The right to use NCCL in this process. Two launches would share each GPU's stream, on which
/// each could hold up the other for ever.
struct Turn;

static TAKEN: AtomicBool = AtomicBool::new(false);

impl Turn {
    fn take(board: &Board) -> Result<Self> {
        let free = || Ok((!TAKEN.swap(true, Ordering::Acquire)).then(|| Self));
        board.poll_until("this process's other launch on NCCL to end", &[], free)
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        TAKEN.store(false, Ordering::Release);
    }
}

struct Rank {
    engine: Arc<Engine>,
    device: Device,
    checks: Checks,
    watchdog: Thread,
}

impl Rank {
    fn submit(&self, ticket: &Ticket, input: &Tensor) -> Result<Arc<Flight>> {
        let (calls, buffers) = plan::plan(ticket, &input.to_device(self.device)?)?;
        // Making a communicator blocks a lane, and a waiting message would keep the GPU spinning.
        let is_held = self.checks == Checks::Before
            || ticket.is_point_to_point()
            || !self.engine.knows(ticket);
        let flight = Arc::new(Flight {
            ticket: ticket.clone(),
            calls,
            buffers: Mutex::new(Some(buffers)),
            is_held,
            is_used: false.into(),
            filled: self.engine.gpu.stream().record()?,
            done: OnceLock::new(),
        });
        if self.engine.submit(flight.clone())? {
            self.watchdog.unpark();
        }
        Ok(flight)
    }
}

impl Transport for Rank {
    fn checks(&self) -> Checks {
        self.checks
    }

    fn start(&self, ticket: &Ticket, input: &Tensor) -> Result<Box<dyn Transfer>> {
        // The call has been posted, so the peers count on it.
        let flight = self.submit(ticket, input).map_err(|error| {
            self.engine.fail(&error.about(format_args!("rank {} failed", self.engine.seat.rank())))
        })?;
        Ok(Box::new(Landing { engine: self.engine.clone(), flight, home: input.device() }))
    }

    fn synchronize(&self) -> Result<()> {
        self.engine.synchronize()
    }

    fn shutdown(&self, failure: Option<&Error>) -> Result<()> {
        match failure {
            None => self.engine.wait_for("NCCL to finish its collectives", |_| true, || Ok(())),
            // A check failed after this rank had said goodbye, so nobody knows of it yet.
            Some(error) if self.engine.seat.board().failure().is_none() => {
                Err(self.engine.fail(error))
            }
            Some(_) => {
                self.engine.abort();
                Ok(())
            }
        }
    }
}

struct Landing {
    engine: Arc<Engine>,
    flight: Arc<Flight>,
    /// Where the input was, and the result goes.
    home: Device,
}

impl Transfer for Landing {
    fn finish(self: Box<Self>, ticket: &Ticket) -> Result<Tensor> {
        let (Self { engine, flight, home }, start) = (*self, Instant::now());
        let what = fmt::from_fn(|f| write!(f, "NCCL to connect for {}", ticket.place()));
        let unlaunched = |other: &Flight| ptr::eq(other, &*flight) && other.done.get().is_none();
        let needs_peers = || flight.is_held || start.elapsed() > PATIENCE;
        engine.wait_for(
            what,
            unlaunched,
            || if needs_peers() { ticket.agreed() } else { Ok(()) },
        )?;

        let aborted = || Error::new(ErrorKind::Aborted, "its rank has left the job");
        engine.gpu.stream().wait(flight.done.get().ok_or_else(aborted)?)?;
        flight.is_used.store(true, Ordering::Relaxed);
        let buffers = lock(&flight.buffers).take().expect("a flight is finished once");
        buffers.into_result(ticket)?.to_device(home)
    }
}
