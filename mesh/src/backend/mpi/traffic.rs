//! One launch's messages: the board's notices, and the stages of its collectives.

use std::collections::{BTreeSet, VecDeque};
use std::ffi::c_int;
use std::ptr::slice_from_raw_parts_mut;
use std::sync::{Arc, Mutex};

use itertools::Itertools;
use shardwise_tensor::Result;

use super::calls::{Communicator, Library, Request};
use crate::backend::relay::{Message, Relay};
use crate::board::{Board, Ticket};
use crate::lock;

/// The tag of notices. An empty one is a process's last.
const NOTICE: c_int = 0;

/// Where a collective's buffers are left once its messages have arrived.
pub(super) type Delivery = Arc<Mutex<Option<Relay>>>;

/// MPI reads and writes the buffers in here, so it is dropped only once it is [idle](Self::close).
pub(super) struct Traffic {
    board: Arc<Board>,
    wire: Wire,
    /// Set while the communicator is being made.
    opening: Option<Request>,
    outgoing: VecDeque<(Request, Arc<[u8]>)>,
    incoming: VecDeque<(Request, usize, Vec<u8>)>,
    flights: Vec<Flight>,
    /// The ranks that have not said goodbye, this one included.
    present: BTreeSet<usize>,
    rank: usize,
}

struct Wire {
    communicator: Communicator,
    last_tag: c_int,
    message_bytes: usize,
}

/// A collective on its way.
struct Flight {
    ticket: Ticket,
    /// Taken between stages, and at the end.
    relay: Option<Relay>,
    /// How many stages have been started.
    stages: u64,
    requests: Vec<Request>,
    delivery: Delivery,
}

impl Traffic {
    pub fn new(library: &mut Library, board: &Arc<Board>, message_bytes: usize) -> Result<Self> {
        let (communicator, opening) = library.duplicate_world()?;
        Ok(Self {
            board: board.clone(),
            wire: Wire { communicator, last_tag: library.last_tag, message_bytes },
            opening: Some(opening),
            outgoing: VecDeque::new(),
            incoming: VecDeque::new(),
            flights: Vec::new(),
            present: (0..library.size).collect(),
            rank: library.rank,
        })
    }

    pub fn board(&self) -> &Arc<Board> {
        &self.board
    }

    /// Whether every process has joined this launch.
    pub fn is_open(&self) -> bool {
        self.opening.is_none()
    }

    pub fn has_flights(&self) -> bool {
        !self.flights.is_empty()
    }

    pub fn notify(&mut self, to: &[usize], notice: &[u8]) -> Result<()> {
        if !self.is_open() || !self.present.contains(&self.rank) {
            return Ok(());
        }
        let notice = Arc::<[u8]>::from(notice);
        for &rank in to {
            // SAFETY: the notice is kept beside the request.
            let request = unsafe { self.wire.communicator.send(&*notice, rank, NOTICE)? };
            self.outgoing.push_back((request, notice.clone()));
        }
        Ok(())
    }

    /// Takes charge of a collective, which goes on whether or not anybody waits for it.
    pub fn launch(&mut self, ticket: &Ticket, relay: Relay) -> Delivery {
        let (ticket, relay, delivery) = (ticket.clone(), Some(relay), Delivery::default());
        let requests = Vec::new();
        self.flights.push(Flight {
            ticket,
            relay,
            stages: 0,
            requests,
            delivery: delivery.clone(),
        });
        delivery
    }

    /// Does whatever can be done without waiting.
    pub fn advance(&mut self) -> Result<()> {
        if let Some(opening) = &mut self.opening {
            if !opening.is_done()? {
                return Ok(());
            }
            self.opening = None;
        }
        self.read_notices()?;
        while let Some((request, _)) = self.outgoing.front_mut()
            && request.is_done()?
        {
            self.outgoing.pop_front();
        }
        let advanced =
            self.flights.iter_mut().try_for_each(|flight| flight.advance(&mut self.wire));
        self.flights.retain(|flight| flight.relay.is_some());
        advanced
    }

    /// Says that this process will send no more notices.
    pub fn say_goodbye(&mut self) -> Result<()> {
        let others = (0..self.board.size()).filter(|&rank| rank != self.rank).collect_vec();
        self.notify(&others, &[])?;
        self.present.remove(&self.rank);
        Ok(())
    }

    /// The ranks that this process still waits for. It is idle when there are none.
    pub fn staying(&self) -> Vec<usize> {
        if !self.present.is_empty() {
            return self.present.iter().copied().collect();
        }
        let in_flight =
            self.flights.iter().flat_map(|flight| flight.ticket.ranks().iter().copied());
        in_flight.chain(self.outgoing.front().map(|_| self.rank)).sorted().dedup().collect()
    }

    /// Ends idle traffic. After a failure the communicator may hold messages that nobody wanted, so
    /// it is left where no later one can inherit them.
    pub fn close(self) -> Result<()> {
        if self.board.failure().is_some() { Ok(()) } else { self.wire.communicator.free() }
    }

    fn read_notices(&mut self) -> Result<()> {
        while let Some((from, length)) = self.wire.communicator.probe(NOTICE)? {
            let mut notice = vec![0; length];
            // SAFETY: the notice is kept beside the request, and is read only once that is done.
            let request = unsafe { self.wire.communicator.receive(&mut *notice, from, NOTICE)? };
            self.incoming.push_back((request, from, notice));
        }
        // A long notice needs its sender's help, and holds up that sender's later ones only.
        let (mut at, mut held_up) = (0, Vec::new());
        while let Some((request, from, _)) = self.incoming.get_mut(at) {
            if held_up.contains(from) || !request.is_done()? {
                held_up.push(*from);
                at += 1;
            } else if let Some((_, from, notice)) = self.incoming.remove(at) {
                if notice.is_empty() {
                    self.present.remove(&from);
                } else {
                    self.board.deliver(&notice)?;
                }
            }
        }
        Ok(())
    }
}

impl Flight {
    /// Nothing is sent before the members agree, so no message is ever read as another.
    fn advance(&mut self, wire: &mut Wire) -> Result<()> {
        if self.stages == 0 {
            match self.ticket.verdict() {
                None => return Ok(()),
                Some(Ok(())) => self.start_stage(wire)?,
                Some(Err(_)) => self.relay = None,
            }
        }
        loop {
            while let Some(request) = self.requests.last_mut() {
                if !request.is_done()? {
                    return Ok(());
                }
                self.requests.pop();
            }
            match self.relay.take() {
                None => return Ok(()),
                Some(relay) if relay.is_last() => *lock(&self.delivery) = Some(relay),
                Some(relay) => {
                    self.relay = Some(relay.next()?);
                    self.start_stage(wire)?;
                }
            }
        }
    }

    fn start_stage(&mut self, wire: &mut Wire) -> Result<()> {
        let Self { ticket, relay: Some(relay), stages, requests, .. } = self else { return Ok(()) };
        let Wire { communicator, last_tag, message_bytes } = wire;
        // A sender's messages carry the number of its call, so groups need no communicators and
        // collectives may complete in any order.
        let stage = *stages;
        let tag = |sender: usize| {
            let number = 2 * ticket.signature_of(sender).serial + stage;
            NOTICE + 1 + (number % *last_tag as u64) as c_int
        };
        *stages += 1;
        for message in relay.sends()? {
            let (to, tag) = (ticket.ranks()[message.member], tag(ticket.index()));
            for bytes in chunks(&message, *message_bytes) {
                // SAFETY: the relay is kept until the requests are done.
                requests.push(unsafe { communicator.send(bytes, to, tag)? });
            }
        }
        for message in relay.receives()? {
            let (from, tag) = (ticket.ranks()[message.member], tag(message.member));
            for bytes in chunks(&message, *message_bytes) {
                // SAFETY: as above.
                requests.push(unsafe { communicator.receive(bytes, from, tag)? });
            }
        }
        Ok(())
    }
}

/// MPI counts in 32 bits. Chunks with one tag arrive in the order in which they were sent.
fn chunks(message: &Message, most: usize) -> impl Iterator<Item = *mut [u8]> {
    let &Message { start, bytes, .. } = message;
    let chunk = move |at| slice_from_raw_parts_mut(start.wrapping_add(at), most.min(bytes - at));
    (0..bytes).step_by(most).map(chunk)
}
