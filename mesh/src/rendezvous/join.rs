//! Each rank calls rank 0, says where it listens, and hangs up. Rank 0 then sends round the list.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fmt, io, thread};

use itertools::Itertools;
use serde::{Deserialize, Serialize};
use shardwise_tensor::{Error, ErrorKind, Result};

use super::connection::{Connection, Listener, invalid};
use super::key::{ADVICE, Key, Tag, random};
use super::master::Master;
use super::network::{Network, broken, encode};
use super::store::Store;
use crate::launcher::Launcher;
use crate::members::name_ranks;
use crate::monitor::Monitor;

/// How long one call may take, and the shortest pause between two.
const DIAL: Duration = Duration::from_secs(3);
const RETRY: Duration = Duration::from_millis(20);

/// How long a port that another key signed may stand in torchrun's store before ranks on other
/// hosts take it for rank 0's. A rank 0 with their key would have replaced it.
const FOREIGN_PORT: Duration = Duration::from_secs(10);

#[derive(Serialize, Deserialize)]
struct Request {
    rank: usize,
    launch: usize,
    /// Where it listens, once it knows on which interface to do that.
    address: Option<SocketAddr>,
}

#[derive(Serialize, Deserialize)]
enum Reply {
    Welcome {
        /// The ranks that are still awaited, in words.
        absent: String,
        /// The address at which other hosts reach rank 0's, once that is known.
        interface: Option<IpAddr>,
        /// It is new for each launch. No process of an earlier one can call the ranks of this.
        nonce: Tag,
    },
    /// Rank 0 is at another of the program's launches.
    Later,
    /// Another process has that rank.
    Taken,
}

/// One process's way into one launch.
pub(super) struct Rendezvous<'a> {
    pub launcher: &'a Launcher,
    pub master: Master,
    /// The job's own key.
    pub key: Key,
    /// How many launches the program has made before.
    pub launch: usize,
    pub monitor: &'a Arc<Monitor>,
}

impl Rendezvous<'_> {
    /// Waits until every process has come.
    pub fn join(&self) -> Result<Network> {
        if self.launcher.rank() == 0 { self.lead() } else { self.follow() }
    }

    fn lead(&self) -> Result<Network> {
        let listener = self.master.listen(&self.key).map_err(|cause| {
            let name = self.master.name(self.master.port);
            let message =
                format!("cannot listen at {name}: {cause}; set MASTER_PORT to a free port");
            Error::new(ErrorKind::Network, message)
        })?;
        let (nonce, size) = (random().map_err(broken)?, self.launcher.size());
        let leader = RefCell::new(Leader {
            job: self,
            interface: Some(listener.address.ip()).filter(|&ip| self.master.leads_to_others(ip)),
            listener,
            nonce,
            addresses: vec![None; size],
            absent: (1..size).collect(),
            unheard: (1..size).collect(),
            store: None,
            announced: None,
            obstacle: String::new(),
        });
        let what = fmt::from_fn(|f| leader.borrow().describe(f));
        let ip =
            self.monitor.poll_until(what, &[], || leader.borrow_mut().step().map_err(broken))?;
        let key = self.key.derive(&[b"launch", &nonce]);
        let own = Listener::bind((ip, 0).into(), &key).map_err(broken)?;
        let all =
            [own.address].into_iter().chain(leader.into_inner().addresses.into_iter().flatten());
        Network::start(self.monitor, own, key, Some(all.collect())).map_err(broken)
    }

    fn follow(&self) -> Result<Network> {
        let follower = RefCell::new(Follower {
            job: self,
            start: Instant::now(),
            next_call: Instant::now(),
            store: None,
            port: self.master.port,
            foreign_since: None,
            interface: None,
            listener: None,
            address: None,
            network: None,
            awaited: "rank 0 to launch".into(),
        });
        let what = fmt::from_fn(|f| f.write_str(&follower.borrow().awaited));
        self.monitor.poll_until(what, &[], || follower.borrow_mut().step())
    }

    /// Runs `request` on torchrun's store, if there is one. A failure drops the connection.
    fn with_store<T>(
        &self,
        connection: &mut Option<Store>,
        request: impl FnOnce(&mut Store) -> io::Result<T>,
    ) -> Option<io::Result<T>> {
        let (address, job) =
            ((self.master.store.as_deref()?, self.master.port), self.launcher.job());
        let connect = || Store::connect(address, job, &self.key, self.patience());
        let answer = connection
            .take()
            .map_or_else(connect, Ok)
            .and_then(|mut store| request(&mut store).inspect(|_| *connection = Some(store)));
        let place = format!("torchrun's store at {}:{}", address.0, address.1);
        Some(answer.map_err(|cause| io::Error::new(cause.kind(), format!("in {place}: {cause}"))))
    }

    fn patience(&self) -> Duration {
        DIAL.min(self.monitor.timeout())
    }
}

struct Leader<'a> {
    job: &'a Rendezvous<'a>,
    listener: Listener,
    nonce: Tag,
    interface: Option<IpAddr>,
    addresses: Vec<Option<SocketAddr>>,
    /// The ranks that have given no address, and those that have not called at all.
    absent: BTreeSet<usize>,
    unheard: BTreeSet<usize>,
    store: Option<Store>,
    /// When the store was last seen to.
    announced: Option<Instant>,
    obstacle: String,
}

impl Leader<'_> {
    /// Answers the callers, and gives this host's address once all ranks have given theirs.
    fn step(&mut self) -> io::Result<Option<IpAddr>> {
        if self.announced.is_none_or(|last| last.elapsed() >= 5 * RETRY) {
            let port = self.listener.address.port();
            let announce = |store: &mut Store| match store.port() {
                Ok(Some(announced)) if announced == port => Ok(()),
                Err(cause) if cause.kind() != io::ErrorKind::PermissionDenied => Err(cause),
                _ => store.announce(port),
            };
            let failure = self.job.with_store(&mut self.store, announce).and_then(Result::err);
            self.obstacle = failure.map_or_else(String::new, |cause| format!(" ({cause})"));
            self.announced = Some(Instant::now());
        }
        for (mut caller, request) in self.listener.accept(|_| Ok(()))? {
            if let (Ok(request), Ok(here)) =
                (postcard::from_bytes(&request), caller.stream.local_addr())
            {
                caller.send(&encode(&self.answer(request, here.ip().to_canonical())));
                // A caller that has gone will call again, or be missed.
                drop(caller.flush());
            }
        }
        Ok(self.interface.filter(|_| self.absent.is_empty()))
    }

    fn answer(&mut self, Request { rank, launch, address }: Request, here: IpAddr) -> Reply {
        let known = self.addresses.get_mut(rank).filter(|_| rank > 0);
        match known {
            _ if launch != self.job.launch => return Reply::Later,
            Some(known) if known.is_none() || *known == address => *known = address,
            _ => return Reply::Taken,
        }
        self.unheard.remove(&rank);
        if address.is_some() {
            self.absent.remove(&rank);
        }
        if self.job.master.leads_to_others(here) {
            self.interface.get_or_insert(here);
        } else if self.unheard.is_empty() {
            // Every rank has come over loopback, so all are on this host.
            self.interface.get_or_insert(Ipv4Addr::LOCALHOST.into());
        }
        Reply::Welcome { absent: self.absent(), interface: self.interface, nonce: self.nonce }
    }

    fn absent(&self) -> String {
        let late = if self.unheard.is_empty() { &self.absent } else { &self.unheard };
        name_ranks(&late.iter().copied().collect_vec())
    }

    fn describe(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} to launch{}", self.absent(), self.obstacle)?;
        if self.listener.refused > 0 {
            write!(f, "\n  a process was refused: {ADVICE}")?;
        }
        Ok(())
    }
}

struct Follower<'a> {
    job: &'a Rendezvous<'a>,
    start: Instant,
    next_call: Instant,
    store: Option<Store>,
    /// Rank 0's.
    port: u16,
    foreign_since: Option<Instant>,
    /// The address of rank 0's host, for a rank that is there too.
    interface: Option<IpAddr>,
    /// Bound at the first call that shows where to, and started once rank 0 knows of it.
    listener: Option<Listener>,
    address: Option<SocketAddr>,
    network: Option<Network>,
    /// It completes "waiting for".
    awaited: String,
}

impl Follower<'_> {
    /// A rank that has joined calls again, ever more rarely, to learn whom a timeout should name.
    fn step(&mut self) -> Result<Option<Network>> {
        if let Some(network) = self.network.take_if(|network| network.is_complete()) {
            return Ok(Some(network));
        }
        if Instant::now() < self.next_call {
            return self.job.monitor.failure().map_or(Ok(None), Err);
        }
        let (has_joined, rank) = (self.network.is_some(), self.job.launcher.rank());
        match self.call() {
            Ok(Reply::Welcome { absent, interface, nonce }) => {
                (self.awaited, self.interface) = (format!("{absent} to launch"), interface);
                if let Some(listener) = self.listener.take() {
                    let key = self.job.key.derive(&[b"launch", &nonce]);
                    let network =
                        Network::start(self.job.monitor, listener.with_key(&key), key, None);
                    (self.network, self.store) = (Some(network.map_err(broken)?), None);
                }
            }
            _ if has_joined => {}
            Ok(Reply::Later) => self.awaited = "rank 0 to reach this launch".into(),
            Ok(Reply::Taken) => {
                let cause = format!("another process has joined as rank {rank}");
                return Err(
                    self.refused(format_args!("{cause}; give each job its own MASTER_PORT"))
                );
            }
            Err(cause) if self.is_refusal(&cause) => return Err(self.refused(cause)),
            Err(cause) => {
                let name = self.job.master.name(self.port);
                self.awaited = format!("rank 0 to launch at {name} ({cause})");
            }
        }
        let pause = match self.network {
            Some(_) => (self.start.elapsed() / 2).max(25 * RETRY),
            None => (self.start.elapsed() / 8).clamp(RETRY, 25 * RETRY),
        };
        self.next_call = Instant::now() + pause;
        Ok(None)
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

    fn call(&mut self) -> io::Result<Reply> {
        if self.network.is_none()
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

    fn call_at(&mut self, leader: SocketAddr) -> io::Result<Reply> {
        let Rendezvous { launcher, master, key, launch, monitor } = self.job;
        let (mut connection, start, mut has_asked) =
            (Connection::call(leader, key)?, Instant::now(), false);
        while start.elapsed() < self.job.patience() && monitor.running().is_ok() {
            if let Some(reply) = connection.receive()? {
                return postcard::from_bytes(&reply).map_err(invalid);
            }
            if connection.is_trusted() && !std::mem::replace(&mut has_asked, true) {
                let here = connection.stream.local_addr()?.ip().to_canonical();
                let ip = Some(here).filter(|&ip| master.leads_to_others(ip)).or(self.interface);
                if let (Some(ip), None) = (ip, self.address) {
                    let listener = self.listener.insert(Listener::bind((ip, 0).into(), key)?);
                    self.address = Some(listener.address);
                }
                let (rank, launch, address) = (launcher.rank(), *launch, self.address);
                connection.send(&encode(&Request { rank, launch, address }));
            }
            connection.flush()?;
            thread::sleep(Duration::from_millis(1).max(start.elapsed() / 16));
        }
        Err(io::ErrorKind::TimedOut.into())
    }
}
