//! Which copy of each library is taken, when some do not fit the driver or the card.

use std::env;
use std::fs;
use std::process::Command;

use shardwise_tensor::{CudaReport, ErrorKind};

use super::{count, on_nccl};
use crate::{alone, assert_fails};

/// A library that says which version it is, and can do nothing else.
type Stub = (&'static str, String);

fn nccl(code: u32, cuda: &str) -> Stub {
    let text = format!(
        r#"const char* banner = "NCCL version 2+cuda{cuda}";
           int ncclCommFinalize() {{ return 5; }}
           int ncclGetVersion(int* code) {{ *code = {code}; return 0; }}"#
    );
    ("libnccl.so.2", text)
}

fn nvrtc(major: u32, minor: u32, architecture: u32) -> Stub {
    let text = format!(
        "int nvrtcGetCUBIN() {{ return 5; }}
         int nvrtcVersion(int* major, int* minor) {{ *major = {major}, *minor = {minor}; return 0; }}
         int nvrtcGetNumSupportedArchs(int* count) {{ *count = 1; return 0; }}
         int nvrtcGetSupportedArchs(int* all) {{ *all = {architecture}; return 0; }}"
    );
    ("libnvrtc.so", text)
}

fn cublas(major: u32, minor: u32) -> Stub {
    let text = format!(
        "int cublasGemmStridedBatchedEx() {{ return 5; }}
         int cublasGetProperty(int part, int* value) {{
             *value = part == 0 ? {major} : part == 1 ? {minor} : 0; return 0; }}"
    );
    ("libcublas.so", text)
}

/// Runs `test` where the loader finds `stubs` before the stand-in, and there are no wheels.
fn among(stubs: &[Stub], variables: &[(&str, &str)], test: impl FnOnce()) {
    if env::var_os("STUBS").is_some() {
        return test();
    }
    let folder = tempfile::tempdir().unwrap();
    for (name, text) in stubs {
        fs::write(folder.path().join("stub.c"), text).unwrap();
        let mut compiler = Command::new("gcc");
        compiler.args(["-shared", "-fPIC", "stub.c", "-o", name]).current_dir(&folder);
        assert!(compiler.status().unwrap().success());
    }
    let stubs = folder.path().to_str().unwrap();
    let loader = format!("{stubs}:{}", env::var("LD_LIBRARY_PATH").unwrap());
    let no_wheels =
        [("PYTHONHOME", stubs), ("CUDA_HOME", ""), ("CUDA_PATH", ""), ("CONDA_PREFIX", "")];
    let own = [("STUBS", stubs), ("LD_LIBRARY_PATH", &loader)];
    alone(&[&own, &no_wheels[..], variables].concat(), test);
}

fn versions() -> [String; 3] {
    let CudaReport { nvrtc, cublas, nccl, .. } = CudaReport::gather();
    [nvrtc, cublas, nccl].map(|found| found.unwrap().version)
}

#[test]
#[ignore = "needs tests/gpu/stand-in"]
fn copies_that_do_not_fit_are_passed_over_and_never_called() {
    let stubs = [nccl(22_702, "13.0"), nvrtc(12, 4, 80), cublas(14, 0)];
    among(&stubs, &[], || {
        assert_eq!(versions(), ["13.0", "13.0.0", "2.28.9"]);
        let sums = on_nccl(2).run(|world| {
            let x = crate::scenarios::ones(&world, &[2, 2])?;
            Ok((x.matmul(&x, x.dtype())?.to_vec::<f32>()?, count(&world, &[0, 1])?))
        });
        assert_eq!(sums.unwrap(), vec![(vec![2.; 4], 2.); 2]);
    });
}

#[test]
#[ignore = "needs tests/gpu/stand-in"]
fn the_oldest_copies_that_fit_are_taken() {
    let stubs = [nccl(22_703, "12.8"), nvrtc(12, 8, 100), cublas(12, 8)];
    among(&stubs, &[("STANDIN_DRIVER", "12080"), ("STANDIN_ARCHITECTURE", "100")], || {
        assert_eq!(versions(), ["12.8", "12.8.0", "2.27.3"]);
    });
}

#[test]
#[ignore = "needs tests/gpu/stand-in"]
fn an_old_nccl_and_libraries_too_new_for_the_driver_are_refused_by_name() {
    among(&[nccl(22_606, "12.4")], &[("STANDIN_DRIVER", "12040")], || {
        let CudaReport { nvrtc, cublas, .. } = CudaReport::gather();
        let nccl = on_nccl(2).run(Ok).map(drop);
        let old = "libnccl.so.2 is version 2.26.6, and those before 2.27.3 crash";
        assert_fails(nccl.clone(), ErrorKind::Backend, old);
        for (found, wheel) in [
            (nvrtc.map(drop), "nvidia-cuda-nvrtc-cu12`"),
            (cublas.map(drop), "nvidia-cublas-cu12`"),
            (nccl, "nvidia-nccl-cu12`"),
        ] {
            let words = "is for CUDA 13.0, but the driver runs 12.4";
            let error = assert_fails(found, ErrorKind::Backend, words);
            assert!(error.message().contains(wheel), "{error}");
        }
    });
}

#[test]
#[ignore = "needs tests/gpu/stand-in"]
fn an_old_card_is_sent_to_cuda_12_whatever_the_driver() {
    among(&[], &[("STANDIN_ARCHITECTURE", "70")], || {
        let CudaReport { nvrtc, cublas, nccl, .. } = CudaReport::gather();
        for found in [nvrtc, cublas, nccl] {
            let error = assert_fails(found, ErrorKind::Backend, "sm_70");
            assert!(error.message().contains("-cu12`"), "{error}");
        }
    });
}

#[test]
#[ignore = "needs tests/gpu/stand-in"]
fn a_new_card_refuses_nvrtc_and_cublas_from_before_its_time() {
    let stubs = [nccl(22_705, "12.4"), nvrtc(12, 4, 90), cublas(12, 4)];
    among(&stubs, &[("STANDIN_DRIVER", "12080"), ("STANDIN_ARCHITECTURE", "120")], || {
        let CudaReport { nvrtc, cublas, nccl, .. } = CudaReport::gather();
        assert_eq!(nccl.unwrap().version, "2.27.5");
        for found in [nvrtc, cublas] {
            assert_fails(
                found,
                ErrorKind::Backend,
                "is for CUDA 12.4, which does not serve sm_120",
            );
        }
    });
}
