//! Bad indices, which kernels note on the device so that nobody has to wait for them.
//!
//! Ranks may share a GPU, so each has its own flag, and hears of it at its next read, on any of its
//! threads. Tensors of no rank share one.

use std::sync::{Arc, LazyLock, Mutex};

use cudarc::driver::sys::CUdeviceptr;

use super::{Buffer, Gpu};
use crate::kernel::bad_index;
use crate::{Result, Tensor, lock};

/// `BadIndex` of `kernels/bad_index.cu`: whether there was one, the first, and the size that it missed.
type Note = [i64; 3];

/// A note on each GPU where kernels may have written one since it was last read.
#[derive(Default)]
struct Unread(Mutex<Vec<Arc<Buffer>>>);

static OF_NO_RANK: LazyLock<Arc<Unread>> = LazyLock::new(Arc::default);

fn unread(tensor: &Tensor) -> Arc<Unread> {
    tensor.storage.responsible_rank().map_or_else(|| OF_NO_RANK.clone(), |rank| rank.shared())
}

/// Where kernels note a bad index. It must live until they are queued.
pub(super) struct Flag(Arc<Buffer>);

impl Flag {
    /// The flag on `gpu` for a kernel that reads `ids`.
    pub fn on(gpu: &Gpu, ids: &Tensor) -> Result<Self> {
        let unread = unread(ids);
        let mut notes = lock(&unread.0);
        if let Some(note) = notes.iter().find(|note| note.gpu.ordinal == gpu.ordinal) {
            return Ok(Self(note.clone()));
        }
        let note = Arc::new(Buffer::zeroed(size_of::<Note>(), gpu.ordinal)?);
        notes.push(note.clone());
        Ok(Self(note))
    }

    pub fn address(&self) -> CUdeviceptr {
        self.0.address
    }
}

/// Fails if the rank that reads `tensor` has met a bad index since it last asked.
pub(super) fn report(tensor: &Tensor) -> Result<()> {
    // One reader at a time, or the second would go on before the first has heard.
    let unread = unread(tensor);
    let mut notes = lock(&unread.0);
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
