//! Floating-point arithmetic that kernels write once for `f32` and `f64`.
//!
//! The `f32` functions have no calls and no branches, so loops over them vectorise.

use std::ops::{Add, AddAssign, Div, Mul, MulAssign, Neg, Rem, Sub};

pub(crate) trait Real:
    Copy
    + PartialOrd
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
    + Rem<Output = Self>
    + Neg<Output = Self>
    + AddAssign
    + MulAssign
{
    const ZERO: Self;
    const ONE: Self;
    const NEG_INFINITY: Self;

    fn of(x: f64) -> Self;
    fn is_nan(self) -> bool;
    fn abs(self) -> Self;
    fn sqrt(self) -> Self;
    fn floor(self) -> Self;
    fn ln(self) -> Self;
    fn ln_1p(self) -> Self;
    fn sin(self) -> Self;
    fn cos(self) -> Self;
    fn powf(self, exponent: Self) -> Self;
    fn exp(self) -> Self;
    fn tanh(self) -> Self;
    /// The probability that a standard normal variable is below `self`.
    fn normal_cdf(self) -> Self;

    #[inline(always)]
    fn normal_pdf(self) -> Self {
        (Self::of(-0.5) * self * self).exp() * Self::of(0.398_942_280_401_432_7)
    }

    #[inline(always)]
    fn sigmoid(self) -> Self {
        Self::ONE / (Self::ONE + (-self).exp())
    }

    #[inline(always)]
    fn flag(holds: bool) -> Self {
        if holds { Self::ONE } else { Self::ZERO }
    }
}

macro_rules! from_std {
    ($($name:ident),*) => {
        const ZERO: Self = 0.0;
        const ONE: Self = 1.0;
        const NEG_INFINITY: Self = Self::NEG_INFINITY;

        #[inline(always)]
        fn of(x: f64) -> Self {
            x as Self
        }

        #[inline(always)]
        fn is_nan(self) -> bool {
            self.is_nan()
        }

        #[inline(always)]
        fn powf(self, exponent: Self) -> Self {
            self.powf(exponent)
        }

        $(#[inline(always)]
        fn $name(self) -> Self {
            self.$name()
        })*
    };
}

impl Real for f64 {
    from_std!(abs, sqrt, floor, ln, ln_1p, sin, cos, exp, tanh);

    fn normal_cdf(self) -> Self {
        0.5 * libm::erfc(-self * std::f64::consts::FRAC_1_SQRT_2)
    }
}

impl Real for f32 {
    from_std!(abs, sqrt, floor, ln, ln_1p, sin, cos);

    /// `2^n * e^r` with `|r| <= ln(2) / 2`, and a Taylor series for `e^r`. Results below 3e-38 are
    /// zero: subnormal numbers would slow every product that they enter.
    #[inline(always)]
    fn exp(self) -> Self {
        // Adding this leaves the nearest integer in the low bits.
        const ROUND: f32 = 12_582_912.0;
        // ln(2) in two parts, the first so short that `n` times it is exact.
        const LN_2: (f32, f32) = (0.693_359_4, -2.121_944_4e-4);
        const LOWEST: f32 = -86.5;
        let x = self.clamp(LOWEST, 89.0);
        let rounded = x.mul_add(std::f32::consts::LOG2_E, ROUND);
        let n = rounded - ROUND;
        let r = n.mul_add(-LN_2.1, n.mul_add(-LN_2.0, x));
        // Twice the series and half the power, because 2^128 alone would overflow.
        let series = horner(r, [2. / 5040., 2. / 720., 2. / 120., 2. / 24., 2. / 6., 1., 2., 2.]);
        let result = series * f32::from_bits(rounded.to_bits().wrapping_add(126) << 23);
        if self < LOWEST { 0.0 } else { result }
    }

    #[inline(always)]
    fn tanh(self) -> Self {
        // Near zero the closed form cancels, so the Taylor series takes over.
        let terms = [-1382. / 155_925., 62. / 2835., -17. / 315., 2. / 15., -1. / 3., 1.];
        let near = self * horner(self * self, terms);
        let far = (1.0 - 2.0 / (Real::exp(2.0 * self.abs()) + 1.0)).copysign(self);
        if self.abs() < 0.35 { near } else { far }
    }

    /// By formula 7.1.26 of Abramowitz and Stegun, whose error here is below 1e-7.
    #[inline(always)]
    fn normal_cdf(self) -> Self {
        let z = self.abs() * std::f32::consts::FRAC_1_SQRT_2;
        let t = 1.0 / (1.0 + 0.327_591_1 * z);
        let terms = [1.061_405_4, -1.453_152, 1.421_413_7, -0.284_496_72, 0.254_829_6];
        let tail = 0.5 * t * horner(t, terms) * Real::exp(-z * z);
        if self < 0.0 { tail } else { 1.0 - tail }
    }
}

/// The polynomial with these coefficients, the highest power's first.
#[inline(always)]
fn horner<const N: usize>(x: f32, coefficients: [f32; N]) -> f32 {
    let mut sum = coefficients[0];
    for &coefficient in &coefficients[1..] {
        sum = sum.mul_add(x, coefficient);
    }
    sum
}
