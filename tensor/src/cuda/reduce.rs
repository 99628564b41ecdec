//! Reductions and ranking. The order of a sum depends on the shape alone, so replicas on different
//! GPUs stay equal to the bit.

#![expect(unsafe_op_in_unsafe_fn, reason = "each function passes on what `Kernels::run` asks")]

use super::Gpu;
use super::source::{File, widest};
use crate::{DType, Reduction, Result, Tensor};

/// How many terms a block folds when they are adjacent, and how many a thread folds when not.
const ROW_SEGMENT: usize = 4096;
const COLUMN_SEGMENT: usize = 128;
/// Rows shorter than this are not worth a block each.
const SHORT_ROW: usize = 32;
/// Up to this many entries are picked one pass at a time. For more, the rows are sorted.
const MAX_PICKS: usize = 32;

pub(super) unsafe fn reduce(gpu: &Gpu, out: &Tensor, op: Reduction, x: &Tensor) -> Result<()> {
    if out.dtype.is_float() && !x.dtype.is_float() {
        return reduce(gpu, out, op, &x.to_dtype(DType::F64)?);
    }
    let [outer, n, inner] = [0, 1, 2].map(|dim| x.shape[dim]);
    let by_rows = inner == 1 && n >= SHORT_ROW;
    let (name, segment) =
        if by_rows { (c"fold_rows", ROW_SEGMENT) } else { (c"fold_columns", COLUMN_SEGMENT) };
    let wide = widest(x.dtype);
    let partial = (n > segment)
        .then(|| Tensor::allocate(&[outer, n.div_ceil(segment), inner], wide, x.device()));
    let partial = partial.transpose()?;
    let to = partial.as_ref().unwrap_or(out);
    let launch = gpu
        .kernel(File::Reduce, x.dtype, name)
        .with(to.dtype)
        .with([to, x])
        .with(op as u64)
        .with(op.identity(wide))
        .with([outer, n, inner, segment]);
    if by_rows {
        launch.over_rows(to.numel(), n.min(segment))?
    } else {
        launch.over_threads(to.numel())?
    }
    partial.map_or(Ok(()), |partial| reduce(gpu, out, op, &partial))
}

pub(super) unsafe fn top_k(gpu: &Gpu, indices: &Tensor, x: &Tensor, largest: bool) -> Result<()> {
    let ([rows, len], [_, k]) = (x.rows(), indices.rows());
    let kernel = |name, out| {
        gpu.kernel(File::Reduce, x.dtype, name).with([out, x]).with([rows, len]).with(largest)
    };
    if k <= MAX_PICKS {
        return kernel(c"pick", indices).with(k).over_rows(rows, len);
    }
    // A bitonic sort: each merge compares mirrored places, then places ever closer together.
    let order = Tensor::allocate(x.shape(), DType::I64, x.device())?;
    let exchange = |mask: usize| kernel(c"exchange", &order).with(mask).over_threads(x.numel());
    exchange(0)?;
    for level in 0..len.next_power_of_two().ilog2() {
        exchange((2 << level) - 1)?;
        (0..level).rev().try_for_each(|bit| exchange(1 << bit))?;
    }
    gpu.copy(indices, &order.narrow(x.ndim() - 1, 0, k)?)
}
