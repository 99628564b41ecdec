//! Sizes at which GPU kernels change their method, with the processor as the oracle.

use shardwise_tensor::seam::fused::{self, Attention, Draw, RandomKey, Sampling};
use shardwise_tensor::*;

use crate::GPU;
use crate::oracle::*;
use crate::suite::attention::causal;

/// Asserts that `compute` gives the same on both devices, from the same inputs.
#[track_caller]
pub fn assert_same<const N: usize>(
    ulps: f64,
    compute: impl Fn(&mut Inputs, Device) -> Result<[Tensor; N]>,
) -> Result<()> {
    let [got, want] = [GPU, Device::Cpu].map(|device| compute(&mut Inputs::new(device), device));
    for (got, want) in got?.iter().zip(&want?) {
        assert_eq!((got.device(), got.dtype()), (GPU, want.dtype()));
        assert_close(got, &array(want), ulps);
    }
    Ok(())
}

#[test]
fn uniform_numbers_have_the_same_bits() -> Result<()> {
    let key = RandomKey { seed: u64::MAX - 5, stream: 3 << 33 };
    let offsets = [vec![0, 1 << 40, u64::MAX - 100], (0..777).map(|i| 3 * i).collect()];
    for dtype in FLOATS {
        let uniform = Distribution::Uniform { low: -0.3, high: 1.1 };
        assert_same(0.0, |_, device| {
            Ok([fused::random(
                Draw { distribution: uniform, key: key, offsets: offsets.to_vec() },
                dtype,
                device,
            )?])
        })?;
    }
    let normal = Distribution::Normal { mean: 0.1, std: 0.7 };
    assert_same(16.0, |_, device| {
        Ok([fused::random(
            Draw { distribution: normal, key: key, offsets: offsets.to_vec() },
            DType::F64,
            device,
        )?])
    })
}

#[test]
fn sixteen_dims_are_walked() -> Result<()> {
    assert_same(0.0, |inputs, _| {
        let x = inputs.dense(&[2; 16], DType::I64)?;
        Ok([x.binary(Binary::Sub, &x.permute(&(0..16).rev().collect::<Vec<_>>())?)?])
    })
}

#[test]
fn more_parts_than_one_launch_takes_are_rounded_once() -> Result<()> {
    for (count, dtype) in [(32, DType::BF16), (33, DType::BF16), (64, DType::U8), (97, DType::F16)]
    {
        assert_same(0.0, |inputs, _| {
            let parts =
                (0..count).map(|_| inputs.dense(&[45], dtype)).collect::<Result<Vec<_>>>()?;
            Ok([fused::combine(Reduction::Sum, &parts.iter().collect::<Vec<_>>())?])
        })?;
    }
    Ok(())
}

#[test]
fn more_runs_than_one_launch_takes_are_searched() -> Result<()> {
    for count in [32, 33, 100] {
        let held: Vec<_> = (0..count).map(|run| 5 * run..5 * run + 1 + run % 4).collect();
        assert_same(0.0, |inputs, _| {
            Ok([fused::locate(&inputs.ids(&[900], 500)?, &held, 500, Some(-1))?])
        })?;
    }
    Ok(())
}

#[test]
fn picking_and_sorting_break_ties_alike() -> Result<()> {
    for (len, k) in [(33, 32), (33, 33), (64, 64), (300, 40), (9000, 2)] {
        for (dtype, largest) in [(DType::BF16, true), (DType::BF16, false), (DType::I64, true)] {
            assert_same(0.0, |inputs, device| {
                let mut x = inputs.dense(&[2, len], dtype)?;
                x.write(&[1, 7], &Tensor::full(&[1, 2], f64::NAN, dtype, device)?)?;
                Ok(x.topk(k, 1, largest)?.into())
            })?;
        }
    }
    Ok(())
}

#[test]
fn repeated_ids_are_added_in_order() -> Result<()> {
    assert_same(0.0, |inputs, _| {
        let (table, rows) =
            (inputs.dense(&[11, 5], DType::F32)?, inputs.dense(&[400, 5], DType::F32)?);
        Ok([table.index_add(0, &inputs.ids(&[400], 11)?, &rows)?])
    })
}

#[test]
fn rows_longer_than_a_block_are_folded() -> Result<()> {
    assert_same(64.0, |inputs, _| {
        let (x, weight) =
            (inputs.dense(&[5, 9001], DType::F32)?, inputs.dense(&[9001], DType::F32)?);
        let (dx, dweight) = fused::norm_backward(&x, &weight, &x.unary(Unary::Sin)?, 1e-5, true)?;
        let tall = x.reshape(&[9001, 5])?.reduce(Reduction::Sum, &[0], DType::F32)?;
        Ok([
            x.softmax(true)?,
            x.cumsum(1, true)?,
            fused::sum_of_squares(&[&x], DType::F32)?,
            tall,
            dx,
            dweight,
        ])
    })
}

#[test]
fn attention_agrees_across_its_two_methods_and_their_tiles() -> Result<()> {
    // Positions, keys, the size of a head, and the causal offset.
    let cases = [
        (4, 1100, 24, Some(1090)),
        (5, 9, 3, Some(-2)),
        (1, 3, 512, None),
        (1, 3, 513, None),
        (300, 40, 2, Some(-270)),
        (260, 270, 2, Some(0)),
        (3, 5, 2, Some(i64::MIN)),
        (6, 5, 2, Some(-6)),
        (6, 5, 2, Some(i64::MAX)),
    ];
    for (s, t, d, offset) in cases {
        assert_same(4096.0, |inputs, device| {
            let how = Attention { first_head: 5, ..Attention::new(0.3, 3) };
            let how = offset.map_or(Ok(how.clone()), |offset| causal(how, s, offset, device))?;
            let (q, grad) =
                (inputs.any(&[1, 2, s, d], DType::F64)?, inputs.any(&[1, 2, s, d], DType::F64)?);
            let (k, v) =
                (inputs.any(&[1, 4, t, d], DType::F64)?, inputs.any(&[1, 4, t, d], DType::F64)?);
            let (out, lse) = fused::attention(&q, &k, &v, &how)?;
            let (dq, dk, dv) = fused::attention_backward(&q, &k, &v, &out, &lse, &grad, &how)?;
            Ok([out, lse, dq, dk, dv])
        })?;
    }
    Ok(())
}

#[test]
fn backward_finds_the_weights_of_huge_scores_again() -> Result<()> {
    // Each query's whole weight is on one key. Rounding a score differently would change it by e^100.
    let how = Attention::new(0.3, 1);
    let ramp: Vec<f64> = (1..=7).map(|i| 41_234.5 * f64::from(i)).collect();
    let x = vector(&ramp, DType::F32, GPU)?.reshape(&[1, 1, 7, 1])?;
    let ones = Tensor::full(x.shape(), 1, DType::F32, GPU)?;
    let (out, lse) = fused::attention(&x, &x, &ones, &how)?;
    let (_, _, dv) = fused::attention_backward(&x, &x, &ones, &out, &lse, &ones, &how)?;
    assert_eq!(dv.to_vec::<f32>()?, [0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 7.0]);
    Ok(())
}

#[test]
fn attention_takes_the_memory_of_its_shape_only_run() -> Result<()> {
    for (dtype, queries) in [(DType::F32, 150), (DType::BF16, 150), (DType::BF16, 2)] {
        let peak_on = |device| {
            let [q, k] = [queries, 200].map(|len| Tensor::zeros(&[1, 2, len, 8], dtype, device));
            let (q, k, how) = (q?, k?, causal(Attention::new(1.0, 1), queries, 50, device)?);
            let (out, lse) = fused::attention(&q, &k, &k, &how)?;
            let backward = || fused::attention_backward(&q, &k, &k, &out, &lse, &q, &how);
            Result::<_>::Ok([peak_of(|| fused::attention(&q, &k, &k, &how))?, peak_of(backward)?])
        };
        assert_eq!(peak_on(GPU)?, peak_on(Device::Meta)?);
    }
    Ok(())
}

#[test]
fn a_key_samples_the_same_tokens() -> Result<()> {
    let settings = [(0.0, 1.0), (1.0, 1.0), (0.3, 0.9), (2.0, 0.5), (1.0, 0.001), (9.0, 0.02)];
    let how: Vec<_> = (0..36)
        .zip(settings.into_iter().cycle())
        .map(|(stream, (temperature, top_p))| Sampling {
            temperature,
            top_p,
            key: RandomKey { seed: 5, stream },
        })
        .collect();
    // In bf16, many of the logits are equal.
    for (dtype, tokens) in [(DType::F32, 1003), (DType::BF16, 2050), (DType::F64, 3)] {
        assert_same(16.0, |inputs, _| {
            Ok(fused::sample(&inputs.any(&[36, tokens], dtype)?, &fused::sampling(&how)?)?.into())
        })?;
    }
    Ok(())
}
