//! The stand-in for NCCL rejects each misuse that it claims to, so tests that pass on it show something.
#![expect(
    clippy::undocumented_unsafe_blocks,
    reason = "wrong on purpose; the stand-in checks first"
)]

use std::ffi::{CStr, c_int, c_void};
use std::thread;

use shardwise_tensor::seam::raw::{Gpu, Library, Stream, as_ptr};
use shardwise_tensor::{DType, Device, Result, Tensor};

use crate::alone;

const INVALID_USAGE: c_int = 5;
const IN_PROGRESS: c_int = 7;

#[derive(Clone, Copy)]
#[repr(C)]
struct Id([u8; 128]);

/// Calls a function whose parameters have the types of these arguments.
macro_rules! call {
    ($name:ident($($argument:expr => $type:ty),*) $(-> $result:ty)?) => {{
        let nccl = Library::nccl().unwrap();
        let function = unsafe { nccl.function::<extern "C" fn($($type),*) $(-> $result)?>(stringify!($name)) };
        function.unwrap()($($argument),*)
    }};
}

/// One member of a communicator of two, on a thread that survives misuse.
struct Member {
    gpu: &'static Gpu,
    stream: Stream,
    handle: usize,
    buffer: Tensor,
}

impl Member {
    fn pair() -> Result<[Self; 2]> {
        call!(standinTolerateMisuse());
        let mut id = Id([0; 128]);
        call!(ncclGetUniqueId(&mut id => &mut Id) -> c_int);
        let member = |index: usize| {
            let (gpu, mut handle) = (Gpu::get(index)?, 0);
            gpu.admit(1 - index)?;
            let buffer = Tensor::zeros(&[4], DType::F32, Device::Cuda(index))?;
            gpu.stream().synchronize()?;
            let config = &[24, 0, 0xcafe_beef, 21_400, 0, 0];
            call!(ncclCommInitRankConfig(
                &mut handle => &mut usize, 2 => c_int, id => Id, index as c_int => c_int, config => &[u32; 6]
            ) -> c_int);
            Result::<_>::Ok(Self { gpu, stream: gpu.new_stream()?, handle, buffer })
        };
        let pair = [member(0)?, member(1)?];
        assert_eq!(pair.each_ref().map(Self::poll), [0, 0]);
        Ok(pair)
    }

    fn poll(&self) -> c_int {
        let mut status = IN_PROGRESS;
        while status == IN_PROGRESS {
            call!(ncclCommGetAsyncError(self.handle => usize, &mut status => &mut c_int) -> c_int);
        }
        status
    }

    fn sum_at(&self, buffer: *const u8, count: usize) {
        call!(ncclAllReduce(
            buffer => *const u8, buffer => *const u8, count => usize, 7 => c_int, 0 => c_int,
            self.handle => usize, self.stream.as_ptr() => *mut c_void
        ) -> c_int);
    }

    fn sum(&self, count: usize) -> Result<()> {
        self.gpu.bind()?;
        as_ptr(&self.buffer).map(|buffer| self.sum_at(buffer, count))
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        call!(ncclCommAbort(self.handle => usize) -> c_int);
    }
}

/// Asserts that the last misuse on this thread has `words`, or with `""`, that there was none.
#[track_caller]
fn assert_rejected(words: &str) {
    let mut text = [0u8; 512];
    call!(standinTakeMisuse(text.as_mut_ptr() => *mut u8, 512 => usize));
    let text = CStr::from_bytes_until_nul(&text).unwrap().to_string_lossy();
    assert!(text.contains(words) && text.is_empty() == words.is_empty(), "the misuse was {text:?}");
}

#[test]
#[ignore = "needs tests/gpu/stand-in"]
fn calls_need_live_buffers_of_the_current_device_and_a_ready_communicator() {
    let test = || -> Result<()> {
        let [first, second] = Member::pair()?;
        first.sum_at(as_ptr(&first.buffer)?, 4);
        assert_rejected("device 1 is current, not 0");
        first.sum(5)?;
        assert_rejected("out of bounds");
        let freed = as_ptr(&Tensor::empty(&[4], DType::F32, Device::Cuda(0))?)?;
        for (buffer, words) in [
            (freed, "was freed"),
            ([0u8; 16].as_ptr(), "not device memory"),
            (as_ptr(&second.buffer)?, "is on device 1, not 0"),
        ] {
            first.sum_at(buffer, 4);
            assert_rejected(words);
        }
        first.sum(4)?;
        assert_rejected("");
        first.sum(4)?;
        assert_rejected("still in progress");
        Ok(())
    };
    alone(&[], || test().unwrap());
}

#[test]
#[ignore = "needs tests/gpu/stand-in"]
fn counts_that_differ_are_an_error_and_never_finish() {
    let test = || -> Result<()> {
        let [first, second] = Member::pair()?;
        first.sum(4).and(second.sum(3))?;
        first.poll();
        while second.poll() != INVALID_USAGE {}
        assert!(!second.stream.record()?.is_done()?);
        Ok(())
    };
    alone(&[], || test().unwrap());
}

#[test]
#[ignore = "needs tests/gpu/stand-in"]
fn the_work_of_one_device_needs_one_order() {
    let test = || -> Result<()> {
        let ([first, _], [other, _]) = (&Member::pair()?, &Member::pair()?);
        first.sum(4).map(|()| first.poll())?;
        assert_rejected("");
        other.sum(4).map(|()| other.poll())?;
        assert_rejected("not in one order");
        Ok(())
    };
    alone(&[], || test().unwrap());
}

#[test]
#[ignore = "needs tests/gpu/stand-in"]
fn a_load_behind_a_collective_is_rejected_and_holds_up_the_other_devices() {
    let test = || -> Result<()> {
        let [first, second] = Member::pair()?;
        first.sum(4).map(|()| first.poll())?;
        second.sum(4)?;
        let (gpu, handle) = (first.gpu, second.handle);
        let loader = thread::spawn(move || {
            call!(standinTolerateMisuse());
            gpu.bind().unwrap();
            call!(cuMemHostAlloc(&mut 0 => &mut usize, 1 => usize, 0 => u32) -> c_int);
            assert_rejected("behind an unfinished collective");
        });
        while !call!(standinIsLocked(1 => c_int) -> bool) {
            thread::yield_now();
        }
        let mut status = 0;
        for _ in 0..10 {
            call!(ncclCommGetAsyncError(handle => usize, &mut status => &mut c_int) -> c_int);
        }
        assert!(status == IN_PROGRESS && !loader.is_finished());
        call!(ncclCommAbort(first.handle => usize) -> c_int);
        loader.join().unwrap();
        Ok(())
    };
    alone(&[("STANDIN_LOCK", "process")], || test().unwrap());
}
