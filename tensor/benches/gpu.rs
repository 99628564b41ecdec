//! Times the CUDA kernels at the sizes of a training step of a 1B Llama. It prints each case's name,
//! its microseconds and the bytes that it must move, with tabs between. `tests/gpu/timings.py` puts
//! PyTorch's times beside them.
//!
//! `cargo bench -p shardwise-tensor --features cuda --bench gpu -- [BATCH POSITIONS WIDTH VOCABULARY]`

use std::hint::black_box;
use std::time::{Duration, Instant};

use shardwise_tensor::DType::{BF16, F32, I64};
use shardwise_tensor::seam::fused::{
    self, AdamWStep, AdamWUpdate, Attention, Draw, RandomKey, Sampling,
};
use shardwise_tensor::seam::raw::Gpu;
use shardwise_tensor::*;

const GPU: Device = Device::Cuda(0);

fn random(shape: &[usize], dtype: DType) -> Result<Tensor> {
    let list = |dim: usize| {
        let step: usize = shape[dim + 1..].iter().product();
        (0..shape[dim]).map(|i| (i * step) as u64).collect()
    };
    let offsets: Vec<_> = (0..shape.len()).map(list).collect();
    let range = Distribution::Uniform { low: 0.0, high: 1.0 };
    fused::random(
        Draw {
            distribution: range,
            key: RandomKey { seed: 0, stream: 0 },
            offsets: offsets.to_vec(),
        },
        dtype,
        GPU,
    )
}

/// Prints the mean of the first burst that is long enough, after a run that compiles the kernels.
/// `bytes` is 0 for a case that doesn't wait on memory.
fn time<T>(name: &str, bytes: usize, mut run: impl FnMut() -> Result<T>) -> Result<()> {
    let mut burst = |runs: u32| {
        let began = Instant::now();
        (0..runs).try_for_each(|_| run().map(|result| drop(black_box(result))))?;
        Gpu::get(0)?.stream().synchronize().map(|()| began.elapsed())
    };
    burst(1)?;
    let mut runs = 2;
    loop {
        let elapsed = burst(runs)?;
        if elapsed >= Duration::from_millis(50) {
            println!("{name}\t{:.1}\t{bytes}", elapsed.as_secs_f64() * 1e6 / f64::from(runs));
            return Ok(());
        }
        runs *= 2;
    }
}

/// Tensors that take turns, as a model's layers do, so that none is found in the GPU's cache.
fn in_turn(shape: &[usize]) -> Result<impl FnMut() -> Tensor + use<>> {
    let all = (0..8).map(|_| random(shape, BF16)).collect::<Result<Vec<_>>>()?;
    let mut turns = all.into_iter().cycle();
    Ok(move || turns.next().expect("a cycle has no end"))
}

fn activations(batch: usize, positions: usize, width: usize) -> Result<()> {
    let rows = batch * positions;
    let (mut x, mut inner) = (in_turn(&[rows, width])?, in_turn(&[rows, 4 * width])?);
    let (one, weight) = (x().bytes(), random(&[width], BF16)?);
    time("add", 3 * one, || x().binary(Binary::Add, &x()))?;
    time("silu", 8 * one, || inner().unary(Unary::Silu))?;
    time("swiglu", 12 * one, || inner().binary(Binary::SwiGlu, &inner()))?;
    time("cast to f32", 12 * one, || inner().to_dtype(F32))?;
    time("transpose", 8 * one, || inner().transpose(0, 1)?.contiguous())?;
    time("softmax", 8 * one, || inner().softmax(false))?;
    time("rms norm", 2 * one, || fused::norm(&x(), &weight, None, 1e-5, false))?;
    time("rms norm backward", 3 * one, || fused::norm_backward(&x(), &weight, &x(), 1e-5, false))?;
    let mut heads = || x().reshape(&[batch, positions, width / 64, 64])?.transpose(1, 2);
    let table = random(&[positions, 32], F32)?;
    time("split heads", 2 * one, || heads()?.contiguous())?;
    time("rope", 2 * one, || fused::rope(&heads()?, &table, &table, false))?;

    let matrix = random(&[4 * width, width], BF16)?.transpose(0, 1)?;
    time("linear", 0, || x().matmul(&matrix, BF16))?;
    time("weight gradient in f32", 0, || inner().transpose(0, 1)?.matmul(&x(), F32))?;
    time("linear of one row", 0, || x().narrow(0, 0, 1)?.matmul(&matrix, BF16))
}

fn vocabulary(rows: usize, width: usize, size: usize) -> Result<()> {
    let ids = random(&[rows], F32)?.binary_scalar(Binary::Mul, (size - 1).into())?.to_dtype(I64)?;
    let logits = random(&[rows, size], BF16)?;
    let lse = logits.logsumexp()?;
    time("logsumexp", logits.bytes(), || logits.logsumexp())?;
    time("cross entropy backward", 2 * logits.bytes(), || {
        fused::cross_entropy_grad(&logits, &lse, &ids, &lse, 1.0, 0.0)
    })?;
    let (row, key) = (logits.narrow(0, 0, 1)?, RandomKey { seed: 0, stream: 0 });
    time("greedy", 0, || {
        fused::sample(&row, &fused::sampling(&[Sampling { temperature: 0.0, top_p: 1.0, key }])?)
    })?;
    time("top-p", 0, || {
        fused::sample(&row, &fused::sampling(&[Sampling { temperature: 1.0, top_p: 0.9, key }])?)
    })?;

    let (table, grad) = (random(&[size, width], F32)?, random(&[rows, width], BF16)?);
    let (half, zeros) =
        (table.to_dtype(BF16)?, Tensor::zeros(&[], F32, GPU)?.expand(table.shape())?);
    time("cast to bf16", 3 * half.bytes(), || table.to_dtype(BF16))?;
    time("embedding", 2 * grad.bytes(), || half.index_select(0, &ids))?;
    time("embedding backward", table.bytes() + 5 * grad.bytes(), || zeros.index_add(0, &ids, &grad))
}

fn optimizer(width: usize) -> Result<()> {
    let grads = (0..16).map(|_| random(&[4 * width, width], F32)).collect::<Result<Vec<_>>>()?;
    let (bytes, all) = (16 * grads[0].bytes(), Vec::from_iter(&grads));
    time("gradient norm", bytes, || fused::sum_of_squares(&all, F32))?;
    let mut states = Vec::from_iter(grads.iter().map(|grad| [(); 3].map(|()| grad.clone())));
    let numbers = Tensor::from_slice(&[1e-3, 0.1, 9.0, 1.0_f64], &[1, 4])?;
    let step = AdamWStep { betas: [0.9, 0.999], eps: 1e-8, numbers };
    time("adamw", 7 * bytes, || {
        let updates = states.iter_mut().zip(&grads).map(|(state, grad)| {
            let state = state.each_mut();
            AdamWUpdate { state, rounded: None, grad, row: 0 }
        });
        fused::adamw(&mut updates.collect::<Vec<_>>(), &step)
    })
}

fn attention(batch: usize, positions: usize, heads: usize, size: usize) -> Result<()> {
    let ends = Tensor::from_vec((1..=positions as i64).collect(), &[positions])?.to_device(GPU)?;
    let all = Attention::new((size as f64).sqrt().recip(), 4);
    let causal = Attention { ends: Some(ends), ..all.clone() };
    let split = |heads| random(&[batch, positions, heads, size], BF16)?.transpose(1, 2);
    let (q, k, v) = (split(heads)?, split(heads / 4)?, split(heads / 4)?);
    let (out, lse) = fused::attention(&q, &k, &v, &causal)?;
    time(&format!("attention {size}"), 0, || fused::attention(&q, &k, &v, &causal))?;
    time(&format!("attention {size} backward"), 0, || {
        fused::attention_backward(&q, &k, &v, &out, &lse, &q, &causal)
    })?;
    let [q, k, v] = [q.narrow(2, 0, 1)?, k, v].map(|x| x.narrow(0, 0, 1));
    let (q, k, v) = (q?, k?, v?);
    time(&format!("attention {size} of one query"), 0, || fused::attention(&q, &k, &v, &all))
}

fn main() -> Result<()> {
    // Outside a rank, each operator that takes indices waits to learn whether they are in range.
    context::Rank::new().context().enter(time_all)
}

fn time_all() -> Result<()> {
    let given: Vec<usize> = std::env::args().filter_map(|word| word.parse().ok()).collect();
    let [batch, positions, width, tokens] = given.try_into().unwrap_or([4, 2048, 2048, 128_256]);

    // The driver's own copy gives the bandwidth that the other cases are held against.
    let large = random(&[tokens, width], F32)?;
    time("copy", 2 * large.bytes(), || Tensor::cat(&[&large], 0))?;
    let small = random(&[8, 8], F32)?;
    time("small add", 0, || small.binary(Binary::Add, &small))?;
    [64, 128]
        .into_iter()
        .try_for_each(|size| attention(batch, positions, (width / 64).max(4), size))?;
    activations(batch, positions, width)?;
    vocabulary(batch * positions, width, tokens)?;
    optimizer(width)
}
