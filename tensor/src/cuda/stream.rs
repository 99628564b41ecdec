//! Streams and events. Each call makes its GPU the thread's current device.

use std::ffi::c_void;
use std::ptr::null_mut;

use cudarc::driver::sys::{self, CUresult};

use super::driver::{Context, Handle, call, check};
use crate::Result;

/// A queue of work on one GPU, which waits for no other unless told to.
pub struct Stream {
    context: Context,
    handle: Handle<sys::CUstream_st>,
}

impl Stream {
    pub(super) fn on(context: Context) -> Result<Self> {
        let mut stream = null_mut();
        context.bind()?;
        // SAFETY: a context is current.
        unsafe {
            call!(cuStreamCreate(&mut stream, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32))?
        };
        Ok(Self { context, handle: Handle(stream) })
    }

    /// The `CUstream`, for another library.
    pub fn as_ptr(&self) -> *mut c_void {
        self.handle.0.cast()
    }

    /// The handle for a call, which needs the stream's context to be current.
    pub(super) fn bound(&self) -> Result<sys::CUstream> {
        self.context.bind().map(|()| self.handle.0)
    }

    /// An event that happens when the work queued so far is done.
    pub fn record(&self) -> Result<Event> {
        // SAFETY: the stream is alive, and its context current.
        unsafe { Event::after(self.context, self.bound()?) }
    }

    /// Holds later work back until `event`, which may be another GPU's. The host does not wait.
    pub fn wait(&self, event: &Event) -> Result<()> {
        // SAFETY: the stream is alive, and its context current.
        unsafe { event.precede(self.bound()?) }
    }

    /// Blocks until the work queued so far is done.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is alive.
        unsafe { call!(cuStreamSynchronize(self.bound()?)) }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: nothing uses the handle again. The driver still finishes the queued work.
        self.context.clean_up(|| unsafe { sys::cuStreamDestroy_v2(self.handle.0) });
    }
}

/// A point in a [`Stream`]'s work.
pub struct Event {
    context: Context,
    handle: Handle<sys::CUevent_st>,
}

impl Event {
    /// The end of the work that `stream` has so far.
    ///
    /// # Safety
    /// It must be a stream of `context`, which must be current.
    pub(super) unsafe fn after(context: Context, stream: sys::CUstream) -> Result<Self> {
        let mut event = null_mut();
        // SAFETY: the stream's context is current, so the event is made in it.
        unsafe {
            call!(cuEventCreate(&mut event, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32))?;
            let event = Self { context, handle: Handle(event) };
            call!(cuEventRecord(event.handle.0, stream)).map(|()| event)
        }
    }

    /// Holds the later work of `stream` back until this event.
    ///
    /// # Safety
    /// It must be a stream of the current context.
    pub(super) unsafe fn precede(&self, stream: sys::CUstream) -> Result<()> {
        // SAFETY: both are alive. The event may be destroyed while the stream still waits.
        unsafe { call!(cuStreamWaitEvent(stream, self.handle.0, 0)) }
    }

    /// Whether the stream has come this far. It never blocks.
    pub fn is_done(&self) -> Result<bool> {
        self.context.bind()?;
        // SAFETY: the event is alive.
        match unsafe { sys::cuEventQuery(self.handle.0) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            code => check("cuEventQuery", code).map(|()| true),
        }
    }

    /// Blocks until the stream has come this far.
    pub(super) fn synchronize(&self) -> Result<()> {
        self.context.bind()?;
        // SAFETY: the event is alive.
        unsafe { call!(cuEventSynchronize(self.handle.0)) }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: nothing uses the handle again. The driver keeps the event until it has happened.
        self.context.clean_up(|| unsafe { sys::cuEventDestroy_v2(self.handle.0) });
    }
}
