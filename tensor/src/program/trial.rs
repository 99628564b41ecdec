//! Holding merged calls and graphs against plain launches, once for each model of card.

use super::graphs::GRAPHS;
use super::{Arena, Executable, Passes, Program, Recording};
use crate::context::UNCOUNTED;
use crate::cuda::Gpu;
use crate::seam::fused;
use crate::tape::unrecorded;
use crate::{Binary, DType, Device, Kernel, Result, Tensor, Unary, usage};

/// Which of `passes` the GPU of `program` is trusted with, and whether it is with graphs.
pub(super) fn trusted(program: &Program, passes: Passes) -> Result<(Passes, bool)> {
    let Some(Device::Cuda(ordinal)) = program.gpu() else { return Ok((passes, false)) };
    let products =
        program.steps.iter().filter(|step| matches!(step.kernel(), Some(Kernel::MatMul)));
    let dtype = products
        .map(|step| step.reads[0].view.dtype)
        .find(|&it| it != DType::F64)
        .unwrap_or(DType::F32);
    let (gpu, _uncounted) = (Gpu::get(ordinal)?, UNCOUNTED.set(true));
    let trial = |passes, graphs| move || unrecorded(|| difference(gpu, dtype, passes, graphs));
    let merges = passes > Passes::Exact
        && gpu.vouches_for(&format!("merged {dtype} calls"), trial(Passes::All, false))?;
    Ok((
        if merges { passes } else { Passes::Exact },
        gpu.vouches_for(GRAPHS, trial(Passes::Exact, true))?,
    ))
}

/// A layer of a decoder, in small, which has each kind of call that is merged.
fn layer(x: &Tensor, [weight, table, ids]: &[Tensor; 3]) -> Result<Vec<Tensor>> {
    let heads = |first| x.matmul(&weight.narrow(0, first, 16)?.transpose(0, 1)?, x.dtype());
    let [q, k, v] = [heads(0)?, heads(16)?, heads(32)?];
    let [q, k] = [fused::rope(&q, table, table, false)?, fused::rope(&k, table, table, false)?];
    let [mut keys, mut values] = [q.unary(Unary::Neg)?, q.unary(Unary::Abs)?];
    fused::index_copy(&mut keys, 0, ids, &k)?;
    fused::index_copy(&mut values, 0, ids, &v)?;
    let gated = keys
        .unary(Unary::Silu)?
        .binary(Binary::Mul, &values)?
        .binary_scalar(Binary::Mul, 0.5.into())?;
    let sum = x.binary(Binary::Add, &weight.narrow(0, 0, 2)?)?;
    Ok(vec![
        gated,
        fused::norm(&sum, &weight.narrow(0, 2, 1)?.reshape(&[64])?, None, 1e-5, false)?,
        sum,
    ])
}

/// How replays differ from the calls that they stand for, if they do.
fn difference(gpu: &Gpu, dtype: DType, passes: Passes, graphs: bool) -> Result<Option<String>> {
    let device = Device::Cuda(gpu.ordinal());
    let wave = |[rows, columns]: [usize; 2], step: f64, dtype| {
        let values = (0..rows * columns).map(|at| (at as f64 * step).sin()).collect();
        Tensor::from_vec(values, &[rows, columns])?.to_dtype(dtype)?.to_device(device)
    };
    let ids = Tensor::from_vec(vec![1_i64, -1], &[2])?.to_device(device)?;
    let constants = [wave([48, 64], 0.7, dtype)?, wave([2, 8], 0.3, DType::F32)?, ids];
    let mut recording = Recording::default();
    let results = {
        let (x, _recorded) = (recording.argument(&wave([2, 64], 1.0, dtype)?)?, recording.resume());
        layer(&x, &constants)?
    };
    let program = recording.finish(&results, &[]).map_err(|(cause, _)| usage!("{cause}"))?;
    let (mut replay, mut arena) =
        (Executable::new(program, passes, graphs.then_some(1))?, Arena::default());
    // The first run is plain, and the second is captured.
    for step in [0.7, 1.4, 2.1] {
        let x = wave([2, 64], step, dtype)?;
        let (wanted, run) = (layer(&x, &constants)?, replay.run(vec![x], &mut arena, false));
        if let Err(error) = &run.outcome {
            return Ok(Some(error.message().to_owned()));
        }
        for (at, wanted) in wanted.iter().enumerate() {
            let (got, wanted) = (gpu.peek(&run.output(at))?, gpu.peek(wanted)?);
            // Joined products add in another order, and what follows them is rounded several times.
            let share = match dtype {
                _ if passes == Passes::Exact => 0.0,
                DType::F32 => 1e-4,
                _ => 0.05,
            };
            let most = share * wanted.iter().fold(0.0, |most, x| x.abs().max(most));
            if let Some(at) =
                got.iter().zip(&wanted).position(|(a, b)| a.is_nan() || (a - b).abs() > most)
            {
                return Ok(Some(format!("they gave {} where those gave {}", got[at], wanted[at])));
            }
        }
    }
    Ok(None)
}
