//! Scaled dot-product attention with grouped kv heads.

use super::device_of;
use crate::{Device, Result, Tensor, ensure, kernels, usage};

/// How queries meet keys.
///
/// Heads are numbered across all ranks: local q head `j` uses local kv head
/// `(first_head + j) / group - first_kv_head`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Attention {
    /// The factor on each score.
    pub scale: f64,
    /// With `Some(offset)`, query `i` sees keys `0..=i + offset`. One that sees none gives zeros.
    pub causal: Option<i64>,
    /// How many q heads share a kv head.
    pub group: usize,
    /// The number of the first q head here.
    pub first_head: usize,
    /// The number of the first kv head here.
    pub first_kv_head: usize,
}

impl Attention {
    /// Checks the operands, and gives the shape of `q`.
    fn check(&self, q: &Tensor, k: &Tensor, v: &Tensor) -> Result<[usize; 4]> {
        let (&[b, h, s, d], &[_, kv, t, _]) = (q.shape(), k.shape()) else {
            return Err(usage!("attention needs [batch, heads, positions, size], not {q} and {k}"));
        };
        q.expect_float("attention")?;
        k.expect("the keys", q.dtype, &[b, kv, t, d])?;
        v.expect("the values", q.dtype, &[b, kv, t, d])?;
        ensure!(d > 0, "attention needs heads of some size, not {q}");
        let Self { group, first_head, first_kv_head, .. } = *self;
        let held = |head: usize| {
            let kv_head = first_head.checked_add(head).and_then(|head| head.checked_div(group));
            kv_head.and_then(|head| head.checked_sub(first_kv_head)).is_some_and(|head| head < kv)
        };
        ensure!(
            h == 0 || held(0) && held(h - 1),
            "{h} q heads from {first_head} on, in groups of {group}, need other kv heads than the \
             {kv} from {first_kv_head} on"
        );
        Ok([b, h, s, d])
    }
}

impl Tensor {
    /// Attention of queries `[b, h, s, d]` over keys and values `[b, kv, t, d]`.
    ///
    /// Gives the output, laid out as `[b, s, h, d]` so that merging its heads is a view, and each
    /// query's logsumexp `[b, h, s]` in the accumulator dtype.
    #[doc(hidden)]
    pub fn attention(&self, k: &Tensor, v: &Tensor, how: &Attention) -> Result<(Self, Self)> {
        let [b, h, s, _] = how.check(self, k, v)?;
        let device = device_of(&[self, k, v])?;
        let lse = Self::empty(&[b, h, s], self.dtype.accumulator(), device)?;
        let out = self.heads_inside(device)?.computed(|kernels, out| {
            if k.numel() == 0 {
                kernels.fill(&lse, f64::NEG_INFINITY.into())?;
                return kernels.fill(&out.transpose(1, 2)?, 0.into());
            }
            let qkv = [&self.with_dense_rows()?, &k.with_dense_rows()?, &v.with_dense_rows()?];
            kernels.attention([out, &lse], qkv, how)
        })?;
        Ok((out, lse))
    }

    /// The gradients of [`attention`](Self::attention) for queries, keys and values.
    #[doc(hidden)]
    pub fn attention_backward(
        &self,
        k: &Tensor,
        v: &Tensor,
        out: &Tensor,
        lse: &Tensor,
        grad: &Tensor,
        how: &Attention,
    ) -> Result<(Self, Self, Self)> {
        let [b, h, s, _] = how.check(self, k, v)?;
        out.expect("the output", self.dtype, self.shape())?;
        grad.expect("the gradient", self.dtype, self.shape())?;
        lse.expect("the logsumexp", self.dtype.accumulator(), &[b, h, s])?;
        let device = device_of(&[self, k, v, out, lse, grad])?;
        let grads = (self.heads_inside(device)?, k.heads_inside(device)?, v.heads_inside(device)?);
        let results = [&grads.0, &grads.1, &grads.2];
        if results.iter().all(|result| result.needs_values()) {
            let qkv = [&self.with_dense_rows()?, &k.with_dense_rows()?, &v.with_dense_rows()?];
            let forward = [&out.with_dense_rows()?, &*lse.dense()?, &grad.with_dense_rows()?];
            kernels::of(device)?.attention_backward(results, qkv, forward, how)?;
        } else {
            for result in results {
                result.transpose(1, 2)?.computed(|kernels, out| kernels.fill(out, 0.into()))?;
            }
        }
        Ok(grads)
    }

    /// An empty tensor like this `[b, h, s, d]` one, laid out as `[b, s, h, d]`.
    fn heads_inside(&self, device: Device) -> Result<Self> {
        Self::empty(&[0, 2, 1, 3].map(|dim| self.shape[dim]), self.dtype, device)?.transpose(1, 2)
    }
}
