//! A kernel call as a value, and what a device supplies to run one.

use std::ops::Range;
use std::sync::Arc;

use crate::chain::Chain;
use crate::custom::CustomCall;
use crate::random::Draw;
use crate::{Binary, Error, Reduction, Result, Scalar, Tensor, Unary, usage};

/// Which kernel is called, with its attributes. Each says what it writes, then what it reads.
///
/// Unless a kernel says otherwise:
/// - what it writes is contiguous and holds arbitrary values, and what it reads may have any
///   strides, zero included;
/// - no tensor is empty, all are on one device, and all share one dtype and shape;
/// - a GPU queues the work, so it tells a rank of an index out of range at a later transfer to the host;
/// - half precision is computed in `f32` and rounded once, and any nonzero byte is a true `Bool`.
#[derive(Clone, Debug)]
pub enum Kernel {
    /// `[out]` from a contiguous `[x]` on another device.
    Transfer,
    /// `[out]`, which may be strided and of another dtype, from `[x]`. Floats become integers by
    /// truncating to `i64` (saturating, NaN as 0), and `i64` becomes narrower by wrapping.
    Copy,
    /// `[out]` from nothing. The value is converted as by [`Copy`](Self::Copy).
    Fill(Scalar),
    /// `[out]` from `[x]`. Integers are computed in `i64`.
    Unary(Unary),
    /// `[out]` from `[a, b]`, or from `[a]` and the scalar. Comparisons give `Bool`.
    Binary(Binary, Option<Scalar>),
    /// `[out]` from `[condition, a, b]`: `a` where the `Bool` condition holds.
    Select,
    /// The chain's results from its operands. Each is `f32`, half precision or `Bool`.
    Chain(Arc<Chain>),
    /// `[out]` from two or more contiguous tensors, reduced elementwise in the order given.
    Combine(Reduction),
    /// `[out]`, `outer * inner` results of any dtype, from the contiguous `[x]` of shape
    /// `[outer, n, inner]`. The arithmetic is in floats if either dtype is a float.
    Reduce(Reduction),
    /// `[out]`, one number, from one or more contiguous floats of any shapes and dtypes.
    SumOfSquares,
    /// `[out]` from the contiguous `[x]`: running sums along the last dim.
    CumSum {
        /// Whether they start from its end.
        reverse: bool,
    },
    /// The `I64` `[indices]` of [`Tensor::topk`] along the last dim of the contiguous `[x]`.
    TopK {
        /// Whether the largest come first.
        largest: bool,
    },
    /// `[out]` from contiguous `I64` `[ids]`.
    Locate(Arc<Locate>),
    /// `[out]` from `[table, ids]`, as [`Tensor::gather`]. The table may be empty along `dim`.
    Gather {
        /// The dim that the ids index.
        dim: usize,
    },
    /// Updates `[table]` from `[ids, values]`: each value goes where [`Gather`](Self::Gather) would
    /// read it. The table may be strided, or empty along `dim`. Or `[table, second]` from
    /// `[ids, values, second values]`.
    Scatter {
        /// The dim that the ids index.
        dim: usize,
    },
    /// As [`Scatter`](Self::Scatter), but adds. The table is contiguous, in the values' accumulator.
    ScatterAdd {
        /// The dim that the ids index.
        dim: usize,
    },
    /// `[out]` from floats `[a, b]` of shapes `[batch, m, k]` and `[batch, k, n]`. `out` has those
    /// `batch * m * n` elements in some shape, and may be in the accumulator dtype.
    MatMul,
    /// One `out` for each `b` of `[a, b..]`, as from [`MatMul`](Self::MatMul). The batch is 1, `a` is
    /// contiguous and has at most [`FEW_ROWS`] rows, and each `b` is the transpose of a contiguous matrix.
    /// There are at most [`MOST_SIBLINGS`].
    SiblingMatMul,
    /// `[out]` from floats `[a, b]`: one product for each group, which has the next so many rows.
    ///
    /// | `a` | `b` | `out` |
    /// |---|---|---|
    /// | `[rows, k]` | `[groups, k, n]` | `[rows, n]` |
    /// | `[m, rows]` | `[rows, n]` | `[groups, m, n]`, with zeros for a group that has no row |
    GroupedMatMul(Arc<[usize]>),
    /// `[out]` from the contiguous `[x]`, over its last dim.
    Softmax(Softmax),
    /// `[out]` from the contiguous `[logits, lse, target, scale]`. A target outside the row matches
    /// no class.
    CrossEntropyGrad {
        /// What is taken from the target's probability.
        on_target: f64,
        /// What is taken from every probability.
        everywhere: f64,
    },
    /// `[out]` from the contiguous `[x, weight]` or `[x, weight, bias]`.
    Norm(Norm),
    /// `[out, sum]` from the contiguous `[x, residual, weight]`, and perhaps a bias: the sum of the first
    /// two, and its [`Norm`](Self::Norm).
    AddNorm(Norm),
    /// `[dx, dweight]` from the contiguous `[x, weight, grad]`.
    NormBackward(Norm),
    /// `[out]`, a permutation of a contiguous tensor, from `[x, cos, sin]`. The tables are
    /// contiguous, and the last dims of `out` and `x` have stride 1. Or `[out, second]` from
    /// `[x, second, cos, sin]`.
    Rope {
        /// Whether it turns the other way.
        inverse: bool,
    },
    /// `[out, lse]` from `[q, k, v]`, then the `[b, s]` bounds that the heads name.
    ///
    /// `out` is a `[b, h, s, d]` view of `[b, s, h, d]` memory, and every last dim has stride 1. A
    /// query that sees no key has an `lse` of minus infinity. A GPU that should split the keys
    /// among few queries also gets scratch to write, of shape `[b, h, s, splits, d + 1]`.
    Attention(Grouping),
    /// `[dq, dk, dv]` from `[q, k, v, out, lse, grad]`, then the bounds. All is laid out as for
    /// [`Attention`](Self::Attention). A GPU also gets scratch to write, of shape `[b, h, s, 2]`.
    AttentionBackward(Grouping),
    /// `[out]` from the contiguous `I64` `[streams, table]`. The one number of `streams` is added to the
    /// key's. Only a GPU gets the [table](Draw::table). `cpu/random.rs` defines the bits that every device
    /// must produce.
    Random(Arc<Draw>),
    /// `[tokens, logprobs]` from the contiguous `[logits, settings]`, with four `I64` words of
    /// settings for each row.
    Sample,
    /// Updates `[value, first moment, second moment]` of each of some parameters from
    /// `[factors, gradients..]`. All are contiguous, and the gradients share a dtype.
    ///
    /// The `F64` factors start with four for all: eps, `1 - beta1`, `beta2` and `1 - beta2`. Four
    /// for each follow: the step size, and the factors on the root of the second moment, on the
    /// value and on the gradient. If the last is NaN, nothing of that parameter is written.
    AdamW {
        /// Whether each has a fourth tensor, which gets the new value in the gradient's dtype.
        rounds: bool,
    },
    /// `[out]` from one or more contiguous tensors, of any dtypes and shapes, which may be empty.
    Custom(Arc<CustomCall>),
}

pub(crate) const FEW_ROWS: usize = 4;
pub(crate) const MOST_SIBLINGS: usize = 4;

impl Kernel {
    /// The floating-point operations of products, of attention with no discount for a mask, and of
    /// users' kernels.
    #[inline]
    pub(crate) fn flops(&self, reads: &[&Tensor]) -> u128 {
        let (each, a, n) = match (self, reads) {
            (Self::MatMul | Self::GroupedMatMul(_), [a, b]) => (2, a, b.shape[b.ndim() - 1]),
            (Self::SiblingMatMul, [a, all @ ..]) => (2, a, all.iter().map(|b| b.shape[2]).sum()),
            (Self::Attention(_), [q, k, ..]) => (4, q, k.shape[2]),
            (Self::AttentionBackward(_), [q, k, ..]) => (10, q, k.shape[2]),
            (Self::Custom(call), _) => return call.flops(),
            _ => return 0,
        };
        each * a.numel() as u128 * n as u128
    }
}

/// The `[out, a, b]` of each group of a [`Kernel::GroupedMatMul`] that has rows, as batches of one.
pub(crate) fn groups(counts: &[usize], [out, a, b]: [&Tensor; 3]) -> Result<Vec<[Tensor; 3]>> {
    let (mut products, mut first) = (Vec::new(), 0);
    for (group, &count) in counts.iter().enumerate().filter(|(_, count)| **count > 0) {
        let rows = |x: &Tensor, dim| {
            let part = x.narrow(dim, first, count)?;
            part.as_batch([1, part.shape[0], part.shape[1]])
        };
        products.push(match b.ndim() {
            3 => [rows(out, 0)?, rows(a, 0)?, b.narrow(0, group, 1)?],
            _ => [out.narrow(0, group, 1)?, rows(a, 1)?, rows(b, 0)?],
        });
        first += count;
    }
    Ok(products)
}

/// What a device supplies.
pub(crate) trait Kernels: Sync {
    /// Runs one call.
    ///
    /// # Safety
    /// The tensors must be as `kernel` describes them and on this device, and nothing else may see
    /// those that are written. The functions that a device passes them to ask the same.
    unsafe fn run(&self, kernel: &Kernel, writes: &[&Tensor], reads: &[&Tensor]) -> Result<()>;
}

/// What [`Kernel::Softmax`] gives for a row.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Softmax {
    /// The softmax itself.
    Probabilities,
    /// Its logarithm.
    Log,
    /// One number, in the accumulator dtype.
    LogSumExp,
}

/// What the forward and backward passes of a norm share.
#[derive(Clone, Copy, Debug)]
pub struct Norm {
    /// What is added to the mean square.
    pub eps: f64,
    /// Whether the mean is taken away first, as in LayerNorm.
    pub center: bool,
}

/// Where [`Kernel::Locate`] looks for each id.
#[derive(Debug)]
pub struct Locate {
    /// Ascending runs, none of them empty. An id's result is its position in them, or -1.
    pub held: Vec<Range<usize>>,
    /// An id outside `0..size` is an error.
    pub size: usize,
    /// An id that gives -1 wherever it is.
    pub ignore: Option<i64>,
}

/// How queries meet keys.
///
/// Heads are numbered across all ranks: local q head `j` uses local kv head
/// `(first_head + j) / group - first_kv_head`.
///
/// Each query sees one range of keys, and one that sees none gives zeros. No kernel reads the keys
/// and values before the first or after the last that some query of their batch entry sees, so
/// anything may lie in the unused part of a cache.
#[derive(Clone, Debug)]
pub struct Attention<Bounds = Tensor> {
    /// The factor on each score.
    pub scale: f64,
    /// The first key that each query sees, as `I64` that broadcasts to `[b, s]`. Without it, key 0.
    pub starts: Option<Bounds>,
    /// Likewise the key after the last one. Both may lie beyond the keys.
    pub ends: Option<Bounds>,
    /// How many q heads share a kv head.
    pub group: usize,
    /// The number of the first q head here.
    pub first_head: usize,
    /// The number of the first kv head here.
    pub first_kv_head: usize,
}

/// An [`Attention`] whose bounds are among what a call reads.
pub type Grouping = Attention<()>;

impl<Bounds> Attention<Bounds> {
    /// Every query sees every key, and `group` q heads from the first on share each kv head.
    pub fn new(scale: f64, group: usize) -> Self {
        Self { scale, starts: None, ends: None, group, first_head: 0, first_kv_head: 0 }
    }

    /// The same, with the next of `others` in the place of each of its bounds.
    pub(crate) fn with<T>(&self, others: impl IntoIterator<Item = T>) -> Attention<T> {
        let Self { scale, group, first_head, first_kv_head, .. } = *self;
        let mut others = others.into_iter();
        let [starts, ends] =
            [&self.starts, &self.ends].map(|own| own.as_ref().and_then(|_| others.next()));
        Attention { scale, starts, ends, group, first_head, first_kv_head }
    }

    pub(crate) fn bounds(&self) -> impl Iterator<Item = &Bounds> {
        self.starts.iter().chain(&self.ends)
    }

    /// Whether `kv_heads` local kv heads serve `heads` local q heads.
    pub(crate) fn serves(&self, heads: usize, kv_heads: usize) -> bool {
        let held = |head: usize| {
            let kv_head = self.first_head.checked_add(head).and_then(|h| h.checked_div(self.group));
            kv_head.and_then(|h| h.checked_sub(self.first_kv_head)).is_some_and(|h| h < kv_heads)
        };
        heads == 0 || held(0) && held(heads - 1)
    }
}

pub(crate) fn bad_index(index: i64, size: usize) -> Error {
    usage!("index {index} is out of range for size {size}")
}
