//! Where the calls of a job meet, on every backend.
//!
//! Each process has one board. A rank posts the signature of each collective in its group's
//! [`Channel`]; the nth calls of all members make a round, which gets one verdict. The board also
//! knows who has left and who is stalled, so a wait that cannot end fails at once and says why.
//! Boards of different processes send each other [`Notice`]s over a [`Link`], and treat a remote
//! rank as they treat a local one.
//!
//! | module | job |
//! |---|---|
//! | `channel` | a group's sequence of rounds |
//! | `notice` | what boards tell each other |
//! | `seat` | one rank's posts, and the checks that it still owes |
//! | `wait` | sleeping until a verdict, a death, a deadlock or the deadline |
//! | `watch` | the same for work on a device, without sleeping |
//! | `diagnose` | finding and wording the cause |
//! | `farewell` | how the processes of a job part |
//!
//! Lock order: the roll, the map of channels, one channel, one history.

mod channel;
mod diagnose;
#[cfg(any(feature = "cuda", feature = "mpi"))]
mod farewell;
mod notice;
mod seat;
mod wait;
#[cfg(feature = "cuda")]
mod watch;

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex, OnceLock};
use std::time::Duration;

use shardwise_tensor::{Error, ErrorKind, Result, Tensor};

pub(crate) use channel::Channel;
use channel::Round;
pub(crate) use diagnose::{describe_cycle, find_cycle, left_early};
pub use notice::Link;
use notice::{Fate, Fault, Notice, Stall};
pub use seat::{Seat, Ticket};

use crate::collective::Signature;
use crate::group::Members;
use crate::lock;

/// How many of each rank's calls a timeout reports.
const HISTORY: usize = 3;

/// One process's knowledge of a job.
pub struct Board {
    timeout: Duration,
    /// Whether waits spin before they sleep. They don't when ranks outnumber cores.
    spin: AtomicBool,
    halted: OnceLock<Fault>,
    remote: OnceLock<Remote>,
    channels: Mutex<HashMap<Members, Arc<Channel>>>,
    desks: Box<[Desk]>,
    roll: Mutex<Roll>,
}

struct Remote {
    local: Range<usize>,
    link: Arc<dyn Link>,
}

/// One rank's part of the board, on cache lines of its own.
#[derive(Default)]
#[repr(align(128))]
struct Desk {
    /// Wakes the rank's sleepers. It goes with the roll's lock.
    bell: Condvar,
    /// How many of its latest waits outlasted their spinning.
    failed_spins: AtomicUsize,
    /// Its last calls, each with its number in its group.
    history: Mutex<VecDeque<(u64, Arc<Signature>)>>,
    /// Set once the others have given up on it.
    expelled: OnceLock<Fault>,
}

/// Who is where. Only the slow paths look.
#[derive(Default)]
struct Roll {
    /// Ranks that will post nothing more, or nothing before the survivors have regrouped.
    gone: HashMap<usize, Fate>,
    stalls: HashMap<usize, Stall>,
    /// Where each rank's stream was last found stuck.
    jams: HashMap<usize, Stall>,
    first_to_fail: Option<usize>,
    /// The ranks that were left after each regrouping.
    survivors: Vec<Vec<usize>>,
}

impl Board {
    /// The board of a job of `size` ranks, all in this process until [`attach`](Self::attach).
    pub fn new(size: usize, timeout: Duration) -> Arc<Self> {
        Arc::new(Self {
            timeout,
            spin: AtomicBool::new(false),
            halted: OnceLock::new(),
            remote: OnceLock::new(),
            channels: Mutex::default(),
            desks: (0..size).map(|_| Desk::default()).collect(),
            roll: Mutex::default(),
        })
    }

    /// The number of ranks in the job.
    pub fn size(&self) -> usize {
        self.desks.len()
    }

    /// How long any one wait may last.
    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    /// Says that only the `local` ranks run here, and that `link` reaches the others. The board
    /// keeps the link, so the link should hold the board weakly.
    pub fn attach(&self, local: Range<usize>, link: Arc<dyn Link>) {
        self.remote.get_or_init(|| Remote { local, link });
    }

    /// Takes in what another process's board gave to [`Link::send`].
    pub fn deliver(&self, message: &[u8]) -> Result<()> {
        let notice = serde_json::from_slice(message).ok().filter(|n: &Notice| n.fits(self.size()));
        let malformed = "a malformed notice arrived; do all ranks run the same program?";
        self.apply(notice.ok_or_else(|| Error::new(ErrorKind::Network, malformed))?);
        Ok(())
    }

    /// Says that `rank` cannot be reached, as when its process was killed. That is a failure even
    /// if the rank had returned, since its peers may still count on its process.
    pub fn lose(&self, rank: usize, cause: impl std::fmt::Display) {
        let fault = Fault::new(ErrorKind::PeerFailed, format!("rank {rank} was lost: {cause}"));
        lock(&self.roll).gone.retain(|&other, fate| other != rank || fate.fault().is_some());
        self.apply(Notice::Left { rank, fate: Fate::Failed(fault) });
    }

    /// Fails every wait and every later collective of the job with `error`, in all processes.
    pub fn halt(&self, error: &Error) {
        if self.halted.get().is_none() {
            self.publish(Notice::Halted(Fault::new(error.kind(), error.message())));
        }
    }

    /// The error with which the job was halted, if it was.
    #[inline]
    pub fn running(&self) -> Result<()> {
        self.halted.get().map_or(Ok(()), |fault| Err(fault.to_error()))
    }

    pub(crate) fn allow_spinning(&self, spin: bool) {
        self.spin.store(spin, Ordering::Relaxed);
    }

    /// Says that `rank` has ended. Only its first word counts.
    pub(crate) fn depart(&self, rank: usize, failure: Option<&Error>) {
        let fate = failure.map_or(Fate::Returned, |error| Fate::Failed(Fault::echo(rank, error)));
        self.publish(Notice::Left { rank, fate });
    }

    /// The local rank whose failure came first. Later ones may be its echoes.
    pub(crate) fn first_to_fail(&self) -> Option<usize> {
        lock(&self.roll).first_to_fail
    }

    /// Why nobody expects `rank` to go on, if the job was halted or the others gave up on it.
    #[inline]
    pub(crate) fn admits(&self, rank: usize) -> Result<()> {
        self.running()?;
        self.desks[rank].expelled.get().map_or(Ok(()), |fault| Err(fault.to_error()))
    }

    fn is_local(&self, rank: usize) -> bool {
        self.remote.get().is_none_or(|remote| remote.local.contains(&rank))
    }

    fn channel(&self, members: &Members) -> Arc<Channel> {
        let new = || Arc::new(Channel::new(members.clone()));
        lock(&self.channels).entry(members.clone()).or_insert_with(new).clone()
    }

    /// Adds a member's next call to its round, and judges the round if that completes it.
    fn post(
        &self,
        channel: &Channel,
        index: usize,
        signature: Arc<Signature>,
        input: Option<Tensor>,
    ) -> Arc<Round> {
        let (round, complete) = channel.post(index, signature.clone(), input);
        if complete {
            self.settle(&round, channel.judge(&round));
        }
        let mut history = lock(&self.desks[channel.members.ranks[index]].history);
        if history.len() == HISTORY {
            history.pop_front();
        }
        history.push_back((round.number, signature));
        drop(history);
        round
    }

    /// Gives `round` its verdict, unless it has one. The roll must not be locked.
    fn settle(&self, round: &Round, verdict: Result<(), Fault>) {
        if round.decide(verdict) {
            // A sleeper holds the roll from its last look at the verdict until it sleeps.
            drop(lock(&self.roll));
            self.ring(round.members.ranks.iter().copied());
        }
    }

    fn ring(&self, ranks: impl Iterator<Item = usize>) {
        ranks
            .filter(|&rank| self.is_local(rank))
            .for_each(|rank| self.desks[rank].bell.notify_all());
    }

    /// Sends a notice to those of `ranks` that are in other processes.
    fn send(
        &self,
        ranks: impl Iterator<Item = usize>,
        notice: impl FnOnce() -> Notice,
    ) -> Result<()> {
        let Some(Remote { local, link }) = self.remote.get() else { return Ok(()) };
        let to: Vec<_> = ranks.filter(|rank| !local.contains(rank)).collect();
        if to.is_empty() {
            return Ok(());
        }
        link.send(&to, &serde_json::to_vec(&notice()).expect("notices are plain data"))
    }

    /// Tells every board, this one included. The roll must not be locked.
    fn publish(&self, notice: Notice) {
        // A peer that misses the news meets the same broken link, or its deadline.
        if let Err(error) = self.send(0..self.size(), || notice.clone()) {
            tracing::warn!("could not reach the other processes: {error}");
        }
        self.apply(notice);
    }

    fn apply(&self, notice: Notice) {
        match notice {
            Notice::Posted { members, index, signature } => {
                self.post(&self.channel(&members), index, signature, None);
            }
            Notice::Stalled { rank, stall } => {
                lock(&self.roll).stalls.insert(rank, stall);
            }
            Notice::Jammed { rank, stall } => {
                lock(&self.roll).jams.insert(rank, stall);
            }
            Notice::Resumed { rank } => {
                lock(&self.roll).stalls.remove(&rank);
            }
            Notice::Failed { rounds, fault } => {
                for (members, number) in rounds {
                    if let Some(round) = self.channel(&members).open_round(number) {
                        self.settle(&round, Err(fault.clone()));
                    }
                }
            }
            Notice::Left { rank, fate } => {
                let mut roll = lock(&self.roll);
                if matches!(fate, Fate::Failed(_)) && self.is_local(rank) {
                    roll.first_to_fail.get_or_insert(rank);
                }
                if matches!(roll.gone.get(&rank), None | Some(Fate::Regrouping)) {
                    if let Fate::Silent(fault) = &fate {
                        self.desks[rank].expelled.get_or_init(|| fault.clone());
                    }
                    roll.gone.insert(rank, fate);
                }
                drop(roll);
                self.ring(0..self.size());
            }
            Notice::Halted(fault) => {
                self.halted.get_or_init(|| fault);
                drop(lock(&self.roll));
                self.ring(0..self.size());
            }
        }
    }
}
