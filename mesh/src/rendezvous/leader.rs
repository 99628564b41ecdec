//! Rank 0's side of the rendezvous: it takes calls until every rank has said where it listens.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Instant;
use std::{fmt, io};

use itertools::Itertools;
use shardwise_tensor::{Error, ErrorKind, Result};

use super::connection::{Listener, is_closed};
use super::key::{ADVICE, Tag, random};
use super::network::{Network, broken, encode};
use super::protocol::{RETRY, Rendezvous, Reply, Request};
use super::store::Store;
use crate::members::name_ranks;

pub(super) fn lead(job: &Rendezvous) -> Result<Network> {
    let listener = job.master.listen(&job.key).map_err(|cause| {
        let name = job.master.name(job.master.port);
        let message = format!("cannot listen at {name}: {cause}; set MASTER_PORT to a free port");
        Error::new(ErrorKind::Network, message)
    })?;
    let (nonce, size) = (random().map_err(broken)?, job.launcher.size());
    let leader = RefCell::new(Leader {
        job,
        listener,
        own: None,
        nonce,
        addresses: vec![None; size],
        absent: (1..size).collect(),
        unheard: (1..size).collect(),
        store: None,
        announced: None,
        obstacle: String::new(),
        refusal: None,
    });
    let what = fmt::from_fn(|f| leader.borrow().describe(f));
    let own = job.monitor.poll_until(what, &[], || leader.borrow_mut().step().map_err(broken))?;
    let all = [own.address].into_iter().chain(leader.into_inner().addresses.into_iter().flatten());
    Network::start(job.monitor, own, job.launch_key(&nonce), Some(all.collect())).map_err(broken)
}

struct Leader<'a> {
    job: &'a Rendezvous<'a>,
    listener: Listener,
    /// Its port during the launch. It is bound early, so that the others can see that it is there.
    own: Option<Listener>,
    nonce: Tag,
    addresses: Vec<Option<SocketAddr>>,
    /// The ranks that have given no address, and those that have not called at all.
    absent: BTreeSet<usize>,
    unheard: BTreeSet<usize>,
    store: Option<Store>,
    /// When the store was last seen to.
    announced: Option<Instant>,
    obstacle: String,
    /// Why the last caller that had the key was turned away.
    refusal: Option<String>,
}

impl Leader<'_> {
    /// Answers the callers, and gives its own port once all ranks have given theirs.
    fn step(&mut self) -> io::Result<Option<Listener>> {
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
                caller.send(&encode(&self.answer(request, here.ip().to_canonical())?));
                // A caller that has gone will call again, or be missed.
                drop(caller.flush());
            }
        }
        Ok(self.own.take_if(|_| self.absent.is_empty()))
    }

    fn answer(&mut self, request: Request, here: IpAddr) -> io::Result<Reply> {
        if let Err(why) = self.admit(request) {
            return Ok(Reply::Refused(self.refusal.insert(why).clone()));
        }
        // If every rank has come over loopback, all are on this host.
        let interface = (Some(here).filter(|&ip| self.job.master.leads_to_others(ip)))
            .or(self.unheard.is_empty().then_some(Ipv4Addr::LOCALHOST.into()));
        if let (Some(ip), None) = (interface, &self.own) {
            self.own = Some(Listener::bind((ip, 0).into(), &self.job.launch_key(&self.nonce))?);
        }
        let leader = self.own.as_ref().map(|own| own.address);
        Ok(Reply::Welcome { absent: self.absent(), leader, nonce: self.nonce })
    }

    /// A rank counts only once it has the nonce, since it cannot ask again when the port is closed.
    fn admit(&mut self, Request { rank, size, listening }: Request) -> Result<(), String> {
        let ours = self.addresses.len();
        if size != ours || !(1..size).contains(&rank) {
            return Err(format!(
                "the job's size is {ours} on rank 0, but {size} on rank {rank}; all need the same \
                 WORLD_SIZE, and each job its own MASTER_PORT"
            ));
        }
        let address = listening.filter(|(nonce, _)| *nonce == self.nonce).map(|(_, at)| at);
        if self.addresses[rank].is_some_and(|known| Some(known) != address && !is_closed(known)) {
            return Err(format!(
                "another process has joined as rank {rank}; give each job its own MASTER_PORT"
            ));
        }
        self.addresses[rank] = address;
        self.unheard.remove(&rank);
        match address {
            Some(_) => self.absent.remove(&rank),
            None => self.absent.insert(rank),
        };
        Ok(())
    }

    fn absent(&self) -> String {
        let late = if self.unheard.is_empty() { &self.absent } else { &self.unheard };
        name_ranks(&late.iter().copied().collect_vec())
    }

    fn describe(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} to launch{}", self.absent(), self.obstacle)?;
        let address = self.listener.address;
        if address.ip().is_loopback() {
            write!(f, "\n  rank 0 is listening on loopback only, at {address}")?;
        }
        let other_key = (self.listener.refused > 0).then_some(ADVICE);
        (other_key.into_iter().chain(self.refusal.as_deref()))
            .try_for_each(|why| write!(f, "\n  a process was refused: {why}"))
    }
}
