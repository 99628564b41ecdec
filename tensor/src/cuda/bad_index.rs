//! Bad indices, which kernels note on the device so that nobody has to wait for them.
//!
//! Ranks may share a GPU, so each has its own flag, and hears of it at its next read, on any of its
//! threads. Outside any rank there is nobody to tell later, so the operator waits and fails itself.

use std::sync::{Arc, Mutex};

use cudarc::driver::sys::CUdeviceptr;

use super::{Buffer, Gpu};
use crate::kernel::bad_index;
use crate::{Result, Tensor, context, lock, usage};

/// `BadIndex` of `kernels/bad_index.cu`: whether there was one, the first, and the size that it missed.
type Note = [i64; 3];

/// A note on each GPU where kernels may have written one since it was last read.
#[derive(Default)]
struct Unread(Mutex<Vec<Arc<Buffer>>>);

impl Unread {
    fn on(&self, gpu: &Gpu) -> Result<Arc<Buffer>> {
        let mut notes = lock(&self.0);
        if let Some(note) = notes.iter().find(|note| note.gpu.ordinal == gpu.ordinal) {
            return Ok(note.clone());
        }
        let note = Arc::new(Buffer::zeroed(size_of::<Note>(), gpu.ordinal)?);
        notes.push(note.clone());
        Ok(note)
    }

    fn report(&self) -> Result<()> {
        // One reader at a time, or the second would go on before the first has heard.
        let mut notes = lock(&self.0);
        let due = notes.iter().map(|note| (Arc::strong_count(note) > 1, note.clone()));
        for (is_in_use, buffer) in due.collect::<Vec<_>>() {
            let (Buffer { gpu, address }, mut note) = (&*buffer, Note::default());
            // SAFETY: both ends are one note.
            unsafe { gpu.download(note.as_mut_ptr().cast(), *address, size_of::<Note>())? };
            // A clean note that another thread is about to use stays for the next read.
            notes.retain(|other| is_in_use && note[0] == 0 || !Arc::ptr_eq(other, &buffer));
            if let [1, index, size] = note {
                let place = format_args!("an earlier operator on cuda:{}", gpu.ordinal);
                return Err(bad_index(index, size as usize).about(place));
            }
        }
        Ok(())
    }
}

fn unread(tensor: &Tensor) -> Option<Arc<Unread>> {
    tensor.storage.responsible_rank().map(|rank| rank.shared())
}

/// Has `queue` launch kernels that read `ids`, with the address at which they note a bad one.
pub(super) fn with_flag(
    gpu: &Gpu,
    ids: &Tensor,
    queue: impl FnOnce(CUdeviceptr) -> Result<()>,
) -> Result<()> {
    let (of_rank, own) = (unread(ids), Unread::default());
    let note = of_rank.as_deref().unwrap_or(&own).on(gpu)?;
    queue(note.address)?;
    own.report()
}

/// Where kernels on `gpu` note a bad index for this thread's rank. It stays in use while it is held.
pub(super) fn note(gpu: &Gpu) -> Result<Arc<Buffer>> {
    let rank = context::rank().ok_or_else(|| usage!("a graph needs a rank to report to"))?;
    rank.shared::<Unread>().on(gpu)
}

/// Fails if the rank that reads `tensor` has met a bad index since it last asked.
pub(super) fn report(tensor: &Tensor) -> Result<()> {
    unread(tensor).map_or(Ok(()), |unread| unread.report())
}
