//! Causal attention over heads, and the keys and values that it remembers.

use shardwise_dtensor::seam::KvCache;
use shardwise_dtensor::{DTensor, Layout, Mask, Placement};
use shardwise_tensor::{DType, Result, Tensor, ensure};

use crate::Config;
use crate::routing::Routing;
use crate::window::Window;

/// The keys and values of the positions that a model has seen.
///
/// A rank keeps only its own rows, and of those only the kv heads that its heads use.
#[derive(Clone, Debug)]
pub struct Cache {
    layers: Vec<KvCache>,
    capacity: usize,
    /// Whether all the rows of a rank have `capacity` slots between them.
    is_shared: bool,
    /// The rows that it was first used with.
    rows: Option<usize>,
    pub(crate) len: usize,
}

impl Cache {
    /// An empty cache with room for `capacity` positions. It takes its memory on first use.
    pub fn new(capacity: usize) -> Self {
        Self { layers: Vec::new(), capacity, is_shared: false, rows: None, len: 0 }
    }

    /// One in which each sequence has its own run of a rank's `slots`, whichever row it is in.
    pub(crate) fn shared(slots: usize) -> Self {
        Self { is_shared: true, ..Self::new(slots) }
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

/// What one pass through the layers knows beside its input.
///
/// Each token has a position in its sequence, and a slot among the keys. A sequence's slots follow one
/// another, so those two numbers say which keys the token sees. They lie on the device, so all steps of a
/// generation launch the same kernels on the same shapes.
pub(crate) struct Pass<'a> {
    /// `[length]`, or `[rows, length]` where the rows differ.
    pub positions: DTensor,
    /// No pass with this cache, or without one this pass, has a position from here on.
    pub horizon: usize,
    /// What the routers have chosen so far, if that is wanted.
    pub routing: Option<Routing>,
    config: &'a Config,
    causal: Mask,
    windowed: Option<Mask>,
    /// The slots, and a cache for each layer. With them, only the last token's output is wanted.
    cached: Option<(DTensor, &'a mut [KvCache])>,
}

impl<'a> Pass<'a> {
    /// The pass of `ids`, each row of which is one sequence. They continue the positions in `cache`.
    pub fn of_rows(
        config: &'a Config,
        ids: &DTensor,
        mut cache: Option<&'a mut Cache>,
    ) -> Result<Self> {
        let [rows, length] = sizes(ids)?;
        let (past, capacity) =
            cache.as_ref().map_or((0, length), |cache| (cache.len, cache.capacity));
        ensure!(
            length <= capacity - past,
            "the cache holds {past} of {capacity} positions, so {length} more don't fit"
        );
        config.check_positions(past + length)?;
        let held = cache.as_mut().map_or(rows, |cache| *cache.rows.get_or_insert(rows));
        ensure!(held == rows, "the cache holds {held} rows, so {rows} don't fit");
        let positions = counting(ids, past)?;
        let slots = positions.unsqueeze(0)?;
        Self::new(config, positions, slots, capacity, cache)
    }

    /// The pass of rows in which sequences follow one another. Padding has the position -1.
    pub fn packed(config: &'a Config, ids: &DTensor, positions: &DTensor) -> Result<Self> {
        let [_, length] = sizes(ids)?;
        ensure!(
            positions.shape() == ids.shape() && positions.dtype() == DType::I64,
            "{ids:?} needs i64 positions of its own shape, not {positions:?}"
        );
        Self::new(config, positions.clone(), counting(ids, 0)?.unsqueeze(0)?, length, None)
    }

    /// The pass of tokens with these `positions` and `slots`, both of which are -1 for padding. No
    /// sequence is longer than `horizon`.
    pub fn new(
        config: &'a Config,
        positions: DTensor,
        slots: DTensor,
        horizon: usize,
        cache: Option<&'a mut Cache>,
    ) -> Result<Self> {
        let ends = slots.add(1)?;
        let causal = Mask::None.ranges(&slots.sub(&positions)?, &ends)?;
        let windowed = |window: &Window| causal.clone().ranges(&ends.sub(window.size)?, &ends);
        Ok(Self {
            positions: if positions.ndim() == 1 { positions } else { positions.maximum(0)? },
            horizon: horizon.min(config.context),
            routing: None,
            config,
            windowed: config.window.as_ref().map(windowed).transpose()?,
            causal,
            cached: cache.map(|cache| {
                cache.layers.resize(config.layers, KvCache::new(cache.capacity, cache.is_shared));
                (slots, &mut cache.layers[..])
            }),
        })
    }

    /// Attends over `[batch, heads, positions, width]`, and gives `[batch, positions, all heads]`.
    pub fn attend(&mut self, layer: usize, [q, k, v]: [DTensor; 3], scale: f64) -> Result<DTensor> {
        let mask =
            self.windowed.as_ref().filter(|_| self.config.slides(layer)).unwrap_or(&self.causal);
        let heads = match &mut self.cached {
            Some((slots, caches)) => caches[layer].attend([&q, &k, &v], slots, mask, scale)?,
            None => q.attention_scaled(&k, &v, mask, scale)?,
        };
        heads.transpose(1, 2)?.flatten(2, 3)
    }

    /// The positions of `x` that anything after `layer`'s attention reads. Past the last
    /// attention, positions no longer meet, so those whose logits nobody wants can go.
    pub fn still_needed(&self, layer: usize, x: DTensor) -> Result<DTensor> {
        match &self.cached {
            Some((_, caches)) if layer + 1 == caches.len() => x.narrow(1, x.size(1)? - 1, 1),
            _ => Ok(x),
        }
    }
}

fn sizes(ids: &DTensor) -> Result<[usize; 2]> {
    let [rows, length] = ids.sizes()?;
    ensure!(rows > 0 && length > 0, "a batch of {rows} x {length} holds no token");
    Ok([rows, length])
}

/// A number for each column of `ids`, from `first` on, replicated.
fn counting(ids: &DTensor, first: usize) -> Result<DTensor> {
    let length = ids.size(1)?;
    let line = Layout::new([length], ids.mesh(), Placement::Replicate)?;
    DTensor::from_pieces(&line, DType::I64, |_| {
        Tensor::from_vec((first as i64..).take(length).collect(), &[length])
    })
}

/// `[batch, positions, heads x width]` as `[batch, positions, heads, width]`.
pub(crate) fn split_heads(x: &DTensor, width: usize) -> Result<DTensor> {
    let [batch, positions, all] = x.sizes()?;
    x.reshape([batch, positions, all / width, width])
}
