//! Times the CPU kernels of one rank of a small Llama, on one thread unless a case says otherwise.
//!
//! `cargo bench -p shardwise-tensor -- WORD` runs the cases whose names contain `WORD`.

use std::hint::black_box;
use std::time::{Duration, Instant};

use shardwise_tensor::DType::{BF16, F16, F32};
use shardwise_tensor::seam::fused::{self, AdamWStep, AdamWUpdate, Attention, Draw, RandomKey};
use shardwise_tensor::*;

/// Weights are cycled through this many bytes, so that each comes cold from memory.
const COLD: usize = 256 << 20;

fn wanted(name: &str) -> bool {
    std::env::args().skip(1).filter(|word| !word.starts_with('-')).all(|word| name.contains(&word))
}

fn random(shape: &[usize], dtype: DType) -> Result<Tensor> {
    let offsets = [(0..shape.iter().product::<usize>() as u64).collect()];
    let (range, key) =
        (Distribution::Uniform { low: -1.0, high: 1.0 }, RandomKey { seed: 0, stream: 0 });
    fused::random(Draw { distribution: range, key, offsets: offsets.to_vec() }, dtype, Device::Cpu)?
        .reshape(shape)
}

/// Prints the best mean time among many short bursts, and `amount` a second in billions of `unit`.
fn time<T>(
    name: &str,
    amount: usize,
    unit: &str,
    mut run: impl FnMut() -> Result<T>,
) -> Result<()> {
    if !wanted(name) {
        return Ok(());
    }
    let (start, mut best, mut burst) = (Instant::now(), f64::INFINITY, 1);
    while start.elapsed() < Duration::from_millis(300) {
        let began = Instant::now();
        for _ in 0..burst {
            black_box(run()?);
        }
        let seconds = began.elapsed().as_secs_f64();
        if seconds < 1e-3 {
            burst *= 2;
        } else {
            best = best.min(seconds / f64::from(burst));
        }
    }
    println!("{name:<44}{:>12.3} µs{:>9.1} G{unit}/s", best * 1e6, amount as f64 / best / 1e9);
    Ok(())
}

/// `order` starts with two letters, a `t` for each operand that is stored transposed: a linear layer is `nt`.
fn product(order: &str, [m, k, n]: [usize; 3], dtype: DType) -> Result<()> {
    let name = format!("matmul {dtype} {order} {m}x{k}x{n}");
    if !wanted(&name) {
        return Ok(());
    }
    let operand = |turned, rows, columns| {
        if turned {
            random(&[columns, rows], dtype)?.transpose(0, 1)
        } else {
            random(&[rows, columns], dtype)
        }
    };
    let (a, b) =
        (operand(order.starts_with('t'), m, k)?, operand(order[1..].starts_with('t'), k, n)?);
    let dim = usize::from(order[1..].starts_with('t'));
    let stored = b.transpose(0, dim)?;
    let copies =
        (0..COLD.div_ceil(b.bytes())).map(|_| Tensor::cat(&[&stored], 0)?.transpose(0, dim));
    let copies = copies.collect::<Result<Vec<_>>>()?;
    let mut cold = copies.iter().cycle();
    let (amount, unit) = if m > 8 { (2 * m * k * n, "FLOP") } else { (b.bytes(), "B") };
    time(&name, amount, unit, || a.matmul(cold.next().unwrap_or(&b), dtype))
}

/// Independent chains of multiply-adds in the widest registers, which gives how many FLOPs it made.
struct Peak;

impl pulp::WithSimd for Peak {
    type Output = usize;

    #[inline(always)]
    fn with_simd<S: pulp::Simd>(self, simd: S) -> usize {
        const STEPS: usize = 10_000_000;
        let (factor, mut sums) = black_box((simd.splat_f32s(0.5), [simd.splat_f32s(1.0); 12]));
        for _ in 0..STEPS {
            for sum in &mut sums {
                *sum = simd.mul_add_e_f32s(factor, factor, *sum);
            }
        }
        2 * STEPS * S::F32_LANES * black_box(sums).len()
    }
}

/// What no kernel can beat, on all threads.
fn limits() -> Result<()> {
    let peak = || pulp::Arch::new().dispatch(Peak);
    time("limit of arithmetic", threads() * peak(), "FLOP", || on_all_threads(|_| peak()))?;
    let name = "limit of memory";
    let ones = Tensor::full(&[if wanted(name) { COLD } else { 0 }], 1, F32, Device::Cpu)?;
    let bytes = ones.to_bytes()?;
    // Each thread reads one byte of each cache line, in four streams.
    let stream = bytes.len() / threads() / 4;
    time(name, bytes.len(), "B", || {
        on_all_threads(|thread| {
            let own = &bytes[4 * thread * stream..];
            let read = |at| (0..4).map(|i| usize::from(own[i * stream + at])).sum::<usize>();
            (0..stream).step_by(64).map(read).sum()
        })
    })
}

fn on_all_threads(work: impl Fn(usize) -> usize + Copy + Send) -> Result<()> {
    std::thread::scope(|scope| {
        for thread in 0..threads() {
            scope.spawn(move || black_box(work(thread)));
        }
    });
    Ok(())
}

fn threads() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

fn main() -> Result<()> {
    limits()?;
    for sizes in
        [[256, 768, 1024], [256, 1024, 768], [256, 768, 384], [256, 768, 128], [512, 768, 16000]]
    {
        product("nt", sizes, F32)?;
    }
    product("nt", [512, 768, 1024], F32)?;
    product("nt", [32, 768, 1024], F32)?;
    product("nn", [512, 1024, 768], F32)?;
    product("nn", [512, 16000, 768], F32)?;
    product("tn", [16000, 512, 768], F32)?;
    product("tn", [1024, 512, 768], F32)?;
    for order in ["nt", "nn", "tn"] {
        product(order, [256, 768, 1024], BF16)?;
    }
    for dtype in [F32, BF16, F16] {
        product("nt", [1, 768, 1024], dtype)?;
        product("nn", [1, 768, 1024], dtype)?;
    }
    for sizes in [[1, 768, 128], [4, 768, 1024], [8, 768, 1024], [12, 768, 1024], [16, 768, 1024]] {
        product("nt", sizes, F32)?;
    }

    let rank = context::Rank::new();
    rank.set_threads(threads())?;
    rank.context().enter(|| {
        product("nt on all threads", [1, 768, 768], F32)?;
        product("nt on all threads", [256, 768, 2048], F32)
    })?;

    let small = random(&[8, 8], F32)?;
    time("small add", 64, "FLOP", || small.binary(Binary::Add, &small))?;
    time("small matmul", 1024, "FLOP", || small.matmul(&small, F32))?;

    let ends = Some(Tensor::from_vec((1..=256_i64).collect(), &[256])?);
    let how = Attention { ends, ..Attention::new(0.125, 3) };
    let (q, kv) = (random(&[1, 6, 256, 64], F32)?, random(&[1, 2, 256, 64], F32)?);
    let (flops, (out, lse)) = (2 * q.numel() * 256, fused::attention(&q, &kv, &kv, &how)?);
    time("attention", flops, "FLOP", || fused::attention(&q, &kv, &kv, &how))?;
    time("attention backward", flops * 5 / 2, "FLOP", || {
        fused::attention_backward(&q, &kv, &kv, &out, &lse, &q, &how)
    })?;
    let (last, all) = (q.narrow(2, 255, 1)?, Attention { ends: None, ..how });
    time("attention of one query", 2 * kv.bytes(), "B", || {
        fused::attention(&last, &kv, &kv, &all)
    })?;
    let table = random(&[256, 32], F32)?;
    time("rope", q.bytes(), "B", || fused::rope(&q, &table, &table, false))?;

    let (x, weight) = (random(&[256, 1024], F32)?, random(&[1024], F32)?);
    time("add", x.bytes(), "B", || x.binary(Binary::Add, &x))?;
    time("swiglu", x.bytes(), "B", || x.binary(Binary::SwiGlu, &x))?;
    time("softmax", x.bytes(), "B", || x.softmax(false))?;
    time("norm", x.bytes(), "B", || fused::norm(&x, &weight, None, 1e-5, false))?;
    time("norm backward", x.bytes(), "B", || fused::norm_backward(&x, &weight, &x, 1e-5, false))?;
    time("sum of squares", x.bytes(), "B", || fused::sum_of_squares(&[&x], F32))?;
    time("column sums", x.bytes(), "B", || x.reduce(Reduction::Sum, &[0], F32))?;
    time("argmax", x.bytes(), "B", || x.reshape(&[16, 16384])?.topk(1, 1, true))?;
    time("transpose", x.bytes(), "B", || x.transpose(0, 1)?.contiguous())?;
    time("cast to bf16", x.bytes(), "B", || x.to_dtype(BF16))?;
    let mut state = [x.clone(), x.clone(), x.unary(Unary::Abs)?];
    let numbers = Tensor::from_slice(&[1e-3, 0.1, 9.0, 1.0_f64], &[1, 4])?;
    let step = AdamWStep { betas: [0.9, 0.99], eps: 1e-8, numbers };
    time("adamw", x.bytes(), "B", || {
        fused::adamw(
            &mut [AdamWUpdate { state: state.each_mut(), rounded: None, grad: &x, row: 0 }],
            &step,
        )
    })
}
