//! A collective that has been started, and the queue that keeps a GPU's in one order.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use shardwise_tensor::Result;
use shardwise_tensor::seam::raw::{Event, Gpu, Stream};

use super::plan::{Buffers, Call};
use crate::members::Members;
use crate::monitor::Check;
use crate::stopwatch::Stopwatch;
use crate::sync::lock;

/// One rank's part in a collective, a send or a receive. Dropping it calls the driver.
pub(super) struct Work {
    pub check: Check,
    pub calls: Vec<Call>,
    /// Taken once the rank's compute stream has been told to wait for `done`.
    pub buffers: Mutex<Option<Buffers>>,
    /// Whether NCCL sees it only after the members agree.
    pub is_held: bool,
    /// Whether its result is in use.
    pub is_used: AtomicBool,
    /// On the compute stream, after the buffers were filled.
    pub filled: Event,
    /// On the queue's stream, after the calls. It is set once they are there.
    pub done: OnceLock<Arc<Event>>,
}

impl Work {
    pub fn is_launched(&self) -> bool {
        self.done.get().is_some()
    }
}

/// One rank's unfinished work, in all its groups. NCCL needs one order for all the communicators of
/// a GPU, so it is launched on one stream in the order in which it was started.
pub(super) struct Queue {
    pub rank: usize,
    pub gpu: &'static Gpu,
    pub stream: Stream,
    /// The watchdog takes this lock, so it is never held across a call into the driver.
    state: Mutex<State>,
}

struct State {
    works: VecDeque<Arc<Work>>,
    /// When the oldest became the oldest.
    since: Stopwatch,
    /// The number of each group's last work to have finished.
    finished: HashMap<Members, u64>,
}

/// What can be known of a queue's oldest work without asking the driver.
pub(super) struct Oldest {
    pub check: Check,
    pub is_launched: bool,
    pub waited: Duration,
}

impl Queue {
    pub fn new(rank: usize, gpu: &'static Gpu) -> Result<Self> {
        let state =
            State { works: VecDeque::new(), since: Stopwatch::start(), finished: HashMap::new() };
        Ok(Self { rank, gpu, stream: gpu.new_stream()?, state: Mutex::new(state) })
    }

    /// Adds `work`, and says whether the queue was empty.
    pub fn push(&self, work: Arc<Work>) -> bool {
        let mut state = lock(&self.state);
        let was_empty = state.works.is_empty();
        if was_empty {
            state.since = Stopwatch::start();
        }
        state.works.push_back(work);
        was_empty
    }

    pub fn any(&self, is: impl Fn(&Work) -> bool) -> bool {
        lock(&self.state).works.iter().any(|work| is(work))
    }

    pub fn is_empty(&self) -> bool {
        lock(&self.state).works.is_empty()
    }

    pub fn front(&self) -> Option<Arc<Work>> {
        lock(&self.state).works.front().cloned()
    }

    /// The work whose turn it is to be launched.
    pub fn next(&self) -> Option<Arc<Work>> {
        let works = &lock(&self.state).works;
        works.get(works.partition_point(|work| work.is_launched())).cloned()
    }

    pub fn oldest(&self) -> Option<Oldest> {
        let state = lock(&self.state);
        let (work, waited) = (state.works.front()?, state.since.elapsed());
        Some(Oldest { check: work.check.clone(), is_launched: work.is_launched(), waited })
    }

    pub fn checks(&self) -> Vec<Check> {
        lock(&self.state).works.iter().map(|work| work.check.clone()).collect()
    }

    pub fn finished(&self) -> HashMap<Members, u64> {
        lock(&self.state).finished.clone()
    }

    /// Takes out the oldest `work`, unless another thread has.
    pub fn finish(&self, work: &Arc<Work>) {
        let mut state = lock(&self.state);
        if state.works.pop_front_if(|oldest| Arc::ptr_eq(oldest, work)).is_some() {
            state.finished.insert(work.check.members().clone(), work.check.number());
            state.since = Stopwatch::start();
        }
    }

    pub fn take_all(&self) -> VecDeque<Arc<Work>> {
        std::mem::take(&mut lock(&self.state).works)
    }
}

/// The queues of this process's ranks. Each comes when its rank has opened its GPU.
pub(super) struct Queues {
    pub ranks: Range<usize>,
    slots: Box<[OnceLock<Arc<Queue>>]>,
}

impl Queues {
    pub fn new(ranks: Range<usize>) -> Self {
        Self { slots: ranks.clone().map(|_| OnceLock::new()).collect(), ranks }
    }

    pub fn add(&self, queue: Queue) -> Arc<Queue> {
        self.slots[queue.rank - self.ranks.start].get_or_init(|| Arc::new(queue)).clone()
    }

    /// The queue of `rank`, which must be one of this process's.
    pub fn of(&self, rank: usize) -> Option<&Arc<Queue>> {
        self.slots[rank - self.ranks.start].get()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arc<Queue>> {
        self.slots.iter().filter_map(OnceLock::get)
    }

    pub fn are_empty(&self) -> bool {
        self.iter().all(|queue| queue.is_empty())
    }
}
