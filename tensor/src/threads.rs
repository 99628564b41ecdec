//! The threads over which one rank's CPU kernels are split.

use std::cell::RefCell;
use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::{Error, ErrorKind, Result, ensure};

thread_local! {
    static CURRENT: RefCell<Option<Arc<rayon::ThreadPool>>> = const { RefCell::new(None) };
}

/// Work below this, in units of about one element added, is not worth waking a thread for.
const GRAIN: usize = 1 << 16;

/// Threads that share the work of CPU kernels. The calling thread is one of them.
#[derive(Clone, Debug, Default)]
pub struct Threads(Option<Arc<rayon::ThreadPool>>);

impl Threads {
    /// The most threads that one rank may have.
    pub const MAX: usize = 1024;

    /// Starts `count - 1` threads.
    pub fn new(count: usize) -> Result<Self> {
        ensure!(
            (1..=Self::MAX).contains(&count),
            "a rank needs between 1 and {} threads, not {count}",
            Self::MAX
        );
        if count == 1 {
            return Ok(Self(None));
        }
        let pool = rayon::ThreadPoolBuilder::new().num_threads(count - 1).build().map_err(|e| {
            Error::new(ErrorKind::Backend, format!("cannot start {count} threads: {e}"))
        })?;
        Ok(Self(Some(Arc::new(pool))))
    }

    /// How many threads this process can run at once.
    pub fn available() -> usize {
        std::thread::available_parallelism().map_or(1, usize::from)
    }

    /// While the guard lives, kernels called on this thread use these threads.
    pub fn install(&self) -> ThreadsGuard {
        ThreadsGuard { outer: CURRENT.replace(self.0.clone()), thread_bound: PhantomData }
    }
}

/// Keeps [`Threads`] installed until it is dropped.
#[must_use = "kernels go back to one thread when the guard is dropped"]
#[derive(Debug)]
pub struct ThreadsGuard {
    outer: Option<Arc<rayon::ThreadPool>>,
    thread_bound: PhantomData<*const ()>,
}

impl Drop for ThreadsGuard {
    fn drop(&mut self) {
        CURRENT.set(self.outer.take());
    }
}

/// Keeps kernels on the calling thread while the guard lives.
pub(crate) fn alone() -> ThreadsGuard {
    Threads::default().install()
}

/// Runs `work` on disjoint ranges that cover `0..items`, each item costing about `cost` additions.
pub(crate) fn split(items: usize, cost: usize, work: &(dyn Fn(Range<usize>) + Sync)) {
    let worthwhile = items.min(items.saturating_mul(cost) / GRAIN);
    // Taking the pool keeps the work on one thread if it splits again.
    let Some(pool) = (worthwhile > 1).then(|| CURRENT.take()).flatten() else {
        return work(0..items);
    };
    let _restore = ThreadsGuard { outer: Some(pool.clone()), thread_bound: PhantomData };
    let parts = worthwhile.min(pool.current_num_threads() + 1);
    let next = AtomicUsize::new(0);
    let drain = || {
        for part in std::iter::repeat_with(|| next.fetch_add(1, Relaxed)).take_while(|&p| p < parts)
        {
            work(items * part / parts..items * (part + 1) / parts);
        }
    };
    pool.in_place_scope(|scope| {
        (1..parts).for_each(|_| scope.spawn(|_| drain()));
        drain();
    });
}
