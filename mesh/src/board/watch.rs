//! Watching work that a device does, for which no thread waits.
//!
//! A stream runs its collectives in the order in which they were started. If ranks start them in
//! orders that do not fit, every call is matched and yet nothing ends. So a rank whose stream makes
//! no progress announces a jam, and jams are searched for cycles as stalls are.

use std::collections::HashMap;
use std::time::Duration;

use itertools::Itertools;
use shardwise_tensor::{Error, ErrorKind, Result};

use super::diagnose::stalled_cycle;
use super::{Board, Notice, Stall, Ticket, describe_cycle};
use crate::group::Members;
use crate::lock;

impl Board {
    pub(crate) fn has_remote_ranks(&self) -> bool {
        self.remote.get().is_some()
    }
}

impl Ticket {
    pub(crate) fn members(&self) -> &Members {
        &self.round.members
    }

    /// `collective 17 of group "tp" [0, 1]`
    pub(crate) fn place(&self) -> String {
        self.round.place()
    }

    /// Whether the members agree yet. It fails if they cannot, or one has failed since.
    pub(crate) fn watch(&self) -> Result<bool> {
        let (agreed, board) = (self.verdict().transpose()?.is_some(), self.seat.board());
        board.check_peers(&lock(&board.roll), self.ranks()).map(|()| agreed)
    }

    /// Fails if work that has `waited` so long is overdue. `stage` completes "waiting for".
    pub(crate) fn check_deadline(&self, waited: Duration, stage: &str) -> Result<()> {
        let board = self.seat.board();
        if waited < board.timeout {
            return Ok(());
        }
        let roll = lock(&board.roll);
        Err(match self.round.absent().next() {
            Some(_) => board.diagnose_timeout(&roll, &self.round).0.to_error(),
            None => board.timed_out(&roll, format_args!("{stage} {}", self.place()), self.ranks()),
        })
    }

    /// Says that this rank's stream is at this collective, and has `passed` those numbers.
    pub(crate) fn announce_jam(&self, passed: &HashMap<Members, u64>) {
        let (members, number) = (self.members().clone(), self.number());
        let mut reached = passed.clone();
        reached.insert(members.clone(), number);
        let (call, posted) = (self.signature().clone().into(), reached.into_iter().collect());
        let stall = Stall { members, number, call, posted };
        self.seat.board().publish(Notice::Jammed { rank: self.seat.rank(), stall });
    }

    /// Fails if this rank's jam is in a cycle. Jams that have cleared still prove the orders wrong.
    pub(crate) fn check_jams(&self) -> Result<()> {
        let roll = lock(&self.seat.board().roll);
        let Some(jams) = stalled_cycle(&roll.jams, self.seat.rank()) else { return Ok(()) };
        let waits = jams.iter().map(|&(rank, s)| (rank, &s.members, s.number, &*s.call));
        let report = describe_cycle(&waits.collect_vec())
            + "\n  a GPU runs its collectives in the order in which they were started";
        Err(Error::new(ErrorKind::Mismatch, report))
    }
}
