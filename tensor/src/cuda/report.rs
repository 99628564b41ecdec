//! What this machine offers, for people who want to know why a GPU does not work.

use std::ffi::c_int;
use std::path::PathBuf;

use super::driver::{self, Hardware};
use super::versions::dotted;
use super::{Gpu, Library, cache};
use crate::Result;

/// The GPUs and NVIDIA libraries that this process can use. Each error says what to install.
///
/// ```
/// let report = shardwise_tensor::CudaReport::gather();
/// match &report.devices {
///     Ok(devices) => println!("{} GPUs", devices.len()),
///     Err(error) => println!("{}", error.message()),
/// }
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CudaReport {
    /// The driver, whose version is that of the newest CUDA that it runs.
    pub driver: Result<CudaLibrary>,
    /// The compiler of kernels.
    pub nvrtc: Result<CudaLibrary>,
    /// Matrix products.
    pub cublas: Result<CudaLibrary>,
    /// Collectives between GPUs.
    pub nccl: Result<CudaLibrary>,
    /// The visible GPUs, by ordinal.
    pub devices: Result<Vec<CudaDevice>>,
    /// The folder of compiled kernels, if there is a place for one.
    pub cache: Option<PathBuf>,
}

/// A library that was found.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CudaLibrary {
    /// Its file.
    pub path: PathBuf,
    /// Its version, as in `13.0`.
    pub version: String,
}

/// A GPU.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CudaDevice {
    /// The product's name.
    pub name: String,
    /// Its compute capability, as major and minor.
    pub capability: (u32, u32),
    /// The size of its memory.
    pub bytes: usize,
}

impl CudaReport {
    /// Looks for everything. It takes no memory on any GPU.
    pub fn gather() -> Self {
        Self {
            driver: describe(Library::driver(), |_| driver::version().map(<[_; 2]>::from)),
            nvrtc: describe(Library::nvrtc(), Library::nvrtc_version),
            cublas: describe(Library::cublas(), Library::cublas_version),
            nccl: describe(Library::nccl(), Library::nccl_version),
            devices: Gpu::count().and_then(|count| (0..count).map(device).collect()),
            cache: cache::folder(cache::KERNELS),
        }
    }
}

fn describe<const N: usize>(
    library: Result<&Library>,
    version: impl FnOnce(&Library) -> Result<[c_int; N]>,
) -> Result<CudaLibrary> {
    let library = library?;
    let version = dotted(&version(library)?);
    Ok(CudaLibrary { path: library.path().to_owned(), version })
}

fn device(ordinal: usize) -> Result<CudaDevice> {
    let hardware = Hardware::of(ordinal)?;
    Ok(CudaDevice {
        name: hardware.name()?,
        capability: hardware.capability()?,
        bytes: hardware.bytes()?,
    })
}
