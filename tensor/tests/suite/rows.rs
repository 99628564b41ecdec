//! Fused operators over the last dim.

use ndarray::{Array2, ArrayD, Axis, aview1, aview2};
use shardwise_tensor::seam::fused::{self};
use shardwise_tensor::*;

use crate::oracle::*;

on_each_device!(
    softmax_family_matches_its_formulas,
    softmax_survives_huge_and_masked_logits,
    cross_entropy_grad_matches_its_formula,
    norms_and_their_gradients_match,
    rope_turns_halves,
);

const SHAPES: [[usize; 2]; 5] = [[1, 1], [3, 5], [0, 4], [3, 0], [131, 301]];

/// `f` of each row, as a column.
fn per_row(x: &ArrayD<f64>, f: impl Fn(ndarray::ArrayView1<f64>) -> f64) -> ArrayD<f64> {
    x.map_axis(Axis(1), f).insert_axis(Axis(1))
}

fn softmax_family_matches_its_formulas(device: Device) -> Result<()> {
    let mut inputs = Inputs::new(device);
    for dtype in FLOATS {
        for shape in SHAPES {
            let x = inputs.any(&shape, dtype)?;
            let lse = per_row(&array(&x), |row| logsumexp(row));
            assert_close(&x.logsumexp()?, &lse, 8.0);
            assert_close(&x.softmax(true)?, &(array(&x) - &lse), 8.0);
            assert_close(&x.softmax(false)?, &(array(&x) - &lse).exp(), 4.0);
        }
    }
    Ok(())
}

fn softmax_survives_huge_and_masked_logits(device: Device) -> Result<()> {
    let (inf, nan, half) = (f64::INFINITY, f64::NAN, 0.5f64.ln());
    let x = tensor(
        &aview2(&[[1e30, 1e30], [-1e4, -inf], [-inf, -inf], [nan, 0.0], [inf, 0.0]]),
        DType::F32,
        device,
    )?;
    assert_close(&x.logsumexp()?.reshape(&[5])?, &aview1(&[1e30, -1e4, -inf, nan, inf]), 1.0);
    let want = aview2(&[[half, half], [0.0, -inf], [nan, nan], [nan, nan], [nan, nan]]).to_owned();
    assert_close(&x.softmax(true)?, &want, 1.0);
    assert_close(&x.softmax(false)?, &want.exp(), 1.0);
    Ok(())
}

fn cross_entropy_grad_matches_its_formula(device: Device) -> Result<()> {
    let mut inputs = Inputs::new(device);
    for dtype in FLOATS {
        for [n, c] in SHAPES {
            let (x, target) = (inputs.any(&[n, c], dtype)?, inputs.ids(&[n], c)?);
            let (lse, scale) = (x.logsumexp()?, inputs.any(&[n, 1], dtype.accumulator())?);
            let classes = array(&target);
            let onehot = Array2::from_shape_fn([n, c], |(i, j)| f64::from(classes[i] == j as f64));
            let want = ((array(&x) - array(&lse)).exp() - onehot * 0.9 - 0.01) * array(&scale);
            assert_close(
                &fused::cross_entropy_grad(&x, &lse, &target, &scale, 0.9, 0.01)?,
                &want,
                8.0,
            );
        }
    }
    Ok(())
}

fn norms_and_their_gradients_match(device: Device) -> Result<()> {
    let mut inputs = Inputs::new(device);
    for center in [false, true] {
        let unit = |x: &ArrayD<f64>| {
            let x = x - per_row(x, |row| row.mean().filter(|_| center).unwrap_or(0.0));
            &x / per_row(&x, |row| (row.dot(&row) / row.len() as f64 + 0.1).sqrt())
        };
        for dtype in FLOATS {
            for [n, c] in SHAPES {
                let [x, grad] = [(); 2].map(|()| inputs.any(&[n, c], dtype).unwrap());
                let [weight, bias] = [(); 2].map(|()| inputs.any(&[c], dtype).unwrap());
                let [xs, grads, weights] = [&x, &grad, &weight].map(array);
                let want = unit(&xs) * &weights;
                assert_close(&fused::norm(&x, &weight, None, 0.1, center)?, &want, 16.0);
                assert_close(
                    &fused::norm(&x, &weight, Some(&bias), 0.1, center)?,
                    &(want + array(&bias)),
                    16.0,
                );

                let (dx, dweight) = fused::norm_backward(&x, &weight, &grad, 0.1, center)?;
                assert_close(&dweight, &(unit(&xs) * &grads).sum_axis(Axis(0)), 256.0);
                // Rows are independent, so one column's differences serve them all.
                for column in (0..c).step_by(c / 3 + 1) {
                    let loss = |h: f64| {
                        let mut moved = xs.clone();
                        moved.index_axis_mut(Axis(1), column).mapv_inplace(|x| x + h);
                        per_row(&(unit(&moved) * &weights * &grads), |row| row.sum())
                    };
                    let ulps = if dtype == DType::F64 { 1e9 } else { 32.0 };
                    assert_close(
                        &dx.narrow(1, column, 1)?,
                        &((loss(1e-5) - loss(-1e-5)) / 2e-5),
                        ulps,
                    );
                }
            }
        }
    }
    Ok(())
}

fn rope_turns_halves(device: Device) -> Result<()> {
    let mut inputs = Inputs::new(device);
    for dtype in FLOATS {
        for ([heads, len, half], inverse) in
            [([2, 3, 1], false), ([0, 3, 2], false), ([9, 67, 35], false), ([3, 5, 32], true)]
        {
            let x = inputs.any(&[heads, len, 2 * half], dtype)?;
            let [cos, sin] =
                [(); 2].map(|()| inputs.any(&[len, half], dtype.accumulator()).unwrap());
            let [xs, cosines, sines] = [&x, &cos, &sin].map(array);
            let want = ndarray::Array3::from_shape_fn([heads, len, 2 * half], |(h, s, i)| {
                let sign = if (i < half) == inverse { 1.0 } else { -1.0 };
                xs[[h, s, i]] * cosines[[s, i % half]]
                    + sign * xs[[h, s, (i + half) % (2 * half)]] * sines[[s, i % half]]
            });
            assert_close(&fused::rope(&x, &cos, &sin, inverse)?, &want, 4.0);
        }
    }
    Ok(())
}
