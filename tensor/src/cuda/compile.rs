//! From source to machine code, by NVRTC, through the cache on disk.
//!
//! The result is a CUBIN rather than PTX, which a driver older than NVRTC could not read.

use std::ffi::{CString, c_char, c_int};
use std::fs;
use std::hash::Hash;
use std::ptr::{null, null_mut};
use std::sync::Mutex;

use cudarc::nvrtc::sys::{nvrtcProgram as Program, nvrtcResult};

use super::cache::{Entry, KERNELS};
use super::library::functions;
use super::source::File;
use super::{Library, failure, lock};
use crate::{DType, Result};

type Text = *const c_char;

functions!(Nvrtc -> nvrtcResult {
    create = nvrtcCreateProgram(*mut Program, Text, Text, c_int, *const Text, *const Text);
    compile = nvrtcCompileProgram(Program, c_int, *const Text);
    cubin_size = nvrtcGetCUBINSize(Program, *mut usize);
    cubin = nvrtcGetCUBIN(Program, *mut u8);
    log_size = nvrtcGetProgramLogSize(Program, *mut usize);
    log = nvrtcGetProgramLog(Program, *mut u8);
    destroy = nvrtcDestroyProgram(*mut Program);
});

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
    let library = Library::nvrtc()?;
    let (nvrtc, compiler) = (Nvrtc::load(library)?, library.path().display());
    let failed = |cause: &str| {
        failure(format!(
            "{compiler} cannot compile the {file} kernels of {dtype} for sm_{architecture}: {cause}"
        ))
    };
    let terminated = |text: String| CString::new(text).map_err(|error| failed(&error.to_string()));
    let text = terminated(file.program(dtype, architecture))?;
    let options = [&options(architecture), more].concat().into_iter().map(terminated);
    let options = options.collect::<Result<Vec<_>>>()?;
    let options = Vec::from_iter(options.iter().map(|option| option.as_ptr()));
    let mut program = null_mut();
    // SAFETY: the texts end with zeros, the program is alive until it is destroyed at the end, and
    // each buffer has the size that NVRTC asks for.
    unsafe {
        let created = (nvrtc.create)(&mut program, text.as_ptr(), null(), 0, null(), null());
        created.result().map_err(|error| failed(&error.to_string()))?;
        let output = |size_of: unsafe extern "C" fn(_, _) -> nvrtcResult,
                      copy: unsafe extern "C" fn(_, _) -> nvrtcResult| {
            let mut size = 0;
            size_of(program, &raw mut size).result()?;
            let mut bytes = vec![0u8; size];
            copy(program, bytes.as_mut_ptr()).result().map(|()| bytes)
        };
        let compiled = (nvrtc.compile)(program, options.len() as c_int, options.as_ptr()).result();
        let cubin = compiled.and_then(|()| output(nvrtc.cubin_size, nvrtc.cubin));
        let log = output(nvrtc.log_size, nvrtc.log).unwrap_or_default();
        let log = String::from_utf8_lossy(&log).trim_end_matches(['\0', '\n']).to_owned();
        (nvrtc.destroy)(&mut program);
        match cubin {
            Ok(cubin) => Ok((cubin, log)),
            Err(error) => Err(failed(&format!("{:?}\n{log}", error.0))),
        }
    }
}

/// Compiles every kernel for `sm_{architecture}`, which needs no GPU. Gives each file's name with its
/// dtype, its CUBIN, and the assembler's report of registers and spills.
pub fn compile_all(architecture: u32) -> Result<Vec<(String, Vec<u8>, String)>> {
    let pairs = File::all()
        .chain([super::chain::example(), File::CUSTOM_EXAMPLE])
        .flat_map(|file| DType::ALL.iter().map(move |&dtype| (file, dtype)));
    let each = pairs.filter(|&(file, dtype)| file.takes(dtype)).map(|(file, dtype)| {
        let (cubin, log) = compile(file, dtype, architecture, &["--ptxas-options=-v".into()])?;
        Ok((format!("{file} {dtype}"), cubin, log))
    });
    each.collect()
}
