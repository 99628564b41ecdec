//! The kernel and the arguments of each primitive.

#![expect(unsafe_op_in_unsafe_fn, reason = "each function passes on what `Kernels::run` asks")]

use super::bad_index::{self, with_flag};
use super::heads::Problem;
use super::launch::WARP;
use super::source::{File, is_tuned_binary, is_tuned_unary, lane};
use super::tuned::launches::{self, Walker};
use super::tuned::{self, Tuned};
use super::walk::Walk;
use super::{Gpu, attention, chain, lists, reduce};
use crate::custom::CustomCall;
use crate::kernel::{Attention, Kernel, Kernels, Locate, MOST_SIBLINGS, Norm, Softmax, groups};
use crate::random::Draw;
use crate::{Binary, DType, Device, Distribution, Reduction, Result, Scalar, Tensor, Unary};

/// How many tensors one launch of `combine` takes, and how many runs one of `locate`.
const BATCH: usize = 32;

/// A shorter row has too few packs for a tuned kernel to gain anything.
const LONG_ROW: usize = 32;

impl Kernels for Gpu {
    unsafe fn run(&self, kernel: &Kernel, writes: &[&Tensor], reads: &[&Tensor]) -> Result<()> {
        match (kernel, writes, reads) {
            (Kernel::Transfer, [out], [x]) => self.transfer(out, x),
            (Kernel::Copy, [out], [x]) => self.copy(out, x),
            (&Kernel::Fill(value), [out], []) => self.fill(out, value),
            (&Kernel::Unary(op), [out], [x]) => self.unary(out, op, x),
            (&Kernel::Binary(op, scalar), [out], [a @ b] | [a, b]) => {
                self.binary(out, op, [a, b], scalar)
            }
            (Kernel::Select, [out], [condition, a, b]) => self.select(out, condition, a, b),
            (Kernel::Chain(how), _, _) => chain::run(self, how, writes, reads),
            (&Kernel::Combine(op), [out], parts) => self.combine(out, op, parts),
            (&Kernel::Reduce(op), [out], [x]) => reduce::reduce(self, out, op, x),
            (Kernel::SumOfSquares, [out], parts) => lists::sum_of_squares(self, out, parts),
            (&Kernel::CumSum { reverse }, [out], [x]) => self.cumsum(out, x, reverse),
            (&Kernel::TopK { largest }, [indices], [x]) => reduce::top_k(self, indices, x, largest),
            (Kernel::Locate(how), [out], [ids]) => self.locate(out, ids, how),
            (&Kernel::Gather { dim }, [out], [table, ids]) => self.gather(out, table, dim, ids),
            (&Kernel::Scatter { dim }, [table], [ids, src]) => self.scatter(table, dim, ids, src),
            (&Kernel::Scatter { dim }, &[first, second], &[ids, a, b]) => {
                self.scatter_pair([first, second], dim, ids, [a, b])
            }
            (&Kernel::ScatterAdd { dim }, [table], [ids, src]) => {
                self.scatter_add(table, dim, ids, src)
            }
            (Kernel::MatMul, [out], [a, b]) => {
                self.multiply(&out.reshape(&[a.shape[0], a.shape[1], b.shape[2]])?, a, b)
            }
            (Kernel::SiblingMatMul, _, [a, all @ ..]) => self.sibling_products(writes, a, all),
            (Kernel::GroupedMatMul(counts), [out], [a, b]) => {
                if out.ndim() == 3 && counts.contains(&0) {
                    self.fill(out, 0.into())?;
                }
                self.multiply_groups(&groups(counts, [out, a, b])?)
            }
            (&Kernel::Softmax(kind), [out], [x]) => self.softmax(out, kind, x),
            (&Kernel::CrossEntropyGrad { on_target, everywhere }, [out], &[a, b, c, d]) => {
                self.cross_entropy_grad(out, [a, b, c, d], on_target, everywhere)
            }
            (&Kernel::Norm(how), [out], [x, weight, bias @ ..]) => {
                self.norm(out, [x, weight], bias.first().copied(), None, how)
            }
            (&Kernel::AddNorm(how), [out, sum], [x, residual, weight, bias @ ..]) => {
                self.norm(out, [x, weight], bias.first().copied(), Some([sum, residual]), how)
            }
            (&Kernel::NormBackward(how), [dx, dweight], [x, weight, grad]) => {
                self.norm_backward([dx, dweight], [x, weight, grad], how)
            }
            (&Kernel::Rope { inverse }, [out], [x, cos, sin]) => {
                self.rope(out, x, [cos, sin], inverse)
            }
            (&Kernel::Rope { inverse }, &[first, second], &[a, b, cos, sin]) => {
                self.rope_pair([first, second], [a, b], [cos, sin], inverse)
            }
            (Kernel::Attention(how), [out, lse, parts @ ..], [q, k, v, bounds @ ..]) => {
                let how = how.with(bounds.iter().copied());
                self.attention([out, lse], parts.first().copied(), [q, k, v], &how)
            }
            (
                Kernel::AttentionBackward(how),
                [dq, dk, dv, stats],
                [q, k, v, out, lse, grad, bounds @ ..],
            ) => {
                let how = how.with(bounds.iter().copied());
                self.attention_backward([dq, dk, dv], stats, [q, k, v], [out, lse, grad], &how)
            }
            (Kernel::Random(draw), [out], [streams, table @ ..]) => {
                self.random(out, draw, streams, table.first().copied())
            }
            (Kernel::Sample, [tokens, logprobs], [logits, settings]) => {
                self.sample([tokens, logprobs], logits, settings)
            }
            (Kernel::AdamW { .. }, _, [factors, grads @ ..]) => {
                lists::adamw(self, writes, grads, factors)
            }
            (Kernel::Custom(call), [out], _) => self.custom(call, out, reads),
            _ => unreachable!("the contract has no such call of {kernel:?}"),
        }
    }
}

impl Gpu {
    unsafe fn transfer(&self, out: &Tensor, x: &Tensor) -> Result<()> {
        if out.device() != Device::Cpu {
            return self.copy_bytes(out, x);
        }
        x.storage.wait_until_checked()?;
        self.copy_bytes(out, x)?;
        bad_index::report(x)
    }

    unsafe fn custom(&self, call: &CustomCall, out: &Tensor, inputs: &[&Tensor]) -> Result<()> {
        let (name, [blocks, threads]) = (call.name(), call.grid(out));
        let file = File::Custom { name, source: call.cuda_source()? };
        let mut launch = self.kernel(file, inputs[0].dtype, c"").with(out);
        launch = inputs.iter().fold(launch, |launch, &input| launch.with(input));
        launch = call.sizes().iter().fold(launch, |launch, &size| launch.with(size));
        launch = call.numbers().iter().fold(launch, |launch, &number| launch.with(number));
        launch.queue(blocks, threads).map_err(|error| error.about(name))
    }

    pub(super) unsafe fn copy(&self, out: &Tensor, x: &Tensor) -> Result<()> {
        let walk = Walk::of([out, x]);
        if out.dtype != x.dtype {
            let fits = File::TunedElementwise.takes(out.dtype);
            return Walker::new(self, Tuned::Cast, x.dtype, walk, fits)?
                .run(|launch, walk| launch.with(out.dtype).with([out, x]).with(walk));
        }
        if out.is_contiguous() && x.is_contiguous() {
            return self.copy_bytes(out, x);
        }
        if launches::transpose(self, out, x, &walk)? {
            return Ok(());
        }
        Walker::new(self, Tuned::Copy, x.dtype, walk, true)?
            .run(|launch, walk| launch.with([out, x]).with(walk))
    }

    unsafe fn fill(&self, out: &Tensor, value: Scalar) -> Result<()> {
        let value = if out.dtype == DType::Bool { (value.to_f64() != 0.0).into() } else { value };
        Walker::new(self, Tuned::Fill, out.dtype, Walk::of([out]), true)?
            .run(|launch, walk| launch.with(out).with(value).with(walk))
    }

    unsafe fn unary(&self, out: &Tensor, op: Unary, x: &Tensor) -> Result<()> {
        Walker::new(self, Tuned::Unary, x.dtype, Walk::of([x]), is_tuned_unary(op))?
            .run(|launch, walk| launch.with(op as u64).with([out, x]).with(walk))
    }

    /// A `scalar` takes the place of `b`.
    unsafe fn binary(
        &self,
        out: &Tensor,
        op: Binary,
        [a, b]: [&Tensor; 2],
        scalar: Option<Scalar>,
    ) -> Result<()> {
        let (op, b, scalar) = match scalar {
            None => (op, Some(b), 0.into()),
            // A square is exact, as on the processor, where `pow` is not.
            Some(two) if op == Binary::Pow && two.to_f64() == 2.0 => (Binary::Mul, Some(a), two),
            Some(scalar) => (op, None, scalar),
        };
        let walk = Walk::of([a, b.unwrap_or(a)]);
        Walker::new(self, Tuned::Binary, a.dtype, walk, is_tuned_binary(op))?.run(|launch, walk| {
            let launch = launch.with([op as u64, op.is_comparison().into()]);
            launch.with([Some(out), Some(a), b]).with(scalar).with(walk)
        })
    }

    unsafe fn select(
        &self,
        out: &Tensor,
        condition: &Tensor,
        a: &Tensor,
        b: &Tensor,
    ) -> Result<()> {
        let launch =
            self.kernel(File::Elementwise, out.dtype, c"choose").with([out, condition, a, b]);
        launch.with(&Walk::of([condition, a, b])).over_threads(out.numel())
    }

    unsafe fn combine(&self, out: &Tensor, op: Reduction, parts: &[&Tensor]) -> Result<()> {
        // Between launches the running result is not rounded.
        let running = (parts.len() > BATCH)
            .then(|| Tensor::allocate(out.shape(), lane(out.dtype), out.device()));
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

    unsafe fn cumsum(&self, out: &Tensor, x: &Tensor, reverse: bool) -> Result<()> {
        let [rows, len] = x.rows();
        let launch = self.kernel(File::Reduce, x.dtype, c"cumsum").with([out, x]);
        launch.with([rows, len]).with(reverse).over_rows(rows, len.min(2048))
    }

    unsafe fn locate(&self, out: &Tensor, ids: &Tensor, how: &Locate) -> Result<()> {
        let Locate { ref held, size, ignore } = *how;
        let mut position = 0;
        for first in (0..held.len().max(1)).step_by(BATCH) {
            let runs: [_; BATCH] = std::array::from_fn(|i| {
                let run = held.get(first + i).unwrap_or(&(0..0));
                position += run.len();
                [run.start, run.len(), position - run.len()]
            });
            let launch = self
                .kernel(File::Index, DType::I64, c"locate")
                .with([out, ids])
                .with([out.numel(), size])
                .with(ignore.is_some())
                .with(ignore.unwrap_or(0))
                .with(runs)
                .with(BATCH.min(held.len() - first))
                .with(first == 0);
            with_flag(self, ids, |flag| launch.with(flag).over_threads(out.numel()))?;
        }
        Ok(())
    }

    unsafe fn gather(&self, out: &Tensor, x: &Tensor, dim: usize, ids: &Tensor) -> Result<()> {
        let walk = Walk::of([&first_entries(x, dim, ids), ids]);
        let fits = names_rows(x, dim, &walk);
        let walker = Walker::new(self, Tuned::Gather, x.dtype, walk, fits)?;
        let entries = [x.shape[dim], x.strides[dim]];
        with_flag(self, ids, |flag| {
            walker
                .run(|launch, walk| launch.with([out, x, ids]).with(walk).with(entries).with(flag))
        })
    }

    unsafe fn scatter(&self, out: &Tensor, dim: usize, ids: &Tensor, src: &Tensor) -> Result<()> {
        let walk = Walk::of([&first_entries(out, dim, ids), ids, src]);
        let fits = names_rows(out, dim, &walk);
        let walker = Walker::new(self, Tuned::Scatter, out.dtype, walk, fits)?;
        let entries = [out.shape[dim], out.strides[dim]];
        with_flag(self, ids, |flag| {
            walker.run(|launch, walk| {
                launch.with([out, ids, src]).with(walk).with(entries).with(flag)
            })
        })
    }

    unsafe fn scatter_pair(
        &self,
        tables: [&Tensor; 2],
        dim: usize,
        ids: &Tensor,
        sources: [&Tensor; 2],
    ) -> Result<()> {
        let mut launch = self.kernel(File::Index, sources[0].dtype, c"scatter_pair");
        for (table, src) in tables.into_iter().zip(sources) {
            let walk = Walk::of([&first_entries(table, dim, ids), ids, src]);
            launch =
                launch.with([table, src]).with(&walk).with([table.shape[dim], table.strides[dim]]);
        }
        with_flag(self, ids, |flag| launch.with(ids).with(flag).over_threads(ids.numel()))
    }

    unsafe fn sibling_products(
        &self,
        results: &[&Tensor],
        a: &Tensor,
        all: &[&Tensor],
    ) -> Result<()> {
        let mut launch =
            self.kernel(File::Rows, a.dtype, c"sibling_products").with(results[0].dtype);
        for at in 0..MOST_SIBLINGS {
            let (out, b) = (results.get(at).copied(), all.get(at).copied());
            launch = launch.with([out, b]).with(b.map_or(0, |b| b.shape[2]));
        }
        let columns = all.iter().map(|b| b.shape[2]).sum();
        launch.with(a).with([a.shape[1], a.shape[2], columns]).over_threads(columns * WARP)
    }

    unsafe fn scatter_add(
        &self,
        out: &Tensor,
        dim: usize,
        ids: &Tensor,
        src: &Tensor,
    ) -> Result<()> {
        if launches::index_add(self, out, dim, ids, src)? {
            return Ok(());
        }
        let (count, size) = (src.shape[dim], out.shape[dim]);
        let (first_ids, first_terms) = (ids.narrow(dim, 0, 1)?, src.narrow(dim, 0, 1)?);
        let lines = Walk::of([&first_entries(out, dim, &first_ids), &first_ids, &first_terms]);
        let shares = (self.capacity() / 2 / lines.count()).min(size).min(count).next_power_of_two();
        let launch = self
            .kernel(File::Index, src.dtype, c"scatter_add")
            .with([out, ids, src])
            .with(&lines)
            .with([out, ids, src].map(|tensor| tensor.strides[dim]))
            .with([count, size, shares]);
        with_flag(self, ids, |flag| launch.with(flag).over_threads(lines.count() * shares))
    }

    unsafe fn softmax(&self, out: &Tensor, kind: Softmax, x: &Tensor) -> Result<()> {
        let [rows, len] = x.rows();
        let launch = match kind {
            Softmax::LogSumExp => self.twin(Tuned::LogSumExp, x.dtype, len >= LONG_ROW)?,
            _ => self.twin(Tuned::Softmax, x.dtype, len >= LONG_ROW)?.with(kind == Softmax::Log),
        };
        launch.with([out, x]).with([rows, len]).over_rows(rows, len)
    }

    unsafe fn cross_entropy_grad(
        &self,
        out: &Tensor,
        operands: [&Tensor; 4],
        on_target: f64,
        everywhere: f64,
    ) -> Result<()> {
        /// How many elements of a row a block of the tuned kernel takes.
        const SEGMENT: usize = 8192;
        let [rows, len] = out.rows();
        let launch = self.twin(Tuned::CrossEntropyGrad, out.dtype, len >= LONG_ROW)?;
        let launch =
            launch.with(out).with(operands).with([rows, len]).with([on_target, everywhere]);
        match launch.is_tuned() {
            true => launch.with(SEGMENT).over_rows(rows * len.div_ceil(SEGMENT), len),
            false => launch.over_threads(out.numel()),
        }
    }

    unsafe fn norm(
        &self,
        out: &Tensor,
        [x, weight]: [&Tensor; 2],
        bias: Option<&Tensor>,
        added: Option<[&Tensor; 2]>,
        norm: Norm,
    ) -> Result<()> {
        let [rows, len] = x.rows();
        let launch =
            self.twin(Tuned::Norm, x.dtype, len >= LONG_ROW)?.with([out, x, weight]).with(bias);
        let launch = launch.with(added.map_or([None; 2], |both| both.map(Some)));
        launch.with([rows, len]).with(norm.eps).with(norm.center).over_rows(rows, len)
    }

    unsafe fn norm_backward(
        &self,
        [dx, dweight]: [&Tensor; 2],
        [x, weight, grad]: [&Tensor; 3],
        norm: Norm,
    ) -> Result<()> {
        /// The weight's gradient is first summed over this many rows at a time.
        const SEGMENT: usize = 64;
        if launches::norm_backward(self, [dx, dweight], [x, weight, grad], norm)? {
            return Ok(());
        }
        let ([rows, len], wide) = (x.rows(), x.dtype.accumulator());
        let moments = Tensor::allocate(&[rows, 2], wide, x.device())?;
        self.kernel(File::Rows, x.dtype, c"normalize_grad")
            .with([dx, &moments, x, weight, grad])
            .with([rows, len])
            .with(norm.eps)
            .with(norm.center)
            .over_rows(rows, len)?;
        let partial = Tensor::allocate(&[1, rows.div_ceil(SEGMENT), len], wide, x.device())?;
        self.kernel(File::Rows, x.dtype, c"normalize_weight_grad")
            .with([&partial, &moments, x, grad])
            .with([rows, len, SEGMENT])
            .over_threads(partial.numel())?;
        reduce::reduce(self, dweight, Reduction::Sum, &partial)
    }

    unsafe fn rope(
        &self,
        out: &Tensor,
        x: &Tensor,
        tables: [&Tensor; 2],
        inverse: bool,
    ) -> Result<()> {
        let (walk, half) = (rope_walk(out, x, tables[0])?, tables[0].shape[1]);
        let fits = walk.innermost() == [1; 3]
            && half.is_multiple_of(launches::width(x.dtype))
            && tables[1].is_aligned();
        Walker::new(self, Tuned::Rope, x.dtype, walk, fits)?.run(|launch, walk| {
            launch.with([out, x]).with(tables).with(walk).with(half).with(inverse)
        })
    }

    unsafe fn rope_pair(
        &self,
        results: [&Tensor; 2],
        all: [&Tensor; 2],
        tables: [&Tensor; 2],
        inverse: bool,
    ) -> Result<()> {
        let mut launch = self.kernel(File::Rows, all[0].dtype, c"rope_pair");
        for (out, x) in results.into_iter().zip(all) {
            launch = launch.with([out, x]).with(&rope_walk(out, x, tables[0])?);
        }
        let pairs = all[0].numel().max(all[1].numel()) / 2;
        launch.with(tables).with(tables[0].shape[1]).with(inverse).over_threads(pairs)
    }

    unsafe fn attention(
        &self,
        out: [&Tensor; 2],
        parts: Option<&Tensor>,
        qkv: [&Tensor; 3],
        how: &Attention<&Tensor>,
    ) -> Result<()> {
        let problem = Problem::new(qkv[0], qkv[1], how)?;
        if tuned::attention::forward(self, problem, out, parts, qkv)? {
            return Ok(());
        }
        attention::forward(self, problem, out, qkv)
    }

    unsafe fn attention_backward(
        &self,
        grads: [&Tensor; 3],
        stats: &Tensor,
        qkv: [&Tensor; 3],
        forward: [&Tensor; 3],
        how: &Attention<&Tensor>,
    ) -> Result<()> {
        let problem = Problem::new(qkv[0], qkv[1], how)?;
        if tuned::attention::backward(self, problem, grads, stats, qkv, forward)? {
            return Ok(());
        }
        attention::backward(self, problem, grads, stats, qkv, forward)
    }

    unsafe fn random(
        &self,
        out: &Tensor,
        draw: &Draw,
        streams: &Tensor,
        table: Option<&Tensor>,
    ) -> Result<()> {
        let Draw { distribution, key, ref offsets } = *draw;
        let (start, spread) = distribution.start_and_spread();
        self.kernel(File::Random, out.dtype, c"draw")
            .with([Some(out), table])
            .with([out.numel(), offsets.len(), table.map_or(0, Tensor::numel)])
            .with([key.seed, key.stream])
            .with(streams)
            .with(matches!(distribution, Distribution::Normal { .. }))
            .with([start, spread, distribution.ceiling(out.dtype)])
            .over_threads(out.numel())
    }

    unsafe fn sample(&self, out: [&Tensor; 2], logits: &Tensor, settings: &Tensor) -> Result<()> {
        let [rows, len] = logits.rows();
        let launch = self.kernel(File::Random, logits.dtype, c"sample").with(out);
        launch.with([logits, settings]).with([rows, len]).over_rows(rows, len)
    }
}

/// Over the first halves of the rows of `out` and `x`, and `table`, in the order in which `out` has them.
fn rope_walk(out: &Tensor, x: &Tensor, table: &Tensor) -> Result<Walk<3>> {
    let order = out.dims_outermost_first();
    let halves = |x: &Tensor| x.narrow(x.ndim() - 1, 0, table.shape[1]);
    let angles = table.expand(halves(x)?.shape())?;
    let [to, from, angles] = [halves(out)?, halves(x)?, angles].map(|x| x.permute(&order));
    Ok(Walk::of([&to?, &from?, &angles?]))
}

/// `table` in the shape of `ids`, with entry 0 of `dim` in the place of each. It is only for a
/// [`Walk`], since the table may have no entry.
fn first_entries(table: &Tensor, dim: usize, ids: &Tensor) -> Tensor {
    let mut first = Tensor { shape: ids.shape.clone(), ..table.clone() };
    first.strides[dim] = 0;
    first
}

/// Whether each id of a walk over [`first_entries`] and the ids names aligned packs of `table`.
fn names_rows<const N: usize>(table: &Tensor, dim: usize, walk: &Walk<N>) -> bool {
    walk.innermost()[..2] == [1, 0]
        && table.strides[dim].is_multiple_of(launches::width(table.dtype))
}
