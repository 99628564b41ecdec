//! The driver, and the state that each GPU has once in a process.

use std::ffi::{CStr, c_int};
use std::ptr::{null, null_mut};
use std::sync::{LazyLock, Mutex, OnceLock};

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};

use super::exclusion::Load;
use super::library::{Library, shared};
use super::upload::Staging;
use super::{Stream, failure, lock};
use crate::Result;

/// Calls a function of the driver, and turns its code into an error that names it.
macro_rules! call {
    ($function:ident $arguments:tt) => {
        $crate::cuda::driver::check(stringify!($function), cudarc::driver::sys::$function $arguments)
    };
}
pub(super) use call;

pub(super) fn check(function: &str, code: CUresult) -> Result<()> {
    if code == CUresult::CUDA_SUCCESS {
        return Ok(());
    }
    let mut text = null();
    // SAFETY: the driver is loaded, since it gave the code. It leaves `text` null or a static string.
    let words = unsafe {
        sys::cuGetErrorString(code, &mut text);
        if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) }
    };
    Err(failure(format!("CUDA error {} in {function}: {}", code as u32, words.to_string_lossy())))
}

/// A pointer to an object that NVIDIA's libraries let any thread use.
pub(super) struct Handle<T>(pub *mut T);

// SAFETY: contexts, streams, events, modules and cuBLAS handles belong to no thread.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above, and the libraries lock what they share.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Clone for Handle<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Handle<T> {}

/// The newest version of CUDA that the driver runs, as major and minor.
pub(super) fn version() -> Result<(c_int, c_int)> {
    Library::driver()?;
    let mut version = 0;
    // SAFETY: the driver is loaded, and this call needs no initialisation.
    unsafe { call!(cuDriverGetVersion(&mut version))? };
    Ok((version / 1000, version % 1000 / 10))
}

/// A place for each GPU that this process can see. Having it shows that the driver is ready.
fn slots() -> Result<&'static Vec<OnceLock<Gpu>>> {
    static SLOTS: LazyLock<Result<Vec<OnceLock<Gpu>>>> = LazyLock::new(|| {
        let (major, minor) = version()?;
        if major < 12 {
            return Err(failure(format!(
                "the NVIDIA driver runs CUDA {major}.{minor}, not 12 or later: install version 525 or later"
            )));
        }
        let mut count = 0;
        // SAFETY: the driver is loaded.
        unsafe { call!(cuInit(0)).and_then(|()| call!(cuDeviceGetCount(&mut count))) }.map_err(
            |error| error.about("no GPU is usable (see nvidia-smi and CUDA_VISIBLE_DEVICES)"),
        )?;
        Ok((0..count).map(|_| OnceLock::new()).collect())
    });
    shared(&SLOTS)
}

/// What the driver says of a GPU, without making a context on it.
#[derive(Clone, Copy)]
pub(super) struct Hardware(sys::CUdevice);

impl Hardware {
    pub fn of(ordinal: usize) -> Result<Self> {
        let (count, mut device) = (Gpu::count()?, 0);
        if ordinal >= count {
            return Err(failure(format!(
                "there is no device cuda:{ordinal}: the number of visible GPUs is {count}"
            )));
        }
        // SAFETY: the driver is ready.
        unsafe { call!(cuDeviceGet(&mut device, ordinal as c_int))? };
        Ok(Self(device))
    }

    fn attribute(self, attribute: Attribute) -> Result<u32> {
        let mut value = 0;
        // SAFETY: the driver gave this device.
        unsafe { call!(cuDeviceGetAttribute(&mut value, attribute, self.0))? };
        Ok(value as u32)
    }

    pub fn capability(self) -> Result<(u32, u32)> {
        Ok((
            self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
            self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
        ))
    }

    /// As in `sm_90`.
    pub fn architecture(self) -> Result<u32> {
        self.capability().map(|(major, minor)| 10 * major + minor)
    }

    pub fn name(self) -> Result<String> {
        let mut name = [0u8; 256];
        // SAFETY: the driver gave this device, and writes no more than the length that it is told.
        unsafe { call!(cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as c_int, self.0))? };
        Ok(CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned())
    }

    pub fn bytes(self) -> Result<usize> {
        let mut bytes = 0;
        // SAFETY: the driver gave this device.
        unsafe { call!(cuDeviceTotalMem_v2(&mut bytes, self.0))? };
        Ok(bytes)
    }

    /// Where all tensors of this GPU come from.
    fn pool(self) -> Result<sys::CUmemoryPool> {
        if self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED)? == 0 {
            return Err(failure("this GPU has no stream-ordered memory pool"));
        }
        let mut pool = null_mut();
        // SAFETY: the device has a pool.
        unsafe { call!(cuDeviceGetDefaultMemPool(&mut pool, self.0)) }.map(|()| pool)
    }

    /// Has the pool keep freed memory, which by default it gives back at each read.
    fn keep_freed_memory(self) -> Result<()> {
        let mut everything = u64::MAX;
        let threshold = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
        // SAFETY: this attribute is a `u64`.
        unsafe {
            call!(cuMemPoolSetAttribute(self.pool()?, threshold, (&raw mut everything).cast()))
        }
    }
}

/// A GPU's primary context, which is never released.
#[derive(Clone, Copy)]
pub(super) struct Context(Handle<sys::CUctx_st>);

impl Context {
    pub fn raw(self) -> sys::CUcontext {
        self.0.0
    }

    pub fn bind(self) -> Result<()> {
        // SAFETY: the context is alive.
        unsafe { call!(cuCtxSetCurrent(self.raw())) }
    }

    /// Runs a destructor's call in this context. A failure there means that the context is broken,
    /// which the next operation on it reports.
    pub fn clean_up(self, destroy: impl FnOnce() -> CUresult) {
        self.visit(destroy);
    }

    /// Runs `body` in this context, and leaves the thread's own as it was.
    pub fn visit<T>(self, body: impl FnOnce() -> T) -> T {
        let mut outer = null_mut();
        // SAFETY: this context is alive, and the outer one is what the driver had as current.
        unsafe {
            sys::cuCtxGetCurrent(&mut outer);
            if outer == self.raw() {
                return body();
            }
            sys::cuCtxSetCurrent(self.raw());
            let result = body();
            sys::cuCtxSetCurrent(outer);
            result
        }
    }
}

/// One GPU, as all threads of the process share it.
pub struct Gpu {
    pub(super) ordinal: usize,
    pub(super) context: Context,
    pub(super) stream: Stream,
    /// Where graphs are captured, by the thread that holds `capturing`.
    pub(super) capture_stream: Stream,
    pub(super) capturing: Mutex<()>,
    /// As in `sm_90`.
    pub(super) architecture: u32,
    pub(super) multiprocessors: usize,
    pub(super) modules: super::modules::Modules,
    pub(super) choices: super::tuned::Choices,
    pub(super) blas: Mutex<Option<super::blas::Blas>>,
    pub(super) staging: Mutex<Staging>,
    pub(super) releases: OnceLock<super::foreign::Releases>,
}

impl Gpu {
    /// How many GPUs this process can see.
    pub fn count() -> Result<usize> {
        Ok(slots()?.len())
    }

    /// The GPU of [`Device::Cuda(ordinal)`](crate::Device::Cuda), which is set up on first use.
    pub fn get(ordinal: usize) -> Result<&'static Self> {
        static OPENING: Mutex<()> = Mutex::new(());
        let opened = || Result::<_>::Ok(slots()?.get(ordinal).and_then(OnceLock::get));
        if let Some(gpu) = opened()? {
            return Ok(gpu);
        }
        let _alone = lock(&OPENING);
        if let Some(gpu) = opened()? {
            return Ok(gpu);
        }
        let gpu = Self::open(ordinal)?;
        Ok(slots()?[ordinal].get_or_init(|| gpu))
    }

    fn open(ordinal: usize) -> Result<Self> {
        let (hardware, mut context) = (Hardware::of(ordinal)?, null_mut());
        let _load = Load::begin();
        // SAFETY: the driver gave this device.
        unsafe { call!(cuDevicePrimaryCtxRetain(&mut context, hardware.0))? };
        let context = Context(Handle(context));
        let stream = Stream::on(context)?;
        hardware.keep_freed_memory()?;
        let architecture = hardware.architecture()?;
        let multiprocessors =
            hardware.attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
        Ok(Self {
            ordinal,
            context,
            stream,
            capture_stream: Stream::on(context)?,
            capturing: Mutex::default(),
            architecture,
            multiprocessors: multiprocessors as usize,
            modules: Default::default(),
            choices: super::tuned::Choices::new(architecture)?,
            blas: Mutex::new(None),
            staging: Mutex::new(Staging::new()?),
            releases: OnceLock::new(),
        })
    }

    /// Makes this GPU the calling thread's current device, until an operation on another one.
    pub fn bind(&self) -> Result<()> {
        self.context.bind()
    }

    /// [`Load::begin`], with this GPU current afterwards.
    pub(super) fn begin_load(&self) -> Result<Load> {
        if self.is_capturing() {
            return Err(failure("a kernel had to be loaded during a capture"));
        }
        let load = Load::begin();
        self.bind().map(|()| load)
    }

    /// Which GPU this is, as in `cuda:0`.
    pub fn ordinal(&self) -> usize {
        self.ordinal
    }

    /// The stream on which every tensor of this GPU is allocated, computed and freed.
    ///
    /// Work on another stream must wait for an event of this one before it touches a tensor, and
    /// keep the tensor alive until this stream has waited for that work, or the host has.
    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    /// Lets kernels on GPU `peer` use this GPU's tensors, if the two are linked.
    ///
    /// NCCL's kernels do so within a process, and the peer access that it enables leaves pools out.
    pub fn admit(&self, peer: usize) -> Result<()> {
        let (own, peer, mut linked) = (Hardware::of(self.ordinal)?, Hardware::of(peer)?, 0);
        let type_ = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
        let access = sys::CUmemAccessDesc {
            location: sys::CUmemLocation { type_, id: peer.0 },
            flags: sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
        };
        let _load = self.begin_load()?;
        // SAFETY: the driver gave both devices, and reads one description. No GPU is its own peer.
        unsafe {
            call!(cuDeviceCanAccessPeer(&mut linked, peer.0, own.0))?;
            if linked == 0 { Ok(()) } else { call!(cuMemPoolSetAccess(own.pool()?, &access, 1)) }
        }
    }

    /// Another stream on this GPU.
    pub fn new_stream(&self) -> Result<Stream> {
        Stream::on(self.context)
    }
}
