//! Starting this process's ranks. `join` gives each its world, and `run` is threads around that.

mod join;
mod run;

use std::env;
use std::sync::Arc;
use std::time::Duration;

use shardwise_tensor::{Result, ensure, usage};

use crate::abort::Abort;
use crate::backend::{self, Backend, DeviceKind, Job, Settings};
use crate::launcher::variable;
use crate::members::check_size;
use crate::monitor::Monitor;
use crate::world::World;
use join::Joined;
pub(crate) use run::run;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);
const DEFAULT_GRACE: Duration = Duration::from_secs(30);

/// Runs `body` as each of `ranks` ranks, and returns the results of those in this process.
///
/// If a rank fails or panics, the waits that depend on it end, and the error returned is that
/// rank's rather than a peer's echo of it. [`Launch`] has the options.
///
/// ```
/// let ranks = shardwise_mesh::launch(3, |world| Ok(world.rank()))?;
/// assert_eq!(ranks, [0, 1, 2]);
/// # Ok::<(), shardwise_tensor::Error>(())
/// ```
pub fn launch<T: Send>(ranks: usize, body: impl Fn(World) -> Result<T> + Sync) -> Result<Vec<T>> {
    Launch::new(ranks).run(body)
}

/// A [`launch`] with options.
///
/// ```
/// # use std::time::Duration;
/// # use shardwise_mesh::Launch;
/// let job = Launch::new(3).threads(1).timeout(Duration::from_secs(30));
/// assert_eq!(job.run(|world| Ok(world.rank()))?, [0, 1, 2]);
/// # Ok::<(), shardwise_tensor::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use = "nothing starts until `run` or `join`"]
pub struct Launch {
    ranks: usize,
    device: DeviceKind,
    backend: Option<Backend>,
    synchronous_checks: bool,
    threads: Option<usize>,
    timeout: Option<Duration>,
    grace: Duration,
    abort: Option<Abort>,
}

impl Launch {
    /// A job of `ranks` CPU ranks.
    pub fn new(ranks: usize) -> Self {
        Self {
            ranks,
            device: DeviceKind::Cpu,
            backend: None,
            synchronous_checks: false,
            threads: None,
            timeout: None,
            grace: DEFAULT_GRACE,
            abort: None,
        }
    }

    /// What the ranks compute on.
    pub fn device(self, device: DeviceKind) -> Self {
        Self { device, ..self }
    }

    /// How the ranks communicate. On [`Backend::Fake`], rank 0 runs alone.
    ///
    /// By default, GPU ranks use NCCL unless they must share one GPU, and CPU ranks are threads
    /// unless a launcher started them.
    pub fn backend(self, backend: Backend) -> Self {
        Self { backend: Some(backend), ..self }
    }

    /// How many threads each rank's kernels use. By default the ranks share out the cores.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads: Some(threads), ..self }
    }

    /// How long any wait may last, in every group and during initialisation. Only the wait for
    /// other processes in [`World::shutdown`] has no deadline.
    ///
    /// The default is the seconds in `SHARDWISE_TIMEOUT`, or ten minutes. Time for which the process
    /// is suspended does not count.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// How long [`run`](Self::run) waits for a frozen rank once the job is over; 30 seconds by default.
    ///
    /// A thread cannot be stopped from outside, and a launch cannot return while one borrows its
    /// body. So when the only ranks left have missed a deadline or been aborted, and stay for this
    /// long, the error is printed and the process exits with status 1. [`Duration::MAX`] waits.
    pub fn grace(self, grace: Duration) -> Self {
        Self { grace, ..self }
    }

    /// Compares the ranks' calls before any result is returned, even on a backend that would do so
    /// beside the work. It is slower there, and a mismatch is reported by the call that made it.
    ///
    /// `SHARDWISE_CHECKS=synchronous` does the same.
    pub fn synchronous_checks(self, synchronous_checks: bool) -> Self {
        Self { synchronous_checks, ..self }
    }

    /// Lets `abort` stop the job.
    pub fn abort_on(self, abort: &Abort) -> Self {
        Self { abort: Some(abort.clone()), ..self }
    }

    /// Runs `body` as each rank. See [`launch`].
    pub fn run<T: Send>(&self, body: impl Fn(World) -> Result<T> + Sync) -> Result<Vec<T>> {
        run(self.join_on(backend::open)?, self.grace, body)?.into_results()
    }

    /// Runs `body` as each rank, and returns how each of this process's ranks ended.
    ///
    /// It is for jobs that outlive a rank; the outer error means that none started.
    pub fn run_each<T: Send>(
        &self,
        body: impl Fn(World) -> Result<T> + Sync,
    ) -> Result<Vec<Result<T>>> {
        Ok(run(self.join_on(backend::open)?, self.grace, body)?.results)
    }

    /// Joins the job, and returns the worlds of this process's ranks: one under a launcher, and
    /// otherwise all. It is for a program that has its own threads, or an async runtime.
    ///
    /// Each world may be kept, and used from any thread, until its [`shutdown`](World::shutdown).
    /// Ranks wait for each other, so each needs a thread of its own while it does. Nothing here ends
    /// the process, whatever [`grace`](Self::grace) is. On NCCL and MPI, a process is in one job at
    /// a time. A join that has timed out may be tried again, except on MPI.
    ///
    /// ```
    /// # use shardwise_mesh::Launch;
    /// let workers = Launch::new(2).join()?.into_iter().map(|world| {
    ///     std::thread::spawn(move || {
    ///         world.all().barrier()?.wait()?;
    ///         world.shutdown()
    ///     })
    /// });
    /// Vec::from_iter(workers).into_iter().try_for_each(|worker| worker.join().unwrap())?;
    /// # Ok::<(), shardwise_tensor::Error>(())
    /// ```
    pub fn join(&self) -> Result<Vec<World>> {
        let joined = self.join_on(backend::open)?;
        let worlds = joined.worlds();
        let closed = joined.close();
        worlds.and_then(|worlds| closed.map(|()| worlds))
    }

    /// Joins the job on the backend that `open` gives.
    pub(crate) fn join_on(
        &self,
        open: impl FnOnce(&Settings) -> Result<(Arc<Monitor>, Box<dyn Job>)>,
    ) -> Result<Joined> {
        let &Self { ranks, device, backend, threads, .. } = self;
        check_size(ranks)?;
        ensure!(threads != Some(0), "a rank needs at least one thread");
        let timeout = self.timeout.map_or_else(timeout_from_environment, Ok)?;
        ensure!(!timeout.is_zero(), "the timeout must be longer than zero");
        let abort = self.abort.clone().unwrap_or_default();
        abort.check()?;
        let synchronous_checks = self.synchronous_checks | synchronous_checks_from_environment()?;
        let settings = Settings { ranks, device, backend, synchronous_checks, timeout, abort };
        let opened = open(&settings)?;
        Joined::new(settings, threads, opened)
    }
}

fn timeout_from_environment() -> Result<Duration> {
    let Some(text) = env::var_os("SHARDWISE_TIMEOUT").filter(|text| !text.is_empty()) else {
        return Ok(DEFAULT_TIMEOUT);
    };
    let seconds = text.to_str().and_then(|text| text.trim().parse().ok());
    (seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()))
        .filter(|timeout| !timeout.is_zero())
        .ok_or_else(|| usage!("SHARDWISE_TIMEOUT is {text:?}, not a positive number of seconds"))
}

fn synchronous_checks_from_environment() -> Result<bool> {
    match variable("SHARDWISE_CHECKS").as_deref().map(str::trim) {
        None => Ok(false),
        Some("synchronous") => Ok(true),
        Some(text) => Err(usage!("SHARDWISE_CHECKS is {text:?}; it can only be \"synchronous\"")),
    }
}
