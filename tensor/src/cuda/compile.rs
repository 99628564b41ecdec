//! From source to machine code, by NVRTC, through a cache on disk.
//!
//! The result is a CUBIN rather than PTX, which a driver older than NVRTC could not read.

use std::ffi::CString;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::{env, fs};

use cudarc::nvrtc::{result as nvrtc, sys};

use super::source::File;
use super::{Library, failure, lock};
use crate::{DType, Result};

/// The machine code of `file`, from the cache if it is there.
pub(super) fn cached(file: File, dtype: DType, architecture: u32) -> Result<Vec<u8>> {
    // The threads of several GPUs want the same file at once. All but one find it in the cache.
    static COMPILING: Mutex<()> = Mutex::new(());
    let _alone = lock(&COMPILING);
    let (program, options) = (file.program(dtype), options(architecture));
    // The library's own file is part of the key, since its version number omits patch releases.
    let compiler = Library::nvrtc()?.path();
    let build = fs::metadata(compiler).map(|found| (found.len(), found.modified().ok())).ok();
    let key = digest((&program, &options, compiler, build));
    let name = format!("{file:?}-{dtype}-sm_{architecture}-{key:016x}").to_lowercase();
    let entry = cache_folder().map(|folder| folder.join(name));
    if let Some(cubin) = entry.as_deref().and_then(read) {
        return Ok(cubin);
    }
    let cubin = compile(file, dtype, architecture)?;
    if let Some(entry) = entry {
        // A cache that cannot be written only costs time.
        write(&entry, &cubin).ok();
    }
    Ok(cubin)
}

/// Where compiled kernels are kept.
pub(super) fn cache_folder() -> Option<PathBuf> {
    let named = |variable| env::var_os(variable).filter(|path| !path.is_empty()).map(PathBuf::from);
    let user = || named("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
    Some(named("SHARDWISE_CACHE_DIR").or_else(|| Some(user()?.join("shardwise")))?.join("kernels"))
}

fn digest(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// An entry ends with a checksum, because the driver trusts the lengths within a CUBIN.
fn read(entry: &Path) -> Option<Vec<u8>> {
    let bytes = fs::read(entry).ok()?;
    let (cubin, checksum) = bytes.split_last_chunk()?;
    (digest(cubin) == u64::from_le_bytes(*checksum)).then(|| cubin.to_vec())
}

/// An entry appears whole or not at all, so processes can share the cache without locks.
fn write(entry: &Path, cubin: &[u8]) -> io::Result<()> {
    let folder = entry.parent().unwrap_or(entry);
    fs::create_dir_all(folder)?;
    let mut draft = tempfile::NamedTempFile::new_in(folder)?;
    draft.write_all(&[cubin, &digest(cubin).to_le_bytes()].concat())?;
    draft.persist(entry)?;
    Ok(())
}

/// Products are rounded before they are added. Otherwise the compiler would fuse them in some kernels
/// and not in others, and a backward pass would not find the scores that the forward pass had.
fn options(architecture: u32) -> [String; 3] {
    [format!("--gpu-architecture=sm_{architecture}"), "--std=c++17".into(), "--fmad=false".into()]
}

pub(super) fn compile(file: File, dtype: DType, architecture: u32) -> Result<Vec<u8>> {
    let compiler = Library::nvrtc()?.path().display();
    let failed = |cause: &str| {
        failure(format!(
            "{compiler} cannot compile the {file:?} kernels of {dtype} for sm_{architecture}: {cause}"
        ))
    };
    let text = CString::new(file.program(dtype)).map_err(|error| failed(&error.to_string()))?;
    let program = nvrtc::create_program(&text, None).map_err(|error| failed(&error.to_string()))?;
    // SAFETY: the program is alive until it is destroyed at the end, and the buffer has the size
    // that NVRTC asks for.
    unsafe {
        let cubin = nvrtc::compile_program(program, &options(architecture)).and_then(|()| {
            let mut size = 0;
            sys::nvrtcGetCUBINSize(program, &mut size).result()?;
            let mut cubin = vec![0u8; size];
            sys::nvrtcGetCUBIN(program, cubin.as_mut_ptr().cast()).result().map(|()| cubin)
        });
        let outcome = cubin.map_err(|error| {
            let log = nvrtc::get_program_log(program).unwrap_or_default();
            let log = String::from_utf8_lossy(bytemuck::cast_slice(&log));
            failed(&format!("{:?}\n{}", error.0, log.trim_end_matches(['\0', '\n'])))
        });
        nvrtc::destroy_program(program).ok();
        outcome
    }
}

/// Compiles every kernel for `sm_{architecture}`, which needs no GPU, and gives the CUBINs.
pub fn compile_all(architecture: u32) -> Result<Vec<Vec<u8>>> {
    let pairs =
        File::ALL.into_iter().flat_map(|file| DType::ALL.iter().map(move |&dtype| (file, dtype)));
    pairs
        .filter(|&(file, dtype)| file.takes(dtype))
        .map(|(file, dtype)| compile(file, dtype, architecture))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_entry_is_a_miss() -> io::Result<()> {
        let folder = tempfile::tempdir()?;
        let entry = folder.path().join("kernels/entry");
        write(&entry, b"machine code")?;
        assert_eq!(read(&entry).as_deref(), Some(&b"machine code"[..]));
        let whole = fs::read(&entry)?;
        for length in 0..whole.len() {
            fs::write(&entry, &whole[..length])?;
            assert_eq!(read(&entry), None);
        }
        Ok(())
    }
}
