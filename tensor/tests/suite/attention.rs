//! Attention, forward and backward.

use ndarray::{Array2, ArrayD, Axis, s};
use shardwise_tensor::seam::fused::{self, Attention};
use shardwise_tensor::*;

use crate::oracle::*;

on_each_device!(
    attention_and_its_gradients_match,
    each_query_sees_its_own_range,
    what_no_query_sees_is_never_read,
    later_keys_may_dwarf_earlier_ones
);

/// Bounds of shape `[rows, queries]`, from each one's row and query.
pub fn bounds(
    shape: [usize; 2],
    device: Device,
    mut bound: impl FnMut(i64, i64) -> i64,
) -> Result<Option<Tensor>> {
    let values = Array2::from_shape_fn(shape, |(row, query)| bound(row as i64, query as i64));
    Tensor::from_ndarray(&values)?.to_device(device).map(Some)
}

/// `how`, with query `i` of `queries` seeing keys `0..=i + offset`.
pub fn causal(how: Attention, queries: usize, offset: i64, device: Device) -> Result<Attention> {
    let ends = bounds([1, queries], device, |_, query| offset.saturating_add(query + 1))?;
    Ok(Attention { ends, ..how })
}

/// `[out, lse, dq, dk, dv]`, from whole matrices of scores.
fn naive([q, k, v, grad]: [ArrayD<f64>; 4], how: &Attention) -> [ArrayD<f64>; 5] {
    let [mut out, mut dq, mut dk, mut dv] = [&q, &q, &k, &v].map(|x| ArrayD::zeros(x.shape()));
    let mut lse = ArrayD::zeros(&q.shape()[..3]);
    let [starts, ends] = [(&how.starts, 0.0), (&how.ends, f64::INFINITY)].map(|(bounds, none)| {
        let bounds = bounds.as_ref().map_or(ndarray::arr0(none).into_dyn(), array);
        bounds.broadcast([q.shape()[0], q.shape()[2]]).unwrap().to_owned()
    });
    for (b, h) in ndarray::indices([q.shape()[0], q.shape()[1]]) {
        let (head, kv) =
            (s![b, h, .., ..], s![b, (how.first_head + h) / how.group - how.first_kv_head, .., ..]);
        let (q, k, v, grad) = (q.slice(head), k.slice(kv), v.slice(kv), grad.slice(head));
        let mut weights: Array2<f64> = q.dot(&k.t()) * how.scale;
        for (i, mut row) in weights.outer_iter_mut().enumerate() {
            let sees = |j: usize| (starts[[b, i]]..ends[[b, i]]).contains(&(j as f64));
            let log = logsumexp(row.indexed_iter().filter(|(j, _)| sees(*j)).map(|(_, x)| x));
            row.indexed_iter_mut()
                .for_each(|(j, x)| *x = if sees(j) { (*x - log).exp() } else { 0.0 });
            lse[[b, h, i]] = log;
        }
        let slopes = grad.dot(&v.t());
        let slopes =
            (&slopes - (&slopes * &weights).sum_axis(Axis(1)).insert_axis(Axis(1))) * &weights;
        out.slice_mut(head).assign(&weights.dot(&v));
        dq.slice_mut(head).scaled_add(how.scale, &slopes.dot(&k));
        dk.slice_mut(kv).scaled_add(how.scale, &slopes.t().dot(&q));
        dv.slice_mut(kv).scaled_add(1.0, &weights.t().dot(&grad));
    }
    [out, lse, dq, dk, dv]
}

fn is_on_tensor_cores(q: &Tensor) -> bool {
    let is_plain = std::env::var("SHARDWISE_KERNELS").is_ok_and(|kernels| kernels == "plain");
    q.device() != Device::Cpu && !is_plain && q.shape()[3].is_multiple_of(8) && q.shape()[3] <= 128
}

/// Holds forward and backward against [`naive`], which gets `clean` keys and values.
fn assert_matches(
    [q, k, v, grad]: [&Tensor; 4],
    clean: [&Tensor; 2],
    how: &Attention,
) -> Result<()> {
    let [out, lse, dq, dk, dv] = naive([q, clean[0], clean[1], grad].map(array), how);
    // Backward reads the output, which half precision has rounded.
    let rounded = match q.dtype() {
        DType::BF16 => 2e5,
        DType::F16 => 3e4,
        _ => 128.0,
    };
    // Tensor cores take the weights in half precision too. That moves a mean of values within 2 of
    // zero by at most one rounding of 2.
    let (mean, sum) = match q.dtype() {
        DType::BF16 if is_on_tensor_cores(q) => (32768.0, rounded),
        DType::F16 if is_on_tensor_cores(q) => (4096.0, rounded),
        _ => (32.0, 128.0),
    };
    let got = fused::attention(q, k, v, how)?;
    assert!(got.0.transpose(1, 2)?.is_contiguous());
    assert_close(&got.0, &out, mean);
    assert_close(&got.1, &lse, 32.0);
    let got = fused::attention_backward(q, k, v, &got.0, &got.1, grad, how)?;
    assert_close(&got.0, &dq, rounded);
    assert_close(&got.1, &dk, rounded);
    assert_close(&got.2, &dv, sum);
    Ok(())
}

/// On random operands of a batch, q heads, kv heads, queries, keys and head size.
pub fn assert_matches_on(
    inputs: &mut Inputs,
    [b, h, kv, s, t, d]: [usize; 6],
    dtype: DType,
    how: &Attention,
) -> Result<()> {
    let [q, k, v, grad] = [(h, s), (kv, t), (kv, t), (h, s)]
        .map(|(heads, len)| inputs.any(&[b, heads, len, d], dtype).unwrap());
    assert_matches([&q, &k, &v, &grad], [&k, &v], how)
}

fn attention_and_its_gradients_match(device: Device) -> Result<()> {
    let (mut inputs, grouped) = (Inputs::new(device), |group| Attention::new(0.2, group));
    // The sizes, the causal offset, and the heads.
    let cases = [
        ([2, 2, 2, 5, 7, 3], None, grouped(1)),
        ([2, 6, 2, 1, 401, 64], Some(400), grouped(3)),
        ([1, 3, 1, 70, 70, 16], Some(0), grouped(3)),
        ([1, 2, 2, 100, 450, 8], Some(350), grouped(1)),
        ([1, 3, 4, 9, 9, 40], Some(0), Attention { first_head: 8, first_kv_head: 1, ..grouped(3) }),
        ([1, 3, 2, 18, 9, 8], None, Attention { first_head: (1 << 40) - 1, ..grouped(1 << 40) }),
        ([1, 2, 1, 19, 21, 128], Some(2), Attention::new(0.05, 2)),
        ([1, 1, 1, 6, 9, 256], Some(3), Attention::new(0.03, 1)),
        ([1, 1, 1, 1, 9, 256], None, Attention::new(0.03, 1)),
        ([1, 1, 1, 6, 4, 4], Some(-2), grouped(1)),
        ([1, 1, 1, 3, 4, 4], Some(i64::MAX), grouped(1)),
        ([1, 1, 1, 3, 4, 4], Some(i64::MIN), grouped(1)),
        ([1, 1, 1, 3, 0, 4], None, grouped(1)),
        ([1, 0, 2, 3, 3, 4], None, grouped(1)),
        ([2, 2, 2, 0, 3, 4], None, grouped(1)),
    ];
    for dtype in FLOATS {
        for (sizes, offset, how) in cases.clone() {
            let how = offset.map_or(Ok(how.clone()), |at| causal(how, sizes[3], at, device))?;
            assert_matches_on(&mut inputs, sizes, dtype, &how)?;
        }
    }
    Ok(())
}

fn each_query_sees_its_own_range(device: Device) -> Result<()> {
    let (mut inputs, mut rng) = (Inputs::new(device), fastrand::Rng::with_seed(1));
    for (dtype, s, t) in [(DType::F64, 70, 70), (DType::BF16, 200, 200), (DType::F16, 3, 400)] {
        let (all, rows, past) = ([2, s], [2, 1], (t - s) as i64);
        let mut any = || bounds(all, device, |_, _| rng.i64(-9..t as i64 + 9));
        let masks = [
            // A window, padding, documents, and ranges in no order, half of them empty.
            [bounds(all, device, |_, i| past + i - 69)?, bounds(all, device, |_, i| past + i + 1)?],
            [None, bounds(rows, device, |row, _| row * 67)?],
            [
                bounds(all, device, |_, i| i / 67 * 67)?,
                bounds(all, device, |_, i| i / 67 * 67 + 67)?,
            ],
            [any()?, any()?],
            // Every other query sees all keys, and the rest only the first.
            [None, bounds(all, device, |_, i| if i % 2 == 0 { i64::MAX } else { 1 })?],
        ];
        for [starts, ends] in masks {
            let how = Attention { starts, ends, ..Attention::new(0.2, 2) };
            assert_matches_on(&mut inputs, [2, 2, 1, s, t, 8], dtype, &how)?;
        }
    }
    Ok(())
}

fn what_no_query_sees_is_never_read(device: Device) -> Result<()> {
    let mut inputs = Inputs::new(device);
    for (dtype, s) in [(DType::F32, 1), (DType::F32, 20), (DType::BF16, 1), (DType::BF16, 20)] {
        let [q, k, v, grad] =
            [s, 200, 200, s].map(|len| inputs.dense(&[1, 1, len, 8], dtype).unwrap());
        let [mut dirty_k, mut dirty_v] = [k.clone(), v.clone()];
        for (start, len) in [(0, 5), (131, 69)] {
            let junk = Tensor::full(&[1, 1, len, 8], f64::NAN, dtype, device)?;
            dirty_k.write(&[0, 0, start, 0], &junk)?;
            dirty_v.write(&[0, 0, start, 0], &junk)?;
        }
        // The second query's range is empty, and lies among the junk.
        let starts = bounds([1, s], device, |_, i| if i == 1 { 150 } else { 5 })?;
        let ends = bounds([1, s], device, |_, i| if i == 1 { 150 } else { 131 - i })?;
        let how = Attention { starts, ends, ..Attention::new(0.2, 1) };
        assert_matches([&q, &dirty_k, &dirty_v, &grad], [&k, &v], &how)?;
    }
    Ok(())
}

fn later_keys_may_dwarf_earlier_ones(device: Device) -> Result<()> {
    let ramp: Vec<f64> = (0..1000).map(f64::from).collect();
    let k = vector(&ramp, DType::F32, device)?.reshape(&[1, 1, 1000, 1])?;
    let q = vector(&[1000.0, -1000.0], DType::F32, device)?.reshape(&[1, 1, 2, 1])?;
    assert_eq!(
        fused::attention(&q, &k, &k, &Attention::new(0.2, 1))?.0.to_vec::<f32>()?,
        [999.0, 0.0]
    );
    Ok(())
}

#[test]
fn heads_without_their_kv_head_are_refused() -> Result<()> {
    let q = Tensor::zeros(&[1, 2, 3, 4], DType::F32, Device::Cpu)?;
    for how in [
        Attention { group: 0, ..Attention::new(0.2, 1) },
        Attention { first_head: 1, ..Attention::new(0.2, 1) },
        Attention { first_kv_head: 1, ..Attention::new(0.2, 1) },
    ] {
        assert_refused(fused::attention(&q, &q, &q, &how), "need other kv heads");
    }
    assert_refused(
        fused::attention(&q, &q, &q.narrow(2, 0, 1)?, &Attention::new(0.2, 1)),
        "the values must be f32[1, 2, 3, 4]",
    );
    Ok(())
}
