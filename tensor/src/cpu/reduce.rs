//! Reductions, running sums and ranking. Floats are summed in `f64`, in an order that does not
//! depend on the number of threads.

use super::lane::Lane;
use super::line::{CHUNK, Line, sized};
use super::simd::vectorized;
use crate::context::split;
use crate::{Binary, DType, Device, Reduction, Result, Tensor};

/// Longer dims are folded in segments, which threads can share.
const SEGMENT: usize = 1 << 16;
/// How many partial results the fold of one row keeps.
const WIDTH: usize = 256;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Fold {
    Plain(Reduction),
    SumOfSquares,
}

pub(super) unsafe fn sum_of_squares(out: &Tensor, parts: &[&Tensor]) -> Result<()> {
    let sums = Tensor::allocate(&[1, parts.len(), 1], DType::F64, Device::Cpu)?;
    for (index, part) in parts.iter().enumerate() {
        let line = part.reshape(&[1, part.numel(), 1])?;
        // SAFETY: the line has one sum, and the sums are this function's own.
        unsafe { reduce::<f64>(&sums.narrow(1, index, 1)?, Fold::SumOfSquares, &line)? };
    }
    // SAFETY: the caller's result is one number.
    unsafe { reduce::<f64>(out, Fold::Plain(Reduction::Sum), &sums) }
}

pub(super) unsafe fn reduce<L: Lane>(out: &Tensor, fold: Fold, x: &Tensor) -> Result<()> {
    let (outer, n, inner) = (x.shape[0], x.shape[1], x.shape[2]);
    if n <= SEGMENT {
        // SAFETY: one segment gives the caller's result.
        unsafe { fold_segments::<L>(out, fold, x) };
        return Ok(());
    }
    let partial = Tensor::allocate(&[outer, n.div_ceil(SEGMENT), inner], L::DTYPE, Device::Cpu)?;
    // SAFETY: `partial` is this function's own, with an entry for each segment.
    unsafe {
        fold_segments::<L>(&partial, fold, x);
        reduce::<L>(out, Fold::Plain(joining(fold)), &partial)
    }
}

fn joining(fold: Fold) -> Reduction {
    match fold {
        Fold::Plain(op) => op,
        Fold::SumOfSquares => Reduction::Sum,
    }
}

/// Folds `[outer, n, inner]` into `[outer, segments, inner]`.
unsafe fn fold_segments<L: Lane>(out: &Tensor, fold: Fold, x: &Tensor) {
    let (outer, n, inner) = (x.shape[0], x.shape[1], x.shape[2]);
    let (segments, strips) = (n.div_ceil(SEGMENT), inner.div_ceil(WIDTH));
    let (out, x, op) = (Line::of(out), Line::of(x), joining(fold).binary());
    split(outer * segments * strips, n.min(SEGMENT) * inner.min(WIDTH), &|tasks| {
        let [total, spare, values, squares] = &mut <[Vec<L>; 4]>::default();
        for task in tasks {
            let (slab, column) = (task / strips, task % strips * WIDTH);
            let rows = SEGMENT.min(n - slab % segments * SEGMENT);
            let x = x.part((slab / segments * n + slab % segments * SEGMENT) * inner, rows * inner);
            // Short rows are taken several at a time, and those partial results joined afterwards.
            let width = WIDTH.min(inner - column);
            let together = (WIDTH / inner).clamp(1, rows);
            total.clear();
            for row in (0..rows).step_by(together) {
                let mut terms = x.part(row * inner + column, together * width).read(values);
                if fold == Fold::SumOfSquares {
                    L::binary(Binary::Mul, sized(squares, terms.len()), terms, terms);
                    terms = &squares[..terms.len()];
                }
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
