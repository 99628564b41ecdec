//! Scaled dot-product attention with grouped kv heads.

use super::device_of;
use crate::{DType, Device, Result, Tensor, ensure, kernels, usage};

/// How queries meet keys.
///
/// Heads are numbered across all ranks: local q head `j` uses local kv head
/// `(first_head + j) / group - first_kv_head`.
///
/// Each query sees one range of keys, and one that sees none gives zeros. No kernel reads the keys
/// and values before the first or after the last that some query of their batch entry sees, so
/// anything may lie in the unused part of a cache.
#[derive(Clone, Debug)]
pub struct Attention {
    /// The factor on each score.
    pub scale: f64,
    /// The first key that each query sees, as `I64` that broadcasts to `[b, s]`. Without it, key 0.
    pub starts: Option<Tensor>,
    /// Likewise the key after the last one. Both may lie beyond the keys.
    pub ends: Option<Tensor>,
    /// How many q heads share a kv head.
    pub group: usize,
    /// The number of the first q head here.
    pub first_head: usize,
    /// The number of the first kv head here.
    pub first_kv_head: usize,
}

impl Attention {
    /// Every query sees every key, and `group` q heads from the first on share each kv head.
    pub fn new(scale: f64, group: usize) -> Self {
        Self { scale, starts: None, ends: None, group, first_head: 0, first_kv_head: 0 }
    }

    /// Checks the operands, and gives this with bounds of shape `[b, s]`.
    fn checked(&self, q: &Tensor, k: &Tensor, v: &Tensor) -> Result<Self> {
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
        let expanded = |bounds: &Tensor| {
            ensure!(bounds.dtype == DType::I64, "ranges of keys must be i64, not {bounds}");
            bounds.expand(&[b, s])
        };
        Ok(Self {
            starts: self.starts.as_ref().map(expanded).transpose()?,
            ends: self.ends.as_ref().map(expanded).transpose()?,
            ..*self
        })
    }

    fn device_with(&self, operands: &[&Tensor]) -> Result<Device> {
        let bounds = self.starts.iter().chain(&self.ends);
        device_of(&operands.iter().copied().chain(bounds).collect::<Vec<_>>())
    }
}

impl Tensor {
    /// Attention of queries `[b, h, s, d]` over keys and values `[b, kv, t, d]`.
    ///
    /// Gives the output, laid out as `[b, s, h, d]` so that merging its heads is a view, and each
    /// query's logsumexp `[b, h, s]` in the accumulator dtype.
    #[doc(hidden)]
    pub fn attention(&self, k: &Tensor, v: &Tensor, how: &Attention) -> Result<(Self, Self)> {
        let how = how.checked(self, k, v)?;
        let device = how.device_with(&[self, k, v])?;
        let lse = Self::empty(&self.shape[..3], self.dtype.accumulator(), device)?;
        let out = self.heads_inside(device)?;
        let parts = self.scratch(&[splits(self, k), self.shape[3] + 1], device)?;
        let out = out.computed(|kernels, out| {
            if k.numel() == 0 {
                kernels.fill(&lse, f64::NEG_INFINITY.into())?;
                return kernels.fill(&out.transpose(1, 2)?, 0.into());
            }
            let qkv = [&self.with_dense_rows()?, &k.with_dense_rows()?, &v.with_dense_rows()?];
            kernels.attention([out, &lse], parts.as_ref(), qkv, &how)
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
        let how = how.checked(self, k, v)?;
        out.expect("the output", self.dtype, self.shape())?;
        grad.expect("the gradient", self.dtype, self.shape())?;
        lse.expect("the logsumexp", self.dtype.accumulator(), &self.shape[..3])?;
        let device = how.device_with(&[self, k, v, out, lse, grad])?;
        let grads = (self.heads_inside(device)?, k.heads_inside(device)?, v.heads_inside(device)?);
        let (results, stats) = ([&grads.0, &grads.1, &grads.2], self.scratch(&[2], device)?);
        if results.iter().all(|result| result.needs_values()) {
            let qkv = [&self.with_dense_rows()?, &k.with_dense_rows()?, &v.with_dense_rows()?];
            let forward = [&out.with_dense_rows()?, &*lse.dense()?, &grad.with_dense_rows()?];
            kernels::of(device)?.attention_backward(results, stats.as_ref(), qkv, forward, &how)?;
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

    /// The room that a GPU needs for each of these queries. It is made here and not by the kernels,
    /// so that a shape-only run counts it too.
    fn scratch(&self, each: &[usize], device: Device) -> Result<Option<Self>> {
        let room =
            || Self::empty(&[&self.shape[..3], each].concat(), self.dtype.accumulator(), device);
        (device != Device::Cpu && !each.contains(&0)).then(room).transpose()
    }
}

/// Into how many parts a GPU splits the keys when there are too few queries to fill it, or 0 if it
/// doesn't. This follows the room for keys and not their number, and no property of the card.
fn splits(q: &Tensor, k: &Tensor) -> usize {
    const MOST_QUERIES: usize = 16;
    const MOST_SPLITS: usize = 64;
    const LEAST_KEYS: usize = 64;
    /// The warps that fill the largest cards, times the size of a head.
    const FULL: usize = 1024 * 64;
    let ([b, h, s, d], [kv, t]) = ([0, 1, 2, 3].map(|i| q.shape[i]), [1, 2].map(|i| k.shape[i]));
    if q.dtype.size() > 2 || s > MOST_QUERIES || q.numel() == 0 {
        return 0;
    }
    // A warp takes 16 of the queries that share a kv head.
    let warps = b * kv * (s * h.div_ceil(kv)).div_ceil(16);
    (FULL / d.max(64) / warps).min(t / LEAST_KEYS).clamp(1, MOST_SPLITS)
}
