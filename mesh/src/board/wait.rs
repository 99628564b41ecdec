//! Waiting: until a verdict, a death, a deadlock or the deadline.

use std::fmt::Display;
use std::sync::atomic::Ordering;
use std::sync::{MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{hint, thread};

use itertools::Itertools;
use shardwise_tensor::{Error, ErrorKind, Result, ensure};

use super::channel::Round;
use super::{Board, Fate, Fault, Notice, Roll, Stall};
use crate::group::name_ranks;
use crate::lock;
use crate::stopwatch::Stopwatch;

/// How long a wait keeps its core. Being woken costs tens of microseconds, which is as long as a
/// small model computes between two collectives.
const SPIN: Duration = Duration::from_micros(200);

/// How long a rank sleeps before it says that it is stalled and looks for a deadlock.
const STALL: Duration = Duration::from_millis(10);

/// The same in a job of several processes, where saying so is a message to each.
const REMOTE_STALL: Duration = Duration::from_millis(500);

/// The longest sleep between two looks at something that cannot wake us.
const POLL: Duration = Duration::from_millis(1);

impl Board {
    /// Calls `ready` until it gives a value. It fails if the job is halted, one of `peers` fails,
    /// or the timeout passes; `what` completes "waiting for".
    pub fn poll_until<T>(
        &self,
        what: impl Display,
        peers: &[usize],
        mut ready: impl FnMut() -> Result<Option<T>>,
    ) -> Result<T> {
        let start = Stopwatch::start();
        loop {
            if let Some(value) = ready()? {
                return Ok(value);
            }
            self.poll_link()?;
            let waited = start.elapsed();
            if waited < SPIN {
                thread::yield_now();
                continue;
            }
            let roll = lock(&self.roll);
            self.check_peers(&roll, peers)?;
            if waited >= self.timeout {
                return Err(self.timed_out(&roll, what, peers));
            }
            drop(roll);
            thread::sleep(POLL.min(waited / 16));
        }
    }

    /// Fails if the job was halted, or one of `peers` has failed.
    pub(super) fn check_peers(&self, roll: &Roll, peers: &[usize]) -> Result<()> {
        self.running()?;
        let fault = peers.iter().find_map(|peer| roll.gone.get(peer)?.fault());
        fault.map_or(Ok(()), |fault| Err(fault.to_error()))
    }

    pub(super) fn timed_out(&self, roll: &Roll, what: impl Display, peers: &[usize]) -> Error {
        let (timeout, calls) = (self.timeout, self.last_calls(roll, peers));
        Error::new(
            ErrorKind::Timeout,
            format!("timed out after {timeout:?} waiting for {what}{calls}"),
        )
    }

    /// The outcome of `round`, if it is known without waiting.
    pub(super) fn verdict(&self, round: &Round) -> Option<Result<()>> {
        if round.verdict().is_none() {
            let fault = self.hopeless(&lock(&self.roll), round)?;
            self.settle(round, Err(fault));
        }
        outcome(round)
    }

    /// Waits for the outcome of `round`. `stalls` says whether that keeps `rank` from posting.
    #[inline]
    pub(super) fn wait(&self, rank: usize, round: &Round, stalls: impl Fn() -> bool) -> Result<()> {
        if round.verdict().is_none() && self.spin.load(Ordering::Relaxed) {
            self.spin_on(rank, round)?;
        }
        outcome(round).unwrap_or_else(|| self.sleep_on(rank, round, stalls()))
    }

    /// Spinning fails when the peer has no core, as on a busy machine, and then it only takes one
    /// from others. So after a few failures in a row, a rank tries in full just now and then.
    fn spin_on(&self, rank: usize, round: &Round) -> Result<()> {
        let failures = &self.desks[rank].failed_spins;
        let failed = failures.load(Ordering::Relaxed);
        let in_full = failed < 4 || failed.is_power_of_two() || failed.is_multiple_of(64);
        let mut start = None;
        loop {
            for _ in 0..64 {
                if round.verdict().is_some() {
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

    fn sleep_on(&self, rank: usize, round: &Round, stalls: bool) -> Result<()> {
        let start = Stopwatch::start();
        let patience = if self.remote.get().is_some() { REMOTE_STALL } else { STALL };
        let mut stalled = false;
        round.expect_sleeper();
        let outcome = loop {
            if let Err(error) = self.poll_link() {
                break Err(error);
            }
            let roll = lock(&self.roll);
            if let Some(outcome) = outcome(round) {
                break outcome;
            }
            let waited = start.elapsed();
            if let Some(fault) = self.hopeless(&roll, round) {
                drop(roll);
                self.settle(round, Err(fault));
            } else if waited >= self.timeout && round.absent().next().is_some() {
                let (fault, culprits) = self.diagnose_timeout(&roll, round);
                drop(roll);
                self.settle(round, Err(fault.clone()));
                self.expel(culprits, &fault);
            } else if stalls && !stalled && waited >= patience {
                drop(roll);
                stalled = true;
                self.publish(Notice::Stalled { rank, stall: self.stall(rank, round) });
            } else if let Some(deadlock) = stalled.then(|| self.deadlock(&roll, rank)).flatten() {
                drop(roll);
                self.publish(deadlock);
            } else {
                let until =
                    if stalls && !stalled { patience.min(self.timeout) } else { self.timeout };
                let mut nap = until.saturating_sub(waited);
                if self.remote.get().is_some() {
                    nap = nap.min(POLL).min(waited / 16);
                }
                drop(self.nap(roll, rank, nap));
            }
        };
        if stalled {
            self.publish(Notice::Resumed { rank });
        }
        outcome
    }

    /// Waits until every rank has ended or come here, and puts those that came back in step.
    pub(super) fn regroup(&self, rank: usize) -> Result<Vec<usize>> {
        ensure!(
            self.remote.get().is_none(),
            "only ranks that are threads of one process can regroup; restart from a checkpoint"
        );
        let start = Stopwatch::start();
        let regroupings = lock(&self.roll).survivors.len();
        self.apply(Notice::Left { rank, fate: Fate::Regrouping });
        let mut roll = lock(&self.roll);
        loop {
            self.admits(rank)?;
            if let Some(survivors) = roll.survivors.get(regroupings) {
                return Ok(survivors.clone());
            }
            let late = (0..self.size()).filter(|rank| !roll.gone.contains_key(rank)).collect_vec();
            if late.is_empty() {
                self.finish_regrouping(&mut roll);
            } else if let Some(left) = self.timeout.checked_sub(start.elapsed()) {
                roll = self.nap(roll, rank, left);
            } else {
                drop(roll);
                let (late_ones, timeout) = (name_ranks(&late), self.timeout);
                let report = format!("{late_ones} did not join the survivors within {timeout:?}");
                self.expel(late, &Fault::new(ErrorKind::Timeout, report));
                roll = lock(&self.roll);
            }
        }
    }

    fn finish_regrouping(&self, roll: &mut Roll) {
        let regrouping = roll.gone.extract_if(|_, fate| matches!(fate, Fate::Regrouping));
        let survivors = regrouping.map(|(rank, _)| rank).sorted().collect();
        roll.survivors.push(survivors);
        for round in lock(&self.channels).values().flat_map(|channel| channel.reset()) {
            let report = format!("{} was given up when the survivors regrouped", round.place());
            round.decide(Err(Fault::new(ErrorKind::PeerFailed, report)));
        }
        self.ring(0..self.size());
    }

    fn expel(&self, ranks: Vec<usize>, fault: &Fault) {
        for rank in ranks {
            self.publish(Notice::Left { rank, fate: Fate::Silent(fault.clone()) });
        }
    }

    fn stall(&self, rank: usize, round: &Round) -> Stall {
        let channels = lock(&self.channels);
        let posted =
            channels.values().filter_map(|c| Some((c.members.clone(), c.posted_by(rank)?)));
        let call = round.calls().find(|call| call.0 == rank).expect("a waiting rank has posted");
        Stall {
            members: round.members.clone(),
            number: round.number,
            call: call.1.clone().into(),
            posted: posted.collect(),
        }
    }

    fn nap<'a>(
        &self,
        roll: MutexGuard<'a, Roll>,
        rank: usize,
        time: Duration,
    ) -> MutexGuard<'a, Roll> {
        self.desks[rank].bell.wait_timeout(roll, time).unwrap_or_else(PoisonError::into_inner).0
    }

    fn poll_link(&self) -> Result<()> {
        self.remote.get().map_or(Ok(()), |remote| remote.link.poll())
    }
}

#[inline]
fn outcome(round: &Round) -> Option<Result<()>> {
    round.verdict().map(|verdict| verdict.map_err(Fault::to_error))
}
