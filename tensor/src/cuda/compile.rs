//! From source to machine code, by NVRTC, through the cache on disk.
//!
//! The result is a CUBIN rather than PTX, which a driver older than NVRTC could not read.

use std::ffi::CString;
use std::fs;
use std::hash::Hash;
use std::sync::Mutex;

use cudarc::nvrtc::{result as nvrtc, sys};

use super::cache::{Entry, KERNELS};
use super::source::File;
use super::{Library, failure, lock};
use crate::{DType, Result};

/// The machine code of `file`, from the cache if it is there.
pub(super) fn cached(file: File, dtype: DType, architecture: u32) -> Result<Vec<u8>> {
    // The threads of several GPUs want the same file at once. All but one find it in the cache.
    static COMPILING: Mutex<()> = Mutex::new(());
    let _alone = lock(&COMPILING);
    let name = format!("{file}-{dtype}-sm_{architecture}");
    let entry = Entry::new(KERNELS, &name, build(file, dtype, architecture)?);
    if let Some(cubin) = entry.read() {
        return Ok(cubin);
    }
    let (cubin, _) = compile(file, dtype, architecture, &[])?;
    entry.write(&cubin);
    Ok(cubin)
}

/// All that the machine code of `file` depends on.
pub(super) fn build(file: File, dtype: DType, architecture: u32) -> Result<impl Hash> {
    // The library's own file is part of it, since its version number omits patch releases.
    let compiler = Library::nvrtc()?.path();
    let stamp = fs::metadata(compiler).map(|found| (found.len(), found.modified().ok())).ok();
    Ok((file.program(dtype, architecture), options(architecture), compiler, stamp))
}

/// Products are rounded before they are added. Otherwise the compiler would fuse them in some kernels
/// and not in others, and a backward pass would not find the scores that the forward pass had.
fn options(architecture: u32) -> [String; 3] {
    [format!("--gpu-architecture=sm_{architecture}"), "--std=c++17".into(), "--fmad=false".into()]
}

/// The CUBIN, and what the compiler said.
fn compile(
    file: File,
    dtype: DType,
    architecture: u32,
    more: &[String],
) -> Result<(Vec<u8>, String)> {
    let compiler = Library::nvrtc()?.path().display();
    let failed = |cause: &str| {
        failure(format!(
            "{compiler} cannot compile the {file} kernels of {dtype} for sm_{architecture}: {cause}"
        ))
    };
    let text = CString::new(file.program(dtype, architecture))
        .map_err(|error| failed(&error.to_string()))?;
    let program = nvrtc::create_program(&text, None).map_err(|error| failed(&error.to_string()))?;
    // SAFETY: the program is alive until it is destroyed at the end, and the buffer has the size
    // that NVRTC asks for.
    unsafe {
        let options = [&options(architecture), more].concat();
        let cubin = nvrtc::compile_program(program, &options).and_then(|()| {
            let mut size = 0;
            sys::nvrtcGetCUBINSize(program, &mut size).result()?;
            let mut cubin = vec![0u8; size];
            sys::nvrtcGetCUBIN(program, cubin.as_mut_ptr().cast()).result().map(|()| cubin)
        });
        let log = nvrtc::get_program_log(program).unwrap_or_default();
        let log = String::from_utf8_lossy(bytemuck::cast_slice(&log));
        let log = log.trim_end_matches(['\0', '\n']).to_owned();
        nvrtc::destroy_program(program).ok();
        match cubin {
            Ok(cubin) => Ok((cubin, log)),
            Err(error) => Err(failed(&format!("{:?}\n{log}", error.0))),
        }
    }
}

/// Compiles every kernel for `sm_{architecture}`, which needs no GPU. Gives each file's name with its
/// dtype, its CUBIN, and the assembler's report of registers and spills.
pub fn compile_all(architecture: u32) -> Result<Vec<(String, Vec<u8>, String)>> {
    let pairs = File::all().flat_map(|file| DType::ALL.iter().map(move |&dtype| (file, dtype)));
    let each = pairs.filter(|&(file, dtype)| file.takes(dtype)).map(|(file, dtype)| {
        let (cubin, log) = compile(file, dtype, architecture, &["--ptxas-options=-v".into()])?;
        Ok((format!("{file} {dtype}"), cubin, log))
    });
    each.collect()
}
