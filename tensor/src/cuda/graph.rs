//! Many launches as one.
//!
//! All threads share a GPU's stream, so launches are captured on another, by one thread at a time.

use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys;

use super::driver::{Handle, call};
use super::{Buffer, Gpu, Stream, bad_index, exclusion, lock};
use crate::{Result, context};

/// Provided while this thread's launches on the GPU with this ordinal are being captured.
struct Capturing(usize);

/// Launches with all their arguments, addresses included.
pub(crate) struct Graph {
    gpu: &'static Gpu,
    instance: Handle<sys::CUgraphExec_st>,
    /// Where its kernels note a bad index.
    note: Arc<Buffer>,
}

impl Gpu {
    /// The stream that this thread's work goes to.
    pub(super) fn target(&self) -> &Stream {
        if self.is_capturing() { &self.capture_stream } else { &self.stream }
    }

    pub(super) fn is_capturing(&self) -> bool {
        context::provided::<Capturing>().is_some_and(|it| it.0 == self.ordinal)
    }
}

impl Graph {
    /// What `launches` queues, none of which runs now. They must have run before, so that all is loaded,
    /// must free what they allocate, and must copy nothing to or from the host.
    pub fn capture(gpu: &'static Gpu, launches: impl FnOnce() -> Result<()>) -> Result<Self> {
        let (note, mut graph, mut instance) = (bad_index::note(gpu)?, null_mut(), null_mut());
        let captured = {
            let (_alone, stream) = (lock(&gpu.capturing), gpu.capture_stream.bound()?);
            let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
            // SAFETY: the stream is alive and idle, and its capture is ended by this thread.
            unsafe {
                call!(cuStreamBeginCapture_v2(stream, mode))?;
                let queued = {
                    let _capturing = context::provide(Capturing(gpu.ordinal));
                    launches()
                };
                queued.and(call!(cuStreamEndCapture(stream, &mut graph)))
            }
        };
        // Making an instance loads it on to the GPU.
        let made = captured.and_then(|()| gpu.begin_load()).and_then(|_load| {
            // SAFETY: the capture gave this graph.
            unsafe { call!(cuGraphInstantiateWithFlags(&mut instance, graph, 0))? };
            let made = Self { gpu, instance: Handle(instance), note };
            // SAFETY: the instance and the stream are alive.
            unsafe { call!(cuGraphUpload(instance, gpu.stream.bound()?)) }.map(|()| made)
        });
        if !graph.is_null() {
            // SAFETY: an instance does not need its graph.
            gpu.context.clean_up(|| unsafe { sys::cuGraphDestroy(graph) });
        }
        made
    }

    /// Whether its rank would still hear of a bad index from it. That ends when it has heard of one.
    pub fn is_heard(&self) -> Result<bool> {
        Ok(Arc::ptr_eq(&self.note, &bad_index::note(self.gpu)?))
    }

    /// Queues its launches.
    ///
    /// # Safety
    /// What they were given must lie where it did, and be as each of them asks.
    pub unsafe fn launch(&self) -> Result<()> {
        let _may_wait = exclusion::may_wait();
        // SAFETY: as the caller promises.
        unsafe { call!(cuGraphLaunch(self.instance.0, self.gpu.stream.bound()?)) }
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: nothing uses the handle again. The driver still finishes a launch that is queued.
        self.gpu.context.clean_up(|| unsafe { sys::cuGraphExecDestroy(self.instance.0) });
    }
}
