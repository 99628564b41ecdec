//! One launch's messages: the monitor's, and the stages of its collectives.
//!
//! A collective's messages carry a tag for their group and stage, and MPI keeps those of one tag in
//! order. So groups need no communicators, and different groups may complete in any order.
//!
//! Sends start at once, so that they overlap the check. Receives wait for the members to agree, so
//! no message is ever read as another. Work that fails its check stays where it is for that reason
//! too, in the way of all later work of its group.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::ptr::slice_from_raw_parts_mut;
use std::sync::{Arc, Mutex};

use shardwise_tensor::Result;
use smallvec::SmallVec;

use super::calls::{Communicator, Library, Request};
use super::relay::{Message, Relay};
use crate::members::GroupId;
use crate::monitor::{Check, Monitor};
use crate::sync::lock;

/// The tag of the monitor's messages.
const CONTROL: c_int = 0;

/// The most stages of a collective, each with a tag of its own.
pub(super) const STAGES: usize = 2;

/// Where a collective's buffers are left once its messages have arrived.
pub(super) type Delivery = Arc<Mutex<Option<Relay>>>;

/// MPI reads and writes the buffers in here, so it ends only through [`close`](Self::close).
pub(super) struct Traffic {
    monitor: Arc<Monitor>,
    wire: Wire,
    /// Set while the communicator is being made.
    opening: Option<Request>,
    outgoing: VecDeque<(Request, Arc<[u8]>)>,
    incoming: VecDeque<(Request, usize, Vec<u8>)>,
    /// In the order in which it was started.
    work: Vec<Work>,
}

struct Wire {
    communicator: Communicator,
    message_bytes: usize,
}

/// A collective on its way.
struct Work {
    check: Check,
    /// Taken at the end.
    relay: Option<Relay>,
    issued: Issued,
    requests: Vec<Request>,
    delivery: Delivery,
}

/// Which of a collective's messages MPI has been given.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Issued {
    Nothing,
    FirstSends,
    FirstStage,
    All,
}

impl Traffic {
    pub fn new(
        library: &mut Library,
        monitor: &Arc<Monitor>,
        message_bytes: usize,
    ) -> Result<Self> {
        let (communicator, opening) = library.duplicate_world()?;
        let (wire, (outgoing, incoming, work)) =
            (Wire { communicator, message_bytes }, Default::default());
        Ok(Self {
            monitor: monitor.clone(),
            wire,
            opening: Some(opening),
            outgoing,
            incoming,
            work,
        })
    }

    pub fn monitor(&self) -> &Arc<Monitor> {
        &self.monitor
    }

    /// Whether every process has joined this launch.
    pub fn is_open(&self) -> bool {
        self.opening.is_none()
    }

    pub fn has_work(&self) -> bool {
        !self.work.is_empty()
    }

    /// Whether the launch may end. After a failure, work may never complete.
    pub fn is_idle(&self) -> bool {
        self.outgoing.is_empty() && (self.work.is_empty() || self.monitor.failure().is_some())
    }

    /// Takes charge of a collective, which goes on whether or not anybody waits for it.
    pub fn start(&mut self, check: &Check, relay: Relay) -> Result<Delivery> {
        let (check, relay, delivery) = (check.clone(), Some(relay), Delivery::default());
        let (issued, requests) = (Issued::Nothing, Vec::new());
        self.work.push(Work { check, relay, issued, requests, delivery: delivery.clone() });
        self.advance_work().map(|()| delivery)
    }

    /// Does whatever can be done without waiting.
    pub fn advance(&mut self) -> Result<()> {
        if let Some(opening) = &mut self.opening {
            if !opening.is_done()? {
                return Ok(());
            }
            self.opening = None;
        }
        self.receive_control()?;
        self.send_control()?;
        self.advance_work()
    }

    pub fn send_control(&mut self) -> Result<()> {
        for (rank, message) in self.monitor.outgoing() {
            // SAFETY: the message is kept beside the request.
            let request = unsafe { self.wire.communicator.send(&*message, rank, CONTROL)? };
            self.outgoing.push_back((request, message));
        }
        while let Some((request, _)) = self.outgoing.front_mut()
            && request.is_done()?
        {
            self.outgoing.pop_front();
        }
        Ok(())
    }

    /// Ends idle traffic. After a failure the communicator may hold messages that nobody wanted, so
    /// it is left where no later one can inherit them, and so are the buffers that MPI still has.
    pub fn close(self) -> Result<()> {
        if self.monitor.failure().is_none() {
            return self.wire.communicator.free();
        }
        self.work.into_iter().filter(|work| !work.requests.is_empty()).for_each(std::mem::forget);
        std::mem::forget(self.incoming);
        Ok(())
    }

    fn receive_control(&mut self) -> Result<()> {
        while let Some((from, length)) = self.wire.communicator.probe(CONTROL)? {
            let mut message = vec![0; length];
            // SAFETY: the message is kept beside the request, and is read only once that is done.
            let request = unsafe { self.wire.communicator.receive(&mut *message, from, CONTROL)? };
            self.incoming.push_back((request, from, message));
        }
        // A long message needs its sender's help, and holds up that sender's later ones only.
        let (mut at, mut held_up) = (0, Vec::new());
        while let Some((request, from, _)) = self.incoming.get_mut(at) {
            if held_up.contains(from) || !request.is_done()? {
                held_up.push(*from);
                at += 1;
            } else if let Some((_, from, message)) = self.incoming.remove(at) {
                self.monitor.deliver(from, &message)?;
            }
        }
        Ok(())
    }

    /// Nothing gets further than the earlier work of its group has.
    fn advance_work(&mut self) -> Result<()> {
        let mut limits = SmallVec::<[(GroupId, Issued); 4]>::new();
        let advanced = self.work.iter_mut().try_for_each(|work| {
            let group = work.check.members().id();
            let at = limits.iter().position(|(id, _)| *id == group).unwrap_or_else(|| {
                limits.push((group, Issued::All));
                limits.len() - 1
            });
            let limit = &mut limits[at].1;
            work.advance(&mut self.wire, *limit).inspect(|()| *limit = work.issued.min(*limit))
        });
        self.work.retain(|work| work.relay.is_some());
        advanced
    }
}

impl Work {
    fn advance(&mut self, wire: &mut Wire, limit: Issued) -> Result<()> {
        let Some(&number) = self.check.communicator_id().and_then(<[u8]>::first_chunk) else {
            return Ok(());
        };
        let tag = CONTROL + 1 + (u32::from_le_bytes(number) as usize * STAGES) as c_int;
        while let Some(relay) = &self.relay {
            let after_first = if relay.is_last() { Issued::All } else { Issued::FirstStage };
            match self.issued {
                Issued::Nothing if limit > Issued::Nothing => {
                    self.send(wire, tag)?;
                    self.issued = Issued::FirstSends;
                    self.relay.iter_mut().try_for_each(Relay::keep_own)?;
                }
                Issued::FirstSends if limit > Issued::FirstSends && self.check.has_passed() => {
                    self.receive(wire, tag)?;
                    self.issued = after_first;
                }
                Issued::FirstStage if limit == Issued::All && is_done(&mut self.requests)? => {
                    self.relay = self.relay.take().map(Relay::next).transpose()?;
                    self.send(wire, tag + 1).and_then(|()| self.receive(wire, tag + 1))?;
                    self.issued = Issued::All;
                }
                Issued::All if is_done(&mut self.requests)? => {
                    *lock(&self.delivery) = self.relay.take();
                }
                _ => break,
            }
        }
        Ok(())
    }

    fn send(&mut self, wire: &mut Wire, tag: c_int) -> Result<()> {
        for message in self.relay.as_ref().map_or(Ok(vec![]), Relay::sends)? {
            let to = self.check.ranks()[message.member];
            for bytes in chunks(&message, wire.message_bytes) {
                // SAFETY: the relay is kept until the requests are done.
                self.requests.push(unsafe { wire.communicator.send(bytes, to, tag)? });
            }
        }
        Ok(())
    }

    fn receive(&mut self, wire: &mut Wire, tag: c_int) -> Result<()> {
        for message in self.relay.as_ref().map_or(Ok(vec![]), Relay::receives)? {
            let from = self.check.ranks()[message.member];
            for bytes in chunks(&message, wire.message_bytes) {
                // SAFETY: the relay is kept until the requests are done.
                self.requests.push(unsafe { wire.communicator.receive(bytes, from, tag)? });
            }
        }
        Ok(())
    }
}

/// Drops the requests that are done, and says whether that was all of them.
fn is_done(requests: &mut Vec<Request>) -> Result<bool> {
    while let Some(request) = requests.last_mut() {
        if !request.is_done()? {
            return Ok(false);
        }
        requests.pop();
    }
    Ok(true)
}

/// MPI counts in 32 bits. Chunks with one tag arrive in the order in which they were sent.
fn chunks(message: &Message, most: usize) -> impl Iterator<Item = *mut [u8]> {
    let &Message { start, bytes, .. } = message;
    let chunk = move |at| slice_from_raw_parts_mut(start.wrapping_add(at), most.min(bytes - at));
    (0..bytes).step_by(most).map(chunk)
}
