//! The three types in which kernels compute. Every dtype is widened to one of them on the way in and
//! narrowed on the way out, so a kernel is compiled three times at most.

use half::{bf16, f16};

use super::simd::vectorized;
use crate::real::Real;
use crate::{Binary, DType, Element, Scalar, Unary};

pub(super) trait Lane: bytemuck::Pod + Default + PartialOrd + Send + Sync {
    const DTYPE: DType;

    fn from_f64(x: f64) -> Self;
    fn from_i64(x: i64) -> Self;
    fn to_f64(self) -> f64;
    fn to_i64(self) -> i64;
    fn unary(op: Unary, out: &mut [Self], x: &[Self]);
    fn binary(op: Binary, out: &mut [Self], a: &[Self], b: &[Self]);

    fn from_scalar(scalar: Scalar) -> Self {
        match scalar {
            Scalar::Float(x) => Self::from_f64(x),
            _ => Self::from_i64(scalar.to_i64()),
        }
    }
}

/// The lanes of floats.
pub(super) trait Float: Lane + Real {}

impl<R: Lane + Real> Float for R {}

macro_rules! lanes {
    ($($type:ty: $dtype:ident, $formulas:ident;)*) => {$(
        impl Lane for $type {
            const DTYPE: DType = DType::$dtype;

            #[inline(always)]
            fn from_f64(x: f64) -> Self {
                x as Self
            }

            #[inline(always)]
            fn from_i64(x: i64) -> Self {
                x as Self
            }

            #[inline(always)]
            fn to_f64(self) -> f64 {
                self as f64
            }

            #[inline(always)]
            fn to_i64(self) -> i64 {
                self as i64
            }

            fn unary(op: Unary, out: &mut [Self], x: &[Self]) {
                vectorized!(op.$formulas(out, [x]));
            }

            fn binary(op: Binary, out: &mut [Self], a: &[Self], b: &[Self]) {
                vectorized!(op.$formulas(out, [a, b]));
            }
        }
    )*};
}

lanes! {
    f32: F32, on_floats;
    f64: F64, on_floats;
    i64: I64, on_integers;
}

/// Calls a generic function with the lane of a dtype.
macro_rules! in_lane {
    ($dtype:expr, $function:ident $arguments:tt) => {
        match $dtype.accumulator() {
            $crate::DType::F32 => $function::<f32> $arguments,
            $crate::DType::F64 => $function::<f64> $arguments,
            _ => $function::<i64> $arguments,
        }
    };
}

/// Calls a generic function with the lane of a floating-point dtype.
macro_rules! in_float {
    ($dtype:expr, $function:ident $arguments:tt) => {
        match $dtype {
            $crate::DType::F64 => $function::<f64> $arguments,
            _ => $function::<f32> $arguments,
        }
    };
}
pub(super) use {in_float, in_lane};

/// The floats that widen to `f32`, without a branch or a call.
pub(super) trait Narrow: Element {
    fn widen(self) -> f32;
}

impl Narrow for f32 {
    #[inline(always)]
    fn widen(self) -> f32 {
        self
    }
}

impl Narrow for bf16 {
    #[inline(always)]
    fn widen(self) -> f32 {
        f32::from_bits(u32::from(self.to_bits()) << 16)
    }
}

impl Narrow for f16 {
    #[inline(always)]
    fn widen(self) -> f32 {
        const REBIAS: u32 = (127 - 15) << 23;
        let bits = u32::from(self.to_bits());
        let moved = (bits & 0x7fff) << 13;
        let normal = moved.wrapping_add(if moved >= 31 << 23 { 2 * REBIAS } else { REBIAS });
        let subnormal = ((bits & 0x3ff) as i32 as f32 / 16_777_216.0).to_bits();
        f32::from_bits(if moved < 1 << 23 { subnormal } else { normal } | (bits & 0x8000) << 16)
    }
}

/// The nearest `bf16`, ties to even, in a form that vectorises.
#[inline(always)]
pub(super) fn round_to_bf16(x: f32) -> bf16 {
    let bits = x.to_bits();
    let rounded = bits.wrapping_add(0x7fff).wrapping_add(bits >> 16 & 1);
    bf16::from_bits((if x.is_nan() { bits | 1 << 22 } else { rounded } >> 16) as u16)
}
