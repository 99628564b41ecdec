//! The race that [`Sampling`] describes.

use super::line::Line;
use super::random::random;
use super::rows::shift_for;
use super::simd;
use crate::random::{Draw, Sampling};
use crate::{DType, Device, Distribution, Result, Tensor};

pub(super) unsafe fn sample(
    [tokens, logprobs]: [&Tensor; 2],
    logits: &Tensor,
    settings: &Tensor,
) -> Result<()> {
    let mut widened = Vec::<f32>::new();
    for row in 0..logits.shape[0] {
        let how = Sampling::from_words([0, 1, 2, 3].map(|i| Line::row(settings, row).get(i)));
        let logits = Line::row(logits, row).read(&mut widened);
        let (largest, mut exponentials) = (simd::max(logits), logits.to_vec());
        simd::exp_minus(&mut exponentials, shift_for(largest));
        let total = shift_for(largest) + simd::sum(&exponentials).ln();
        let token = match how.temperature > 0.0 && total.is_finite() {
            true => race(nucleus(logits, largest, &how), &how)?,
            false => logits.iter().position(|&logit| logit == largest).unwrap_or(0),
        };
        // SAFETY: the results are this kernel's alone.
        unsafe {
            Line::of(tokens).part(row, 1).store(&[token as i64]);
            Line::of(logprobs).part(row, 1).store(&[logits[token] - total]);
        }
    }
    Ok(())
}

fn race(runners: Vec<(usize, f64)>, how: &Sampling) -> Result<usize> {
    let ids = runners.iter().map(|&(token, _)| token as u64).collect();
    let noise = Tensor::allocate(&[runners.len()], DType::F64, Device::Cpu)?;
    let distribution = Distribution::Uniform { low: 0.0, high: 1.0 };
    // SAFETY: the noise is this function's own, with a number for each id.
    unsafe { random(&noise, &Draw { distribution, key: how.key, offsets: vec![ids] }, 0) };
    let mut scratch = Vec::new();
    let noise = Line::of(&noise).read::<f64>(&mut scratch);
    let times = runners.iter().zip(noise).map(|(&(token, speed), u)| (token, -u.ln() / speed));
    Ok(times.min_by(|a, b| a.1.total_cmp(&b.1)).map_or(0, |(token, _)| token))
}

/// The fewest likeliest tokens that have `top_p` of the probability, with their weights.
fn nucleus(logits: &[f32], largest: f32, how: &Sampling) -> Vec<(usize, f64)> {
    let weight = |logit: &f32| (f64::from(logit - largest) / how.temperature).exp();
    let mut tokens: Vec<(usize, f64)> = logits.iter().map(weight).enumerate().collect();
    let total: f64 = tokens.iter().map(|token| token.1).sum();
    // Tokens at or under this floor hold at most 1 - top_p together, so they need no sorting.
    let floor = ((1.0 - how.top_p) * total / logits.len() as f64).min(0.5);
    tokens.retain(|token| token.1 > floor);
    if how.top_p < 1.0 {
        tokens.sort_by(|a, b| b.1.total_cmp(&a.1));
        let mut before = 0.0;
        tokens.retain(|token| {
            let wanted = before < how.top_p * total;
            before += token.1;
            wanted
        });
    }
    tokens
}
