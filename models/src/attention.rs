//! Causal attention over heads.

use shardwise_dtensor::seam::KvCache;
use shardwise_dtensor::{DTensor, Layout, Mask, Placement};
use shardwise_tensor::{Binary, DType, Result, Tensor, ensure};

use crate::routing::Routing;
use crate::window::Window;
use crate::{Cache, Config};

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
        let (first, capacity) = match &mut cache {
            Some(cache) => (cache.next(config, ids.mesh(), [rows, length])?, cache.capacity),
            None => config.check_positions(length).map(|()| ((0, None), length))?,
        };
        let positions = counting(ids, first)?;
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
        Self::new(config, positions.clone(), counting(ids, (0, None))?.unsqueeze(0)?, length, None)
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
            cached: cache.map(|cache| (slots, cache.layers(config.layers))),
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

/// A number for each column of `ids`, from `first` plus the 0-D `start` on, replicated.
fn counting(ids: &DTensor, (first, start): (usize, Option<Tensor>)) -> Result<DTensor> {
    let length = ids.size(1)?;
    let line = Layout::new([length], ids.mesh(), Placement::Replicate)?;
    DTensor::from_pieces(&line, DType::I64, |_| {
        let numbers = Tensor::from_vec((first as i64..).take(length).collect(), &[length])?;
        start.map_or(Ok(numbers.clone()), |start| {
            numbers
                .to_device(ids.mesh().device())?
                .binary(Binary::Add, &start.to_device(ids.mesh().device())?)
        })
    })
}

/// `[batch, positions, heads x width]` as `[batch, positions, heads, width]`.
pub(crate) fn split_heads(x: &DTensor, width: usize) -> Result<DTensor> {
    let [batch, positions, all] = x.sizes()?;
    x.reshape([batch, positions, all / width, width])
}
