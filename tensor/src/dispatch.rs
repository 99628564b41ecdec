//! The one way to a kernel.

use crate::kernel::{Kernel, Kernels};
use crate::{Device, Result, Tensor, context, contract, ensure, meter, tape};

/// Makes one kernel call. Every operator comes through here.
///
/// Nothing runs if what it would write is shape-only or empty, yet the call still notices an
/// abort, counts its FLOPs and is recorded.
#[inline]
pub(crate) fn run<const N: usize>(
    kernel: Kernel,
    mut writes: [&mut Tensor; N],
    reads: &[&Tensor],
) -> Result<()> {
    let is_exclusive = writes.iter_mut().all(|out| out.is_exclusive());
    call(&kernel, &writes.map(|out| &*out), is_exclusive, reads)
}

/// [`run`] for any number of results.
pub(crate) fn run_all(
    kernel: &Kernel,
    mut writes: Vec<&mut Tensor>,
    reads: &[&Tensor],
) -> Result<()> {
    let is_exclusive = writes.iter_mut().all(|out| out.is_exclusive());
    call(kernel, &writes.into_iter().map(|out| &*out).collect::<Vec<_>>(), is_exclusive, reads)
}

/// `is_exclusive` says that the caller borrows `writes` mutably, and nothing else sees them.
fn call(kernel: &Kernel, writes: &[&Tensor], is_exclusive: bool, reads: &[&Tensor]) -> Result<()> {
    context::check()?;
    context::add_flops(kernel.flops(reads));
    // What a kernel does for itself is no part of a recording.
    let _unrecorded = tape::record_kernel(kernel, writes, reads);

    let Some(kernels) = prepare(kernel, writes, is_exclusive, reads)? else {
        if writes.iter().any(|out| out.numel() > 0) {
            meter::note(kernel, writes, reads);
        }
        return Ok(());
    };
    context::add_kernel_calls(1);
    // SAFETY: both of its conditions have just been checked.
    unsafe { kernels.run(kernel, writes, reads) }
}

/// Checks a call, and gives what is to run it, unless there is nothing to do.
#[inline(always)]
pub(crate) fn prepare(
    kernel: &Kernel,
    writes: &[&Tensor],
    is_exclusive: bool,
    reads: &[&Tensor],
) -> Result<Option<&'static dyn Kernels>> {
    // Ids must be in range even for a table that has no entries.
    let is_empty = match (kernel, reads) {
        (Kernel::Scatter { .. } | Kernel::ScatterAdd { .. }, [ids, ..]) => ids.numel() == 0,
        _ => writes.iter().all(|out| out.numel() == 0),
    };
    if is_empty || writes[0].is_meta() {
        return Ok(None);
    }
    ensure!(
        is_exclusive && contract::holds(kernel, writes, reads),
        "the kernel {kernel:?} cannot write {writes:?} from {reads:?}"
    );
    let device = match (writes[0].device(), reads) {
        (Device::Cpu, [source]) => source.device(),
        (device, _) => device,
    };
    kernels_of(device).map(Some)
}

#[inline]
fn kernels_of(device: Device) -> Result<&'static dyn Kernels> {
    match device {
        Device::Cpu => Ok(&crate::cpu::Cpu),
        #[cfg(feature = "cuda")]
        Device::Cuda(ordinal) => Ok(crate::cuda::Gpu::get(ordinal)?),
        _ => Err(device.unavailable()),
    }
}
