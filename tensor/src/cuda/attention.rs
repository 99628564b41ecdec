//! Attention, which never holds the whole matrix of scores of a long sequence.
//!
//! A few queries, as in decoding, take one kernel that reads keys and values where they lie. More are
//! taken in strips, whose products go through cuBLAS in the accumulator dtype.

use std::ops::Range;

use super::Gpu;
use super::blas::Write::{Add, Replace};
use super::launch::{Argument, Launch, Words};
use super::source::File;
use crate::kernels::Kernels;
use crate::{Attention, Result, Tensor};

/// The most positions, and the largest head, that `attend` takes. It has as many threads at most.
const FEW_POSITIONS: usize = 4;
const ATTEND_THREADS: usize = 512;
/// A strip has at most this many positions, and this many scores unless one position has more.
const STRIP_POSITIONS: usize = 256;
const STRIP_SCORES: usize = 1 << 26;

/// `Heads` of `kernels/attention.cu`: a `[b, h, s, d]` tensor with dense rows.
struct Heads<'a>(&'a Tensor);

impl Argument for Heads<'_> {
    fn append_to(self, words: &mut Words) {
        self.0.append_to(words);
        [0, 1, 2].map(|dim| self.0.strides[dim]).append_to(words);
    }
}

/// The sizes of one call, and who sees what.
struct Problem<'a> {
    gpu: &'a Gpu,
    q: &'a Tensor,
    how: &'a Attention,
    /// Query `i` sees the keys below `i + reach`, of the first `keys`. Nobody sees the others.
    reach: i64,
    keys: usize,
}

impl<'a> Problem<'a> {
    fn new(gpu: &'a Gpu, q: &'a Tensor, k: &Tensor, how: &'a Attention) -> Self {
        let (positions, keys) = (q.shape[2] as i64, k.shape[2] as i64);
        let reach = how.causal.map_or(keys, |offset| offset.clamp(-positions, keys) + 1);
        Self { gpu, q, how, reach, keys: (positions - 1 + reach).clamp(0, keys) as usize }
    }

    /// Every kernel takes the `Problem` of `kernels/attention.cu` first.
    fn kernel(&self, name: &'static std::ffi::CStr) -> Launch<'a> {
        let Attention { scale, group, first_head, first_kv_head, .. } = *self.how;
        self.gpu
            .kernel(File::Attention, self.q.dtype, name)
            .with([0, 1, 2, 3].map(|dim| self.q.shape[dim]))
            .with(self.keys)
            .with(self.reach)
            .with([group, first_head, first_kv_head])
            .with(scale)
    }

    /// Room for `[b * h, rows, columns]` in the accumulator dtype.
    fn scratch(&self, rows: usize, columns: usize) -> Result<Tensor> {
        let shape = [self.q.shape[0] * self.q.shape[1], rows, columns];
        Tensor::empty(&shape, self.q.dtype.accumulator(), self.q.device())
    }

    fn zeros(&self, rows: usize) -> Result<Tensor> {
        self.scratch(rows, self.q.shape[3])?.computed(|gpu, out| gpu.fill(out, 0.into()))
    }

    /// A tensor shaped like the queries, as a [`scratch`](Self::scratch).
    fn widened(&self, x: &Tensor) -> Result<Tensor> {
        self.scratch(x.shape[2], x.shape[3])?
            .computed(|gpu, out| gpu.copy(&out.reshape(x.shape())?, x))
    }

    /// The visible keys or values of each q head, as a [`scratch`](Self::scratch).
    fn spread(&self, x: &Tensor) -> Result<Tensor> {
        self.scratch(self.keys, x.shape[3])?.computed(|_, out| {
            self.kernel(c"spread_heads").with(out).with(Heads(x)).over_threads(out.numel())
        })
    }

    /// The positions of each strip, and how many keys its last position sees.
    fn strips(&self) -> impl Iterator<Item = (Range<usize>, usize)> {
        let [batch, heads, positions] = [0, 1, 2].map(|dim| self.q.shape[dim]);
        let step = (STRIP_SCORES / (batch * heads) / self.keys.max(1)).clamp(1, STRIP_POSITIONS);
        (0..positions).step_by(step).map(move |start| {
            let end = positions.min(start + step);
            (start..end, (end as i64 - 1 + self.reach).clamp(0, self.keys as i64) as usize)
        })
    }

    /// Each of `rows` times each of `columns`.
    fn products(&self, rows: &Tensor, columns: &Tensor) -> Result<Tensor> {
        self.scratch(rows.shape[1], columns.shape[1])?
            .computed(|_, out| self.gpu.multiply(out, Replace, rows, &columns.transpose(1, 2)?))
    }
}

pub(super) fn forward(
    gpu: &Gpu,
    [out, lse]: [&Tensor; 2],
    [q, k, v]: [&Tensor; 3],
    how: &Attention,
) -> Result<()> {
    let (problem, [queries, size]) = (Problem::new(gpu, q, k, how), q.rows());
    if q.shape[2] <= FEW_POSITIONS && size <= ATTEND_THREADS {
        let launch = problem.kernel(c"attend").with(lse).with([out, q, k, v].map(Heads));
        return launch.over_blocks(queries, problem.keys.clamp(size, ATTEND_THREADS));
    }
    let (q, k, v) = (problem.widened(q)?, problem.spread(k)?, problem.spread(v)?);
    let result = problem.zeros(q.shape[1])?;
    for (positions, keys) in problem.strips() {
        let strip = |x: &Tensor| x.narrow(1, positions.start, positions.len());
        let scores = problem.products(&strip(&q)?, &k.narrow(1, 0, keys)?)?;
        problem
            .kernel(c"weigh")
            .with([&scores, lse])
            .with([positions.start, positions.len(), keys])
            .over_rows(q.shape[0] * positions.len(), keys)?;
        if keys > 0 {
            gpu.multiply(&strip(&result)?, Replace, &scores, &v.narrow(1, 0, keys)?)?;
        }
    }
    gpu.copy(out, &result.reshape(out.shape())?)
}

pub(super) fn backward(
    gpu: &Gpu,
    grads: [&Tensor; 3],
    [q, k, v]: [&Tensor; 3],
    [out, lse, grad]: [&Tensor; 3],
    how: &Attention,
) -> Result<()> {
    let problem = Problem::new(gpu, q, k, how);
    let (q, k, v) = (problem.widened(q)?, problem.spread(k)?, problem.spread(v)?);
    let grad = problem.widened(grad)?;
    let (dq, dk, dv) =
        (problem.zeros(q.shape[1])?, problem.zeros(problem.keys)?, problem.zeros(problem.keys)?);
    for (positions, keys) in problem.strips().filter(|(_, keys)| *keys > 0) {
        let strip = |x: &Tensor| x.narrow(1, positions.start, positions.len());
        let seen = |x: &Tensor| x.narrow(1, 0, keys);
        let weights = problem.products(&strip(&q)?, &seen(&k)?)?;
        let slopes = problem.products(&strip(&grad)?, &seen(&v)?)?;
        problem
            .kernel(c"weigh_grad")
            .with([&weights, &slopes, lse, &grad])
            .with(Heads(out))
            .with([positions.start, positions.len(), keys])
            .over_rows(q.shape[0] * positions.len(), keys)?;
        gpu.multiply(&strip(&dq)?, Replace, &slopes, &seen(&k)?)?;
        gpu.multiply(&seen(&dk)?, Add, &slopes.transpose(1, 2)?, &strip(&q)?)?;
        gpu.multiply(&seen(&dv)?, Add, &weights.transpose(1, 2)?, &strip(&grad)?)?;
    }
    gpu.copy(grads[0], &dq.reshape(grads[0].shape())?)?;
    [(grads[1], dk), (grads[2], dv)].iter().try_for_each(|(sums, terms)| {
        let launch = problem.kernel(c"sum_heads").with(Heads(sums)).with(terms);
        launch.with([sums.shape[1], sums.shape[2]]).over_threads(sums.numel())
    })
}
