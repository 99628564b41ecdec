//! Holding a tuned kernel against its twin.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::{Tuned, examples};
use crate::context::{self, UNCOUNTED};
use crate::cuda::Gpu;
use crate::cuda::memory::{OUT_OF_MEMORY, Poison};
use crate::{DType, Device, Result, Tensor};

/// Which kernels a trial lets its thread use: the plain ones, and perhaps one that is tuned.
#[derive(Default)]
struct Admission {
    tuned: Option<(Tuned, DType)>,
    was_used: AtomicBool,
}

/// Whether the trial that this thread is running wants `kernel` used, if it is running one.
pub(super) fn admits(kernel: Tuned, dtype: DType) -> Option<bool> {
    let running = context::provided::<Admission>()?;
    let admits = running.tuned == Some((kernel, dtype));
    running.was_used.fetch_or(admits, Relaxed);
    Some(admits)
}

/// How `kernel` differs from its twin, if it does. It is an error if the trial says nothing about
/// the kernel: the twin can't run either, or the GPU is full.
pub(super) fn run(gpu: &Gpu, kernel: Tuned, dtype: DType) -> Result<Option<String>> {
    // The trial is no part of the program that happened to need the kernel first.
    let _apart = (UNCOUNTED.set(true), context::provide(Admission::default()));
    let results = |tuned| {
        let admission = Arc::new(Admission { tuned, ..Admission::default() });
        let results = {
            let _admission = context::provide::<Admission>(admission.clone());
            let _poison = context::provide(Poison);
            examples::results(kernel, dtype, Device::Cuda(gpu.ordinal))
        }?;
        let read = results.iter().map(|x| read(gpu, x)).collect::<Result<Vec<_>>>()?;
        Result::<_>::Ok((read, admission.was_used.load(Relaxed)))
    };
    let (wanted, _) = results(None)?;
    Ok(match results(Some((kernel, dtype))) {
        Err(error) if error.message().contains(OUT_OF_MEMORY) => return Err(error),
        Err(error) => Some(error.message().to_owned()),
        Ok((_, false)) => Some("its trial did not reach it".to_owned()),
        Ok((got, true)) => {
            got.iter().zip(&wanted).find_map(|(got, wanted)| difference(kernel, got, wanted))
        }
    })
}

pub(super) fn read(gpu: &Gpu, x: &Tensor) -> Result<(DType, Vec<f64>)> {
    let host = Tensor::empty(x.shape(), x.dtype, Device::Cpu)?;
    // SAFETY: `host` is this function's own.
    unsafe { gpu.copy_bytes(&host, &*x.dense()?)? };
    Ok((x.dtype, host.to_dtype(DType::F64)?.to_vec()?))
}

fn difference(
    kernel: Tuned,
    (dtype, got): &(DType, Vec<f64>),
    (_, wanted): &(DType, Vec<f64>),
) -> Option<String> {
    // As a share of the largest result: four roundings of half precision, or a few sums in f32.
    let tolerance = match dtype {
        _ if kernel.is_exact() => 0.0,
        DType::BF16 => 4.0 / 256.0,
        DType::F16 => 4.0 / 2048.0,
        _ => 1e-5,
    };
    let largest = wanted.iter().filter(|x| x.is_finite()).fold(0.0, |most, x| x.abs().max(most));
    let agrees = |(got, wanted): (&f64, &f64)| {
        got == wanted
            || got.is_nan() && wanted.is_nan()
            || (got - wanted).abs() <= tolerance * largest
    };
    let at = got.iter().zip(wanted).position(|pair| !agrees(pair))?;
    Some(format!("it gave {} where its twin gave {}", got[at], wanted[at]))
}
