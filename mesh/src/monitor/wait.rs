//! Waiting: until a verdict, a death, a deadlock or the deadline.

use std::fmt::Display;
use std::sync::atomic::Ordering;
use std::sync::{MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{hint, thread};

use itertools::Itertools;
use shardwise_tensor::{ErrorKind, Result, ensure};

use super::diagnose::deadlock;
use super::membership::Posted;
use super::message::{Stage, Waiter};
use super::state::{Fate, LocalRank, Monitor, State};
use crate::fault::Fault;
use crate::members::name_ranks;
use crate::stopwatch::{Stopwatch, TICK};
use crate::sync::lock;

/// How long a wait keeps its core. Being woken costs tens of microseconds, which is as long as a
/// small model computes between two collectives.
const SPIN: Duration = Duration::from_micros(200);

/// How long a rank sleeps before it notes that it is stalled and looks for a deadlock.
const STALL: Duration = Duration::from_millis(10);

/// How long a call goes unmatched before a probe is sent to the members in other processes.
pub(super) const PROBE: Duration = Duration::from_millis(100);

/// The longest sleep between two looks at something that cannot wake us.
const POLL: Duration = Duration::from_millis(1);

/// How long the other processes are waited for once the job has failed. It lets ranks that meet the
/// same error end together, in good order.
const LINGER: Duration = Duration::from_secs(3);

impl Monitor {
    /// Calls `ready` until it gives a value. It fails if the job is halted, one of `peers` fails,
    /// or the timeout passes; `what` completes "waiting for".
    pub fn poll_until<T>(
        &self,
        what: impl Display,
        peers: &[usize],
        mut ready: impl FnMut() -> Result<Option<T>>,
    ) -> Result<T> {
        let (mut start, mut is_overdue) = (None, false);
        loop {
            // A last look after the deadline lets `ready` fail with a better report.
            if let Some(value) = ready()? {
                return Ok(value);
            } else if is_overdue {
                return Err(self.timed_out(&lock(&self.state), what, peers));
            }
            self.poll_link()?;
            let waited = start.get_or_insert_with(Stopwatch::start).elapsed();
            if waited < SPIN {
                thread::yield_now();
                continue;
            }
            is_overdue = self.update(|state| {
                self.check_peers(state, peers).map(|()| self.is_overdue(state, waited))
            })?;
            thread::sleep(POLL.min(waited / 16));
        }
    }

    /// The outcome of `call`, if it is known without waiting.
    pub(super) fn verdict(&self, call: &Posted) -> Option<Result<()>> {
        if call.round.verdict().is_none() {
            self.update(|state| {
                self.hopeless(state, call).map(|fault| self.settle(state, call, Err(fault)))
            })?;
        }
        call.outcome()
    }

    /// Waits for the outcome of `call`. `stalls` says whether that keeps its rank from posting.
    #[inline]
    pub(super) fn wait(&self, call: &Posted, stalls: impl Fn() -> bool) -> Result<()> {
        if call.round.verdict().is_none() && self.may_spin() {
            self.spin_on(call)?;
        }
        call.outcome().unwrap_or_else(|| {
            // A stall promises that no call of this rank's leaves, and a held one might.
            while let Some(Some(earlier)) = self.with_peers(|p| p.consensus.blocker().cloned()) {
                self.sleep_on(&earlier, stalls())?;
            }
            self.sleep_on(call, stalls())
        })
    }

    /// Spinning fails when the peer has no core, as on a busy machine, and then it only takes one
    /// from others. So after a few failures in a row, a rank tries in full just now and then.
    fn spin_on(&self, call: &Posted) -> Result<()> {
        let failures = &self.local_rank(call.rank()).failed_spins;
        let failed = failures.load(Ordering::Relaxed);
        let in_full = failed < 4 || failed.is_power_of_two() || failed.is_multiple_of(64);
        // A link may deliver only while it is polled.
        let (looks, mut start) = (if self.has_remote_ranks() { 1 } else { 64 }, None);
        loop {
            for _ in 0..looks {
                if call.round.verdict().is_some() {
                    failures.store(0, Ordering::Relaxed);
                    return Ok(());
                }
                hint::spin_loop();
            }
            self.poll_link()?;
            if !in_full || start.get_or_insert_with(Instant::now).elapsed() > SPIN {
                failures.fetch_add(1, Ordering::Relaxed);
                return Ok(());
            }
        }
    }

    fn sleep_on(&self, call: &Posted, stalls: bool) -> Result<()> {
        let (start, rank, mut is_stalled) = (Stopwatch::start(), call.rank(), false);
        call.round.expect_sleeper();
        let outcome = loop {
            if let Err(error) = self.poll_link() {
                break Err(error);
            }
            let (mut state, waited) = (lock(&self.state), start.elapsed());
            if call.round.verdict().is_none() {
                if stalls && !is_stalled && waited >= STALL {
                    let stall = self.stall(call, self.posted_by(&state, rank));
                    state.stalls.insert((rank, Waiter::Host), stall);
                    is_stalled = true;
                }
                self.examine(&mut state, call, waited, is_stalled);
            }
            if self.follow_up(&mut state) || call.round.verdict().is_some() {
                self.unlock(state);
                match call.outcome() {
                    Some(outcome) => break outcome,
                    None => thread::yield_now(),
                }
                continue;
            }
            let until = if stalls && !is_stalled { STALL.min(self.timeout) } else { self.timeout };
            let nap = match self.has_remote_ranks() {
                true => POLL.min(waited / 16),
                false => until.saturating_sub(waited),
            };
            drop(self.nap(state, rank, nap));
        };
        if is_stalled {
            lock(&self.state).stalls.remove(&(rank, Waiter::Host));
        }
        outcome
    }

    /// Fails `call` if it can never be matched, or is overdue.
    fn examine(&self, state: &mut State, call: &Posted, waited: Duration, is_stalled: bool) {
        if let Some(fault) = self.hopeless(state, call) {
            return self.settle(state, call, Err(fault));
        }
        if is_stalled && let Some((stalls, report)) = deadlock(state, call.rank(), Waiter::Host) {
            let fault = Fault::new(ErrorKind::Mismatch, report);
            // The others in the cycle hear of it through their rounds, or from the job's failure.
            for stall in stalls.into_iter().filter(|_| !self.has_remote_ranks()) {
                let rounds = self.sequence(&stall.members).open_rounds();
                let round = rounds.iter().find(|round| round.number == stall.number);
                round.map(|round| round.decide(Err(fault.clone())));
            }
            self.wake(self.local_ranks());
            return self.settle(state, call, Err(fault));
        }
        if waited >= PROBE {
            self.probe(state, call, Waiter::Host);
        }
        if self.is_overdue(state, waited) {
            let (fault, culprits) = match &self.absent(state, call)[..] {
                // The last thread to come is about to give the verdict.
                [] if !self.has_remote_ranks() => return,
                [] => {
                    let what = format_args!("the check of {}", call.place());
                    (Fault::of(&self.timed_out(state, what, &call.members().ranks)), vec![])
                }
                absent => self.blame(state, call, absent),
            };
            self.fail(state, &fault, &culprits);
            self.settle(state, call, Err(fault));
        }
    }

    /// Waits until every rank has ended or come here, and puts those that came back in step.
    pub(super) fn regroup(&self, rank: usize) -> Result<Vec<usize>> {
        ensure!(
            !self.has_remote_ranks(),
            "only ranks that are threads of one process can regroup; restart from a checkpoint"
        );
        let (start, mut state) = (Stopwatch::start(), lock(&self.state));
        let regroupings = state.survivors.len();
        self.mark_gone(&mut state, rank, Fate::Regrouping);
        loop {
            self.admits(rank)?;
            if let Some(survivors) = state.survivors.get(regroupings) {
                return Ok(survivors.clone());
            }
            let late = (0..self.size()).filter(|rank| !state.gone.contains_key(rank)).collect_vec();
            if late.is_empty() {
                self.finish_regrouping(&mut state);
            } else if let Some(left) = self.timeout.checked_sub(start.elapsed()) {
                state = self.nap(state, rank, left);
            } else {
                let (late_ones, timeout) = (name_ranks(&late), self.timeout);
                let report = format!("{late_ones} did not join the survivors within {timeout:?}");
                self.fail(&mut state, &Fault::new(ErrorKind::Timeout, report), &late);
            }
        }
    }

    fn finish_regrouping(&self, state: &mut State) {
        let regrouping = state.gone.extract_if(|_, fate| matches!(fate, Fate::Regrouping));
        let survivors = regrouping.map(|(rank, _)| rank).sorted().collect();
        state.survivors.push(survivors);
        for sequence in lock(&self.sequences).values() {
            for round in sequence.reset() {
                let place = sequence.place(&round);
                let report = format!("{place} was given up when the survivors regrouped");
                round.decide(Err(Fault::new(ErrorKind::PeerFailed, report)));
            }
        }
        self.wake(self.local_ranks());
    }

    /// Sleeps until `rank` is woken, or for `time`. The stopwatch runs only while it is looked at.
    fn nap<'a>(
        &self,
        mut state: MutexGuard<'a, State>,
        rank: usize,
        time: Duration,
    ) -> MutexGuard<'a, State> {
        let LocalRank { wake, wakings, .. } = self.local_rank(rank);
        let (start, seen) = (Stopwatch::start(), wakings.load(Ordering::Relaxed));
        let mut left = time;
        loop {
            state =
                wake.wait_timeout(state, left.min(TICK)).unwrap_or_else(PoisonError::into_inner).0;
            left = time.saturating_sub(start.elapsed());
            if left.is_zero() || wakings.load(Ordering::Relaxed) != seen {
                return state;
            }
        }
    }

    fn poll_link(&self) -> Result<()> {
        self.link.get().map_or(Ok(()), |link| link.poll())
    }
}

/// How the processes of a job part.
#[cfg_attr(not(feature = "mpi"), allow(dead_code))]
impl Monitor {
    /// Waits, once the local rank has ended, until all have and the link `is_idle`. Says whether
    /// that came about.
    ///
    /// While all is well there is no deadline, since a rank may work on alone for as long as it
    /// likes, as it may on threads.
    pub fn close(&self, mut is_idle: impl FnMut() -> Result<bool>) -> Result<bool> {
        let (start, mut failed_since) = (Stopwatch::start(), None);
        self.with_peers(|peers| peers.close());
        loop {
            self.poll_link()?;
            if self.with_peers(|peers| peers.outbox.is_closed()) != Some(false) && is_idle()? {
                return Ok(true);
            }
            if self.failure().is_some()
                && failed_since.get_or_insert_with(Stopwatch::start).elapsed() >= LINGER
            {
                return Ok(false);
            }
            thread::sleep((10 * POLL).min(start.elapsed() / 16));
        }
    }

    /// The ranks that kept [`close`](Self::close) from coming about.
    pub fn stragglers(&self) -> Result<Vec<usize>> {
        while self.with_peers(|peers| peers.inquire()) == Some(false) {
            self.poll_link()?;
            thread::sleep(POLL);
        }
        let state = lock(&self.state);
        let is_closing = |rank| state.status(rank).is_some_and(|it| it.stage == Stage::Closing);
        let others = (0..self.size()).filter(|rank| !self.local_ranks().contains(rank));
        Ok(others.filter(|&rank| !is_closing(rank)).collect())
    }
}
