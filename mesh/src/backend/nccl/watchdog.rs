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
use crate::board::{Board, Ticket};
use crate::group::Members;
use crate::lock;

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
    board: Arc<Board>,
    queues: Arc<Queues>,
    communicators: Arc<Communicators>,
    /// The last work of each rank that the others were told is slow.
    announced: Mutex<HashMap<usize, (Members, u64)>>,
    /// Held during an abort, so that a second one returns only when the first is over.
    aborting: Mutex<()>,
}

impl Watchdog {
    pub fn new(board: Arc<Board>, queues: Arc<Queues>, communicators: Arc<Communicators>) -> Self {
        Self { board, queues, communicators, announced: Mutex::default(), aborting: Mutex::new(()) }
    }

    /// Looks once at each rank's oldest work. If it fails, the job is halted and aborted.
    pub fn inspect(&self) -> Result<()> {
        let judge = |queue: &Arc<Queue>| self.judge(queue).map_err(|e| self.halt(queue, e));
        let judged = self.board.running().and_then(|()| self.queues.iter().try_for_each(judge));
        judged.inspect_err(|_| self.abort())
    }

    fn judge(&self, queue: &Queue) -> Result<()> {
        let Some(Oldest { ticket, is_launched, waited }) = queue.oldest() else { return Ok(()) };
        self.check(&ticket)?;
        if waited >= CYCLE_SEARCH {
            let place = (ticket.members().clone(), ticket.number());
            if lock(&self.announced).insert(queue.rank, place.clone()) != Some(place) {
                ticket.announce_jam(&queue.finished());
            }
            ticket.check_jams()?;
        }
        let stage = if is_launched { "NCCL to finish" } else { "NCCL to connect for" };
        ticket.check_deadline(waited, stage)
    }

    /// Fails if NCCL or a member has, and says whether the members are known to agree.
    pub fn check(&self, ticket: &Ticket) -> Result<bool> {
        self.communicators.get(ticket).map_or(Ok(()), |communicator| communicator.check())?;
        ticket.watch()
    }

    /// Halts the job with the best account of an `error` in the work of `queue`, and returns the
    /// error that halted it first.
    pub fn halt(&self, queue: &Queue, error: Error) -> Error {
        let cause = self.cause(queue, error);
        self.board.halt(&cause);
        self.board.running().err().unwrap_or(cause)
    }

    fn cause(&self, queue: &Queue, error: Error) -> Error {
        if !matches!(error.kind(), ErrorKind::Backend | ErrorKind::Network) {
            return error;
        }
        let (start, tickets) = (Instant::now(), queue.tickets());
        while start.elapsed() < ERROR_DELAY && self.board.running().is_ok() {
            if let Some(cause) = tickets.iter().find_map(|ticket| ticket.watch().err()) {
                return cause;
            }
            thread::sleep(PERIOD);
        }
        let place =
            tickets.first().map_or_else(String::new, |ticket| format!(" in {}", ticket.place()));
        error.about(format_args!("rank {} failed{place}", queue.rank))
    }

    /// Makes all work on the GPUs give up, which frees the threads that are stuck behind it. The job
    /// must have been halted, or be over.
    pub fn abort(&self) {
        let _alone = lock(&self.aborting);
        let is_busy = !self.communicators.is_empty() && !self.queues.are_empty();
        if is_busy && self.board.has_remote_ranks() {
            thread::sleep(ABORT_DELAY);
        }
        self.communicators.abort();
    }
}
