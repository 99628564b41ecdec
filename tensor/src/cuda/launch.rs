//! Laying out a kernel's arguments, and queueing it.

use std::ffi::{CStr, c_void};
use std::ptr::{null_mut, without_provenance_mut};

use cudarc::driver::sys;
use smallvec::SmallVec;

use super::Gpu;
use super::driver::call;
use super::modules::Name;
use super::source::File;
use crate::{DType, Result, Scalar, Tensor, ensure};

/// The most threads in a block. `KERNEL` of `kernels/common.cu` promises that as many can run.
pub(super) const MAX_THREADS: usize = 1024;
pub(super) const WARP: usize = 32;
/// `THREADS` of `kernels/tuned/packs.cu`.
pub(super) const TUNED_THREADS: usize = 256;
const MAX_BLOCKS: usize = i32::MAX as usize;
/// A plain grid has at most this many threads for each multiprocessor. Kernels loop over the rest.
const THREADS_PER_MULTIPROCESSOR: usize = 4096;

impl Gpu {
    /// Begins a launch of the kernel `name`, with `dtype` as its `T`.
    pub(super) fn kernel(&self, file: File, dtype: DType, name: &'static CStr) -> Launch<'_> {
        Launch { gpu: self, name: (file, dtype, name), words: Words::new(), shared_bytes: 0 }
    }

    /// How many threads keep this GPU busy.
    pub(super) fn capacity(&self) -> usize {
        self.multiprocessors * THREADS_PER_MULTIPROCESSOR
    }
}

/// Every parameter of every kernel is made of 8-byte words, so none needs padding.
pub(super) type Words = SmallVec<[u64; 96]>;

/// A kernel and its arguments so far.
///
/// Queueing it is unsafe. The arguments must be those of its signature, in order, which the stand-in
/// checks, and the tensors among them as [`Kernels::run`](crate::kernel::Kernels::run) asks.
#[must_use]
pub(super) struct Launch<'a> {
    gpu: &'a Gpu,
    name: Name,
    words: Words,
    shared_bytes: usize,
}

impl Launch<'_> {
    pub fn with(mut self, argument: impl Argument) -> Self {
        argument.append_to(&mut self.words);
        self
    }

    pub fn is_tuned(&self) -> bool {
        self.name.0.is_tuned()
    }

    /// Gives each block this much dynamic shared memory.
    pub fn sharing(self, shared_bytes: usize) -> Self {
        Self { shared_bytes, ..self }
    }

    /// Queues a kernel that loops with `FOR_THREADS` over `count` items.
    pub unsafe fn over_threads(self, count: usize) -> Result<()> {
        let threads = count.next_multiple_of(WARP).clamp(WARP, 256);
        // SAFETY: the kernel loops, so any grid will do.
        unsafe { self.over_blocks(count.div_ceil(threads), threads) }
    }

    /// Queues a kernel that loops with `FOR_BLOCKS` over `count` rows, which have `len` elements.
    pub unsafe fn over_rows(self, count: usize, len: usize) -> Result<()> {
        // A tuned kernel's thread takes two packs at a time.
        let each = if self.is_tuned() { 32 / self.name.1.size() } else { 8 };
        // SAFETY: the kernel loops, so any grid will do.
        unsafe { self.over_blocks(count, len.div_ceil(each)) }
    }

    /// Queues a kernel that loops with `FOR_BLOCKS` over `count` items. A block has a power of two
    /// of whole warps, and at least `threads` threads if a block can.
    pub unsafe fn over_blocks(self, count: usize, threads: usize) -> Result<()> {
        let most = if self.is_tuned() { TUNED_THREADS } else { MAX_THREADS };
        let threads = threads.clamp(WARP, most).next_power_of_two();
        // A tuned kernel leaves it to the GPU to share out the items, so that none ends up idle.
        let most = if self.is_tuned() { MAX_BLOCKS } else { self.gpu.capacity() / threads };
        // SAFETY: the kernel loops, so any grid will do but an empty one, which the driver refuses.
        unsafe { self.queue(count.clamp(1, most), threads) }
    }

    /// Queues a kernel with exactly this grid.
    pub unsafe fn queue(mut self, blocks: usize, threads: usize) -> Result<()> {
        ensure!(
            blocks <= MAX_BLOCKS,
            "the tensors are too large for a GPU: they need {blocks} blocks"
        );
        let function = self.gpu.function(self.name, self.shared_bytes)?;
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
        let stream = self.gpu.target().bound()?;
        // SAFETY: the caller vouches for the arguments. The driver copies them now, and tensors are
        // freed later on this same stream.
        unsafe {
            call!(cuLaunchKernel(
                function,
                blocks,
                1,
                1,
                threads,
                1,
                1,
                self.shared_bytes as u32,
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
