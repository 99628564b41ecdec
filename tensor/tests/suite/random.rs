//! Random numbers.

use ndarray::aview1;
use shardwise_tensor::seam::fused::{self, Draw, RandomKey};
use shardwise_tensor::*;

use crate::oracle::*;

on_each_device!(
    the_first_draws_are_philox_words,
    a_piece_is_the_same_as_part_of_the_whole,
    draws_have_their_moments_and_range
);

const UNIT: Distribution = Distribution::Uniform { low: 0.0, high: 1.0 };
const NORMAL: Distribution = Distribution::Normal { mean: 3.0, std: 2.0 };
const KEY: RandomKey = RandomKey { seed: 1 << 40, stream: 5 };

fn the_first_draws_are_philox_words(device: Device) -> Result<()> {
    let draw = |distribution| {
        fused::random(
            Draw {
                distribution,
                key: RandomKey { seed: 0, stream: 0 },
                offsets: [vec![0, 1, 2, 3]].to_vec(),
            },
            DType::F64,
            device,
        )
    };
    let u = [0x6627_e8d5u32, 0xe169_c58d, 0xbc57_ac4c, 0x9b00_dbd8]
        .map(|word| f64::from(word) / 2f64.powi(32));
    assert_close(&draw(UNIT)?, &aview1(&u), 0.0);
    let normal = [(0, f64::cos as fn(f64) -> f64), (0, f64::sin), (2, f64::cos), (2, f64::sin)]
        .map(|(i, wave)| {
            3.0 + 2.0 * (-2.0 * (1.0 - u[i]).ln()).sqrt() * wave(std::f64::consts::TAU * u[i + 1])
        });
    assert_close(&draw(NORMAL)?, &aview1(&normal), 16.0);
    Ok(())
}

fn a_piece_is_the_same_as_part_of_the_whole(device: Device) -> Result<()> {
    for distribution in [UNIT, NORMAL] {
        let draw = |key, offsets: &[Vec<u64>]| {
            fused::random(Draw { distribution, key, offsets: offsets.to_vec() }, DType::F32, device)
        };
        let whole = draw(KEY, &[(0..5 * 2051).collect()])?.reshape(&[5, 2051])?;
        let piece = draw(KEY, &[(2..5).map(|row| row * 2051).collect(), (7..2050).collect()])?;
        assert_close(&piece, &array(&whole.narrow(0, 2, 3)?.narrow(1, 7, 2043)?), 0.0);
        let first = draw(KEY, &[])?.to_vec::<f32>()?;
        assert_eq!(first, whole.to_vec::<f32>()?[..1]);
        for other in [RandomKey { seed: 0, ..KEY }, RandomKey { stream: 5 + (1 << 40), ..KEY }] {
            assert_ne!(draw(other, &[])?.to_vec::<f32>()?, first);
        }
        assert_eq!(draw(KEY, &[vec![0], vec![]])?.shape(), [1, 0]);
    }
    Ok(())
}

fn draws_have_their_moments_and_range(device: Device) -> Result<()> {
    for dtype in FLOATS {
        let draw = |distribution| {
            fused::random(
                Draw { distribution, key: KEY, offsets: [(0..50_000).collect()].to_vec() },
                dtype,
                device,
            )
        };
        let (uniform, normal) = (array(&draw(UNIT)?), array(&draw(NORMAL)?));
        assert!(uniform.iter().all(|x| (0.0..1.0).contains(x)));
        for (values, mean, std) in [(uniform, 0.5, 12f64.sqrt().recip()), (normal, 3.0, 2.0)] {
            assert!(
                (values.mean().unwrap() - mean).abs() < 0.02 * std
                    && (values.std(0.0) / std - 1.0).abs() < 0.02
            );
        }
        assert_refused(draw(Distribution::Uniform { low: 1.0, high: 0.0 }), "cannot draw");
    }
    Ok(())
}
