//! Copies, and kernels that treat each element alone.

use super::lane::{Float, Lane};
use super::line::{CHUNK, Line, sized, walk};
use super::simd::vectorized;
use crate::context::split;
use crate::{Binary, DType, Reduction, Result, Scalar, Tensor, Unary};

pub(super) unsafe fn copy(out: &Tensor, x: &Tensor) -> Result<()> {
    /// A transposed source is read in strips this wide, whose cache lines last until reused.
    const STRIP: usize = 64;
    if let (Some(&len), [.., 1, stride]) = (x.shape.last(), &x.strides[..])
        && len > STRIP
        && *stride >= STRIP
    {
        return (0..len).step_by(STRIP).try_for_each(|start| {
            let strip = |t: &Tensor| t.narrow(t.ndim() - 1, start, STRIP.min(len - start));
            // SAFETY: the strips are alike, and that of the result is part of it.
            unsafe { copy(&strip(out)?, &strip(x)?) }
        });
    }
    let dtypes = [x.dtype, out.dtype];
    if x.dtype == out.dtype {
        // SAFETY: lines of a result are disjoint.
        walk([out, x], usize::MAX, |lines| lines.for_each(|[out, x]| unsafe { out.copy_from(x) }));
        return Ok(());
    }
    // SAFETY: these are the caller's tensors.
    unsafe {
        if dtypes.iter().all(|dtype| dtype.accumulator() == DType::F32) {
            cast::<f32>(out, x);
        } else if x.dtype.is_float() {
            cast::<f64>(out, x);
        } else {
            cast::<i64>(out, x);
        }
    }
    Ok(())
}

unsafe fn cast<L: Lane>(out: &Tensor, x: &Tensor) {
    walk([out, x], CHUNK, |lines| {
        let mut scratch = Vec::<L>::new();
        for [out, x] in lines {
            // SAFETY: lines of a result are disjoint.
            unsafe { out.write(&mut scratch, |out| x.read_into(out)) };
        }
    });
}

pub(super) unsafe fn fill<L: Lane>(out: &Tensor, value: Scalar) {
    let value = L::from_scalar(if out.dtype == DType::Bool {
        (value.to_f64() != 0.0).into()
    } else {
        value
    });
    walk([out], CHUNK, |lines| {
        let mut scratch = Vec::new();
        for [out] in lines {
            // SAFETY: lines of a result are disjoint.
            unsafe { out.write(&mut scratch, |out| out.fill(value)) };
        }
    });
}

pub(super) unsafe fn unary<L: Lane>(out: &Tensor, op: Unary, x: &Tensor) {
    walk([out, x], CHUNK, |lines| {
        let [outs, xs] = &mut <[Vec<L>; 2]>::default();
        for [out, x] in lines {
            // SAFETY: lines of a result are disjoint.
            unsafe { out.write(outs, |out| L::unary(op, out, x.read(xs))) };
        }
    });
}

/// A `scalar` takes the place of `right`.
pub(super) unsafe fn binary<L: Lane>(
    out: &Tensor,
    op: Binary,
    [left, right]: [&Tensor; 2],
    scalar: Option<Scalar>,
) {
    let (op, right, scalar) = match scalar {
        Some(two) if op == Binary::Pow && two.to_f64() == 2.0 => (Binary::Mul, left, None),
        _ => (op, right, scalar.map(L::from_scalar)),
    };
    walk([out, left, right], CHUNK, |lines| {
        let [outs, lefts, rights] = &mut <[Vec<L>; 3]>::default();
        if let Some(scalar) = scalar {
            rights.resize(CHUNK.min(out.numel()), scalar);
        }
        for [out, left, right] in lines {
            let right = if scalar.is_some() { &rights[..] } else { right.read(rights) };
            // SAFETY: lines of a result are disjoint.
            unsafe { out.write(outs, |out| L::binary(op, out, left.read(lefts), right)) };
        }
    });
}

pub(super) unsafe fn select<L: Lane>(out: &Tensor, condition: &Tensor, yes: &Tensor, no: &Tensor) {
    walk([out, condition, yes, no], CHUNK, |lines| {
        let [outs, conditions, yeses, noes] = &mut <[Vec<L>; 4]>::default();
        for [out, condition, yes, no] in lines {
            let choices = condition.read(conditions).iter().zip(yes.read(yeses)).zip(no.read(noes));
            let choose = |out: &mut [L]| {
                for (out, ((&condition, &yes), &no)) in out.iter_mut().zip(choices) {
                    *out = if condition == L::default() { no } else { yes };
                }
            };
            // SAFETY: lines of a result are disjoint.
            unsafe { out.write(outs, choose) };
        }
    });
}

pub(super) unsafe fn combine<L: Lane>(out: &Tensor, op: Reduction, parts: &[&Tensor]) {
    let (out, op) = (Line::of(out), op.binary());
    split(out.len, parts.len(), &|elements| {
        let [outs, firsts, nexts, spares] = &mut <[Vec<L>; 4]>::default();
        for start in elements.clone().step_by(CHUNK) {
            let len = CHUNK.min(elements.end - start);
            let part = |i: usize| Line::of(parts[i]).part(start, len);
            let compute = |out: &mut [L]| {
                // The running result alternates between two buffers, and ends in `out`.
                let spare = sized(spares, if parts.len() > 2 { len } else { 0 });
                let (mut last, mut next) =
                    if parts.len().is_multiple_of(2) { (out, spare) } else { (spare, out) };
                L::binary(op, last, part(0).read(firsts), part(1).read(nexts));
                for i in 2..parts.len() {
                    L::binary(op, next, last, part(i).read(nexts));
                    (last, next) = (next, last);
                }
            };
            // SAFETY: each thread has its own elements of the result.
            unsafe { out.part(start, len).write(outs, compute) };
        }
    });
}

pub(super) unsafe fn adamw<R: Float>(
    [param, first, second]: [&Tensor; 3],
    grad: &Tensor,
    shared: &[f64],
    own: &[f64],
) {
    let [eps, take1, keep2, take2] = std::array::from_fn(|i| R::of(shared[i]));
    let [step_size, unbias, decay, scale] = std::array::from_fn(|i| R::of(own[i]));
    let update = |param: &mut [R], first: &mut [R], second: &mut [R], grad: &[R]| {
        let elements = param.iter_mut().zip(first).zip(second).zip(grad);
        vectorized!(for (((p, m), v), &g) in elements {
            let g = g * scale;
            let (mean, square) = (*m + (g - *m) * take1, *v * keep2 + g * g * take2);
            *p = *p * decay - step_size * mean / (square.sqrt() * unbias + eps);
            (*m, *v) = (mean, square);
        });
    };
    walk([param, first, second, grad], CHUNK, |lines| {
        let [ps, ms, vs, gs] = &mut <[Vec<R>; 4]>::default();
        for [p, m, v, g] in lines {
            // SAFETY: the three tensors are exclusive, and their lines disjoint.
            unsafe {
                p.update(ps, |p| m.update(ms, |m| v.update(vs, |v| update(p, m, v, g.read(gs)))))
            };
        }
    });
}
