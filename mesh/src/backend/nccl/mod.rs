//! GPU ranks, as threads of one process or as a process each.
//!
//! Collectives run on a stream of their own. Waiting for a handle only makes the rank's compute stream
//! wait for that one, so the host runs ahead until it reads a value.
//!
//! Each module uses only those above it:
//!
//! | module | job |
//! |---|---|
//! | `plan` | a collective's calls and buffers |
//! | `library` | the foreign functions |
//! | `communicator`, `communicators` | one member's end of a group, and all of this process's |
//! | `work` | what has been started, in one order for each GPU |
//! | `watchdog` | deadlines, lost peers and aborts, with no call to CUDA |
//! | `scheduler` | launching work, and retiring it |
//! | `rank` | starting work, and waiting for it |

mod communicator;
mod communicators;
mod library;
mod plan;
mod rank;
mod scheduler;
mod watchdog;
mod work;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle, Thread};
use std::time::Duration;

use shardwise_tensor::seam::raw::Gpu;
use shardwise_tensor::{Device, Result, ensure};

use super::checked::{Checks, checked};
use super::interface::{Endpoint, Job};
use super::settings::{Backend, Settings};
use crate::launcher::{Launcher, variable};
use crate::monitor::{Checker, Monitor};
use crate::rendezvous::{self, Network};
use crate::sync::{lock, no_thread};
use library::Nccl;
use rank::Rank;
use scheduler::Scheduler;
use work::{Queue, Queues};

/// How often the scheduler runs by itself while there is work, and otherwise.
const BUSY: Duration = Duration::from_millis(1);
const IDLE: Duration = Duration::from_millis(100);

pub(super) struct NcclJob {
    /// Set if the other ranks are in other processes.
    among_others: Option<(Launcher, Network)>,
    checks: Checks,
    scheduler: Arc<Scheduler>,
    progress: Background,
    watchdog: Background,
    _turn: Turn,
}

impl NcclJob {
    pub(super) fn new(
        settings: &Settings,
        launcher: Option<Launcher>,
        monitor: &Arc<Monitor>,
    ) -> Result<Self> {
        let _turn = Turn::take(monitor)?;
        let among_others = match launcher.filter(|launcher| launcher.size() > 1) {
            // A process that lacks a GPU or NCCL still comes, so that the others hear why it fails.
            Some(launcher) => {
                let network = rendezvous::join(&launcher, &variable, monitor)?;
                Some((launcher, network))
            }
            None => {
                let (ranks, gpus) = (settings.ranks, Gpu::count()?);
                ensure!(
                    ranks <= gpus,
                    "the nccl backend needs a GPU for each of {ranks} ranks, but this process sees \
                     {gpus}; on the threads backend they share one"
                );
                None
            }
        };
        // Within a process NCCL writes straight into its peers' buffers, so calls that disagree
        // could overrun them. There the check costs next to nothing.
        let beside = among_others.is_some() && !settings.synchronous_checks;
        let checks = if beside { Checks::Beside } else { Checks::Before };

        let scheduler = Arc::new(Scheduler::new(monitor, Queues::new(monitor.local_ranks())));
        let (driven, watchdog) = (scheduler.clone(), scheduler.watchdog.clone());
        let progress = Background::spawn("nccl progress", move || {
            let retire = || driven.queues.iter().try_for_each(|queue| driven.retire(queue));
            driven.launch().and_then(|()| retire()).map_err(|error| driven.fail(&error))?;
            Ok(if driven.queues.are_empty() { IDLE } else { BUSY })
        })?;
        let inspect = move || watchdog.inspect().map(|()| watchdog::PERIOD);
        let watchdog = Background::spawn("nccl watchdog", inspect)?;
        Ok(Self { among_others, checks, scheduler, progress, watchdog, _turn })
    }

    fn launcher(&self) -> Option<&Launcher> {
        self.among_others.as_ref().map(|(launcher, _)| launcher)
    }
}

impl Job for NcclJob {
    fn backend(&self) -> Backend {
        Backend::Nccl
    }

    fn ranks_on_host(&self) -> Option<usize> {
        self.launcher().map(Launcher::local_size)
    }

    fn connect(&self, checker: &Arc<Checker>) -> Result<(Device, Box<dyn Endpoint>)> {
        // A scheduler may show each process only its own GPUs.
        let ordinal =
            self.launcher().map_or(checker.rank(), Launcher::local_rank) % Gpu::count()?.max(1);
        let gpu = Gpu::get(ordinal)?;
        if self.launcher().is_none() {
            checker.monitor().local_ranks().try_for_each(|peer| gpu.admit(peer))?;
        }
        Nccl::get()?;
        let rank = Rank {
            checker: checker.clone(),
            queue: self.scheduler.queues.add(Queue::new(checker.rank(), gpu)?),
            scheduler: self.scheduler.clone(),
            checks: self.checks,
            progress: self.progress.thread.clone(),
        };
        Ok((rank.device(), checked(checker, self.checks, rank)))
    }

    /// NCCL ends a communicator on all its members together, so that waits until no rank is at work.
    fn close(&self) -> Result<()> {
        let parted = self.among_others.as_ref().map_or(Ok(()), |(_, network)| network.close());
        // The watchdog outlasts the thread that it may have to free.
        self.progress.stop();
        self.watchdog.stop();
        if self.scheduler.monitor.failure().is_none() && parted.is_ok() {
            return self.scheduler.communicators.destroy(&self.scheduler.monitor);
        }
        self.scheduler.abort();
        parted
    }
}

/// A thread that repeats a step until that fails, or it is stopped or dropped.
struct Background {
    thread: Thread,
    stopped: Arc<AtomicBool>,
    running: Mutex<Option<JoinHandle<()>>>,
}

impl Background {
    /// `step` says how long to sleep.
    fn spawn(name: &str, step: impl Fn() -> Result<Duration> + Send + 'static) -> Result<Self> {
        let stopped = Arc::new(AtomicBool::new(false));
        let is_stopped = stopped.clone();
        let running = thread::Builder::new().name(name.into()).spawn(move || {
            while !is_stopped.load(Ordering::Acquire)
                && let Ok(pause) = step()
            {
                thread::park_timeout(pause);
            }
        });
        let running = running.map_err(no_thread)?;
        Ok(Self { thread: running.thread().clone(), stopped, running: Mutex::new(Some(running)) })
    }

    fn stop(&self) {
        self.stopped.store(true, Ordering::Release);
        self.thread.unpark();
        drop(lock(&self.running).take().map(JoinHandle::join));
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        self.stop();
    }
}

/// The right to use NCCL in this process. Two launches would share each GPU's stream, on which
/// each could hold up the other for ever.
struct Turn;

static TAKEN: AtomicBool = AtomicBool::new(false);

impl Turn {
    /// Launches of threads take turns. Processes could take theirs in different orders.
    fn take(monitor: &Monitor) -> Result<Self> {
        monitor.poll_until("this process's other launch on NCCL to end", &[], || {
            let is_free = !TAKEN.swap(true, Ordering::Acquire);
            ensure!(
                is_free || !monitor.has_remote_ranks(),
                "a launch on NCCL is under way in this process already; shut its world down first"
            );
            Ok(is_free.then(|| Self))
        })
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        TAKEN.store(false, Ordering::Release);
    }
}
