//! The launches of flash attention. They say whether they have done the work; if not, it falls to
//! the twins. Only the dtype, the shapes and the scale decide, so replicas take the same way.

#![expect(unsafe_op_in_unsafe_fn, reason = "each function passes on what `Kernels::run` asks")]

use std::borrow::Cow;
use std::ffi::CStr;

use super::Tuned;
use crate::cuda::Gpu;
use crate::cuda::heads::{Heads, Problem};
use crate::cuda::launch::Launch;
use crate::cuda::source::File;
use crate::cuda::tiles::{HEADS, Shape};
use crate::{DType, Result, Tensor};

/// The elements in 16 bytes.
const CHUNK: usize = 8;

/// The kernels for one dtype and width of head.
struct Flash<'a> {
    gpu: &'a Gpu,
    problem: Problem<'a>,
    dtype: DType,
    head: usize,
}

impl<'a> Flash<'a> {
    fn new(
        gpu: &'a Gpu,
        problem: Problem<'a>,
        dtype: DType,
        kernel: fn(usize) -> Tuned,
    ) -> Result<Option<Self>> {
        let scale = problem.how.scale as f32;
        let fits = problem.size.is_multiple_of(CHUNK) && scale.is_normal() && scale > 0.0;
        let Some(head) = HEADS.into_iter().find(|&head| fits && problem.size <= head) else {
            return Ok(None);
        };
        Ok(gpu.trusts(kernel(head), dtype)?.then_some(Self { gpu, problem, dtype, head }))
    }

    fn kernel(&self, name: &'static CStr) -> Launch<'a> {
        self.gpu.kernel(File::TunedAttention(self.head), self.dtype, name).with(self.problem)
    }

    /// A block for each tile of `rows`, for each of `heads` of each batch entry.
    unsafe fn over_tiles(
        &self,
        launch: Launch,
        shape: fn(usize, u32) -> Shape,
        heads: usize,
        rows: usize,
    ) -> Result<()> {
        let shape = shape(self.head, self.gpu.architecture);
        let blocks = self.problem.batch * heads * rows.div_ceil(shape.rows());
        launch.sharing(shape.shared_bytes()).queue(blocks, shape.threads())
    }
}

/// `x`, or a copy of it, with each row on a multiple of 16 bytes.
fn aligned(x: &Tensor) -> Result<Cow<'_, Tensor>> {
    let keeps_it = |dim: usize| x.shape[dim] == 1 || x.strides[dim].is_multiple_of(CHUNK);
    match x.is_aligned() && (0..3).all(keeps_it) {
        true => Ok(Cow::Borrowed(x)),
        false => x.copied(x.dtype).map(Cow::Owned),
    }
}

pub(in crate::cuda) unsafe fn forward(
    gpu: &Gpu,
    problem: Problem,
    [out, lse]: [&Tensor; 2],
    parts: Option<&Tensor>,
    [q, k, v]: [&Tensor; 3],
) -> Result<bool> {
    let kernel = if parts.is_some() { Tuned::Decode } else { Tuned::Attention };
    let Some(flash) = Flash::new(gpu, problem, q.dtype, kernel)? else { return Ok(false) };
    let (q, k, v) = (aligned(q)?, aligned(k)?, aligned(v)?);
    let tensors = [out, &q, &k, &v].map(Heads);
    let Some(parts) = parts else {
        let launch = flash.kernel(c"attend").with(lse).with(tensors);
        return flash
            .over_tiles(launch, Shape::forward, problem.heads, problem.queries)
            .map(|()| true);
    };
    let splits = parts.shape[3];
    let kernel = |name| flash.kernel(name).with(splits).with([parts, lse]);
    let (heads, rows) = (problem.kv_heads * splits, problem.queries * problem.group);
    flash.over_tiles(kernel(c"attend_split").with(tensors), Shape::decode, heads, rows)?;
    if splits > 1 {
        kernel(c"join_splits").with(Heads(out)).queue(lse.numel(), flash.head)?;
    }
    Ok(true)
}

pub(in crate::cuda) unsafe fn backward(
    gpu: &Gpu,
    problem: Problem,
    [dq, dk, dv]: [&Tensor; 3],
    stats: &Tensor,
    [q, k, v]: [&Tensor; 3],
    [out, lse, grad]: [&Tensor; 3],
) -> Result<bool> {
    let Some(flash) = Flash::new(gpu, problem, q.dtype, Tuned::AttentionGrad)? else {
        return Ok(false);
    };
    let (q, k, v, out, grad) =
        (aligned(q)?, aligned(k)?, aligned(v)?, aligned(out)?, aligned(grad)?);
    let launch = flash.kernel(c"attend_query_grad").with(stats);
    let launch = launch.with([dq, &q, &k, &v, &grad, &out].map(Heads)).with(lse);
    flash.over_tiles(launch, Shape::query_grad, problem.heads, problem.queries)?;
    let launch = flash.kernel(c"attend_key_grad").with(stats);
    let launch = launch.with([dk, dv, &q, &k, &v, &grad].map(Heads));
    flash.over_tiles(launch, Shape::key_grad, problem.kv_heads, problem.keys).map(|()| true)
}
