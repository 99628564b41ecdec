//! Kernels for the processor.
#![allow(unused_variables)]
use crate::kernels::*;
use crate::*;
use std::ops::Range;
pub(crate) struct Cpu;
impl Kernels for Cpu {
    fn transfer(&self, out: &Tensor, x: &Tensor) -> Result<()> {
        Err(unavailable(Device::Cpu))
    }
    fn copy(&self, out: &Tensor, x: &Tensor) -> Result<()> {
        Err(unavailable(Device::Cpu))
    }
    fn fill(&self, out: &Tensor, value: Scalar) -> Result<()> {
        Err(unavailable(Device::Cpu))
    }
    fn unary(&self, out: &Tensor, op: Unary, x: &Tensor) -> Result<()> {
        Err(unavailable(Device::Cpu))
    }
    fn binary(&self, out: &Tensor, op: Binary, a: &Tensor, b: Operand<'_>) -> Result<()> {
        Err(unavailable(Device::Cpu))
    }
    fn select(&self, out: &Tensor, condition: &Tensor, a: &Tensor, b: &Tensor) -> Result<()> {
        Err(unavailable(Device::Cpu))
    }
    fn combine(&self, out: &Tensor, op: Reduction, parts: &[&Tensor]) -> Result<()> {
        Err(unavailable(Device::Cpu))
    }
    fn reduce(&self, out: &Tensor, fold: Fold, x: &Tensor) -> Result<()> {
        Err(unavailable(Device::Cpu))
    }
    fn cumsum(&self, out: &Tensor, x: &Tensor, reverse: bool) -> Result<()> {
        Err(unavailable(Device::Cpu))
    }
    fn top_k(&self, indices: &Tensor, x: &Tensor, largest: bool) -> Result<()> {
        Err(unavailable(Device::Cpu))
    }
    fn locate(
        &self,
        out: &Tensor,
        ids: &Tensor,
        held: &[Range<usize>],
        size: usize,
        ignore: Option<i64>,
    ) -> Result<()> {
        Err(unavailable(Device::Cpu))
    }
    fn gather(&self, out: &Tensor, x: &Tensor, dim: usize, ids: &Tensor) -> Result<()> {
        Err(unavailable(Device::Cpu))
    }
    fn scatter_add(&self, out: &Tensor, dim: usize, ids: &Tensor, src: &Tensor) -> Result<()> {
        Err(unavailable(Device::Cpu))
    }
    fn matmul(&self, out: &Tensor, a: &Tensor, b: &Tensor) -> Result<()> {
        Err(unavailable(Device::Cpu))
    }
    fn softmax(&self, out: &Tensor, kind: Softmax, x: &Tensor) -> Result<()> {
        Err(unavailable(Device::Cpu))
    }
    fn cross_entropy_grad(
        &self,
        out: &Tensor,
        operands: [&Tensor; 4],
        on_target: f64,
        everywhere: f64,
    ) -> Result<()> {
        Err(unavailable(Device::Cpu))
    }
    fn norm(&self, out: &Tensor, x: &Tensor, norm: Norm<'_>, bias: Option<&Tensor>) -> Result<()> {
        Err(unavailable(Device::Cpu))
    }
    fn norm_backward(
        &self,
        out: [&Tensor; 2],
        x: &Tensor,
        norm: Norm<'_>,
        grad: &Tensor,
    ) -> Result<()> {
        Err(unavailable(Device::Cpu))
    }
    fn rope(&self, out: &Tensor, x: &Tensor, tables: [&Tensor; 2], inverse: bool) -> Result<()> {
        Err(unavailable(Device::Cpu))
    }
    fn attention(&self, out: [&Tensor; 2], qkv: [&Tensor; 3], how: &Attention) -> Result<()> {
        Err(unavailable(Device::Cpu))
    }
    fn attention_backward(
        &self,
        grads: [&Tensor; 3],
        qkv: [&Tensor; 3],
        forward: [&Tensor; 3],
        how: &Attention,
    ) -> Result<()> {
        Err(unavailable(Device::Cpu))
    }
    fn random(
        &self,
        out: &Tensor,
        distribution: Distribution,
        key: RandomKey,
        offsets: &[Vec<u64>],
    ) -> Result<()> {
        Err(unavailable(Device::Cpu))
    }
    fn adamw(&self, state: [&Tensor; 3], grad: &Tensor, step: &AdamWStep) -> Result<()> {
        Err(unavailable(Device::Cpu))
    }
}
