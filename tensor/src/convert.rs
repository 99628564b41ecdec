//! Values into and out of tensors, and between devices.

use std::borrow::Cow;

use ndarray::{Array, ArrayD, ArrayRef, ArrayViewD, Dimension, ShapeBuilder};

use crate::storage::Storage;
use crate::tensor::{checked_numel, forward_strides};
use crate::view::View;
use crate::{DType, Device, Element, Error, Kernel, Result, Tensor, ensure, raw, tape, usage};

impl Tensor {
    /// A CPU tensor of `values`, in row-major order. It takes over their memory.
    pub fn from_vec<T: Element>(values: Vec<T>, shape: &[usize]) -> Result<Self> {
        check_count(&values, shape)?;
        Ok(Self::taking_over(values, &View::contiguous(shape, T::DTYPE)))
    }

    fn taking_over<T: Element>(values: Vec<T>, view: &View) -> Self {
        let all = View::contiguous(&[values.len()], T::DTYPE).of(Storage::given(values));
        // To a tape, this is new storage that the host has written.
        tape::record_new(&all);
        all.storage.retire_version();
        view.of(all.storage)
    }

    /// A CPU tensor with a copy of `values`, in row-major order.
    pub fn from_slice<T: Element>(values: &[T], shape: &[usize]) -> Result<Self> {
        check_count(values, shape)?;
        Self::from_bytes(T::DTYPE, shape, |bytes| {
            bytes.copy_from_slice(bytemuck::cast_slice(values));
            Ok(())
        })
    }

    /// A CPU tensor whose storage `fill` overwrites, all of it, in row-major and native byte order.
    pub fn from_bytes(
        dtype: DType,
        shape: &[usize],
        fill: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<Self> {
        let mut tensor = Self::empty(shape, dtype, Device::Cpu)?;
        fill(raw::bytes_mut(&mut tensor)?)?;
        Ok(tensor)
    }

    /// A CPU tensor with a copy of `array`. `Tensor::try_from` takes an owned one over instead.
    pub fn from_ndarray<T: Element, D: Dimension>(array: &ArrayRef<T, D>) -> Result<Self> {
        Self::from_bytes(T::DTYPE, array.shape(), |bytes| {
            for (slot, value) in bytes.chunks_exact_mut(size_of::<T>()).zip(array.iter()) {
                slot.copy_from_slice(bytemuck::bytes_of(value));
            }
            Ok(())
        })
    }

    /// The values in row-major order. `T` must be the tensor's dtype.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        ensure!(self.dtype == T::DTYPE, "cannot read {self} as {}: cast it first", T::DTYPE);
        let host = self.on_host()?;
        Ok(raw::bytes(&host)?.chunks_exact(size_of::<T>()).map(T::from_bytes).collect())
    }

    /// The values as an array of the same shape. `T` must be the tensor's dtype.
    pub fn to_ndarray<T: Element>(&self) -> Result<ArrayD<T>> {
        ArrayD::from_shape_vec(self.shape(), self.to_vec()?).map_err(|e| usage!("{self}: {e}"))
    }

    /// Lends the values of a CPU tensor where they lie, whatever its strides. `T` must be its dtype.
    ///
    /// ```
    /// # use shardwise_tensor::Tensor;
    /// let values = vec![1_f32, 2., 3., 4.];
    /// let start = values.as_ptr();
    /// let x = Tensor::from_vec(values, &[2, 2])?.transpose(0, 1)?;
    /// let view = x.as_ndarray::<f32>()?;
    /// assert_eq!((view.as_ptr(), view[[0, 1]]), (start, 3.));
    /// # Ok::<(), shardwise_tensor::Error>(())
    /// ```
    pub fn as_ndarray<T: Element>(&self) -> Result<ArrayViewD<'_, T>> {
        tape::record_host_read(self);
        self.elements()
    }

    /// [`as_ndarray`](Self::as_ndarray) that no tape hears of.
    pub(crate) fn elements<T: Element>(&self) -> Result<ArrayViewD<'_, T>> {
        ensure!(self.dtype == T::DTYPE, "cannot read {self} as {}: cast it first", T::DTYPE);
        ensure!(self.device() == Device::Cpu, "{self:?} is not in host memory");
        if self.numel() == 0 {
            return ArrayViewD::from_shape(self.shape(), &[]).map_err(|e| usage!("{self}: {e}"));
        }
        let shape = || self.shape().strides(&self.strides);
        if self.dtype == DType::Bool {
            // SAFETY: as below, and any byte is a `u8`.
            let bytes = unsafe { ArrayViewD::from_shape_ptr(shape(), self.ptr()) };
            ensure!(
                bytes.iter().all(|&byte| byte <= 1),
                "{self} has bytes other than 0 and 1, which Rust's bool cannot hold: compare it with false first"
            );
        }
        // SAFETY: the elements lie in the storage, aligned and valid, and nothing writes to storage
        // that a borrowed tensor holds.
        Ok(unsafe { ArrayViewD::from_shape_ptr(shape(), self.ptr().cast()) })
    }

    /// The values' bytes in row-major order, borrowed if they lie so in host memory.
    pub fn to_bytes(&self) -> Result<Cow<'_, [u8]>> {
        if self.device() == Device::Cpu && self.is_contiguous() {
            return raw::bytes(self).map(Cow::Borrowed);
        }
        Ok(Cow::Owned(raw::bytes(&self.on_host()?)?.to_vec()))
    }

    fn on_host(&self) -> Result<Self> {
        self.to_device(Device::Cpu)?.contiguous()
    }

    /// The same values on `device`. A shape-only tensor has none to move.
    pub fn to_device(&self, device: Device) -> Result<Self> {
        if device == self.device() {
            return Ok(self.clone());
        }
        ensure!(
            !self.is_meta(),
            "cannot read {self}: it is shape-only, as values are on the meta device and the fake backend"
        );
        let out = Self::empty(self.shape(), self.dtype, device)?;
        if out.is_meta() {
            return Ok(out);
        }
        out.computed(Kernel::Transfer, &[&*self.dense()?])
    }
}

fn check_count<T: Element>(values: &[T], shape: &[usize]) -> Result<()> {
    let numel = checked_numel(shape, T::DTYPE)?;
    ensure!(values.len() == numel, "shape {shape:?} needs {numel} values, not {}", values.len());
    Ok(())
}

/// Takes over the array's memory, with its strides. One that runs backwards along a dim is copied.
impl<T: Element, D: Dimension> TryFrom<Array<T, D>> for Tensor {
    type Error = Error;

    fn try_from(array: Array<T, D>) -> Result<Self> {
        checked_numel(array.shape(), T::DTYPE)?;
        let Some(strides) = forward_strides(array.shape(), array.strides().iter().copied()) else {
            return Self::from_ndarray(&array);
        };
        let shape = array.shape().into();
        let (values, offset) = array.into_raw_vec_and_offset();
        let view = View { shape, strides, offset: offset.unwrap_or(0), dtype: T::DTYPE };
        Ok(Self::taking_over(values, &view))
    }
}

impl<T: Element> TryFrom<&Tensor> for ArrayD<T> {
    type Error = Error;

    fn try_from(tensor: &Tensor) -> Result<Self> {
        tensor.to_ndarray()
    }
}
