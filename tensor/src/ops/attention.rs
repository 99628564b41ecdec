//! Scaled dot-product attention with grouped kv heads.

use super::device_of;
use crate::kernel::Attention;
use crate::{DType, Device, Kernel, Result, Tensor, dispatch, ensure, usage};

impl Attention {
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
        ensure!(
            self.serves(h, kv),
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
        device_of(&operands.iter().copied().chain(self.bounds()).collect::<Vec<_>>())
    }
}

/// Attention of queries `[b, h, s, d]` over keys and values `[b, kv, t, d]`.
///
/// Gives the output, laid out as `[b, s, h, d]` so that merging its heads is a view, and each
/// query's logsumexp `[b, h, s]` in the accumulator dtype.
pub fn attention(q: &Tensor, k: &Tensor, v: &Tensor, how: &Attention) -> Result<(Tensor, Tensor)> {
    let how = how.checked(q, k, v)?;
    let device = how.device_with(&[q, k, v])?;
    let mut lse = Tensor::empty(&q.shape[..3], q.dtype.accumulator(), device)?;
    let mut out = q.heads_inside(device)?;
    if q.numel() == 0 || k.numel() == 0 {
        return Ok((out.zeroed_inside()?, lse.filled(f64::NEG_INFINITY)?));
    }
    let mut parts = q.scratch(&[splits(q, k), q.shape[3] + 1], device)?;
    let qkv = [&q.with_dense_rows()?, &k.with_dense_rows()?, &v.with_dense_rows()?];
    let writes = [&mut out, &mut lse].into_iter().chain(&mut parts).collect();
    let reads: Vec<_> = qkv.into_iter().chain(how.bounds()).collect();
    dispatch::run_all(&Kernel::Attention(how.with([(); 2])), writes, &reads)?;
    Ok((out, lse))
}

/// The gradients of [`attention`] for queries, keys and values.
pub fn attention_backward(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    out: &Tensor,
    lse: &Tensor,
    grad: &Tensor,
    how: &Attention,
) -> Result<(Tensor, Tensor, Tensor)> {
    let how = how.checked(q, k, v)?;
    out.expect("the output", q.dtype, q.shape())?;
    grad.expect("the gradient", q.dtype, q.shape())?;
    lse.expect("the logsumexp", q.dtype.accumulator(), &q.shape[..3])?;
    let device = how.device_with(&[q, k, v, out, lse, grad])?;
    let (mut dq, mut dk, mut dv) =
        (q.heads_inside(device)?, k.heads_inside(device)?, v.heads_inside(device)?);
    if q.numel() == 0 || k.numel() == 0 {
        return Ok((dq.zeroed_inside()?, dk.zeroed_inside()?, dv.zeroed_inside()?));
    }
    let mut stats = q.scratch(&[2], device)?;
    let qkv = [&q.with_dense_rows()?, &k.with_dense_rows()?, &v.with_dense_rows()?];
    let forward = [&out.with_dense_rows()?, &*lse.dense()?, &grad.with_dense_rows()?];
    let writes = [&mut dq, &mut dk, &mut dv].into_iter().chain(&mut stats).collect();
    let reads: Vec<_> = qkv.into_iter().chain(forward).chain(how.bounds()).collect();
    dispatch::run_all(&Kernel::AttentionBackward(how.with([(); 2])), writes, &reads)?;
    Ok((dq, dk, dv))
}

impl Tensor {
    /// An empty tensor like this `[b, h, s, d]` one, laid out as `[b, s, h, d]`.
    fn heads_inside(&self, device: Device) -> Result<Self> {
        Self::empty(&[0, 2, 1, 3].map(|dim| self.shape[dim]), self.dtype, device)?.transpose(1, 2)
    }

    /// This result of [`heads_inside`](Self::heads_inside), full of zeros.
    fn zeroed_inside(mut self) -> Result<Self> {
        let zero = |inside: &mut Self| dispatch::run(Kernel::Fill(0.into()), [inside], &[]);
        self.through(|heads| heads.transpose(1, 2), zero)?;
        Ok(self)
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
