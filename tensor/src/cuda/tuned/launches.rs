//! The launches of the tuned kernels that wait on memory. Those that give a `bool` say whether they
//! have done the work; if not, it falls to the twin.

#![expect(unsafe_op_in_unsafe_fn, reason = "each function passes on what `Kernels::run` asks")]

use super::Tuned;
use crate::cuda::Gpu;
use crate::cuda::bad_index::with_flag;
use crate::cuda::launch::{Launch, MAX_THREADS, TUNED_THREADS, WARP};
use crate::cuda::walk::{PACK_BYTES, Transposition, Walk};
use crate::kernel::Norm;
use crate::{DType, Result, Tensor};

/// `MIXED` of `kernels/tuned/packs.cu`.
const MIXED: usize = 4;

/// How many elements make a pack.
pub(in crate::cuda) fn width(dtype: DType) -> usize {
    PACK_BYTES / dtype.size()
}

/// A kernel that goes along a walk, which the tuned one does in packs.
pub(in crate::cuda) struct Walker<'a, const N: usize> {
    launch: Launch<'a>,
    walk: Walk<N>,
    /// How many packs a thread of the tuned kernel takes.
    depth: usize,
}

impl<'a, const N: usize> Walker<'a, N> {
    /// `kernel`, if it `fits` and the walk has whole packs, or else its twin.
    pub fn new(
        gpu: &'a Gpu,
        kernel: Tuned,
        dtype: DType,
        walk: Walk<N>,
        fits: bool,
    ) -> Result<Self> {
        let (width, depth) = match kernel {
            Tuned::Cast => (MIXED, 4),
            Tuned::Rope => (width(dtype), 1),
            _ => (width(dtype), 2),
        };
        let packs = walk.in_packs(width).filter(|_| fits);
        let launch = gpu.twin(kernel, dtype, packs.is_some())?;
        Ok(Self { walk: packs.filter(|_| launch.is_tuned()).unwrap_or(walk), launch, depth })
    }

    /// Queues it with the arguments that `arguments` adds, of which the walk is one.
    pub unsafe fn run(
        self,
        arguments: impl FnOnce(Launch<'a>, &Walk<N>) -> Launch<'a>,
    ) -> Result<()> {
        let (launch, count) = (arguments(self.launch, &self.walk), self.walk.count());
        match launch.is_tuned() {
            true => launch.queue(count.div_ceil(TUNED_THREADS * self.depth), TUNED_THREADS),
            false => launch.over_threads(count),
        }
    }
}

fn tuned(gpu: &Gpu, kernel: Tuned, dtype: DType) -> Result<Option<Launch<'_>>> {
    Ok(gpu.trusts(kernel, dtype)?.then(|| gpu.kernel(kernel.file(), dtype, kernel.name())))
}

pub(in crate::cuda) unsafe fn transpose(
    gpu: &Gpu,
    out: &Tensor,
    x: &Tensor,
    walk: &Walk<2>,
) -> Result<bool> {
    const TILE: usize = 64;
    let Some(Transposition { matrices, shape, strides }) = walk.as_transposition(width(x.dtype))
    else {
        return Ok(false);
    };
    let Some(launch) = tuned(gpu, Tuned::Transpose, x.dtype)? else { return Ok(false) };
    let tiles = matrices.count() * shape[0].div_ceil(TILE) * shape[1].div_ceil(TILE);
    launch.with([out, x]).with(&matrices).with([shape, strides]).queue(tiles, TUNED_THREADS)?;
    Ok(true)
}

/// Takes the `scatter_add` that is an embedding's gradient.
pub(in crate::cuda) unsafe fn index_add(
    gpu: &Gpu,
    out: &Tensor,
    dim: usize,
    ids: &Tensor,
    src: &Tensor,
) -> Result<bool> {
    const MOST_THREADS: usize = 512;
    /// Every block reads all ids.
    const MOST_BLOCKS: usize = 512;
    let &[count, len] = src.shape() else { return Ok(false) };
    let names_rows = dim == 0 && ids.strides[1] == 0 && (count == 1 || ids.strides[0] == 1);
    let has_packs = src.is_contiguous() && src.is_aligned() && len.is_multiple_of(MIXED);
    if !(names_rows && has_packs) {
        return Ok(false);
    }
    let Some(launch) = tuned(gpu, Tuned::IndexAdd, src.dtype)? else { return Ok(false) };
    let threads = (len / MIXED).next_power_of_two().clamp(WARP, MOST_THREADS);
    let launch = launch.with([out, ids, src]).with([count, len, out.shape[0]]);
    let blocks = count.div_ceil(8).min(MOST_BLOCKS);
    with_flag(gpu, ids, |flag| launch.with(flag).queue(blocks, threads))?;
    Ok(true)
}

pub(in crate::cuda) unsafe fn norm_backward(
    gpu: &Gpu,
    [dx, dweight]: [&Tensor; 2],
    [x, weight, grad]: [&Tensor; 3],
    norm: Norm,
) -> Result<bool> {
    /// About as many as a large card runs at once. The same on all, so that sums are too.
    const ALL_THREADS: usize = 128 * 1024;
    /// The least rows to a block, which keeps its share of the weight's gradient small beside them.
    const LEAST_ROWS: usize = 8;
    const STRIP: usize = 32;
    let ([rows, len], width) = (x.rows(), width(x.dtype));
    if !len.is_multiple_of(width) || len / width > MAX_THREADS {
        return Ok(false);
    }
    let Some(launch) = tuned(gpu, Tuned::NormGrad, x.dtype)? else { return Ok(false) };
    let threads = (len / width).next_multiple_of(WARP);
    let blocks = rows.div_ceil(LEAST_ROWS).min(ALL_THREADS / threads);
    let partial = Tensor::allocate(&[blocks, len], DType::F32, x.device())?;
    let launch = launch.with([dx, &partial, x, weight, grad]).with([rows, len]);
    launch.with(norm.eps).with(norm.center).queue(blocks, threads)?;
    let threads = (blocks * STRIP / MIXED).next_multiple_of(WARP).min(MAX_THREADS);
    gpu.kernel(Tuned::NormGrad.file(), x.dtype, c"normalize_weight_grad")
        .with([dweight, &partial])
        .with([blocks, len])
        .queue(len.div_ceil(STRIP), threads)?;
    Ok(true)
}
