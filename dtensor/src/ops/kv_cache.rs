//! Attention over keys and values that are kept from call to call.

use std::sync::{Arc, Mutex};

use shardwise_tensor::seam::fused::{self, Attention};
use shardwise_tensor::{Call, Result, Tensor, ensure};
use smallvec::smallvec;

use super::Mask;
use super::attention::arrange;
use crate::layout::Dim;
use crate::origin::Origin;
use crate::state::{State, changes, uses};
use crate::{DTensor, Layout, lock};

/// One attention's keys and values, in slots. A rank keeps only the kv heads that its queries use.
#[derive(Debug)]
pub struct KvCache {
    slots: usize,
    is_shared: bool,
    rooms: Arc<Rooms>,
    origin: Origin,
}

/// The keys and the values as `[rows or 1, kv heads, slots, width]` on the rank's own mesh, once there are any.
#[derive(Debug, Default)]
struct Rooms(Mutex<Vec<DTensor>>);

impl State for Rooms {
    fn settings(&self) -> Option<u64> {
        Some(0)
    }

    fn visit(&self, each: &mut dyn FnMut(&mut DTensor)) {
        lock(&self.0).iter_mut().for_each(each);
    }

    fn clear(&self) {
        lock(&self.0).clear();
    }

    fn set(&self, tensors: Vec<DTensor>, _: u64) {
        *lock(&self.0) = tensors;
    }
}

impl Clone for KvCache {
    fn clone(&self) -> Self {
        uses(&self.rooms);
        Self { rooms: Arc::new(Rooms(lock(&self.rooms.0).clone().into())), ..*self }
    }
}

impl KvCache {
    /// With this many slots for each row, or if it `is_shared`, for all the rows of a rank, however
    /// many a call has. It takes its memory on first use.
    pub fn new(slots: usize, is_shared: bool) -> Self {
        Self { slots, is_shared, rooms: Arc::default(), origin: Origin::default() }
    }

    /// Keeps the keys and values in `slots`, where -1 drops one. That is `[rows, positions]` for
    /// rows that share their slots, and else `[1, positions]`. Then attends over all slots, without
    /// history. The mask must hide those that hold nothing.
    ///
    /// Only tensors on the device say where anything lies, so the launches don't change as it fills.
    #[track_caller]
    pub fn attend(
        &mut self,
        [q, k, v]: [&DTensor; 3],
        slots: &DTensor,
        mask: &Mask,
        scale: f64,
    ) -> Result<DTensor> {
        let _call = Call::enter("attention");
        let (q_layout, kv_layout, mut options) = arrange(q.layout(), k.shape(), scale);
        let (q, k, v) = (q.implied(&q_layout)?, k.implied(&kv_layout)?, v.implied(&kv_layout)?);
        let rows = if self.is_shared { kv_layout.dims()[0].clone() } else { Dim::whole(1) };
        let beside = kv_layout.with_dims(smallvec![rows, kv_layout.dims()[2].clone()]);
        let slots = q.beside("attention", slots)?.implied(&beside)?;

        let (queries, Attention { first_head, group, .. }) = (q.local_tensor(), &options);
        let (first, end) = match queries.shape()[1] {
            0 => (0, 0),
            heads => (first_head / group, (first_head + heads).div_ceil(*group)),
        };
        let used = |new: &DTensor| new.local_tensor().narrow(1, first, end - first);
        let [keys, values] = self.keep([used(&k)?, used(&v)?], &slots)?;
        self.origin = self.origin.and(k.origin()).and(v.origin()).and(slots.origin());

        [options.starts, options.ends] = mask.bounds(&q, self.slots)?;
        options.first_kv_head = first;
        let (out, _) = fused::attention(queries, &keys, &values, &options)?;
        let y = DTensor::new(out, q_layout).made_by("attention", &[&q, &k, &v]);
        let origin = y.origin().and(&self.origin).with(scale.to_bits());
        Ok(mask.mark(y.with_origin(origin)))
    }

    /// Writes this rank's new keys and values. Gives all that it has, as each of their rows sees it.
    fn keep(&mut self, new: [Tensor; 2], slots: &DTensor) -> Result<[Tensor; 2]> {
        let [rows, heads, positions, width] = [0, 1, 2, 3].map(|dim| new[0].shape()[dim]);
        let (own, count) = if self.is_shared { (1, rows * positions) } else { (rows, positions) };
        let shape = [own, heads, self.slots, width];
        let _change = changes(&self.rooms);
        let rooms = &mut *lock(&self.rooms.0);
        while rooms.len() < new.len() {
            let room = Tensor::empty(&shape, new[0].dtype(), new[0].device())?;
            rooms.push(DTensor::new(room, Layout::replicated(&shape, &slots.mesh().local())));
        }
        let keys = rooms[0].local_tensor();
        ensure!(
            keys.shape() == shape,
            "a cache that holds {keys} on this rank has no place for {}",
            new[0]
        );
        let slots = slots.local_tensor().reshape(&[count])?;
        let mut write = |at: usize| {
            let new =
                new[at].transpose(1, 2)?.reshape(&[own, count, heads, width])?.transpose(1, 2)?;
            let room = &mut rooms[at].parts_mut().piece;
            fused::index_copy(room, 2, &slots, &new)?;
            room.expand(&[rows, heads, self.slots, width])
        };
        Ok([write(0)?, write(1)?])
    }
}
