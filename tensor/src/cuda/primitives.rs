//! The kernel and the arguments of each primitive.

use std::ops::Range;

use super::heads::Problem;
use super::launch::Walk;
use super::source::{File, lane};
use super::{Gpu, attention, bad_index, gate, lists, reduce};
use crate::kernels::{AdamWTensors, Kernels, Norm, Operand, Softmax};
use crate::{
    Attention, Binary, DType, Device, Distribution, RandomKey, Reduction, Result, Scalar, Tensor,
    Unary,
};

/// How many tensors one launch of `combine` takes, and how many runs one of `locate`.
const BATCH: usize = 32;

impl Kernels for Gpu {
    fn transfer(&self, out: &Tensor, x: &Tensor) -> Result<()> {
        if out.device() != Device::Cpu {
            return self.copy_bytes(out, x);
        }
        gate::pass()?;
        self.copy_bytes(out, x)?;
        bad_index::report()
    }

    fn copy(&self, out: &Tensor, x: &Tensor) -> Result<()> {
        let launch = if out.dtype != x.dtype {
            self.kernel(File::Elementwise, x.dtype, c"cast").with(out.dtype)
        } else if out.is_contiguous() && x.is_contiguous() {
            return self.copy_bytes(out, x);
        } else {
            self.kernel(File::Elementwise, x.dtype, c"copy")
        };
        launch.with([out, x]).with(Walk::of([out, x])).over_threads(out.numel())
    }

    fn fill(&self, out: &Tensor, value: Scalar) -> Result<()> {
        let value = if out.dtype == DType::Bool { (value.to_f64() != 0.0).into() } else { value };
        let launch = self.kernel(File::Elementwise, out.dtype, c"fill");
        launch.with(out).with(value).with(out.numel()).over_threads(out.numel())
    }

    fn unary(&self, out: &Tensor, op: Unary, x: &Tensor) -> Result<()> {
        let launch = self.kernel(File::Elementwise, x.dtype, c"unary").with(op as u64);
        launch.with([out, x]).with(Walk::of([x])).over_threads(out.numel())
    }

    fn binary(&self, out: &Tensor, op: Binary, a: &Tensor, b: Operand<'_>) -> Result<()> {
        let (op, b, scalar) = match b {
            Operand::Tensor(b) => (op, Some(b), 0.into()),
            // A square is exact, as on the processor, where `pow` is not.
            Operand::Scalar(two) if op == Binary::Pow && two.to_f64() == 2.0 => {
                (Binary::Mul, Some(a), two)
            }
            Operand::Scalar(scalar) => (op, None, scalar),
        };
        self.kernel(File::Elementwise, a.dtype, c"binary")
            .with([op as u64, op.is_comparison().into()])
            .with([Some(out), Some(a), b])
            .with(scalar)
            .with(Walk::of([a, b.unwrap_or(a)]))
            .over_threads(out.numel())
    }

    fn select(&self, out: &Tensor, condition: &Tensor, a: &Tensor, b: &Tensor) -> Result<()> {
        let launch =
            self.kernel(File::Elementwise, out.dtype, c"choose").with([out, condition, a, b]);
        launch.with(Walk::of([condition, a, b])).over_threads(out.numel())
    }

    fn combine(&self, out: &Tensor, op: Reduction, parts: &[&Tensor]) -> Result<()> {
        // Between launches the running result is not rounded.
        let running = (parts.len() > BATCH)
            .then(|| Tensor::empty(out.shape(), lane(out.dtype), out.device()));
        let running = running.transpose()?;
        for (i, batch) in parts.chunks(BATCH).enumerate() {
            let to = running.as_ref().filter(|_| (i + 1) * BATCH < parts.len()).unwrap_or(out);
            self.kernel(File::Elementwise, out.dtype, c"combine")
                .with(op as u64)
                .with(to.dtype)
                .with([Some(to), running.as_ref().filter(|_| i > 0)])
                .with(std::array::from_fn::<_, BATCH, _>(|part| batch.get(part).copied()))
                .with([batch.len(), out.numel()])
                .over_threads(out.numel())?;
        }
        Ok(())
    }

    fn reduce(&self, out: &Tensor, op: Reduction, x: &Tensor) -> Result<()> {
        reduce::reduce(self, out, op, x)
    }

    fn sum_of_squares(&self, out: &Tensor, parts: &[Tensor]) -> Result<()> {
        lists::sum_of_squares(self, out, parts)
    }

    fn cumsum(&self, out: &Tensor, x: &Tensor, reverse: bool) -> Result<()> {
        let [rows, len] = x.rows();
        let launch = self.kernel(File::Reduce, x.dtype, c"cumsum").with([out, x]);
        launch.with([rows, len]).with(reverse).over_rows(rows, len.min(2048))
    }

    fn top_k(&self, indices: &Tensor, x: &Tensor, largest: bool) -> Result<()> {
        reduce::top_k(self, indices, x, largest)
    }

    fn locate(
        &self,
        out: &Tensor,
        ids: &Tensor,
        held: &[Range<usize>],
        size: usize,
        ignore: Option<i64>,
    ) -> Result<()> {
        let (flag, mut position) = (bad_index::flag(self)?, 0);
        for first in (0..held.len().max(1)).step_by(BATCH) {
            let runs: [_; BATCH] = std::array::from_fn(|i| {
                let run = held.get(first + i).unwrap_or(&(0..0));
                position += run.len();
                [run.start, run.len(), position - run.len()]
            });
            self.kernel(File::Index, DType::I64, c"locate")
                .with([out, ids])
                .with([out.numel(), size])
                .with(ignore.is_some())
                .with(ignore.unwrap_or(0))
                .with(runs)
                .with(BATCH.min(held.len() - first))
                .with(first == 0)
                .with(flag)
                .over_threads(out.numel())?;
        }
        Ok(())
    }

    fn gather(&self, out: &Tensor, x: &Tensor, dim: usize, ids: &Tensor) -> Result<()> {
        let mut first_entries = x.strides.clone();
        first_entries[dim] = 0;
        self.kernel(File::Index, x.dtype, c"gather")
            .with([out, x, ids])
            .with(Walk { shape: out.shape(), strides: [&first_entries, &ids.strides] })
            .with([x.shape[dim], x.strides[dim]])
            .with(bad_index::flag(self)?)
            .over_threads(out.numel())
    }

    fn scatter(&self, out: &Tensor, dim: usize, ids: &Tensor, src: &Tensor) -> Result<()> {
        let mut first_entries = out.strides.clone();
        first_entries[dim] = 0;
        self.kernel(File::Index, out.dtype, c"scatter")
            .with([out, ids, src])
            .with(Walk {
                shape: src.shape(),
                strides: [&first_entries, &ids.strides, &src.strides],
            })
            .with([out.shape[dim], out.strides[dim]])
            .with(bad_index::flag(self)?)
            .over_threads(src.numel())
    }

    fn scatter_add(&self, out: &Tensor, dim: usize, ids: &Tensor, src: &Tensor) -> Result<()> {
        let (mut shape, count) = (src.shape.clone(), src.shape[dim]);
        shape[dim] = 1;
        let (lines, size) = (src.numel() / count, out.shape[dim]);
        let shares = (self.capacity() / 2 / lines).min(size).min(count).next_power_of_two();
        self.kernel(File::Index, src.dtype, c"scatter_add")
            .with([out, ids, src])
            .with(Walk { shape: &shape, strides: [&out.strides, &ids.strides, &src.strides] })
            .with([out, ids, src].map(|tensor| tensor.strides[dim]))
            .with([count, size, shares])
            .with(bad_index::flag(self)?)
            .over_threads(lines * shares)
    }

    fn matmul(&self, out: &Tensor, a: &Tensor, b: &Tensor) -> Result<()> {
        self.multiply(&out.reshape(&[a.shape[0], a.shape[1], b.shape[2]])?, a, b)
    }

    fn softmax(&self, out: &Tensor, kind: Softmax, x: &Tensor) -> Result<()> {
        let [rows, len] = x.rows();
        let launch = match kind {
            Softmax::LogSumExp => self.kernel(File::Rows, x.dtype, c"logsumexp"),
            _ => self.kernel(File::Rows, x.dtype, c"softmax").with(kind == Softmax::Log),
        };
        launch.with([out, x]).with([rows, len]).over_rows(rows, len)
    }

    fn cross_entropy_grad(
        &self,
        out: &Tensor,
        operands: [&Tensor; 4],
        on_target: f64,
        everywhere: f64,
    ) -> Result<()> {
        let launch =
            self.kernel(File::Rows, out.dtype, c"cross_entropy_grad").with(out).with(operands);
        launch.with(out.rows()).with([on_target, everywhere]).over_threads(out.numel())
    }

    fn norm(&self, out: &Tensor, x: &Tensor, norm: Norm<'_>, bias: Option<&Tensor>) -> Result<()> {
        let [rows, len] = x.rows();
        let launch =
            self.kernel(File::Rows, x.dtype, c"normalize").with([out, x, norm.weight]).with(bias);
        launch.with([rows, len]).with(norm.eps).with(norm.center).over_rows(rows, len)
    }

    fn norm_backward(
        &self,
        [dx, dweight]: [&Tensor; 2],
        x: &Tensor,
        norm: Norm<'_>,
        grad: &Tensor,
    ) -> Result<()> {
        /// The weight's gradient is first summed over this many rows at a time.
        const SEGMENT: usize = 64;
        let ([rows, len], wide) = (x.rows(), x.dtype.accumulator());
        let moments = Tensor::empty(&[rows, 2], wide, x.device())?;
        self.kernel(File::Rows, x.dtype, c"normalize_grad")
            .with([dx, &moments, x, norm.weight, grad])
            .with([rows, len])
            .with(norm.eps)
            .with(norm.center)
            .over_rows(rows, len)?;
        let partial = Tensor::empty(&[1, rows.div_ceil(SEGMENT), len], wide, x.device())?;
        self.kernel(File::Rows, x.dtype, c"normalize_weight_grad")
            .with([&partial, &moments, x, grad])
            .with([rows, len, SEGMENT])
            .over_threads(partial.numel())?;
        self.reduce(dweight, Reduction::Sum, &partial)
    }

    fn rope(&self, out: &Tensor, x: &Tensor, tables: [&Tensor; 2], inverse: bool) -> Result<()> {
        // The first halves of the rows, in the order in which the result has them.
        let (order, half) = (out.dims_outermost_first(), tables[0].shape[1]);
        let halves = |x: &Tensor| x.narrow(x.ndim() - 1, 0, half);
        let angles = tables[0].expand(halves(x)?.shape())?;
        let [to, from, angles] = [halves(out)?, halves(x)?, angles].map(|x| x.permute(&order));
        self.kernel(File::Rows, x.dtype, c"rope")
            .with([out, x])
            .with(tables)
            .with(Walk::of([&to?, &from?, &angles?]))
            .with(half)
            .with(inverse)
            .over_threads(out.numel() / 2)
    }

    fn attention(
        &self,
        out: [&Tensor; 2],
        _: Option<&Tensor>,
        qkv: [&Tensor; 3],
        how: &Attention,
    ) -> Result<()> {
        attention::forward(self, Problem::new(qkv[0], qkv[1], how)?, out, qkv)
    }

    fn attention_backward(
        &self,
        grads: [&Tensor; 3],
        stats: Option<&Tensor>,
        qkv: [&Tensor; 3],
        forward: [&Tensor; 3],
        how: &Attention,
    ) -> Result<()> {
        attention::backward(self, Problem::new(qkv[0], qkv[1], how)?, grads, stats, qkv, forward)
    }

    fn random(
        &self,
        out: &Tensor,
        distribution: Distribution,
        key: RandomKey,
        offsets: &[Vec<u64>],
    ) -> Result<()> {
        // The lists of offsets go to the device end to end, after their lengths.
        let lengths = offsets.iter().map(|list| list.len() as u64);
        let table: Vec<i64> =
            lengths.chain(offsets.iter().flatten().copied()).map(u64::cast_signed).collect();
        let table = Tensor::from_slice(&table, &[table.len()])?.to_device(out.device())?;
        let (start, spread) = distribution.start_and_spread();
        self.kernel(File::Random, out.dtype, c"draw")
            .with([out, &table])
            .with([out.numel(), offsets.len(), table.numel()])
            .with([key.seed, key.stream])
            .with(matches!(distribution, Distribution::Normal { .. }))
            .with([start, spread, distribution.ceiling(out.dtype)])
            .over_threads(out.numel())
    }

    fn sample(&self, out: [&Tensor; 2], logits: &Tensor, settings: &Tensor) -> Result<()> {
        let [rows, len] = logits.rows();
        let launch = self.kernel(File::Random, logits.dtype, c"sample").with(out);
        launch.with([logits, settings]).with([rows, len]).over_rows(rows, len)
    }

    fn adamw(&self, updates: &[AdamWTensors<'_>], factors: &Tensor) -> Result<()> {
        lists::adamw(self, updates, factors)
    }
}

impl Tensor {
    /// The number of rows along the last dim, and their length.
    pub(super) fn rows(&self) -> [usize; 2] {
        let len = self.shape[self.ndim() - 1];
        [self.numel() / len, len]
    }
}
