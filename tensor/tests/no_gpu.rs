//! What holds on a machine that has NVIDIA's real compiler, and no GPU that it may use.

use cudarc::nvrtc::sys;
use shardwise_tensor::seam::raw;
use shardwise_tensor::{CudaReport, DType, Device, ErrorKind, Result, Tensor};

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

/// The bytes that each kernel spills, from the assembler's report.
fn spills(report: &str) -> impl Iterator<Item = (&str, usize)> {
    report.split("Function properties for ").skip(1).map(|entry| {
        let words: Vec<_> = entry.split_whitespace().collect();
        let bytes = words.windows(3).find(|words| words[1..] == ["bytes", "spill"]);
        (words[0], bytes.expect("a count of spill stores")[0].parse().unwrap())
    })
}

/// Prints what spills, and holds the tuned kernels to a bound.
fn compiles(architecture: u32) -> Result<()> {
    /// The number of NVIDIA's GPUs in an ELF header's field for the machine.
    const EM_CUDA: [u8; 2] = 190u16.to_le_bytes();
    const MOST_SPILLED: usize = 128;
    let (mut kernels, mut spilling) = (0, Vec::new());
    for (file, cubin, report) in raw::compile_all(architecture)? {
        assert_eq!((&cubin[..4], &cubin[18..20]), (&b"\x7fELF"[..], &EM_CUDA[..]));
        for (kernel, bytes) in spills(&report) {
            kernels += 1;
            spilling.extend((bytes > 0).then(|| (file.clone(), kernel.to_owned(), bytes)));
        }
    }
    let lines =
        spilling.iter().map(|(file, kernel, bytes)| format!("\n  {file} {kernel}: {bytes} bytes"));
    println!(
        "sm_{architecture}: {} of {kernels} kernels spill{}",
        spilling.len(),
        lines.collect::<String>()
    );
    assert!(kernels > 0);
    assert!(
        spilling
            .iter()
            .all(|(_, kernel, bytes)| !kernel.starts_with("tuned_") || *bytes <= MOST_SPILLED)
    );
    Ok(())
}

#[test]
fn every_kernel_compiles_for_sm_80() -> Result<()> {
    compiles(80)
}

#[test]
fn every_kernel_compiles_for_sm_89() -> Result<()> {
    compiles(89)
}

#[test]
fn every_kernel_compiles_for_sm_90() -> Result<()> {
    compiles(90)
}

#[test]
fn every_kernel_compiles_for_the_newest_target() -> Result<()> {
    CudaReport::gather().nvrtc?;
    let (mut count, mut targets) = (0, [0; 256]);
    // SAFETY: NVRTC is loaded, and lists as many targets as it counts.
    unsafe {
        sys::nvrtcGetNumSupportedArchs(&mut count);
        assert!((1..=256).contains(&count));
        sys::nvrtcGetSupportedArchs(targets.as_mut_ptr());
    }
    compiles(targets.into_iter().fold(0, i32::max) as u32)
}
