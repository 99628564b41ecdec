//! One rank's communicators. Each is made at its group's first collective, by the members alone.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};
use std::thread;

use itertools::Itertools;
use shardwise_tensor::seam::raw::Gpu;
use shardwise_tensor::{Error, ErrorKind, Result};

use super::library::{Communicator, Nccl, UniqueId};
use crate::board::{Board, Ticket};
use crate::group::Members;
use crate::lock;
use crate::meeting::Store;

/// Where the first member of a group leaves its id for the others.
pub(super) enum Ids {
    Threads(HashMap<Members, UniqueId>),
    Processes(Store),
}

impl Ids {
    fn set(&mut self, members: &Members, id: UniqueId) -> Result<()> {
        match self {
            Self::Threads(ids) => drop(ids.insert(members.clone(), id)),
            Self::Processes(store) => store.set(&key(members), &id.0)?,
        }
        Ok(())
    }

    fn get(&mut self, members: &Members) -> Result<Option<UniqueId>> {
        let malformed = |_| Error::new(ErrorKind::Store, "the store holds a malformed NCCL id");
        match self {
            Self::Threads(ids) => Ok(ids.get(members).copied()),
            Self::Processes(store) => (store.get(&key(members))?)
                .map(|bytes| bytes.try_into().map(UniqueId).map_err(malformed))
                .transpose(),
        }
    }
}

fn key(members: &Members) -> String {
    let kind = if members.point_to_point { "pair" } else { "group" };
    format!("{kind}/{}", members.ranks.iter().format(","))
}

pub(super) struct Communicators {
    gpu: &'static Gpu,
    ids: Arc<Mutex<Ids>>,
    /// In an order that all ranks share, since ending one may wait for its other members.
    made: BTreeMap<Members, Communicator>,
}

impl Communicators {
    pub fn new(gpu: &'static Gpu, ids: Arc<Mutex<Ids>>) -> Self {
        Self { gpu, ids, made: BTreeMap::new() }
    }

    /// The communicator of `ticket`, if its making has begun.
    pub fn get(&self, ticket: &Ticket) -> Option<&Communicator> {
        self.made.get(ticket.members())
    }

    /// The communicator of `ticket`, if it can take a call. Asking again moves its making along.
    pub fn ready(&mut self, ticket: &Ticket) -> Result<Option<&Communicator>> {
        let members = ticket.members();
        if !self.made.contains_key(members) {
            let id = if ticket.index() == 0 {
                let id = Nccl::get()?.unique_id()?;
                lock(&self.ids).set(members, id).map(|()| Some(id))?
            } else {
                lock(&self.ids).get(members)?
            };
            let Some(id) = id else { return Ok(None) };
            let communicator =
                Communicator::new(self.gpu, id, ticket.index(), members.ranks.len())?;
            self.made.insert(members.clone(), communicator);
        }
        let communicator = &self.made[members];
        Ok(communicator.is_ready()?.then_some(communicator))
    }

    pub fn take_all(&mut self) -> Vec<Communicator> {
        std::mem::take(&mut self.made).into_values().collect()
    }
}

/// Ends idle communicators in good order, or aborts them if that fails.
pub(super) fn destroy(all: Vec<Communicator>, board: &Board) -> Result<()> {
    let ready = || {
        board.poll_until("NCCL to shut down", &[], || {
            let ready =
                all.iter().try_fold(true, |ready, one| one.is_ready().map(|is| is && ready));
            Ok(ready?.then_some(()))
        })
    };
    let finalized = ready().and_then(|()| all.iter().try_for_each(Communicator::finalize));
    match finalized.and_then(|()| ready()) {
        Ok(()) => all.into_iter().map(Communicator::destroy).fold(Ok(()), Result::and),
        Err(error) => {
            abort(all);
            Err(error)
        }
    }
}

/// Aborts all at once. An abort waits for its communicator's work, which may be queued behind
/// another's that is stuck.
pub(super) fn abort(all: Vec<Communicator>) {
    thread::scope(|scope| {
        for communicator in all {
            if let Err(cause) = thread::Builder::new().spawn_scoped(scope, || communicator.abort())
            {
                tracing::warn!("could not abort a communicator: {cause}");
            }
        }
    });
}
