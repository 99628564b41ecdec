//! The keys and values that attention remembers.

use std::hash::{Hash, Hasher};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use shardwise_dtensor::seam::{KvCache, Number, at_start, spoil_recording};
use shardwise_mesh::DeviceMesh;
use shardwise_tensor::{Result, Scalar, Tensor, ensure};

use crate::Config;

/// The keys and values of the positions that a model has seen.
///
/// A rank keeps only its own rows, and of those only the kv heads that its heads use.
#[derive(Debug)]
pub struct Cache {
    layers: Vec<KvCache>,
    pub(crate) capacity: usize,
    /// Whether all the rows of a rank have `capacity` slots between them.
    is_shared: bool,
    /// The rows that it was first used with.
    rows: Option<usize>,
    len: Arc<AtomicUsize>,
}

/// A cache's length, as a replay finds and advances it.
struct Length {
    len: Weak<AtomicUsize>,
    most: usize,
}

impl Number for Length {
    fn get(&self) -> Option<Scalar> {
        Some((self.len.upgrade()?.load(Relaxed) as i64).into())
    }

    fn has_room(&self, for_more: i64) -> bool {
        self.len.upgrade().is_some_and(|len| len.load(Relaxed) + for_more as usize <= self.most)
    }

    fn advance(&self, by: i64) {
        self.len.upgrade().inspect(|len| _ = len.fetch_add(by as usize, Relaxed));
    }
}

impl Cache {
    /// An empty cache with room for `capacity` positions. It takes its memory on first use.
    pub fn new(capacity: usize) -> Self {
        Self { layers: Vec::new(), capacity, is_shared: false, rows: None, len: Arc::default() }
    }

    /// One in which each sequence has its own run of a rank's `slots`, whichever row it is in.
    pub(crate) fn shared(slots: usize) -> Self {
        Self { is_shared: true, ..Self::new(slots) }
    }

    /// The number of positions that it holds.
    pub fn len(&self) -> usize {
        spoil_recording("the host read the length of a cache");
        self.len.load(Relaxed)
    }

    /// Whether it holds no position.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The first position of ids of this shape, if they fit. While a step is being recorded, it counts
    /// from a 0-D tensor.
    pub(crate) fn next(
        &mut self,
        config: &Config,
        mesh: &DeviceMesh,
        [rows, length]: [usize; 2],
    ) -> Result<(usize, Option<Tensor>)> {
        let (past, capacity) = (self.len.load(Relaxed), self.capacity);
        ensure!(
            length <= capacity - past,
            "the cache holds {past} of {capacity} positions, so {length} more don't fit"
        );
        config.check_positions(past + length)?;
        let held = *self.rows.get_or_insert(rows);
        ensure!(held == rows, "the cache holds {held} rows, so {rows} don't fit");
        let number =
            || Length { len: Arc::downgrade(&self.len), most: capacity.min(config.context) };
        let first = at_start((Arc::as_ptr(&self.len).addr(), 0), Some(mesh), number)?;
        Ok(first.map_or((past, None), |(first, fed)| (past - first.to_i64() as usize, Some(fed))))
    }

    pub(crate) fn advance(&mut self, positions: usize) {
        self.len.fetch_add(positions, Relaxed);
    }

    /// One for each of so many.
    pub(crate) fn layers(&mut self, count: usize) -> &mut [KvCache] {
        self.layers.resize_with(count, || KvCache::new(self.capacity, self.is_shared));
        &mut self.layers
    }
}

impl Clone for Cache {
    fn clone(&self) -> Self {
        Self { layers: self.layers.clone(), len: Arc::new(self.len().into()), ..*self }
    }
}

/// For [`compile`](shardwise_dtensor::compile). It says which cache this is, and not how full.
impl Hash for Cache {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        Arc::as_ptr(&self.len).hash(hasher);
    }
}
