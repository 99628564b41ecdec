//! The threads over which one rank's CPU kernels are split.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::marker::PhantomData;
use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use crate::{Error, ErrorKind, Result, ensure};

thread_local! {
    static CURRENT: RefCell<Option<Arc<Pool>>> = const { RefCell::new(None) };
    static LINGERING: Cell<bool> = const { Cell::new(false) };
}

/// Work below this, in units of about one element added, is not worth waking a thread for.
const GRAIN: usize = 1 << 16;
/// How long an idle thread looks for work before it sleeps. Waking takes longer than many kernels.
const LINGER: Duration = Duration::from_micros(300);

/// Threads that share the work of CPU kernels. The calling thread is one of them.
#[derive(Clone, Debug, Default)]
pub struct Threads(Option<Arc<Pool>>);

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
        Ok(Self(Some(Arc::new(Pool { workers: pool, awake: Arc::default() }))))
    }

    /// How many threads this process can run at once.
    pub fn available() -> usize {
        thread::available_parallelism().map_or(1, usize::from)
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
    outer: Option<Arc<Pool>>,
    thread_bound: PhantomData<*const ()>,
}

impl Drop for ThreadsGuard {
    fn drop(&mut self) {
        CURRENT.set(self.outer.take());
    }
}

#[derive(Debug)]
struct Pool {
    workers: rayon::ThreadPool,
    awake: Arc<AtomicBool>,
}

impl Pool {
    /// Keeps the workers from sleeping for as long as kernels follow one another closely.
    fn keep_awake(&self) {
        if self.awake.swap(true, Relaxed) {
            return;
        }
        let awake = self.awake.clone();
        self.workers.spawn_broadcast(move |_| {
            if LINGERING.replace(true) {
                return;
            }
            let mut last_job = Instant::now();
            while last_job.elapsed() < LINGER {
                match rayon::yield_now() {
                    Some(rayon::Yield::Executed) => last_job = Instant::now(),
                    _ => thread::yield_now(),
                }
            }
            LINGERING.set(false);
            awake.store(false, Relaxed);
        });
    }
}

/// Keeps kernels on the calling thread while the guard lives.
pub(crate) fn alone() -> ThreadsGuard {
    Threads::default().install()
}

type Work<'a> = dyn Fn(Range<usize>) + Sync + 'a;

/// Runs `work` on disjoint ranges that cover `0..items`, each item costing about `cost` additions.
pub(crate) fn split(items: usize, cost: usize, work: &Work<'_>) {
    let worthwhile = items.min(items.saturating_mul(cost) / GRAIN);
    // Taking the pool keeps the work on one thread if it splits again.
    let Some(pool) = (worthwhile > 1).then(|| CURRENT.take()).flatten() else {
        return work(0..items);
    };
    let _restore = ThreadsGuard { outer: Some(pool.clone()), thread_bound: PhantomData };
    let parts = worthwhile.min(pool.workers.current_num_threads() + 1);
    let job = Arc::new(Job {
        // SAFETY: only the lifetime changes, and this function outlasts every use: see the field.
        work: unsafe { std::mem::transmute::<*const Work<'_>, *const Work<'static>>(work) },
        items,
        parts,
        next: AtomicUsize::new(0),
        done: AtomicUsize::new(0),
        panic: Mutex::new(None),
        caller: thread::current(),
    });
    pool.keep_awake();
    for job in std::iter::repeat_n(job.clone(), parts - 1) {
        pool.workers.spawn(move || job.help());
    }
    job.help();
    job.wait();
}

/// Work that goes to whichever threads come for it. Unlike a scope, it waits for no thread that has
/// taken nothing, so a busy machine slows a kernel to one thread's speed and no further.
struct Job {
    /// Alive until all parts are done, and used only by a thread that holds a part.
    work: *const Work<'static>,
    items: usize,
    parts: usize,
    next: AtomicUsize,
    done: AtomicUsize,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
    caller: Thread,
}

// SAFETY: `work` stands for a shared reference to a closure that is `Sync`.
unsafe impl Send for Job {}
// SAFETY: as above.
unsafe impl Sync for Job {}

impl Job {
    fn help(&self) {
        let Self { items, parts, .. } = *self;
        for part in
            std::iter::repeat_with(|| self.next.fetch_add(1, Relaxed)).take_while(|&p| p < parts)
        {
            // SAFETY: this part is not done, so the caller still waits.
            let work = unsafe { &*self.work };
            let range = items * part / parts..items * (part + 1) / parts;
            if let Err(payload) = panic::catch_unwind(AssertUnwindSafe(|| work(range))) {
                *self.panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(payload);
            }
            if self.done.fetch_add(1, Release) + 1 == parts {
                self.caller.unpark();
            }
        }
    }

    fn wait(&self) {
        let idle = Instant::now();
        while self.done.load(Acquire) < self.parts {
            if idle.elapsed() < LINGER { std::hint::spin_loop() } else { thread::park() }
        }
        if let Some(payload) = self.panic.lock().unwrap_or_else(PoisonError::into_inner).take() {
            panic::resume_unwind(payload);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_item_is_done_once_even_after_a_panic() -> Result<()> {
        let _threads = Threads::new(5)?.install();
        assert!(
            panic::catch_unwind(|| split(5, GRAIN, &|items| assert_ne!(items.start, 4))).is_err()
        );
        for items in 0..300 {
            let visits = Mutex::new(vec![0; items]);
            split(items, GRAIN, &|own| own.for_each(|item| visits.lock().unwrap()[item] += 1));
            assert_eq!(visits.into_inner().unwrap(), vec![1; items]);
        }
        Ok(())
    }
}
