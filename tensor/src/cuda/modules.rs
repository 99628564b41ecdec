//! Loading kernels at their first use.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ffi::CStr;
use std::ptr::null_mut;
use std::sync::Mutex;

use cudarc::driver::sys;

use super::driver::{Handle, call};
use super::source::File;
use super::{Gpu, compile, lock};
use crate::{DType, Result};

pub(super) type Name = (File, DType, &'static CStr);

/// The kernels that a GPU has loaded. They stay for the life of the process.
#[derive(Default)]
pub(super) struct Modules {
    /// Held while compiling, which must not hold up launches of what is already loaded.
    files: Mutex<HashMap<(File, DType), Handle<sys::CUmod_st>>>,
    functions: Mutex<HashMap<Name, Handle<sys::CUfunc_st>>>,
}

impl Gpu {
    /// Every launch of one kernel has the same `shared_bytes`.
    pub(super) fn function(
        &self,
        name @ (file, dtype, symbol): Name,
        shared_bytes: usize,
    ) -> Result<sys::CUfunction> {
        if let Some(function) = lock(&self.modules.functions).get(&name) {
            return Ok(function.0);
        }
        let module = self.module(file, dtype)?;
        let prefix = match file {
            // A user's kernel has no symbol but its file's name.
            File::Custom { name, .. } => name.as_bytes(),
            _ if file.is_tuned() => b"tuned_",
            _ => b"",
        };
        let (symbol, mut function) = ([prefix, symbol.to_bytes_with_nul()].concat(), null_mut());
        let limit = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        // The driver loads each kernel of a module only when it is asked for.
        let _load = self.begin_load()?;
        // SAFETY: the module is loaded in the current context, and the symbol ends with a zero.
        unsafe {
            call!(cuModuleGetFunction(&mut function, module.0, symbol.as_ptr().cast()))?;
            if shared_bytes > 0 {
                call!(cuFuncSetAttribute(function, limit, shared_bytes as i32))?;
            }
        }
        lock(&self.modules.functions).insert(name, Handle(function));
        Ok(function)
    }

    fn module(&self, file: File, dtype: DType) -> Result<Handle<sys::CUmod_st>> {
        match lock(&self.modules.files).entry((file, dtype)) {
            Entry::Occupied(loaded) => Ok(*loaded.get()),
            Entry::Vacant(slot) => {
                let cubin = compile::cached(file, dtype, self.architecture)?;
                let (_load, mut module) = (self.begin_load()?, null_mut());
                // SAFETY: this is a whole CUBIN, which the driver copies.
                unsafe { call!(cuModuleLoadData(&mut module, cubin.as_ptr().cast()))? };
                Ok(*slot.insert(Handle(module)))
            }
        }
    }
}
