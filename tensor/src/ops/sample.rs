//! Choosing a token from each row of logits.

use crate::{DType, RandomKey, Result, Tensor, ensure};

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

    fn to_words(self) -> [i64; 4] {
        let Self { temperature, top_p, key: RandomKey { seed, stream } } = self;
        [temperature.to_bits(), top_p.to_bits(), seed, stream].map(u64::cast_signed)
    }

    pub(crate) fn from_words(words: [i64; 4]) -> Self {
        let [temperature, top_p, seed, stream] = words.map(i64::cast_unsigned);
        let (temperature, top_p) = (f64::from_bits(temperature), f64::from_bits(top_p));
        Self { temperature, top_p, key: RandomKey { seed, stream } }
    }
}

impl Tensor {
    /// For each row of logits `[rows, tokens]`, an `I64` token and its `F32` log probability before
    /// temperature and top-p. That is not finite if the row's logsumexp isn't.
    #[doc(hidden)]
    pub fn sample(&self, how: &[Sampling]) -> Result<(Self, Self)> {
        self.expect_float("sample")?;
        ensure!(
            matches!(*self.shape(), [rows, (1..)] if rows == how.len()),
            "sampling needs logits of shape [{}, at least 1], not {self}",
            how.len()
        );
        how.iter().try_for_each(Sampling::check)?;
        let (rows, device) = ([how.len()], self.device());
        let logprobs = Self::empty(&rows, DType::F32, device)?;
        let tokens = Self::empty(&rows, DType::I64, device)?.computed(|kernels, tokens| {
            let words = how.iter().flat_map(|row| row.to_words()).collect();
            let settings = Self::from_vec(words, &[how.len(), 4])?.to_device(device)?;
            kernels.sample([tokens, &logprobs], &*self.dense()?, &settings)
        })?;
        Ok((tokens, logprobs))
    }
}
