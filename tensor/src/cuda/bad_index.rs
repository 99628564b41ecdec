//! Bad indices, which kernels note on the device so that nobody has to wait for them.
//!
//! Threads that share a GPU are different ranks, so each has its own flag, and hears of it at its own
//! next read. The flag of a thread that has ended goes to whoever reads next.

use std::sync::{Arc, Mutex, Weak};

use cudarc::driver::sys::CUdeviceptr;

use super::{Buffer, Gpu, lock};
use crate::Result;
use crate::kernels::bad_index;

/// `BadIndex` of `kernels/bad_index.cu`: whether there was one, the first, and the size that it missed.
type Note = [i64; 3];

struct Flag {
    thread: Weak<()>,
    note: Buffer,
}

/// The flags that kernels may have raised since they were last read.
static UNREAD: Mutex<Vec<Flag>> = Mutex::new(Vec::new());

thread_local! {
    static THREAD: Arc<()> = Arc::new(());
}

fn this_thread() -> Weak<()> {
    THREAD.try_with(Arc::downgrade).unwrap_or_default()
}

/// Where this thread's kernels on `gpu` note a bad index, until its next read.
pub(super) fn flag(gpu: &Gpu) -> Result<CUdeviceptr> {
    let thread = this_thread();
    let is_ours =
        |flag: &&Flag| flag.thread.ptr_eq(&thread) && flag.note.gpu.ordinal == gpu.ordinal;
    if let Some(flag) = lock(&UNREAD).iter().find(is_ours) {
        return Ok(flag.note.address);
    }
    let note = Buffer::zeroed(size_of::<Note>(), gpu.ordinal)?;
    let address = note.address;
    lock(&UNREAD).push(Flag { thread, note });
    Ok(address)
}

/// Fails if a kernel has met a bad index since this thread last asked.
pub(super) fn report() -> Result<()> {
    let thread = this_thread();
    let is_due = |flag: &mut Flag| flag.thread.ptr_eq(&thread) || flag.thread.strong_count() == 0;
    let due: Vec<Flag> = lock(&UNREAD).extract_if(.., is_due).collect();
    for Flag { note: Buffer { gpu, address }, .. } in &due {
        let mut note = Note::default();
        // SAFETY: both ends are one note.
        unsafe { gpu.download(note.as_mut_ptr().cast(), *address, size_of::<Note>())? };
        if let [1, index, size] = note {
            let place = format_args!("an earlier operator on cuda:{}", gpu.ordinal);
            return Err(bad_index(index, size as usize).about(place));
        }
    }
    Ok(())
}
