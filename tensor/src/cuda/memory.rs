//! Device memory from the stream-ordered pool, and copies of plain bytes.

use cudarc::driver::sys::{self, CUdeviceptr, CUresult};

use super::driver::{call, check};
use super::{Gpu, failure};
use crate::{Device, Result, Tensor, context};

/// What both the driver and this module say when a GPU is full.
pub(super) const OUT_OF_MEMORY: &str = "out of memory";

/// While this is provided, new buffers are filled with NaN. The pool hands out old results otherwise,
/// which a kernel that writes nothing would seem to have computed.
pub(super) struct Poison;

/// Bytes on a GPU. They are freed in stream order, so work that is already queued may still use them.
pub(crate) struct Buffer {
    pub(super) gpu: &'static Gpu,
    /// Zero when there are no bytes, which the driver would refuse to allocate.
    pub(super) address: CUdeviceptr,
}

impl Buffer {
    pub(crate) fn new(bytes: usize, ordinal: usize) -> Result<Self> {
        let (gpu, mut address) = (Gpu::get(ordinal)?, 0);
        if bytes > 0 {
            // A pool that grows may wait for the GPUs that share it.
            let _may_wait = super::exclusion::may_wait();
            // SAFETY: the stream is alive, and its context current.
            match unsafe { sys::cuMemAllocAsync(&mut address, bytes, gpu.target().bound()?) } {
                CUresult::CUDA_ERROR_OUT_OF_MEMORY => {
                    return Err(failure(format!(
                        "cuda:{ordinal} is {OUT_OF_MEMORY}: cannot allocate {bytes} more bytes"
                    )));
                }
                code => check("cuMemAllocAsync", code)?,
            }
        }
        let buffer = Self { gpu, address };
        if bytes > 0 && context::provided::<Poison>().is_some() {
            buffer.filled(0xff, bytes)
        } else {
            Ok(buffer)
        }
    }

    pub(super) fn zeroed(bytes: usize, ordinal: usize) -> Result<Self> {
        Self::new(bytes, ordinal)?.filled(0, bytes)
    }

    fn filled(self, byte: u8, bytes: usize) -> Result<Self> {
        // SAFETY: the buffer has that many bytes.
        unsafe { call!(cuMemsetD8Async(self.address, byte, bytes, self.gpu.target().bound()?))? };
        Ok(self)
    }

    pub(crate) fn ptr(&self) -> *mut u8 {
        self.address as *mut u8
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if self.address != 0 {
            let stream = self.gpu.target().as_ptr().cast();
            // SAFETY: the pool gave this address, and every use of it comes earlier on this stream.
            self.gpu.context.clean_up(|| unsafe { sys::cuMemFreeAsync(self.address, stream) });
        }
    }
}

impl Gpu {
    /// Waits for this GPU, and copies `bytes` of it to the host.
    ///
    /// # Safety
    /// Both ends must have that many bytes, and nothing else may use those at `to`.
    pub(super) unsafe fn download(
        &self,
        to: *mut u8,
        from: CUdeviceptr,
        bytes: usize,
    ) -> Result<()> {
        // A copy to pageable memory would wait within the driver, and hold its lock meanwhile.
        self.stream.synchronize()?;
        // SAFETY: as the caller promises. The copy has ended by the time this returns.
        unsafe { call!(cuMemcpyDtoHAsync_v2(to.cast(), from, bytes, self.stream.bound()?))? };
        self.stream.synchronize()
    }

    /// Copies between contiguous tensors of one size, of which `out` is on this GPU or, if it is
    /// on the host, `x` is.
    ///
    /// # Safety
    /// Nothing else may see `out`.
    pub(super) unsafe fn copy_bytes(&self, out: &Tensor, x: &Tensor) -> Result<()> {
        let (to, from, bytes) = (out.ptr() as CUdeviceptr, x.ptr() as CUdeviceptr, x.bytes());
        // SAFETY: both tensors have `bytes`, on the devices that each arm names, and only this call
        // holds `out`.
        unsafe {
            match (x.device(), out.device()) {
                (Device::Cuda(source), Device::Cuda(_)) if source == self.ordinal => {
                    call!(cuMemcpyDtoDAsync_v2(to, from, bytes, self.target().bound()?))
                }
                _ if self.is_capturing() => Err(failure("a transfer cannot be captured")),
                (Device::Cuda(source), Device::Cuda(_)) => {
                    let source = Gpu::get(source)?;
                    let (here, there) = (self.context.raw(), source.context.raw());
                    self.stream.wait(&source.stream.record()?)?;
                    call!(cuMemcpyPeerAsync(to, here, from, there, bytes, self.stream.bound()?))?;
                    // The source may be freed or overwritten as soon as this returns.
                    source.stream.wait(&self.stream.record()?)
                }
                (Device::Cuda(_), _) => self.download(out.ptr(), from, bytes),
                _ => self.upload(to, crate::raw::bytes(x)?),
            }
        }
    }
}
