//! Reductions, running sums and ranking. Floats are summed in `f64`, in an order that does not
//! depend on the number of threads.

use super::lane::Lane;
use super::line::{CHUNK, Line, sized};
use super::simd::{self, vectorized};
use crate::context::split;
use crate::{Binary, DType, Device, Reduction, Result, Tensor};

/// Longer dims are folded in segments, which threads can share.
const SEGMENT: usize = 1 << 16;
/// How many partial results the fold of one row keeps.
const WIDTH: usize = 256;

pub(super) unsafe fn sum_of_squares(out: &Tensor, parts: &[&Tensor]) -> Result<()> {
    let segments: Vec<_> = (parts.iter().map(|part| Line::of(part)))
        .flat_map(|all| (0..all.len).step_by(SEGMENT).map(move |at| all.part(at, SEGMENT)))
        .collect();
    let sums = Tensor::allocate(&[segments.len()], DType::F64, Device::Cpu)?;
    let len = segments.iter().map(|segment| segment.len).sum::<usize>();
    split(segments.len(), len / segments.len().max(1), &|own| {
        let (mut narrow, mut wide) = (Vec::<f32>::new(), Vec::<f64>::new());
        for at in own {
            let sum = match segments[at].dtype.accumulator() {
                DType::F32 => simd::sum_of_squares(segments[at].read(&mut narrow)),
                _ => simd::sum_of_squares(segments[at].read(&mut wide)),
            };
            // SAFETY: each segment has its own sum.
            unsafe { Line::of(&sums).part(at, 1).store(&[sum]) };
        }
    });
    // SAFETY: the caller's result is one number.
    unsafe { Line::of(out).store(&[simd::sum(Line::of(&sums).read::<f64>(&mut Vec::new()))]) };
    Ok(())
}

pub(super) unsafe fn reduce<L: Lane>(out: &Tensor, op: Reduction, x: &Tensor) -> Result<()> {
    let (outer, n, inner) = (x.shape[0], x.shape[1], x.shape[2]);
    if n <= SEGMENT {
        // SAFETY: one segment gives the caller's result.
        unsafe { fold_segments::<L>(out, op, x) };
        return Ok(());
    }
    let partial = Tensor::allocate(&[outer, n.div_ceil(SEGMENT), inner], L::DTYPE, Device::Cpu)?;
    // SAFETY: `partial` is this function's own, with an entry for each segment.
    unsafe {
        fold_segments::<L>(&partial, op, x);
        reduce::<L>(out, op, &partial)
    }
}

/// Folds `[outer, n, inner]` into `[outer, segments, inner]`.
unsafe fn fold_segments<L: Lane>(out: &Tensor, op: Reduction, x: &Tensor) {
    let (outer, n, inner) = (x.shape[0], x.shape[1], x.shape[2]);
    let (segments, strips) = (n.div_ceil(SEGMENT), inner.div_ceil(WIDTH));
    let (out, x, op) = (Line::of(out), Line::of(x), op.binary());
    split(outer * segments * strips, n.min(SEGMENT) * inner.min(WIDTH), &|tasks| {
        let [total, spare, values] = &mut <[Vec<L>; 3]>::default();
        for task in tasks {
            let (slab, column) = (task / strips, task % strips * WIDTH);
            let rows = SEGMENT.min(n - slab % segments * SEGMENT);
            let x = x.part((slab / segments * n + slab % segments * SEGMENT) * inner, rows * inner);
            // Short rows are taken several at a time, and those partial results joined afterwards.
            let width = WIDTH.min(inner - column);
            let together = (WIDTH / inner).clamp(1, rows);
            total.clear();
            for row in (0..rows).step_by(together) {
                let terms = x.part(row * inner + column, together * width).read(values);
                if row == 0 {
                    total.extend_from_slice(terms);
                } else {
                    join(op, total, terms, spare);
                }
            }
            while total.len() > width {
                let kept = (total.len() / width).div_ceil(2) * width;
                values.clear();
                values.extend(total.drain(kept..));
                join(op, total, values, spare);
            }
            // SAFETY: each task has its own elements of the result.
            unsafe { out.part(slab * inner + column, width).store(total) };
        }
    });
}

/// Joins `terms` to the first elements of `total`.
fn join<L: Lane>(op: Binary, total: &mut Vec<L>, terms: &[L], spare: &mut Vec<L>) {
    spare.resize(terms.len(), L::default());
    L::binary(op, spare, total, terms);
    spare.extend_from_slice(&total[terms.len()..]);
    std::mem::swap(total, spare);
}

pub(super) unsafe fn cumsum<L: Lane>(
    out: &Tensor,
    x: &Tensor,
    reverse: bool,
    add: impl Fn(L, L) -> L + Sync,
) {
    let len = x.shape[x.ndim() - 1];
    split(x.numel() / len, 4 * len, &|rows| {
        let mut scratch = Vec::new();
        for row in rows {
            let scan = |values: &mut [L]| {
                Line::row(x, row).read_into(values);
                let mut total = L::default();
                for i in 0..len {
                    let value = &mut values[if reverse { len - 1 - i } else { i }];
                    total = add(total, *value);
                    *value = total;
                }
            };
            // SAFETY: each thread has its own rows of the result.
            unsafe { Line::row(out, row).write(&mut scratch, scan) };
        }
    });
}

pub(super) unsafe fn top_k(indices: &Tensor, x: &Tensor, largest: bool) {
    let (len, k) = (x.shape[x.ndim() - 1], indices.shape[x.ndim() - 1]);
    let nan = if largest || k == 1 { i64::MIN } else { i64::MAX };
    let directed = move |rank: i64| if largest { !rank } else { rank };
    // Integers that order as the floats do. Adding zero makes the two zeros equal.
    let float_key = move |x: f64| match (x + 0.0).to_bits() as i64 {
        _ if x.is_nan() => nan,
        bits => directed(if bits < 0 { bits ^ i64::MAX } else { bits }),
    };
    split(x.numel() / len, 4 * len, &|rows| {
        let (mut floats, mut keys, mut best) = (Vec::new(), Vec::new(), Vec::new());
        for row in rows {
            best.clear();
            // Once `k` entries are known to reach `bar`, later ones must beat it.
            let mut bar = None;
            for start in (0..len).step_by(CHUNK) {
                let part = Line::row(x, row).part(start, CHUNK);
                let keys = sized(&mut keys, part.len);
                if x.dtype.is_float() {
                    let pairs = keys.iter_mut().zip(part.read(&mut floats));
                    vectorized!(for (key, &x) in pairs {
                        *key = float_key(x);
                    });
                } else {
                    part.read_into(keys);
                    keys.iter_mut().for_each(|key| *key = directed(*key));
                }
                let keys = &*keys;
                let least = vectorized!(keys.iter().fold(i64::MAX, |least, &key| least.min(key)));
                if bar.is_some_and(|bar| least >= bar) {
                    continue;
                }
                let entries = keys.iter().copied().zip(start as i64..);
                best.extend(entries.filter(|&(key, _)| bar.is_none_or(|bar| key < bar)));
                if best.len() >= 2 * k {
                    bar = Some(best.select_nth_unstable(k - 1).1.0);
                    best.truncate(k);
                }
            }
            best.sort_unstable();
            let list =
                |out: &mut [i64]| out.iter_mut().zip(&best).for_each(|(out, best)| *out = best.1);
            // SAFETY: each thread has its own rows of the result.
            unsafe { Line::row(indices, row).write(&mut keys, list) };
        }
    });
}
