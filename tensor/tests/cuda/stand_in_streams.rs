//! The order of our stream and another library's. The stand-in reports any use of memory that no
//! event has ordered after the last conflicting one.

use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::{self, Sender, TryRecvError};

use cudarc::driver::sys::*;
use shardwise_tensor::seam::raw::{self, Gpu, Stream};
use shardwise_tensor::{DType, Device, RawParts, Result, Tensor, Unary};

use crate::stand_in::assert_rejected;

/// No other test uses this GPU, so the host has seen none of its work finished behind these tests' backs.
const ORDINAL: usize = 5;
const BYTES: usize = 16;

fn function<T: Copy>(name: &str) -> T {
    // SAFETY: each caller names the function's signature.
    unsafe { *culib().get::<T>(name).expect("not on the stand-in") }
}

/// Another library, which works on one stream.
struct Library {
    stream: CUstream,
    /// The stream, as DLPack numbers it.
    number: Option<isize>,
}

impl Library {
    /// One on `own`, and one on each default stream.
    fn all(own: &Stream) -> [Self; 4] {
        function::<extern "C" fn()>("standinTolerateMisuse")();
        let default = function::<extern "C" fn(usize) -> CUstream>("standinDefaultStream");
        [
            Self { stream: own.as_ptr().cast(), number: Some(own.as_ptr() as isize) },
            Self { stream: default(1), number: None },
            Self { stream: default(1), number: Some(1) },
            Self { stream: default(2), number: Some(2) },
        ]
    }

    /// Queues the making of a buffer whose bytes are all 1. It is never freed.
    fn ones(&self) -> CUdeviceptr {
        let mut address = 0;
        // SAFETY: the stream is alive, and the buffer has that many bytes.
        unsafe {
            cuMemAllocAsync(&mut address, BYTES, self.stream).result().unwrap();
            cuMemsetD8Async(address, 1, BYTES, self.stream).result().unwrap();
        }
        address
    }

    /// Queues a read of `x`.
    fn read(&self, x: &Tensor) -> Result<()> {
        // SAFETY: both have that many bytes.
        unsafe { cuMemcpyDtoDAsync_v2(self.ones(), raw::as_ptr(x)? as u64, BYTES, self.stream) };
        Ok(())
    }
}

fn wrap(address: CUdeviceptr, stream: Option<isize>, owner: impl Send + 'static) -> Result<Tensor> {
    let parts = RawParts::new(address as *const u8, DType::U8, &[BYTES]);
    // SAFETY: the buffer is never freed or written again, and its stream is alive.
    unsafe { Tensor::from_raw_parts(parts.device(Device::Cuda(ORDINAL)).stream(stream), owner) }
}

#[test]
fn streams_are_ordered_both_ways_unless_that_is_declined() -> Result<()> {
    let (gpu, device) = (Gpu::get(ORDINAL)?, Device::Cuda(ORDINAL));
    let (own, waits) = (gpu.new_stream()?, function::<extern "C" fn() -> u64>("standinHostWaits"));
    let zeros = || Tensor::zeros(&[BYTES], DType::U8, device);
    zeros()?.unary(Unary::Abs)?;
    for library in Library::all(&own) {
        for (stream, misuse) in [(library.number, ""), (Some(-1), "races")] {
            let before = waits();
            let theirs = wrap(library.ones(), stream, ())?;
            let mut copy = zeros()?;
            copy.write(&[0], &theirs)?;
            assert_rejected(misuse);

            // SAFETY: the library only reads, and its stream outlives the loan.
            let loan = unsafe { copy.to_dlpack(stream)? };
            library.read(&copy)?;
            assert_rejected(misuse);
            // From here on, our stream may overwrite what the library has yet to read.
            drop(loan);
            copy.write(&[0], &zeros()?)?;
            assert_rejected(misuse);
            assert_eq!(waits(), before);
            own.synchronize()?;
            gpu.stream().synchronize()?;
        }
    }

    // A deleter may run on a thread with another default stream, and leaves its device as it was.
    let ([.., library], x) = (Library::all(&own), zeros()?);
    // SAFETY: as above.
    let loan = unsafe { x.to_dlpack(library.number)? };
    library.read(&x)?;
    drop(x);
    let delete = move || {
        let mut current = std::ptr::null_mut();
        drop(loan);
        // SAFETY: the driver is loaded.
        unsafe { cuCtxGetCurrent(&mut current) };
        assert!(current.is_null());
    };
    std::thread::spawn(delete).join().unwrap();
    Ok(())
}

/// Says when it is dropped.
struct Owner(Sender<()>);

impl Drop for Owner {
    fn drop(&mut self) {
        self.0.send(()).unwrap();
    }
}

#[test]
fn an_owner_outlives_the_queued_work_and_nobody_waits_for_that() -> Result<()> {
    // A stalled stream would hold up the loads of other tests, and those would hold up this one.
    if std::env::var_os("SHARDWISE_TEST_ALONE").is_none() {
        let name = std::thread::current().name().unwrap().to_owned();
        let mut alone = Command::new(std::env::current_exe().unwrap());
        let run = alone.args(["--exact", &name]).env("SHARDWISE_TEST_ALONE", "1").output().unwrap();
        assert!(String::from_utf8_lossy(&run.stdout).contains("ok. 1 passed"), "{run:?}");
        return Ok(());
    }
    static IS_OPEN: AtomicBool = AtomicBool::new(false);
    let (gpu, (dropped, drops)) = (Gpu::get(ORDINAL)?, mpsc::channel());
    let own = gpu.new_stream()?;
    let [library, ..] = Library::all(&own);
    let x = wrap(library.ones(), library.number, Owner(dropped))?;
    x.unary(Unary::Abs)?;

    let stall = function::<extern "C" fn(CUstream, &AtomicBool)>("standinStall");
    stall(gpu.stream().as_ptr().cast(), &IS_OPEN);
    let y = x.unary(Unary::Abs)?;
    drop(x);
    assert_eq!(drops.try_recv(), Err(TryRecvError::Empty));
    IS_OPEN.store(true, SeqCst);
    assert_eq!(drops.iter().count(), 1);
    assert_eq!(y.to_vec::<u8>()?, [1; BYTES]);
    assert_rejected("");
    Ok(())
}
