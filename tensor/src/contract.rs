//! Whether a call's tensors are as its [`Kernel`] describes them.
//!
//! Operators check their arguments for the sake of the message. This is the check that keeps a
//! kernel within its tensors, whoever made the call.

use crate::kernel::{FEW_ROWS, Grouping, Kernel, MOST_SIBLINGS, Softmax};
use crate::view::{same, same_but_for};
use crate::{DType, Device, Tensor};

pub(crate) fn holds(kernel: &Kernel, writes: &[&Tensor], reads: &[&Tensor]) -> bool {
    let on_one_device = writes[1..].iter().chain(reads).all(|x| x.device() == writes[0].device());
    (on_one_device || matches!(kernel, Kernel::Transfer)) && fits(kernel, writes, reads)
}

#[inline]
fn fits(kernel: &Kernel, writes: &[&Tensor], reads: &[&Tensor]) -> bool {
    let dense = |tensors: &[&Tensor]| tensors.iter().all(|x| x.is_contiguous() && x.numel() > 0);
    let all_dense = || dense(writes) && dense(reads);
    match (kernel, writes, reads) {
        (Kernel::Transfer, [out], [x]) => {
            all_dense() && alike(out, x) && out.device() != x.device()
        }
        (Kernel::Copy, [out], [x]) => same(out.shape(), x.shape()),
        (Kernel::Fill(_), [out], []) => out.is_contiguous(),
        (Kernel::Unary(op), [out], [x]) => {
            out.is_contiguous() && alike(out, x) && (x.dtype.is_float() || op.takes_integers())
        }
        (Kernel::Binary(op, Some(_)), [out], [a @ b])
        | (Kernel::Binary(op, None), [out], [a, b]) => {
            let dtype = if op.is_comparison() { DType::Bool } else { a.dtype };
            out.is_contiguous()
                && is(out, dtype, a.shape())
                && alike(a, b)
                && (a.dtype.is_float() || op.takes_integers())
        }
        (Kernel::Select, [out], [condition, a, b]) => {
            dense(writes)
                && is(condition, DType::Bool, out.shape())
                && alike(out, a)
                && alike(out, b)
        }
        (Kernel::Chain(chain), _, _) => {
            let have = |tensors: &[&Tensor], dtypes: Vec<DType>| {
                tensors.len() == dtypes.len()
                    && tensors.iter().zip(dtypes).all(|(x, dtype)| is(x, dtype, writes[0].shape()))
            };
            dense(writes)
                && have(writes, chain.result_dtypes())
                && have(reads, chain.operand_dtypes())
        }
        (Kernel::Combine(_), [out], [_, _, ..]) => {
            all_dense() && reads.iter().all(|x| alike(out, x))
        }
        (Kernel::Reduce(_), [out], [x]) => {
            all_dense() && matches!(x.shape(), [outer, _, inner] if out.numel() == outer * inner)
        }
        (Kernel::SumOfSquares, [out], [_, ..]) => {
            all_dense() && out.numel() == 1 && reads.iter().all(|x| x.dtype.is_float())
        }
        (Kernel::CumSum { .. }, [out], [x]) => all_dense() && alike(out, x) && x.ndim() > 0,
        (Kernel::TopK { .. }, [indices], [x]) => {
            let Some(last) = x.ndim().checked_sub(1) else { return false };
            all_dense()
                && indices.dtype == DType::I64
                && same_but_for(last, indices.shape(), x.shape())
                && indices.shape[last] <= x.shape[last]
        }
        (Kernel::Locate(_), [out], [ids]) => {
            all_dense() && alike(out, ids) && ids.dtype == DType::I64
        }
        (&Kernel::Gather { dim }, [out], [table, ids]) => {
            dense(writes) && indexes(ids, table, dim) && is(out, table.dtype, ids.shape())
        }
        (&Kernel::Scatter { dim }, [table], [ids, values]) => {
            indexes(ids, table, dim) && is(values, table.dtype, ids.shape())
        }
        (Kernel::Scatter { .. }, [first, second], [ids, a, b]) => {
            a.dtype == b.dtype
                && fits(kernel, &[first], &[ids, a])
                && fits(kernel, &[second], &[ids, b])
        }
        (&Kernel::ScatterAdd { dim }, [table], [ids, values]) => {
            table.is_contiguous()
                && indexes(ids, table, dim)
                && same(values.shape(), ids.shape())
                && table.dtype == values.dtype.accumulator()
        }
        (Kernel::MatMul, [out], [a, b]) => {
            let (&[batch, m, k], &[_, _, n]) = (a.shape(), b.shape()) else { return false };
            out.is_contiguous()
                && (k > 0 && a.dtype.is_float() && is(b, a.dtype, &[batch, k, n]))
                && Some(out.numel()) == (batch * m).checked_mul(n)
                && (out.dtype == a.dtype || out.dtype == a.dtype.accumulator())
        }
        (Kernel::SiblingMatMul, _, [a, all @ ..]) => {
            let is_product = |(out, b): (&&Tensor, &&Tensor)| {
                fits(&Kernel::MatMul, &[out], &[a, b])
                    && out.dtype == writes[0].dtype
                    && b.transpose(1, 2).is_ok_and(|b| b.is_contiguous())
            };
            (writes.len() == all.len() && all.len() <= MOST_SIBLINGS)
                && (dense(&[a]) && matches!(a.shape(), [1, ..=FEW_ROWS, _]))
                && writes.iter().zip(all).all(is_product)
        }
        (Kernel::GroupedMatMul(counts), [out], [a, b]) => {
            dense(writes)
                && (a.numel() > 0 && a.dtype.is_float() && a.dtype == b.dtype)
                && grouped_shape(counts, a, b).is_some_and(|shape| is(out, a.dtype, &shape))
        }
        (Kernel::Softmax(Softmax::LogSumExp), [out], [x]) => {
            all_dense()
                && row(x).is_some()
                && (out.dtype, row(out)) == (x.dtype.accumulator(), Some(1))
                && same_but_for(x.ndim() - 1, out.shape(), x.shape())
        }
        (Kernel::Softmax(_), [out], [x]) => all_dense() && alike(out, x) && row(x).is_some(),
        (Kernel::CrossEntropyGrad { .. }, [out], [logits, lse, target, scale]) => {
            let &[rows, _] = logits.shape() else { return false };
            all_dense()
                && (logits.dtype.is_float() && alike(out, logits) && alike(lse, scale))
                && is(lse, logits.dtype.accumulator(), &[rows, 1])
                && is(target, DType::I64, &[rows])
        }
        (Kernel::Norm(_), [out], [x, weight @ bias] | [x, weight, bias]) => {
            all_dense() && alike(out, x) && spans_a_row(weight, x) && alike(weight, bias)
        }
        (&Kernel::AddNorm(how), [out, sum], [x, residual, weights @ ..]) => {
            all_dense()
                && alike(sum, x)
                && alike(residual, x)
                && fits(&Kernel::Norm(how), &[out], &[&[*x], weights].concat())
        }
        (Kernel::NormBackward(_), [dx, dweight], [x, weight, grad]) => {
            all_dense()
                && (alike(dx, x) && alike(grad, x))
                && (spans_a_row(weight, x) && alike(dweight, weight))
        }
        (Kernel::Rope { .. }, [out], [x, cos, sin]) => {
            let &[.., positions, len] = x.shape() else { return false };
            dense(&[cos, sin])
                && (x.dtype.is_float() && len % 2 == 0 && alike(out, x))
                && (has_dense_rows(out) && has_dense_rows(x))
                && (is(cos, x.dtype.accumulator(), &[positions, len / 2]) && alike(cos, sin))
        }
        (Kernel::Rope { .. }, [first, second], [a, b, cos, sin]) => {
            a.dtype == b.dtype
                && fits(kernel, &[first], &[a, cos, sin])
                && fits(kernel, &[second], &[b, cos, sin])
        }
        (Kernel::Attention(how), [out, lse, scratch @ ..], [q, k, v, bounds @ ..]) => {
            let is_room = |parts: &Tensor| matches!(parts.shape(), [_, _, _, (1..), width] if *width == q.shape[3] + 1);
            attends(how, [q, k, v], bounds)
                && (is_result(out, q) && is_per_query(lse, q) && lse.ndim() == 3)
                && scratch.len() <= 1
                && scratch.iter().all(|parts| is_per_query(parts, q) && is_room(parts))
        }
        (
            Kernel::AttentionBackward(how),
            [dq, dk, dv, scratch @ ..],
            [q, k, v, out, lse, grad, bounds @ ..],
        ) => {
            attends(how, [q, k, v], bounds)
                && (is_result(dq, q) && is_result(dk, k) && is_result(dv, v))
                && [out, grad].iter().all(|x| alike(x, q) && has_dense_rows(x))
                && (is_per_query(lse, q) && lse.ndim() == 3)
                && scratch.len() == usize::from(q.device() != Device::Cpu)
                && scratch.iter().all(|stats| is_per_query(stats, q) && stats.shape[3..] == [2])
        }
        (Kernel::Random(draw), [out], [streams, table @ ..]) => {
            let len = out.ndim() + out.shape().iter().sum::<usize>();
            all_dense()
                && is(streams, DType::I64, &[])
                && table.len() == usize::from(out.device() != Device::Cpu && out.ndim() > 0)
                && table.iter().all(|table| is(table, DType::I64, &[len]))
                && out.dtype.is_float()
                && draw.offsets.iter().map(Vec::len).eq(out.shape().iter().copied())
        }
        (Kernel::Sample, [tokens, logprobs], [logits, settings]) => {
            let &[rows, _] = logits.shape() else { return false };
            all_dense()
                && (logits.dtype.is_float() && is(settings, DType::I64, &[rows, 4]))
                && (is(tokens, DType::I64, &[rows]) && is(logprobs, DType::F32, &[rows]))
        }
        (&Kernel::AdamW { rounds }, _, [factors, grads @ ..]) => {
            let each = 3 + usize::from(rounds);
            let updates = |(state, grad): (&[&Tensor], &&Tensor)| {
                (grad.dtype.is_float() && grad.dtype == grads[0].dtype)
                    && state[..3].iter().all(|x| is(x, grad.dtype.accumulator(), grad.shape()))
                    && state[3..].iter().all(|rounded| alike(rounded, grad))
            };
            all_dense()
                && writes.len() == each * grads.len()
                && is(factors, DType::F64, &[4 + 4 * grads.len()])
                && writes.chunks(each).zip(grads).all(updates)
        }
        (Kernel::Custom(call), [out], [_, ..]) => {
            dense(writes) && call.gives(out) && reads.iter().all(|x| x.is_contiguous())
        }
        _ => false,
    }
}

/// That of the result of a [`Kernel::GroupedMatMul`], if the operands fit.
pub(crate) fn grouped_shape(counts: &[usize], a: &Tensor, b: &Tensor) -> Option<Vec<usize>> {
    let rows = counts.iter().try_fold(0_usize, |sum, &count| sum.checked_add(count))?;
    match (a.shape(), b.shape()) {
        (&[m, k], &[groups, inner, n]) if [m, k, groups] == [rows, inner, counts.len()] => {
            Some(vec![m, n])
        }
        (&[m, k], &[inner, n]) if [k, inner] == [rows; 2] => Some(vec![counts.len(), m, n]),
        _ => None,
    }
}

#[inline]
fn is(x: &Tensor, dtype: DType, shape: &[usize]) -> bool {
    x.dtype == dtype && same(x.shape(), shape)
}

#[inline]
fn alike(a: &Tensor, b: &Tensor) -> bool {
    is(a, b.dtype, b.shape())
}

/// The length of a row of floats.
fn row(x: &Tensor) -> Option<usize> {
    x.shape.last().copied().filter(|_| x.dtype.is_float())
}

fn spans_a_row(weight: &Tensor, x: &Tensor) -> bool {
    row(x).is_some_and(|len| is(weight, x.dtype, &[len]))
}

fn has_dense_rows(x: &Tensor) -> bool {
    x.strides.last() == Some(&1) || x.shape.last() == Some(&1)
}

fn indexes(ids: &Tensor, table: &Tensor, dim: usize) -> bool {
    ids.dtype == DType::I64 && dim < table.ndim() && same_but_for(dim, table.shape(), ids.shape())
}

fn attends(how: &Grouping, [q, k, v]: [&Tensor; 3], bounds: &[&Tensor]) -> bool {
    let (&[b, heads, s, d], &[_, kv_heads, t, _]) = (q.shape(), k.shape()) else { return false };
    (q.dtype.is_float() && is(k, q.dtype, &[b, kv_heads, t, d]) && alike(k, v))
        && [q, k, v].iter().all(|x| x.numel() > 0 && has_dense_rows(x))
        && how.serves(heads, kv_heads)
        && bounds.len() == how.bounds().count()
        && bounds.iter().all(|bounds| is(bounds, DType::I64, &[b, s]))
}

/// Whether `out` is like the `[b, h, s, d]` tensor `x`, and laid out as `[b, s, h, d]`.
fn is_result(out: &Tensor, x: &Tensor) -> bool {
    alike(out, x) && out.transpose(1, 2).is_ok_and(|inside| inside.is_contiguous())
}

fn is_per_query(x: &Tensor, q: &Tensor) -> bool {
    x.is_contiguous() && x.dtype == q.dtype.accumulator() && x.shape.starts_with(&q.shape[..3])
}
