//! The ways to make one number of many.

use std::fmt;

use crate::{Binary, DType, Scalar};

/// A way to make one number of many. `Max` and `Min` keep NaN, and on `Bool` are "or" and "and".
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reduction {
    /// Addition.
    Sum,
    /// The largest.
    Max,
    /// The smallest.
    Min,
    /// Multiplication.
    Product,
}

impl Reduction {
    /// The value of `dtype` that changes nothing.
    pub fn identity(self, dtype: DType) -> Scalar {
        let (lowest, highest) = match dtype {
            DType::I64 => (i64::MIN.into(), i64::MAX.into()),
            DType::I32 => (i32::MIN.into(), i32::MAX.into()),
            DType::U32 => (0.into(), u32::MAX.into()),
            DType::U8 => (0.into(), u8::MAX.into()),
            DType::Bool => (false.into(), true.into()),
            _ => (f64::NEG_INFINITY.into(), f64::INFINITY.into()),
        };
        match self {
            Self::Sum => 0.into(),
            Self::Product => 1.into(),
            Self::Max => lowest,
            Self::Min => highest,
        }
    }

    /// The operator that joins two values.
    pub fn binary(self) -> Binary {
        match self {
            Self::Sum => Binary::Add,
            Self::Max => Binary::Maximum,
            Self::Min => Binary::Minimum,
            Self::Product => Binary::Mul,
        }
    }
}

impl fmt::Display for Reduction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Sum => "sum",
            Self::Max => "max",
            Self::Min => "min",
            Self::Product => "product",
        })
    }
}
