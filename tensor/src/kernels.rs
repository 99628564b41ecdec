//! The seam between operators and devices.

use std::ops::Range;

use crate::{
    Attention, Binary, Device, Distribution, Error, ErrorKind, RandomKey, Reduction, Result,
    Scalar, Tensor, Unary, usage,
};

/// The primitives that a device supplies. Operators have checked the arguments and made the results.
///
/// Unless a method says otherwise:
/// - results come first. They are contiguous, hold arbitrary values, overlap no operand, and are
///   seen by nobody else, so the kernel writes through [`Tensor::ptr`];
/// - no tensor is empty, all are on this device, and all share one dtype;
/// - operands may have any strides, zero included;
/// - a GPU queues the work, so it reports a [`bad_index`] from a later transfer to the host;
/// - half precision is computed in `f32` and rounded once, and any nonzero byte is a true `Bool`.
pub(crate) trait Kernels: Sync {
    /// Copies between contiguous tensors, of which one is on this device and one on another.
    fn transfer(&self, out: &Tensor, x: &Tensor) -> Result<()>;

    /// Copies `x` into `out`, which may be strided and of another dtype. Floats become integers by
    /// truncating to `i64` (saturating, NaN as 0), and `i64` becomes narrower by wrapping.
    fn copy(&self, out: &Tensor, x: &Tensor) -> Result<()>;

    /// Sets every element to `value`, converted as by [`copy`](Self::copy).
    fn fill(&self, out: &Tensor, value: Scalar) -> Result<()>;

    /// Applies a row of the table in [`crate::pointwise`]. Integers are computed in `i64`.
    fn unary(&self, out: &Tensor, op: Unary, x: &Tensor) -> Result<()>;

    /// As [`unary`](Self::unary). The operands have the shape of `out`; comparisons give `Bool`.
    fn binary(&self, out: &Tensor, op: Binary, a: &Tensor, b: Operand<'_>) -> Result<()>;

    /// Takes `a` where the `Bool` condition holds, else `b`. All have the shape of `out`.
    fn select(&self, out: &Tensor, condition: &Tensor, a: &Tensor, b: &Tensor) -> Result<()>;

    /// Reduces two or more contiguous tensors elementwise, in the order given.
    fn combine(&self, out: &Tensor, op: Reduction, parts: &[&Tensor]) -> Result<()>;

    /// Folds the middle dim of the contiguous `x` `[outer, n, inner]` into `outer * inner` results
    /// of any dtype. The arithmetic is in floats if either dtype is a float.
    fn reduce(&self, out: &Tensor, op: Reduction, x: &Tensor) -> Result<()>;

    /// [`Tensor::sum_of_squares`] of one or more contiguous floats, of any dtypes.
    fn sum_of_squares(&self, out: &Tensor, parts: &[Tensor]) -> Result<()>;

    /// Running sums along the last dim of the contiguous `x`.
    fn cumsum(&self, out: &Tensor, x: &Tensor, reverse: bool) -> Result<()>;

    /// [`Tensor::topk`] along the last dim of the contiguous `x`, giving only the `I64` indices.
    fn top_k(&self, indices: &Tensor, x: &Tensor, largest: bool) -> Result<()>;

    /// [`Tensor::locate`] of contiguous `I64` ids. Fails with [`bad_index`].
    fn locate(
        &self,
        out: &Tensor,
        ids: &Tensor,
        held: &[Range<usize>],
        size: usize,
        ignore: Option<i64>,
    ) -> Result<()>;

    /// [`Tensor::gather`]. `x` may be empty along `dim`. Fails with [`bad_index`].
    fn gather(&self, out: &Tensor, x: &Tensor, dim: usize, ids: &Tensor) -> Result<()>;

    /// Writes each element of `src` where [`gather`](Self::gather) would read it from `out`, which
    /// may be strided, or empty along `dim`. Fails with [`bad_index`].
    fn scatter(&self, out: &Tensor, dim: usize, ids: &Tensor, src: &Tensor) -> Result<()>;

    /// [`Tensor::scatter_add`] onto the values in `out`, which may be empty along `dim`, and is
    /// in the accumulator dtype of `src`. Fails with [`bad_index`].
    fn scatter_add(&self, out: &Tensor, dim: usize, ids: &Tensor, src: &Tensor) -> Result<()>;

    /// Floats `[batch, m, k]` times `[batch, k, n]`. `out` has those `batch * m * n` elements in
    /// some shape, and may be in the accumulator dtype.
    fn matmul(&self, out: &Tensor, a: &Tensor, b: &Tensor) -> Result<()>;

    /// One of the softmax family, over the last dim of the contiguous `x`.
    fn softmax(&self, out: &Tensor, kind: Softmax, x: &Tensor) -> Result<()>;

    /// [`Tensor::softmax_cross_entropy_grad`] of the contiguous `[logits, lse, target, scale]`.
    /// A target outside the row matches no class.
    fn cross_entropy_grad(
        &self,
        out: &Tensor,
        operands: [&Tensor; 4],
        on_target: f64,
        everywhere: f64,
    ) -> Result<()>;

    /// [`Tensor::norm`] of contiguous operands.
    fn norm(&self, out: &Tensor, x: &Tensor, norm: Norm<'_>, bias: Option<&Tensor>) -> Result<()>;

    /// [`Tensor::norm_backward`] of contiguous operands, into `[dx, dweight]`.
    fn norm_backward(
        &self,
        out: [&Tensor; 2],
        x: &Tensor,
        norm: Norm<'_>,
        grad: &Tensor,
    ) -> Result<()>;

    /// [`Tensor::rope`]. The tables are contiguous. `out` is a permutation of a contiguous tensor,
    /// and its last dim, like that of `x`, has stride 1.
    fn rope(&self, out: &Tensor, x: &Tensor, tables: [&Tensor; 2], inverse: bool) -> Result<()>;

    /// [`Tensor::attention`] of `[q, k, v]` into `[out, lse]`. `out` is a `[b, h, s, d]` view of
    /// `[b, s, h, d]` memory. The last dim of every operand has stride 1. A query that sees no key
    /// has an `lse` of minus infinity. The bounds in `how` are `[b, s]`.
    ///
    /// A GPU that should split the keys among few queries gets scratch `parts`, of shape
    /// `[b, h, s, splits, d + 1]`.
    fn attention(
        &self,
        out: [&Tensor; 2],
        parts: Option<&Tensor>,
        qkv: [&Tensor; 3],
        how: &Attention,
    ) -> Result<()>;

    /// [`Tensor::attention_backward`] into `[dq, dk, dv]`, given `[out, lse, grad]`. Results are laid
    /// out, and operands constrained, as in [`attention`](Self::attention); `lse` is contiguous.
    /// A GPU gets scratch `stats`, of shape `[b, h, s, 2]`.
    fn attention_backward(
        &self,
        grads: [&Tensor; 3],
        stats: Option<&Tensor>,
        qkv: [&Tensor; 3],
        forward: [&Tensor; 3],
        how: &Attention,
    ) -> Result<()>;

    /// [`Tensor::random`]. `cpu/random.rs` defines the bits that every device must produce.
    fn random(
        &self,
        out: &Tensor,
        distribution: Distribution,
        key: RandomKey,
        offsets: &[Vec<u64>],
    ) -> Result<()>;

    /// [`Tensor::sample`] of contiguous logits, into `[tokens, logprobs]`. `settings` has the four
    /// `I64` words of each row's `Sampling`.
    fn sample(&self, out: [&Tensor; 2], logits: &Tensor, settings: &Tensor) -> Result<()>;

    /// Updates parameters of one dtype in place. The `F64` `factors` start with five for all: eps, the
    /// factor on the gradients, `1 - beta1`, `beta2` and `1 - beta2`. Three for each follow: the step
    /// size, the factor on the root of the second moment, and that on the value.
    fn adamw(&self, updates: &[AdamWTensors<'_>], factors: &Tensor) -> Result<()>;
}

/// The right side of a binary operator.
#[derive(Clone, Copy)]
pub(crate) enum Operand<'a> {
    Tensor(&'a Tensor),
    Scalar(Scalar),
}

/// The contiguous tensors of an `AdamWUpdate`.
pub(crate) struct AdamWTensors<'a> {
    pub state: [&'a Tensor; 3],
    pub rounded: Option<&'a Tensor>,
    pub grad: Tensor,
}

/// What [`Kernels::softmax`] gives for a row.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Softmax {
    Probabilities,
    Log,
    /// One number, in the accumulator dtype.
    LogSumExp,
}

/// What the forward and backward passes of a norm share.
#[derive(Clone, Copy)]
pub(crate) struct Norm<'a> {
    pub weight: &'a Tensor,
    pub eps: f64,
    pub center: bool,
}

/// The kernels of a device that holds values.
#[inline]
pub(crate) fn of(device: Device) -> Result<&'static dyn Kernels> {
    match device {
        Device::Cpu => Ok(&crate::cpu::Cpu),
        #[cfg(feature = "cuda")]
        Device::Cuda(ordinal) => Ok(crate::cuda::Gpu::get(ordinal)?),
        _ => Err(unavailable(device)),
    }
}

pub(crate) fn unavailable(device: Device) -> Error {
    let message = format!("device {device} is not available: build with the `cuda` feature");
    Error::new(ErrorKind::Backend, message)
}

pub(crate) fn bad_index(index: i64, size: usize) -> Error {
    usage!("index {index} is out of range for size {size}")
}
