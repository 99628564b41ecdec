//! Attention in blocks, with a running softmax, so that no whole matrix of scores is ever held.
//!
//! The q heads that share a kv head are stacked into one block of rows, so keys and values are read
//! once for all of them. A single position makes a block of few rows, which the product streams.

use std::ops::Range;

use smallvec::SmallVec;

use super::lane::Float;
use super::line::{Line, sized};
use super::matmul::{Matrix, multiply};
use super::rows::shift_for;
use super::simd::{self, vectorized};
use crate::Tensor;
use crate::context::split;
use crate::kernel::Attention;

/// About how many query rows, and at most how many keys, meet in one block.
const ROWS: usize = 96;
const KEYS: usize = 384;

/// Some positions of all the q heads that use one kv head. Its rows run by position, then head.
struct Block {
    batch: usize,
    kv_head: usize,
    heads: Range<usize>,
    positions: Range<usize>,
    /// The keys that each position sees.
    seen: SmallVec<[Range<usize>; 1]>,
}

impl Block {
    /// How many positions a block has, and how many blocks each kv head has.
    fn cut(q: &Tensor, how: &Attention<&Tensor>) -> (usize, usize) {
        let positions = (ROWS / how.group.min(q.shape[1])).max(1);
        (positions, q.shape[2].div_ceil(positions))
    }

    /// Block `index` of a `pair`, which counts through batches and kv heads.
    fn new(q: &Tensor, k: &Tensor, how: &Attention<&Tensor>, pair: usize, index: usize) -> Self {
        let (batch, kv_head) = (pair / k.shape[1], pair % k.shape[1]);
        let first_head = |kv_head: usize| {
            let global = how.first_kv_head.saturating_add(kv_head).saturating_mul(how.group);
            global.saturating_sub(how.first_head).min(q.shape[1])
        };
        let (step, _) = Self::cut(q, how);
        let (positions, keys) = (index * step..q.shape[2].min((index + 1) * step), k.shape[2]);
        let bound = |bounds: &Tensor, position| {
            Line::row(bounds, batch).get::<i64>(position).clamp(0, keys as i64) as usize
        };
        let seen = |position| {
            let start = how.starts.as_ref().map_or(0, |starts| bound(starts, position));
            start..how.ends.as_ref().map_or(keys, |ends| bound(ends, position))
        };
        Self {
            batch,
            kv_head,
            heads: first_head(kv_head)..first_head(kv_head + 1),
            seen: positions.clone().map(seen).collect(),
            positions,
        }
    }

    fn rows(&self) -> usize {
        self.heads.len() * self.positions.len()
    }

    fn position(&self, row: usize) -> usize {
        self.positions.start + row / self.heads.len()
    }

    /// A row's head and position.
    fn place(&self, row: usize) -> (usize, usize) {
        (self.heads.start + row % self.heads.len(), self.position(row))
    }

    /// A row of a `[b, h, s, d]` tensor.
    fn line<'a>(&self, tensor: &'a Tensor, row: usize) -> Line<'a> {
        let (head, position) = self.place(row);
        Matrix::of(tensor, &[self.batch, head]).row(position)
    }

    /// A row's element of a `[b, h, s]` tensor.
    fn element<'a>(&self, tensor: &'a Tensor, row: usize) -> Line<'a> {
        let (head, position) = self.place(row);
        Matrix::of(tensor, &[self.batch]).row(head).part(position, 1)
    }

    /// The block's rows of `tensor`, times `scale`.
    fn read<'s, R: Float>(&self, tensor: &Tensor, scale: R, scratch: &'s mut Vec<R>) -> &'s [R] {
        let values = sized(scratch, self.rows() * tensor.shape[3]);
        for (row, values) in values.chunks_mut(tensor.shape[3]).enumerate() {
            self.line(tensor, row).read_into(values);
        }
        simd::shift_and_scale(values, R::ZERO, scale);
        values
    }

    /// The runs of keys from the first that some row sees to the last.
    fn spans(&self) -> impl Iterator<Item = Range<usize>> {
        let seen = || self.seen.iter().filter(|keys| !keys.is_empty() && !self.heads.is_empty());
        let start = seen().map(|keys| keys.start).min().unwrap_or(0);
        let end = seen().map(|keys| keys.end).max().unwrap_or(0);
        (start..end).step_by(KEYS).map(move |start| start..end.min(start + KEYS))
    }

    /// Sets a row's entries for the keys of `span` that it does not see. Rows keep their length, so
    /// that loops over them have no ragged ends.
    fn hide<R: Float>(&self, row: usize, span: &Range<usize>, entries: &mut [R], value: R) {
        let seen = &self.seen[row / self.heads.len()];
        let within = |key: usize| key.clamp(span.start, span.end) - span.start;
        entries[..within(seen.start)].fill(value);
        entries[within(seen.end)..].fill(value);
    }

    /// The keys or values of `span`.
    fn matrix<'a>(&self, tensor: &'a Tensor, span: &Range<usize>) -> Matrix<'a> {
        Matrix::of(tensor, &[self.batch, self.kv_head]).rows(span.clone())
    }
}

pub(super) unsafe fn forward<R: Float>(
    [out, lse]: [&Tensor; 2],
    [q, k, v]: [&Tensor; 3],
    how: &Attention<&Tensor>,
) {
    let (size, (positions, blocks)) = (q.shape[3], Block::cut(q, how));
    let cost = positions.min(q.shape[2]) * k.shape[2] * size;
    split(k.shape[0] * k.shape[1] * blocks, cost, &|tasks| {
        let [queries, scores, totals, maxes, sums] = &mut <[Vec<R>; 5]>::default();
        for task in tasks {
            // Early and late positions alternate, since under a causal mask their costs differ.
            let turn = task % blocks;
            let index = if turn % 2 == 0 { blocks - 1 - turn / 2 } else { turn / 2 };
            let block = Block::new(q, k, how, task / blocks, index);
            let rows = block.rows();
            let queries = Matrix::dense(block.read(q, R::of(how.scale), queries), size);
            let totals = filled(totals, rows * size, R::ZERO);
            let (maxes, sums) = (filled(maxes, rows, R::NEG_INFINITY), filled(sums, rows, R::ZERO));
            for span in block.spans() {
                let scores = sized(scores, rows * span.len());
                multiply(scores, false, queries, block.matrix(k, &span).transposed());
                for (row, scores) in scores.chunks_mut(span.len()).enumerate() {
                    block.hide(row, &span, scores, R::NEG_INFINITY);
                    let (old, top) = (maxes[row], simd::max(scores));
                    if top > old {
                        maxes[row] = top;
                    }
                    let shift = shift_for(maxes[row]);
                    if top > old && sums[row] != R::ZERO {
                        let fade = (old - shift).exp();
                        sums[row] *= fade;
                        simd::shift_and_scale(&mut totals[row * size..][..size], R::ZERO, fade);
                    }
                    simd::exp_minus(scores, shift);
                    sums[row] += simd::sum(scores);
                }
                multiply(totals, true, Matrix::dense(scores, span.len()), block.matrix(v, &span));
            }
            for (row, total) in totals.chunks_mut(size).enumerate() {
                if sums[row] == R::ZERO {
                    total.fill(R::ZERO);
                } else {
                    simd::shift_and_scale(total, R::ZERO, R::ONE / sums[row]);
                }
                let log = shift_for(maxes[row]) + sums[row].ln();
                // SAFETY: each block has its own rows of the results.
                unsafe {
                    block.line(out, row).store(total);
                    block.element(lse, row).store(&[log]);
                }
            }
        }
    });
}

pub(super) unsafe fn backward<R: Float>(
    [dq, dk, dv]: [&Tensor; 3],
    [q, k, v]: [&Tensor; 3],
    [out, lse, grad]: [&Tensor; 3],
    how: &Attention<&Tensor>,
) {
    let (size, keys, scale) = (q.shape[3], k.shape[2], R::of(how.scale));
    split(k.shape[0] * k.shape[1], q.shape[2] * keys * size, &|pairs| {
        let [queries, grads, outs, weights, slopes, dqs, dks, dvs] = &mut <[Vec<R>; 8]>::default();
        for pair in pairs {
            let (dks, dvs) = (filled(dks, keys * size, R::ZERO), filled(dvs, keys * size, R::ZERO));
            for index in 0..Block::cut(q, how).1 {
                let block = Block::new(q, k, how, pair, index);
                let (rows, grads) = (block.rows(), block.read(grad, R::ONE, grads));
                // Each row's logsumexp, and the mean under its softmax of its weights' gradients.
                let statistics: Vec<(R, R)> = (grads.chunks(size).enumerate())
                    .map(|(row, grad)| {
                        let mean = simd::dot(grad, block.line(out, row).read(outs));
                        (shift_for(block.element(lse, row).get(0)), mean)
                    })
                    .collect();
                let queries = Matrix::dense(block.read(q, scale, queries), size);
                let (grads, dqs) = (Matrix::dense(grads, size), filled(dqs, rows * size, R::ZERO));
                for span in block.spans() {
                    let len = span.len();
                    let (weights, slopes) = (sized(weights, rows * len), sized(slopes, rows * len));
                    multiply(weights, false, queries, block.matrix(k, &span).transposed());
                    multiply(slopes, false, grads, block.matrix(v, &span).transposed());
                    for (row, &(lse, mean)) in statistics.iter().enumerate() {
                        let (weights, slopes) =
                            (&mut weights[row * len..][..len], &mut slopes[row * len..][..len]);
                        block.hide(row, &span, weights, R::NEG_INFINITY);
                        block.hide(row, &span, slopes, R::ZERO);
                        simd::exp_minus(weights, lse);
                        vectorized!(for (slope, &weight) in slopes.iter_mut().zip(&*weights) {
                            *slope = (*slope - mean) * weight;
                        });
                    }
                    let (weights, slopes) =
                        (Matrix::dense(weights, len), Matrix::dense(slopes, len));
                    let within = span.start * size..span.end * size;
                    multiply(&mut dvs[within.clone()], true, weights.transposed(), grads);
                    multiply(&mut dks[within], true, slopes.transposed(), queries);
                    multiply(dqs, true, slopes, block.matrix(k, &span));
                }
                simd::shift_and_scale(dqs, R::ZERO, scale);
                for (row, values) in dqs.chunks(size).enumerate() {
                    // SAFETY: each block has its own rows of the result.
                    unsafe { block.line(dq, row).store(values) };
                }
            }
            for (result, values) in [(dk, dks), (dv, dvs)] {
                for (key, values) in values.chunks(size).enumerate() {
                    // SAFETY: each kv head has its own rows of the results.
                    unsafe { Line::row(result, pair * keys + key).store(values) };
                }
            }
        }
    });
}

fn filled<R: Float>(scratch: &mut Vec<R>, len: usize, value: R) -> &mut [R] {
    scratch.clear();
    scratch.resize(len, value);
    scratch
}
