//! Judging deadlines, lost peers and NCCL's errors, and aborting.
//!
//! Any thread that calls CUDA may be stuck behind a collective, within the driver. So nothing here
//! calls it, or waits for a thread that does. Any failure halts the job, since a stream cannot skip a
//! collective.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use shardwise_tensor::{Error, ErrorKind, Result};

use super::communicators::Communicators;
use super::work::{Oldest, Queue, Queues};
use crate::members::Members;
use crate::monitor::{Check, Monitor};
use crate::sync::lock;

/// The time between two inspections.
pub(super) const PERIOD: Duration = Duration::from_millis(10);

/// How long the oldest work may last before the ranks look for a cycle of streams through it.
const CYCLE_SEARCH: Duration = Duration::from_millis(500);

/// How long an error of NCCL's is held back, in case the news comes of a mismatch or a death that
/// caused it.
const ERROR_DELAY: Duration = Duration::from_secs(1);

/// How far the news of a failure runs ahead of the abort. Aborted work may pass wrong values on,
/// and other processes must know by then not to read them.
const ABORT_DELAY: Duration = Duration::from_millis(250);

pub(super) struct Watchdog {
    monitor: Arc<Monitor>,
    queues: Arc<Queues>,
    communicators: Arc<Communicators>,
    /// The last work of each rank that the others were told is slow.
    announced: Mutex<HashMap<usize, (Members, u64)>>,
    /// Held during an abort, so that a second one returns only when the first is over.
    aborting: Mutex<()>,
}

impl Watchdog {
    pub fn new(
        monitor: Arc<Monitor>,
        queues: Arc<Queues>,
        communicators: Arc<Communicators>,
    ) -> Self {
        Self {
            monitor,
            queues,
            communicators,
            announced: Mutex::default(),
            aborting: Mutex::new(()),
        }
    }

    /// Looks once at each rank's oldest work. If it fails, the job is halted and aborted.
    pub fn inspect(&self) -> Result<()> {
        let judge = |queue: &Arc<Queue>| self.judge(queue).map_err(|e| self.halt(queue, e));
        let judged = self.monitor.running().and_then(|()| self.queues.iter().try_for_each(judge));
        judged.inspect_err(|_| self.abort())
    }

    fn judge(&self, queue: &Queue) -> Result<()> {
        let Some(Oldest { check, is_launched, waited }) = queue.oldest() else { return Ok(()) };
        self.inspect_work(&check)?;
        if waited >= CYCLE_SEARCH {
            let place = (check.members().clone(), check.number());
            if lock(&self.announced).insert(queue.rank, place.clone()) != Some(place) {
                check.stall_stream(&queue.finished());
            }
            check.check_stream()?;
        }
        let stage = if is_launched { "NCCL to finish" } else { "NCCL to connect for" };
        check.check_deadline(waited, stage)
    }

    /// Fails if NCCL or a member has, and says whether the members are known to agree.
    pub fn inspect_work(&self, check: &Check) -> Result<bool> {
        self.communicators.get(check).map_or(Ok(()), |communicator| communicator.check())?;
        check.watch()
    }

    /// Halts the job with the best account of an `error` in the work of `queue`, and returns the
    /// error that halted it first.
    pub fn halt(&self, queue: &Queue, error: Error) -> Error {
        let cause = self.cause(queue, error);
        self.monitor.halt(&cause);
        self.monitor.running().err().unwrap_or(cause)
    }

    fn cause(&self, queue: &Queue, error: Error) -> Error {
        if !matches!(error.kind(), ErrorKind::Backend | ErrorKind::Network) {
            return error;
        }
        let (start, checks) = (Instant::now(), queue.checks());
        while start.elapsed() < ERROR_DELAY && self.monitor.running().is_ok() {
            if let Some(cause) = checks.iter().find_map(|check| check.watch().err()) {
                return cause;
            }
            thread::sleep(PERIOD);
        }
        let place =
            checks.first().map_or_else(String::new, |check| format!(" in {}", check.place()));
        error.about(format_args!("rank {} failed{place}", queue.rank))
    }

    /// Makes all work on the GPUs give up, which frees the threads that are stuck behind it. The job
    /// must have been halted, or be over.
    pub fn abort(&self) {
        let _alone = lock(&self.aborting);
        let is_busy = !self.communicators.is_empty() && !self.queues.are_empty();
        if is_busy && self.monitor.has_remote_ranks() {
            thread::sleep(ABORT_DELAY);
        }
        self.communicators.abort();
    }
}
