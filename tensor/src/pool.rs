//! The threads over which one rank's CPU kernels are split.

use std::any::Any;
use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use crate::{Error, ErrorKind, Result, ensure, lock};

/// Work below this, in units of about one element added, is not worth waking a thread for.
pub(crate) const GRAIN: usize = 1 << 16;
/// How long an idle thread looks for work before it sleeps. Waking takes longer than many kernels.
const LINGER: Duration = Duration::from_micros(300);

/// The most threads that one rank may have.
const MAX_THREADS: usize = 1024;

type Work<'a> = dyn Fn(Range<usize>) + Sync + 'a;

/// Threads that help a caller with the work of CPU kernels.
pub(crate) struct Pool {
    workers: rayon::ThreadPool,
    wakefulness: Arc<Wakefulness>,
}

struct Wakefulness {
    awake: AtomicBool,
    /// For each worker, whether it is looking for work already.
    lingering: Box<[AtomicBool]>,
}

impl Pool {
    /// The helpers that make `count` threads with their caller, if that takes any.
    pub fn new(count: usize) -> Result<Option<Self>> {
        ensure!(
            (1..=MAX_THREADS).contains(&count),
            "a rank needs between 1 and {MAX_THREADS} threads, not {count}"
        );
        if count == 1 {
            return Ok(None);
        }
        let workers =
            rayon::ThreadPoolBuilder::new().num_threads(count - 1).build().map_err(|e| {
                Error::new(ErrorKind::Backend, format!("cannot start {count} threads: {e}"))
            })?;
        let lingering = (1..count).map(|_| AtomicBool::new(false)).collect();
        let wakefulness = Arc::new(Wakefulness { awake: AtomicBool::new(false), lingering });
        Ok(Some(Self { workers, wakefulness }))
    }

    /// Runs `work` on at most `most` disjoint ranges that cover `0..items`.
    pub fn share(&self, items: usize, most: usize, work: &Work<'_>) {
        let parts = most.min(self.workers.current_num_threads() + 1);
        let task = Arc::new(Task {
            // SAFETY: only the lifetime changes, and this function outlasts every use: see the field.
            work: unsafe { std::mem::transmute::<*const Work<'_>, *const Work<'static>>(work) },
            items,
            parts,
            next: AtomicUsize::new(0),
            done: AtomicUsize::new(0),
            panic: Mutex::new(None),
            caller: thread::current(),
        });
        self.keep_awake();
        for task in std::iter::repeat_n(task.clone(), parts - 1) {
            self.workers.spawn(move || task.help());
        }
        task.help();
        task.wait();
    }

    /// Keeps the workers from sleeping for as long as kernels follow one another closely.
    fn keep_awake(&self) {
        if self.wakefulness.awake.swap(true, Relaxed) {
            return;
        }
        let wakefulness = self.wakefulness.clone();
        self.workers.spawn_broadcast(move |worker| {
            let lingering = &wakefulness.lingering[worker.index()];
            if lingering.swap(true, Relaxed) {
                return;
            }
            let mut last_task = Instant::now();
            while last_task.elapsed() < LINGER {
                match rayon::yield_now() {
                    Some(rayon::Yield::Executed) => last_task = Instant::now(),
                    _ => thread::yield_now(),
                }
            }
            lingering.store(false, Relaxed);
            wakefulness.awake.store(false, Relaxed);
        });
    }
}

/// Work that goes to whichever threads come for it. Unlike a scope, it waits for no thread that has
/// taken nothing, so a busy machine slows a kernel to one thread's speed and no further.
struct Task {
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
unsafe impl Send for Task {}
// SAFETY: as above.
unsafe impl Sync for Task {}

impl Task {
    fn help(&self) {
        let Self { items, parts, .. } = *self;
        for part in
            std::iter::repeat_with(|| self.next.fetch_add(1, Relaxed)).take_while(|&p| p < parts)
        {
            // SAFETY: this part is not done, so the caller still waits.
            let work = unsafe { &*self.work };
            let range = items * part / parts..items * (part + 1) / parts;
            if let Err(payload) = panic::catch_unwind(AssertUnwindSafe(|| work(range))) {
                *lock(&self.panic) = Some(payload);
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
        if let Some(payload) = lock(&self.panic).take() {
            panic::resume_unwind(payload);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_item_is_done_once_even_after_a_panic() -> Result<()> {
        let pool = Pool::new(5)?.unwrap();
        let panics = || pool.share(5, 5, &|items| assert_ne!(items.start, 4));
        assert!(panic::catch_unwind(AssertUnwindSafe(panics)).is_err());
        for items in 1..300 {
            let visits = Mutex::new(vec![0; items]);
            pool.share(items, items, &|own| own.for_each(|item| lock(&visits)[item] += 1));
            assert_eq!(visits.into_inner().unwrap(), vec![1; items]);
        }
        Ok(())
    }
}
