//! Kernels for the processor.
//!
//! Kernels see tensors as `line`s, which they widen to one of three `lane` types and hand to loops
//! that `simd` compiles for each instruction set. The other modules are the kernels themselves.
//! Those write through shared references, so they are unsafe, and ask what [`Kernels::run`] asks.

mod attention;
mod chain;
mod elementwise;
mod index;
mod lane;
mod line;
mod matmul;
mod random;
mod reduce;
mod rows;
mod sample;
mod simd;

use self::attention::{backward, forward};
use self::elementwise::{adamw, binary, combine, copy, fill, select, unary};
use self::index::scatter_add;
use self::lane::{in_float, in_lane};
use self::line::Line;
use self::reduce::{cumsum, reduce};
use self::rows::{cross_entropy_grad, norm, norm_backward, rope, softmax};
use crate::kernel::{Kernel, Kernels, groups};
use crate::{Result, Tensor};

pub(crate) struct Cpu;

impl Kernels for Cpu {
    unsafe fn run(&self, kernel: &Kernel, writes: &[&Tensor], reads: &[&Tensor]) -> Result<()> {
        // SAFETY: each function gets the tensors of its own kernel.
        unsafe {
            match (kernel, writes, reads) {
                (Kernel::Copy, [out], [x]) => copy(out, x)?,
                (&Kernel::Fill(value), [out], []) => in_lane!(out.dtype, fill(out, value)),
                (&Kernel::Unary(op), [out], [x]) => in_lane!(x.dtype, unary(out, op, x)),
                (&Kernel::Binary(op, scalar), [out], [a @ b] | [a, b]) => {
                    in_lane!(a.dtype, binary(out, op, [a, b], scalar))
                }
                (Kernel::Select, [out], [condition, a, b]) => {
                    in_lane!(a.dtype, select(out, condition, a, b))
                }
                (Kernel::Chain(how), _, _) => chain::run(how, writes, reads),
                (&Kernel::Combine(op), [out], parts) => {
                    in_lane!(out.dtype, combine(out, op, parts))
                }
                (&Kernel::Reduce(op), [out], [x]) if x.dtype.is_float() || out.dtype.is_float() => {
                    reduce::<f64>(out, op, x)?
                }
                (&Kernel::Reduce(op), [out], [x]) => reduce::<i64>(out, op, x)?,
                (Kernel::SumOfSquares, [out], parts) => reduce::sum_of_squares(out, parts)?,
                (&Kernel::CumSum { reverse }, [out], [x]) if x.dtype.is_float() => {
                    cumsum(out, x, reverse, |a: f64, b| a + b)
                }
                (&Kernel::CumSum { reverse }, [out], [x]) => {
                    cumsum(out, x, reverse, i64::wrapping_add)
                }
                (&Kernel::TopK { largest }, [indices], [x]) => reduce::top_k(indices, x, largest),
                (Kernel::Locate(how), [out], [ids]) => index::locate(out, ids, how)?,
                (&Kernel::Gather { dim }, [out], [table, ids]) => {
                    index::gather(out, table, dim, ids)?
                }
                (&Kernel::Scatter { dim }, tables, [ids, sources @ ..]) => {
                    index::scatter(tables, dim, ids, sources)?
                }
                (&Kernel::ScatterAdd { dim }, [table], [ids, src]) => {
                    in_lane!(table.dtype, scatter_add(table, dim, ids, src))?
                }
                (Kernel::MatMul, [out], [a, b]) => matmul::matmul(out, a, b),
                (Kernel::SiblingMatMul, _, [a, all @ ..]) => matmul::siblings(writes, a, all),
                (Kernel::GroupedMatMul(counts), [out], [a, b]) => {
                    if out.ndim() == 3 && counts.contains(&0) {
                        in_lane!(out.dtype, fill(out, 0.into()));
                    }
                    for [out, a, b] in groups(counts, [out, a, b])? {
                        matmul::matmul(&out, &a, &b);
                    }
                }
                (&Kernel::Softmax(kind), [out], [x]) => in_float!(x.dtype, softmax(out, kind, x)),
                (&Kernel::CrossEntropyGrad { on_target, everywhere }, [out], &[a, b, c, d]) => {
                    in_float!(
                        out.dtype,
                        cross_entropy_grad(out, [a, b, c, d], on_target, everywhere)
                    )
                }
                (&Kernel::Norm(how), [out], [x, weight, bias @ ..]) => {
                    in_float!(x.dtype, norm(out, [x, weight], bias.first().copied(), None, how))
                }
                (&Kernel::AddNorm(how), [out, sum], [x, residual, weight, bias @ ..]) => {
                    in_float!(
                        x.dtype,
                        norm(out, [x, weight], bias.first().copied(), Some([sum, residual]), how)
                    )
                }
                (&Kernel::NormBackward(how), [dx, dweight], [x, weight, grad]) => {
                    in_float!(x.dtype, norm_backward([dx, dweight], [x, weight, grad], how))?
                }
                (&Kernel::Rope { inverse }, _, [all @ .., cos, sin]) => {
                    in_float!(cos.dtype, rope(writes, all, [cos, sin], inverse))
                }
                (Kernel::Attention(how), [out, lse, ..], [q, k, v, bounds @ ..]) => {
                    let how = how.with(bounds.iter().copied());
                    in_float!(q.dtype, forward([out, lse], [q, k, v], &how))
                }
                (
                    Kernel::AttentionBackward(how),
                    [dq, dk, dv],
                    [q, k, v, out, lse, grad, bounds @ ..],
                ) => {
                    let how = how.with(bounds.iter().copied());
                    in_float!(q.dtype, backward([dq, dk, dv], [q, k, v], [out, lse, grad], &how))
                }
                (Kernel::Random(draw), [out], [streams]) => {
                    random::random(out, draw, Line::of(streams).get(0))
                }
                (Kernel::Sample, [tokens, logprobs], [logits, settings]) => {
                    sample::sample([tokens, logprobs], logits, settings)?
                }
                (Kernel::AdamW { .. }, _, [factors, grads @ ..]) => {
                    let mut scratch = Vec::new();
                    let (shared, each) = Line::of(factors).read::<f64>(&mut scratch).split_at(4);
                    let states = writes.chunks(writes.len() / grads.len());
                    for ((state, grad), own) in states.zip(grads).zip(each.chunks(4)) {
                        if own[3].is_nan() {
                            continue;
                        }
                        in_float!(
                            grad.dtype,
                            adamw([state[0], state[1], state[2]], grad, shared, own)
                        );
                        state.get(3).map_or(Ok(()), |rounded| copy(rounded, state[0]))?;
                    }
                }
                (Kernel::Custom(call), [out], _) => call.run_on_cpu(out, reads)?,
                _ => unreachable!("the contract has no such call of {kernel:?}"),
            }
        }
        Ok(())
    }
}
