//! Times the CUDA kernels of one layer of a Llama, and prints each case's name, a tab and its
//! microseconds. `tests/gpu/timings.py` puts PyTorch's beside them.
//!
//! `cargo bench -p shardwise-tensor --features cuda --bench gpu -- [POSITIONS HEADS HEAD_SIZE]`

use std::hint::black_box;
use std::time::{Duration, Instant};

use shardwise_tensor::DType::{BF16, F32, I64};
use shardwise_tensor::internal::Gpu;
use shardwise_tensor::*;

const GPU: Device = Device::Cuda(0);

fn random(shape: &[usize], dtype: DType) -> Result<Tensor> {
    let list = |dim: usize| {
        let step: usize = shape[dim + 1..].iter().product();
        (0..shape[dim]).map(|i| (i * step) as u64).collect()
    };
    let offsets: Vec<_> = (0..shape.len()).map(list).collect();
    let range = Distribution::Uniform { low: 0.0, high: 1.0 };
    Tensor::random(range, RandomKey { seed: 0, stream: 0 }, &offsets, dtype, GPU)
}

/// Prints the mean of the first burst that is long enough, after a run that compiles the kernels.
fn time<T>(name: &str, mut run: impl FnMut() -> Result<T>) -> Result<()> {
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
            println!("{name}\t{:.1}", elapsed.as_secs_f64() * 1e6 / f64::from(runs));
            return Ok(());
        }
        runs *= 2;
    }
}

fn main() -> Result<()> {
    let given: Vec<usize> = std::env::args().filter_map(|word| word.parse().ok()).collect();
    let [positions, heads, size] = given.try_into().unwrap_or([2048, 32, 128]);
    let width = heads * size;

    let small = random(&[8, 8], F32)?;
    time("small add", || small.binary(Binary::Add, &small))?;
    for dtype in [F32, BF16] {
        let x = random(&[positions, width], dtype)?;
        let matrix = random(&[width, width], dtype)?.transpose(0, 1)?;
        time(&format!("linear {dtype}"), || x.matmul(&matrix, dtype))?;
        let row = x.narrow(0, 0, 1)?;
        time(&format!("linear of one row {dtype}"), || row.matmul(&matrix, dtype))?;
    }

    let (x, weight) = (random(&[positions, width], BF16)?, random(&[width], BF16)?);
    let ids =
        random(&[positions], F32)?.binary_scalar(Binary::Mul, positions.into())?.to_dtype(I64)?;
    time("add", || x.binary(Binary::Add, &x))?;
    time("swiglu", || x.binary(Binary::SwiGlu, &x))?;
    time("cast to f32", || x.to_dtype(F32))?;
    time("transpose", || x.transpose(0, 1)?.contiguous())?;
    time("softmax", || x.softmax(false))?;
    time("rms norm", || x.norm(&weight, None, 1e-5, false))?;
    time("row sums", || x.reduce(Reduction::Sum, &[1], BF16))?;
    time("column sums", || x.reduce(Reduction::Sum, &[0], BF16))?;
    time("row maxima", || x.topk(1, 1, true))?;
    time("index select", || x.index_select(0, &ids))?;
    time("index add", || x.index_add(0, &ids, &x))?;

    let scale = (size as f64).sqrt().recip();
    let ends = Tensor::from_vec((1..=positions as i64).collect(), &[positions])?.to_device(GPU)?;
    let how = Attention { ends: Some(ends), ..Attention::new(scale, 4) };
    let q = random(&[1, heads, positions, size], BF16)?;
    let kv = random(&[1, heads / 4, positions, size], BF16)?;
    let (out, lse) = q.attention(&kv, &kv, &how)?;
    time("attention", || q.attention(&kv, &kv, &how))?;
    time("attention backward", || q.attention_backward(&kv, &kv, &out, &lse, &q, &how))?;
    let (last, all) = (q.narrow(2, 0, 1)?, Attention { ends: None, ..how });
    time("attention of one query", || last.attention(&kv, &kv, &all))?;

    let grad = x.to_dtype(F32)?;
    let mut state = [(); 3].map(|()| grad.clone());
    let step = AdamWStep { betas: [0.9, 0.99], eps: 1e-8, grad_scale: 1.0 };
    time("adamw", || {
        Tensor::adamw(
            &mut [AdamWUpdate {
                state: state.each_mut(),
                rounded: None,
                grad: &grad,
                lr: 1e-3,
                weight_decay: 0.1,
                count: 9,
            }],
            &step,
        )
    })
}
