//! One rank's posts, and the checks that it still owes.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::{self, ThreadId};

use shardwise_tensor::{Result, Tensor};

use super::channel::{Post, Round};
use super::{Board, Notice};
use crate::collective::Signature;
use crate::group::{Members, Team};
use crate::lock;

thread_local! {
    static THREAD: ThreadId = thread::current().id();
}

/// A rank's place at the board.
#[repr(align(128))]
pub struct Seat {
    board: Arc<Board>,
    rank: usize,
    home: ThreadId,
    /// Whether another thread has posted for this rank. If so, the rank is not stalled just
    /// because its own thread waits, and only the timeout finds its deadlocks.
    shared: AtomicBool,
    /// Whether it has been told of a failure, after which unfinished calls are no surprise.
    warned: AtomicBool,
    owed: Mutex<Owed>,
}

/// Rounds whose verdict nobody has looked at, oldest first.
#[derive(Default)]
struct Owed {
    /// Their results are in use.
    used: VecDeque<Arc<Round>>,
    /// Their handles were dropped.
    abandoned: VecDeque<Arc<Round>>,
}

impl Seat {
    /// Seats `rank`, which runs on the calling thread.
    pub(crate) fn new(board: &Arc<Board>, rank: usize) -> Arc<Self> {
        Arc::new(Self {
            board: board.clone(),
            rank,
            home: thread::current().id(),
            shared: false.into(),
            warned: false.into(),
            owed: Mutex::default(),
        })
    }

    /// The board of this process.
    pub fn board(&self) -> &Arc<Board> {
        &self.board
    }

    /// Whose seat it is.
    pub fn rank(&self) -> usize {
        self.rank
    }

    pub(crate) fn post(
        self: &Arc<Self>,
        team: &Team,
        signature: Arc<Signature>,
        input: Option<Tensor>,
    ) -> Result<Ticket> {
        let (board, members, index) = (&self.board, &team.members, team.position()?);
        // Another group would never hear of a failed check here, and could read what came of it.
        if self.collect_verdicts(members)? {
            self.check_used()?;
        }
        if !self.is_home() {
            self.shared.store(true, Ordering::Relaxed);
        }
        board.send(members.ranks.iter().copied(), || Notice::Posted {
            members: members.clone(),
            index,
            signature: signature.clone(),
        })?;
        let channel = team.channel.get_or_init(|| board.channel(members));
        let round = board.post(channel, index, signature, input);
        Ok(Ticket { seat: self.clone(), round, index })
    }

    /// Reports the failure of an earlier call, if one has come in, without waiting for any. Says
    /// whether an unchecked result is in use that came from a group other than `members`.
    fn collect_verdicts(&self, members: &Members) -> Result<bool> {
        let owed = &mut *lock(&self.owed);
        while let Some(round) = owed.used.pop_front_if(|round| round.verdict().is_some()) {
            self.wait_for(&round)?;
        }
        // A dropped result is not missed if a peer died, but after a mismatch all is suspect.
        while let Some(round) = owed.abandoned.pop_front_if(|round| round.verdict().is_some()) {
            if matches!(round.verdict(), Some(Err(fault)) if fault.is_mismatch())
                && !self.is_warned()
            {
                self.wait_for(&round)?;
            }
        }
        Ok(owed.used.iter().any(|round| round.members != *members))
    }

    /// Waits for the checks of every result that is in use.
    pub(crate) fn check_used(&self) -> Result<()> {
        let used = std::mem::take(&mut lock(&self.owed).used);
        used.iter().try_for_each(|round| self.wait_for(round))
    }

    /// Waits for the checks of the calls whose handles were dropped.
    pub(crate) fn check_abandoned(&self) -> Result<()> {
        let abandoned = std::mem::take(&mut lock(&self.owed).abandoned);
        if self.is_warned() { Ok(()) } else { abandoned.iter().try_for_each(|r| self.wait_for(r)) }
    }

    /// Waits until every rank has ended or called this too, and returns those that called it.
    pub(crate) fn regroup(&self) -> Result<Vec<usize>> {
        *lock(&self.owed) = Owed::default();
        self.board.regroup(self.rank)
    }

    fn is_home(&self) -> bool {
        THREAD.with(|thread| *thread == self.home)
    }

    fn is_warned(&self) -> bool {
        self.warned.load(Ordering::Relaxed)
    }

    fn wait_for(&self, round: &Round) -> Result<()> {
        let stalls = || self.is_home() && !self.shared.load(Ordering::Relaxed);
        self.board.wait(self.rank, round, stalls).inspect_err(|error| {
            tracing::warn!(rank = self.rank, "{}", error.message());
            self.warned.store(true, Ordering::Relaxed);
        })
    }
}

/// One member's part in one collective.
#[derive(Clone)]
pub struct Ticket {
    pub(super) seat: Arc<Seat>,
    pub(super) round: Arc<Round>,
    index: usize,
}

impl Ticket {
    /// The members' ranks in the world, by position.
    pub fn ranks(&self) -> &Arc<[usize]> {
        &self.round.members.ranks
    }

    /// This member's position.
    pub fn index(&self) -> usize {
        self.index
    }

    /// Whether this is a message from member 0 to member 1.
    pub fn is_point_to_point(&self) -> bool {
        self.round.members.point_to_point
    }

    /// Its place, from 1, among the calls of these ranks. All members have the same.
    pub fn number(&self) -> u64 {
        self.round.number
    }

    /// This member's call.
    pub fn signature(&self) -> &Signature {
        self.signature_of(self.index)
    }

    /// The call of `member`, once the members agree.
    pub fn signature_of(&self, member: usize) -> &Signature {
        &self.post(member).signature
    }

    /// The input of `member`, once the members agree, under [`Checks::WithInput`].
    ///
    /// [`Checks::WithInput`]: crate::backend::Checks::WithInput
    pub fn input(&self, member: usize) -> &Tensor {
        self.post(member).input.as_ref().expect("the transport posts its inputs")
    }

    /// Whether the members agree, or `None` while some may yet arrive. It never blocks.
    pub fn verdict(&self) -> Option<Result<()>> {
        self.seat.board.verdict(&self.round)
    }

    /// Waits until every member has made the same call, or that has become impossible, or the
    /// deadline has passed. Any thread may call it.
    pub fn agreed(&self) -> Result<()> {
        self.seat.wait_for(&self.round)
    }

    /// [`Board::poll_until`] for this collective's work. It also ends if the check fails.
    pub fn poll_until<T>(&self, mut ready: impl FnMut() -> Result<Option<T>>) -> Result<T> {
        let what = std::fmt::from_fn(|f| f.write_str(&self.round.place()));
        self.seat.board.poll_until(what, self.ranks(), || {
            self.verdict().transpose()?;
            ready()
        })
    }

    pub(crate) fn shared(&self, member: usize) -> &OnceLock<Result<Tensor>> {
        let slices = || self.ranks().iter().map(|_| OnceLock::new()).collect();
        &self.round.shared.get_or_init(slices)[member]
    }

    /// Leaves the check to a later collective or read.
    pub(crate) fn defer(&self) {
        lock(&self.seat.owed).used.push_back(self.round.clone());
    }

    /// Notes that nobody will use the result. The check is still owed, unless it has passed.
    pub(crate) fn abandon(&self) {
        if !matches!(self.round.verdict(), Some(Ok(()))) {
            lock(&self.seat.owed).abandoned.push_back(self.round.clone());
        }
    }

    fn post(&self, member: usize) -> &Post {
        self.round.posts[member].get().expect("the member has posted")
    }
}
