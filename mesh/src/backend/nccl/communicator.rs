//! A communicator that never waits for its peers.

use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::{Mutex, MutexGuard};

use shardwise_tensor::seam::raw::{Gpu, Stream};
use shardwise_tensor::{Error, ErrorKind, Result};

use super::library::{Handle, NON_BLOCKING, Nccl, SUCCESS, UniqueId};
use super::plan::Call;
use crate::sync::lock;

/// One member's end of a group. After each call, no other may be made until it
/// [`is_ready`](Self::is_ready). It ends by [`destroy`](Self::destroy) or [`abort`](Self::abort).
pub(super) struct Communicator {
    nccl: &'static Nccl,
    gpu: &'static Gpu,
    /// Null once it has ended. An abort waits for this lock, so the GPU is made current before it
    /// is taken.
    handle: Mutex<Handle>,
}

// SAFETY: a communicator belongs to no thread, and each call that needs its GPU makes that current.
unsafe impl Send for Communicator {}
// SAFETY: the lock lets one thread at a time use it.
unsafe impl Sync for Communicator {}

impl Communicator {
    /// Begins to join, as member `index` of `size`.
    pub fn new(gpu: &'static Gpu, id: UniqueId, index: usize, size: usize) -> Result<Self> {
        let (nccl, mut handle, mut config) = (Nccl::get()?, null_mut(), NON_BLOCKING);
        gpu.bind()?;
        // SAFETY: NCCL copies the id and the configuration, and writes the handle, before it returns.
        let status =
            unsafe { (nccl.init)(&mut handle, size as c_int, id, index as c_int, &mut config) };
        let communicator = Self { nccl, gpu, handle: Mutex::new(handle) };
        nccl.check(status).inspect_err(|_| communicator.abort())?;
        Ok(communicator)
    }

    /// Whether the last call has ended. It also reports what went wrong in work on the GPU.
    pub fn is_ready(&self) -> Result<bool> {
        self.poll(&self.alive()?)
    }

    /// Reports what went wrong, unless another thread is using the communicator. It never waits.
    pub fn check(&self) -> Result<()> {
        let handle = self.handle.try_lock().ok().filter(|handle| !handle.is_null());
        handle.map_or(Ok(()), |handle| self.poll(&handle).map(drop))
    }

    pub fn has_ended(&self) -> bool {
        self.handle.try_lock().is_ok_and(|handle| handle.is_null())
    }

    /// Begins the orderly end, which every member must come to.
    pub fn finalize(&self) -> Result<()> {
        let handle = self.bound()?;
        // SAFETY: the communicator is alive.
        self.nccl.check(unsafe { (self.nccl.finalize)(*handle) }).map(drop)
    }

    /// Frees a communicator that has been finalised.
    pub fn destroy(&self) -> Result<()> {
        let handle = std::mem::replace(&mut *self.bound()?, null_mut());
        // SAFETY: the communicator is alive, and nothing uses it again.
        self.nccl.check(unsafe { (self.nccl.destroy)(handle) }).map(drop)
    }

    /// Makes its work on the GPU give up, and waits for that to happen. NCCL tells the work before
    /// it calls the driver, and makes the GPU current by itself.
    pub fn abort(&self) {
        let handle = std::mem::replace(&mut *lock(&self.handle), null_mut());
        // SAFETY: the handle is alive or null, and nothing uses it again.
        if let Err(error) = self.nccl.check(unsafe { (self.nccl.abort)(handle) }) {
            tracing::warn!("could not abort a communicator: {error}");
        }
    }

    fn alive(&self) -> Result<MutexGuard<'_, Handle>> {
        let aborted = || Error::new(ErrorKind::Aborted, "the communicator was aborted");
        Some(lock(&self.handle)).filter(|handle| !handle.is_null()).ok_or_else(aborted)
    }

    fn bound(&self) -> Result<MutexGuard<'_, Handle>> {
        self.gpu.bind().and_then(|()| self.alive())
    }

    fn poll(&self, alive: &MutexGuard<'_, Handle>) -> Result<bool> {
        let mut status = SUCCESS;
        // SAFETY: the communicator is alive.
        self.nccl.check(unsafe { (self.nccl.async_error)(**alive, &mut status) })?;
        self.nccl.check(status)
    }
}

/// Begins to queue the calls of several members as one group. Each member's are on its stream once
/// its communicator is ready again.
///
/// # Safety
/// Their buffers must be on that member's GPU, and last until the stream has passed them.
pub(super) unsafe fn launch<'a>(
    mut members: impl Iterator<Item = (&'a Communicator, &'a [Call], &'a Stream)>,
) -> Result<()> {
    let (nccl, mut handles) = (Nccl::get()?, Vec::new());
    // SAFETY: as the caller promises. The communicators stay alive until the group is ended, which
    // it is even if a call in it fails.
    unsafe {
        nccl.check((nccl.group_start)())?;
        let called = members.try_for_each(|(communicator, calls, stream)| {
            let guard = communicator.bound()?;
            let handle = *guard;
            handles.push(guard);
            calls.iter().try_for_each(|call| nccl.check(nccl.call(call, handle, stream)).map(drop))
        });
        called.and(nccl.check((nccl.group_end)())).map(drop)
    }
}
