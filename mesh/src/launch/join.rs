//! Joining a job, which gives each of this process's ranks its world.

use std::sync::Arc;
use std::thread;

use itertools::Itertools;
use shardwise_tensor::{Result, ensure};

use crate::backend::{Job, Settings};
use crate::monitor::{Checker, Monitor};
use crate::sync::no_thread;
use crate::world::{Parts, SharedJob, World, rank_of};

const MAX_THREADS_ON_HOST: usize = 4096;

/// A job that this process is in. It leaves once this is closed and every world has shut down.
pub(crate) struct Joined {
    settings: Settings,
    pub monitor: Arc<Monitor>,
    job: SharedJob,
    /// How many threads each rank's kernels use.
    threads: usize,
}

impl Joined {
    pub fn new(
        settings: Settings,
        threads: Option<usize>,
        (monitor, job): (Arc<Monitor>, Box<dyn Job>),
    ) -> Result<Self> {
        let cores = thread::available_parallelism().map_or(1, usize::from);
        let neighbours = job.ranks_on_host().unwrap_or(monitor.local_ranks().len()).max(1);
        let (threads, backend) = (threads.unwrap_or((cores / neighbours).max(1)), job.backend());
        ensure!(
            neighbours.saturating_mul(threads) <= MAX_THREADS_ON_HOST,
            "{neighbours} ranks of {threads} threads are past the limit of {MAX_THREADS_ON_HOST} \
             threads on a host"
        );
        monitor.allow_spinning(neighbours <= cores);
        let Settings { ranks, timeout, .. } = settings;
        tracing::debug!(ranks, %backend, threads, ?timeout, "launching");
        Ok(Self { settings, job: SharedJob::new(job, &monitor), monitor, threads })
    }

    /// Makes the world of a local `rank`. If that fails, its peers hear why.
    pub fn world(&self, rank: usize) -> Result<World> {
        let make = || {
            let (device, endpoint) = self.job.connect(&Checker::new(&self.monitor, rank))?;
            let Settings { ranks: size, abort, .. } = self.settings.clone();
            let (backend, job) = (self.job.backend(), Some(self.job.clone()));
            let world = World::new(Parts { rank, size, device, backend, abort, endpoint, job });
            rank_of(&world).set_threads(self.threads).inspect_err(|e| drop(world.end(Some(e))))?;
            Ok(world)
        };
        make()
            .inspect_err(|error| self.monitor.depart(rank, Some(error)))
            .map_err(|e| e.on_rank(rank))
    }

    /// Makes the worlds of all local ranks, side by side, since opening a GPU takes seconds.
    pub fn worlds(&self) -> Result<Vec<World>> {
        thread::scope(|scope| {
            let spawn = |rank| thread::Builder::new().spawn_scoped(scope, move || self.world(rank));
            let threads = self.monitor.local_ranks().map(spawn).collect_vec();
            let join = |thread: thread::ScopedJoinHandle<'_, _>| {
                thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            };
            let worlds = threads.into_iter().map(|thread| join(thread.map_err(no_thread)?));
            worlds.collect_vec().into_iter().collect()
        })
    }

    /// If the worlds have shut down, it waits for the other processes, and returns the failure of any.
    pub fn close(self) -> Result<()> {
        self.job.release()
    }
}
