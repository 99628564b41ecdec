//! Counter-based random numbers. These are the bits that every device must produce.
//!
//! Number `i` of a sequence comes from the Philox4x32-10 block whose key is the seed and whose
//! counter is `(i / 4, stream)`, low words first. With `u = word / 2^32`, a uniform number is `u` of
//! word `i % 4`. Normal numbers come in pairs, from words 0 and 1 and from words 2 and 3: they are
//! `sqrt(-2 ln(1 - u0))` times the cosine, then the sine, of `2 pi u1`. All this is done in `f64`;
//! the draw is then capped by [`Distribution::ceiling`] and cast.

use std::f64::consts::TAU;

use super::line::{CHUNK, Line};
use crate::context::split;
use crate::random::{Draw, RandomKey};
use crate::{Distribution, Tensor};

pub(super) unsafe fn random(out: &Tensor, draw: &Draw, streams: i64) {
    let (&Draw { distribution, key, .. }, offsets) = (draw, &draw.offsets[..]);
    let key = RandomKey { stream: key.stream.wrapping_add_signed(streams), ..key };
    let (start, spread) = distribution.start_and_spread();
    let ceiling = distribution.ceiling(out.dtype);
    let (columns, outer) =
        offsets.split_last().map_or((&[0][..], offsets), |(last, rest)| (last, rest));
    let chunks = columns.len().div_ceil(CHUNK);
    let out = Line::of(out);
    split(out.len / columns.len() * chunks, 32 * columns.len().min(CHUNK), &|tasks| {
        let (mut scratch, mut block, mut draws) = (Vec::new(), None, [0.0; 4]);
        for task in tasks {
            let (row, column) = (task / chunks, task % chunks * CHUNK);
            let (base, _) = outer.iter().rev().fold((0u64, row), |(base, rest), offsets| {
                (base.wrapping_add(offsets[rest % offsets.len()]), rest / offsets.len())
            });
            let draw = |out: &mut [f64]| {
                for (out, &offset) in out.iter_mut().zip(&columns[column..]) {
                    let index = base.wrapping_add(offset);
                    if block.replace(index / 4) != Some(index / 4) {
                        draws = standard_draws(distribution, key, index / 4);
                    }
                    *out = (start + spread * draws[index as usize % 4]).min(ceiling);
                }
            };
            let part = out.part(row * columns.len(), columns.len()).part(column, CHUNK);
            // SAFETY: each task has its own elements of the result.
            unsafe { part.write(&mut scratch, draw) };
        }
    });
}

fn standard_draws(distribution: Distribution, key: RandomKey, block: u64) -> [f64; 4] {
    let words = |x: u64| [x as u32, (x >> 32) as u32];
    let ([a, b], [c, d]) = (words(block), words(key.stream));
    let u = philox([a, b, c, d], words(key.seed)).map(|word| f64::from(word) / 4_294_967_296.0);
    match distribution {
        Distribution::Uniform { .. } => u,
        Distribution::Normal { .. } => {
            let [[a, b], [c, d]] = [0, 2].map(|i| {
                let (radius, (sin, cos)) =
                    ((-2.0 * (1.0 - u[i]).ln()).sqrt(), (TAU * u[i + 1]).sin_cos());
                [radius * cos, radius * sin]
            });
            [a, b, c, d]
        }
    }
}

/// Salmon et al., "Parallel random numbers: as easy as 1, 2, 3" (2011).
fn philox(mut counter: [u32; 4], mut key: [u32; 2]) -> [u32; 4] {
    for _ in 0..10 {
        let [a, b, c, d] = counter;
        let (p, q) = (u64::from(a) * 0xD251_1F53, u64::from(c) * 0xCD9E_8D57);
        counter =
            [(q >> 32) as u32 ^ b ^ key[0], q as u32, (p >> 32) as u32 ^ d ^ key[1], p as u32];
        key = [key[0].wrapping_add(0x9E37_79B9), key[1].wrapping_add(0xBB67_AE85)];
    }
    counter
}

#[cfg(test)]
mod tests {
    use super::philox;

    #[test]
    fn philox_gives_the_published_answers() {
        assert_eq!(philox([0; 4], [0; 2]), [0x6627_e8d5, 0xe169_c58d, 0xbc57_ac4c, 0x9b00_dbd8]);
        assert_eq!(philox([!0; 4], [!0; 2]), [0x408f_276d, 0x41c8_3b0e, 0xa20b_c7c6, 0x6d54_51fd]);
        assert_eq!(
            philox(
                [0x243f_6a88, 0x85a3_08d3, 0x1319_8a2e, 0x0370_7344],
                [0xa409_3822, 0x299f_31d0]
            ),
            [0xd16c_fe09, 0x94fd_cceb, 0x5001_e420, 0x2412_6ea1]
        );
    }
}
