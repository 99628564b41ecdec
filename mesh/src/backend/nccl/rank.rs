//! One rank's side: starting work, and waiting for it.

use std::fmt::{self, Display};
use std::ptr;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::Thread;
use std::time::{Duration, Instant};

use shardwise_tensor::{Device, Error, ErrorKind, Result, Tensor};

use super::plan;
use super::scheduler::Scheduler;
use super::work::{Queue, Work};
use crate::backend::checked::{Checks, Transport};
use crate::monitor::{Check, Checker};
use crate::sync::lock;

/// A launch that takes longer than this needs its peers, so the rank waits for their calls.
const PATIENCE: Duration = Duration::from_millis(10);

#[derive(Clone)]
pub(super) struct Rank {
    pub checker: Arc<Checker>,
    pub queue: Arc<Queue>,
    pub scheduler: Arc<Scheduler>,
    pub checks: Checks,
    /// The thread that runs the scheduler meanwhile. It sleeps while the queues are empty.
    pub progress: Thread,
}

impl Rank {
    pub fn device(&self) -> Device {
        Device::Cuda(self.queue.gpu.ordinal())
    }

    /// Queues work, which goes on whether or not anybody waits for it.
    fn submit(&self, check: &Check, input: &Tensor) -> Result<Arc<Work>> {
        let (calls, buffers) = plan::plan(check, &input.to_device(self.device())?)?;
        // Making a communicator cannot be undone, and a waiting message would keep the GPU spinning.
        let is_held = self.checks == Checks::Before
            || check.is_point_to_point()
            || self.scheduler.communicators.get(check).is_none();
        let work = Arc::new(Work {
            check: check.clone(),
            calls,
            buffers: Mutex::new(Some(buffers)),
            is_held,
            is_used: false.into(),
            filled: self.queue.gpu.stream().record()?,
            done: OnceLock::new(),
        });
        if self.queue.push(work.clone()) {
            self.progress.unpark();
        }
        self.step().map(|()| work)
    }

    fn step(&self) -> Result<()> {
        self.scheduler.launch()?;
        self.scheduler.retire(&self.queue)?;
        // It may have launched for other ranks too.
        self.queue.gpu.bind()
    }

    /// Waits, under the deadline, until no work is `awaited`. `meanwhile` is called between looks.
    fn wait_for(
        &self,
        what: impl Display,
        awaited: impl Fn(&Work) -> bool,
        meanwhile: impl Fn() -> Result<()>,
    ) -> Result<()> {
        let monitor = self.checker.monitor();
        let ready = || {
            self.step()?;
            // An abort empties the queue too.
            let is_over = !self.queue.any(&awaited);
            monitor.running()?;
            if is_over { Ok(Some(())) } else { meanwhile().map(|()| None) }
        };
        monitor.poll_until(what, &[], ready).map_err(|error| self.scheduler.fail(&error))
    }
}

impl Transport for Rank {
    type Work = WorkHandle;

    fn start(&self, check: &Check, input: &Tensor) -> Result<WorkHandle> {
        // The call has been posted, so the peers count on it.
        let work = self.submit(check, input).map_err(|error| {
            self.scheduler.fail(&error.about(format_args!("rank {} failed", self.queue.rank)))
        })?;
        Ok(WorkHandle { rank: self.clone(), work, home: input.device() })
    }

    fn finish(work: WorkHandle, check: &Check) -> Result<Tensor> {
        work.finish(check)
    }

    fn synchronize(&self) -> Result<()> {
        let is_used = |work: &Work| work.is_used.load(Ordering::Relaxed);
        self.wait_for("NCCL to finish its collectives", is_used, || Ok(()))
    }

    fn shutdown(&self, failure: Option<&Error>) -> Result<()> {
        match (failure, self.checker.monitor().failure()) {
            (None, _) => self.wait_for("NCCL to finish its collectives", |_| true, || Ok(())),
            // A check failed after this rank had said goodbye, so nobody knows of it yet.
            (Some(error), None) => Err(self.scheduler.fail(error)),
            // Other ranks may yet meet the same error, and are left to report their own.
            (Some(_), Some(_)) if self.queue.is_empty() => Ok(()),
            (Some(_), Some(known)) => {
                self.scheduler.fail(&known);
                Ok(())
            }
        }
    }
}

pub(super) struct WorkHandle {
    rank: Rank,
    work: Arc<Work>,
    /// Where the input was, and the result goes.
    home: Device,
}

impl WorkHandle {
    fn finish(self, check: &Check) -> Result<Tensor> {
        let (Self { rank, work, home }, start) = (self, Instant::now());
        let what = fmt::from_fn(|f| write!(f, "NCCL to connect for {}", check.place()));
        let unlaunched = |other: &Work| ptr::eq(other, &*work) && !other.is_launched();
        let needs_peers = || work.is_held || start.elapsed() > PATIENCE;
        rank.wait_for(what, unlaunched, || if needs_peers() { check.agreed() } else { Ok(()) })?;

        let aborted = || Error::new(ErrorKind::Aborted, "its rank has left the job");
        rank.queue.gpu.stream().wait(work.done.get().ok_or_else(aborted)?)?;
        work.is_used.store(true, Ordering::Relaxed);
        let buffers = lock(&work.buffers).take().expect("work is waited for once");
        buffers.into_result(check)?.to_device(home)
    }
}
