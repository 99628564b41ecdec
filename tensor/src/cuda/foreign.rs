//! Sharing memory with a library that has streams of its own.
//!
//! These calls leave the thread's current device as it was, since they run within that library.

use std::sync::mpsc::{self, SendError, Sender};
use std::thread;

use super::{Event, Gpu};
use crate::Result;

/// Takes owners of foreign memory, each with the event after which it is to be dropped.
pub(super) type Releases = Sender<(Event, Box<dyn Send>)>;

impl Gpu {
    /// Holds our later work back until the stream `handle` has done its work so far.
    ///
    /// # Safety
    /// That must be a live or a default stream of this GPU.
    pub(crate) unsafe fn wait_for(&self, handle: usize) -> Result<()> {
        // SAFETY: as the caller promises.
        self.context
            .visit(|| self.stream.wait(&unsafe { Event::after(self.context, handle as _)? }))
    }

    /// Holds the later work of the stream `handle` back until ours so far is done.
    ///
    /// # Safety
    /// That must be a live or a default stream of this GPU.
    pub(crate) unsafe fn hold_back(&self, handle: usize) -> Result<()> {
        // SAFETY: as the caller promises, and the GPU is current.
        self.context.visit(|| unsafe { self.stream.record()?.precede(handle as _) })
    }

    /// Drops `owner` once the work that is queued now is done. The caller does not wait for that: it
    /// may be the thread that a queued collective needs.
    pub(crate) fn drop_after_queued_work(&self, owner: Box<dyn Send>) {
        let unfinished =
            || self.stream.record().ok().filter(|end| matches!(end.is_done(), Ok(false)));
        // A GPU that fails here runs nothing more.
        let Some(end) = self.context.visit(unfinished) else { return };
        let releases = self.releases.get_or_init(|| {
            let (releases, due): (Releases, _) = mpsc::channel();
            let release = move || due.into_iter().for_each(|(end, _owner)| drop(end.synchronize()));
            // Without the thread, sending fails.
            let _ = thread::Builder::new()
                .name(format!("cuda:{} release", self.ordinal))
                .spawn(release);
            releases
        });
        if let Err(SendError((end, _owner))) = releases.send((end, owner)) {
            drop(self.context.visit(|| end.synchronize()));
        }
    }
}
