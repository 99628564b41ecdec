//! The monitor's messages, over sockets that are opened when they are first needed.
//!
//! One thread does all reading and writing, so a collective pays for a queue and not for system
//! calls. A socket that closes is how a killed process is noticed.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

use mio::{Events, Interest, Poll, Token, Waker};
use serde::{Deserialize, Serialize};
use shardwise_tensor::{Error, ErrorKind, Result};

use super::connection::{CALLER_PATIENCE, Connection, Listener, invalid};
use super::key::Key;
use crate::monitor::{Link, Monitor, overlay};
use crate::sync::lock;

/// The token of the waker, the listener, and callers that have not proved themselves.
const DOOR: Token = Token(0);
const READY: Interest = Interest::READABLE.add(Interest::WRITABLE);

/// How often a rank is called again after it hung up early, as it may in a crowd of callers.
const REDIALS: usize = 16;

#[derive(Serialize, Deserialize)]
enum Frame<'a> {
    /// A caller's first message: its rank.
    Hello(usize),
    /// Where each rank listens. It comes from rank 0 once all have joined, and spreads as news does.
    Addresses(Vec<SocketAddr>),
    Monitor(&'a [u8]),
}

/// This process's connections to the others, for one launch.
pub(crate) struct Network {
    monitor: Arc<Monitor>,
    address: SocketAddr,
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

struct Shared {
    waker: Waker,
    /// Whether the thread will look at the monitor's messages without another waking.
    is_woken: AtomicBool,
    is_complete: AtomicBool,
    is_stopped: AtomicBool,
    usage: Mutex<Usage>,
}

/// What the monitor's messages have cost this process.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Usage {
    /// Sent and received.
    pub messages: usize,
    /// Their bytes, without four for the length and 32 for the tag.
    pub bytes: usize,
    /// The most connections that were open at once.
    pub sockets: usize,
}

impl Network {
    /// Begins to take calls. Rank 0 has the `addresses`, and the others wait for them.
    pub(super) fn start(
        monitor: &Arc<Monitor>,
        mut listener: Listener,
        key: Key,
        addresses: Option<Vec<SocketAddr>>,
    ) -> io::Result<Self> {
        let (poll, address) = (Poll::new()?, listener.address);
        poll.registry().register(&mut listener.socket, DOOR, Interest::READABLE)?;
        let waker = Waker::new(poll.registry(), DOOR)?;
        let (is_woken, is_complete, is_stopped, usage) = Default::default();
        let shared = Arc::new(Shared { waker, is_woken, is_complete, is_stopped, usage });
        let mut sockets = Sockets {
            monitor: monitor.clone(),
            shared: shared.clone(),
            poll,
            listener,
            key,
            addresses: Vec::new(),
            peers: HashMap::new(),
            routes: HashMap::new(),
            due: BTreeSet::from([DOOR]),
            last_token: DOOR,
        };
        let thread = thread::Builder::new().name("network".into()).spawn(move || {
            addresses.into_iter().for_each(|addresses| sockets.learn(addresses, None));
            if let Err(cause) = sockets.run() {
                sockets.monitor.halt(&broken(cause));
            }
        })?;
        Ok(Self { monitor: monitor.clone(), address, shared, thread: Some(thread) })
    }

    /// Whether every rank has joined.
    pub(super) fn is_complete(&self) -> bool {
        self.shared.is_complete.load(Ordering::Acquire)
    }

    /// Where this process listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub fn usage(&self) -> Usage {
        *lock(&self.shared.usage)
    }

    /// Waits for the other processes to end too, and returns the failure of any.
    pub fn close(&self) -> Result<()> {
        self.monitor.close(|| Ok(true))?;
        tracing::debug!(address = %self.address(), usage = ?self.usage(), "leaving the job");
        self.monitor.failure().map_or(Ok(()), Err)
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        self.shared.is_stopped.store(true, Ordering::Release);
        if let (Ok(()), Some(thread)) = (self.shared.waker.wake(), self.thread.take()) {
            drop(thread.join());
        }
    }
}

impl Link for Shared {
    fn flush(&self) -> Result<()> {
        match self.is_woken.swap(true, Ordering::AcqRel) {
            true => Ok(()),
            false => self.waker.wake().map_err(broken),
        }
    }
}

/// What the thread owns.
struct Sockets {
    monitor: Arc<Monitor>,
    shared: Arc<Shared>,
    poll: Poll,
    listener: Listener,
    key: Key,
    addresses: Vec<SocketAddr>,
    /// Two ranks that call each other at once have two connections.
    peers: HashMap<Token, Peer>,
    /// The one connection on which each rank is sent to, which keeps the order. None if it is lost.
    routes: HashMap<usize, Token>,
    /// Those that may have something to read or to write.
    due: BTreeSet<Token>,
    last_token: Token,
}

struct Peer {
    rank: usize,
    connection: Connection,
    redials: usize,
}

impl Sockets {
    fn run(&mut self) -> io::Result<()> {
        let mut events = Events::with_capacity(256);
        loop {
            let is_last_round = self.shared.is_stopped.load(Ordering::Acquire);
            self.shared.is_woken.store(false, Ordering::SeqCst);
            self.take_outgoing();
            while let Some(token) = self.due.pop_first() {
                if token == DOOR {
                    self.answer()?
                } else {
                    self.exchange(token)
                }
                self.take_outgoing();
            }
            if is_last_round {
                return Ok(());
            }
            // Callers that say nothing cause no event, and may be keeping others out.
            let timeout = (self.listener.callers() > 0).then_some(CALLER_PATIENCE / 4);
            match self.poll.poll(&mut events, timeout) {
                Err(cause) if cause.kind() != io::ErrorKind::Interrupted => return Err(cause),
                _ => self.due.extend(events.iter().map(|event| event.token())),
            }
            self.due.extend(timeout.map(|_| DOOR));
        }
    }

    fn take_outgoing(&mut self) {
        if !self.addresses.is_empty() {
            for (rank, message) in self.monitor.outgoing() {
                self.count(&message);
                self.send(rank, &Frame::Monitor(&message));
            }
        }
    }

    fn answer(&mut self) -> io::Result<()> {
        // A listener that was full gets no new event for the callers that it left waiting.
        let was_busy = self.listener.callers() > 0;
        let admitted =
            self.listener.accept(|new| self.poll.registry().register(new, DOOR, READY))?;
        if was_busy || !admitted.is_empty() {
            self.poll.registry().reregister(&mut self.listener.socket, DOOR, Interest::READABLE)?;
        }
        for (mut connection, hello) in admitted {
            if let Ok(Frame::Hello(rank)) = postcard::from_bytes(&hello)
                && rank < self.monitor.size()
            {
                let token = self.route_to(rank);
                self.poll.registry().reregister(&mut connection.stream, token, READY)?;
                self.insert(token, Peer { rank, connection, redials: 0 });
            }
        }
        Ok(())
    }

    /// Reads before it writes, so that the last words of a process that has gone are heard.
    fn exchange(&mut self, token: Token) {
        let Some(mut peer) = self.peers.remove(&token) else { return };
        let mut talk = || {
            while let Some(frame) = peer.connection.receive()? {
                match postcard::from_bytes(&frame).map_err(invalid)? {
                    Frame::Monitor(message) => {
                        self.count(message);
                        self.monitor.deliver(peer.rank, message).map_err(invalid)?;
                    }
                    Frame::Addresses(all) if all.len() == self.monitor.size() => {
                        self.learn(all, Some(peer.rank));
                    }
                    _ => return Err(invalid("it sent something out of turn")),
                }
            }
            peer.connection.flush()
        };
        let Err(cause) = talk() else { return drop(self.peers.insert(token, peer)) };
        use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
        let hung_up = matches!(cause.kind(), BrokenPipe | ConnectionReset | UnexpectedEof);
        match (peer.connection.is_trusted(), hung_up) {
            (true, true) => self.monitor.lose(peer.rank, "its process ended"),
            (true, false) => self.monitor.lose(peer.rank, cause),
            (false, true) if peer.redials < REDIALS => {
                self.dial(peer.rank, token, peer.connection.held, peer.redials + 1);
            }
            (false, _) => self.unreachable(peer.rank, cause),
        }
    }

    fn learn(&mut self, addresses: Vec<SocketAddr>, from: Option<usize>) {
        if !self.addresses.is_empty() {
            return;
        }
        self.addresses.clone_from(&addresses);
        let (frame, me) = (Frame::Addresses(addresses), self.monitor.local_ranks().start);
        for rank in overlay(me, self.monitor.size()).filter(|&rank| Some(rank) != from) {
            self.send(rank, &frame);
        }
        self.monitor.attach(self.shared.clone());
        self.shared.is_complete.store(true, Ordering::Release);
    }

    fn send(&mut self, rank: usize, frame: &Frame) {
        let Some(token) = self.routes.get(&rank) else {
            let (hello, token) =
                (Frame::Hello(self.monitor.local_ranks().start), self.route_to(rank));
            return self.dial(rank, token, vec![encode(&hello), encode(frame)], 0);
        };
        if let Some(peer) = self.peers.get_mut(token) {
            peer.connection.send(&encode(frame));
            self.due.insert(*token);
        }
    }

    fn dial(&mut self, rank: usize, token: Token, messages: Vec<Vec<u8>>, redials: usize) {
        let called =
            Connection::call(self.addresses[rank], &self.key).and_then(|mut connection| {
                self.poll.registry().register(&mut connection.stream, token, READY)?;
                connection.held = messages;
                Ok(connection)
            });
        match called {
            Ok(connection) => self.insert(token, Peer { rank, connection, redials }),
            Err(cause) => self.unreachable(rank, cause),
        }
    }

    fn unreachable(&self, rank: usize, cause: io::Error) {
        let (me, address) = (self.monitor.local_ranks().start, self.addresses[rank]);
        self.monitor.lose(rank, format_args!("rank {me} cannot reach it at {address}: {cause}"));
    }

    /// A token for a new connection with `rank`, which is its route if it has none.
    fn route_to(&mut self, rank: usize) -> Token {
        self.last_token.0 += 1;
        self.routes.entry(rank).or_insert(self.last_token);
        self.last_token
    }

    fn insert(&mut self, token: Token, peer: Peer) {
        self.peers.insert(token, peer);
        self.due.insert(token);
        let usage = &mut *lock(&self.shared.usage);
        usage.sockets = usage.sockets.max(self.peers.len());
    }

    fn count(&self, message: &[u8]) {
        let usage = &mut *lock(&self.shared.usage);
        usage.messages += 1;
        usage.bytes += message.len();
    }
}

pub(super) fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_extend(value, Vec::new()).expect("messages are plain data")
}

pub(super) fn broken(cause: io::Error) -> Error {
    Error::new(ErrorKind::Network, format!("cannot reach the other ranks: {cause}"))
}
