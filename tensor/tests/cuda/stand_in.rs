//! The stand-in rejects each misuse that it claims to, so tests that pass on it show something.
#![expect(
    clippy::undocumented_unsafe_blocks,
    reason = "wrong on purpose; the stand-in checks first"
)]

use std::ffi::{CStr, CString, c_void};
use std::ptr::{null, null_mut};

use cudarc::cublas::sys as blas;
use cudarc::driver::sys::*;
use cudarc::nvrtc::{result as nvrtc, sys as nvrtc_sys};
use shardwise_tensor::Result;
use shardwise_tensor::seam::raw::{Gpu, Stream};

/// A stream of device 0, on a thread that survives misuse.
struct Bench(Stream);

impl Bench {
    fn new() -> Result<Self> {
        let stream = Gpu::get(0)?.new_stream()?;
        unsafe {
            culib().get::<extern "C" fn()>("standinTolerateMisuse").expect("not on the stand-in")()
        };
        Ok(Self(stream))
    }

    fn stream(&self) -> CUstream {
        self.0.as_ptr().cast()
    }

    fn allocate(&self, bytes: usize) -> CUdeviceptr {
        let mut address = 0;
        unsafe { cuMemAllocAsync(&mut address, bytes, self.stream()).result().unwrap() };
        address
    }

    fn freed(&self) -> CUdeviceptr {
        let address = self.allocate(256);
        unsafe { cuMemFreeAsync(address, self.stream()).result().unwrap() };
        address
    }

    fn copy(&self, to: CUdeviceptr, from: CUdeviceptr, bytes: usize) {
        unsafe { cuMemcpyDtoDAsync_v2(to, from, bytes, self.stream()) };
    }

    /// Compiles a kernel of one parameter, `float* x`.
    fn kernel(&self, body: &str) -> CUfunction {
        self.kernel_of(1024, body)
    }

    /// The same for at most `threads`. It may use the dynamic shared memory, `shared`.
    fn kernel_of(&self, threads: u32, body: &str) -> CUfunction {
        let source = format!(
            "extern __shared__ __align__(16) unsigned char shared[];
             extern \"C\" __global__ void __launch_bounds__({threads}, 1) test(float* x) {{ {body} }}"
        );
        let source = CString::new(source).unwrap();
        let (mut size, mut module, mut function) = (0, null_mut(), null_mut());
        unsafe {
            let program = nvrtc::create_program(&source, None).unwrap();
            nvrtc::compile_program(program, &["--gpu-architecture=sm_90", "--fmad=false"]).unwrap();
            nvrtc_sys::nvrtcGetCUBINSize(program, &mut size);
            let mut image = vec![0; size];
            nvrtc_sys::nvrtcGetCUBIN(program, image.as_mut_ptr());
            cuModuleLoadData(&mut module, image.as_ptr().cast()).result().unwrap();
            cuModuleGetFunction(&mut function, module, c"test".as_ptr()).result().unwrap();
        }
        function
    }

    fn launch(&self, kernel: CUfunction, blocks: u32, arguments: &[u64]) {
        self.launch_sharing(kernel, blocks, 0, arguments);
    }

    fn launch_sharing(&self, kernel: CUfunction, blocks: u32, shared: u32, arguments: &[u64]) {
        let bytes = size_of_val(arguments);
        let mut extra = [1, arguments.as_ptr() as usize, 2, &raw const bytes as usize, 0];
        let extra = extra.as_mut_ptr().cast::<*mut c_void>();
        unsafe {
            cuLaunchKernel(kernel, blocks, 1, 1, 64, 1, 1, shared, self.stream(), null_mut(), extra)
        };
    }
}

/// Asserts that the last misuse on this thread has `words`, or with `""`, that there was none.
#[track_caller]
pub fn assert_rejected(words: &str) {
    let mut text = [0u8; 512];
    unsafe {
        culib().get::<extern "C" fn(*mut u8, usize)>("standinTakeMisuse").unwrap()(
            text.as_mut_ptr(),
            512,
        )
    };
    let text = CStr::from_bytes_until_nul(&text).unwrap().to_string_lossy();
    assert!(text.contains(words) && text.is_empty() == words.is_empty(), "the misuse was {text:?}");
}

#[test]
fn copies_stay_within_live_device_buffers() -> Result<()> {
    let bench = Bench::new()?;
    let (a, b, host) = (bench.allocate(100), bench.allocate(100), [0u8; 100]);
    bench.copy(a, b, 100);
    assert_rejected("");
    bench.copy(a + 1, b, 100);
    assert_rejected("out of bounds");
    bench.copy(a, host.as_ptr() as u64, 100);
    assert_rejected("not device memory");
    bench.copy(a, bench.freed(), 1);
    assert_rejected("was freed");
    unsafe { cuMemFreeAsync(bench.freed(), bench.stream()) };
    assert_rejected("was freed");
    unsafe { cuMemcpyHtoDAsync_v2(a, b as *const c_void, 1, bench.stream()) };
    assert_rejected("not host memory");
    Ok(())
}

#[test]
fn kernels_stay_within_live_device_buffers() -> Result<()> {
    let (bench, host) = (Bench::new()?, [0f32; 64]);
    let kernel = bench.kernel("x[threadIdx.x] = 1;");
    let cases = [
        (bench.allocate(256), ""),
        (bench.allocate(255), "out of bounds"),
        (bench.allocate(512) + 2, "misaligned"),
        (bench.freed(), "was freed"),
        (host.as_ptr() as u64, "not device memory"),
    ];
    for (address, words) in cases {
        bench.launch(kernel, 1, &[address]);
        assert_rejected(words);
    }
    bench.launch(kernel, 0, &[cases[0].0]);
    assert_rejected("bad grid");
    bench.launch(kernel, 1, &[cases[0].0, 0]);
    assert_rejected("takes 8 bytes of arguments, not 16");
    Ok(())
}

#[test]
fn every_thread_must_reach_a_barrier() -> Result<()> {
    let bench = Bench::new()?;
    bench.launch(bench.kernel("if (threadIdx.x < 32) __syncthreads();"), 1, &[0]);
    assert_rejected("missed a barrier");
    bench.launch(bench.kernel("if (threadIdx.x != 5) __shfl_xor_sync(~0u, 1, 1);"), 1, &[0]);
    assert_rejected("missed a shuffle");
    Ok(())
}

#[test]
fn a_block_keeps_to_its_threads_and_its_shared_memory() -> Result<()> {
    let bench = Bench::new()?;
    bench.launch(bench.kernel_of(32, ""), 1, &[0]);
    assert_rejected("bad grid");
    let kernel = bench.kernel("shared[50000] = 1;");
    bench.launch_sharing(kernel, 1, 50_001, &[0]);
    assert_rejected("was not allowed 50001 bytes");
    let limit = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
    for (bytes, words) in [(228 << 10, "cannot be"), (50_001, "")] {
        unsafe { cuFuncSetAttribute(kernel, limit, bytes) };
        assert_rejected(words);
    }
    for (bytes, words) in [(50_001, ""), (50_000, "not device memory")] {
        bench.launch_sharing(kernel, 1, bytes, &[0]);
        assert_rejected(words);
    }
    Ok(())
}

#[test]
fn wide_accesses_are_aligned_and_copies_are_awaited() -> Result<()> {
    let bench = Bench::new()?;
    let x = bench.allocate(64);
    let wide = "struct alignas(16) Wide { float of[4]; }; ((Wide*)x)[1] = *(Wide*)x;";
    let copy = "ptx::start_copy<16>(shared + 16 * threadIdx.x, x, true);";
    for (body, address, words) in [
        (wide, x, ""),
        (wide, x + 8, "misaligned"),
        (&format!("{copy} ptx::await_copies();"), x, ""),
        (&format!("{copy} ptx::await_copies();"), x + 8, "misaligned"),
        (copy, x, "never awaited"),
        ("unsigned pairs[4]; ptx::load_matrices<false>(pairs, shared + 8);", x, "misaligned"),
    ] {
        bench.launch_sharing(bench.kernel(body), 1, 1024, &[address]);
        assert_rejected(words);
    }
    Ok(())
}

#[test]
fn the_right_device_must_be_current() -> Result<()> {
    let bench = Bench::new()?;
    let (a, b, kernel) = (bench.allocate(4), bench.allocate(4), bench.kernel("*x = 1;"));
    let elsewhere = Bench(Gpu::get(1)?.new_stream()?);
    let far = elsewhere.allocate(4);
    bench.copy(a, b, 4);
    assert_rejected("device 1 is current, not 0");
    elsewhere.launch(kernel, 1, &[far]);
    assert_rejected("device 1 is current, not 0");
    Gpu::get(0)?.bind()?;
    bench.launch(kernel, 1, &[far]);
    assert_rejected("is on device 1, not 0");
    unsafe { cuCtxSetCurrent(null_mut()) };
    bench.copy(a, b, 4);
    assert_rejected("no context is current");
    Ok(())
}

#[test]
fn streams_need_events_between_them() -> Result<()> {
    let (one, other) = (Bench::new()?, Bench::new()?);
    let (a, b) = (one.allocate(4), other.allocate(4));
    other.copy(b, a, 4);
    assert_rejected("races");
    other.0.wait(&one.0.record()?)?;
    other.copy(b, a, 4);
    assert_rejected("");
    unsafe { cuMemFreeAsync(a, one.stream()) };
    assert_rejected("races");
    other.0.synchronize()?;
    one.copy(b, one.allocate(4), 4);
    assert_rejected("");
    Ok(())
}

#[test]
fn uploads_come_from_locked_pages_that_no_copy_still_reads() -> Result<()> {
    let (bench, ordinary, mut locked) = (Bench::new()?, [0u8; 8], null_mut());
    unsafe { cuMemHostAlloc(&mut locked, 16, 0) };
    let upload = |from| unsafe { cuMemcpyHtoDAsync_v2(bench.allocate(8), from, 8, bench.stream()) };
    upload(ordinary.as_ptr().cast());
    assert_rejected("not page-locked");
    upload(locked);
    upload(locked.wrapping_byte_add(8));
    assert_rejected("");
    upload(locked.wrapping_byte_add(4));
    assert_rejected("reused before");
    bench.0.synchronize()?;
    upload(locked);
    assert_rejected("");
    Ok(())
}

#[test]
fn a_download_arrives_only_with_a_wait() -> Result<()> {
    let (bench, mut host) = (Bench::new()?, 0u8);
    let host = &raw mut host;
    unsafe { cuMemcpyDtoHAsync_v2(host.cast(), bench.allocate(1), 1, bench.stream()) };
    assert_eq!(unsafe { host.read() }, 0);
    bench.0.synchronize()?;
    assert_eq!(unsafe { host.read() }, 0xff);
    Ok(())
}

#[test]
fn products_need_sound_leading_dimensions_and_buffers() -> Result<()> {
    let (bench, mut handle) = (Bench::new()?, null_mut());
    let [a, b, c] = [(); 3].map(|()| bench.allocate(4 * 4 * 4) as *mut c_void);
    unsafe { blas::cublasCreate_v2(&mut handle) };
    let multiply = |a: *const c_void, lda, ldc| unsafe {
        let (plain, float) = (blas::cublasOperation_t::CUBLAS_OP_N, blas::cudaDataType::CUDA_R_32F);
        let (one, compute) =
            (std::ptr::from_ref(&1f32).cast(), blas::cublasComputeType_t::CUBLAS_COMPUTE_32F);
        let any = blas::cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT;
        blas::cublasGemmStridedBatchedEx(
            handle, plain, plain, 4, 4, 4, one, a, float, lda, 0, b, float, 4, 0, one, c, float,
            ldc, 0, 1, compute, any,
        );
    };
    multiply(a, 4, 4);
    assert_rejected("default stream");
    unsafe { blas::cublasSetStream_v2(handle, bench.stream().cast()) };
    let cases = [
        (a.cast_const(), 4, 4, ""),
        (a, 3, 4, "leading dimension of A"),
        (a, 4, 3, "leading dimension of C"),
        (a, 5, 4, "out of bounds"),
        (null(), 4, 4, "not device memory"),
    ];
    for (a, lda, ldc, words) in cases {
        multiply(a, lda, ldc);
        assert_rejected(words);
    }
    Gpu::get(1)?.bind()?;
    multiply(a, 4, 4);
    assert_rejected("device 1 is current, not 0");
    Ok(())
}

#[test]
fn a_capture_runs_nothing_and_takes_only_what_a_graph_can_hold() -> Result<()> {
    let (bench, thread_local) =
        (Bench::new()?, CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
    let (stream, old, mut host) = (bench.stream(), bench.allocate(8), [0u8; 8]);
    let capture = |body: &mut dyn FnMut()| unsafe {
        let mut graph = null_mut();
        cuStreamBeginCapture_v2(stream, thread_local).result().unwrap();
        body();
        cuStreamEndCapture(stream, &mut graph).result().map(|()| graph)
    };
    let to = host.as_mut_ptr().cast();
    let misuses: [(&mut dyn FnMut(), &str); 5] = [
        (&mut || _ = unsafe { cuStreamSynchronize(stream) }, "not permitted during a capture"),
        (
            &mut || _ = unsafe { cuMemcpyDtoHAsync_v2(to, old, 8, stream) },
            "not permitted during a capture",
        ),
        (
            &mut || _ = unsafe { blas::cublasCreate_v2(&mut null_mut()) },
            "not permitted during a capture",
        ),
        (&mut || _ = unsafe { cuMemFreeAsync(old, stream) }, "not the graph's"),
        (&mut || _ = bench.allocate(8), "does not free all its memory"),
    ];
    for (body, words) in misuses {
        assert!(capture(body).is_err());
        assert_rejected(words);
    }

    let graph = capture(&mut || _ = unsafe { cuMemsetD8Async(old, 7, 8, stream) }).unwrap();
    let read = || unsafe {
        cuMemcpyDtoHAsync_v2(to, old, 8, stream);
        cuStreamSynchronize(stream);
        to.cast::<u8>().read()
    };
    let (before, mut instance) = (read(), null_mut());
    unsafe {
        cuGraphInstantiateWithFlags(&mut instance, graph, 0);
        cuGraphLaunch(instance, stream);
    }
    assert_eq!((before, read()), (0xff, 7));
    assert_rejected("");
    Ok(())
}
