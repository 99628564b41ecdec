//! The tuned kernels on seeded shapes and addresses, with the processor as the oracle.

use shardwise_tensor::DType::{BF16, F16, F32};
use shardwise_tensor::seam::fused::{self, Attention};
use shardwise_tensor::*;

use crate::GPU;
use crate::against_cpu::assert_same;
use crate::oracle::*;
use crate::suite::attention::{assert_matches_on, bounds, causal};

/// A view whose rows are whole packs, with its other dims in any order, and as often as not with gaps.
fn packed(inputs: &mut Inputs, shape: [usize; 3], dtype: DType) -> Result<Tensor> {
    let ([a, b, len], margin) = (shape, 8 * inputs.rng.usize(..2));
    let whole = match inputs.rng.bool() {
        true => inputs.dense(&[a, b + 1, len + margin], dtype)?,
        false => inputs.dense(&[b + 1, a, len + margin], dtype)?.transpose(0, 1)?,
    };
    whole.narrow(1, 1, b)?.narrow(2, margin, len)
}

/// The same values, contiguous, from an address that is one element past a pack's.
fn misaligned(x: &Tensor) -> Result<Tensor> {
    let flat = x.reshape(&[x.numel()])?;
    Tensor::cat(&[&flat.narrow(0, 0, 1)?, &flat], 0)?.narrow(0, 1, x.numel())?.reshape(x.shape())
}

#[test]
fn every_tuned_kernel_agrees_with_its_twin() -> Result<()> {
    let all = CudaKernel::compare_all(0)?;
    assert_eq!(
        all.is_empty(),
        std::env::var("SHARDWISE_KERNELS").is_ok_and(|kind| kind == "plain")
    );
    assert!(all.iter().all(|kernel| kernel.difference.is_none()), "{all:?}");
    Ok(())
}

#[test]
fn packs_are_moved_to_the_bit_in_any_layout() -> Result<()> {
    let mut rng = fastrand::Rng::with_seed(3);
    for dtype in [F32, BF16, F16].into_iter().cycle().take(18) {
        let (shape, seed) =
            ([rng.usize(1..4), 8 * rng.usize(1..12), 8 * rng.usize(1..12)], rng.u64(..));
        assert_same(0.0, |inputs, device| {
            inputs.rng.seed(seed);
            let (x, y) = (packed(inputs, shape, dtype)?, packed(inputs, shape, dtype)?);
            let (ids, [_, rows, len]) = (inputs.ids(&[shape[1]], shape[1])?, shape);
            let mut room = inputs.dense(&[shape[0], rows + 3, len], dtype)?;
            room.write(&[0, 2, 0], &x)?;
            let backwards = Tensor::from_vec((0..rows as i64).rev().collect(), &[rows])?;
            fused::index_copy(&mut room, 1, &backwards.to_device(device)?, &y)?;
            let table = inputs.dense(&[rows, len / 2], F32)?;
            let matrix = inputs.dense(&[rows, len], dtype)?;
            Ok([
                x.contiguous()?,
                x.transpose(1, 2)?.contiguous()?,
                x.to_dtype(if dtype == F32 { F16 } else { F32 })?,
                x.to_dtype(BF16)?,
                x.unary(Unary::Relu)?,
                x.binary(Binary::Sub, &y)?,
                x.narrow(2, 3, 1)?.binary(Binary::Mul, &y.narrow(0, 0, 1)?)?,
                Tensor::cat(&[&x, &y], 2)?,
                x.index_select(1, &ids)?,
                matrix.to_dtype(F32)?.index_add(0, &ids, &matrix)?,
                fused::rope(&x, &table, &table.unary(Unary::Neg)?, true)?,
                room,
            ])
        })?;
    }
    Ok(())
}

#[test]
fn more_ids_than_a_block_lists_at_once_are_added_in_order() -> Result<()> {
    assert_same(0.0, |inputs, _| {
        let (table, rows) = (inputs.dense(&[7, 4], F32)?, inputs.dense(&[8300, 4], BF16)?);
        Ok([table.index_add(0, &inputs.ids(&[8300], 7)?, &rows)?])
    })
}

#[test]
fn a_bad_id_of_a_whole_row_is_named() -> Result<()> {
    let (x, ids) = (Inputs::new(GPU).dense(&[2, 8], BF16)?, vector(&[0., 2.], DType::I64, GPU)?);
    assert_refused(x.index_select(0, &ids), "index 2 is out of range");
    assert_refused(x.index_add(0, &ids, &x), "index 2 is out of range");
    Ok(())
}

/// What the kernels that sum along rows give.
fn over_rows(x: &Tensor, weight: &Tensor, ids: &Tensor) -> Result<[Tensor; 11]> {
    let lse = x.logsumexp()?;
    let (rms, layer) = (
        fused::norm_backward(&x, weight, x, 1e-5, false)?,
        fused::norm_backward(&x, weight, &x.unary(Unary::Abs)?, 1e-5, true)?,
    );
    Ok([
        x.softmax(false)?,
        x.softmax(true)?,
        fused::cross_entropy_grad(&x, &lse, ids, &lse, 0.9, 0.001)?,
        fused::norm(&x, weight, None, 1e-5, false)?,
        fused::norm(&x, weight, Some(weight), 1e-5, true)?,
        fused::sum_of_squares(&[x, weight], F32)?,
        lse,
        rms.0,
        rms.1,
        layer.0,
        layer.1,
    ])
}

#[test]
fn rows_of_any_length_agree() -> Result<()> {
    for [rows, len] in [[1, 32], [70, 40], [9, 513], [3, 4096], [2, 4104], [2, 16_411]] {
        assert_same(64.0, |inputs, _| {
            let (x, weight) = (inputs.dense(&[rows, len], F32)?, inputs.dense(&[len], F32)?);
            over_rows(&x, &weight, &inputs.ids(&[rows], len)?)
        })?;
    }
    Ok(())
}

#[test]
fn rows_that_are_not_finite_agree() -> Result<()> {
    assert_same(8.0, |inputs, device| {
        let mut x = inputs.dense(&[4, 72], F32)?;
        for (row, len, value) in [
            (0, 1, f64::NAN),
            (1, 1, f64::INFINITY),
            (2, 72, f64::NEG_INFINITY),
            (3, 71, f64::NEG_INFINITY),
        ] {
            x.write(&[row, 0], &Tensor::full(&[1, len], value, F32, device)?)?;
        }
        Ok([x.logsumexp()?, x.softmax(false)?, x.to_dtype(BF16)?.logsumexp()?])
    })
}

#[test]
fn an_address_changes_no_bit() -> Result<()> {
    let mut inputs = Inputs::new(GPU);
    for dtype in [F32, BF16] {
        let (x, weight) = (inputs.dense(&[24, 64], dtype)?, inputs.dense(&[64], dtype)?);
        let ids = inputs.ids(&[24], 64)?;
        let all = |x: &Tensor, weight: &Tensor| {
            let (heads, how) =
                (x.reshape(&[1, 1, 24, 64])?, causal(Attention::new(0.1, 1), 24, 0, GPU)?);
            let (out, lse) = fused::attention(&heads, &heads, &heads, &how)?;
            let (dq, dk, dv) =
                fused::attention_backward(&heads, &heads, &heads, &out, &lse, &heads, &how)?;
            let others = [out, dq, dk, dv, x.binary(Binary::SwiGlu, weight)?];
            Result::<_>::Ok(
                over_rows(x, weight, &ids)?.iter().chain(&others).map(array).collect::<Vec<_>>(),
            )
        };
        assert_eq!(all(&x, &weight)?, all(&misaligned(&x)?, &misaligned(&weight)?)?, "{dtype}");
    }
    Ok(())
}

#[test]
fn flash_attention_takes_seeded_shapes_and_ranges() -> Result<()> {
    let (mut inputs, mut rng) = (Inputs::new(GPU), fastrand::Rng::with_seed(11));
    for case in 0..16 {
        let (group, size) = (rng.usize(1..5), 8 * rng.usize(1..=16));
        let (first_head, heads) = (rng.usize(..2 * group), rng.usize(1..5));
        let (queries, keys) = match case % 2 {
            0 => (rng.usize(1..=16), rng.usize(1..700)),
            _ => (rng.usize(17..150), rng.usize(1..200)),
        };
        let (batch, window, past) =
            (rng.usize(1..3), rng.i64(1..400), keys as i64 - queries as i64);
        let how = Attention {
            starts: bounds([1, queries], GPU, |_, i| past + i + 1 - window)?,
            ends: bounds([batch, queries], GPU, |row, i| past + i + 1 - 5 * row)?,
            first_head,
            ..Attention::new(0.5 / (size as f64).sqrt(), group)
        };
        let sizes = [
            batch,
            heads,
            (first_head + heads).div_ceil(group) + case % 3 / 2,
            queries,
            keys,
            size,
        ];
        assert_matches_on(&mut inputs, sizes, if case % 4 < 2 { BF16 } else { F16 }, &how)?;
    }
    Ok(())
}

#[test]
fn the_most_splits_and_several_bands_of_heads_are_joined() -> Result<()> {
    let mut inputs = Inputs::new(GPU);
    for (sizes, group) in [([1, 2, 1, 1, 4200, 8], 2), ([3, 7, 7, 130, 9, 8], 1)] {
        assert_matches_on(&mut inputs, sizes, BF16, &Attention::new(0.1, group))?;
    }
    Ok(())
}
