//! Reductions, running sums and ranking.

use ndarray::{Axis, Slice, aview1};
use shardwise_tensor::seam::fused::{self};
use shardwise_tensor::*;

use crate::oracle::*;

on_each_device!(
    reductions_fold_any_dims,
    long_sums_stay_accurate,
    extremes_keep_nan,
    cumsum_runs_both_ways,
    top_k_is_a_stable_sort,
    nan_wins_argmax_and_argmin,
);

fn reductions_fold_any_dims(device: Device) -> Result<()> {
    let mut inputs = Inputs::new(device);
    let cases: [(&[usize], &[usize]); 11] = [
        (&[], &[]),
        (&[3, 4], &[]),
        (&[3, 2, 5], &[0, 2]),
        (&[3, 2, 5], &[1]),
        (&[3, 2, 2], &[2, 0, 1]),
        (&[3, 0], &[1]),
        (&[3, 0], &[0]),
        (&[5, 700], &[0]),
        (&[5, 700], &[1]),
        (&[2, 301, 3], &[1]),
        (&[2, 70_001, 2], &[1]),
    ];
    for op in [Reduction::Sum, Reduction::Max, Reduction::Min, Reduction::Product] {
        for &dtype in DType::ALL {
            for (shape, dims) in cases {
                let folded: usize = dims.iter().map(|&dim| shape[dim]).product();
                if folded > 20 && op == Reduction::Product || folded > 1000 && dtype != DType::F32 {
                    continue;
                }
                let (x, start) = (inputs.any(shape, dtype)?, op.identity(dtype).to_f64());
                let want = dims.iter().fold(array(&x), |x, &dim| {
                    let join = |&a: &f64, &b: &f64| match op {
                        Reduction::Sum => a + b,
                        Reduction::Max => a.max(b),
                        Reduction::Min => a.min(b),
                        Reduction::Product => a * b,
                    };
                    x.fold_axis(Axis(dim), start, join).insert_axis(Axis(dim))
                });
                assert_close(&x.reduce(op, dims, dtype)?, &want, 4.0 + folded as f64);
            }
        }
    }
    Ok(())
}

fn long_sums_stay_accurate(device: Device) -> Result<()> {
    for dtype in [DType::F32, DType::BF16] {
        let x = Tensor::full(&[1000, 1001], 0.1, dtype, device)?.transpose(0, 1)?;
        let tenth = array(&Tensor::full(&[], 0.1, dtype, device)?);
        assert_close(
            &x.reduce(Reduction::Sum, &[0, 1], DType::F32)?.reshape(&[])?,
            &(&tenth * 1_001_000.0),
            8.0,
        );
        assert_close(
            &fused::sum_of_squares(&[&x], DType::F32)?,
            &(tenth.pow2() * 1_001_000.0),
            8.0,
        );
        assert_eq!(
            fused::sum_of_squares(&[&x.narrow(0, 0, 0)?], DType::F32)?.to_vec::<f32>()?,
            [0.0]
        );
    }
    let flags = Tensor::full(&[70_000], true, DType::Bool, device)?;
    assert_eq!(flags.reduce(Reduction::Sum, &[0], DType::I64)?.to_vec::<i64>()?, [70_000]);
    Ok(())
}

fn extremes_keep_nan(device: Device) -> Result<()> {
    for at in [0, 300, 999] {
        let mut values = vec![1.0; 1000];
        values[at] = f64::NAN;
        for op in [Reduction::Max, Reduction::Min] {
            let extreme = vector(&values, DType::F32, device)?.reduce(op, &[0], DType::F32)?;
            assert_close(&extreme, &aview1(&[f64::NAN]), 0.0);
        }
    }
    Ok(())
}

fn cumsum_runs_both_ways(device: Device) -> Result<()> {
    let mut inputs = Inputs::new(device);
    for &dtype in DType::ALL {
        for (shape, dim) in [([3, 4, 70], 2), ([3, 40, 5], 1), ([3, 0, 5], 1)] {
            for reverse in [false, true] {
                let x = inputs.any(&shape, dtype)?;
                let mut want = array(&x);
                let order = Slice::new(0, None, if reverse { -1 } else { 1 });
                want.slice_axis_mut(Axis(dim), order)
                    .accumulate_axis_inplace(Axis(dim), |sum, x| *x += sum);
                assert_close(&x.cumsum(dim, reverse)?, &want, 64.0);
            }
        }
    }
    Ok(())
}

fn top_k_is_a_stable_sort(device: Device) -> Result<()> {
    let mut inputs = Inputs::new(device);
    for &dtype in DType::ALL {
        for (shape, dim, k) in
            [([3, 2500], 1, 1), ([3, 2500], 1, 40), ([9, 4], 0, 9), ([9, 4], 0, 0), ([0, 4], 1, 2)]
        {
            for largest in [false, true] {
                let x = inputs.any(&shape, dtype)?;
                let (values, indices) = x.topk(k, dim, largest)?;
                let [x, values, indices] = [&x, &values, &indices].map(array);
                assert_eq!(indices.len_of(Axis(dim)), k);
                let results = values.lanes(Axis(dim)).into_iter().zip(indices.lanes(Axis(dim)));
                for (lane, (values, indices)) in x.lanes(Axis(dim)).into_iter().zip(results) {
                    let mut sorted: Vec<_> =
                        lane.iter().copied().zip((0..).map(f64::from)).collect();
                    let sign = if largest { -1.0 } else { 1.0 };
                    sorted.sort_by(|a, b| (sign * a.0).partial_cmp(&(sign * b.0)).unwrap());
                    assert_eq!(
                        values.iter().copied().zip(indices.iter().copied()).collect::<Vec<_>>(),
                        sorted[..k]
                    );
                }
            }
        }
    }
    Ok(())
}

fn nan_wins_argmax_and_argmin(device: Device) -> Result<()> {
    let x = vector(&[0.0, f64::INFINITY, f64::NAN, -0.0, -f64::NAN], DType::F32, device)?;
    let top = |k, largest| x.topk(k, 0, largest)?.1.to_vec::<i64>();
    assert_eq!((top(1, true)?, top(1, false)?), (vec![2], vec![2]));
    assert_eq!((top(5, true)?, top(5, false)?), (vec![2, 4, 1, 0, 3], vec![0, 3, 1, 2, 4]));
    assert_refused(top(6, true), "top 6");
    assert_refused(x.reduce(Reduction::Sum, &[0, 0], DType::F32), "twice");
    Ok(())
}
