//! A stream, and the collectives that are queued for it.

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use shardwise_tensor::Result;
use shardwise_tensor::seam::raw::{Event, Stream};

use super::communicators::Communicators;
use super::plan::{Buffers, Call};
use crate::board::Ticket;
use crate::group::Members;
use crate::stopwatch::Stopwatch;

/// How long the oldest flight may last before the rank looks for a cycle of streams through it.
const JAM: Duration = Duration::from_millis(500);

/// A collective on its way.
pub(super) struct Flight {
    pub ticket: Ticket,
    pub calls: Vec<Call>,
    /// Taken once the rank's own stream has been told to wait for `done`.
    pub buffers: Mutex<Option<Buffers>>,
    /// Whether NCCL sees it only after the members agree.
    pub is_held: bool,
    /// Whether its result is in use.
    pub is_used: AtomicBool,
    /// On the rank's own stream, after the buffers were filled.
    pub filled: Event,
    /// On the lane's stream, after the calls. It is set once they are there.
    pub done: OnceLock<Event>,
}

/// Flights are launched in order, and leave in order once they are done and checked.
pub(super) struct Lane {
    stream: Stream,
    flights: VecDeque<Arc<Flight>>,
    /// How many of them are on the stream.
    launched: usize,
    /// Whether NCCL is putting the next one there.
    is_launching: bool,
    /// When the first of them became the first.
    since: Stopwatch,
    /// Whether the board has been told that the first is slow.
    is_jammed: bool,
    /// The number of each group's last flight to have left.
    passed: HashMap<Members, u64>,
}

impl Lane {
    pub fn new(stream: Stream) -> Self {
        Self {
            stream,
            flights: VecDeque::new(),
            launched: 0,
            is_launching: false,
            since: Stopwatch::start(),
            is_jammed: false,
            passed: HashMap::new(),
        }
    }

    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    pub fn flights(&self) -> &VecDeque<Arc<Flight>> {
        &self.flights
    }

    pub fn push(&mut self, flight: Arc<Flight>) {
        if self.flights.is_empty() {
            self.since = Stopwatch::start();
        }
        self.flights.push_back(flight);
    }

    /// Launches what can be launched, and moves what has ended to `ended`. It never waits for a peer.
    pub fn advance(
        &mut self,
        communicators: &mut Communicators,
        ended: &mut Vec<Arc<Flight>>,
    ) -> Result<()> {
        self.launch(communicators)?;
        while self.first_has_ended(communicators)?
            && let Some(flight) = self.flights.pop_front()
        {
            self.passed.insert(flight.ticket.members().clone(), flight.ticket.number());
            (self.since, self.is_jammed) = (Stopwatch::start(), false);
            self.launched -= 1;
            ended.push(flight);
        }
        Ok(())
    }

    fn launch(&mut self, communicators: &mut Communicators) -> Result<()> {
        while let Some(flight) = self.flights.get(self.launched) {
            if flight.is_held && flight.ticket.verdict().transpose()?.is_none() {
                break;
            }
            let Some(communicator) = communicators.ready(&flight.ticket)? else { break };
            if self.is_launching {
                let done = self.stream.record()?;
                flight.done.get_or_init(|| done);
                self.launched += 1;
            } else {
                self.stream.wait(&flight.filled)?;
                // SAFETY: the flight keeps its buffers until it is done, or until the stream on
                // which they are freed has been told to wait for that.
                unsafe { communicator.launch(&flight.calls, &self.stream)? };
            }
            self.is_launching = !self.is_launching;
        }
        Ok(())
    }

    /// Failures are looked for last, since work that a peer gave up may end with wrong values.
    fn first_has_ended(&mut self, communicators: &Communicators) -> Result<bool> {
        let Some(Flight { ticket, done, .. }) = self.flights.front().map(Arc::as_ref) else {
            return Ok(false);
        };
        let is_done = done.get().map_or(Ok(false), Event::is_done)?;
        communicators.get(ticket).map_or(Ok(false), |communicator| communicator.is_ready())?;
        if ticket.watch()? && is_done {
            return Ok(true);
        }
        let waited = self.since.elapsed();
        if waited >= JAM && !ticket.is_point_to_point() {
            if !std::mem::replace(&mut self.is_jammed, true) {
                ticket.announce_jam(&self.passed);
            }
            ticket.check_jams()?;
        }
        let stage = if done.get().is_some() { "NCCL to finish" } else { "NCCL to connect for" };
        ticket.check_deadline(waited, stage).map(|()| false)
    }
}
