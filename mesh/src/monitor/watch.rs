//! Watching work that a device does, for which no thread waits.
//!
//! A stream runs its collectives in the order in which they were started. If ranks start them in
//! orders that do not fit, every call is matched and yet nothing ends. So a rank whose stream makes
//! no progress says where that is stalled, and those stalls are searched for cycles as threads' are.

use std::collections::HashMap;
use std::time::Duration;

use shardwise_tensor::{Error, ErrorKind, Result};

use super::checker::Check;
use super::diagnose::deadlock;
use super::message::{Counts, Waiter};
use super::wait::PROBE;
use crate::members::Members;
use crate::sync::lock;

impl Check {
    /// Whether the members agree yet. It fails if they cannot, or one has failed since.
    pub fn watch(&self) -> Result<bool> {
        let (agreed, monitor) = (self.verdict().transpose()?.is_some(), self.checker.monitor());
        monitor.check_peers(&lock(&monitor.state), self.ranks()).map(|()| agreed)
    }

    /// Fails if work that has `waited` so long is overdue. `stage` completes "waiting for".
    pub fn check_deadline(&self, waited: Duration, stage: &str) -> Result<()> {
        let (monitor, call) = (self.checker.monitor(), &self.call);
        if waited < PROBE.min(monitor.timeout) {
            return Ok(());
        }
        monitor.update(|state| {
            if !self.has_passed() {
                // The work may be held up by a call that has none, such as a barrier.
                let earlier = state.peers.as_ref().and_then(|p| p.consensus.blocker().cloned());
                earlier.iter().chain([call]).for_each(|it| monitor.probe(state, it, Waiter::Host));
            }
            if !monitor.is_overdue(state, waited) {
                return Ok(());
            }
            let absent = monitor.absent(state, call);
            Err(match absent.is_empty() || self.has_passed() {
                true => monitor.timed_out(state, format!("{stage} {}", call.place()), self.ranks()),
                false => monitor.blame(state, call, &absent).0.to_error(),
            })
        })
    }

    /// Says that this rank's stream is stalled at this collective, and has `passed` those numbers.
    pub fn stall_stream(&self, passed: &HashMap<Members, u64>) {
        let (monitor, here) = (self.checker.monitor(), (self.members(), &self.number()));
        let reached = [here].into_iter().chain(passed).map(|(members, at)| (members.id(), *at));
        let stall = monitor.stall(&self.call, Counts(reached.collect()));
        lock(&monitor.state).stalls.insert((self.checker.rank(), Waiter::Stream), stall);
    }

    /// Fails if this rank's stream is in a cycle. Stalls that have cleared still prove the orders
    /// wrong.
    pub fn check_stream(&self) -> Result<()> {
        let monitor = self.checker.monitor();
        monitor.update(|state| {
            monitor.probe(state, &self.call, Waiter::Stream);
            let Some((_, report)) = deadlock(state, self.checker.rank(), Waiter::Stream) else {
                return Ok(());
            };
            let order = "\n  a GPU runs its collectives in the order in which they were started";
            Err(Error::new(ErrorKind::Mismatch, report + order))
        })
    }
}
