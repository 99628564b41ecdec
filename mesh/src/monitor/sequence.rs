//! A group's sequence of collectives, in which the nth call of each member meets the others' nth.

use std::collections::{BTreeMap, VecDeque};
use std::mem;
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use itertools::Itertools;
use shardwise_tensor::{ErrorKind, Result, Tensor};
use smallvec::SmallVec;

use super::matching::{self, Digest};
use super::report;
use crate::collective::{Signature, Site};
use crate::fault::Fault;
use crate::members::Members;
use crate::sync::lock;

/// The calls of those members of a group that run in this process. Posting never blocks, so a
/// member may be any number of rounds ahead.
pub(crate) struct Sequence {
    pub members: Members,
    /// The positions of the members that post here, ascending. A member's slot is its place in this.
    local: Box<[usize]>,
    /// How many calls there have been in each slot. Each changes under the queue's lock.
    posted: Box<[Padded<AtomicU64>]>,
    queue: Padded<Mutex<Queue>>,
    /// The first collective that members issued from different lines. That is legal, but after a
    /// skipped call it is where the trouble began.
    diverged: OnceLock<u64>,
    /// The lines from which ranks issued that collective, as far as they are known.
    sites: Mutex<BTreeMap<usize, Site>>,
    pub(super) communicator_id: OnceLock<Box<[u8]>>,
}

/// On cache lines of its own. What a small collective on threads costs is mostly the lines that
/// pass between cores.
#[derive(Default)]
#[repr(align(128))]
struct Padded<T>(T);

#[derive(Default)]
struct Queue {
    completed: u64,
    /// The round after the completed ones. While ranks keep in step there is no other.
    next: Option<Queued>,
    later: VecDeque<Queued>,
}

struct Queued {
    round: Arc<Round>,
    /// How many calls it lacks, and the sum of those that it has.
    lacking: usize,
    digest: Digest,
}

/// One collective.
///
/// The fields are in this order so that waiters spin far from where late members post.
#[repr(C)]
pub(crate) struct Round {
    posts: SmallVec<[OnceLock<Post>; 2]>,
    /// Its place in the sequence, from 1.
    pub number: u64,
    /// The slices of a reduction that the members share out.
    pub(super) shared: OnceLock<Box<[OnceLock<Result<Tensor>>]>>,
    /// Set before the state becomes `FAILED`.
    fault: OnceLock<Fault>,
    state: AtomicU8,
}

// A round's states. It only moves down this list, and the last two are final.
const OPEN: u8 = 0;
const OPEN_WITH_SLEEPERS: u8 = 1;
const AGREED: u8 = 2;
const FAILED: u8 = 3;

/// One member's call.
pub(crate) struct Post {
    pub signature: Arc<Signature>,
    /// For peers that read it where it is.
    pub input: Option<Tensor>,
}

impl Sequence {
    pub fn new(members: Members, is_local: impl Fn(usize) -> bool) -> Self {
        let local: Box<[_]> = members.ranks.iter().positions(|&rank| is_local(rank)).collect();
        let posted = local.iter().map(|_| Padded::default()).collect();
        let (queue, diverged, sites, communicator_id) = Default::default();
        Self { members, local, posted, queue, diverged, sites, communicator_id }
    }

    /// The slot of a member that posts here.
    #[inline]
    pub fn slot(&self, member: usize) -> usize {
        match self.local.len() == self.members.ranks.len() {
            true => member,
            false => self.local.binary_search(&member).expect("the member is in this process"),
        }
    }

    /// The round that the call joined, and if it was the last to, the digest of the round's calls.
    pub fn post(&self, member: usize, post: Post) -> (Arc<Round>, Option<Digest>) {
        let (slot, size) = (self.slot(member), self.members.ranks.len());
        let digest = Digest::of(&post.signature, member, size);
        let Queue { completed, next, later } = &mut *lock(&self.queue.0);
        let number = self.posted[slot].0.fetch_add(1, Ordering::Relaxed) + 1;
        let known = match (number - *completed) as usize {
            1 => next.as_mut(),
            ahead => later.get_mut(ahead - 2),
        };
        let Some(open) = known else {
            let round = Arc::new(Round::new(self.local.len(), number, slot, post));
            let open = Queued { round: round.clone(), lacking: self.local.len() - 1, digest };
            match next {
                _ if open.lacking == 0 => *completed += 1,
                None => *next = Some(open),
                Some(_) => later.push_back(open),
            }
            return (round, (self.local.len() == 1).then_some(digest));
        };
        open.round.posts[slot].get_or_init(|| post);
        (open.lacking, open.digest) = (open.lacking - 1, open.digest.add(digest));
        if open.lacking > 0 {
            return (open.round.clone(), None);
        }
        // Members post in order, so the round that completes is the oldest.
        *completed += 1;
        let Queued { round, digest, .. } =
            mem::replace(next, later.pop_front()).expect("it is open");
        (round, Some(digest))
    }

    /// The verdict on the calls that were posted in a complete round. They are read only if their
    /// `digest` leaves something to find out.
    pub fn judge(&self, round: &Round, digest: Digest) -> Result<(), Fault> {
        let has_news_of_sites =
            !digest.has_one_site() && !self.members.point_to_point && self.diverged.get().is_none();
        if digest.fits() && !has_news_of_sites {
            return Ok(());
        }
        self.compare(round.number, &self.posts(round).collect_vec())
    }

    /// Compares members' calls for collective `number`, which come by ascending position.
    pub(super) fn compare(&self, number: u64, calls: &[(usize, &Signature)]) -> Result<(), Fault> {
        let (ranks, first) = (&self.members.ranks, calls[0]);
        if !matching::fit(calls, ranks.len()) {
            let calls = calls.iter().map(|&(member, call)| (ranks[member], call)).collect_vec();
            let report = report::mismatch(&self.members.place(number, &first.1.group), &calls);
            return Err(Fault::new(ErrorKind::Mismatch, report + &self.hint()));
        }
        if self.diverged.get().is_none()
            && let Some(&other) = calls.iter().find(|(_, call)| call.site != first.1.site)
        {
            for (member, call) in [first, other] {
                self.note_divergence(number, ranks[member], &call.site);
            }
        }
        Ok(())
    }

    /// Notes that members issued collective `number` from different lines, and `rank` from `site`.
    pub(super) fn note_divergence(&self, number: u64, rank: usize, site: &Site) {
        if !self.members.point_to_point && *self.diverged.get_or_init(|| number) == number {
            lock(&self.sites).insert(rank, site.clone());
        }
    }

    /// Where call sites first differed, with that of `rank`.
    pub(super) fn divergence(&self, rank: usize) -> Option<(u64, Site)> {
        Some((*self.diverged.get()?, lock(&self.sites).get(&rank)?.clone()))
    }

    /// A last line for a report, if call sites have differed.
    pub(super) fn hint(&self) -> String {
        let Some(number) = self.diverged.get() else { return String::new() };
        let sites = lock(&self.sites);
        let two = sites.iter().dedup_by(|a, b| a.1 == b.1).take(2);
        let two = two.map(|(rank, site)| format!("rank {rank} at {site}")).join(", ");
        format!("\n  their call sites first differed at collective {number}: {two}")
    }

    /// The failure of a round that `rank` ended without joining.
    pub fn left_early(&self, rank: usize, round: &Round) -> Fault {
        let calls = self.posts(round).map(|(member, call)| (self.members.ranks[member], call));
        let report = report::left_early(rank, &self.place(round), &calls.collect_vec());
        Fault::new(ErrorKind::PeerFailed, report + &self.hint())
    }

    /// `collective 17 of group "tp" [0, 1]`
    pub fn place(&self, round: &Round) -> String {
        let name = self.posts(round).next().map_or("", |(_, call)| &call.group);
        self.members.place(round.number, name)
    }

    /// The members that have posted in `round`, with their calls.
    fn posts<'a>(&'a self, round: &'a Round) -> impl Iterator<Item = (usize, &'a Signature)> {
        let slots = self.local.iter().zip(&round.posts);
        slots.filter_map(|(&member, slot)| Some((member, &*slot.get()?.signature)))
    }

    /// The ranks that post here, and have not yet done so in `round`.
    pub fn absent(&self, round: &Round) -> impl Iterator<Item = usize> {
        let slots = self.local.iter().zip(&round.posts);
        slots
            .filter(|(_, slot)| slot.get().is_none())
            .map(|(&member, _)| self.members.ranks[member])
    }

    /// The rounds that lack a call, oldest first.
    pub fn open_rounds(&self) -> Vec<Arc<Round>> {
        let Queue { next, later, .. } = &*lock(&self.queue.0);
        next.iter().chain(later).map(|open| open.round.clone()).collect()
    }

    /// How many calls `rank` has posted, if it posts here.
    pub(super) fn posted_by(&self, rank: usize) -> Option<u64> {
        let slot = self.local.iter().position(|&member| self.members.ranks[member] == rank)?;
        Some(self.posted[slot].0.load(Ordering::Relaxed))
    }

    /// Puts the members back in step, and returns the rounds that will now never complete.
    pub(super) fn reset(&self) -> Vec<Arc<Round>> {
        let Queue { completed, next, later } = &mut *lock(&self.queue.0);
        let open =
            next.take().into_iter().chain(later.drain(..)).map(|open| open.round).collect_vec();
        *completed += open.len() as u64;
        self.posted.iter().for_each(|count| count.0.store(*completed, Ordering::Relaxed));
        open
    }
}

impl Round {
    fn new(slots: usize, number: u64, slot: usize, first: Post) -> Self {
        let mut posts: SmallVec<_> = (0..slots).map(|_| OnceLock::new()).collect();
        posts[slot] = first.into();
        let (shared, fault) = Default::default();
        Self { posts, number, shared, fault, state: OPEN.into() }
    }

    /// The call in a slot that has been filled.
    #[inline]
    pub fn post(&self, slot: usize) -> &Post {
        self.posts[slot].get().expect("the member has posted")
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

    pub(super) fn expect_sleeper(&self) {
        self.advance(OPEN, OPEN_WITH_SLEEPERS);
    }

    fn advance(&self, from: u8, to: u8) -> bool {
        self.state.compare_exchange(from, to, Ordering::AcqRel, Ordering::Acquire).is_ok()
    }
}
