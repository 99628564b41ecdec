//! What random numbers are drawn from, and how a token is chosen with them.

use crate::{DType, Result, bf16, ensure, f16};

/// What random numbers are drawn from.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Distribution {
    /// Evenly from `low..high`.
    Uniform {
        /// The lower end.
        low: f64,
        /// The upper end.
        high: f64,
    },
    /// The normal distribution.
    Normal {
        /// Its mean.
        mean: f64,
        /// Its standard deviation.
        std: f64,
    },
}

impl Distribution {
    /// The largest draw, which keeps rounding to `dtype` from reaching the open end of a range.
    pub(crate) fn ceiling(self, dtype: DType) -> f64 {
        let Self::Uniform { low, high } = self else { return f64::INFINITY };
        let (digits, least) = match dtype {
            DType::F64 => return high.next_down().max(low),
            DType::BF16 => (bf16::MANTISSA_DIGITS, bf16::MIN_POSITIVE_SUBNORMAL.to_f64()),
            DType::F16 => (f16::MANTISSA_DIGITS, f16::MIN_POSITIVE_SUBNORMAL.to_f64()),
            _ => (f32::MANTISSA_DIGITS, f32::from_bits(1).into()),
        };
        let below = high.next_down();
        let spacing = libm::ldexp(1.0, libm::frexp(below).1 - digits as i32).max(least);
        ((below / spacing).floor() * spacing).max(low)
    }

    /// A draw is `start + spread * x`, with `x` from the standard form of the distribution.
    pub(crate) fn start_and_spread(self) -> (f64, f64) {
        match self {
            Self::Uniform { low, high } => (low, high - low),
            Self::Normal { mean, std } => (mean, std),
        }
    }
}

/// The random numbers of one tensor.
#[derive(Debug)]
pub struct Draw {
    /// What they are drawn from.
    pub distribution: Distribution,
    /// Their sequence.
    pub key: RandomKey,
    /// A list for each dim. The element at `(i, j, ..)` is number
    /// `offsets[0][i] + offsets[1][j] + ..` of the sequence, by Philox4x32-10, so any piece can be drawn
    /// without the rest.
    pub offsets: Vec<Vec<u64>>,
}

impl Draw {
    /// The lengths of the lists of offsets, and then the lists, end to end.
    pub(crate) fn table(&self) -> Vec<i64> {
        let lengths = self.offsets.iter().map(|list| list.len() as u64);
        lengths.chain(self.offsets.iter().flatten().copied()).map(u64::cast_signed).collect()
    }
}

/// Names one endless sequence of random numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RandomKey {
    /// The user's seed.
    pub seed: u64,
    /// Which of that seed's sequences.
    pub stream: u64,
}

/// How one row's token is chosen.
///
/// The draw is a race in which token `i` takes `-ln(u) / weight`, where `u` is uniform number `i` of
/// the key's sequence. Meshes round logits differently; that decides a race only in a near tie,
/// whereas it would shift every boundary of a cumulative distribution.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sampling {
    /// What the logits are divided by. At 0, the first of the likeliest tokens is taken.
    pub temperature: f64,
    /// Only the fewest likeliest tokens that have this share of the weight run. Of equally likely
    /// ones, the lower ids come first.
    pub top_p: f64,
    /// The noise.
    pub key: RandomKey,
}

impl Sampling {
    /// Refuses numbers that mean nothing.
    pub fn check(&self) -> Result<()> {
        let Self { temperature, top_p, .. } = *self;
        ensure!(
            temperature >= 0.0 && temperature.is_finite(),
            "the temperature must be 0 or more, not {temperature}"
        );
        ensure!(top_p > 0.0 && top_p <= 1.0, "top-p must be above 0 and at most 1, not {top_p}");
        Ok(())
    }

    pub(crate) fn to_words(self) -> [i64; 4] {
        let Self { temperature, top_p, key: RandomKey { seed, stream } } = self;
        [temperature.to_bits(), top_p.to_bits(), seed, stream].map(u64::cast_signed)
    }

    pub(crate) fn from_words(words: [i64; 4]) -> Self {
        let [temperature, top_p, seed, stream] = words.map(i64::cast_unsigned);
        let (temperature, top_p) = (f64::from_bits(temperature), f64::from_bits(top_p));
        Self { temperature, top_p, key: RandomKey { seed, stream } }
    }
}
