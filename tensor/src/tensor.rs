//! The tensor type, and how one is made.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use smallvec::SmallVec;

use crate::storage::Storage;
use crate::{DType, Device, Element, Result, ensure, usage};

/// Sizes or strides, one for each dim.
pub(crate) type Dims = SmallVec<[usize; INLINE_DIMS]>;
const INLINE_DIMS: usize = 4;

/// [`Dims::from_slice`], without its call to `memcpy`, which would be a tenth of a small operator.
#[inline]
pub(crate) fn dims(values: &[usize]) -> Dims {
    if values.len() > INLINE_DIMS {
        return Dims::from_slice(values);
    }
    Dims::from_buf_and_len(
        std::array::from_fn(|i| values.get(i).copied().unwrap_or(0)),
        values.len(),
    )
}

/// An array of numbers on one device.
///
/// A tensor is a value: clones and views share storage, yet no call changes what another tensor
/// sees. Any operand on [`Device::Meta`] makes the result shape-only too.
///
/// ```
/// # use shardwise_tensor::{DType, Tensor};
/// let x = Tensor::from_vec(vec![1f32, 2., 3., 4.], &[2, 2])?;
/// let y = x.matmul(&x.transpose(0, 1)?, DType::F32)?;
/// assert_eq!(y.to_vec::<f32>()?, [5., 11., 11., 25.]);
/// # Ok::<(), shardwise_tensor::Error>(())
/// ```
#[derive(Clone)]
pub struct Tensor {
    // Invariant: every index within `shape` lands inside `storage`.
    pub(crate) storage: Arc<Storage>,
    pub(crate) shape: Dims,
    /// In elements, as is `offset`.
    pub(crate) strides: Dims,
    pub(crate) offset: usize,
    pub(crate) dtype: DType,
}

impl Tensor {
    /// The most dims that a tensor may have.
    pub const MAX_DIMS: usize = 16;

    /// A tensor of arbitrary values that no tape hears of, such as a kernel's scratch.
    #[inline]
    pub(crate) fn allocate(shape: &[usize], dtype: DType, device: Device) -> Result<Self> {
        let storage = Storage::new(checked_numel(shape, dtype)? * dtype.size(), device)?;
        let (shape, strides) = (dims(shape), contiguous_strides(shape));
        Ok(Self { storage, shape, strides, offset: 0, dtype })
    }

    /// The size of each dim.
    #[inline]
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The number of dims.
    #[inline]
    pub fn ndim(&self) -> usize {
        self.shape.len()
    }

    /// The number of elements.
    #[inline]
    pub fn numel(&self) -> usize {
        self.shape.iter().product()
    }

    /// The bytes in the elements.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.numel() * self.dtype.size()
    }

    /// The type of the elements.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Where the elements are.
    #[inline]
    pub fn device(&self) -> Device {
        self.storage.device()
    }

    /// Whether this is a shape without values.
    #[inline]
    pub fn is_meta(&self) -> bool {
        self.device() == Device::Meta
    }

    /// Whether the elements lie in memory in row-major order, without gaps.
    #[inline]
    pub fn is_contiguous(&self) -> bool {
        let mut expected = 1;
        for (&size, &stride) in self.shape.iter().zip(self.strides.iter()).rev() {
            if size != 1 && stride != expected {
                return self.numel() == 0;
            }
            expected *= size;
        }
        true
    }

    /// The first element, in the device's address space.
    #[inline]
    pub(crate) fn ptr(&self) -> *mut u8 {
        self.storage.ptr().wrapping_add(self.offset * self.dtype.size())
    }

    /// Whether writing to the elements would change nothing else.
    #[inline]
    pub(crate) fn is_exclusive(&mut self) -> bool {
        let repeats = self.shape.iter().zip(&self.strides).any(|(&n, &step)| n > 1 && step == 0);
        !repeats && self.storage.is_alone()
    }

    /// The same values, in storage that tapes take for another. It is never written in place.
    pub(crate) fn alias(&self, note: Option<Arc<dyn Any + Send + Sync>>) -> Self {
        Self { storage: self.storage.alias(note), ..self.clone() }
    }

    /// The size of `dim`, which must exist.
    pub(crate) fn size(&self, dim: usize) -> Result<usize> {
        self.shape.get(dim).copied().ok_or_else(|| usage!("{self} has no dim {dim}"))
    }
}

/// The number of elements in `shape`, if tensors can have that shape.
#[inline]
pub(crate) fn checked_numel(shape: &[usize], dtype: DType) -> Result<usize> {
    ensure!(
        shape.len() <= Tensor::MAX_DIMS,
        "a tensor may have {} dims, not {}",
        Tensor::MAX_DIMS,
        shape.len()
    );
    // Empty dims count as 1, so that no product of some of the sizes can overflow either.
    let bytes = shape.iter().try_fold(dtype.size(), |bytes, &size| bytes.checked_mul(size.max(1)));
    ensure!(
        bytes.is_some_and(|bytes| isize::try_from(bytes).is_ok()),
        "{dtype}{shape:?} is too large: its bytes cannot be addressed"
    );
    Ok(shape.iter().product())
}

#[inline]
pub(crate) fn contiguous_strides(shape: &[usize]) -> Dims {
    let mut strides = dims(shape);
    let mut step = 1;
    for stride in strides.iter_mut().rev() {
        let size = std::mem::replace(stride, step);
        step *= size.max(1);
    }
    strides
}

/// Another library's `strides` as ours, unless one is negative. One that leads to no element becomes
/// that of a contiguous tensor. `shape` must have passed [`checked_numel`].
pub(crate) fn forward_strides<S: TryInto<usize>>(
    shape: &[usize],
    strides: impl IntoIterator<Item = S>,
) -> Option<Dims> {
    let mut own = contiguous_strides(shape);
    for ((own, stride), &size) in own.iter_mut().zip(strides).zip(shape) {
        if size > 1 && !shape.contains(&0) {
            *own = stride.try_into().ok()?;
        }
    }
    Some(own)
}

/// Shows dtype and shape, as in `f32[8, 16]`; with `{:#}`, the values instead, abridged if many.
impl fmt::Display for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fn values<T: Element + fmt::Display>(tensor: &Tensor) -> Result<String> {
            Ok(tensor.to_dtype(T::DTYPE)?.to_ndarray::<T>()?.to_string())
        }
        if !f.alternate() {
            return write!(f, "{}{:?}", self.dtype, self.shape());
        }
        let values = match self.dtype {
            _ if self.is_meta() => Ok("(shape only)".to_owned()),
            DType::Bool => values::<bool>(self),
            DType::F64 => values::<f64>(self),
            dtype if dtype.is_float() => values::<f32>(self),
            _ => values::<i64>(self),
        };
        f.write_str(&values.unwrap_or_else(|error| format!("({error})")))
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self} on {}", self.device())
    }
}
