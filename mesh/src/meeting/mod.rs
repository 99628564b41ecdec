//! How GPU ranks in separate processes find each other. No tensor travels this way.
//!
//! They meet at a store, which is torchrun's or rank 0's. Each leaves an address there and calls
//! the lower ranks, and those sockets then carry the board's notices. NCCL's ids go through the
//! store too.
//!
//! | module | job |
//! |---|---|
//! | `venue` | where the store is, and where to listen |
//! | `store`, `server`, `protocol` | its client, rank 0's server, and what they say |
//! | `link`, `wire` | the board's notices, and their framing |

mod link;
mod protocol;
mod server;
mod store;
mod venue;
mod wire;

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{fmt, io};

use itertools::Itertools;
use shardwise_tensor::{Error, ErrorKind, Result};
use subtle::ConstantTimeEq;

use crate::board::Board;
use crate::group::name_ranks;
use crate::launcher::variable;
use crate::{Launcher, lock};
use link::{Sockets, broken};
use protocol::MAX_BLOB;
pub(crate) use store::Store;
use venue::Venue;
use wire::{Wire, at_once};

/// How long one attempt to connect may take, and the pause between two.
const DIAL: Duration = Duration::from_secs(3);
const RETRY: Duration = Duration::from_millis(20);

/// How many callers beyond the job's ranks may be waiting to say who they are.
const SPARE_CALLERS: usize = 64;

/// This process's connections to the others, for one launch.
pub(crate) struct Meeting {
    board: Arc<Board>,
    rank: usize,
    sockets: Arc<Sockets>,
    thread: Option<JoinHandle<()>>,
}

impl Meeting {
    /// Waits until every process has come, and links `board` to theirs.
    pub(crate) fn join(launcher: &Launcher, board: &Arc<Board>) -> Result<(Self, Store)> {
        let (venue, rank) = (Venue::new(launcher, &variable)?, launcher.rank());
        let prefix = format!("/shardwise/{}/{}", launcher.job(), count_launch(&venue, launcher)?);
        let mut store = Store::connect(&venue, prefix, board)?;
        let listener = venue.listen(0).map_err(broken)?;
        listener.set_nonblocking(true).map_err(broken)?;
        let [here, store_host] = store.addresses().map_err(broken)?;
        let mut address = listener.local_addr().map_err(broken)?;
        if !venue.is_local {
            address.set_ip(here);
        }
        store.set(&format!("address/{rank}"), address.to_string().as_bytes())?;

        let (wires, callers) = Default::default();
        let lobby = RefCell::new(Lobby { venue, launcher, store_host, listener, wires, callers });
        let what =
            fmt::from_fn(|f| write!(f, "{} to launch", name_ranks(&lobby.borrow().absent())));
        board.poll_until(what, &[], || lobby.borrow_mut().gather(&mut store))?;
        let wires = lobby.into_inner().wires;
        let (sockets, thread) = Sockets::attach(board, rank, wires).map_err(broken)?;
        Ok((Self { board: board.clone(), rank, sockets, thread: Some(thread) }, store))
    }

    /// Waits for the other processes to end too, and returns the failure of any.
    pub(crate) fn leave(&self) -> Result<()> {
        let others = (0..self.board.size()).filter(|&other| other != self.rank).collect_vec();
        self.sockets.say_goodbye(&others)?;
        self.board.await_farewells(|| Ok(self.sockets.staying()))?;
        self.board.failure().map_or(Ok(()), Err)
    }
}

impl Drop for Meeting {
    fn drop(&mut self) {
        if let (Ok(()), Some(thread)) = (self.sockets.stop(), self.thread.take()) {
            drop(thread.join());
        }
    }
}

/// How many launches this process has made before. Rank 0's first one starts the store, which then
/// stays, so that a rank that is early for the next launch does not find it closing.
fn count_launch(venue: &Venue, launcher: &Launcher) -> Result<usize> {
    static LAUNCHES: Mutex<usize> = Mutex::new(0);
    let mut launches = lock(&LAUNCHES);
    if *launches == 0 && launcher.rank() == 0 && !venue.is_torchruns {
        let serve = |listener| server::serve(listener, &venue.secret, launcher.size());
        venue.listen(venue.port).and_then(serve).map_err(|cause| {
            let message = format!(
                "cannot serve the store on port {}: {cause}; set MASTER_PORT to a free one",
                venue.port
            );
            Error::new(ErrorKind::Network, message)
        })?;
    }
    *launches += 1;
    Ok(*launches - 1)
}

/// The connections of a process that is waiting for the others.
struct Lobby<'a> {
    venue: Venue,
    launcher: &'a Launcher,
    store_host: IpAddr,
    listener: TcpListener,
    wires: BTreeMap<usize, Wire>,
    /// Those that have connected, and not yet said who they are.
    callers: VecDeque<Wire>,
}

impl Lobby<'_> {
    fn absent(&self) -> Vec<usize> {
        let is_absent =
            |rank: &usize| *rank != self.launcher.rank() && !self.wires.contains_key(rank);
        (0..self.launcher.size()).filter(is_absent).collect()
    }

    /// Makes the connections that can be made now, and gives a value once it has them all.
    fn gather(&mut self, store: &mut Store) -> Result<Option<()>> {
        let me = self.launcher.rank();
        for lower in self.absent().into_iter().filter(|&rank| rank < me) {
            if let Some(address) = store.get(&format!("address/{lower}"))? {
                let address = String::from_utf8_lossy(&address);
                let wire = self.call(&address).map_err(|cause| {
                    let message = format!("cannot reach rank {lower} at {address}: {cause}");
                    Error::new(ErrorKind::Network, message)
                })?;
                self.wires.insert(lower, wire);
            }
        }
        self.answer().map_err(broken)?;
        let complete = self.absent().is_empty();
        if !complete {
            thread::sleep(RETRY);
        }
        Ok(complete.then_some(()))
    }

    fn call(&self, address: &str) -> io::Result<Wire> {
        let mut address: SocketAddr = address.parse().map_err(io::Error::other)?;
        // A rank that reached the store over loopback is on the store's host.
        if !self.venue.is_local && address.ip().is_loopback() {
            address.set_ip(self.store_host);
        }
        let mut wire = Wire::new(TcpStream::connect_timeout(&address, DIAL)?)?;
        wire.push(format!("{} {}", self.launcher.rank(), self.venue.secret).as_bytes());
        wire.flush().map(|_| wire)
    }

    /// Hangs up on any caller that is not a rank of this job.
    fn answer(&mut self) -> io::Result<()> {
        while self.callers.len() < self.launcher.size() + SPARE_CALLERS
            && let Some((stream, _)) = at_once(|| self.listener.accept())?
        {
            self.callers.extend(Wire::new(stream));
        }
        for mut wire in std::mem::take(&mut self.callers) {
            match wire.receive(MAX_BLOB).map(|greeting| greeting.map(|text| self.identify(&text))) {
                Ok(None) => self.callers.push_back(wire),
                Ok(Some(Some(rank))) => drop(self.wires.entry(rank).or_insert(wire)),
                Ok(Some(None)) | Err(_) => tracing::warn!("refused a caller from outside the job"),
            }
        }
        Ok(())
    }

    fn identify(&self, greeting: &[u8]) -> Option<usize> {
        let (rank, secret) = str::from_utf8(greeting).ok()?.split_once(' ')?;
        let known = bool::from(secret.as_bytes().ct_eq(self.venue.secret.as_bytes()));
        let higher = self.launcher.rank() + 1..self.launcher.size();
        rank.parse().ok().filter(|rank| known && higher.contains(rank))
    }
}
