//! The bytes behind a tensor and its views.

use std::cell::UnsafeCell;
use std::sync::Arc;

use crate::host::HostBuffer;
use crate::memory::Charge;
use crate::{Device, Result};

/// Tensors up to this many bytes live beside their reference count, in one allocation.
const INLINE: usize = 256;

pub(crate) struct Storage {
    device: Device,
    data: Data,
    _charge: Option<Charge>,
}

#[expect(clippy::large_enum_variant, reason = "holding small tensors inline is the point")]
enum Data {
    None,
    Inline(UnsafeCell<[u64; INLINE / 8]>),
    Host(Arc<HostBuffer>),
    #[cfg(feature = "cuda")]
    Cuda(Arc<crate::cuda::Buffer>),
}

// SAFETY: the bytes are owned, and are written only through the one tensor that holds them.
unsafe impl Send for Storage {}
// SAFETY: as above: once shared, the bytes are only read.
unsafe impl Sync for Storage {}

impl Storage {
    /// Room for `bytes`, holding arbitrary values.
    pub(crate) fn new(bytes: usize, device: Device) -> Result<Arc<Self>> {
        let data = match device {
            Device::Meta => Data::None,
            Device::Cpu if bytes <= INLINE => {
                // Built apart, or the compiler copies the zeros from place to place.
                let (_charge, data) =
                    (Charge::new(bytes), Data::Inline(UnsafeCell::new([0; INLINE / 8])));
                return Ok(Arc::new(Self { device, data, _charge }));
            }
            Device::Cpu => Data::Host(HostBuffer::new(bytes)?.into()),
            #[cfg(feature = "cuda")]
            Device::Cuda(ordinal) => Data::Cuda(crate::cuda::Buffer::new(bytes, ordinal)?.into()),
            #[cfg(not(feature = "cuda"))]
            Device::Cuda(_) => return Err(crate::kernels::unavailable(device)),
        };
        Ok(Arc::new(Self { device, data, _charge: Charge::new(bytes) }))
    }

    /// The same bytes, without holding on to their count. Inline ones are too few to matter.
    pub(crate) fn uncounted(self: &Arc<Self>) -> Arc<Self> {
        let data = match &self.data {
            Data::None | Data::Inline(_) => return self.clone(),
            Data::Host(buffer) => Data::Host(buffer.clone()),
            #[cfg(feature = "cuda")]
            Data::Cuda(buffer) => Data::Cuda(buffer.clone()),
        };
        Arc::new(Self { device: self.device, data, _charge: None })
    }

    /// Whether no other storage has these bytes.
    #[inline]
    pub(crate) fn is_alone(&mut self) -> bool {
        match &mut self.data {
            Data::None | Data::Inline(_) => true,
            Data::Host(buffer) => Arc::get_mut(buffer).is_some(),
            #[cfg(feature = "cuda")]
            Data::Cuda(buffer) => Arc::get_mut(buffer).is_some(),
        }
    }

    #[inline]
    pub(crate) fn device(&self) -> Device {
        self.device
    }

    /// The first byte, in the device's address space.
    #[inline]
    pub(crate) fn ptr(&self) -> *mut u8 {
        match &self.data {
            Data::None => std::ptr::null_mut(),
            Data::Inline(words) => words.get().cast(),
            Data::Host(buffer) => buffer.ptr(),
            #[cfg(feature = "cuda")]
            Data::Cuda(buffer) => buffer.ptr(),
        }
    }
}
