//! Matrix products.

use ndarray::{ArrayD, Ix2, s};
use shardwise_tensor::seam::fused::grouped_matmul;
use shardwise_tensor::*;

use crate::oracle::*;

on_each_device!(
    products_match_in_every_order_and_size,
    batches_broadcast,
    each_group_has_the_product_of_its_own_rows,
    integer_products_are_exact,
    infinities_stay_in_their_own_sums,
    every_half_is_widened_exactly
);

fn product(a: ArrayD<f64>, b: ArrayD<f64>) -> ndarray::Array2<f64> {
    a.into_dimensionality::<Ix2>().unwrap().dot(&b.into_dimensionality::<Ix2>().unwrap())
}

fn products_match_in_every_order_and_size(device: Device) -> Result<()> {
    let mut inputs = Inputs::new(device);
    let mut sizes = vec![
        [0, 3, 4],
        [3, 0, 4],
        [3, 4, 0],
        [1, 1, 1],
        [8, 8, 8],
        [3, 5, 13],
        [1, 515, 301],
        [531, 70, 19],
        [21, 531, 101],
        [18, 1100, 50],
        [13, 9, 1601],
        [17, 9, 4100],
    ];
    sizes.extend((0..30).map(|i| {
        [if i % 2 == 0 { 14 } else { 40 }, 100, 100].map(|most| inputs.rng.usize(1..most))
    }));
    for dtype in FLOATS {
        for &[m, k, n] in &sizes {
            for turned in [false, true] {
                let a = inputs.any(&[m, k], dtype)?;
                let b = if turned {
                    inputs.dense(&[n, k], dtype)?.transpose(0, 1)?
                } else {
                    inputs.any(&[k, n], dtype)?
                };
                let want = product(array(&a), array(&b));
                for out in [dtype, dtype.accumulator()] {
                    assert_close(&a.matmul(&b, out)?, &want, 8.0 + 2.0 * k as f64);
                }
            }
        }
    }
    Ok(())
}

fn each_group_has_the_product_of_its_own_rows(device: Device) -> Result<()> {
    let mut inputs = Inputs::new(device);
    for dtype in FLOATS {
        for (counts, k, n) in
            [(&[3, 0, 21, 1][..], 16, 24), (&[0, 5, 2], 7, 33), (&[0, 0], 8, 8), (&[], 8, 8)]
        {
            let rows = counts.iter().sum();
            let (x, g) = (inputs.dense(&[rows, k], dtype)?, inputs.any(&[rows, n], dtype)?);
            let matrices = inputs.dense(&[counts.len(), n, k], dtype)?.transpose(1, 2)?;
            let (mut by_rows, mut by_group) =
                (ndarray::Array2::zeros([rows, n]), ndarray::Array3::zeros([counts.len(), k, n]));
            let mut first = 0;
            for (group, &count) in counts.iter().enumerate() {
                let [x, g] = [&x, &g].map(|all| {
                    array(all).slice(s![first..first + count, ..]).to_owned().into_dyn()
                });
                let matrix = array(&matrices).slice(s![group, .., ..]).to_owned().into_dyn();
                by_group.slice_mut(s![group, .., ..]).assign(&product(x.t().to_owned(), g));
                by_rows.slice_mut(s![first..first + count, ..]).assign(&product(x, matrix));
                first += count;
            }
            assert_close(&grouped_matmul(&x, &matrices, counts)?, &by_rows, 50.0);
            assert_close(&grouped_matmul(&x.transpose(0, 1)?, &g, counts)?, &by_group, 50.0);
            assert_refused(grouped_matmul(&x, &matrices, &[rows + 1]), "in groups of");
        }
    }
    Ok(())
}

fn batches_broadcast(device: Device) -> Result<()> {
    let mut inputs = Inputs::new(device);
    for dtype in [DType::F32, DType::BF16] {
        for (left, right) in
            [(&[2, 1][..], &[3][..]), (&[2, 3], &[]), (&[], &[2, 3]), (&[2, 3], &[2, 3])]
        {
            for (m, k, n) in [(3, 40, 7), (30, 131, 100)] {
                let a = inputs.any(&[left, &[m, k]].concat(), dtype)?;
                let b = inputs.any(&[right, &[k, n]].concat(), dtype)?;
                let (got, a, b) = (
                    a.matmul(&b, dtype)?,
                    array(&a.expand(&[2, 3, m, k])?),
                    array(&b.expand(&[2, 3, k, n])?),
                );
                let mut want = ndarray::Array4::zeros([2, 3, m, n]);
                for (i, j) in ndarray::indices([2, 3]) {
                    let [a, b] = [&a, &b].map(|x| x.slice(s![i, j, .., ..]).to_owned().into_dyn());
                    want.slice_mut(s![i, j, .., ..]).assign(&product(a, b));
                }
                assert_close(&got, &want, 2.0 * k as f64);
            }
        }
    }
    Ok(())
}

fn integer_products_are_exact(device: Device) -> Result<()> {
    let big = (1_i64 << 55) + 1;
    let a = Tensor::from_vec(vec![big, 2, -3, 4], &[2, 1, 2])?.to_device(device)?;
    let b = Tensor::from_vec(vec![1_i64, 2, 3, 4], &[2, 2])?.to_device(device)?;
    assert_eq!(a.matmul(&b, DType::I64)?.to_vec::<i64>()?, [big + 6, 2 * big + 8, 9, 10]);
    Ok(())
}

fn infinities_stay_in_their_own_sums(device: Device) -> Result<()> {
    for m in [1, 3, 19] {
        for turned in [false, true] {
            let mut b = Tensor::full(&[37, 37], 1, DType::F32, device)?;
            b.write(&[0, 0], &Tensor::full(&[1, 1], f64::INFINITY, DType::F32, device)?)?;
            let b = b.transpose(0, turned.into())?;
            let a = Tensor::full(&[], 1, DType::F32, device)?.expand(&[m, 37])?;
            let want =
                ndarray::Array2::from_shape_fn(
                    [m, 37],
                    |(_, j)| if j == 0 { f64::INFINITY } else { 37.0 },
                );
            assert_close(&a.matmul(&b, DType::F32)?, &want, 0.0);
        }
    }
    Ok(())
}

fn every_half_is_widened_exactly(device: Device) -> Result<()> {
    for dtype in [DType::F16, DType::BF16] {
        let all = Tensor::from_bytes(dtype, &[1, 1 << 16], |bytes| {
            bytes.copy_from_slice(&(0..=u16::MAX).flat_map(u16::to_ne_bytes).collect::<Vec<_>>());
            Ok(())
        })?;
        let want = all.to_dtype(DType::F32)?.to_vec::<f32>()?;
        for m in [1, 17] {
            let got = Tensor::full(&[m, 1], 1, dtype, device)?
                .matmul(&all.to_device(device)?, DType::F32)?;
            for (got, want) in got.narrow(0, m - 1, 1)?.to_vec::<f32>()?.into_iter().zip(&want) {
                assert!(
                    got == *want || got.is_nan() && want.is_nan(),
                    "{dtype}: {got} is not {want}"
                );
            }
        }
    }
    Ok(())
}

#[test]
fn impossible_products_are_refused() -> Result<()> {
    let zeros = |shape: &[usize]| Tensor::zeros(shape, DType::F32, Device::Cpu).unwrap();
    assert_refused(zeros(&[2, 3]).matmul(&zeros(&[2, 3]), DType::F32), "3 columns meet 2 rows");
    assert_refused(zeros(&[3]).matmul(&zeros(&[3, 3]), DType::F32), "at least 2 dims");
    assert_refused(zeros(&[2, 1, 1]).matmul(&zeros(&[3, 1, 1]), DType::F32), "do not broadcast");
    assert_refused(zeros(&[1, 1]).matmul(&zeros(&[1, 1]), DType::F16), "cannot be f16");
    Ok(())
}
