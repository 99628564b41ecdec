//! What holds on a machine that has NVIDIA's real compiler, and no GPU that it may use.

use shardwise_tensor::{CudaReport, DType, Device, ErrorKind, Result, Tensor, internal};

#[test]
fn asking_for_a_gpu_is_a_clear_error() {
    let error = Tensor::zeros(&[0], DType::F32, Device::Cuda(0)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Backend);
    assert!(
        ["NVIDIA driver", "no GPU is usable"].iter().any(|words| error.message().contains(words)),
        "{error}"
    );
    assert_eq!(CudaReport::gather().devices.unwrap_err().message(), error.message());
}

fn compiles(architecture: u32) -> Result<()> {
    /// The number of NVIDIA's GPUs in an ELF header's field for the machine.
    const EM_CUDA: [u8; 2] = 190u16.to_le_bytes();
    let cubins = internal::compile_all(architecture)?;
    assert!(!cubins.is_empty());
    for cubin in cubins {
        assert_eq!((&cubin[..4], &cubin[18..20]), (&b"\x7fELF"[..], &EM_CUDA[..]));
    }
    Ok(())
}

#[test]
fn every_kernel_compiles_for_sm_80() -> Result<()> {
    compiles(80)
}

#[test]
fn every_kernel_compiles_for_sm_90() -> Result<()> {
    compiles(90)
}
