//! What formulas keep for backward: the value itself, or a way to get it again.

use shardwise_tensor::seam::program::{self, Kept};
use shardwise_tensor::{DType, Result};

use crate::origin::Origin;
use crate::{DTensor, Layout};

/// A tensor that a [`Backward`](super::Backward) formula will need. Capture this rather than the
/// tensor, so that [`checkpoint`](crate::checkpoint) and sharded parameters can free the memory in
/// between.
pub struct Saved(Value);

enum Value {
    Here(DTensor),
    Elsewhere(Box<(Kept, Layout, DType, Origin)>),
}

impl Saved {
    /// Keeps `tensor` for backward.
    pub fn new(tensor: &DTensor) -> Self {
        Self(match Kept::new(tensor.local_tensor()) {
            Some(piece) => Value::Elsewhere(Box::new((
                piece,
                tensor.layout().clone(),
                tensor.dtype(),
                *tensor.origin(),
            ))),
            None => Value::Here(tensor.detach()),
        })
    }

    /// The value, without history.
    pub fn load(self) -> Result<DTensor> {
        match self.0 {
            Value::Here(tensor) => Ok(tensor),
            Value::Elsewhere(parts) => {
                Ok(DTensor::with_dtype(parts.0.get()?, parts.1, parts.2).with_origin(parts.3))
            }
        }
    }

    pub(crate) fn load_all<const N: usize>(saved: [Saved; N]) -> Result<[DTensor; N]> {
        let mut loaded = saved.into_iter().map(Saved::load).collect::<Result<Vec<_>>>()?;
        Ok(std::array::from_fn(|_| loaded.remove(0)))
    }
}

/// The value that `source` gives, marked so that backward calls `source` again instead of keeping
/// it, or a view of it, alive. Recomputation does not repeat what `source` does, but calls it too.
pub fn from_source(
    source: impl Fn() -> Result<DTensor> + Send + Sync + 'static,
) -> Result<DTensor> {
    let value = program::not_recomputed(&source)?;
    let piece =
        program::with_source(value.local_tensor(), move || Ok(source()?.local_tensor().clone()));
    Ok(DTensor::with_dtype(piece, value.layout().clone(), value.dtype())
        .with_origin(*value.origin()))
}
