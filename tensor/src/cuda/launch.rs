//! Loading kernels, laying out their arguments, and queueing them.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ffi::{CStr, c_void};
use std::ptr::{null_mut, without_provenance_mut};
use std::sync::Mutex;

use cudarc::driver::sys;
use smallvec::SmallVec;

use super::driver::{Handle, call};
use super::source::File;
use super::{Gpu, compile, lock};
use crate::{DType, Result, Scalar, Tensor};

/// The most threads in a block. `KERNEL` of `kernels/common.cu` promises that as many can run.
pub(super) const MAX_THREADS: usize = 1024;
const WARP: usize = 32;
/// A grid has at most this many threads for each multiprocessor. Kernels loop over the rest.
const THREADS_PER_MULTIPROCESSOR: usize = 4096;

type Name = (File, DType, &'static CStr);

/// The kernels that a GPU has loaded. They stay for the life of the process.
#[derive(Default)]
pub(super) struct Modules {
    /// Held while compiling, which must not hold up launches of what is already loaded.
    files: Mutex<HashMap<(File, DType), Handle<sys::CUmod_st>>>,
    functions: Mutex<HashMap<Name, Handle<sys::CUfunc_st>>>,
}

impl Gpu {
    /// Begins a launch of the kernel `name`, with `dtype` as its `T`.
    pub(super) fn kernel(&self, file: File, dtype: DType, name: &'static CStr) -> Launch<'_> {
        Launch { gpu: self, name: (file, dtype, name), words: Words::new() }
    }

    /// How many threads keep this GPU busy.
    pub(super) fn capacity(&self) -> usize {
        self.multiprocessors * THREADS_PER_MULTIPROCESSOR
    }

    fn function(&self, name @ (file, dtype, symbol): Name) -> Result<sys::CUfunction> {
        if let Some(function) = lock(&self.modules.functions).get(&name) {
            return Ok(function.0);
        }
        self.bind()?;
        let module = match lock(&self.modules.files).entry((file, dtype)) {
            Entry::Occupied(loaded) => *loaded.get(),
            Entry::Vacant(slot) => {
                let (cubin, mut module) =
                    (compile::cached(file, dtype, self.architecture)?, null_mut());
                // SAFETY: this is a whole CUBIN, which the driver copies.
                unsafe { call!(cuModuleLoadData(&mut module, cubin.as_ptr().cast()))? };
                *slot.insert(Handle(module))
            }
        };
        let mut function = null_mut();
        // SAFETY: the module is loaded in the current context.
        unsafe { call!(cuModuleGetFunction(&mut function, module.0, symbol.as_ptr()))? };
        lock(&self.modules.functions).insert(name, Handle(function));
        Ok(function)
    }
}

/// Every parameter of every kernel is made of 8-byte words, so none needs padding.
pub(super) type Words = SmallVec<[u64; 96]>;

/// A kernel and its arguments so far, which must be those of its signature, in order.
#[must_use]
pub(super) struct Launch<'a> {
    gpu: &'a Gpu,
    name: Name,
    words: Words,
}

impl Launch<'_> {
    pub fn with(mut self, argument: impl Argument) -> Self {
        argument.append_to(&mut self.words);
        self
    }

    /// Queues a kernel that loops with `FOR_THREADS` over `count` items.
    pub fn over_threads(self, count: usize) -> Result<()> {
        let threads = count.next_multiple_of(WARP).clamp(WARP, 256);
        self.over_blocks(count.div_ceil(threads), threads)
    }

    /// Queues a kernel that loops with `FOR_BLOCKS` over `count` rows, which have `len` elements.
    pub fn over_rows(self, count: usize, len: usize) -> Result<()> {
        self.over_blocks(count, len.div_ceil(8))
    }

    /// Queues a kernel that loops with `FOR_BLOCKS` over `count` items. A block has a power of two
    /// of whole warps, and at least `threads` threads if a block can.
    pub fn over_blocks(mut self, count: usize, threads: usize) -> Result<()> {
        let threads = threads.clamp(WARP, MAX_THREADS).next_power_of_two();
        // The driver refuses an empty grid.
        let blocks = count.clamp(1, self.gpu.capacity() / threads);
        let function = self.gpu.function(self.name)?;
        let mut bytes = size_of_val(&self.words[..]);
        let tag = |tag: u32| without_provenance_mut::<c_void>(tag as usize);
        let mut arguments = [
            tag(sys::CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT),
            self.words.as_mut_ptr().cast(),
            tag(sys::CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT),
            (&raw mut bytes).cast(),
            tag(sys::CU_LAUNCH_PARAM_END_AS_INT),
        ];
        let (blocks, threads, extra) = (blocks as u32, threads as u32, arguments.as_mut_ptr());
        let stream = self.gpu.stream.bound()?;
        // SAFETY: callers pass what the kernel's signature names, which the stand-in's tests check,
        // and kernels stay within tensors that meet the contract of `Kernels`. The driver copies the
        // arguments now, and tensors are freed later on this same stream.
        unsafe {
            call!(cuLaunchKernel(
                function,
                blocks,
                1,
                1,
                threads,
                1,
                1,
                0,
                stream,
                null_mut(),
                extra
            ))
        }
    }
}

/// A value that a kernel can take.
pub(super) trait Argument {
    fn append_to(self, words: &mut Words);
}

macro_rules! words {
    ($($type:ty: |$value:ident| $word:expr;)*) => {$(
        impl Argument for $type {
            fn append_to(self, words: &mut Words) {
                let $value = self;
                words.push($word);
            }
        }
    )*};
}

words! {
    u64: |x| x;
    i64: |x| x as u64;
    usize: |x| x as u64;
    bool: |x| x.into();
    f64: |x| x.to_bits();
    DType: |dtype| dtype as u64;
    &Tensor: |tensor| tensor.ptr() as u64;
    Option<&Tensor>: |tensor| tensor.map_or(0, |tensor| tensor.ptr() as u64);
}

impl Argument for Scalar {
    fn append_to(self, words: &mut Words) {
        words.extend([self.to_f64().to_bits(), self.to_i64() as u64]);
    }
}

impl<A: Argument, const N: usize> Argument for [A; N] {
    fn append_to(self, words: &mut Words) {
        self.into_iter().for_each(|argument| argument.append_to(words));
    }
}

/// `Walk<N>` of `kernels/common.cu`: where `N` tensors keep each element of one shape.
pub(super) struct Walk<'a, const N: usize> {
    pub shape: &'a [usize],
    pub strides: [&'a [usize]; N],
}

impl<'a, const N: usize> Walk<'a, N> {
    /// The walk over tensors of one shape.
    pub fn of(tensors: [&'a Tensor; N]) -> Self {
        Self { shape: tensors[0].shape(), strides: tensors.map(|tensor| &tensor.strides[..]) }
    }
}

impl<const N: usize> Argument for Walk<'_, N> {
    fn append_to(self, words: &mut Words) {
        // Innermost first. Each dim costs a division, so those that all tensors cross evenly merge.
        let (mut sizes, mut strides, mut dims) =
            ([1; Tensor::MAX_DIMS], [[0; N]; Tensor::MAX_DIMS], 0);
        for (dim, &size) in self.shape.iter().enumerate().rev().filter(|(_, size)| **size != 1) {
            let steps = self.strides.map(|strides| strides[dim]);
            if dims > 0 && steps == strides[dims - 1].map(|step| step * sizes[dims - 1]) {
                sizes[dims - 1] *= size;
            } else {
                (sizes[dims], strides[dims]) = (size, steps);
                dims += 1;
            }
        }
        [sizes.iter().product(), dims.max(1)].append_to(words);
        sizes.append_to(words);
        strides.append_to(words);
    }
}
