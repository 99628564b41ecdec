//! The board's notices, over a socket to each other process.
//!
//! One thread does all reading and writing, so a collective pays for a queue and not for a system
//! call to each member. A socket that closes is how a killed process is noticed.

use std::collections::BTreeMap;
use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::thread::{self, JoinHandle};

use mio::{Events, Interest, Poll, Token, Waker};
use shardwise_tensor::{Error, ErrorKind, Result};

use super::wire::Wire;
use crate::board::{Board, Link};
use crate::lock;

/// The longest notice.
const MAX_NOTICE: usize = 64 << 20;

pub(super) struct Sockets {
    waker: Waker,
    queue: Mutex<Queue>,
    /// The ranks with which something is left to hear or to say.
    staying: Mutex<Vec<usize>>,
    stopped: AtomicBool,
}

#[derive(Default)]
struct Queue {
    notices: Vec<(Vec<usize>, Vec<u8>)>,
    /// Whether the empty notice, which is a process's last, has been queued.
    said_goodbye: bool,
}

struct Peer {
    wire: Wire,
    heard_goodbye: bool,
}

impl Sockets {
    /// Links `board`, which runs `rank` alone, to the others.
    pub fn attach(
        board: &Arc<Board>,
        rank: usize,
        wires: BTreeMap<usize, Wire>,
    ) -> io::Result<(Arc<Self>, JoinHandle<()>)> {
        let (poll, mut peers) = (Poll::new()?, BTreeMap::new());
        for (rank, mut wire) in wires {
            let interest = Interest::READABLE | Interest::WRITABLE;
            poll.registry().register(&mut wire.stream, Token(rank), interest)?;
            peers.insert(rank, Peer { wire, heard_goodbye: false });
        }
        let sockets = Arc::new(Self {
            waker: Waker::new(poll.registry(), Token(rank))?,
            queue: Mutex::default(),
            staying: Mutex::new(peers.keys().copied().collect()),
            stopped: false.into(),
        });
        board.attach(rank..rank + 1, sockets.clone());
        let (own, board) = (sockets.clone(), Arc::downgrade(board));
        let thread = thread::Builder::new().name("notices".into()).spawn(move || {
            if let (Err(cause), Some(board)) = (own.run(poll, peers, &board), board.upgrade()) {
                board.halt(&broken(cause));
            }
        })?;
        Ok((sockets, thread))
    }

    pub fn say_goodbye(&self, to: &[usize]) -> Result<()> {
        self.send(to, &[])
    }

    pub fn staying(&self) -> Vec<usize> {
        lock(&self.staying).clone()
    }

    /// Makes the thread close the sockets and end.
    pub fn stop(&self) -> io::Result<()> {
        self.stopped.store(true, Ordering::Release);
        self.waker.wake()
    }

    fn run(
        &self,
        mut poll: Poll,
        mut peers: BTreeMap<usize, Peer>,
        board: &Weak<Board>,
    ) -> io::Result<()> {
        let (mut events, mut said_goodbye) = (Events::with_capacity(256), false);
        // A greeting may have brought notices with it, of which no event will tell.
        let mut ready: Vec<usize> = peers.keys().copied().collect();
        while let (false, Some(board)) = (self.stopped.load(Ordering::Acquire), board.upgrade()) {
            for (to, notice) in std::mem::take(&mut lock(&self.queue).notices) {
                said_goodbye |= notice.is_empty();
                for rank in &to {
                    peers.entry(*rank).and_modify(|peer| peer.wire.push(&notice));
                }
                ready.extend(to);
            }
            ready.sort_unstable();
            ready.dedup();
            for rank in ready.drain(..) {
                let Some(peer) = peers.get_mut(&rank) else { continue };
                let parted = match peer.exchange(&board) {
                    Ok(flushed) => flushed && said_goodbye && peer.heard_goodbye,
                    Err(_) if peer.heard_goodbye => true,
                    Err(cause) => {
                        board.lose(rank, cause);
                        true
                    }
                };
                if parted {
                    peers.remove(&rank);
                    lock(&self.staying).retain(|&other| other != rank);
                }
            }
            drop(board);
            match poll.poll(&mut events, None) {
                Err(cause) if cause.kind() != io::ErrorKind::Interrupted => return Err(cause),
                _ => ready.extend(events.iter().map(|event| event.token().0)),
            }
        }
        Ok(())
    }
}

impl Peer {
    /// Reads before it writes, so that the last words of a process that has gone are heard.
    fn exchange(&mut self, board: &Board) -> io::Result<bool> {
        while let Some(notice) = self.wire.receive(MAX_NOTICE)? {
            if notice.is_empty() {
                self.heard_goodbye = true;
            } else {
                board.deliver(&notice).map_err(io::Error::other)?;
            }
        }
        self.wire.flush()
    }
}

impl Link for Sockets {
    fn send(&self, to: &[usize], message: &[u8]) -> Result<()> {
        let mut queue = lock(&self.queue);
        if queue.said_goodbye {
            return Ok(());
        }
        queue.said_goodbye = message.is_empty();
        queue.notices.push((to.into(), message.into()));
        // The thread has been woken for any earlier one, and takes them all.
        let first = queue.notices.len() == 1;
        drop(queue);
        if first { self.waker.wake().map_err(broken) } else { Ok(()) }
    }
}

pub(super) fn broken(cause: io::Error) -> Error {
    Error::new(ErrorKind::Network, format!("cannot reach the other ranks: {cause}"))
}
