//! Attention, forward and backward.

use ndarray::{Array2, ArrayD, Axis, s};
use shardwise_tensor::*;

use crate::oracle::*;

on_each_device!(attention_and_its_gradients_match, later_keys_may_dwarf_earlier_ones);

const PLAIN: Attention =
    Attention { scale: 0.2, causal: None, group: 1, first_head: 0, first_kv_head: 0 };

/// `[out, lse, dq, dk, dv]`, from whole matrices of scores.
fn naive([q, k, v, grad]: [ArrayD<f64>; 4], how: &Attention) -> [ArrayD<f64>; 5] {
    let [mut out, mut dq, mut dk, mut dv] = [&q, &q, &k, &v].map(|x| ArrayD::zeros(x.shape()));
    let mut lse = ArrayD::zeros(&q.shape()[..3]);
    for (b, h) in ndarray::indices([q.shape()[0], q.shape()[1]]) {
        let (head, kv) =
            (s![b, h, .., ..], s![b, (how.first_head + h) / how.group - how.first_kv_head, .., ..]);
        let (q, k, v, grad) = (q.slice(head), k.slice(kv), v.slice(kv), grad.slice(head));
        let mut weights: Array2<f64> = q.dot(&k.t()) * how.scale;
        for (i, mut row) in weights.outer_iter_mut().enumerate() {
            let seen = how.causal.map_or(row.len(), |offset| {
                offset.saturating_add(i as i64 + 1).clamp(0, row.len() as i64) as usize
            });
            let log = logsumexp(row.slice(s![..seen]));
            row.indexed_iter_mut()
                .for_each(|(j, x)| *x = if j < seen { (*x - log).exp() } else { 0.0 });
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

fn attention_and_its_gradients_match(device: Device) -> Result<()> {
    let mut inputs = Inputs::new(device);
    let causal = |offset| Attention { causal: Some(offset), ..PLAIN };
    // Batch, q heads, kv heads, queries, keys, head size.
    let cases = [
        ([2, 2, 2, 5, 7, 3], PLAIN),
        ([2, 6, 2, 1, 401, 64], Attention { group: 3, ..causal(400) }),
        ([1, 3, 1, 70, 70, 16], Attention { group: 3, ..causal(0) }),
        ([1, 2, 2, 100, 450, 8], causal(350)),
        ([1, 3, 4, 9, 9, 40], Attention { group: 3, first_head: 8, first_kv_head: 1, ..causal(0) }),
        ([1, 1, 1, 6, 4, 4], causal(-2)),
        ([1, 1, 1, 3, 4, 4], causal(i64::MAX)),
        ([1, 1, 1, 3, 4, 4], causal(i64::MIN)),
        ([1, 1, 1, 3, 0, 4], PLAIN),
        ([1, 0, 2, 3, 3, 4], PLAIN),
        ([2, 2, 2, 0, 3, 4], PLAIN),
    ];
    for dtype in FLOATS {
        for ([b, h, kv, s, t, d], how) in cases {
            let [q, k, v, grad] = [(h, s), (kv, t), (kv, t), (h, s)]
                .map(|(heads, len)| inputs.any(&[b, heads, len, d], dtype).unwrap());
            let [out, lse, dq, dk, dv] = naive([&q, &k, &v, &grad].map(array), &how);
            let got = q.attention(&k, &v, &how)?;
            assert!(got.0.transpose(1, 2)?.is_contiguous());
            assert_close(&got.0, &out, 32.0);
            assert_close(&got.1, &lse, 32.0);
            // Backward reads the output, which half precision has rounded.
            let ulps = match dtype {
                DType::BF16 => 2e5,
                DType::F16 => 3e4,
                _ => 128.0,
            };
            let got = q.attention_backward(&k, &v, &got.0, &got.1, &grad, &how)?;
            assert_close(&got.0, &dq, ulps);
            assert_close(&got.1, &dk, ulps);
            assert_close(&got.2, &dv, 128.0);
        }
    }
    Ok(())
}

fn later_keys_may_dwarf_earlier_ones(device: Device) -> Result<()> {
    let ramp: Vec<f64> = (0..1000).map(f64::from).collect();
    let k = vector(&ramp, DType::F32, device)?.reshape(&[1, 1, 1000, 1])?;
    let q = vector(&[1000.0, -1000.0], DType::F32, device)?.reshape(&[1, 1, 2, 1])?;
    assert_eq!(q.attention(&k, &k, &PLAIN)?.0.to_vec::<f32>()?, [999.0, 0.0]);
    Ok(())
}

#[test]
fn heads_without_their_kv_head_are_refused() -> Result<()> {
    let q = Tensor::zeros(&[1, 2, 3, 4], DType::F32, Device::Cpu)?;
    for how in [
        Attention { group: 0, ..PLAIN },
        Attention { first_head: 1, ..PLAIN },
        Attention { first_kv_head: 1, ..PLAIN },
    ] {
        assert_refused(q.attention(&q, &q, &how), "need other kv heads");
    }
    assert_refused(
        q.attention(&q, &q.narrow(2, 0, 1)?, &PLAIN),
        "the values must be f32[1, 2, 3, 4]",
    );
    Ok(())
}
