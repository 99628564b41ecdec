//! Element types and scalars.

use std::fmt;
use std::str::FromStr;

use half::{bf16, f16};

use crate::{Error, Result, usage};

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// Single precision.
    F32,
    /// Double precision.
    F64,
    /// Half precision with the range of `f32`.
    BF16,
    /// IEEE half precision.
    F16,
    /// A signed integer, the type of indices.
    I64,
    /// An unsigned integer of four bytes.
    U32,
    /// A byte.
    U8,
    /// True or false, in a byte.
    Bool,
    /// A signed integer of four bytes.
    I32,
}

impl DType {
    /// Every dtype.
    pub const ALL: &[DType] = &[
        Self::F32,
        Self::F64,
        Self::BF16,
        Self::F16,
        Self::I64,
        Self::I32,
        Self::U32,
        Self::U8,
        Self::Bool,
    ];

    /// The bytes in one element.
    #[inline]
    pub const fn size(self) -> usize {
        match self {
            Self::F64 | Self::I64 => 8,
            Self::F32 | Self::I32 | Self::U32 => 4,
            Self::BF16 | Self::F16 => 2,
            Self::U8 | Self::Bool => 1,
        }
    }

    /// Whether this is a floating-point type.
    #[inline]
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F64 | Self::BF16 | Self::F16)
    }

    /// The type in which sums of this type are kept: `F32` for half precision, else itself.
    #[inline]
    pub const fn accumulator(self) -> Self {
        match self {
            Self::BF16 | Self::F16 => Self::F32,
            other => other,
        }
    }

    /// Our name, then PyTorch's and other usual ones.
    fn names(self) -> &'static [&'static str] {
        match self {
            Self::F32 => &["f32", "float32", "float", "fp32"],
            Self::F64 => &["f64", "float64", "double", "fp64"],
            Self::BF16 => &["bf16", "bfloat16"],
            Self::F16 => &["f16", "float16", "half", "fp16"],
            Self::I64 => &["i64", "int64", "long"],
            Self::I32 => &["i32", "int32", "int"],
            Self::U32 => &["u32", "uint32"],
            Self::U8 => &["u8", "uint8"],
            Self::Bool => &["bool"],
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.names()[0])
    }
}

impl FromStr for DType {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let name = text.trim().trim_start_matches("torch.");
        let named = |dtype: &Self| dtype.names().iter().any(|n| n.eq_ignore_ascii_case(name));
        Self::ALL.iter().copied().find(named).ok_or_else(|| {
            let known: Vec<_> = Self::ALL.iter().map(Self::to_string).collect();
            usage!("unknown dtype {text:?}: use one of {}", known.join(", "))
        })
    }
}

/// One number, apart from any tensor.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Scalar {
    /// A real number.
    Float(f64),
    /// A whole number.
    Int(i64),
    /// True or false.
    Bool(bool),
}

impl Scalar {
    /// The nearest `f64`.
    pub fn to_f64(self) -> f64 {
        match self {
            Self::Float(x) => x,
            Self::Int(x) => x as f64,
            Self::Bool(x) => f64::from(x),
        }
    }

    /// The whole part, saturating.
    pub fn to_i64(self) -> i64 {
        match self {
            Self::Float(x) => x as i64,
            Self::Int(x) => x,
            Self::Bool(x) => i64::from(x),
        }
    }
}

impl fmt::Display for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Float(x) => x.fmt(f),
            Self::Int(x) => x.fmt(f),
            Self::Bool(x) => x.fmt(f),
        }
    }
}

macro_rules! scalars {
    ($($type:ty => $variant:ident),*) => {$(
        impl From<$type> for Scalar {
            fn from(value: $type) -> Self {
                Self::$variant(value.into())
            }
        }
    )*};
}

scalars!(f32 => Float, f64 => Float, i32 => Int, i64 => Int, u32 => Int, u8 => Int, bool => Bool);

impl From<usize> for Scalar {
    fn from(value: usize) -> Self {
        Self::Int(i64::try_from(value).unwrap_or(i64::MAX))
    }
}

mod sealed {
    pub trait Sealed: bytemuck::NoUninit {
        /// Reads one element from exactly its bytes, whatever they hold.
        fn from_bytes(bytes: &[u8]) -> Self;
    }
}

/// A Rust type that tensors can hold.
pub trait Element: Copy + Send + Sync + 'static + sealed::Sealed {
    /// The dtype of a tensor of these.
    const DTYPE: DType;
}

macro_rules! elements {
    ($($type:ty => $dtype:ident),*) => {$(
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }

        impl sealed::Sealed for $type {
            #[inline]
            fn from_bytes(bytes: &[u8]) -> Self {
                bytemuck::pod_read_unaligned(bytes)
            }
        }
    )*};
}

elements!(f32 => F32, f64 => F64, bf16 => BF16, f16 => F16, i64 => I64, i32 => I32, u32 => U32, u8 => U8);

impl Element for bool {
    const DTYPE: DType = DType::Bool;
}

impl sealed::Sealed for bool {
    #[inline]
    fn from_bytes(bytes: &[u8]) -> Self {
        bytes[0] != 0
    }
}
