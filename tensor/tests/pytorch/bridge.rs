//! A few of a tensor's methods as C functions, which `round_trip.py` calls.

use std::ffi::c_void;
use std::sync::{Arc, LazyLock};

use shardwise_tensor::context::Rank;
use shardwise_tensor::{Binary, DlPack, Result, Tensor};

/// What the tensors that are computed here count against.
static RANK: LazyLock<Arc<Rank>> = LazyLock::new(Rank::new);

/// An error is printed, and is null to the caller.
fn boxed(make: impl FnOnce() -> Result<Tensor>) -> Option<Box<Tensor>> {
    RANK.context().enter(make).inspect_err(|error| eprintln!("{error}")).ok().map(Box::new)
}

/// # Safety
/// `managed` must be a `DLManagedTensorVersioned` in host memory, which this takes over.
#[unsafe(no_mangle)]
unsafe extern "C" fn take(managed: *mut c_void) -> Option<Box<Tensor>> {
    // SAFETY: as the caller promises.
    boxed(|| unsafe { Tensor::from_dlpack(DlPack::from_raw(managed)?, None) })
}

/// # Safety
/// The caller must not write to what it is lent.
#[unsafe(no_mangle)]
unsafe extern "C" fn lend(x: &Tensor) -> *mut c_void {
    // SAFETY: as the caller promises.
    unsafe { x.to_dlpack(None) }.map_or(std::ptr::null_mut(), DlPack::into_raw)
}

#[unsafe(no_mangle)]
extern "C" fn square(x: &Tensor) -> Option<Box<Tensor>> {
    boxed(|| x.binary(Binary::Mul, x))
}

/// Writes zeros over a vector, in place if the library takes that to be safe. Gives whether it worked.
#[unsafe(no_mangle)]
extern "C" fn clear(x: &mut Tensor) -> bool {
    Tensor::zeros(x.shape(), x.dtype(), x.device()).and_then(|zeros| x.write(&[0], &zeros)).is_ok()
}

#[unsafe(no_mangle)]
extern "C" fn release(_: Box<Tensor>) {}

#[unsafe(no_mangle)]
extern "C" fn live_bytes() -> usize {
    RANK.memory().live()
}
