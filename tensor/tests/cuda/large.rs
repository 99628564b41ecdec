//! Sizes that fill a real GPU. Each test also runs small, which is all that the stand-in can do.

use std::sync::Mutex;

use shardwise_tensor::DType::{BF16, Bool, F16, F32, I64, U8};
use shardwise_tensor::seam::fused::{self, Attention};
use shardwise_tensor::*;

use crate::GPU;
use crate::against_cpu::assert_same;
use crate::oracle::Inputs;
use crate::suite::attention::{assert_matches_on, causal};

/// Held by a test that fills the GPU.
static ALL_MEMORY: Mutex<()> = Mutex::new(());

/// Checks that the very last element of `rows` by `len` is reached, and nothing else in its stead.
fn last_element_is_reached(rows: usize, len: usize) -> Result<()> {
    let total = |x: &Tensor| x.reduce(Reduction::Sum, &[0, 1], I64)?.to_vec::<i64>();
    let last = |x: &Tensor| {
        let x = x.narrow(0, x.shape()[0] - 1, 1)?.narrow(1, x.shape()[1] - 1, 1)?;
        x.to_dtype(I64)?.to_vec::<i64>()
    };
    let count = (rows * len) as i64;
    let mut x = Tensor::full(&[rows, len], 1, U8, GPU)?;
    x.write(&[rows - 1, len - 1], &Tensor::full(&[1, 1], 9, U8, GPU)?)?;
    assert_eq!(total(&x)?, [count + 8]);
    assert_eq!(last(&x.reduce(Reduction::Sum, &[0], I64)?)?, [rows as i64 + 8]);
    assert_eq!(total(&x.binary_scalar(Binary::Gt, 1.into())?)?, [1]);
    assert_eq!(last(&x.unary(Unary::Neg)?)?, [247]);
    assert_eq!(total(&x.to_dtype(Bool)?)?, [count]);
    assert_eq!(last(&x.transpose(0, 1)?.contiguous()?)?, [9]);
    let (_, place) = x.reshape(&[rows * len])?.topk(1, 0, true)?;
    assert_eq!(place.to_vec::<i64>()?, [count - 1]);
    let last_row = Tensor::full(&[1], rows as i64 - 1, I64, GPU)?;
    assert_eq!(last(&x.index_select(0, &last_row)?)?, [9]);
    assert_eq!(last(&x.index_add(0, &last_row, &x.narrow(0, 0, 1)?)?)?, [10]);
    let logs = x.to_dtype(BF16)?.softmax(true)?;
    let (_, column) = logs.narrow(0, rows - 1, 1)?.topk(1, 1, true)?;
    assert_eq!(column.to_vec::<i64>()?, [len as i64 - 1]);
    Ok(())
}

/// The operators of a transformer's layer, on heads of 128.
fn layer_agrees(positions: usize, heads: usize) -> Result<()> {
    let width = 128 * heads;
    // Sums here have thousands of terms, and a wrong term is off by millions of units.
    assert_same(8192.0, |inputs, device| {
        let how = causal(Attention::new(0.09, 2), positions, 0, device)?;
        let x = inputs.dense(&[positions, width], F32)?;
        let (weight, matrix) = (inputs.dense(&[width], F32)?, inputs.dense(&[width, width], BF16)?);
        let product = x.to_dtype(BF16)?.matmul(&matrix.transpose(0, 1)?, F32)?;
        let product = product.binary_scalar(Binary::Div, width.isqrt().into())?;
        let (dx, dweight) = fused::norm_backward(&x, &weight, &x.unary(Unary::Cos)?, 1e-5, false)?;
        let added = x.index_add(0, &inputs.ids(&[positions], positions)?, &x)?;
        let q = x.reshape(&[1, positions, heads, 128])?.transpose(1, 2)?;
        let (k, v) = (q.narrow(1, 0, heads / 2)?, q.narrow(1, heads / 2, heads / 2)?);
        let (out, lse) = fused::attention(&q, &k, &v, &how)?;
        let (dq, dk, dv) = fused::attention_backward(&q, &k, &v, &out, &lse, &q, &how)?;
        let (next, _) =
            fused::attention(&q.narrow(2, 0, 1)?, &k, &v, &Attention { ends: None, ..how })?;
        Ok([product, x.softmax(true)?, dx, dweight, added, out, dq, dk, dv, next])
    })
}

/// The same through the tuned kernels, for rows of whole packs.
fn last_pack_is_reached(rows: usize, len: usize) -> Result<()> {
    let last = |x: &Tensor| {
        let x = x.narrow(0, x.shape()[0] - 1, 1)?.narrow(1, x.shape()[1] - 1, 1)?;
        Result::<_>::Ok(x.to_dtype(F32)?.to_vec::<f32>()?[0])
    };
    let mut x = Tensor::zeros(&[rows, len], BF16, GPU)?;
    x.write(&[rows - 1, len - 1], &Tensor::full(&[1, 1], 64, BF16, GPU)?)?;
    assert_eq!(fused::sum_of_squares(&[&x], F32)?.to_vec::<f32>()?, [4096.0]);
    assert_eq!(last(&x.binary(Binary::Add, &x)?)?, 128.0);
    assert_eq!(last(&x.to_dtype(F16)?)?, 64.0);
    assert_eq!(last(&x.transpose(0, 1)?.contiguous()?)?, 64.0);
    assert_eq!(last(&x.narrow(1, 8, len - 8)?.contiguous()?)?, 64.0);
    assert_eq!(last(&x.index_select(0, &Tensor::full(&[1], rows - 1, I64, GPU)?)?)?, 64.0);
    assert_eq!(last(&x.logsumexp()?)?, 64.0);
    assert_eq!(last(&x.softmax(false)?)?, 1.0);
    Ok(())
}

#[test]
fn the_last_of_few_packs_is_reached() -> Result<()> {
    last_pack_is_reached(72, 136)
}

#[test]
#[ignore = "needs a real GPU, with 24 GiB"]
fn packs_go_past_32_bits_on_a_real_gpu() -> Result<()> {
    let _alone = ALL_MEMORY.lock();
    last_pack_is_reached(65_544, 65_552)
}

#[test]
#[ignore = "needs a real GPU"]
fn long_flash_attention_agrees_on_a_real_gpu() -> Result<()> {
    for (queries, size) in [(1031, 64), (1031, 128), (1, 64), (1, 128)] {
        let how = causal(Attention::new(0.05, 4), queries, 1100 - queries as i64, GPU)?;
        assert_matches_on(&mut Inputs::new(GPU), [1, 8, 2, queries, 1100, size], BF16, &how)?;
    }
    Ok(())
}

#[test]
fn the_last_of_few_elements_is_reached() -> Result<()> {
    last_element_is_reached(67, 131)
}

#[test]
#[ignore = "needs a real GPU, with 24 GiB"]
fn indices_go_past_32_bits_on_a_real_gpu() -> Result<()> {
    let _alone = ALL_MEMORY.lock();
    last_element_is_reached(65_539, 65_537)
}

#[test]
fn a_small_layer_agrees() -> Result<()> {
    layer_agrees(9, 2)
}

#[test]
#[ignore = "needs a real GPU"]
fn a_large_layer_agrees_on_a_real_gpu() -> Result<()> {
    layer_agrees(1031, 16)
}
