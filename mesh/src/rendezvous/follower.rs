//! The other ranks' side of the rendezvous: each calls rank 0 until the list of all has come.

use std::cell::RefCell;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};
use std::{fmt, io, thread};

use shardwise_tensor::{Error, ErrorKind, Result};

use super::connection::{Connection, Listener, invalid, is_closed};
use super::key::Tag;
use super::master::Master;
use super::network::{Network, broken, encode};
use super::protocol::{RETRY, Rendezvous, Reply, Request};
use super::store::Store;
use crate::stopwatch::Stopwatch;

/// The longest pause between two calls.
const HEARTBEAT: Duration = Duration::from_secs(5);

/// How long a rank 0 that has gone is given to come back.
const RESTART: Duration = Duration::from_secs(3);

/// How long a port that another key signed may stand in torchrun's store before ranks on other
/// hosts take it for rank 0's. A rank 0 with their key would have replaced it.
const FOREIGN_PORT: Duration = Duration::from_secs(10);

pub(super) fn follow(job: &Rendezvous) -> Result<Network> {
    let follower = RefCell::new(Follower {
        job,
        start: Stopwatch::start(),
        next_call: Instant::now(),
        store: None,
        port: job.master.port,
        foreign_since: None,
        absent: None,
        attempt: None,
        lost_since: None,
        awaited: "rank 0 to launch".into(),
    });
    let what = fmt::from_fn(|f| f.write_str(&follower.borrow().awaited));
    job.monitor.poll_until(what, &[], || follower.borrow_mut().step())
}

struct Follower<'a> {
    job: &'a Rendezvous<'a>,
    start: Stopwatch,
    next_call: Instant,
    store: Option<Store>,
    /// Rank 0's.
    port: u16,
    foreign_since: Option<Instant>,
    /// Whom rank 0 was waiting for when it last answered.
    absent: Option<String>,
    attempt: Option<Attempt>,
    /// Set while rank 0, which has answered before, is known to have gone.
    lost_since: Option<Stopwatch>,
    /// It completes "waiting for".
    awaited: String,
}

/// A follower's part in the launch that has this `nonce`.
struct Attempt {
    nonce: Tag,
    leader: SocketAddr,
    network: Network,
}

impl Follower<'_> {
    /// A rank that has joined calls again, ever more rarely, to learn whether rank 0 is still there,
    /// and whom a timeout should name.
    fn step(&mut self) -> Result<Option<Network>> {
        if let Some(attempt) = self.attempt.take_if(|attempt| attempt.network.is_complete()) {
            return Ok(Some(attempt.network));
        }
        if Instant::now() < self.next_call {
            return self.job.monitor.failure().map_or(Ok(None), Err);
        }
        match self.call() {
            Ok((Reply::Welcome { absent, leader, nonce }, here)) => {
                self.awaited = format!("{absent} to launch");
                (self.absent, self.lost_since) = (Some(absent), None);
                self.attempt.take_if(|attempt| attempt.nonce != nonce);
                if let (Some(leader), None) = (leader, &self.attempt) {
                    self.attempt = Some(self.listen(nonce, leader, here).map_err(broken)?);
                    self.store = None;
                    // The next call, which tells rank 0, is due at once.
                    return Ok(None);
                }
            }
            Ok((Reply::Refused(why), _)) => return Err(self.refused(why)),
            Err(cause) => self.miss(cause)?,
        }
        let pause = match self.has_joined() {
            true => (self.start.elapsed() / 2).clamp(25 * RETRY, HEARTBEAT),
            false => (self.start.elapsed() / 8).clamp(RETRY, 25 * RETRY),
        };
        self.next_call = Instant::now() + pause;
        Ok(None)
    }

    /// Whether it has joined a rank 0 that is still there.
    fn has_joined(&self) -> bool {
        self.attempt.is_some() && self.lost_since.is_none()
    }

    /// Begins to take calls: `here`, or on rank 0's interface if that is only this host's loopback.
    fn listen(&self, nonce: Tag, leader: SocketAddr, here: IpAddr) -> io::Result<Attempt> {
        let ip = if self.job.master.leads_to_others(here) { here } else { leader.ip() };
        let key = self.job.launch_key(&nonce);
        let listener = Listener::bind((ip, 0).into(), &key)?;
        Ok(Attempt {
            nonce,
            leader,
            network: Network::start(self.job.monitor, listener, key, None)?,
        })
    }

    /// Takes in a call that failed.
    fn miss(&mut self, cause: io::Error) -> Result<()> {
        let name = self.job.master.name(self.port);
        let Some(absent) = &self.absent else {
            self.awaited = format!("rank 0 to launch at {name} ({cause})");
            return if self.is_refusal(&cause) { Err(self.refused(cause)) } else { Ok(()) };
        };
        // Rank 0 also closes the port when all have come, and then the list is on its way.
        let has_gone = match &self.attempt {
            Some(attempt) => is_closed(attempt.leader),
            None => cause.kind() == io::ErrorKind::ConnectionRefused,
        };
        if !has_gone && self.lost_since.is_none() {
            self.awaited = format!("rank 0 to answer again at {name} ({cause})");
            return Ok(());
        }
        let left = format!("left while it waited for {absent} to launch");
        self.awaited = format!("rank 0, which {left}");
        if self.lost_since.get_or_insert_with(Stopwatch::start).elapsed() >= RESTART {
            return Err(Error::new(ErrorKind::PeerFailed, format!("rank 0 was lost: it {left}")));
        }
        Ok(())
    }

    /// Under torchrun, a port that refuses may be that of an earlier attempt, in other hands now.
    fn is_refusal(&self, cause: &io::Error) -> bool {
        let Master { store, is_local, .. } = &self.job.master;
        let is_foreign = self.foreign_since.is_some_and(|since| since.elapsed() >= FOREIGN_PORT);
        cause.kind() == io::ErrorKind::PermissionDenied
            && (store.is_none() || is_foreign && !is_local)
    }

    fn refused(&self, cause: impl fmt::Display) -> Error {
        let name = self.job.master.name(self.port);
        Error::new(ErrorKind::Store, format!("rank 0 at {name} refused this rank: {cause}"))
    }

    /// Gives rank 0's reply, and the address from which it was called.
    fn call(&mut self) -> io::Result<(Reply, IpAddr)> {
        if !self.has_joined()
            && let Some(port) = self.job.with_store(&mut self.store, Store::port)
        {
            let is_foreign =
                port.as_ref().is_err_and(|e| e.kind() == io::ErrorKind::PermissionDenied);
            self.foreign_since =
                is_foreign.then(|| self.foreign_since.unwrap_or_else(Instant::now));
            self.port =
                port?.ok_or_else(|| io::Error::other("torchrun's store has no word of it"))?;
        }
        let mut reply = Err(io::ErrorKind::AddrNotAvailable.into());
        for address in self.job.master.addresses(self.port)? {
            reply = reply.or_else(|earlier: io::Error| match earlier.kind() {
                io::ErrorKind::PermissionDenied => Err(earlier),
                _ => self.call_at(address),
            });
        }
        reply
    }

    /// Once rank 0 has proved itself, its reply is waited for until the deadline.
    fn call_at(&self, address: SocketAddr) -> io::Result<(Reply, IpAddr)> {
        let Rendezvous { launcher, key, monitor, .. } = self.job;
        let (mut connection, start) = (Connection::call(address, key)?, Instant::now());
        let listening = self.attempt.as_ref().map(|it| (it.nonce, it.network.address()));
        connection.send(&encode(&Request {
            rank: launcher.rank(),
            size: launcher.size(),
            listening,
        }));
        let is_complete = || self.attempt.as_ref().is_some_and(|it| it.network.is_complete());
        while monitor.running().is_ok() && !is_complete() {
            if let Some(reply) = connection.receive()? {
                let here = connection.stream.local_addr()?.ip().to_canonical();
                return Ok((postcard::from_bytes(&reply).map_err(invalid)?, here));
            }
            let is_overdue = self.start.elapsed() >= monitor.timeout();
            if start.elapsed() >= self.job.patience() && (is_overdue || !connection.is_trusted()) {
                break;
            }
            connection.flush()?;
            thread::sleep((start.elapsed() / 16).clamp(Duration::from_millis(1), RETRY));
        }
        Err(io::ErrorKind::TimedOut.into())
    }
}
