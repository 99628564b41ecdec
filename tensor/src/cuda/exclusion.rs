//! Keeping the calls that may wait within the driver away from collectives.
//!
//! Such a call holds a lock while it waits for the GPU, and that lock may stop every thread of the
//! process. If the GPU is running a collective that needs one of those threads, nothing ever ends.
//!
//! | call | never runs |
//! |---|---|
//! | a [`Load`] of code, of a library's handle or of locked pages | while a collective is being launched, or is unfinished |
//! | an allocation or a matrix product, which [may wait](may_wait) | while a collective is launched on only some of this process's GPUs |

use std::collections::BTreeMap;
use std::sync::{Arc, Condvar, Mutex, PoisonError, RwLock, RwLockReadGuard};

use super::{Event, lock};

struct State {
    loads: usize,
    /// A launch that is only waiting for its turn counts too, so that loads cannot starve it.
    launches: usize,
    /// The end of each GPU's last collective, by ordinal.
    ends: BTreeMap<usize, Arc<Event>>,
}

static STATE: Mutex<State> = Mutex::new(State { loads: 0, launches: 0, ends: BTreeMap::new() });
static LAUNCHED: Condvar = Condvar::new();
static ACROSS_GPUS: RwLock<()> = RwLock::new(());

/// While it lives, this process has no unfinished collective. A thread holds at most one.
pub(super) struct Load(());

impl Load {
    /// Waits, outside the driver's lock, for the collectives to end or to be aborted. That may
    /// change the thread's current device.
    pub fn begin() -> Self {
        let unlaunched = LAUNCHED.wait_while(lock(&STATE), |state| state.launches > 0);
        let mut state = unlaunched.unwrap_or_else(PoisonError::into_inner);
        state.loads += 1;
        let ends = Vec::from_iter(state.ends.values().cloned());
        drop(state);
        // A GPU that fails here runs nothing more, and its next call reports why.
        ends.iter().for_each(|end| drop(end.synchronize()));
        Self(())
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        lock(&STATE).loads -= 1;
    }
}

/// To be held for a call that seldom waits for the GPU, and is too common to wait for collectives.
pub(super) fn may_wait() -> RwLockReadGuard<'static, ()> {
    ACROSS_GPUS.read().unwrap_or_else(PoisonError::into_inner)
}

/// The turn to put a collective on its streams. No load begins until it is dropped.
pub struct CollectiveLaunch(());

impl CollectiveLaunch {
    /// Asks for the turn, without waiting.
    pub fn request() -> Self {
        lock(&STATE).launches += 1;
        Self(())
    }

    /// Whether the loads that had begun are over, and the launch may start.
    pub fn is_granted(&self) -> bool {
        lock(&STATE).loads == 0
    }

    /// Runs `launch`, which must put the collective on all of its GPUs, while no thread allocates.
    pub fn across_gpus<T>(&self, launch: impl FnOnce() -> T) -> T {
        let _alone = ACROSS_GPUS.write().unwrap_or_else(PoisonError::into_inner);
        launch()
    }

    /// Has later loads wait for `end`, which follows all collectives so far on GPU `ordinal`.
    pub fn ends_at(&self, ordinal: usize, end: Arc<Event>) {
        // Destroying an event is a call into the driver, so it comes after the unlocking.
        let _earlier = { lock(&STATE).ends.insert(ordinal, end) };
    }
}

impl Drop for CollectiveLaunch {
    fn drop(&mut self) {
        lock(&STATE).launches -= 1;
        LAUNCHED.notify_all();
    }
}
