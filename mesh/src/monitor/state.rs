//! One process's knowledge of a job, and the events that change it.

use std::collections::HashMap;
use std::fmt::Display;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock};
use std::time::Duration;

use shardwise_tensor::{Error, ErrorKind, Result};

use super::membership::{Membership, Posted};
use super::message::{GroupMessage, History, Message, News, Stage, Stall, Status, Waiter};
use super::peers::Peers;
use super::sequence::{Post, Sequence};
use crate::fault::Fault;
use crate::members::Members;
use crate::sync::lock;

/// How many of each rank's calls a timeout reports.
const HISTORY: usize = 3;

/// Carries messages between the monitors of a job's processes.
///
/// This is all that a backend does towards mismatch checks, dead ranks and deadlocks. It takes each
/// message from [`Monitor::outgoing`] to [`Monitor::deliver`] in the process that it is for, after
/// the earlier ones for that process. When a peer's process dies, it calls [`Monitor::lose`]. Those
/// two may leave new messages, for which there is no call of [`flush`](Self::flush).
pub(crate) trait Link: Send + Sync {
    /// Sees to it that the outgoing messages leave. It must not wait for their receivers.
    fn flush(&self) -> Result<()>;

    /// Delivers what has arrived. Waiting ranks call it often, so a link that has no thread of its
    /// own can make progress here.
    fn poll(&self) -> Result<()> {
        Ok(())
    }
}

/// One process's knowledge of a job.
pub(crate) struct Monitor {
    size: usize,
    local: Range<usize>,
    pub(super) timeout: Duration,
    /// Whether waits spin before they sleep. They don't when ranks outnumber cores.
    spin: AtomicBool,
    pub(super) halted: OnceLock<Fault>,
    pub(super) link: OnceLock<Arc<dyn Link>>,
    pub(super) sequences: Mutex<HashMap<Members, Arc<Sequence>>>,
    ranks: Box<[LocalRank]>,
    pub(super) state: Mutex<State>,
}

/// What a rank of this process changes at each call, on cache lines of its own.
#[derive(Default)]
#[repr(align(128))]
pub(super) struct LocalRank {
    /// Wakes the rank's sleepers. It goes with the state's lock.
    pub wake: Condvar,
    /// How often it has been woken.
    pub wakings: AtomicUsize,
    /// How many of its latest waits outlasted their spinning.
    pub failed_spins: AtomicUsize,
    pub history: Mutex<History>,
    /// Set once the others have given up on it.
    expelled: OnceLock<Fault>,
}

/// Who is where. Among threads, only the slow paths look.
#[derive(Default)]
pub(super) struct State {
    /// Ranks that will post nothing more, or nothing before the survivors have regrouped.
    pub gone: HashMap<usize, Fate>,
    /// The stalls of this process's ranks.
    pub stalls: HashMap<(usize, Waiter), Stall>,
    /// The local rank whose failure came first. Later ones may be its echoes.
    first_to_fail: Option<usize>,
    /// The first failure that a process heard of. Processes cannot regroup, so it ends every wait.
    pub failure: Option<Fault>,
    /// The ranks that were left after each regrouping.
    pub survivors: Vec<Vec<usize>>,
    /// Set if the other ranks are in other processes.
    pub peers: Option<Peers>,
}

/// Why a rank is not coming.
pub(super) enum Fate {
    Returned,
    /// It ended with an error, or missed a deadline.
    Failed(Fault),
    /// It has given up what it was doing, and waits for the other survivors.
    Regrouping,
}

impl Fate {
    pub fn fault(&self) -> Option<&Fault> {
        if let Self::Failed(fault) = self { Some(fault) } else { None }
    }
}

impl Monitor {
    /// The monitor of a job of `size` ranks. This process runs all of them, or `only` one.
    pub fn new(size: usize, only: Option<usize>, timeout: Duration) -> Arc<Self> {
        let local = only.map_or(0..size, |rank| rank..rank + 1);
        let peers = (local.len() < size).then(|| Peers::new(local.start, size));
        Arc::new(Self {
            size,
            ranks: local.clone().map(|_| LocalRank::default()).collect(),
            local,
            timeout,
            spin: AtomicBool::new(false),
            halted: OnceLock::new(),
            link: OnceLock::new(),
            sequences: Mutex::default(),
            state: Mutex::new(State { peers, ..State::default() }),
        })
    }

    /// The number of ranks in the job.
    pub fn size(&self) -> usize {
        self.size
    }

    /// The ranks that run in this process.
    pub fn local_ranks(&self) -> Range<usize> {
        self.local.clone()
    }

    pub fn has_remote_ranks(&self) -> bool {
        self.local.len() < self.size
    }

    /// How long any one wait may last.
    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    pub fn allow_spinning(&self, spin: bool) {
        self.spin.store(spin, Ordering::Relaxed);
    }

    #[inline]
    pub fn may_spin(&self) -> bool {
        self.spin.load(Ordering::Relaxed)
    }

    /// Fails every wait and every later collective of the job with `error`, in all processes.
    pub fn halt(&self, error: &Error) {
        if self.halted.get().is_none() {
            self.update(|state| self.hear(state, None, News::Halt(Fault::of(error))));
        }
    }

    /// The error with which the job was halted, if it was.
    #[inline]
    pub fn running(&self) -> Result<()> {
        self.halted.get().map_or(Ok(()), |fault| Err(fault.to_error()))
    }

    /// Why nobody expects a local `rank` to go on, if the job was halted or the others gave up on it.
    #[inline]
    pub fn admits(&self, rank: usize) -> Result<()> {
        self.running()?;
        self.local_rank(rank).expelled.get().map_or(Ok(()), |fault| Err(fault.to_error()))
    }

    /// Says that a local `rank` has ended. Only its first word counts.
    pub fn depart(&self, rank: usize, failure: Option<&Error>) {
        let fault = failure.map(|error| Fault::echo(rank, error));
        self.update(|state| {
            if let Some(fault) = &fault {
                state.first_to_fail.get_or_insert(rank);
                self.fail(state, fault, &[]);
            }
            if let Some(peers) = &mut state.peers {
                peers.stage = peers.stage.max(Stage::Ended);
            }
            self.mark_gone(state, rank, fault.map_or(Fate::Returned, Fate::Failed));
        });
    }

    /// The local rank whose failure came first.
    pub fn first_to_fail(&self) -> Option<usize> {
        lock(&self.state).first_to_fail
    }

    /// What has gone wrong in any process, so that each of them can report it.
    pub fn failure(&self) -> Option<Error> {
        let state = lock(&self.state);
        self.halted.get().or(state.failure.as_ref()).or(state.lowest_fault()).map(Fault::to_error)
    }

    /// Adds a member's next call to its round. Other processes hear of it once `after` has passed.
    pub(super) fn post(
        &self,
        group: &Arc<Membership>,
        index: usize,
        post: Post,
        after: Vec<Posted>,
    ) -> Posted {
        let sequence = group.sequence.get_or_init(|| self.sequence(&group.members));
        let signature = post.signature.clone();
        let (round, digest) = sequence.post(index, post);
        let call = Posted { group: group.clone(), round, index };
        if let (Some(digest), true) = (digest, self.has_remote_ranks()) {
            self.with_peers(|it| it.consensus.post(call.clone(), digest, after, &mut it.outbox));
        } else if digest
            .is_some_and(|digest| call.round.decide(sequence.judge(&call.round, digest)))
        {
            // A sleeper holds the state from its last look at the verdict until it sleeps.
            drop(lock(&self.state));
            self.wake(group.members.ranks.iter().copied());
        }
        let mut history = lock(&self.local_rank(call.rank()).history);
        if history.len() == HISTORY {
            history.pop_front();
        }
        history.push_back((call.round.number, signature));
        drop(history);
        call
    }

    /// Gives every member the `id` of the communicator of the group of `call`, unless it has one.
    pub(super) fn share_communicator_id(&self, call: &Posted, id: &[u8]) {
        let (group, message) = (call.members().id(), GroupMessage::CommunicatorId(id.into()));
        self.with_peers(|peers| peers.consensus.hear(group, None, message, &mut peers.outbox));
        call.sequence().communicator_id.get_or_init(|| id.into());
    }

    /// Changes the state, and sends what comes of it.
    pub(super) fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = lock(&self.state);
        let value = change(&mut state);
        self.unlock(state);
        value
    }

    /// [`update`](Self::update) if there are other processes.
    pub(super) fn with_peers<T>(&self, change: impl FnOnce(&mut Peers) -> T) -> Option<T> {
        self.update(|state| state.peers.as_mut().map(change))
    }

    pub(super) fn unlock(&self, mut state: MutexGuard<'_, State>) {
        let has_mail = self.follow_up(&mut state);
        drop(state);
        // A peer that misses the news meets the same broken link, or its deadline.
        if let Some(Err(error)) = self.link.get().filter(|_| has_mail).map(|link| link.flush()) {
            self.hear(&mut lock(&self.state), None, News::Halt(Fault::of(&error)));
        }
    }

    /// Does what a change has made due, and says whether messages are waiting.
    pub(super) fn follow_up(&self, state: &mut State) -> bool {
        while let Some(peers) = &mut state.peers {
            peers.consensus.release(&mut peers.outbox);
            let Some((call, verdict)) = peers.consensus.verdicts.pop() else { break };
            self.settle(state, &call, verdict);
        }
        let Some(peers) = &mut state.peers else { return false };
        if let Some((inquiry, stage)) = peers.status_due() {
            let rank = peers.rank;
            let status = Status {
                rank,
                inquiry,
                stage,
                // A rank that has ended still releases the calls that it made.
                posted: peers.consensus.counts(stage > Stage::Running),
                stalls: state.stalls.iter().map(|(key, stall)| (key.1, stall.clone())).collect(),
                history: lock(&self.local_rank(rank).history).clone(),
                divergences: peers.consensus.divergences(rank),
            };
            peers.spread(None, News::Status(Box::new(status)));
        }
        !peers.outbox.queue.is_empty()
    }

    /// Gives the round of `call` its verdict, unless it has one.
    pub(super) fn settle(&self, state: &mut State, call: &Posted, verdict: Result<(), Fault>) {
        if call.round.decide(verdict) {
            self.wake(self.local_among(call.members()));
        }
        if let Some(Err(fault)) = call.round.verdict() {
            self.fail(state, fault, &[]);
        }
    }

    /// Puts the `culprits` out of the job, and ends every wait if the ranks are processes.
    pub(super) fn fail(&self, state: &mut State, fault: &Fault, culprits: &[usize]) {
        self.hear(state, None, News::Failure { fault: fault.clone(), culprits: culprits.into() });
    }

    /// Takes in news, and passes it on if it was not known.
    fn hear(&self, state: &mut State, from: Option<usize>, news: News) {
        let is_new = match &news {
            News::Halt(fault) => self.halted.set(fault.clone()).is_ok(),
            News::Failure { fault, culprits } => {
                for &rank in culprits.iter().filter(|rank| self.local.contains(rank)) {
                    if self.mark_gone(state, rank, Fate::Failed(fault.clone())) {
                        self.local_rank(rank).expelled.get_or_init(|| fault.clone());
                    }
                }
                let is_first = state.peers.is_some() && state.failure.is_none();
                if is_first {
                    state.failure = Some(fault.clone());
                }
                is_first
            }
            News::Inquiry(_) | News::Status(_) => false,
        };
        match (news, &mut state.peers, from) {
            (News::Inquiry(number), Some(peers), _) => peers.hear_inquiry(from, number),
            (News::Status(status), Some(peers), Some(from)) if status.rank < self.size => {
                let (rank, has_ended) = (status.rank, status.stage > Stage::Running);
                peers.hear_status(from, *status);
                if has_ended {
                    self.mark_gone(state, rank, Fate::Returned);
                }
            }
            (news, Some(peers), _) if is_new => peers.spread(from, news),
            _ => {}
        }
        if is_new {
            self.wake(self.local_ranks());
        }
    }

    /// Says whether this is the first word on how `rank` went.
    pub(super) fn mark_gone(&self, state: &mut State, rank: usize, fate: Fate) -> bool {
        let is_first = matches!(state.gone.get(&rank), None | Some(Fate::Regrouping));
        if is_first {
            state.gone.insert(rank, fate);
            self.wake(self.local_ranks());
        }
        is_first
    }

    pub(super) fn sequence(&self, members: &Members) -> Arc<Sequence> {
        let new = || Arc::new(Sequence::new(members.clone(), |rank| self.local.contains(&rank)));
        lock(&self.sequences).entry(members.clone()).or_insert_with(new).clone()
    }

    #[inline]
    pub(super) fn local_rank(&self, rank: usize) -> &LocalRank {
        &self.ranks[rank - self.local.start]
    }

    pub(super) fn wake(&self, ranks: impl Iterator<Item = usize>) {
        for LocalRank { wake, wakings, .. } in ranks.map(|rank| self.local_rank(rank)) {
            wakings.fetch_add(1, Ordering::Relaxed);
            wake.notify_all();
        }
    }

    /// The local ranks of a group that has one.
    fn local_among(&self, members: &Members) -> impl Iterator<Item = usize> {
        let all = if self.has_remote_ranks() { &[][..] } else { &members.ranks };
        all.iter().copied().chain(self.has_remote_ranks().then_some(self.local.start))
    }
}

/// What a [`Link`] calls.
#[cfg_attr(not(feature = "cuda"), allow(dead_code))]
impl Monitor {
    /// Says that `link` reaches the other processes. The monitor keeps it, so it should hold the
    /// monitor weakly if at all.
    pub fn attach(&self, link: Arc<dyn Link>) {
        self.link.get_or_init(|| link);
        self.update(|_| ());
    }

    /// Takes the messages that wait to be sent, each with the rank that it is for.
    pub fn outgoing(&self) -> Vec<(usize, Arc<[u8]>)> {
        let peers = &mut lock(&self.state).peers;
        peers.as_mut().map(|peers| std::mem::take(&mut peers.outbox.queue)).unwrap_or_default()
    }

    /// Takes in a message that the monitor of rank `from` sent.
    pub fn deliver(&self, from: usize, message: &[u8]) -> Result<()> {
        let state = &mut *lock(&self.state);
        let (Ok(message), Some(peers)) = (postcard::from_bytes(message), &mut state.peers) else {
            let malformed =
                format!("rank {from} sent a malformed message; is it the same program?");
            return Err(Error::new(ErrorKind::Network, malformed));
        };
        peers.outbox.add_contact(from);
        match message {
            Message::Group(id, message) => {
                peers.consensus.hear(id, Some(from), message, &mut peers.outbox);
            }
            Message::Done => peers.hear_done(from),
            Message::Goodbye => drop(peers.outbox.part_from(from)),
            Message::News(news) => self.hear(state, Some(from), news),
        }
        self.follow_up(state);
        Ok(())
    }

    /// Says that `rank` cannot be reached, as when its process was killed. That is a failure even
    /// if the rank had returned, since its peers may still count on its process.
    pub fn lose(&self, rank: usize, cause: impl Display) {
        let state = &mut *lock(&self.state);
        if state.peers.as_mut().is_some_and(|peers| peers.outbox.part_from(rank)) {
            let report = format!("rank {rank} was lost: {cause}");
            self.fail(state, &Fault::new(ErrorKind::PeerFailed, report), &[]);
            // The processes on this side of it need not wait for those behind it.
            state.peers.iter_mut().for_each(|peers| peers.hear_done(rank));
        }
    }
}

impl State {
    /// The failure of the lowest local rank that has one.
    pub fn lowest_fault(&self) -> Option<&Fault> {
        let faults = self.gone.iter().filter_map(|(rank, fate)| Some((rank, fate.fault()?)));
        faults.min_by_key(|(rank, _)| **rank).map(|(_, fault)| fault)
    }

    /// The status of a rank in another process, if it has sent one.
    pub fn status(&self, rank: usize) -> Option<&Status> {
        self.peers.as_ref()?.statuses.get(&rank)
    }

    /// Where a rank of any process was last known to be stuck.
    pub fn stall(&self, rank: usize, waiter: Waiter) -> Option<&Stall> {
        let told = || self.status(rank)?.stalls.iter().find(|(kind, _)| *kind == waiter);
        self.stalls.get(&(rank, waiter)).or_else(|| told().map(|(_, stall)| stall))
    }
}
