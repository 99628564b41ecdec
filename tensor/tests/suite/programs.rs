//! Merged calls and graphs, against the calls that they stand for.

use shardwise_tensor::context::Rank;
use shardwise_tensor::seam::fused;
use shardwise_tensor::seam::program::{Arena, Passes, Recording};
use shardwise_tensor::{Binary, DType, Device, Result, Tensor, Unary};

on_each_device!(merged_calls_give_what_their_parts_give);

/// Has each kind of call that is merged.
fn layer(x: &Tensor, weight: &Tensor, table: &Tensor, ids: &Tensor) -> Result<Vec<Tensor>> {
    let product =
        |first, count| x.matmul(&weight.narrow(0, first, count)?.transpose(0, 1)?, x.dtype());
    let [q, k, v] = [product(0, 6)?, product(6, 6)?, product(12, 6)?];
    let [q, k] = [fused::rope(&q, table, table, true)?, fused::rope(&k, table, table, true)?];
    let [mut keys, mut values] = [q.softmax(false)?, q.softmax(true)?];
    fused::index_copy(&mut keys, 0, ids, &k)?;
    fused::index_copy(&mut values, 0, ids, &v)?;
    let gain = weight.narrow(0, 0, 1)?.reshape(&[x.shape()[1]])?;
    let is_large = x.binary(Binary::Mul, &gain)?.binary_scalar(Binary::Gt, 0.25.into())?;
    let chosen = is_large.where_else(&x.unary(Unary::Neg)?, x)?.to_dtype(DType::F32)?;
    let normed = fused::norm(&x.binary(Binary::Add, x)?, &gain, Some(&gain), 1e-3, true)?;
    Ok(vec![keys, values, chosen, is_large, normed])
}

fn merged_calls_give_what_their_parts_give(device: Device) -> Result<()> {
    // A graph needs a rank to report bad indices to.
    Rank::new().context().enter(|| replays(device))
}

fn replays(device: Device) -> Result<()> {
    let wave = |shape: [usize; 2], step: f64, dtype| {
        let values = (0..shape[0] * shape[1]).map(|at| (at as f64 * step).sin()).collect();
        Tensor::from_vec(values, &shape)?.to_dtype(dtype)?.to_device(device)
    };
    for (rows, width, dtype) in
        [(1, 264, DType::F32), (3, 37, DType::F32), (4, 520, DType::BF16), (2, 7, DType::BF16)]
    {
        let (weight, table) = (wave([18, width], 0.7, dtype)?, wave([rows, 3], 0.3, DType::F32)?);
        let ids =
            Tensor::from_vec((0..rows as i64).map(|at| rows as i64 - 2 - at).collect(), &[rows])?
                .to_device(device)?;
        let mut recording = Recording::default();
        let results = {
            let (x, _recorded) =
                (recording.argument(&wave([rows, width], 1.0, dtype)?)?, recording.resume());
            layer(&x, &weight, &table, &ids)?
        };
        let (mut replay, mut arena) =
            (recording.finish(&results, &[]).unwrap().compile(Passes::All, 1)?, Arena::default());
        let text = replay.to_string();
        let pairs = text.lines().filter(|line| line.split(" = ").next().unwrap().contains("], %"));
        let is_off = device != Device::Cpu
            && std::env::var("SHARDWISE_KERNELS").is_ok_and(|it| it == "plain");
        assert_eq!(pairs.count(), if is_off { 0 } else { 5 }, "{text}");
        for step in [0.7, 1.1, 1.9] {
            let x = wave([rows, width], step, dtype)?;
            let (wanted, run) =
                (layer(&x, &weight, &table, &ids)?, replay.run(vec![x], &mut arena, false));
            run.outcome.clone()?;
            for (at, wanted) in wanted.iter().enumerate() {
                let [got, wanted] =
                    [&run.output(at), wanted].map(|it| it.to_dtype(DType::F64)?.to_vec::<f64>());
                let (got, wanted) = (got?, wanted?);
                let most = wanted.iter().fold(1.0, |most, x| x.abs().max(most))
                    * if dtype == DType::F32 { 1e-5 } else { 0.02 };
                assert!(
                    got.iter().zip(&wanted).all(|(a, b)| (a - b).abs() <= most),
                    "{rows} x {width} {dtype}, output {at}"
                );
            }
        }
    }
    Ok(())
}
