//! Causal attention over heads, and the keys and values that it remembers.

use shardwise_dtensor::seam::append_at;
use shardwise_dtensor::{Buffer, DTensor, Layout, Mask, Placement};
use shardwise_tensor::{DType, Result, Tensor, ensure};

use crate::Config;
use crate::window::Window;

/// The keys and values of the positions that a model has seen.
///
/// Each layer's are cut as that layer makes them, so a rank keeps only its own heads.
#[derive(Clone, Debug)]
pub struct Cache {
    layers: Vec<LayerCache>,
    capacity: usize,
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
struct LayerCache {
    capacity: usize,
    buffers: Option<[Buffer; 2]>,
}

impl LayerCache {
    fn new(capacity: usize) -> Self {
        Self { capacity, buffers: None }
    }

    /// Writes keys and values at `positions`, which follow the first `past`. Gives all of their room.
    fn extend(
        &mut self,
        past: usize,
        positions: &DTensor,
        new: [&DTensor; 2],
    ) -> Result<[DTensor; 2]> {
        let room = |like| Buffer::new(like, 2, self.capacity);
        let [keys, values] = match &mut self.buffers {
            Some(buffers) => buffers,
            none => none.insert([room(new[0])?, room(new[1])?]),
        };
        let extend = |buffer: &mut Buffer, new| {
            buffer.truncate(past);
            append_at(buffer, positions, new)
        };
        Ok([extend(keys, new[0])?, extend(values, new[1])?])
    }
}

/// What one pass through the layers knows beside its input.
///
/// Kernels learn where the input stands only through `positions`, which lie on the device. So all
/// steps of a generation launch the same kernels on the same shapes.
pub(crate) struct Pass<'a> {
    /// Those of the input, replicated.
    pub positions: DTensor,
    /// No pass with this cache, or without one this pass, has a position from here on.
    pub horizon: usize,
    past: usize,
    config: &'a Config,
    causal: Mask,
    windowed: Option<Mask>,
    /// One for each layer. With them, only the last position's output is wanted.
    caches: Option<&'a mut [LayerCache]>,
}

impl<'a> Pass<'a> {
    /// The pass of `ids`, which continue the positions in `cache`.
    pub fn new(config: &'a Config, ids: &DTensor, cache: Option<&'a mut Cache>) -> Result<Self> {
        let ([rows, length], mesh) = (ids.sizes()?, ids.mesh());
        ensure!(rows > 0 && length > 0, "a batch of {rows} x {length} holds no token");
        let (past, capacity) =
            cache.as_ref().map_or((0, length), |cache| (cache.len, cache.capacity));
        ensure!(
            length <= capacity - past,
            "the cache holds {past} of {capacity} positions, so {length} more don't fit"
        );
        config.check_positions(past + length)?;

        let line = Layout::new([length], mesh, Placement::Replicate)?;
        let positions = DTensor::from_pieces(&line, DType::I64, |_| {
            Tensor::from_vec((past as i64..).take(length).collect(), &[length])
        })?;
        let ends = positions.add(1)?.unsqueeze(0)?;
        let zero = DTensor::full([1, 1], 0, DType::I64, mesh, Placement::Replicate)?;
        let windowed = |window: &Window| Mask::None.ranges(&ends.sub(window.size)?, &ends);
        Ok(Self {
            positions,
            horizon: capacity.min(config.context),
            past,
            config,
            causal: Mask::None.ranges(&zero, &ends)?,
            windowed: config.window.as_ref().map(windowed).transpose()?,
            caches: cache.map(|cache| {
                cache.layers.resize_with(config.layers, || LayerCache::new(capacity));
                &mut cache.layers[..]
            }),
        })
    }

    /// Attends over `[batch, heads, positions, width]`, and gives `[batch, positions, all heads]`.
    pub fn attend(&mut self, layer: usize, [q, k, v]: [DTensor; 3], scale: f64) -> Result<DTensor> {
        let [k, v] = match &mut self.caches {
            Some(caches) => caches[layer].extend(self.past, &self.positions, [&k, &v])?,
            None => [k, v],
        };
        let slides = self.config.window.as_ref().is_some_and(|window| window.applies_to(layer));
        let mask = self.windowed.as_ref().filter(|_| slides).unwrap_or(&self.causal);
        q.attention_scaled(&k, &v, mask, scale)?.transpose(1, 2)?.flatten(2, 3)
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
