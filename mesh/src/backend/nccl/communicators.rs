//! The communicators of this process's ranks. Each is made at its group's first collective.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::thread;

use shardwise_tensor::Result;

use super::communicator::Communicator;
use crate::members::Members;
use crate::monitor::{Check, Monitor};
use crate::sync::lock;

/// By group and position, an order that all ranks share, since ending one may wait for its peers.
#[derive(Default)]
pub(super) struct Communicators(Mutex<BTreeMap<(Members, usize), Arc<Communicator>>>);

fn key(check: &Check) -> (Members, usize) {
    (check.members().clone(), check.index())
}

impl Communicators {
    /// The communicator of `check`, if its making has begun.
    pub fn get(&self, check: &Check) -> Option<Arc<Communicator>> {
        lock(&self.0).get(&key(check)).cloned()
    }

    pub fn insert(&self, check: &Check, communicator: Communicator) {
        lock(&self.0).insert(key(check), Arc::new(communicator));
    }

    pub fn is_empty(&self) -> bool {
        lock(&self.0).is_empty()
    }

    /// Ends them in good order, or aborts them if that fails. They must be idle.
    pub fn destroy(&self, monitor: &Monitor) -> Result<()> {
        let all = Vec::from_iter(lock(&self.0).values().cloned());
        let ready = || {
            monitor.poll_until("NCCL to shut down", &[], || {
                let ready =
                    all.iter().try_fold(true, |ready, one| one.is_ready().map(|is| is && ready));
                Ok(ready?.then_some(()))
            })
        };
        let ended = (ready().and_then(|()| all.iter().try_for_each(|one| one.finalize())))
            .and_then(|()| ready())
            .and_then(|()| all.iter().try_for_each(|one| one.destroy()));
        self.abort();
        ended
    }

    /// Aborts all at once. An abort waits for its communicator's work, which may be queued behind
    /// another's that is stuck.
    pub fn abort(&self) {
        let all = std::mem::take(&mut *lock(&self.0));
        thread::scope(|scope| {
            for communicator in all.values().filter(|one| !one.has_ended()) {
                let aborting = thread::Builder::new().spawn_scoped(scope, || communicator.abort());
                if let Err(cause) = aborting {
                    tracing::warn!("could not abort a communicator: {cause}");
                }
            }
        });
    }
}
