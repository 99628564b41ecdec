//! When the host waits for the GPU, which only the stand-in can count.

use shardwise_tensor::DType::{BF16, F32, I64};
use shardwise_tensor::seam::fused::{
    self, AdamWStep, AdamWUpdate, Attention, Draw, RandomKey, Sampling,
};
use shardwise_tensor::*;

use crate::oracle::Inputs;

/// No other test uploads to this GPU, so its staging memory never fills.
const IDLE_GPU: Device = Device::Cuda(3);

fn waits() -> u64 {
    // SAFETY: this is the function's signature.
    let count =
        unsafe { cudarc::driver::sys::culib().get::<extern "C" fn() -> u64>("standinHostWaits") };
    count.expect("not on the stand-in")()
}

/// Queues one of each kernel.
fn work() -> Result<Tensor> {
    let mut inputs = Inputs::new(IDLE_GPU);
    let (x, weight) = (inputs.dense(&[6, 40], BF16)?, inputs.dense(&[40], BF16)?);
    let ids = fused::locate(&inputs.ids(&[6], 6)?, &[0..2, 3..6], 6, Some(-1))?;
    let key = RandomKey { seed: 0, stream: 0 };
    let normal = Distribution::Normal { mean: 0.0, std: 1.0 };
    let table = fused::random(
        Draw { distribution: normal, key: key, offsets: [vec![0; 6], vec![0; 20]].to_vec() },
        F32,
        IDLE_GPU,
    )?;

    let y = fused::rope(&x.unary(Unary::Gelu)?.binary(Binary::Add, &x)?, &table, &table, false)?;
    let y = y.binary_scalar(Binary::Gt, 0.into())?.where_else(&x, &y)?;
    let y = fused::combine(Reduction::Sum, &[&x, &y])?.cumsum(1, false)?.softmax(true)?;
    let y =
        fused::norm(&y.index_select(0, &ids)?.index_add(0, &ids, &x)?, &weight, None, 1e-5, true)?;
    let (y, _) = fused::norm_backward(&x, &weight, &y, 1e-5, true)?;
    let lse = y.logsumexp()?;
    let y = fused::cross_entropy_grad(&y, &lse, &ids, &lse, 1.0, 0.0)?;
    for k in [1, 40] {
        y.topk(k, 1, true)?.1.reduce(Reduction::Max, &[0], I64)?;
    }
    let how = Attention::new(1.0, 1);
    for heads in [y.reshape(&[1, 6, 1, 40])?, y.reshape(&[1, 1, 6, 40])?] {
        let (out, lse) = fused::attention(&heads, &heads, &heads, &how)?;
        fused::attention_backward(&heads, &heads, &heads, &out, &lse, &out, &how)?;
    }
    let numbers = Tensor::from_slice(&[1e-3, 0.1, 9.0, 1.0_f64], &[1, 4])?;
    let step = AdamWStep { betas: [0.9, 0.99], eps: 1e-8, numbers };
    let (mut param, zeros) = (x.clone(), Tensor::zeros(x.shape(), F32, IDLE_GPU)?);
    let mut state = [(); 3].map(|()| zeros.clone());
    fused::adamw(
        &mut [AdamWUpdate { state: state.each_mut(), rounded: Some(&mut param), grad: &y, row: 0 }],
        &step,
    )?;
    fused::sample(&param, &fused::sampling(&[Sampling { temperature: 1.0, top_p: 0.5, key }; 6])?)?;
    let total = fused::sum_of_squares(&[&param.matmul(&x.transpose(0, 1)?, F32)?], F32)?;
    total.to_device(Device::Cuda(2))
}

#[test]
fn a_rank_waits_only_when_it_reads() -> Result<()> {
    context::Rank::new().context().enter(|| {
        // A tuned kernel's trial reads its results.
        work()?;
        let (before, total) = (waits(), work()?);
        assert_eq!(waits(), before);
        total.to_vec::<f32>()?;
        assert!(waits() > before);
        Ok(())
    })
}
