//! A sharded tensor that is written in place.

use std::hash::{Hash, Hasher};

use shardwise_tensor::{Call, Result, Tensor, ensure};

use crate::DTensor;
use crate::layout::{Dim, Shape, check_shape};
use crate::state::spoil_recording;

/// Room for a tensor that grows along one dim, such as a KV cache. It is cut as the tensor that
/// it was made for, except along that dim.
///
/// Writing never changes a tensor that was read earlier: if one is still alive, the buffer is
/// copied first. What is written loses its history.
///
/// ```
/// # use shardwise_dtensor::{Buffer, DTensor};
/// # use shardwise_mesh::{DeviceMesh, World};
/// # let mesh = DeviceMesh::new(&World::fake(0, 2)?, [("tp", 2)])?;
/// let keys = DTensor::ones([1, 3, 4, 8], &mesh, "S(1)")?; // batch, heads, positions, width
/// let mut cache = Buffer::new(&keys, 2, 100)?;
/// cache.append(&keys)?;
/// cache.append(&keys.narrow(2, 0, 1)?)?;
/// assert_eq!(cache.contents()?.shape(), [1, 3, 5, 8]);
/// # Ok::<(), shardwise_tensor::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Buffer {
    room: DTensor,
    dim: usize,
    len: usize,
}

/// For [`compile`](crate::compile). It says how full it is.
impl Hash for Buffer {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        (self.len, std::ptr::from_ref(self.room.parts())).hash(hasher);
    }
}

impl Buffer {
    /// An empty buffer for tensors like `like`, with room for `capacity` positions along `dim`.
    #[track_caller]
    pub fn new(like: &DTensor, dim: isize, capacity: usize) -> Result<Self> {
        let _call = Call::enter("Buffer::new");
        let dim = like.dim(dim)?;
        let layout = like.layout().reduced().with_dim(dim, Dim::whole(capacity));
        check_shape(layout.shape())?;
        let piece = Tensor::empty(&layout.piece_shape(), like.dtype(), layout.device())?;
        Ok(Self { room: DTensor::new(piece, layout), dim, len: 0 })
    }

    /// The number of positions that are filled.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether no position is filled.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The number of positions that there is room for.
    pub fn capacity(&self) -> usize {
        self.room.shape()[self.dim]
    }

    /// Forgets the positions from `len` on.
    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    /// Writes `values` after the filled positions.
    #[track_caller]
    pub fn append(&mut self, values: &DTensor) -> Result<()> {
        let _call = Call::enter("Buffer::append");
        self.write(self.len, values)
    }

    /// Writes `values` from position `start` on, which may not leave a gap.
    #[track_caller]
    pub fn write(&mut self, start: usize, values: &DTensor) -> Result<()> {
        let _call = Call::enter("Buffer::write");
        let values = self.fitted(start, values)?;
        let mut starts = Shape::from_elem(0, values.ndim());
        starts[self.dim] = start;
        self.room.change_piece(|room| room.write(&starts, values.local_tensor()))?;
        self.room.parts_mut().origin = self.room.origin().and(values.origin());
        self.len = self.len.max(start + values.shape()[self.dim]);
        Ok(())
    }

    /// `values`, cut as the room is, if they fit from position `start` on.
    fn fitted(&self, start: usize, values: &DTensor) -> Result<DTensor> {
        let values = &self.room.beside("Buffer::write", values)?;
        let count = values.shape().get(self.dim).copied().unwrap_or(0);
        let layout = self.room.layout().with_dim(self.dim, Dim::whole(count));
        ensure!(
            values.shape() == layout.shape() && values.dtype() == self.room.dtype(),
            "{} doesn't fit along dim {} of a buffer of {}",
            values.summary(),
            self.dim,
            self.room.summary()
        );
        let (len, capacity) = (self.len, self.capacity());
        ensure!(
            start <= len && count <= capacity - start,
            "can't write {count} positions at {start}: the buffer holds {len}, with room for {capacity}"
        );
        values.implied(&layout)
    }

    /// The filled positions, as a view.
    #[track_caller]
    pub fn contents(&self) -> Result<DTensor> {
        let _call = Call::enter("Buffer::contents");
        spoil_recording("the host read the length of a buffer");
        self.room.narrow(self.dim as isize, 0, self.len)
    }
}
