//! A group's sequence of collectives.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use shardwise_tensor::{ErrorKind, Result, Tensor};
use smallvec::SmallVec;

use super::Fault;
use crate::collective::{Agreement, Signature};
use crate::group::Members;
use crate::lock;

/// Matches the nth call of each member with the nth of the others. Posting never blocks, so a
/// member may be any number of rounds ahead.
pub(crate) struct Channel {
    pub(super) members: Members,
    pub(super) agreement: Agreement,
    queue: Mutex<Queue>,
}

struct Queue {
    /// How many calls each member has posted.
    posted: SmallVec<[u64; 4]>,
    completed: u64,
    /// The rounds after the completed ones, each with the number of members that it lacks.
    open: VecDeque<(Arc<Round>, usize)>,
}

/// One collective. It lives as long as a member holds its ticket.
///
/// The fields are in this order so that waiters spin far from where late members post.
#[repr(C)]
pub(super) struct Round {
    pub posts: SmallVec<[OnceLock<Post>; 2]>,
    pub members: Members,
    /// Its place in the channel, from 1.
    pub number: u64,
    /// The slices of a reduction that the members share out.
    pub shared: OnceLock<Box<[OnceLock<Result<Tensor>>]>>,
    /// Set before the state becomes `FAILED`.
    fault: OnceLock<Fault>,
    state: AtomicU8,
}

// A round's states. It only moves down this list, and the last two are final.
const OPEN: u8 = 0;
const OPEN_WITH_SLEEPERS: u8 = 1;
const AGREED: u8 = 2;
const FAILED: u8 = 3;

pub(super) struct Post {
    pub signature: Arc<Signature>,
    pub input: Option<Tensor>,
}

impl Channel {
    pub(super) fn new(members: Members) -> Self {
        let posted = SmallVec::from_elem(0, members.ranks.len());
        let queue = Mutex::new(Queue { posted, completed: 0, open: VecDeque::new() });
        Self { members, agreement: Agreement::default(), queue }
    }

    /// The round that the call joined, and whether it was the last to.
    pub(super) fn post(
        &self,
        index: usize,
        signature: Arc<Signature>,
        input: Option<Tensor>,
    ) -> (Arc<Round>, bool) {
        let queue = &mut *lock(&self.queue);
        let at = (queue.posted[index] - queue.completed) as usize;
        queue.posted[index] += 1;
        if at == queue.open.len() {
            let round = Round::new(self.members.clone(), queue.posted[index]);
            queue.open.push_back((Arc::new(round), queue.posted.len()));
        }
        let (round, lacking) = &mut queue.open[at];
        round.posts[index].get_or_init(|| Post { signature, input });
        *lacking -= 1;
        if *lacking > 0 {
            return (round.clone(), false);
        }
        // Members post in order, so the round that completes is the oldest.
        queue.completed += 1;
        (queue.open.pop_front().expect("the round is open").0, true)
    }

    /// Compares the calls of a complete round.
    pub(super) fn judge(&self, round: &Round) -> Result<(), Fault> {
        let calls: SmallVec<[_; 8]> = round.calls().map(|(_, call)| call).enumerate().collect();
        (self.agreement.check(&self.members, round.number, &calls))
            .map_err(|report| Fault::new(ErrorKind::Mismatch, report))
    }

    pub(super) fn open_round(&self, number: u64) -> Option<Arc<Round>> {
        let queue = lock(&self.queue);
        let at = number.checked_sub(queue.completed + 1)?;
        queue.open.get(at as usize).map(|(round, _)| round.clone())
    }

    /// How many calls `rank` has posted here, if it is a member.
    pub(super) fn posted_by(&self, rank: usize) -> Option<u64> {
        let index = self.members.ranks.iter().position(|&member| member == rank)?;
        Some(lock(&self.queue).posted[index])
    }

    /// Puts the members back in step, and returns the rounds that will now never complete.
    pub(super) fn reset(&self) -> Vec<Arc<Round>> {
        let queue = &mut *lock(&self.queue);
        queue.completed += queue.open.len() as u64;
        queue.posted.fill(queue.completed);
        queue.open.drain(..).map(|(round, _)| round).collect()
    }
}

impl Round {
    fn new(members: Members, number: u64) -> Self {
        let posts = members.ranks.iter().map(|_| OnceLock::new()).collect();
        let (shared, fault) = Default::default();
        Self { posts, members, number, shared, fault, state: OPEN.into() }
    }

    #[inline]
    pub fn verdict(&self) -> Option<Result<(), &Fault>> {
        match self.state.load(Ordering::Acquire) {
            AGREED => Some(Ok(())),
            FAILED => self.fault.get().map(Err),
            _ => None,
        }
    }

    /// Sets the verdict unless there is one, and says whether anybody needs waking.
    pub fn decide(&self, verdict: Result<(), Fault>) -> bool {
        let state = if verdict.is_ok() { AGREED } else { FAILED };
        if let Err(fault) = verdict {
            self.fault.get_or_init(|| fault);
        }
        !self.advance(OPEN, state) && self.advance(OPEN_WITH_SLEEPERS, state)
    }

    pub fn expect_sleeper(&self) {
        self.advance(OPEN, OPEN_WITH_SLEEPERS);
    }

    fn advance(&self, from: u8, to: u8) -> bool {
        self.state.compare_exchange(from, to, Ordering::AcqRel, Ordering::Acquire).is_ok()
    }

    /// The ranks that have posted, with their calls.
    pub fn calls(&self) -> impl Iterator<Item = (usize, &Signature)> {
        let slots = self.members.ranks.iter().zip(&self.posts);
        slots.filter_map(|(&rank, slot)| Some((rank, &*slot.get()?.signature)))
    }

    /// The ranks that have not.
    pub fn absent(&self) -> impl Iterator<Item = usize> {
        let slots = self.members.ranks.iter().zip(&self.posts);
        slots.filter(|(_, slot)| slot.get().is_none()).map(|(&rank, _)| rank)
    }

    /// `collective 17 of group "tp" [0, 1]`
    pub fn place(&self) -> String {
        self.members.place(self.number, self.calls().next().map_or("", |(_, call)| &call.group))
    }
}
