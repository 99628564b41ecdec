//! Finding NVIDIA's libraries at run time.
//!
//! cudarc panics on a missing library or symbol, so nothing calls it before the search here has
//! succeeded. A library that the search has opened stays open, and cudarc then finds it by name.

use std::ffi::{CStr, OsStr, c_void};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::{env, fs};

use super::{driver, failure};
use crate::Result;

/// A library that stays loaded until the process ends.
#[derive(Debug)]
pub struct Library {
    handle: libloading::Library,
    path: PathBuf,
}

/// How to recognise one library.
struct Wanted {
    title: &'static str,
    /// The newest function that we call.
    symbol: &'static CStr,
    /// What to ask the system's loader for, in order.
    names: Vec<String>,
    /// What to look for in a toolkit or a wheel, in order.
    files: Vec<String>,
}

impl Library {
    /// NCCL.
    pub fn nccl() -> Result<&'static Self> {
        static NCCL: LazyLock<Result<Library>> = LazyLock::new(|| {
            let names = vec!["libnccl.so.2".to_owned()];
            let wheel = format!("nvidia-nccl-cu{}", cuda_majors()[0]);
            Wanted { title: "NCCL", symbol: c"ncclCommFinalize", files: names.clone(), names }
                .find(&format!("run `pip install {wheel}`, or install libnccl2"))
        });
        shared(&NCCL)
    }

    pub(super) fn driver() -> Result<&'static Self> {
        static DRIVER: LazyLock<Result<Library>> = LazyLock::new(|| {
            let names = cudarc::get_lib_name_candidates("cuda");
            let title = "the NVIDIA driver (libcuda.so.1)";
            Wanted { title, symbol: c"cuMemAllocAsync", names, files: Vec::new() }
                .find("install version 525 or later, or use the cpu device")
        });
        shared(&DRIVER)
    }

    pub(super) fn nvrtc() -> Result<&'static Self> {
        static NVRTC: LazyLock<Result<Library>> = LazyLock::new(|| {
            let nvrtc = from_toolkit("NVRTC", "nvrtc", c"nvrtcGetCUBIN", "nvidia-cuda-nvrtc")?;
            // NVRTC opens its built-in functions by name, which finds them only once they are open.
            let is_builtins = |name: &OsStr| name.as_bytes().starts_with(b"libnvrtc-builtins.so.");
            let neighbours = nvrtc.path.parent().into_iter().flat_map(entries);
            for path in neighbours.filter(|path| path.file_name().is_some_and(is_builtins)) {
                std::mem::forget(open(path.as_os_str()));
            }
            Ok(nvrtc)
        });
        shared(&NVRTC)
    }

    pub(super) fn cublas() -> Result<&'static Self> {
        static CUBLAS: LazyLock<Result<Library>> = LazyLock::new(|| {
            from_toolkit("cuBLAS", "cublas", c"cublasGemmStridedBatchedEx", "nvidia-cublas")
        });
        shared(&CUBLAS)
    }

    /// The file that was loaded.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The function called `name`.
    ///
    /// # Safety
    /// `F` must be the type of a pointer to that function.
    pub unsafe fn function<F: Copy>(&self, name: &str) -> Result<F> {
        // SAFETY: the caller vouches for the type, and the library is never unloaded.
        let symbol = unsafe { self.handle.get::<F>(name) };
        symbol.map(|symbol| *symbol).map_err(|_| {
            failure(format!("{} has no function {name}: install a newer one", self.path.display()))
        })
    }
}

impl Wanted {
    fn find(&self, fix: &str) -> Result<Library> {
        let Self { title, symbol, .. } = self;
        let elsewhere =
            self.files.iter().flat_map(|file| FOLDERS.iter().map(move |f| f.join(file)));
        let mut broken = String::new();
        for path in self.names.iter().map(PathBuf::from).chain(elsewhere) {
            match open(path.as_os_str()) {
                Ok(handle) => {
                    let too_old = || failure(format!("{} is too old: {fix}", path.display()));
                    return Ok(Library {
                        path: file_of(&handle, symbol).ok_or_else(too_old)?,
                        handle,
                    });
                }
                Err(error) if path.is_absolute() && path.exists() => {
                    let cause = std::error::Error::source(&error).unwrap_or(&error);
                    broken = format!(" ({} does not load: {cause})", path.display());
                }
                Err(_) => {}
            }
        }
        Err(failure(format!("cannot find {title}{broken}: {fix}")))
    }
}

/// Shares the outcome of a search, as an error of the call that is open now.
pub(super) fn shared<T>(outcome: &Result<T>) -> Result<&T> {
    outcome.as_ref().map_err(|error| failure(error.message()))
}

/// A library whose major version is CUDA's. Its names are the ones that cudarc tries, in its order.
fn from_toolkit(
    title: &'static str,
    name: &str,
    symbol: &'static CStr,
    wheel: &str,
) -> Result<Library> {
    let majors = cuda_majors();
    let files = majors.iter().map(|major| format!("lib{name}.so.{major}")).collect();
    let suffix = if majors[0] == 12 { "-cu12" } else { "" };
    Wanted { title, symbol, names: cudarc::get_lib_name_candidates(name), files }.find(&format!(
        "run `pip install {wheel}{suffix}`, or install CUDA {} and name its folder in CUDA_HOME",
        majors[0]
    ))
}

/// The major versions of CUDA that the driver can run, the newest first.
fn cuda_majors() -> &'static [u32] {
    if driver::version().is_ok_and(|(major, _)| major < 13) { &[12] } else { &[13, 12] }
}

/// Where toolkits and wheels keep libraries that the system's loader does not know.
static FOLDERS: LazyLock<Vec<PathBuf>> = LazyLock::new(|| {
    let named = ["CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"].into_iter().filter_map(env::var_os);
    let toolkits = named.map(PathBuf::from).chain(["/usr/local/cuda".into()]);
    let wheels = python_path().into_iter().flat_map(|packages| entries(&packages.join("nvidia")));
    let roots = toolkits.chain(wheels).filter(|root| root.is_absolute());
    roots.flat_map(|root| [root.join("lib64"), root.join("lib")]).collect()
});

/// Where the `python3` on the `PATH` finds packages.
fn python_path() -> Vec<PathBuf> {
    let script = "import sys; print(*sys.path, sep='\\n')";
    let printed = Command::new("python3").args(["-c", script]).output().map(|done| done.stdout);
    let lines = printed.unwrap_or_default();
    let paths =
        lines.split(|&byte| byte == b'\n').map(|line| PathBuf::from(OsStr::from_bytes(line)));
    paths.filter(|path| path.is_absolute()).collect()
}

fn entries(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> =
        fs::read_dir(folder).into_iter().flatten().flatten().map(|e| e.path()).collect();
    paths.sort();
    paths
}

fn open(name: &OsStr) -> Result<libloading::Library, libloading::Error> {
    // SAFETY: NVIDIA's libraries are made to be loaded at run time, from any thread.
    unsafe { libloading::Library::new(name) }
}

/// The file that defines `symbol`, if the library has it.
fn file_of(library: &libloading::Library, symbol: &CStr) -> Option<PathBuf> {
    let mut found = MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: the address is only looked up. On success `dladdr` fills `found`, with a file name
    // that lasts while the library is loaded.
    let name = unsafe {
        let address = *library.get::<*const c_void>(symbol).ok()?;
        (libc::dladdr(address, found.as_mut_ptr()) != 0)
            .then(|| CStr::from_ptr(found.assume_init().dli_fname))?
    };
    Some(OsStr::from_bytes(name.to_bytes()).into())
}
