//! Views, copies and casts.

use ndarray::{ArrayD, Axis, Slice};
use shardwise_tensor::*;

use crate::oracle::*;

on_each_device!(
    views_show_what_arrays_show,
    reshape_keeps_row_major_order,
    cat_joins_any_layouts,
    write_changes_only_its_own_tensor,
    casts_keep_what_fits,
    casts_round_truncate_and_wrap,
);

fn views_show_what_arrays_show(device: Device) -> Result<()> {
    for &dtype in DType::ALL {
        let x = Inputs::new(device).dense(&[3, 331, 150], dtype)?;
        let want = array(&x);
        let turned = x.permute(&[0, 2, 1])?.contiguous()?;
        assert_close(&turned, &want.view().permuted_axes(&[0, 2, 1][..]), 0.0);
        let (column, want) = (x.narrow(2, 7, 1)?, want.slice_axis(Axis(2), Slice::from(7..8)));
        let stretched = column.expand(&[2, 3, 331, 5])?.contiguous()?;
        assert_close(&stretched, &want.broadcast([2, 3, 331, 5]).unwrap(), 0.0);
    }
    Ok(())
}

fn reshape_keeps_row_major_order(device: Device) -> Result<()> {
    let mut inputs = Inputs::new(device);
    let shapes: [&[usize]; 8] =
        [&[24], &[4, 6], &[6, 4], &[2, 3, 4], &[2, 1, 12], &[3, 2, 2, 2], &[1, 8, 3, 1], &[12, 2]];
    for case in 0..640 {
        let (x, shape) = (inputs.any(shapes[case % 8], DType::F32)?, shapes[case / 8 % 8]);
        assert_close(&x.reshape(shape)?, &array(&x).to_shape(shape).unwrap(), 0.0);
    }
    Ok(())
}

#[test]
fn splitting_a_strided_dim_copies_nothing() -> Result<()> {
    let x = Tensor::zeros(&[2, 5, 36], DType::F32, Device::Cpu)?.narrow(2, 12, 12)?;
    assert_eq!(peak_of(|| x.reshape(&[10, 3, 4])?.transpose(0, 1)?.reshape(&[3, 2, 5, 1, 4]))?, 0);
    Ok(())
}

fn cat_joins_any_layouts(device: Device) -> Result<()> {
    let mut inputs = Inputs::new(device);
    for &dtype in DType::ALL {
        for dim in 0..3 {
            let parts = [2, 0, 5].map(|len| {
                let mut shape = [3, 4, 7];
                shape[dim] = len;
                inputs.any(&shape, dtype).unwrap()
            });
            let arrays = parts.each_ref().map(array);
            let want =
                ndarray::concatenate(Axis(dim), &arrays.each_ref().map(|a| a.view())).unwrap();
            assert_close(&Tensor::cat(&parts.each_ref(), dim)?, &want, 0.0);
        }
    }
    Ok(())
}

fn write_changes_only_its_own_tensor(device: Device) -> Result<()> {
    let patch = Tensor::full(&[1, 2], 1, DType::F32, device)?;
    let original = Tensor::zeros(&[2, 3], DType::F32, device)?;
    let repeated = Tensor::zeros(&[3], DType::F32, device)?.expand(&[2, 3])?;
    let turned = Tensor::zeros(&[3, 2], DType::F32, device)?.transpose(0, 1)?;
    for mut target in [original.clone(), repeated, turned] {
        target.write(&[1, 1], &patch)?;
        assert_eq!(
            peak_of(|| target.write(&[0, 0], &patch))?,
            0,
            "a tensor that nobody shares is written in place"
        );
        assert_eq!(target.to_vec::<f32>()?, [1., 1., 0., 0., 1., 1.]);
    }
    assert_close(&original, &ArrayD::zeros(&[2, 3][..]), 0.0);
    Ok(())
}

fn casts_keep_what_fits(device: Device) -> Result<()> {
    let mut inputs = Inputs::new(device);
    for &from in DType::ALL {
        for &to in DType::ALL {
            let x = inputs.any(&[3, 1031], from)?.unary(Unary::Abs)?.expand(&[2, 3, 1031])?;
            let want = array(&x).mapv(|x| match to {
                DType::Bool => f64::from(x != 0.0),
                _ if to.is_float() => x,
                _ => x.trunc(),
            });
            assert_close(&x.to_dtype(to)?, &want, 1.0);
        }
    }
    Ok(())
}

fn casts_round_truncate_and_wrap(device: Device) -> Result<()> {
    let same = |a: f64, b: f64| a.to_bits() == b.to_bits() || a.is_nan() && b.is_nan();
    let halves: Vec<f16> = (0..=u16::MAX).map(f16::from_bits).collect();
    let all = Tensor::from_slice(&halves, &[halves.len()])?.to_device(device)?;
    let (wide, brains) =
        (all.to_dtype(DType::F64)?.to_vec::<f64>()?, all.to_dtype(DType::BF16)?.to_vec::<bf16>()?);
    for ((half, wide), brain) in halves.iter().zip(wide).zip(brains) {
        assert!(
            same(wide, half.to_f64()) && same(brain.into(), bf16::from_f32(half.to_f32()).into()),
            "{half}"
        );
    }
    let x = vector(&[-1.9, 257.9, f64::NAN, 1e30], DType::F32, device)?;
    assert_eq!(x.to_dtype(DType::I64)?.to_vec::<i64>()?, [-1, 257, 0, i64::MAX]);
    assert_eq!(x.to_dtype(DType::U8)?.to_vec::<u8>()?, [255, 1, 0, 255]);
    assert_eq!(x.to_dtype(DType::Bool)?.to_vec::<bool>()?, [true; 4]);
    Ok(())
}

#[test]
fn impossible_views_and_copies_are_refused() -> Result<()> {
    let mut x = Tensor::zeros(&[2, 3], DType::F32, Device::Cpu)?;
    assert_refused(x.narrow(1, 2, usize::MAX), "cannot take");
    assert_refused(x.transpose(0, 2), "f32[2, 3] has no dim 2");
    assert_refused(x.permute(&[1, 1]), "each dim");
    assert_refused(x.reshape(&[5]), "cannot reshape");
    assert_refused(x.expand(&[4, 3]), "cannot broadcast");
    assert_refused(Tensor::cat(&[], 0), "at least one");
    assert_refused(Tensor::cat(&[&x, &x.transpose(0, 1)?], 0), "other dims differ");
    assert_refused(x.write(&[usize::MAX, 0], &x.clone()), "does not fit");
    Ok(())
}
