//! Each rank calls rank 0 for the launch's nonce, and again to say where it listens under it. Once
//! all have, rank 0 closes its port and sends round the list.
//!
//! No connection is kept, and any call may be repeated. So until then an answer may be lost, and a
//! process may give up or be restarted. One that has gone shows by its port, which refuses calls.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::key::{Key, Tag};
use super::master::Master;
use super::store::Store;
use crate::launcher::Launcher;
use crate::monitor::Monitor;

/// How long a call may go unanswered, and the shortest pause between two.
const DIAL: Duration = Duration::from_secs(3);
pub(super) const RETRY: Duration = Duration::from_millis(20);

#[derive(Serialize, Deserialize)]
pub(super) struct Request {
    pub rank: usize,
    pub size: usize,
    /// The nonce under which it takes calls, and where.
    pub listening: Option<(Tag, SocketAddr)>,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Reply {
    Welcome {
        /// The ranks that are still awaited, in words.
        absent: String,
        /// Where rank 0 listens during the launch, once it knows on which interface to do that.
        leader: Option<SocketAddr>,
        /// It is new for each launch. No process of an earlier one can call the ranks of this.
        nonce: Tag,
    },
    /// Why the caller has no place in this job.
    Refused(String),
}

/// One process's way into one launch.
pub(super) struct Rendezvous<'a> {
    pub launcher: &'a Launcher,
    pub master: Master,
    /// The job's own key.
    pub key: Key,
    pub monitor: &'a Arc<Monitor>,
}

impl Rendezvous<'_> {
    /// Runs `request` on torchrun's store, if there is one. A failure drops the connection.
    pub fn with_store<T>(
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

    pub fn launch_key(&self, nonce: &Tag) -> Key {
        self.key.derive(&[b"launch", nonce])
    }

    pub fn patience(&self) -> Duration {
        DIAL.min(self.monitor.timeout())
    }
}
