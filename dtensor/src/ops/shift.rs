//! Moving elements to other positions along a dim, which is gathered if it is cut.

use shardwise_tensor::{Call, Result, Scalar};

use crate::layout::{Dim, Shape, check_shape};
use crate::{DTensor, Layout};

impl DTensor {
    /// This tensor with so many positions of `value` `before` and `after` those of `dim`.
    #[track_caller]
    pub fn pad(
        &self,
        dim: isize,
        before: usize,
        after: usize,
        value: impl Into<Scalar>,
    ) -> Result<DTensor> {
        let (_call, value) = (Call::enter("pad"), value.into());
        let (index, mut shape) = (self.dim(dim)?, Shape::from(self.shape()));
        shape[index] = shape[index].saturating_add(before).saturating_add(after);
        check_shape(&shape)?;
        if shape[..] == *self.shape() {
            return Ok(self.unchanged());
        }
        let whole = self.gathered(index)?;
        let margin = |length| {
            let layout = whole.layout().with_dim(index, Dim::whole(length));
            DTensor::constant(&layout, value, self.dtype())
        };
        let padded = DTensor::cat(&[&margin(before)?, &whole, &margin(after)?], dim)?;
        Ok(padded.along(index, self))
    }

    /// The positions of `dim` in reverse order.
    #[track_caller]
    pub fn flip(&self, dim: isize) -> Result<DTensor> {
        let _call = Call::enter("flip");
        self.reordered(dim, |positions, size| positions.neg()?.add(size - 1))
    }

    /// Moves each position of `dim` on by `shift`, or back if that is negative. What passes one end
    /// comes in at the other.
    #[track_caller]
    pub fn roll(&self, dim: isize, shift: isize) -> Result<DTensor> {
        let _call = Call::enter("roll");
        self.reordered(dim, |positions, size| {
            positions.sub(shift as i64 % size.max(1))?.remainder(size)
        })
    }

    /// `source` is given the positions of `dim` and their number, and says which one each is taken from.
    ///
    /// The calls are the same for every size, so a pipeline sees when they mix the rows of a batch.
    fn reordered(
        &self,
        dim: isize,
        source: impl FnOnce(DTensor, i64) -> Result<DTensor>,
    ) -> Result<DTensor> {
        let (index, size) = (self.dim(dim)?, self.size(dim)?);
        let positions = DTensor::positions(&Layout::replicated(&[size], self.mesh()), 0)?;
        self.gathered(index)?.index_select(dim, &source(positions, size as i64)?)
    }

    fn gathered(&self, dim: usize) -> Result<DTensor> {
        self.implied(&self.layout().with_whole(dim))
    }
}
