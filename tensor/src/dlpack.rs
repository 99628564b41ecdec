//! DLPack 1.x, by which libraries share a tensor without a copy.

use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::ptr::{NonNull, null_mut};
use std::slice;

use crate::foreign::ForeignStream;
use crate::tensor::{Dims, checked_numel, forward_strides};
use crate::{Call, DType, Device, RawParts, Result, Tensor, ensure, tape, usage};

/// Major and minor. Later minor versions only add devices, dtypes and flags.
const VERSION: [u32; 2] = [1, 0];
const READ_ONLY: u64 = 1;

const CPU: i32 = 1;
const CUDA: i32 = 2;
/// Page-locked host memory.
const CUDA_HOST: i32 = 3;

/// `DLManagedTensorVersioned`.
#[repr(C)]
struct Managed {
    version: [u32; 2],
    context: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Managed)>,
    flags: u64,
    tensor: Described,
}

/// `DLTensor`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Described {
    data: *mut c_void,
    /// Its kind, and its number.
    device: [i32; 2],
    ndim: i32,
    dtype: DataType,
    shape: *mut i64,
    strides: *mut i64,
    byte_offset: u64,
}

/// `DLDataType`.
#[repr(C)]
#[derive(Clone, Copy, PartialEq)]
struct DataType {
    code: u8,
    bits: u8,
    lanes: u16,
}

impl DataType {
    fn of(dtype: DType) -> Self {
        let code = match dtype {
            DType::I64 | DType::I32 => 0,
            DType::U32 | DType::U8 => 1,
            DType::F64 | DType::F32 | DType::F16 => 2,
            DType::BF16 => 4,
            DType::Bool => 6,
        };
        Self { code, bits: 8 * dtype.size() as u8, lanes: 1 }
    }

    fn ours(self) -> Result<DType> {
        let Self { code, bits, lanes } = self;
        DType::ALL.iter().copied().find(|&dtype| Self::of(dtype) == self).ok_or_else(|| {
            usage!("DLPack's dtype with code {code}, {bits} bits and {lanes} lanes is unsupported: cast the tensor first")
        })
    }
}

/// A tensor on its way between two libraries: a `DLManagedTensorVersioned`, whose deleter is called
/// when this is dropped.
#[derive(Debug)]
pub struct DlPack(NonNull<Managed>);

// SAFETY: the structure is only read, and a deleter must be fit for any thread.
unsafe impl Send for DlPack {}

impl DlPack {
    /// Takes over a `DLManagedTensorVersioned*`, as a Python capsule named `dltensor_versioned` holds.
    ///
    /// # Safety
    /// Unless it is null, it must be valid, with a deleter that any thread may call and nothing else
    /// will.
    pub unsafe fn from_raw(managed: *mut c_void) -> Result<Self> {
        NonNull::new(managed.cast()).map(Self).ok_or_else(|| usage!("the DLPack tensor is null"))
    }

    /// The `DLManagedTensorVersioned*`. Whoever gets it must call its deleter, once.
    #[must_use = "the tensor leaks unless its deleter is called"]
    pub fn into_raw(self) -> *mut c_void {
        ManuallyDrop::new(self).0.as_ptr().cast()
    }

    fn described(&self) -> Result<Described> {
        // SAFETY: the version lies first in every one.
        let [major, minor] = unsafe { (*self.0.as_ptr()).version };
        ensure!(
            major == VERSION[0],
            "the tensor is of DLPack {major}.{minor}, not {}.x",
            VERSION[0]
        );
        // SAFETY: that version has this layout.
        Ok(unsafe { (*self.0.as_ptr()).tensor })
    }
}

impl Drop for DlPack {
    fn drop(&mut self) {
        // SAFETY: the deleter lies here in every version, and this is its one call.
        unsafe {
            if let Some(delete) = (*self.0.as_ptr()).deleter {
                delete(self.0.as_ptr());
            }
        }
    }
}

/// What lives until a consumer calls the deleter.
#[repr(C)]
struct Loan {
    /// First, so that its address is the loan's.
    managed: Managed,
    sizes_and_strides: Vec<i64>,
    /// As one more holder of the storage, it has any update in place go to a copy.
    tensor: Tensor,
    consumer: Option<ForeignStream>,
}

unsafe extern "C" fn end_loan(managed: *mut Managed) {
    // SAFETY: `to_dlpack` made this box, and a deleter is called once.
    let loan = unsafe { Box::from_raw(managed.cast::<Loan>()) };
    if let Some(consumer) = loan.consumer {
        // The consumer's queued work may have yet to read what our stream will now free or overwrite.
        // A GPU that fails here runs nothing more, and its next call reports why.
        // SAFETY: the caller of `to_dlpack` promised that the stream lives until now.
        let _ = unsafe { consumer.for_any_thread().goes_first() };
    }
}

impl Tensor {
    /// Lends this tensor to another library, read-only and without a copy. Its values stay as they are
    /// until that library calls the deleter.
    ///
    /// `stream` is the one on which that library will use it, as in Python's `__dlpack__`. It waits for
    /// the values, and their memory is not reused before the work that it has when the deleter is called.
    ///
    /// | `stream` | on a GPU | on the CPU |
    /// |---|---|---|
    /// | `None` | the legacy default stream | the only choice |
    /// | 1, 2 | the legacy and the per-thread default stream | |
    /// | above 2 | a `CUstream` | |
    /// | -1 | nothing waits, either way | |
    ///
    /// # Safety
    /// The consumer must not write to the memory. A `CUstream` must be of the tensor's GPU, and alive
    /// until the deleter has been called.
    #[track_caller]
    pub unsafe fn to_dlpack(&self, stream: Option<isize>) -> Result<DlPack> {
        let _call = Call::enter("to_dlpack");
        let consumer = ForeignStream::on(self.device(), stream)?;
        tape::spoil("it lent a tensor to another library");
        tape::record_host_read(self);
        #[cfg(feature = "cuda")]
        if self.device() != Device::Cpu {
            self.storage.wait_until_checked()?;
        }
        if let Some(consumer) = consumer {
            // SAFETY: the caller vouches for the stream.
            unsafe { consumer.goes_second()? };
        }
        let mut sizes_and_strides =
            Vec::from_iter(self.shape.iter().chain(&self.strides).map(|&n| n as i64));
        let shape = sizes_and_strides.as_mut_ptr();
        let tensor = Described {
            // As other producers do, since some consumers ignore an offset.
            data: if self.numel() == 0 { null_mut() } else { self.ptr().cast() },
            device: match self.device() {
                Device::Cuda(ordinal) => [CUDA, ordinal as i32],
                _ => [CPU, 0],
            },
            ndim: self.ndim() as i32,
            dtype: DataType::of(self.dtype),
            shape,
            strides: shape.wrapping_add(self.ndim()),
            byte_offset: 0,
        };
        let managed = Managed {
            version: VERSION,
            context: null_mut(),
            deleter: Some(end_loan),
            flags: READ_ONLY,
            tensor,
        };
        let loan = Box::new(Loan { managed, sizes_and_strides, tensor: self.clone(), consumer });
        Ok(DlPack(NonNull::from(Box::leak(loan)).cast()))
    }

    /// Another library's tensor, without a copy, as from [`from_raw_parts`](Self::from_raw_parts). Its
    /// deleter is called once nothing needs the memory, or at once if this fails.
    ///
    /// `stream` is the one whose work so far makes the values, [numbered](Self::to_dlpack) as in
    /// Python. That is the producer's own, or the one that its `__dlpack__` was given.
    ///
    /// # Safety
    /// As for [`from_raw_parts`](Self::from_raw_parts).
    #[track_caller]
    pub unsafe fn from_dlpack(pack: DlPack, stream: Option<isize>) -> Result<Self> {
        let _call = Call::enter("from_dlpack");
        let Described { data, device, ndim, dtype, shape, strides, byte_offset } =
            pack.described()?;
        let device = match device {
            [CPU | CUDA_HOST, _] => Device::Cpu,
            [CUDA, ordinal] if ordinal >= 0 => Device::Cuda(ordinal as usize),
            [kind, number] => {
                return Err(usage!(
                    "DLPack's device {number} of type {kind} is unsupported: move the tensor to the CPU or to CUDA"
                ));
            }
        };
        ensure!(
            (0..=Self::MAX_DIMS as i32).contains(&ndim),
            "a tensor may have {} dims, not {ndim}",
            Self::MAX_DIMS
        );
        let list = |first: *mut i64| match ndim {
            0 => Some(&[][..]),
            // SAFETY: a list that is there has a number for each dim, and lives as long as `pack`.
            _ => (!first.is_null()).then(|| unsafe { slice::from_raw_parts(first, ndim as usize) }),
        };
        let (dtype, sizes) =
            (dtype.ours()?, list(shape).ok_or_else(|| usage!("the DLPack tensor has no shape"))?);
        let shape = sizes.iter().map(|&size| size.try_into().ok()).collect::<Option<Dims>>();
        let shape = shape.ok_or_else(|| usage!("the shape {sizes:?} has a negative size"))?;
        checked_numel(&shape, dtype)?;
        // Without any strides, it is contiguous.
        let given = list(strides).unwrap_or_default();
        let strides = forward_strides(&shape, given.iter().copied()).ok_or_else(|| {
            usage!("the strides {given:?} run backwards: make the tensor contiguous first")
        })?;
        let first =
            if data.is_null() { data } else { data.wrapping_byte_add(byte_offset as usize) };
        let parts =
            RawParts::new(first, dtype, &shape).strides(&strides).device(device).stream(stream);
        // SAFETY: the memory lives until the deleter is called, and the caller promises the rest.
        unsafe { Self::from_raw_parts(parts, pack) }
    }
}
