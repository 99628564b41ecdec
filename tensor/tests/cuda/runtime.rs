//! Devices, threads, memory and errors.

use std::thread;

use shardwise_tensor::seam::fused::{self};
use shardwise_tensor::seam::raw::Gpu;
use shardwise_tensor::*;

use crate::GPU;
use crate::oracle::*;

#[test]
fn values_survive_a_tour_of_all_gpus() -> Result<()> {
    for shape in [&[3, 1001][..], &[0, 2], &[]] {
        let start = Inputs::new(GPU).any(shape, DType::F32)?;
        let (mut x, count) = (start.clone(), Gpu::count()?.min(3));
        for ordinal in (0..count).rev() {
            x = x.to_device(Device::Cuda(ordinal))?.unary(Unary::Neg)?.unary(Unary::Neg)?;
        }
        assert_close(&x, &array(&start), 0.0);
    }
    Ok(())
}

#[test]
fn uploads_larger_than_their_staging_memory_arrive_whole() -> Result<()> {
    let values: Vec<u32> = (0..10_000_001).collect();
    let sizes = [5, values.len(), 3_000_001, 3_000_001, 1];
    let uploads = sizes.map(|len| Tensor::from_slice(&values[..len], &[len])?.to_device(GPU));
    for (upload, len) in uploads.into_iter().zip(sizes) {
        assert!(upload?.to_vec::<u32>()? == values[..len], "{len} values changed on the way");
    }
    Ok(())
}

#[test]
fn tensors_are_used_and_freed_on_threads_that_did_not_make_them() -> Result<()> {
    let ones = Tensor::full(&[9, 9], 1, DType::F32, GPU)?;
    let workers: Vec<_> = (0..7u8)
        .map(|factor| {
            let scaled = ones.binary_scalar(Binary::Mul, factor.into());
            thread::spawn(move || scaled.and_then(|x| x.matmul(&x, DType::F32)))
        })
        .collect();
    for (factor, worker) in workers.into_iter().enumerate() {
        let square = worker.join().unwrap()?;
        assert_eq!(square.to_vec::<f32>()?, [(9 * factor * factor) as f32; 81]);
        thread::spawn(move || drop(square)).join().unwrap();
    }
    Ok(())
}

#[test]
fn a_bad_index_is_reported_once_and_to_its_own_rank_on_any_thread() -> Result<()> {
    let (rank, other) = (context::Rank::new().context(), context::Rank::new().context());
    let ids = rank.enter(|| Tensor::from_vec(vec![1i64, 12], &[2])?.to_device(GPU))?;
    let find = || fused::locate(&ids, std::slice::from_ref(&(0..10)), 10, None);
    for on_a_guest in [false, true] {
        let found = match on_a_guest {
            true => thread::scope(|scope| scope.spawn(find).join().unwrap())?,
            false => rank.enter(find)?,
        };
        assert_eq!(other.enter(|| ids.to_vec::<i64>())?, [1, 12]);
        let read = thread::scope(|scope| match on_a_guest {
            true => rank.enter(|| found.to_vec::<i64>()),
            false => scope.spawn(|| found.to_vec::<i64>()).join().unwrap(),
        });
        assert_refused(read, "index 12 is out of range for size 10");
        assert_eq!(ids.to_vec::<i64>()?, [1, 12]);
    }
    Ok(())
}

#[test]
fn outside_any_rank_a_bad_index_fails_its_own_operator_and_no_other() -> Result<()> {
    let ids = Tensor::from_vec(vec![1i64, 12], &[2])?.to_device(GPU)?;
    let found = fused::locate(&ids, std::slice::from_ref(&(0..10)), 10, None);
    assert_refused(found, "index 12 is out of range for size 10");
    assert_eq!(ids.to_vec::<i64>()?, [1, 12]);
    Ok(())
}

#[test]
fn running_out_of_memory_is_an_error_that_passes() -> Result<()> {
    let error = Tensor::empty(&[1 << 42], DType::U8, GPU).unwrap_err();
    assert!(
        error.kind() == ErrorKind::Backend && error.message().contains("out of memory"),
        "{error}"
    );
    assert_eq!(Tensor::full(&[1], 2, DType::U8, GPU)?.to_vec::<u8>()?, [2]);
    Ok(())
}

#[test]
fn a_gpu_that_is_not_there_is_named() -> Result<()> {
    for ordinal in [Gpu::count()?, usize::MAX] {
        let error = Tensor::empty(&[0], DType::U8, Device::Cuda(ordinal)).unwrap_err();
        assert!(error.message().contains(&format!("no device cuda:{ordinal}")), "{error}");
    }
    Ok(())
}

#[test]
fn an_event_passes_from_stream_to_stream() -> Result<()> {
    let gpu = Gpu::get(0)?;
    let other = gpu.new_stream()?;
    other.wait(&gpu.stream().record()?)?;
    let event = other.record()?;
    other.synchronize()?;
    assert!(event.is_done()?);
    Ok(())
}

#[test]
fn the_report_names_what_is_in_use() -> Result<()> {
    let report = CudaReport::gather();
    for library in [report.driver?, report.nvrtc?, report.cublas?] {
        assert!(library.path.is_file() && library.version.starts_with('1'), "{library:?}");
    }
    let devices = report.devices?;
    assert_eq!(devices.len(), Gpu::count()?);
    assert!(!devices[0].name.is_empty() && devices[0].bytes > 0 && devices[0].capability.0 >= 7);
    Ok(())
}
