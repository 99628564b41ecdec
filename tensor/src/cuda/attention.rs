//! The launches of `kernels/attention.cu`, which serves every float and every size of head.

#![expect(unsafe_op_in_unsafe_fn, reason = "each function passes on what `Kernels::run` asks")]

use std::ffi::CStr;

use super::Gpu;
use super::heads::{Heads, Problem};
use super::launch::Launch;
use super::source::File;
use crate::{DType, Result, Tensor};

/// The most queries, and the largest head, that `attend_few` takes. It has as many threads at most.
const FEW_QUERIES: usize = 4;
const FEW_THREADS: usize = 512;
/// What the other kernels' blocks are made of.
const THREADS: usize = 256;
const TILE_BYTES: usize = 256;
const PANEL: usize = 128;

fn kernel<'a>(gpu: &'a Gpu, dtype: DType, name: &'static CStr, problem: Problem) -> Launch<'a> {
    gpu.kernel(File::Attention, dtype, name).with(problem)
}

/// A block for each panel of each tile of the rows of `result`.
unsafe fn over_tiles(launch: Launch, result: &Tensor) -> Result<()> {
    let [batch, heads, rows, size] = [0, 1, 2, 3].map(|dim| result.shape[dim]);
    let tiles = rows.div_ceil(TILE_BYTES / result.dtype.accumulator().size());
    launch.over_blocks(batch * heads * tiles * size.div_ceil(PANEL), THREADS)
}

pub(super) unsafe fn forward(
    gpu: &Gpu,
    problem: Problem,
    [out, lse]: [&Tensor; 2],
    [q, k, v]: [&Tensor; 3],
) -> Result<()> {
    let launch =
        |name| kernel(gpu, q.dtype, name, problem).with(lse).with([out, q, k, v].map(Heads));
    if problem.queries <= FEW_QUERIES && problem.size <= FEW_THREADS {
        let threads = problem.keys.clamp(problem.size, FEW_THREADS);
        return launch(c"attend_few").over_blocks(lse.numel(), threads);
    }
    over_tiles(launch(c"attend"), out)
}

pub(super) unsafe fn backward(
    gpu: &Gpu,
    problem: Problem,
    [dq, dk, dv]: [&Tensor; 3],
    stats: &Tensor,
    [q, k, v]: [&Tensor; 3],
    [out, lse, grad]: [&Tensor; 3],
) -> Result<()> {
    let launch = |name| kernel(gpu, q.dtype, name, problem).with(stats);
    let of_queries = launch(c"attend_query_grad").with([dq, q, k, v, grad, out].map(Heads));
    over_tiles(of_queries.with(lse), dq)?;
    over_tiles(launch(c"attend_key_grad").with([dk, dv, q, k, v, grad].map(Heads)), dk)
}
