//! Fused kernels over the last dim.

use std::ops::Range;

use super::elementwise::fill;
use super::lane::Float;
use super::line::{Line, sized};
use super::reduce::reduce;
use super::simd::{self, vectorized};
use crate::context::split;
use crate::kernel::{Norm, Softmax};
use crate::{Binary, Device, Reduction, Result, Tensor};

/// Shares the rows of `x` among the threads.
fn split_rows(x: &Tensor, work: &(dyn Fn(Range<usize>) + Sync)) {
    let len = x.shape[x.ndim() - 1];
    split(x.numel() / len, 4 * len, work);
}

/// What to subtract before `exp`, given the largest element. Infinity would turn itself into NaN.
pub(super) fn shift_for<R: Float>(max: R) -> R {
    if max.abs() < -R::NEG_INFINITY { max } else { R::ZERO }
}

pub(super) unsafe fn softmax<R: Float>(out: &Tensor, kind: Softmax, x: &Tensor) {
    split_rows(x, &|rows| {
        let [outs, exps] = &mut <[Vec<R>; 2]>::default();
        for row in rows {
            let x = Line::row(x, row);
            let compute = |out: &mut [R]| {
                let exps = if kind == Softmax::LogSumExp { sized(exps, x.len) } else { &mut *out };
                x.read_into(exps);
                let shift = shift_for(simd::max(exps));
                simd::exp_minus(exps, shift);
                let sum = simd::sum(exps);
                // Beside an infinity no element has a share, as in PyTorch.
                let is_undefined = kind != Softmax::LogSumExp && sum == -R::NEG_INFINITY;
                let sum = if is_undefined { R::of(f64::NAN) } else { sum };
                match kind {
                    Softmax::Probabilities => simd::shift_and_scale(out, R::ZERO, R::ONE / sum),
                    Softmax::LogSumExp => out[0] = shift + sum.ln(),
                    Softmax::Log => {
                        // Two steps, since a large shift would swallow the logarithm.
                        x.read_into(out);
                        simd::shift_and_scale(out, shift, R::ONE);
                        simd::shift_and_scale(out, sum.ln(), R::ONE);
                    }
                }
            };
            // SAFETY: each thread has its own rows of the result.
            unsafe { Line::row(out, row).write(outs, compute) };
        }
    });
}

pub(super) unsafe fn cross_entropy_grad<R: Float>(
    out: &Tensor,
    [logits, lse, target, scale]: [&Tensor; 4],
    on_target: f64,
    everywhere: f64,
) {
    let (on_target, everywhere) = (R::of(on_target), R::of(everywhere));
    split_rows(logits, &|rows| {
        let [outs, xs] = &mut <[Vec<R>; 2]>::default();
        for row in rows {
            let (lse, scale): (R, R) = (Line::of(lse).get(row), Line::of(scale).get(row));
            let target = usize::try_from(Line::of(target).get::<i64>(row)).ok();
            let x = Line::row(logits, row).read(xs);
            let compute = |out: &mut [R]| {
                let pairs = out.iter_mut().zip(x);
                vectorized!(for (out, &x) in pairs {
                    *out = scale * ((x - lse).exp() - everywhere);
                });
                if let Some(class) = target.filter(|&class| class < x.len()) {
                    out[class] = scale * ((x[class] - lse).exp() - on_target - everywhere);
                }
            };
            // SAFETY: each thread has its own rows of the result.
            unsafe { Line::row(out, row).write(outs, compute) };
        }
    });
}

/// Reads a row into `values`, centred if the norm asks, and gives one over its root mean square.
fn standardize<R: Float>(x: Line<'_>, norm: Norm, values: &mut [R]) -> R {
    let len = R::of(x.len as f64);
    x.read_into(values);
    if norm.center {
        simd::shift_and_scale(values, simd::sum(values) / len, R::ONE);
    }
    R::ONE / (simd::dot(values, values) / len + R::of(norm.eps)).sqrt()
}

/// With `[sum, residual]`, it first adds the residual to `x`.
pub(super) unsafe fn norm<R: Float>(
    out: &Tensor,
    [x, weight]: [&Tensor; 2],
    bias: Option<&Tensor>,
    added: Option<[&Tensor; 2]>,
    norm: Norm,
) {
    split_rows(x, &|rows| {
        let [outs, weights, biases, xs, residuals] = &mut <[Vec<R>; 5]>::default();
        let weight = Line::of(weight).read(weights);
        let bias = bias.map_or(&[][..], |bias| Line::of(bias).read(biases));
        for row in rows {
            let mut x = Line::row(x, row);
            if let Some([sum, residual]) = added.map(|both| both.map(|it| Line::row(it, row))) {
                let add = |sum: &mut [R]| {
                    R::binary(Binary::Add, sum, x.read(xs), residual.read(residuals))
                };
                // SAFETY: each thread has its own rows of the sum.
                unsafe { sum.write(outs, add) };
                x = sum;
            }
            let compute = |out: &mut [R]| {
                let scale = standardize(x, norm, out);
                vectorized!({
                    out.iter_mut()
                        .zip(weight)
                        .for_each(|(out, &weight)| *out = *out * scale * weight);
                    out.iter_mut().zip(bias).for_each(|(out, &bias)| *out += bias);
                });
            };
            // SAFETY: each thread has its own rows of the result.
            unsafe { Line::row(out, row).write(outs, compute) };
        }
    });
}

pub(super) unsafe fn norm_backward<R: Float>(
    [dx, dweight]: [&Tensor; 2],
    [x, weight, grad]: [&Tensor; 3],
    norm: Norm,
) -> Result<()> {
    /// The weight's gradient is summed over this many rows at a time, however many threads there are.
    const BLOCK: usize = 64;
    let len = dweight.numel();
    let (rows, count) = (x.numel() / len, R::of(len as f64));
    let partial = Tensor::allocate(&[1, rows.div_ceil(BLOCK), len], R::DTYPE, Device::Cpu)?;
    // SAFETY: it is this function's own.
    unsafe { fill::<R>(&partial, 0.into()) };
    split(rows.div_ceil(BLOCK), 4 * BLOCK * len, &|blocks| {
        let [dxs, sums, weights, grads, units] = &mut <[Vec<R>; 5]>::default();
        let (weight, unit) = (Line::of(weight).read(weights), sized(units, len));
        for row in blocks.start * BLOCK..rows.min(blocks.end * BLOCK) {
            let scale = standardize(Line::row(x, row), norm, unit);
            let grad = Line::row(grad, row).read(grads);
            let mut compute = |dx: &mut [R], sum: &mut [R]| {
                let elements = dx.iter_mut().zip(sum).zip(&mut *unit).zip(grad.iter().zip(weight));
                vectorized!(for (((dx, sum), unit), (&grad, &weight)) in elements {
                    *unit *= scale;
                    *sum += grad * *unit;
                    *dx = grad * weight;
                });
                let along = simd::dot(dx, unit) / count;
                let mean = if norm.center { simd::sum(dx) / count } else { R::ZERO };
                let pairs = dx.iter_mut().zip(&*unit);
                vectorized!(for (dx, &unit) in pairs {
                    *dx = (*dx - mean - unit * along) * scale;
                });
            };
            let (dx, sum) = (Line::row(dx, row), Line::row(&partial, row / BLOCK));
            // SAFETY: each thread has its own blocks, and their rows of the result.
            unsafe { dx.write(dxs, |dx| sum.update(sums, |sum| compute(dx, sum))) };
        }
    });
    // SAFETY: the sums over the blocks are as many as the weights.
    unsafe { reduce::<f64>(dweight, Reduction::Sum, &partial) }
}

pub(super) unsafe fn rope<R: Float>(
    results: &[&Tensor],
    all: &[&Tensor],
    [cos, sin]: [&Tensor; 2],
    inverse: bool,
) {
    let (positions, half) = (cos.shape[0], cos.shape[1]);
    let (cos, sin) = (Line::of(cos), Line::of(sin));
    let sign = if inverse { -R::ONE } else { R::ONE };
    let first = all[0].numel() / (2 * half);
    split(all.iter().map(|x| x.numel() / (2 * half)).sum(), 8 * half, &|rows| {
        let [outs, xs, cosines, sines] = &mut <[Vec<R>; 4]>::default();
        let (cos, sin) = (cos.read(cosines), sin.read(sines));
        for row in rows {
            let (out, x, row) = match row.checked_sub(first) {
                None => (results[0], all[0], row),
                Some(row) => (results[1], all[1], row),
            };
            let (first, second) = Line::row(x, row).read(xs).split_at(half);
            let at = row % positions * half;
            let terms = first.iter().zip(second).zip(cos[at..].iter().zip(&sin[at..]));
            let turn = |out: &mut [R]| {
                let (low, high) = out.split_at_mut(half);
                let elements = low.iter_mut().zip(high).zip(terms);
                vectorized!(for ((low, high), ((&a, &b), (&cos, &sin))) in elements {
                    (*low, *high) = (a * cos - b * sin * sign, b * cos + a * sin * sign);
                });
            };
            // SAFETY: each thread has its own rows of the result.
            unsafe { Line::row(out, row).write(outs, turn) };
        }
    });
}
