//! Copies from the host, which do not wait for the GPU.
//!
//! The driver may wait for the whole stream before it copies from ordinary memory. So the bytes go
//! through two halves of page-locked memory: the host fills one while the GPU reads the other.

use std::ptr::null_mut;

use cudarc::driver::sys::CUdeviceptr;

use super::driver::{Handle, call};
use super::{Event, Gpu, Stream, lock};
use crate::Result;

/// An upload waits only if the GPU has yet to read this many bytes.
const HALF: usize = 16 << 20;
/// Copies start where the copy engine is fastest.
const ALIGNMENT: usize = 256;

/// One GPU's page-locked memory, which is never freed.
pub(super) struct Staging {
    halves: [Handle<u8>; 2],
    /// How much of the first half is taken.
    used: usize,
    /// When the GPU has read all of the second half.
    drained: Option<Event>,
}

impl Staging {
    /// Locking pages can itself wait for the GPU, so this is done before it has any work.
    pub(super) fn new() -> Result<Self> {
        let half = || {
            let mut start = null_mut();
            // SAFETY: the driver is ready, and fails cleanly if no context is current.
            unsafe { call!(cuMemHostAlloc(&mut start, HALF, 0)) }.map(|()| Handle(start.cast()))
        };
        Ok(Self { halves: [half()?, half()?], used: 0, drained: None })
    }

    /// Room for `bytes`, at most `HALF`, that no queued copy reads.
    fn take(&mut self, bytes: usize, stream: &Stream) -> Result<*mut u8> {
        if self.used + bytes > HALF {
            self.drained.as_ref().map_or(Ok(()), Event::synchronize)?;
            self.drained = Some(stream.record()?);
            self.halves.reverse();
            self.used = 0;
        }
        let room = self.halves[0].0.wrapping_add(self.used);
        self.used += bytes.next_multiple_of(ALIGNMENT);
        Ok(room)
    }
}

impl Gpu {
    /// Queues a copy of `bytes` to this GPU.
    ///
    /// # Safety
    /// There must be room for them at `to`, which nothing else uses.
    pub(super) unsafe fn upload(&self, mut to: CUdeviceptr, bytes: &[u8]) -> Result<()> {
        for piece in bytes.chunks(HALF) {
            // Held until the copy is queued, so that the event which ends this half comes after it.
            let mut staging = lock(&self.staging);
            let room = staging.take(piece.len(), &self.stream)?;
            // SAFETY: the room is ours and large enough, and the caller vouches for `to`.
            unsafe {
                room.copy_from_nonoverlapping(piece.as_ptr(), piece.len());
                call!(cuMemcpyHtoDAsync_v2(to, room.cast(), piece.len(), self.stream.bound()?))?;
            }
            to += piece.len() as CUdeviceptr;
        }
        Ok(())
    }
}
