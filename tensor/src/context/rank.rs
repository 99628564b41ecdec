//! What all threads of a rank share.

use std::any::Any;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use crate::pool::Pool;
use crate::{Memory, Result, lock};

/// What a rank's kernels need to ask of the job that it is part of.
pub trait Supervisor: Send + Sync {
    /// Fails if the rank should stop. Every kernel call asks first.
    fn check(&self) -> Result<()>;

    /// Waits until what a GPU holds may be shown to the host, as the results of collectives may
    /// once their members are known to agree.
    fn before_read(&self) -> Result<()>;
}

/// The part of a [`Context`](super::Context) that all threads of a rank share.
#[derive(Default)]
pub struct Rank {
    /// The thread that made it.
    pub(super) home: u64,
    memory: Memory,
    pool: Mutex<Option<Arc<Pool>>>,
    supervisor: OnceLock<Weak<dyn Supervisor>>,
    clock: AtomicU64,
    shared: Mutex<Vec<Arc<dyn Any + Send + Sync>>>,
}

impl Rank {
    pub(super) fn at_home_on(home: u64) -> Self {
        Self { home, ..Self::default() }
    }

    /// The count of its tensors' bytes.
    pub fn memory(&self) -> &Memory {
        &self.memory
    }

    /// Splits its CPU kernels over `count` threads, of which the caller's is one.
    pub fn set_threads(&self, count: usize) -> Result<()> {
        *lock(&self.pool) = Pool::new(count)?.map(Arc::new);
        Ok(())
    }

    /// Has its kernels ask `supervisor`, for as long as that lives. A rank keeps its first one.
    pub fn supervise(&self, supervisor: Weak<dyn Supervisor>) {
        self.supervisor.get_or_init(|| supervisor);
    }

    /// The next number of a sequence that ascends over all its threads, and is above `after`.
    pub fn tick(&self, after: u64) -> u64 {
        let now = self.clock.fetch_add(1, Relaxed) + 1;
        if now > after {
            return now;
        }
        self.clock.fetch_max(after, Relaxed);
        self.tick(after)
    }

    /// The rank's one value of type `T`, made on first use. Higher layers keep their state here.
    pub fn shared<T: Default + Send + Sync + 'static>(&self) -> Arc<T> {
        let mut shared = lock(&self.shared);
        let known = shared.iter().find_map(|value| value.clone().downcast().ok());
        known.unwrap_or_else(|| {
            let value = Arc::<T>::default();
            shared.push(value.clone());
            value
        })
    }

    pub(super) fn pool(&self) -> Option<Arc<Pool>> {
        lock(&self.pool).clone()
    }

    #[inline]
    pub(crate) fn supervisor(&self) -> Option<Arc<dyn Supervisor>> {
        self.supervisor.get()?.upgrade()
    }
}

/// Bytes that count against a rank until this is dropped, on whichever thread that happens.
pub(crate) struct Charge {
    rank: Arc<Rank>,
    bytes: usize,
}

impl Charge {
    #[inline]
    pub(super) fn new(rank: &Arc<Rank>, bytes: usize) -> Self {
        rank.memory.add(bytes);
        Self { rank: rank.clone(), bytes }
    }

    #[cfg(feature = "cuda")]
    pub(crate) fn rank(&self) -> &Arc<Rank> {
        &self.rank
    }
}

impl Drop for Charge {
    #[inline]
    fn drop(&mut self) {
        self.rank.memory.remove(self.bytes);
    }
}
