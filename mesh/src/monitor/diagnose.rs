//! Why a wait cannot end.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::time::Duration;

use itertools::Itertools;
use shardwise_tensor::{Error, ErrorKind, Result};

use super::membership::Posted;
use super::message::{Counts, GroupMessage, Stall, Waiter};
use super::report;
use super::state::{Fate, Monitor, State};
use crate::fault::Fault;
use crate::members::{Members, name_ranks};
use crate::sync::lock;

/// A timeout shows the last calls of at most this many ranks.
const MAX_RANKS_SHOWN: usize = 16;

impl Monitor {
    /// Why `call` will never be matched, if the job has failed or a member that it lacks is gone.
    pub(super) fn hopeless(&self, state: &State, call: &Posted) -> Option<Fault> {
        if let Some(fault) = self.halted.get().or(state.failure.as_ref()) {
            return Some(fault.clone());
        }
        if state.gone.is_empty() {
            return None;
        }
        let absent = self.absent(state, call).into_iter();
        let gone = absent.filter_map(|rank| Some((rank, state.gone.get(&rank)?)));
        // A failure explains more than the early return that it may have caused.
        let (rank, fate) = gone.min_by_key(|(_, fate)| fate.fault().is_none())?;
        Some(match fate {
            Fate::Failed(fault) => fault.clone(),
            Fate::Returned => call.sequence().left_early(rank, &call.round),
            Fate::Regrouping => state.lowest_fault().cloned().unwrap_or_else(|| {
                let report =
                    format!("rank {rank} left {} to regroup with the survivors", call.place());
                Fault::new(ErrorKind::PeerFailed, report)
            }),
        })
    }

    /// Fails if the job was halted, or if a failure means that work with `peers` may never end.
    pub(super) fn check_peers(&self, state: &State, peers: &[usize]) -> Result<()> {
        self.running()?;
        let fault = match &state.failure {
            Some(fault) => peers.first().map(|_| fault),
            None if state.gone.is_empty() => None,
            None => peers.iter().find_map(|peer| state.gone.get(peer)?.fault()),
        };
        fault.map_or(Ok(()), |fault| Err(fault.to_error()))
    }

    /// What a waiter that is stuck at `call` has to say, given how far it has come in each group.
    pub(super) fn stall(&self, call: &Posted, reached: Counts) -> Stall {
        let (members, number) = (call.members().clone(), call.round.number);
        Stall { members, number, call: call.signature().clone(), reached }
    }

    /// How many calls of a local `rank` its peers can know of, in each group.
    pub(super) fn posted_by(&self, state: &State, rank: usize) -> Counts {
        if let Some(peers) = &state.peers {
            return peers.consensus.counts(false);
        }
        let sequences = lock(&self.sequences);
        Counts(
            sequences.values().filter_map(|s| Some((s.members.id(), s.posted_by(rank)?))).collect(),
        )
    }

    /// Tells the members in other processes that `call` is being waited for. If that closes a chain
    /// of stalls, it asks for the statuses that will prove the deadlock.
    pub(super) fn probe(&self, state: &mut State, call: &Posted, waiter: Waiter) {
        let Some(peers) = &mut state.peers else { return };
        let mut chain = Vec::new();
        if let Some(stall) = state.stalls.get(&(call.rank(), waiter))
            && (&stall.members, stall.number) == (call.members(), call.round.number)
        {
            chain.extend(peers.consensus.longest_chain(waiter, &stall.reached));
            if chain.contains(&call.rank()) {
                peers.inquire();
                return;
            }
            chain.push(call.rank());
        }
        let probe = GroupMessage::Probe { number: call.round.number, waiter, chain };
        peers.consensus.hear(call.members().id(), None, probe, &mut peers.outbox);
    }

    /// Whether a wait is past its deadline, and the other processes have been asked where they are.
    pub(super) fn is_overdue(&self, state: &mut State, waited: Duration) -> bool {
        let peers = state.peers.as_mut().filter(|_| self.link.get().is_some());
        waited >= self.timeout && peers.is_none_or(|peers| peers.inquire())
    }

    /// The members that are not known to have made `call`.
    pub(super) fn absent(&self, state: &State, call: &Posted) -> Vec<usize> {
        match self.has_remote_ranks() {
            true => self.behind(state, call.members(), call.round.number),
            false => call.sequence().absent(&call.round).collect(),
        }
    }

    /// The `members` that are not known to have made their call `number`.
    fn behind(&self, state: &State, members: &Members, number: u64) -> Vec<usize> {
        let sequence = lock(&self.sequences).get(members).cloned();
        let posted = |rank| match self.local_ranks().contains(&rank) {
            true => sequence.as_ref()?.posted_by(rank),
            false => Some(state.status(rank)?.posted.of(members.id())),
        };
        members.ranks.iter().copied().filter(|&rank| posted(rank) < Some(number)).collect()
    }

    /// The report on a call that missed its deadline for lack of the `absent`, and the ranks that
    /// are to blame: those, or if they are waiting too, those that they wait for.
    pub(super) fn blame(
        &self,
        state: &State,
        call: &Posted,
        absent: &[usize],
    ) -> (Fault, Vec<usize>) {
        let (mut involved, mut culprits) = (BTreeSet::new(), Vec::new());
        let (mut suspects, mut followed) = (absent.to_vec(), BTreeSet::new());
        while let Some(rank) = suspects.pop() {
            match (involved.insert(rank), state.stall(rank, Waiter::Host)) {
                (false, _) => {}
                (true, None) => culprits.push(rank),
                (true, Some(Stall { members, number, .. })) => {
                    if followed.insert((members.id(), number)) {
                        suspects.extend(self.behind(state, members, *number));
                    }
                }
            }
        }
        culprits.sort_unstable();

        let (timeout, late, place) = (self.timeout, name_ranks(absent), call.place());
        let mut report = format!("timed out after {timeout:?}: {late} never arrived at {place}");
        if !culprits.is_empty() && culprits.iter().ne(absent.iter().sorted()) {
            report += &format!(", held up by {}", name_ranks(&culprits));
        }
        let ranks = culprits.iter().chain(&involved).chain(&*call.members().ranks).copied();
        report += &self.last_calls(state, &ranks.unique().collect_vec());
        report += &call.sequence().hint();
        report += "\n  if a rank is only slow, raise SHARDWISE_TIMEOUT (in seconds)";
        (Fault::new(ErrorKind::Timeout, report), culprits)
    }

    /// The error of a wait for `what` that missed its deadline, though no call was missing.
    pub(super) fn timed_out(&self, state: &State, what: impl Display, peers: &[usize]) -> Error {
        let (timeout, calls) = (self.timeout, self.last_calls(state, peers));
        let report = format!("timed out after {timeout:?} waiting for {what}{calls}");
        Error::new(ErrorKind::Timeout, report)
    }

    /// The last calls of the first few of `ranks`.
    fn last_calls(&self, state: &State, ranks: &[usize]) -> String {
        let mut text = String::new();
        for &rank in ranks.iter().take(MAX_RANKS_SHOWN).sorted() {
            let history = match self.local_ranks().contains(&rank) {
                true => Some(lock(&self.local_rank(rank).history).clone()),
                false => state.status(rank).map(|status| status.history.clone()),
            };
            text += &match (&history, state.stall(rank, Waiter::Host)) {
                (None, _) => format!("\n  rank {rank}: its process does not answer"),
                (_, Some(_)) => format!("\n  rank {rank} is waiting, last calls:"),
                (Some(history), _) if history.is_empty() => {
                    format!("\n  rank {rank}: no calls seen")
                }
                _ => format!("\n  rank {rank}, last calls:"),
            };
            for (number, call) in history.iter().flatten() {
                text += &format!("\n    {} #{number}: {call}", call.group);
            }
        }
        if ranks.len() > MAX_RANKS_SHOWN {
            text += &format!("\n  and {} other ranks", ranks.len() - MAX_RANKS_SHOWN);
        }
        text
    }
}

/// The stalls in a cycle through `rank`, if there is one, and the report on it.
///
/// Stalls may be stale and still prove it: each says that its waiter had not reached the call that
/// the one before it waits for, and could not until its own wait ended.
pub(super) fn deadlock(
    state: &State,
    rank: usize,
    waiter: Waiter,
) -> Option<(Vec<&Stall>, String)> {
    if state.peers.as_ref().is_some_and(|peers| peers.statuses.is_empty()) {
        return None;
    }
    let cycle = report::find_cycle(rank, |rank| {
        let Some(Stall { members, number, .. }) = state.stall(rank, waiter) else { return vec![] };
        let owes = |&peer: &usize| {
            state.stall(peer, waiter).is_some_and(|stall| stall.reached.of(members.id()) < *number)
        };
        members.ranks.iter().copied().filter(owes).collect()
    })?;
    let stalls: Vec<_> =
        cycle.iter().map(|&rank| state.stall(rank, waiter)).collect::<Option<_>>()?;
    let waits = cycle.iter().zip(&stalls).map(|(&rank, s)| (rank, &s.members, s.number, &*s.call));
    let report = report::cycle(&waits.collect_vec());
    Some((stalls, report))
}
