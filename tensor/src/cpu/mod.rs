//! Kernels for the processor.
//!
//! Kernels see tensors as `line`s, which they widen to one of three `lane` types and hand to loops
//! that `simd` compiles for each instruction set. The other modules are the kernels themselves.

mod attention;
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

use std::ops::Range;

use self::attention::{backward, forward};
use self::elementwise::{adamw, binary, combine, fill, select, unary};
use self::index::scatter_add;
use self::lane::{in_float, in_lane};
use self::reduce::Fold;
use self::rows::{cross_entropy_grad, norm, norm_backward, rope, softmax};
use crate::kernels::{AdamWTensors, Kernels, Norm, Operand, Softmax};
use crate::{Attention, Binary, Distribution, RandomKey, Reduction, Result, Scalar, Tensor, Unary};

pub(crate) struct Cpu;

impl Kernels for Cpu {
    fn transfer(&self, out: &Tensor, x: &Tensor) -> Result<()> {
        self.copy(out, x)
    }

    fn copy(&self, out: &Tensor, x: &Tensor) -> Result<()> {
        elementwise::copy(out, x)
    }

    fn fill(&self, out: &Tensor, value: Scalar) -> Result<()> {
        in_lane!(out.dtype, fill(out, value));
        Ok(())
    }

    fn unary(&self, out: &Tensor, op: Unary, x: &Tensor) -> Result<()> {
        in_lane!(x.dtype, unary(out, op, x));
        Ok(())
    }

    fn binary(&self, out: &Tensor, op: Binary, a: &Tensor, b: Operand<'_>) -> Result<()> {
        in_lane!(a.dtype, binary(out, op, a, b));
        Ok(())
    }

    fn select(&self, out: &Tensor, condition: &Tensor, a: &Tensor, b: &Tensor) -> Result<()> {
        in_lane!(a.dtype, select(out, condition, a, b));
        Ok(())
    }

    fn combine(&self, out: &Tensor, op: Reduction, parts: &[&Tensor]) -> Result<()> {
        in_lane!(out.dtype, combine(out, op, parts));
        Ok(())
    }

    fn reduce(&self, out: &Tensor, op: Reduction, x: &Tensor) -> Result<()> {
        if x.dtype.is_float() || out.dtype.is_float() {
            reduce::reduce::<f64>(out, Fold::Plain(op), x)
        } else {
            reduce::reduce::<i64>(out, Fold::Plain(op), x)
        }
    }

    fn sum_of_squares(&self, out: &Tensor, parts: &[Tensor]) -> Result<()> {
        reduce::sum_of_squares(out, parts)
    }

    fn cumsum(&self, out: &Tensor, x: &Tensor, reverse: bool) -> Result<()> {
        if x.dtype.is_float() {
            reduce::cumsum(out, x, reverse, |a: f64, b| a + b);
        } else {
            reduce::cumsum(out, x, reverse, i64::wrapping_add);
        }
        Ok(())
    }

    fn top_k(&self, indices: &Tensor, x: &Tensor, largest: bool) -> Result<()> {
        reduce::top_k(indices, x, largest);
        Ok(())
    }

    fn locate(
        &self,
        out: &Tensor,
        ids: &Tensor,
        held: &[Range<usize>],
        size: usize,
        ignore: Option<i64>,
    ) -> Result<()> {
        index::locate(out, ids, held, size, ignore)
    }

    fn gather(&self, out: &Tensor, x: &Tensor, dim: usize, ids: &Tensor) -> Result<()> {
        index::gather(out, x, dim, ids)
    }

    fn scatter(&self, out: &Tensor, dim: usize, ids: &Tensor, src: &Tensor) -> Result<()> {
        index::scatter(out, dim, ids, src)
    }

    fn scatter_add(&self, out: &Tensor, dim: usize, ids: &Tensor, src: &Tensor) -> Result<()> {
        in_lane!(out.dtype, scatter_add(out, dim, ids, src))
    }

    fn matmul(&self, out: &Tensor, a: &Tensor, b: &Tensor) -> Result<()> {
        matmul::matmul(out, a, b);
        Ok(())
    }

    fn softmax(&self, out: &Tensor, kind: Softmax, x: &Tensor) -> Result<()> {
        in_float!(x.dtype, softmax(out, kind, x));
        Ok(())
    }

    fn cross_entropy_grad(
        &self,
        out: &Tensor,
        operands: [&Tensor; 4],
        on_target: f64,
        everywhere: f64,
    ) -> Result<()> {
        in_float!(out.dtype, cross_entropy_grad(out, operands, on_target, everywhere));
        Ok(())
    }

    fn norm(&self, out: &Tensor, x: &Tensor, how: Norm<'_>, bias: Option<&Tensor>) -> Result<()> {
        in_float!(x.dtype, norm(out, x, how, bias));
        Ok(())
    }

    fn norm_backward(
        &self,
        out: [&Tensor; 2],
        x: &Tensor,
        how: Norm<'_>,
        grad: &Tensor,
    ) -> Result<()> {
        in_float!(x.dtype, norm_backward(out, x, how, grad))
    }

    fn rope(&self, out: &Tensor, x: &Tensor, tables: [&Tensor; 2], inverse: bool) -> Result<()> {
        in_float!(x.dtype, rope(out, x, tables, inverse));
        Ok(())
    }

    fn attention(
        &self,
        out: [&Tensor; 2],
        _: Option<&Tensor>,
        qkv: [&Tensor; 3],
        how: &Attention,
    ) -> Result<()> {
        in_float!(qkv[0].dtype, forward(out, qkv, how));
        Ok(())
    }

    fn attention_backward(
        &self,
        grads: [&Tensor; 3],
        _: Option<&Tensor>,
        qkv: [&Tensor; 3],
        forward: [&Tensor; 3],
        how: &Attention,
    ) -> Result<()> {
        in_float!(qkv[0].dtype, backward(grads, qkv, forward, how));
        Ok(())
    }

    fn random(
        &self,
        out: &Tensor,
        distribution: Distribution,
        key: RandomKey,
        offsets: &[Vec<u64>],
    ) -> Result<()> {
        random::random(out, distribution, key, offsets);
        Ok(())
    }

    fn sample(&self, out: [&Tensor; 2], logits: &Tensor, settings: &Tensor) -> Result<()> {
        sample::sample(out, logits, settings)
    }

    fn adamw(&self, updates: &[AdamWTensors<'_>], factors: &Tensor) -> Result<()> {
        let factors = factors.to_vec::<f64>()?;
        let (shared, each) = factors.split_at(5);
        for (AdamWTensors { state, rounded, grad }, own) in updates.iter().zip(each.chunks(3)) {
            in_float!(grad.dtype, adamw(*state, grad, shared, own));
            rounded.map_or(Ok(()), |rounded| self.copy(rounded, state[0]))?;
        }
        Ok(())
    }
}
