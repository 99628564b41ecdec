//! One rank's calls, and the checks that it still owes.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use shardwise_tensor::context::thread_id;
use shardwise_tensor::{ErrorKind, Result, Tensor};

use super::membership::{Membership, Posted};
use super::sequence::Post;
use super::state::Monitor;
use crate::collective::Signature;
use crate::members::{GroupId, Members};
use crate::sync::lock;

/// One rank's way to the monitor.
#[repr(align(128))]
pub(crate) struct Checker {
    monitor: Arc<Monitor>,
    rank: usize,
    /// The thread that posted first.
    home: OnceLock<u64>,
    /// Whether another thread has posted for this rank. If so, the rank is not stalled just
    /// because one thread waits, and only the timeout finds its deadlocks.
    shared: AtomicBool,
    /// Whether it has been told of a failure, after which unfinished calls are no surprise.
    warned: AtomicBool,
    /// It is held while a call is posted, so that other processes hear of calls in their order.
    owed: Mutex<Owed>,
}

/// Calls whose verdict nobody has looked at, oldest first.
#[derive(Default)]
struct Owed {
    /// Their results are in use.
    used: VecDeque<Posted>,
    /// The last of those in each group, until a call on another group has been held behind it.
    unfenced: Vec<Posted>,
    /// Their handles were dropped. Each group has its own queue, so that a call which stays open does
    /// not keep the inputs of those on other groups.
    abandoned: BTreeMap<GroupId, VecDeque<Posted>>,
}

impl Checker {
    pub fn new(monitor: &Arc<Monitor>, rank: usize) -> Arc<Self> {
        let (home, shared, warned, owed) = Default::default();
        Arc::new(Self { monitor: monitor.clone(), rank, home, shared, warned, owed })
    }

    pub fn monitor(&self) -> &Arc<Monitor> {
        &self.monitor
    }

    pub fn rank(&self) -> usize {
        self.rank
    }

    /// Begins the check of this rank's next call in `group`. It never waits for a peer.
    pub fn post(self: &Arc<Self>, group: &Arc<Membership>, post: Post) -> Result<Check> {
        let (index, owed) = (group.position()?, &mut *lock(&self.owed));
        self.collect_verdicts(owed)?;
        if !self.is_home() {
            self.shared.store(true, Ordering::Relaxed);
        }
        // Another group would never hear of a failed check, and could read what came of it. So this
        // call cannot pass before those whose results may have gone into it.
        let after = owed.unfenced.extract_if(.., |call| *call.members() != group.members).collect();
        Ok(Check { call: self.monitor.post(group, index, post, after), checker: self.clone() })
    }

    /// Reports the failure of an earlier call, if one has come in, without waiting for any.
    fn collect_verdicts(&self, owed: &mut Owed) -> Result<()> {
        while let Some(call) = owed.used.pop_front_if(|call| call.round.verdict().is_some()) {
            self.wait_for(&call)?;
        }
        // A dropped result is not missed if a peer died, but after a mismatch all is suspect.
        for calls in owed.abandoned.values_mut() {
            while let Some(call) = calls.pop_front_if(|call| call.round.verdict().is_some()) {
                if matches!(call.round.verdict(), Some(Err(fault)) if fault.kind() == ErrorKind::Mismatch)
                    && !self.is_warned()
                {
                    self.wait_for(&call)?;
                }
            }
        }
        owed.abandoned.retain(|_, calls| !calls.is_empty());
        Ok(())
    }

    /// Waits for the checks of every result that is in use.
    pub fn check_used(&self) -> Result<()> {
        // They stay owed meanwhile, so that a read on another thread waits for them too.
        let used = lock(&self.owed).used.clone();
        used.iter().try_for_each(|call| self.wait_for(call))?;
        lock(&self.owed).used.retain(|call| !matches!(call.round.verdict(), Some(Ok(()))));
        Ok(())
    }

    /// Waits for the checks of the calls whose handles were dropped.
    pub fn check_abandoned(&self) -> Result<()> {
        let abandoned = std::mem::take(&mut lock(&self.owed).abandoned);
        if self.is_warned() {
            Ok(())
        } else {
            abandoned.values().flatten().try_for_each(|c| self.wait_for(c))
        }
    }

    /// Waits until every rank has ended or called this too, and returns those that called it.
    pub fn regroup(&self) -> Result<Vec<usize>> {
        *lock(&self.owed) = Owed::default();
        self.monitor.regroup(self.rank)
    }

    fn is_home(&self) -> bool {
        let thread = thread_id();
        *self.home.get_or_init(|| thread) == thread
    }

    fn is_warned(&self) -> bool {
        self.warned.load(Ordering::Relaxed)
    }

    fn wait_for(&self, call: &Posted) -> Result<()> {
        let stalls = || self.is_home() && !self.shared.load(Ordering::Relaxed);
        self.monitor.wait(call, stalls).inspect_err(|error| {
            tracing::warn!(rank = self.rank, "{}", error.message());
            self.warned.store(true, Ordering::Relaxed);
        })
    }
}

/// One member's part in the check of one collective.
#[derive(Clone)]
pub(crate) struct Check {
    pub(super) checker: Arc<Checker>,
    pub(super) call: Posted,
}

impl Check {
    /// The members' ranks in the world, by position.
    pub fn ranks(&self) -> &Arc<[usize]> {
        &self.call.members().ranks
    }

    /// This member's position.
    pub fn index(&self) -> usize {
        self.call.index
    }

    /// This member's call.
    pub fn signature(&self) -> &Signature {
        self.call.signature()
    }

    /// The call of a `member` in this process, once the members agree.
    pub fn signature_of(&self, member: usize) -> &Signature {
        &self.call.post_of(member).signature
    }

    /// The input that a `member` in this process posted, once the members agree.
    pub fn input(&self, member: usize) -> &Tensor {
        self.call.post_of(member).input.as_ref().expect("the transport posts its inputs")
    }

    /// Where members in this process leave the slice of a reduction that is `member`'s.
    pub fn shared(&self, member: usize) -> &OnceLock<Result<Tensor>> {
        let slices = || self.ranks().iter().map(|_| OnceLock::new()).collect();
        &self.call.round.shared.get_or_init(slices)[member]
    }

    /// Waits until every member has made the same call, or that has become impossible, or the
    /// deadline has passed. Any thread may call it.
    pub fn agreed(&self) -> Result<()> {
        self.checker.wait_for(&self.call)
    }

    /// Leaves the check to a later collective or read.
    pub fn defer(&self) {
        let (call, owed) = (&self.call, &mut *lock(&self.checker.owed));
        owed.used.push_back(call.clone());
        // Between processes, a call passes only if the earlier ones of its group have.
        match owed.unfenced.iter_mut().find(|last| last.members() == call.members()) {
            Some(last) if last.round.number > call.round.number => {}
            Some(last) => *last = call.clone(),
            None => owed.unfenced.push(call.clone()),
        }
    }

    /// Notes that nobody will use the result. The check is still owed, unless it has passed.
    pub fn abandon(&self) {
        if !self.has_passed() {
            let abandoned = &mut lock(&self.checker.owed).abandoned;
            abandoned.entry(self.call.members().id()).or_default().push_back(self.call.clone());
        }
    }

    /// Whether the members are known to agree. It takes no lock.
    pub fn has_passed(&self) -> bool {
        matches!(self.call.round.verdict(), Some(Ok(())))
    }
}

/// What the backends of several processes use.
#[cfg_attr(not(all(feature = "cuda", feature = "mpi")), allow(dead_code))]
impl Check {
    /// What identifies the group's communicator.
    pub fn members(&self) -> &Members {
        self.call.members()
    }

    /// Whether this is a message from member 0 to member 1.
    pub fn is_point_to_point(&self) -> bool {
        self.members().point_to_point
    }

    /// Its place, from 1, among the calls of these members. All of them have the same.
    pub fn number(&self) -> u64 {
        self.call.round.number
    }

    /// `collective 17 of group "tp" [0, 1]`
    pub fn place(&self) -> String {
        self.call.place()
    }

    /// Whether the members agree, or `None` while some may yet arrive. It never blocks.
    pub fn verdict(&self) -> Option<Result<()>> {
        self.checker.monitor.verdict(&self.call)
    }

    /// [`Monitor::poll_until`] for this collective's work. It also ends if the check fails.
    pub fn poll_until<T>(&self, mut ready: impl FnMut() -> Result<Option<T>>) -> Result<T> {
        let what = std::fmt::from_fn(|f| f.write_str(&self.place()));
        self.checker.monitor.poll_until(what, self.ranks(), || {
            self.verdict().transpose()?;
            ready()
        })
    }

    /// Gives all members the id of the group's communicator. Its first member does so, once.
    pub fn share_communicator_id(&self, id: &[u8]) {
        self.checker.monitor.share_communicator_id(&self.call, id);
    }

    /// That id, if it has come. It takes no lock.
    pub fn communicator_id(&self) -> Option<&[u8]> {
        self.call.sequence().communicator_id.get().map(AsRef::as_ref)
    }
}
