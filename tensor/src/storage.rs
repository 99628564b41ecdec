//! The bytes behind a tensor and its views.

use std::any::Any;
use std::cell::UnsafeCell;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicU64, fence};

use crate::context::{self, Charge};
use crate::host::HostBuffer;
use crate::{Device, Result};

/// Tensors up to this many bytes live beside their reference count, in one allocation.
const INLINE: usize = 256;

pub(crate) struct Storage {
    device: Device,
    bytes: usize,
    data: Data,
    #[cfg_attr(not(feature = "cuda"), expect(dead_code, reason = "it counts until it is dropped"))]
    charge: Option<Charge>,
    /// Zero until [`version`](Self::version) is asked.
    version: AtomicU64,
}

#[expect(clippy::large_enum_variant, reason = "holding small tensors inline is the point")]
enum Data {
    None,
    Inline(UnsafeCell<[u64; INLINE / 8]>),
    Host(Arc<HostBuffer>),
    #[cfg(feature = "cuda")]
    Cuda(Arc<crate::cuda::Buffer>),
    /// The bytes of another storage, which are never written through this one, and a note on them.
    Alias(Arc<Storage>, Option<Arc<dyn Any + Send + Sync>>),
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
                let charge = context::charge(bytes);
                return Ok(Self::of(
                    device,
                    bytes,
                    Data::Inline(UnsafeCell::new([0; INLINE / 8])),
                    charge,
                ));
            }
            Device::Cpu => Data::Host(HostBuffer::new(bytes)?.into()),
            #[cfg(feature = "cuda")]
            Device::Cuda(ordinal) => Data::Cuda(crate::cuda::Buffer::new(bytes, ordinal)?.into()),
            #[cfg(not(feature = "cuda"))]
            Device::Cuda(_) => return Err(device.unavailable()),
        };
        Ok(Self::of(device, bytes, data, context::charge(bytes)))
    }

    #[inline(always)]
    fn of(device: Device, bytes: usize, data: Data, charge: Option<Charge>) -> Arc<Self> {
        Arc::new(Self { device, bytes, data, charge, version: AtomicU64::new(0) })
    }

    /// The same bytes, without holding on to their count.
    pub(crate) fn uncounted(self: &Arc<Self>) -> Arc<Self> {
        let data = match &self.data {
            Data::None => Data::None,
            // SAFETY: shared bytes are only read.
            Data::Inline(words) => Data::Inline(unsafe { *words.get() }.into()),
            Data::Host(buffer) => Data::Host(buffer.clone()),
            #[cfg(feature = "cuda")]
            Data::Cuda(buffer) => Data::Cuda(buffer.clone()),
            Data::Alias(storage, _) => return storage.uncounted(),
        };
        Self::of(self.device, self.bytes, data, None)
    }

    /// The same bytes with a version of their own, and with `note`.
    pub(crate) fn alias(self: &Arc<Self>, note: Option<Arc<dyn Any + Send + Sync>>) -> Arc<Self> {
        Self::of(self.device, self.bytes, Data::Alias(self.clone(), note), None)
    }

    /// If this is an alias with a note of type `T`, the storage behind it, and the note.
    #[inline]
    pub(crate) fn noted<T: Send + Sync + 'static>(&self) -> Option<(&Arc<Self>, Arc<T>)> {
        let Data::Alias(storage, Some(note)) = &self.data else { return None };
        Some((storage, note.clone().downcast().ok()?))
    }

    /// A number for the values that it holds now, which no other storage ever has.
    pub(crate) fn version(&self) -> u64 {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        let fresh = |version| (version == 0).then(|| NEXT.fetch_add(1, Relaxed));
        self.version.fetch_update(Relaxed, Relaxed, fresh).ok();
        self.version.load(Relaxed)
    }

    /// Notes that its one holder is about to write to it.
    #[inline]
    pub(crate) fn retire_version(&self) {
        self.version.store(0, Relaxed);
    }

    /// Whether nothing but this reference sees its bytes.
    #[inline]
    pub(crate) fn is_alone(self: &mut Arc<Self>) -> bool {
        // No weak reference is ever made, so a count of one cannot rise behind the caller's back.
        let is_alone = Arc::strong_count(self) == 1
            && match &self.data {
                Data::None | Data::Inline(_) => true,
                Data::Host(buffer) => Arc::strong_count(buffer) == 1,
                #[cfg(feature = "cuda")]
                Data::Cuda(buffer) => Arc::strong_count(buffer) == 1,
                Data::Alias(..) => false,
            };
        // The reads of those who have let go come before the caller's writes.
        fence(Acquire);
        is_alone
    }

    /// The rank that answers for work on these bytes: the one that this thread has entered, or else
    /// the one that they count against.
    #[cfg(feature = "cuda")]
    pub(crate) fn responsible_rank(&self) -> Option<Arc<context::Rank>> {
        match (&self.data, &self.charge) {
            (Data::Alias(storage, _), _) => storage.responsible_rank(),
            (_, Some(charge)) if !context::is_entered() => Some(charge.rank().clone()),
            _ => context::rank(),
        }
    }

    #[inline]
    pub(crate) fn device(&self) -> Device {
        self.device
    }

    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    /// The first byte, in the device's address space.
    #[inline]
    pub(crate) fn ptr(&self) -> *mut u8 {
        let mut data = &self.data;
        loop {
            return match data {
                Data::None => std::ptr::null_mut(),
                Data::Inline(words) => words.get().cast(),
                Data::Host(buffer) => buffer.ptr(),
                #[cfg(feature = "cuda")]
                Data::Cuda(buffer) => buffer.ptr(),
                Data::Alias(storage, _) => {
                    data = &storage.data;
                    continue;
                }
            };
        }
    }
}
