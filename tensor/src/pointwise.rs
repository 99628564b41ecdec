//! The table of elementwise operators. A new operator is one row here, for every device.
//!
//! A row gives the operator's name and its formula for floats, then, if it has one, for integers.
//! Each formula is written in Rust and in CUDA C. Floats are `R` in both, which is `f32` or `f64`;
//! integers are `i64` and `long long`.

use std::fmt;
use std::ops::Add;

use crate::real::Real;

macro_rules! operators {
    (
        $(#[$meta:meta])* $enum:ident $arguments:tt;
        $($(#[$doc:meta])* $op:ident $name:literal {
            float: $float:expr, $float_c:expr $(, int: $int:expr, $int_c:expr)? $(,)?
        })*
    ) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum $enum {
            $($(#[$doc])* $op,)*
        }

        impl $enum {
            /// Every operator.
            pub const ALL: &[Self] = &[$(Self::$op),*];

            /// The operator's name, in snake case.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$op => $name,)*
                }
            }

            /// Whether the operator is defined on integers and `Bool`.
            pub fn takes_integers(self) -> bool {
                self.cuda_formula(false).is_some()
            }

            /// The C expression for floats, or for integers.
            pub(crate) fn cuda_formula(self, float: bool) -> Option<&'static str> {
                match (self, float) {
                    $((Self::$op, true) => Some($float_c), $((Self::$op, false) => Some($int_c),)?)*
                    _ => None,
                }
            }

            #[inline(always)]
            pub(crate) fn on_floats<R: Real>(self, out: &mut [R], inputs: [&[R]; arity!($arguments)]) {
                match self {
                    $(Self::$op => each!(out, inputs, $arguments, $float),)*
                }
            }

            #[inline(always)]
            pub(crate) fn on_integers(self, out: &mut [i64], inputs: [&[i64]; arity!($arguments)]) {
                match self {
                    $($(Self::$op => each!(out, inputs, $arguments, $int),)?)*
                    _ => unreachable!("{self} was checked to take integers"),
                }
            }
        }

        impl fmt::Display for $enum {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(self.name())
            }
        }
    };
}

macro_rules! arity {
    (($($argument:ident),*)) => { [$(stringify!($argument)),*].len() };
}

macro_rules! each {
    ($out:ident, $inputs:ident, ($($argument:ident),*), $formula:expr) => {{
        let [$($argument),*] = $inputs;
        $(let $argument = &$argument[..$out.len()];)*
        for i in 0..$out.len() {
            $(let $argument = $argument[i];)*
            $out[i] = $formula;
        }
    }};
}

operators! {
    /// An elementwise function of one tensor.
    Unary(x);

    /// `-x`.
    Neg "neg" { float: -x, "-x", int: x.wrapping_neg(), "(long long)(0ull - x)" }
    /// `|x|`.
    Abs "abs" { float: x.abs(), "fabs(x)", int: x.wrapping_abs(), "x < 0 ? (long long)(0ull - x) : x" }
    /// -1, 0 or 1. The sign of NaN is 0.
    Sign "sign" {
        float: R::flag(x > R::ZERO) - R::flag(x < R::ZERO), "R((x > 0) - (x < 0))",
        int: x.signum(), "(x > 0) - (x < 0)",
    }
    /// `e^x`.
    Exp "exp" { float: x.exp(), "exp(x)" }
    /// The natural logarithm.
    Log "log" { float: x.ln(), "log(x)" }
    /// The square root.
    Sqrt "sqrt" { float: x.sqrt(), "sqrt(x)" }
    /// `1 / sqrt(x)`.
    Rsqrt "rsqrt" { float: R::ONE / x.sqrt(), "1 / sqrt(x)" }
    /// `1 / x`.
    Reciprocal "reciprocal" { float: R::ONE / x, "1 / x" }
    /// The hyperbolic tangent.
    Tanh "tanh" { float: x.tanh(), "tanh(x)" }
    /// `1 / (1 + e^-x)`.
    Sigmoid "sigmoid" { float: x.sigmoid(), "sigmoid(x)" }
    /// The sine.
    Sin "sin" { float: x.sin(), "sin(x)" }
    /// The cosine.
    Cos "cos" { float: x.cos(), "cos(x)" }
    /// `max(x, 0)`.
    Relu "relu" {
        float: if x < R::ZERO { R::ZERO } else { x }, "x < 0 ? R(0) : x",
        int: x.max(0), "x < 0 ? 0 : x",
    }
    /// `x * sigmoid(x)`.
    Silu "silu" { float: silu(x), "silu(x)" }
    /// `x` times the normal distribution function at `x`.
    Gelu "gelu" { float: x * x.normal_cdf(), "x * normcdf(x)" }
    /// The approximation of [`Gelu`](Self::Gelu) by `tanh`.
    GeluTanh "gelu_tanh" { float: x * gelu_gate(x), "x * gelu_gate(x)" }
    /// The largest whole number that is not above `x`.
    Floor "floor" { float: x.floor(), "floor(x)", int: x, "x" }
    /// `ln(1 + x)`, which keeps the digits of a small `x`.
    Log1p "log1p" { float: x.ln_1p(), "log1p(x)" }
    /// `ln(1 + e^x)`, in a form that cannot overflow.
    Softplus "softplus" {
        float: (if x > R::ZERO { x } else { R::ZERO }) + (-x.abs()).exp().ln_1p(),
        "(x > 0 ? x : R(0)) + log1p(exp(-fabs(x)))",
    }
}

operators! {
    /// An elementwise function of two tensors. Integers wrap.
    Binary(a, b);

    /// `a + b`.
    Add "add" { float: a + b, "a + b", int: a.wrapping_add(b), "(long long)(0ull + a + b)" }
    /// `a - b`.
    Sub "sub" { float: a - b, "a - b", int: a.wrapping_sub(b), "(long long)(0ull + a - b)" }
    /// `a * b`.
    Mul "mul" { float: a * b, "a * b", int: a.wrapping_mul(b), "(long long)(1ull * a * b)" }
    /// `a / b`. Integer division truncates, and by zero gives 0.
    Div "div" {
        float: a / b, "a / b",
        int: if b == 0 { 0 } else { a.wrapping_div(b) },
        "b == 0 ? 0 : b == -1 ? (long long)(0ull - a) : a / b",
    }
    /// The larger, or NaN if either is.
    Maximum "maximum" {
        float: if a > b || a.is_nan() { a } else { b }, "a > b || a != a ? a : b",
        int: a.max(b), "a > b ? a : b",
    }
    /// The smaller, or NaN if either is.
    Minimum "minimum" {
        float: if a < b || a.is_nan() { a } else { b }, "a < b || a != a ? a : b",
        int: a.min(b), "a < b ? a : b",
    }
    /// `a` to the power `b`. A negative power of an integer truncates.
    Pow "pow" { float: a.powf(b), "pow(a, b)", int: integer_power(a, b), "integer_power(a, b)" }
    /// `silu(a) * b`.
    SwiGlu "swiglu" { float: silu(a) * b, "silu(a) * b" }
    /// `b` times the slope of [`Unary::Silu`] at `a`.
    SiluGrad "silu_grad" { float: silu_slope(a) * b, "silu_slope(a) * b" }
    /// `b` times the slope of [`Unary::Gelu`] at `a`.
    GeluGrad "gelu_grad" {
        float: (a.normal_cdf() + a * a.normal_pdf()) * b, "(normcdf(a) + a * normal_pdf(a)) * b",
    }
    /// `b` times the slope of [`Unary::GeluTanh`] at `a`.
    GeluTanhGrad "gelu_tanh_grad" { float: gelu_tanh_slope(a) * b, "gelu_tanh_slope(a) * b" }
    /// `a == b`.
    Eq "eq" { float: R::flag(a == b), "R(a == b)", int: i64::from(a == b), "a == b" }
    /// `a != b`.
    Ne "ne" { float: R::flag(a != b), "R(a != b)", int: i64::from(a != b), "a != b" }
    /// `a < b`.
    Lt "lt" { float: R::flag(a < b), "R(a < b)", int: i64::from(a < b), "a < b" }
    /// `a <= b`.
    Le "le" { float: R::flag(a <= b), "R(a <= b)", int: i64::from(a <= b), "a <= b" }
    /// `a > b`.
    Gt "gt" { float: R::flag(a > b), "R(a > b)", int: i64::from(a > b), "a > b" }
    /// `a >= b`.
    Ge "ge" { float: R::flag(a >= b), "R(a >= b)", int: i64::from(a >= b), "a >= b" }
    /// `a - b * floor(a / b)`, which has the sign of `b`. For an integer by zero it is 0.
    Remainder "remainder" {
        float: with_sign_of(a % b, b, R::ZERO), "with_sign_of(R(fmod(a, b)), b)",
        int: with_sign_of(a.checked_rem(b).unwrap_or(0), b, 0),
        "b == 0 || b == -1 ? 0 : with_sign_of(R(a % b), b)",
    }
}

impl Binary {
    /// Whether the result is `Bool`.
    pub fn is_comparison(self) -> bool {
        matches!(self, Self::Eq | Self::Ne | Self::Lt | Self::Le | Self::Gt | Self::Ge)
    }
}

/// The functions below, as the C formulas call them.
#[allow(dead_code, reason = "only the CUDA kernels read it")]
pub(crate) const CUDA_HELPERS: &str = r"
template <class R> __device__ R sigmoid(R x) { return 1 / (1 + exp(-x)); }
template <class R> __device__ R normal_pdf(R x) { return exp(R(-0.5) * x * x) * R(0.3989422804014327); }
template <class R> __device__ R silu(R x) { return x / (1 + exp(-x)); }
template <class R> __device__ R silu_slope(R x) { R s = sigmoid(x); return s * (1 + x * (1 - s)); }
template <class R> __device__ R gelu_gate(R x) {
    return sigmoid(R(1.5957691216057308) * x * (1 + R(0.044715) * x * x));
}
template <class R> __device__ R gelu_tanh_slope(R x) {
    R s = gelu_gate(x);
    return s + x * s * (1 - s) * R(1.5957691216057308) * (1 + R(3 * 0.044715) * x * x);
}
template <class R> __device__ R with_sign_of(R rest, R b) { return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest; }
__device__ inline long long integer_power(long long a, long long b) {
    if (b < 0 && a != 1 && a != -1) return 0;
    unsigned long long power = 1, square = a;
    for (unsigned long long bits = b; bits; bits >>= 1, square *= square) if (bits & 1) power *= square;
    return power;
}
";

/// `2 * sqrt(2 / pi)`.
const GELU_SCALE: f64 = 1.595_769_121_605_730_8;
const GELU_CUBIC: f64 = 0.044_715;

#[inline(always)]
fn silu<R: Real>(x: R) -> R {
    x / (R::ONE + (-x).exp())
}

#[inline(always)]
fn silu_slope<R: Real>(x: R) -> R {
    let s = x.sigmoid();
    s * (R::ONE + x * (R::ONE - s))
}

/// `(1 + tanh(u)) / 2` is `sigmoid(2u)`, which is cheaper and does not cancel.
#[inline(always)]
fn gelu_gate<R: Real>(x: R) -> R {
    (R::of(GELU_SCALE) * x * (R::ONE + R::of(GELU_CUBIC) * x * x)).sigmoid()
}

#[inline(always)]
fn gelu_tanh_slope<R: Real>(x: R) -> R {
    let s = gelu_gate(x);
    s + x * s * (R::ONE - s) * R::of(GELU_SCALE) * (R::ONE + R::of(3.0 * GELU_CUBIC) * x * x)
}

/// What a floored division by `b` leaves, given the `rest` that a truncated one does.
#[inline(always)]
fn with_sign_of<N: Copy + PartialOrd + Add<Output = N>>(rest: N, b: N, zero: N) -> N {
    if rest != zero && (rest < zero) != (b < zero) { rest + b } else { rest }
}

fn integer_power(a: i64, b: i64) -> i64 {
    if b < 0 && a.unsigned_abs() != 1 {
        return 0;
    }
    let (mut power, mut square, mut bits) = (1i64, a, b as u64);
    while bits != 0 {
        if bits & 1 == 1 {
            power = power.wrapping_mul(square);
        }
        (square, bits) = (square.wrapping_mul(square), bits >> 1);
    }
    power
}
