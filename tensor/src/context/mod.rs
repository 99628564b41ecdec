//! A rank's context: what its threads share, and the modes that each of them is in.
//!
//! A launch has each rank's thread enter its context. A thread that has entered none works for the
//! rank whose tensors it used last, so its memory, its errors and its kernels are that rank's too.

mod modes;
mod rank;

use std::cell::{Cell, RefCell};
use std::fmt;
use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

pub use modes::{Cause, Labels, Phase, Provided, Whole};
pub(crate) use rank::Charge;
pub use rank::{Rank, Supervisor};

use crate::Result;
use crate::pool::GRAIN;
use modes::Modes;

thread_local! {
    static THREAD: Thread = Thread::new();
}

struct Thread {
    id: u64,
    state: RefCell<State>,
    /// The floating-point operations of its kernel calls that no operator has claimed.
    flops: Cell<u128>,
    kernel_calls: Cell<u64>,
}

#[derive(Default)]
struct State {
    rank: Option<Arc<Rank>>,
    /// Whether the rank was entered, rather than adopted.
    entered: bool,
    modes: Modes,
}

impl Thread {
    fn new() -> Self {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        Self {
            id: COUNT.fetch_add(1, Relaxed),
            state: RefCell::default(),
            flops: Cell::new(0),
            kernel_calls: Cell::new(0),
        }
    }
}

/// `read` must not use the context. A thread that is ending has the defaults.
#[inline]
fn read<T>(read: impl Fn(&State) -> T) -> T {
    THREAD.try_with(|thread| read(&thread.state.borrow())).unwrap_or_else(|_| ending(&read))
}

#[cold]
fn ending<T>(read: &impl Fn(&State) -> T) -> T {
    read(&State::default())
}

/// Swaps `value` with a part of the state. Nothing is dropped while the state is borrowed.
#[inline]
fn swap<T>(part: impl FnOnce(&mut State) -> &mut T, value: &mut T) {
    let _ = THREAD.try_with(|thread| std::mem::swap(part(&mut thread.state.borrow_mut()), value));
}

/// A rank, with the modes that one of its threads was in: `no_grad`, `strict`, `checkpoint`,
/// `local_map`, and the module that was running. A world's `context` method gives it.
#[derive(Clone)]
pub struct Context {
    rank: Arc<Rank>,
    modes: Modes,
}

impl Context {
    /// Runs `body` on this thread as part of the rank, and in those modes.
    pub fn enter<T>(&self, body: impl FnOnce() -> T) -> T {
        let state =
            State { rank: Some(self.rank.clone()), entered: true, modes: self.modes.clone() };
        let _entered = Mode(|state| state).set(state);
        body()
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context").finish_non_exhaustive()
    }
}

impl Rank {
    /// A rank that holds nothing, and whose kernels run on the thread that calls them.
    pub fn new() -> Arc<Self> {
        Arc::new(Self::at_home_on(thread_id()))
    }

    /// This rank, with the calling thread's modes.
    pub fn context(self: &Arc<Self>) -> Context {
        Context { rank: self.clone(), modes: read(|state| state.modes.clone()) }
    }

    /// Has the calling thread work for this rank from now on, unless it has entered a context.
    #[inline]
    pub fn adopt(self: &Arc<Self>) {
        if !read(|state| state.entered || state.rank.as_ref().is_some_and(|r| Arc::ptr_eq(r, self)))
        {
            swap(|state| &mut state.rank, &mut Some(self.clone()));
        }
    }

    /// Whether the calling thread is a guest: it neither made this rank nor has entered a context,
    /// so it knows nothing of the modes that the rank's own thread is in.
    #[inline]
    pub fn is_guest(&self) -> bool {
        !is_entered() && !self.is_at_home()
    }

    /// Whether the calling thread is the one that made this rank.
    #[inline]
    pub fn is_at_home(&self) -> bool {
        thread_id() == self.home
    }

    /// Another rank, if the calling thread has entered that one's context.
    #[inline]
    pub fn other_entered(self: &Arc<Self>) -> Option<Arc<Rank>> {
        read(|state| {
            state.rank.as_ref().filter(|r| state.entered && !Arc::ptr_eq(r, self)).cloned()
        })
    }
}

/// The rank that the calling thread works for.
pub fn rank() -> Option<Arc<Rank>> {
    read(|state| state.rank.clone())
}

/// Whether the calling thread has entered a context.
#[inline]
pub(crate) fn is_entered() -> bool {
    read(|state| state.entered)
}

/// A number that no other thread of this process has had.
#[inline]
pub fn thread_id() -> u64 {
    THREAD.try_with(|thread| thread.id).unwrap_or(u64::MAX)
}

/// One of a thread's modes.
pub struct Mode<T>(fn(&mut State) -> &mut T);

/// What work is for.
pub const LABELS: Mode<Labels> = Mode(|state| &mut state.modes.labels);
/// [`Labels::cause`].
pub const CAUSE: Mode<Cause> = Mode(|state| &mut state.modes.labels.cause);
/// [`Labels::module`].
pub const MODULE: Mode<Option<Arc<str>>> = Mode(|state| &mut state.modes.labels.module);
/// [`Labels::narrow`].
pub const NARROW: Mode<bool> = Mode(|state| &mut state.modes.labels.narrow);
/// [`Labels::whole`].
pub const WHOLE: Mode<Option<Arc<Whole>>> = Mode(|state| &mut state.modes.labels.whole);
/// Which pass is running. Only recordings read it.
pub const PHASE: Mode<Phase> = Mode(|state| &mut state.modes.phase);
/// Whether operators record no history.
pub const NO_GRAD: Mode<bool> = Mode(|state| &mut state.modes.no_grad);
/// Whether new tensors and FLOPs are left out of the rank's counts, as no part of its program.
pub const UNCOUNTED: Mode<bool> = Mode(|state| &mut state.modes.uncounted);
/// Whether CPU kernels stay on the calling thread.
pub(crate) const ONE_THREAD: Mode<bool> = Mode(|state| &mut state.modes.one_thread);

impl<T> Mode<T> {
    /// Its value on this thread.
    #[inline]
    pub fn get(self) -> T
    where
        T: Clone + Default,
    {
        THREAD.try_with(|thread| self.0(&mut thread.state.borrow_mut()).clone()).unwrap_or_default()
    }

    /// Gives it `value` while the guard lives.
    #[inline]
    pub fn set(self, mut value: T) -> Guard<T> {
        swap(self.0, &mut value);
        Guard { mode: self, earlier: value, thread_bound: PhantomData }
    }
}

/// Gives a mode its earlier value back when it is dropped.
#[must_use = "the earlier value returns when the guard is dropped"]
pub struct Guard<T> {
    mode: Mode<T>,
    earlier: T,
    thread_bound: PhantomData<*const ()>,
}

impl<T> Drop for Guard<T> {
    #[inline]
    fn drop(&mut self) {
        swap(self.mode.0, &mut self.earlier);
    }
}

/// Says what the collectives that follow are for, while the guard lives. Ranks must agree on it,
/// which tells apart two calls that are otherwise alike.
#[inline]
pub fn subject(name: impl Into<Arc<str>>) -> Guard<Option<Arc<str>>> {
    Mode(|state| &mut state.modes.labels.subject).set(Some(name.into()))
}

/// Makes `value` what [`provided`] gives for its type, while the guard lives. This is how a higher
/// layer adds a mode.
pub fn provide<T: Send + Sync + 'static>(value: impl Into<Arc<T>>) -> Guard<Provided> {
    let outer = read(|state| state.modes.provided.clone());
    Mode(|state| &mut state.modes.provided).set(outer.with(value.into()))
}

/// The innermost value of type `T` that is being [provided](provide).
#[inline]
pub fn provided<T: Send + Sync + 'static>() -> Option<Arc<T>> {
    read(|state| state.modes.provided.find())
}

/// The floating-point operations of this thread's kernel calls since it last asked.
#[inline]
pub fn take_flops() -> u128 {
    THREAD.try_with(|thread| thread.flops.take()).unwrap_or(0)
}

#[inline]
pub(crate) fn add_flops(flops: u128) {
    if flops > 0 && !UNCOUNTED.get() {
        let _ = THREAD.try_with(|thread| thread.flops.update(|sum| sum.saturating_add(flops)));
    }
}

/// How many kernel calls this thread has made that had anything to compute.
pub fn kernel_calls() -> u64 {
    THREAD.try_with(|thread| thread.kernel_calls.get()).unwrap_or(0)
}

#[inline]
pub(crate) fn add_kernel_calls(count: usize) {
    let _ = THREAD.try_with(|thread| thread.kernel_calls.update(|sum| sum + count as u64));
}

/// Fails if the rank that this thread works for should stop.
#[inline]
pub(crate) fn check() -> Result<()> {
    read(|state| state.rank.as_ref()?.supervisor()).map_or(Ok(()), |job| job.check())
}

/// Counts `bytes` against the rank that this thread works for.
#[inline]
pub(crate) fn charge(bytes: usize) -> Option<Charge> {
    read(|state| {
        state.rank.as_ref().filter(|_| !state.modes.uncounted).map(|rank| Charge::new(rank, bytes))
    })
}

/// Runs `work` on disjoint ranges that cover `0..items`, each item costing about `cost` additions,
/// on as many of the rank's threads as that is worth.
pub(crate) fn split(items: usize, cost: usize, work: &(dyn Fn(Range<usize>) + Sync)) {
    let worthwhile = items.min(items.saturating_mul(cost) / GRAIN);
    let pool = (worthwhile > 1 && !ONE_THREAD.get()).then(|| rank()?.pool()).flatten();
    let Some(pool) = pool else { return work(0..items) };
    // Work that splits again stays where it is. The pool's own threads work for no rank.
    let _one_thread = ONE_THREAD.set(true);
    pool.share(items, worthwhile, work);
}
