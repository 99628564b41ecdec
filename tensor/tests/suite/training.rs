//! The kernels that take many tensors at once.

use shardwise_tensor::seam::fused::{self, AdamWStep, AdamWUpdate};
use shardwise_tensor::*;

use crate::oracle::*;

on_each_device!(
    adamw_follows_pytorch,
    a_factor_of_nan_skips_its_parameter_alone,
    squares_add_up_over_any_tensors,
    a_refused_step_changes_nothing
);

/// A third step, with these rates and factors on the gradients.
fn step(rows: impl IntoIterator<Item = (f64, f64)>) -> Result<AdamWStep> {
    let numbers = Vec::from_iter(rows.into_iter().flat_map(|(lr, scale)| [lr, 0.3, 3.0, scale]));
    let numbers = Tensor::from_slice(&numbers, &[numbers.len() / 4, 4])?;
    Ok(AdamWStep { betas: [0.9, 0.95], eps: 1e-3, numbers })
}

fn update<'a>(state: &'a mut [Tensor; 3], grad: &'a Tensor) -> AdamWUpdate<'a> {
    AdamWUpdate { state: state.each_mut(), rounded: None, grad, row: 0 }
}

/// A large tensor of each dtype, and more small ones of one dtype than a GPU takes in a launch.
fn kinds() -> impl Iterator<Item = ([usize; 2], DType)> {
    let small = (0..150).map(|i| ([i % 3, i % 23], DType::F32));
    FLOATS.into_iter().map(|dtype| ([67, 2003], dtype)).chain(small.clone()).chain(small)
}

fn adamw_follows_pytorch(device: Device) -> Result<()> {
    let (mut inputs, mut all) = (Inputs::new(device), Vec::new());
    for (index, (shape, dtype)) in kinds().enumerate() {
        let mut any = |dtype| inputs.any(&shape, dtype);
        let wide = dtype.accumulator();
        let before = [any(wide)?, any(wide)?, any(wide)?.unary(Unary::Abs)?];
        let lr = 0.1 / (1 + index % 7) as f64;
        let rounded = (dtype != wide).then(|| any(dtype)).transpose()?;
        all.push((before.each_ref().map(array), before.clone(), before, rounded, any(dtype)?, lr));
    }
    let step = step(all.iter().map(|(.., lr)| (*lr, 0.5)))?;
    let updates = all.iter_mut().enumerate().map(|(row, (_, _, state, rounded, grad, _))| {
        AdamWUpdate { rounded: rounded.as_mut(), row, ..update(state, grad) }
    });
    fused::adamw(&mut updates.collect::<Vec<_>>(), &step)?;
    for ([p, m, v], before, after, rounded, grad, lr) in all {
        let g = array(&grad) * 0.5;
        let (m, v) = (m * 0.9 + &g * 0.1, v * 0.95 + g.pow2() * 0.05);
        let denominator = (&v / (1.0 - 0.95f64.powi(3))).sqrt() + 1e-3;
        let want = &p * (1.0 - 0.3 * lr) - &m / (1.0 - 0.9f64.powi(3)) / denominator * lr;
        assert_close(&after[0], &want, 16.0);
        assert_close(&after[1], &m, 4.0);
        assert_close(&after[2], &v, 4.0);
        assert_close(&before[0], &p, 0.0);
        rounded.iter().for_each(|rounded| assert_close(rounded, &array(&after[0]), 0.0));
    }
    Ok(())
}

fn a_factor_of_nan_skips_its_parameter_alone(device: Device) -> Result<()> {
    let ones = |dtype| Tensor::full(&[70], 1, dtype, device);
    for dtype in [DType::BF16, DType::F32] {
        let (grad, wide, half) = (ones(dtype)?, ones(DType::F32)?, ones(DType::BF16)?);
        let mut all = [(); 2].map(|()| ([(); 3].map(|()| wide.clone()), half.clone()));
        let updates = all.iter_mut().enumerate().map(|(row, (state, rounded))| AdamWUpdate {
            rounded: Some(rounded),
            row,
            ..update(state, &grad)
        });
        fused::adamw(&mut updates.collect::<Vec<_>>(), &step([(0.1, f64::NAN), (0.1, 0.5)])?)?;
        let [(skipped, kept), (stepped, rounded)] = all;
        skipped.iter().chain([&kept]).for_each(|x| assert_close(x, &array(&wide), 0.0));
        assert!(stepped[0].to_vec::<f32>()?[69] < 0.9);
        assert_close(&rounded, &array(&stepped[0]), 0.0);
    }
    Ok(())
}

fn squares_add_up_over_any_tensors(device: Device) -> Result<()> {
    let mut inputs = Inputs::new(device);
    let parts =
        kinds().map(|(shape, dtype)| inputs.any(&shape, dtype)).collect::<Result<Vec<_>>>()?;
    for parts in [&parts[..], &parts[4..]] {
        let want = ndarray::arr0(parts.iter().map(|part| array(part).pow2().sum()).sum());
        assert_close(&fused::sum_of_squares(&Vec::from_iter(parts), DType::F32)?, &want, 2.0);
    }
    Ok(())
}

fn a_refused_step_changes_nothing(device: Device) -> Result<()> {
    let ones = Tensor::full(&[3], 1, DType::F32, device)?;
    let [mut good, mut bad] = [(); 2].map(|()| [(); 3].map(|()| ones.clone()));
    let short = ones.narrow(0, 0, 2)?;
    let mut updates = [update(&mut good, &ones), update(&mut bad, &short)];
    assert_refused(fused::adamw(&mut updates, &step([(0.1, 0.5)])?), "the value must be f32[2]");
    assert_eq!(good[0].to_vec::<f32>()?, [1.0; 3]);
    Ok(())
}
