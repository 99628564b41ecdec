//! One rank's work on NCCL.
//!
//! The rank moves it along whenever it starts or waits for a collective. A watchdog thread does the
//! same meanwhile, and so can abort work behind which the rank is stuck in the driver. No call made
//! here waits for a peer. Any failure halts the job, since a stream cannot skip a collective.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fmt::Display;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use shardwise_tensor::seam::raw::Gpu;
use shardwise_tensor::{Error, ErrorKind, Result};

use super::communicators::{self, Communicators, Ids};
use super::lane::{Flight, Lane};
use super::library::Communicator;
use crate::board::{Board, Seat, Ticket};
use crate::group::Members;
use crate::lock;

/// How often the watchdog looks while there are flights, and otherwise.
const BUSY: Duration = Duration::from_millis(1);
const QUIET: Duration = Duration::from_millis(100);

/// How long an error of NCCL's is held back, in case the board learns of the mismatch or the death
/// that caused it.
const INQUEST: Duration = Duration::from_secs(1);

/// How far the news of a failure runs ahead of the abort. Aborted work may pass wrong values on,
/// and other processes must know by then not to read them.
const HEAD_START: Duration = Duration::from_millis(250);

pub(super) struct Engine {
    pub gpu: &'static Gpu,
    pub seat: Arc<Seat>,
    state: Mutex<State>,
    stopped: AtomicBool,
}

struct State {
    communicators: Communicators,
    /// All groups share the lane `None`, which keeps their order. Messages have one for each pair,
    /// since a rank may start a send and a receive in either order.
    lanes: BTreeMap<Option<Members>, Lane>,
    /// Freeing can block, so the watchdog leaves these to the rank.
    ended: Vec<Arc<Flight>>,
}

impl Engine {
    pub fn new(gpu: &'static Gpu, seat: &Arc<Seat>, ids: Arc<Mutex<Ids>>) -> Self {
        let communicators = Communicators::new(gpu, ids);
        let state = Mutex::new(State { communicators, lanes: BTreeMap::new(), ended: Vec::new() });
        Self { gpu, seat: seat.clone(), state, stopped: false.into() }
    }

    /// Whether the group of `ticket` has a communicator, or one in the making.
    pub fn knows(&self, ticket: &Ticket) -> bool {
        lock(&self.state).communicators.get(ticket).is_some()
    }

    /// Takes charge of a flight, which goes on whether or not anybody waits for it. Says whether
    /// the watchdog may be resting.
    pub fn submit(&self, flight: Arc<Flight>) -> Result<bool> {
        let (mut state, members) = (lock(&self.state), flight.ticket.members());
        let was_idle = state.flights().next().is_none();
        match state.lanes.entry(members.point_to_point.then(|| members.clone())) {
            Entry::Occupied(lane) => lane.into_mut().push(flight),
            Entry::Vacant(slot) => slot.insert(Lane::new(self.gpu.new_stream()?)).push(flight),
        }
        drop(state);
        self.step(|_| false).map(|_| was_idle)
    }

    /// Waits, under the deadline, until no flight is `awaited`. `meanwhile` is called between looks.
    pub fn wait_for(
        &self,
        what: impl Display,
        awaited: impl Fn(&Flight) -> bool,
        meanwhile: impl Fn() -> Result<()>,
    ) -> Result<()> {
        let ready = || if self.step(&awaited)? { meanwhile().map(|()| None) } else { Ok(Some(())) };
        self.board().poll_until(what, &[], ready).map_err(|error| self.fail(&error))
    }

    /// Waits for the results that are in use, and for their checks.
    pub fn synchronize(&self) -> Result<()> {
        self.seat.check_used()?;
        let is_used = |flight: &Flight| flight.is_used.load(Ordering::Relaxed);
        self.wait_for("NCCL to finish its collectives", is_used, || Ok(()))
    }

    /// Halts the job, and returns the error that halted it first.
    pub fn fail(&self, error: &Error) -> Error {
        self.board().halt(error);
        self.abort();
        self.board().running().err().unwrap_or_else(|| error.clone())
    }

    /// Gives up all work, without waiting for peers.
    pub fn abort(&self) {
        let mut state = lock(&self.state);
        let all = state.communicators.take_all();
        if !all.is_empty() && state.flights().next().is_some() && self.board().has_remote_ranks() {
            thread::sleep(HEAD_START);
        }
        communicators::abort(all);
        for lane in std::mem::take(&mut state.lanes).into_values() {
            // An abort may return before the work has ended, and its buffers are freed next.
            match lane.stream().record().and_then(|end| self.gpu.stream().wait(&end)) {
                Ok(()) => state.ended.extend(lane.flights().iter().cloned()),
                Err(_) => std::mem::forget(lane),
            }
        }
    }

    /// What the watchdog's thread does until [`stop`](Self::stop).
    pub fn keep_watch(&self) {
        while !self.stopped.load(Ordering::Acquire) {
            let advanced = self.advance(&mut lock(&self.state), |_| true);
            match advanced {
                Ok(busy) => thread::park_timeout(if busy { BUSY } else { QUIET }),
                Err(error) => return drop(self.fail(&error)),
            }
        }
    }

    /// Ends the watch, and hands over the communicators.
    pub fn stop(&self) -> Vec<Communicator> {
        self.stopped.store(true, Ordering::Release);
        lock(&self.state).communicators.take_all()
    }

    fn board(&self) -> &Board {
        self.seat.board()
    }

    /// [`advance`](Self::advance) on a thread of the rank's.
    fn step(&self, awaited: impl Fn(&Flight) -> bool) -> Result<bool> {
        let mut state = lock(&self.state);
        let (advanced, _ended) =
            (self.advance(&mut state, awaited), std::mem::take(&mut state.ended));
        drop(state);
        advanced
    }

    /// Does what can be done without waiting, and says whether an `awaited` flight is left. A
    /// failure halts the job before the state is unlocked, so NCCL gets no call after it.
    fn advance(&self, state: &mut State, awaited: impl Fn(&Flight) -> bool) -> Result<bool> {
        self.board().running()?;
        let State { communicators, lanes, ended } = state;
        for lane in lanes.values_mut() {
            if let Err(error) = lane.advance(communicators, ended) {
                self.board().halt(&self.cause(error, lane));
                self.board().running()?;
            }
        }
        Ok(state.flights().any(awaited))
    }

    /// The best account of a lane's failure.
    fn cause(&self, error: Error, lane: &Lane) -> Error {
        if !matches!(error.kind(), ErrorKind::Backend | ErrorKind::Network) {
            return error;
        }
        let (start, mut tickets) = (Instant::now(), lane.flights().iter().map(|f| &f.ticket));
        while start.elapsed() < INQUEST {
            if let Some(cause) = tickets.clone().find_map(|ticket| ticket.watch().err()) {
                return cause;
            }
            thread::sleep(BUSY);
        }
        let place =
            tickets.next().map_or_else(String::new, |ticket| format!(" in {}", ticket.place()));
        error.about(format_args!("rank {} failed{place}", self.seat.rank()))
    }
}

impl State {
    fn flights(&self) -> impl Iterator<Item = &Flight> {
        self.lanes.values().flat_map(Lane::flights).map(Arc::as_ref)
    }
}
