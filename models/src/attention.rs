//! Causal attention over heads, and the keys and values that it remembers.

use shardwise_dtensor::{Buffer, DTensor, Mask};
use shardwise_tensor::Result;

/// The keys and values of the positions that a model has seen.
///
/// Each layer's are cut as that layer makes them, so a rank keeps only its own heads.
#[derive(Clone, Debug)]
pub struct Cache {
    pub(crate) layers: Vec<LayerCache>,
    pub(crate) capacity: usize,
    pub(crate) len: usize,
}

impl Cache {
    /// An empty cache with room for `capacity` positions. It takes its memory on first use.
    pub fn new(capacity: usize) -> Self {
        Self { layers: Vec::new(), capacity, len: 0 }
    }

    /// The number of positions that it holds.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it holds no position.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }
}

#[derive(Clone, Debug)]
pub(crate) struct LayerCache {
    capacity: usize,
    buffers: Option<[Buffer; 2]>,
}

impl LayerCache {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, buffers: None }
    }

    /// Writes keys and values after the first `past` positions, and gives all of them.
    fn extend(&mut self, past: usize, new: [&DTensor; 2]) -> Result<[DTensor; 2]> {
        let room = |like| Buffer::new(like, 2, self.capacity);
        let [keys, values] = match &mut self.buffers {
            Some(buffers) => buffers,
            none => none.insert([room(new[0])?, room(new[1])?]),
        };
        let extend = |buffer: &mut Buffer, new| {
            buffer.truncate(past);
            buffer.append(new)?;
            buffer.contents()
        };
        Ok([extend(keys, new[0])?, extend(values, new[1])?])
    }
}

/// What one pass through the layers knows beside its input.
pub(crate) struct Pass<'a> {
    /// The number of positions before the input.
    pub past: usize,
    /// One for each layer. With them, only the last position's output is wanted.
    pub caches: Option<&'a mut [LayerCache]>,
}

impl Pass<'_> {
    /// Attends over `[batch, heads, positions, width]`, and gives `[batch, positions, all heads]`.
    pub fn attend(&mut self, layer: usize, [q, k, v]: [DTensor; 3], scale: f64) -> Result<DTensor> {
        let [k, v] = match &mut self.caches {
            Some(caches) => caches[layer].extend(self.past, [&k, &v])?,
            None => [k, v],
        };
        q.attention_scaled(&k, &v, Mask::CausalAfter(self.past), scale)?
            .transpose(1, 2)?
            .flatten(2, 3)
    }

    /// The positions of `x` that anything after `layer`'s attention reads. Past the last
    /// attention, positions no longer meet, so those whose logits nobody wants can go.
    pub fn still_needed(&self, layer: usize, x: DTensor) -> Result<DTensor> {
        match &self.caches {
            Some(caches) if layer + 1 == caches.len() => x.narrow(1, x.size(1)? - 1, 1),
            _ => Ok(x),
        }
    }
}

/// `[batch, positions, heads x width]` as `[batch, heads, positions, width]`.
pub(crate) fn split_heads(x: &DTensor, width: usize) -> Result<DTensor> {
    let [batch, positions, all] = x.sizes()?;
    x.reshape([batch, positions, all / width, width])?.transpose(1, 2)
}
