//! A tensor's addresses and bytes.

use crate::context::UNCOUNTED;
use crate::{Device, Result, Tensor, ensure, tape};

/// The first element of a contiguous tensor, in its device's address space.
pub fn as_ptr(tensor: &Tensor) -> Result<*const u8> {
    ensure!(!tensor.is_meta(), "{tensor} is shape-only, so it has no address");
    ensure!(tensor.is_contiguous(), "{tensor} is not contiguous");
    Ok(tensor.ptr())
}

/// The first element, for writing. A tensor that is shared or has gaps is first replaced by a copy.
pub fn as_mut_ptr(tensor: &mut Tensor) -> Result<*mut u8> {
    tensor.make_exclusive()?;
    tensor.storage.retire_version();
    as_ptr(tensor).map(<*const u8>::cast_mut)
}

/// The bytes of a contiguous CPU tensor.
pub fn bytes(tensor: &Tensor) -> Result<&[u8]> {
    ensure!(tensor.device() == Device::Cpu, "{tensor:?} is not in host memory");
    tape::record_host_read(tensor);
    if tensor.numel() == 0 {
        return Ok(&[]);
    }
    // SAFETY: the elements are contiguous and initialised, and nobody writes while they are held.
    Ok(unsafe { std::slice::from_raw_parts(as_ptr(tensor)?, tensor.bytes()) })
}

/// The bytes of a CPU tensor, for writing, under the rule of [`as_mut_ptr`].
pub fn bytes_mut(tensor: &mut Tensor) -> Result<&mut [u8]> {
    ensure!(tensor.device() == Device::Cpu, "{tensor:?} is not in host memory");
    if tensor.numel() == 0 {
        return Ok(&mut []);
    }
    // SAFETY: the elements are contiguous and initialised, and only `tensor` holds them.
    Ok(unsafe { std::slice::from_raw_parts_mut(as_mut_ptr(tensor)?, tensor.bytes()) })
}

/// A checksum of the elements in row-major order, wherever they lie. No recording sees it.
pub fn checksum(tensor: &Tensor) -> Result<u32> {
    let _uncounted = UNCOUNTED.set(true);
    tape::unrecorded(|| Ok(crc32fast::hash(bytes(&tensor.to_device(Device::Cpu)?.contiguous()?)?)))
}

/// `tensor` with one index of each dim along which it is expanded.
pub fn unexpanded(tensor: &Tensor) -> Tensor {
    let mut few = tensor.clone();
    let dims = few.shape.iter_mut().zip(&tensor.strides);
    dims.filter(|(_, stride)| **stride == 0).for_each(|(size, _)| *size = (*size).min(1));
    few
}

/// `tensor` for another rank to read. It keeps the values but not their place in a
/// [`Memory`](crate::Memory), so that a rank's count doesn't depend on how late its peers are.
pub fn lend(tensor: &Tensor) -> Tensor {
    Tensor { storage: tensor.storage.uncounted(), ..tensor.clone() }
}

/// A number that a tensor shares with its views, and with no other while it lives.
pub fn storage_id(tensor: &Tensor) -> usize {
    std::sync::Arc::as_ptr(tensor.storage.owner()).addr()
}
