//! Counting the bytes that tensors hold.

use std::cell::RefCell;
use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

thread_local! {
    static CURRENT: RefCell<Option<Memory>> = const { RefCell::new(None) };
}

/// A count of tensor bytes. Shape-only tensors count as if they had values.
///
/// ```
/// # use shardwise_tensor::{DType, Device, Memory, Tensor};
/// let memory = Memory::new();
/// let _counting = memory.install();
/// drop(Tensor::zeros(&[1 << 30], DType::F32, Device::Meta)?);
/// assert_eq!((memory.live(), memory.peak()), (0, 4 << 30));
/// # Ok::<(), shardwise_tensor::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Memory(Arc<Counts>);

#[derive(Debug, Default)]
struct Counts {
    live: AtomicUsize,
    peak: AtomicUsize,
}

impl Memory {
    /// A count that starts at zero.
    pub fn new() -> Self {
        Self::default()
    }

    /// The bytes held now.
    pub fn live(&self) -> usize {
        self.0.live.load(Relaxed)
    }

    /// The most bytes held at once since the last [`reset_peak`](Self::reset_peak).
    pub fn peak(&self) -> usize {
        self.0.peak.load(Relaxed)
    }

    /// Lowers the peak to what is held now.
    pub fn reset_peak(&self) {
        self.0.peak.store(self.live(), Relaxed);
    }

    /// While the guard lives, storage made on this thread is counted here until it is freed, on
    /// whichever thread that happens.
    pub fn install(&self) -> MemoryGuard {
        MemoryGuard { outer: CURRENT.replace(Some(self.clone())), thread_bound: PhantomData }
    }

    /// The count that is installed on this thread.
    #[doc(hidden)]
    pub fn current() -> Option<Self> {
        CURRENT.try_with(|current| current.borrow().clone()).ok().flatten()
    }
}

/// Keeps a [`Memory`] installed until it is dropped.
#[must_use = "counting ends when the guard is dropped"]
#[derive(Debug)]
pub struct MemoryGuard {
    outer: Option<Memory>,
    thread_bound: PhantomData<*const ()>,
}

impl Drop for MemoryGuard {
    fn drop(&mut self) {
        CURRENT.set(self.outer.take());
    }
}

/// Bytes that stay counted until this is dropped.
pub(crate) struct Charge {
    memory: Memory,
    bytes: usize,
}

impl Charge {
    /// Counts `bytes` against this thread's [`Memory`], if it has one.
    pub(crate) fn new(bytes: usize) -> Option<Self> {
        let memory = Memory::current()?;
        let live = memory.0.live.fetch_add(bytes, Relaxed).saturating_add(bytes);
        if live > memory.peak() {
            memory.0.peak.fetch_max(live, Relaxed);
        }
        Some(Self { memory, bytes })
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.memory.0.live.fetch_sub(self.bytes, Relaxed);
    }
}
