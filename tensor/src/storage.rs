//! The bytes behind a tensor and its views.

use std::any::Any;
use std::cell::UnsafeCell;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicPtr, AtomicU64, AtomicUsize, fence};
use std::sync::{Arc, OnceLock};

use crate::context::{self, Charge};
use crate::foreign::Foreign;
use crate::host::HostBuffer;
use crate::{Call, Device, Element, Result};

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
    pub watch: OnceLock<Arc<Watch>>,
}

/// What recordings and programs know of a storage. It shows how long that lives, without holding it.
#[derive(Default)]
pub(crate) struct Watch {
    /// The call that made the storage, if that was being recorded.
    pub call: Option<Call>,
    /// How many of the references to the storage are those of programs.
    pub pins: AtomicUsize,
}

#[expect(clippy::large_enum_variant, reason = "holding small tensors inline is the point")]
enum Data {
    None,
    Inline(UnsafeCell<[u64; INLINE / 8]>),
    Host(Arc<HostBuffer>),
    #[cfg(feature = "cuda")]
    Cuda(Arc<crate::cuda::Buffer>),
    /// Bytes that are another library's, and are never written.
    Foreign(Arc<Foreign>),
    /// The bytes of another storage, which are never written through this one, and a note on them.
    Alias(Arc<Storage>, Option<Arc<dyn Any + Send + Sync>>),
    /// Bytes that a running program keeps alive, wherever they lie this time.
    Window(AtomicPtr<u8>),
}

// SAFETY: the bytes are owned or only read, and are written only through the one tensor that holds
// them. Whatever owns them is `Send`, and is not touched until it is dropped.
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

    /// The memory of `values`, which is then like any other.
    pub(crate) fn given<T: Element>(values: Vec<T>) -> Arc<Self> {
        let bytes = size_of_val(&values[..]);
        let data = Data::Host(HostBuffer::given(values).into());
        Self::of(Device::Cpu, bytes, data, context::charge(bytes))
    }

    /// So many `bytes` of `foreign`. They count against no rank.
    pub(crate) fn foreign(foreign: Foreign, bytes: usize, device: Device) -> Arc<Self> {
        Self::of(device, bytes, Data::Foreign(foreign.into()), None)
    }

    pub(crate) fn is_foreign(self: &Arc<Self>) -> bool {
        matches!(self.owner().data, Data::Foreign(_))
    }

    #[inline(always)]
    fn of(device: Device, bytes: usize, data: Data, charge: Option<Charge>) -> Arc<Self> {
        Arc::new(Self {
            device,
            bytes,
            data,
            charge,
            version: AtomicU64::new(0),
            watch: OnceLock::new(),
        })
    }

    /// The same bytes, without holding on to their count.
    pub(crate) fn uncounted(self: &Arc<Self>) -> Arc<Self> {
        let data = match &self.data {
            Data::None => Data::None,
            // SAFETY: shared bytes are only read.
            Data::Inline(words) => Data::Inline(unsafe { *words.get() }.into()),
            Data::Window(_) => return self.clone(),
            Data::Host(buffer) => Data::Host(buffer.clone()),
            #[cfg(feature = "cuda")]
            Data::Cuda(buffer) => Data::Cuda(buffer.clone()),
            Data::Foreign(foreign) => Data::Foreign(foreign.clone()),
            Data::Alias(storage, _) => return storage.uncounted(),
        };
        Self::of(self.device, self.bytes, data, None)
    }

    /// The same bytes with a version of their own, and with `note`.
    pub(crate) fn alias(self: &Arc<Self>, note: Option<Arc<dyn Any + Send + Sync>>) -> Arc<Self> {
        Self::of(self.device, self.bytes, Data::Alias(self.clone(), note), None)
    }

    /// The storage that owns the bytes.
    pub(crate) fn owner(self: &Arc<Self>) -> &Arc<Self> {
        self.behind().map_or(self, Self::owner)
    }

    /// What this is an alias of.
    pub(crate) fn behind(&self) -> Option<&Arc<Self>> {
        match &self.data {
            Data::Alias(storage, _) => Some(storage),
            _ => None,
        }
    }

    /// Storage with no bytes of its own, which must not be used until it is [aimed](Self::aim).
    pub(crate) fn window(bytes: usize, device: Device) -> Arc<Self> {
        Self::of(device, bytes, Data::Window(AtomicPtr::default()), None)
    }

    /// Has a window show the bytes from `start` on.
    ///
    /// # Safety
    /// There must be enough of them on its device, for as long as it is used.
    #[inline]
    pub(crate) unsafe fn aim(&self, start: *mut u8) {
        if let Data::Window(address) = &self.data {
            address.store(start, Relaxed);
        }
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
                Data::Foreign(_) | Data::Alias(..) | Data::Window(_) => false,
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

    /// Waits until the bytes on a GPU may be shown outside the library: until the members of the
    /// collectives so far are known to agree.
    #[cfg(feature = "cuda")]
    pub(crate) fn wait_until_checked(&self) -> Result<()> {
        let job = self.responsible_rank().and_then(|rank| rank.supervisor());
        job.map_or(Ok(()), |job| job.before_read())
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
                Data::Window(address) => address.load(Relaxed),
                Data::Host(buffer) => buffer.ptr(),
                #[cfg(feature = "cuda")]
                Data::Cuda(buffer) => buffer.ptr(),
                Data::Foreign(foreign) => foreign.ptr(),
                Data::Alias(storage, _) => {
                    data = &storage.data;
                    continue;
                }
            };
        }
    }
}
