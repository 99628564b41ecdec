//! Counting the bytes that tensors hold.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// A count of one rank's tensor bytes. Shape-only tensors count as if they had values.
#[derive(Debug, Default)]
pub struct Memory {
    live: AtomicUsize,
    peak: AtomicUsize,
}

impl Memory {
    /// The bytes held now.
    pub fn live(&self) -> usize {
        self.live.load(Relaxed)
    }

    /// The most bytes held at once since the last [`reset_peak`](Self::reset_peak).
    pub fn peak(&self) -> usize {
        self.peak.load(Relaxed)
    }

    /// Lowers the peak to what is held now.
    pub fn reset_peak(&self) {
        self.peak.store(self.live(), Relaxed);
    }

    #[inline]
    pub(crate) fn add(&self, bytes: usize) {
        let live = self.live.fetch_add(bytes, Relaxed).saturating_add(bytes);
        if live > self.peak() {
            self.peak.fetch_max(live, Relaxed);
        }
    }

    #[inline]
    pub(crate) fn remove(&self, bytes: usize) {
        self.live.fetch_sub(bytes, Relaxed);
    }
}
