//! Random numbers that are a function of their position.

use crate::tensor::Dims;
use crate::{DType, Device, Result, Tensor, bf16, ensure, f16};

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

/// Names one endless sequence of random numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RandomKey {
    /// The user's seed.
    pub seed: u64,
    /// Which of that seed's sequences.
    pub stream: u64,
}

impl Tensor {
    /// Random floats, with one dim for each list of `offsets`.
    ///
    /// The element at `(i, j, ..)` is number `offsets[0][i] + offsets[1][j] + ..` of the key's
    /// sequence, by Philox4x32-10, so any piece of a tensor can be drawn without the rest.
    #[doc(hidden)]
    pub fn random(
        distribution: Distribution,
        key: RandomKey,
        offsets: &[Vec<u64>],
        dtype: DType,
        device: Device,
    ) -> Result<Self> {
        ensure!(dtype.is_float(), "random numbers are floats, not {dtype}");
        let (start, spread) = distribution.start_and_spread();
        ensure!(
            start.is_finite() && spread.is_finite() && spread >= 0.0,
            "cannot draw from {distribution:?}: it must be finite, and its spread not negative"
        );
        let shape: Dims = offsets.iter().map(Vec::len).collect();
        Self::empty(&shape, dtype, device)?
            .computed(|k, out| k.random(out, distribution, key, offsets))
    }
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
