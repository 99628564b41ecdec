//! Tensors over memory that another library owns, and the order of its CUDA stream and ours.

use std::ffi::c_void;

use crate::storage::Storage;
use crate::tensor::{checked_numel, contiguous_strides, dims, forward_strides};
use crate::view::View;
use crate::{Call, DType, Device, Result, Tensor, ensure, tape, usage};

/// Where the elements of another library's tensor lie, for [`Tensor::from_raw_parts`].
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct RawParts<'a> {
    first: *const c_void,
    dtype: DType,
    shape: &'a [usize],
    strides: Option<&'a [usize]>,
    device: Device,
    stream: Option<isize>,
}

impl<'a> RawParts<'a> {
    /// Elements in host memory, in row-major order from `first` on.
    pub fn new<T>(first: *const T, dtype: DType, shape: &'a [usize]) -> Self {
        Self { first: first.cast(), dtype, shape, strides: None, device: Device::Cpu, stream: None }
    }

    /// How many elements apart the neighbours along each dim are.
    pub fn strides(self, strides: &'a [usize]) -> Self {
        Self { strides: Some(strides), ..self }
    }

    /// The device in whose memory they lie.
    pub fn device(self, device: Device) -> Self {
        Self { device, ..self }
    }

    /// The CUDA stream whose work so far makes the values, [as DLPack numbers it](Tensor::to_dlpack).
    pub fn stream(self, stream: Option<isize>) -> Self {
        Self { stream, ..self }
    }

    /// How they lie from the first on, if a tensor can lie so.
    fn view(&self) -> Result<View> {
        let Self { first, dtype, shape, strides, .. } = *self;
        if checked_numel(shape, dtype)? > 0 {
            ensure!(!first.is_null(), "the address of {dtype}{shape:?} is null");
            ensure!(
                first.addr().is_multiple_of(dtype.size()),
                "{dtype}{shape:?} at {first:p} is not aligned to its {} bytes",
                dtype.size()
            );
        }
        let usual = contiguous_strides(shape);
        let given = strides.unwrap_or(&usual);
        ensure!(given.len() == shape.len(), "shape {shape:?} cannot have the strides {given:?}");
        let can_be_addressed = |strides: &[usize]| {
            let extent = shape.iter().zip(strides).try_fold(1_usize, |extent, (size, &step)| {
                extent.checked_add(size.saturating_sub(1).checked_mul(step)?)
            });
            extent.is_some_and(|extent| checked_numel(&[extent], dtype).is_ok())
        };
        let strides = forward_strides(shape, given.iter().copied())
            .filter(|strides| can_be_addressed(strides))
            .ok_or_else(|| {
                usage!("{dtype}{shape:?} with the strides {given:?} cannot be addressed")
            })?;
        Ok(View { shape: dims(shape), strides, offset: 0, dtype })
    }
}

impl Tensor {
    /// A tensor over memory that `owner` keeps alive, without a copy.
    ///
    /// Shardwise never writes to it: an update in place goes to a copy. `owner` is dropped, on any
    /// thread, once no tensor and no queued work needs the memory, or at once if this fails.
    ///
    /// ```
    /// # use shardwise_tensor::{DType, RawParts, Tensor};
    /// let shared: std::sync::Arc<[f32]> = [1., 2., 3., 4.].into();
    /// let parts = RawParts::new(shared.as_ptr(), DType::F32, &[2]).strides(&[2]);
    /// // SAFETY: the clone keeps all four values alive, and nothing can change them.
    /// let x = unsafe { Tensor::from_raw_parts(parts, shared.clone())? };
    /// assert_eq!(x.to_vec::<f32>()?, [1., 3.]);
    /// # Ok::<(), shardwise_tensor::Error>(())
    /// ```
    ///
    /// # Safety
    /// All bytes from the first element to the last must lie in one allocation on that device, and be
    /// initialised, until `owner` is dropped. Nothing may write to them while an operator, a collective
    /// or a borrowed view may read them. The stream, if it is a handle, must be alive and of that GPU.
    #[track_caller]
    pub unsafe fn from_raw_parts(parts: RawParts<'_>, owner: impl Send + 'static) -> Result<Self> {
        let (_call, device) = (Call::enter("from_raw_parts"), parts.device);
        let (view, stream) = (parts.view()?, ForeignStream::on(device, parts.stream)?);
        if let Some(stream) = stream {
            // SAFETY: the caller vouches for the stream.
            unsafe { stream.goes_first()? };
        }
        tape::spoil("it wrapped another library's memory");
        let foreign = Foreign { first: parts.first, device, owner: Some(Box::new(owner)) };
        Ok(view.of(Storage::foreign(foreign, view.span(), device)))
    }
}

/// Another library's bytes, and what keeps them alive.
pub(crate) struct Foreign {
    first: *const c_void,
    device: Device,
    /// `None` only while this is dropped.
    owner: Option<Box<dyn Send>>,
}

impl Foreign {
    pub fn ptr(&self) -> *mut u8 {
        self.first.cast_mut().cast()
    }
}

impl Drop for Foreign {
    fn drop(&mut self) {
        match (self.device, self.owner.take()) {
            // The owner frees on no stream of ours, and queued kernels may have yet to read.
            #[cfg(feature = "cuda")]
            (Device::Cuda(ordinal), Some(owner)) => {
                if let Ok(gpu) = crate::cuda::Gpu::get(ordinal) {
                    gpu.drop_after_queued_work(owner);
                }
            }
            (_, owner) => drop(owner),
        }
    }
}

/// Another library's stream on one of our GPUs.
#[derive(Clone, Copy)]
#[cfg_attr(not(feature = "cuda"), expect(dead_code, reason = "there is none without a GPU"))]
pub(crate) struct ForeignStream {
    ordinal: usize,
    /// The driver numbers the default streams as DLPack does.
    handle: usize,
}

impl ForeignStream {
    const LEGACY: usize = 1;
    const PER_THREAD: usize = 2;

    /// The stream that DLPack calls `number` on `device`, unless nothing is to wait there.
    pub fn on(device: Device, number: Option<isize>) -> Result<Option<Self>> {
        match (device, number) {
            (Device::Meta, _) => Err(usage!("a shape-only tensor has no memory to share")),
            (Device::Cpu, None) => Ok(None),
            (Device::Cpu, Some(number)) => {
                Err(usage!("host memory has no streams: give None, not {number}"))
            }
            (Device::Cuda(_), Some(number @ (..=-2 | 0))) => Err(usage!(
                "{number} names no CUDA stream: give 1 or None for the legacy default stream, 2 for the \
                 per-thread one, a handle, or -1 for no ordering"
            )),
            #[cfg(feature = "cuda")]
            (Device::Cuda(ordinal), _) => {
                crate::cuda::Gpu::get(ordinal)?;
                let handle = number.map_or(Some(Self::LEGACY), |number| number.try_into().ok());
                Ok(handle.map(|handle| Self { ordinal, handle }))
            }
            #[cfg(not(feature = "cuda"))]
            (Device::Cuda(_), _) => Err(device.unavailable()),
        }
    }

    /// A stream whose work follows this one's, whichever thread asks. That is the legacy default
    /// stream for a per-thread one.
    pub fn for_any_thread(self) -> Self {
        let handle = if self.handle == Self::PER_THREAD { Self::LEGACY } else { self.handle };
        Self { handle, ..self }
    }

    /// Holds our later work back until its work so far is done. The host does not wait.
    ///
    /// # Safety
    /// It must be alive, and of its GPU.
    pub unsafe fn goes_first(self) -> Result<()> {
        // SAFETY: as the caller promises.
        #[cfg(feature = "cuda")]
        unsafe {
            crate::cuda::Gpu::get(self.ordinal)?.wait_for(self.handle)?
        };
        Ok(())
    }

    /// Holds its later work back until our work so far is done. The host does not wait.
    ///
    /// # Safety
    /// It must be alive, and of its GPU.
    pub unsafe fn goes_second(self) -> Result<()> {
        // SAFETY: as the caller promises.
        #[cfg(feature = "cuda")]
        unsafe {
            crate::cuda::Gpu::get(self.ordinal)?.hold_back(self.handle)?
        };
        Ok(())
    }
}
