//! The parameters of `kernels/heads.cu`, which the plain and the tuned attention both take.

use super::launch::{Argument, Words};
use crate::kernel::Attention;
use crate::{Result, Tensor, ensure};

/// Kernels count heads and positions in 32 bits, with room to step past the end.
const MOST: usize = 1 << 30;

/// A `[b, h, s, d]` tensor with dense rows.
pub(super) struct Heads<'a>(pub &'a Tensor);

impl Argument for Heads<'_> {
    fn append_to(self, words: &mut Words) {
        self.0.append_to(words);
        [0, 1, 2].map(|dim| self.0.strides[dim]).append_to(words);
    }
}

/// The sizes of one call, and who sees what.
#[derive(Clone, Copy)]
pub(super) struct Problem<'a> {
    pub batch: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub queries: usize,
    pub keys: usize,
    pub size: usize,
    /// Q head `h` uses kv head `(h + skew) / group`.
    pub group: usize,
    skew: usize,
    pub how: &'a Attention<&'a Tensor>,
}

impl<'a> Problem<'a> {
    pub fn new(q: &Tensor, k: &Tensor, how: &'a Attention<&'a Tensor>) -> Result<Self> {
        let [batch, heads, queries, size] = [0, 1, 2, 3].map(|dim| q.shape[dim]);
        let (kv_heads, keys) = (k.shape[1], k.shape[2]);
        // A group may be far larger than this rank's share of it.
        let group = how.group.min(heads);
        let in_first_group = (how.group - how.first_head % how.group).min(heads);
        let skew = (how.first_head / how.group - how.first_kv_head + 1) * group - in_first_group;
        ensure!(
            [batch * heads, batch * kv_heads * group, queries * group, keys, size]
                .iter()
                .all(|&count| count <= MOST),
            "attention on a GPU takes at most 2^30 heads, keys, and queries to a kv head, not {q} and {k}"
        );
        Ok(Self { batch, heads, kv_heads, queries, keys, size, group, skew, how })
    }
}

impl Argument for Problem<'_> {
    fn append_to(self, words: &mut Words) {
        let Self { batch, heads, kv_heads, queries, keys, size, group, skew, how } = self;
        [batch, heads, kv_heads, queries, keys, size, group, skew].append_to(words);
        how.scale.append_to(words);
        for bounds in [how.starts, how.ends] {
            bounds.append_to(words);
            [0, 1].map(|dim| bounds.map_or(0, |bounds| bounds.strides[dim])).append_to(words);
        }
    }
}
