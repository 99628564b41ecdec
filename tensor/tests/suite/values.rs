//! Making and reading tensors, shape-only tensors, and the count of memory.

use ndarray::{ArrayD, array};
use shardwise_tensor::*;

use crate::oracle::*;

on_each_device!(full_holds_its_value_in_every_dtype, reused_storage_is_filled_anew);

fn full_holds_its_value_in_every_dtype(device: Device) -> Result<()> {
    for &dtype in DType::ALL {
        for shape in [&[][..], &[0, 3], &[5], &[3, 50_001]] {
            let want = if dtype == DType::Bool { 1.0 } else { 3.0 };
            assert_close(
                &Tensor::full(shape, 3, dtype, device)?,
                &ArrayD::from_elem(shape, want),
                0.0,
            );
        }
    }
    assert_eq!(
        Tensor::full(&[1], i64::MAX - 1, DType::I64, device)?.to_vec::<i64>()?,
        [i64::MAX - 1]
    );
    assert_eq!(Tensor::full(&[1], 0.5, DType::Bool, device)?.to_vec::<bool>()?, [true]);
    Ok(())
}

fn reused_storage_is_filled_anew(device: Device) -> Result<()> {
    for len in [20_000, 600_000] {
        drop(Tensor::full(&[len], 7, DType::F32, device)?);
        assert!(
            Tensor::zeros(&[len], DType::F32, device)?.to_vec::<f32>()?.iter().all(|&x| x == 0.0)
        );
    }
    Ok(())
}

#[test]
fn arrays_keep_their_logical_order() -> Result<()> {
    let turned = array![[1u32, 2, 3], [4, 5, 6]].reversed_axes();
    let tensor = Tensor::try_from(turned.clone())?;
    assert_eq!(tensor.to_vec::<u32>()?, [1, 4, 2, 5, 3, 6]);
    assert_eq!(ArrayD::<u32>::try_from(&tensor)?, turned.into_dyn());
    assert_eq!(*tensor.to_dtype(DType::U8)?.transpose(0, 1)?.to_bytes()?, [1, 2, 3, 4, 5, 6]);
    Ok(())
}

#[test]
fn any_nonzero_byte_is_true() -> Result<()> {
    let flags = Tensor::from_bytes(DType::Bool, &[3], |bytes| {
        bytes.copy_from_slice(&[0, 1, 200]);
        Ok(())
    })?;
    assert_eq!(flags.to_vec::<bool>()?, [false, true, true]);
    assert_eq!(flags.to_dtype(DType::I64)?.to_vec::<i64>()?, [0, 1, 1]);
    Ok(())
}

#[test]
fn names_parse_back() -> Result<()> {
    for &dtype in DType::ALL {
        assert_eq!(dtype.to_string().parse::<DType>()?, dtype);
    }
    for device in [Device::Cpu, Device::Cuda(3), Device::Meta] {
        assert_eq!(device.to_string().parse::<Device>()?, device);
    }
    assert_eq!("bfloat16".parse::<DType>()?, DType::BF16);
    assert_refused("f8".parse::<DType>(), "use one of f32");
    assert_refused("cuda:x".parse::<Device>(), "unknown device");
    Ok(())
}

#[test]
fn impossible_sizes_are_errors() -> Result<()> {
    assert_refused(Tensor::from_vec(vec![1f32; 5], &[2, 3]), "needs 6 values");
    assert_refused(Tensor::empty(&[0, usize::MAX, 2], DType::F32, Device::Meta), "too large");
    assert_refused(Tensor::empty(&[1; 17], DType::F32, Device::Cpu), "16 dims");
    assert_refused(context::Rank::new().set_threads(0), "between 1 and");
    let one = Tensor::zeros(&[1], DType::U8, Device::Cpu)?;
    assert_refused(one.to_vec::<f32>(), "cast it first");
    assert_eq!(one.expand(&[1 << 60])?.contiguous().unwrap_err().kind(), ErrorKind::Backend);
    Ok(())
}

#[test]
fn a_shape_only_operand_makes_a_shape_only_result() -> Result<()> {
    let real = Tensor::zeros(&[4, 4], DType::F32, Device::Cpu)?;
    let meta = Tensor::empty(&[1 << 40, 4], DType::F32, Device::Meta)?;
    let mut written = real.clone();
    written.write(&[0, 0], &meta.narrow(0, 0, 1)?)?;
    let results = [
        (meta.matmul(&real, DType::F32)?, [1 << 40, 4]),
        (real.binary(Binary::Add, &meta.narrow(0, 5, 1)?)?, [4, 4]),
        (Tensor::cat(&[&real, &meta], 0)?, [(1 << 40) + 4, 4]),
        (meta.reduce(Reduction::Sum, &[0], DType::F32)?, [1, 4]),
        (meta.topk(2, 1, true)?.0, [1 << 40, 2]),
        (meta.transpose(0, 1)?.reshape(&[2, 2 << 40])?, [2, 2 << 40]),
        (written, [4, 4]),
    ];
    for (result, shape) in results {
        assert!(result.is_meta() && result.shape() == shape, "{result:?}");
        assert_refused(result.to_vec::<f32>(), "shape-only");
    }
    assert_refused(real.matmul(&meta, DType::F32), "cannot multiply");
    Ok(())
}

#[test]
fn storage_is_counted_until_its_last_view_is_dropped_on_any_thread() -> Result<()> {
    let rank = context::Rank::new();
    let memory = rank.memory();
    let view = rank.context().enter(|| {
        let view = Tensor::zeros(&[100], DType::F32, Device::Cpu)?.narrow(0, 0, 1)?;
        Tensor::empty(&[50], DType::F64, Device::Meta).map(|_| view)
    })?;
    let _uncounted = Tensor::zeros(&[100], DType::F32, Device::Cpu)?;
    assert_eq!((memory.live(), memory.peak()), (400, 800));
    std::thread::spawn(move || drop(view)).join().unwrap();
    memory.reset_peak();
    assert_eq!((memory.live(), memory.peak()), (0, 0));
    Ok(())
}

#[test]
fn tensors_past_the_machines_memory_are_refused_before_they_are_filled() {
    let error = Tensor::empty(&[1 << 46], DType::U8, Device::Cpu).unwrap_err();
    assert!(error.message().contains("out of memory: tensors hold"), "{error}");
}
