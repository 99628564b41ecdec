//! Changing the dtype, and the dtype in which two operands meet.

use shardwise_tensor::context::NARROW;
use shardwise_tensor::{Call, DType, Reduction, Result, Scalar};

use crate::{Backward, DTensor};

impl DTensor {
    /// The same values as `dtype`. A pending sum is rounded only once it has been carried out.
    #[track_caller]
    pub fn to_dtype(&self, dtype: DType) -> Result<DTensor> {
        let _call = Call::enter("to_dtype");
        if dtype == self.dtype() {
            return Ok(self.unchanged());
        }
        let stays_pending = self.layout().reduction() == Reduction::Sum
            && self.dtype().is_float()
            && dtype.is_float()
            && !self.is_widened();
        let x = if stays_pending { self.clone() } else { self.implied_reduced()? };
        let piece = match x.layout().is_pending() {
            true if !NARROW.get() => x.local_tensor().to_dtype(wider(x.dtype(), dtype))?,
            _ => x.local_tensor().to_dtype(dtype)?,
        };
        let y = DTensor::with_dtype(piece, x.layout().clone(), dtype).with_origin(*x.origin());
        y.note("to_dtype", &[&x], 0);
        // Backward gives every gradient the dtype of its value.
        Ok(Backward::new(&[&x])
            .keep_pending()
            .taking_any_cut()
            .saving_nothing()
            .attach_one(y, |g| Ok(vec![Some(g)])))
    }

    /// Integers and bools as f32, and floats as they are.
    pub(super) fn to_float(&self) -> Result<DTensor> {
        self.to_dtype(if self.dtype().is_float() { self.dtype() } else { DType::F32 })
    }

    /// In the dtype in which sums of this tensor are accumulated.
    pub(super) fn to_accumulator(&self) -> Result<DTensor> {
        self.to_dtype(self.dtype().accumulator())
    }
}

/// Bools, then integers, then floats.
fn kind(dtype: DType) -> u8 {
    u8::from(dtype != DType::Bool) + u8::from(dtype.is_float())
}

/// The narrowest dtype of the higher kind that holds both.
fn wider(a: DType, b: DType) -> DType {
    match (a, b) {
        (DType::BF16, DType::F16) | (DType::F16, DType::BF16) => DType::F32,
        (DType::I32, DType::U32) | (DType::U32, DType::I32) => DType::I64,
        _ => std::cmp::max_by_key(a, b, |dtype| (kind(*dtype), dtype.size())),
    }
}

/// Both tensors in one dtype. Like a number, a 0-D tensor can raise the kind but not the width.
pub(super) fn promote(a: &DTensor, b: &DTensor) -> Result<(DTensor, DTensor)> {
    let dtype = match (a.ndim(), b.ndim()) {
        _ if a.dtype() == b.dtype() => return Ok((a.clone(), b.clone())),
        (1.., 0) if kind(a.dtype()) >= kind(b.dtype()) => a.dtype(),
        (0, 1..) if kind(b.dtype()) >= kind(a.dtype()) => b.dtype(),
        _ => wider(a.dtype(), b.dtype()),
    };
    Ok((a.to_dtype(dtype)?, b.to_dtype(dtype)?))
}

/// `tensor` in a dtype of at least the kind of `number`.
pub(super) fn promote_scalar(tensor: &DTensor, number: Scalar) -> Result<DTensor> {
    let own = match number {
        Scalar::Bool(_) => DType::Bool,
        Scalar::Int(_) => DType::I64,
        _ => DType::F32,
    };
    if kind(own) > kind(tensor.dtype()) { tensor.to_dtype(own) } else { Ok(tensor.clone()) }
}
