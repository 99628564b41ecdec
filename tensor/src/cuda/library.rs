//! Finding a library at run time.
//!
//! Each copy is opened in turn, and the first that fits is kept. cudarc would open the first that
//! has the right name, and panic on a missing one. So it calls only the driver, and only after the
//! search here has succeeded.

use std::collections::HashSet;
use std::ffi::{CStr, OsStr, c_void};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::{env, fs};

use super::failure;
use crate::Result;

/// A library that stays loaded until the process ends, unless the search passes it over.
#[derive(Debug)]
pub struct Library {
    handle: libloading::Library,
    path: PathBuf,
}

/// How to recognise one library.
pub(super) struct Wanted<'a> {
    pub title: &'a str,
    /// The newest function that we call.
    pub symbol: &'a CStr,
    /// What to ask the system's loader for, in order.
    pub names: &'a [String],
    /// What to look for in a toolkit or a wheel, in order.
    pub files: &'a [String],
}

impl Library {
    pub(super) fn driver() -> Result<&'static Self> {
        static DRIVER: LazyLock<Result<Library>> = LazyLock::new(|| {
            let names = &cudarc::get_lib_name_candidates("cuda");
            let title = "the NVIDIA driver (libcuda.so.1)";
            Wanted { title, symbol: c"cuMemAllocAsync", names, files: &[] }
                .find("install version 525 or later, or use the cpu device", |_| Ok(None))
        });
        shared(&DRIVER)
    }

    /// The file that was loaded.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The function called `name`.
    ///
    /// # Safety
    /// `F` must be the type of a pointer to that function, which must not outlive the library.
    pub unsafe fn function<F: Copy>(&self, name: &str) -> Result<F> {
        // SAFETY: as the caller promises.
        let symbol = unsafe { self.handle.get::<F>(name) };
        symbol
            .map(|symbol| *symbol)
            .map_err(|_| failure(format!("{} has no function {name}", self.path.display())))
    }

    /// Opens for good the files beside this one whose names begin with `prefix`.
    pub(super) fn open_neighbours(&self, prefix: &str) {
        let is_wanted = |name: &OsStr| name.as_bytes().starts_with(prefix.as_bytes());
        let neighbours = self.path.parent().into_iter().flat_map(entries);
        for path in neighbours.filter(|path| path.file_name().is_some_and(is_wanted)) {
            std::mem::forget(open(path.as_os_str()));
        }
    }
}

impl Wanted<'_> {
    /// The first copy in which `objection` finds nothing wrong. Its words follow the file's name.
    pub fn find(
        &self,
        fix: &str,
        objection: impl Fn(&Library) -> Result<Option<String>>,
    ) -> Result<Library> {
        let Self { title, symbol, names, files } = self;
        let elsewhere = files.iter().flat_map(|file| FOLDERS.iter().map(move |f| f.join(file)));
        let (mut tried, mut refusals) = (HashSet::new(), String::new());
        for name in names.iter().map(PathBuf::from).chain(elsewhere) {
            let refusal = match open(name.as_os_str()).map(|found| (file_of(&found, symbol), found))
            {
                Ok((Some(path), _)) if !tried.insert(path.clone()) => continue,
                Ok((Some(path), handle)) => {
                    let library = Library { handle, path };
                    match objection(&library) {
                        Ok(None) => return Ok(library),
                        Ok(Some(words)) => format!("{} {words}", library.path.display()),
                        Err(error) => error.message().to_owned(),
                    }
                }
                Ok((None, _)) => format!("{} is too old", name.display()),
                Err(error) if name.is_absolute() && name.exists() => {
                    let cause = std::error::Error::source(&error).unwrap_or(&error);
                    format!("{} does not load: {cause}", name.display())
                }
                Err(_) => continue,
            };
            refusals += &format!("\n  {refusal}");
        }
        let usable = if refusals.is_empty() { "" } else { " in a usable version" };
        Err(failure(format!("cannot find {title}{usable}: {fix}{refusals}")))
    }
}

/// Declares a struct of a library's functions, with a `load` that looks them all up.
macro_rules! functions {
    ($struct:ident -> $result:ty { $($field:ident = $name:ident($($argument:ty),*);)* }) => {
        struct $struct {
            $($field: unsafe extern "C" fn($($argument),*) -> $result,)*
        }

        impl $struct {
            fn load(library: &'static $crate::cuda::Library) -> $crate::Result<Self> {
                // SAFETY: the types are those of the library's header, and it stays loaded.
                unsafe { Ok(Self { $($field: library.function(stringify!($name))?,)* }) }
            }
        }
    };
}
pub(super) use functions;

/// Shares the outcome of a search, as an error of the call that is open now.
pub(super) fn shared<T>(outcome: &Result<T>) -> Result<&T> {
    outcome.as_ref().map_err(|error| failure(error.message()))
}

/// Where there may be copies besides the one that the system's loader prefers.
static FOLDERS: LazyLock<Vec<PathBuf>> = LazyLock::new(|| {
    let listed = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let named = ["CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"].into_iter().filter_map(env::var_os);
    let toolkits = named.map(PathBuf::from).chain(["/usr/local/cuda".into()]);
    let wheels = python_path().into_iter().flat_map(|packages| entries(&packages.join("nvidia")));
    let installed = toolkits.chain(wheels).flat_map(|root| [root.join("lib64"), root.join("lib")]);
    env::split_paths(&listed).chain(installed).filter(|folder| folder.is_absolute()).collect()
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
