//! Values into and out of tensors, and between devices.

use std::borrow::Cow;

use ndarray::{Array, ArrayD, ArrayRef, Dimension};

use crate::tensor::checked_numel;
use crate::{DType, Device, Element, Error, Kernel, Result, Tensor, ensure, raw, usage};

impl Tensor {
    /// A CPU tensor of `values`, in row-major order.
    pub fn from_vec<T: Element>(values: Vec<T>, shape: &[usize]) -> Result<Self> {
        Self::from_slice(&values, shape)
    }

    /// A CPU tensor of `values`, in row-major order.
    pub fn from_slice<T: Element>(values: &[T], shape: &[usize]) -> Result<Self> {
        let numel = checked_numel(shape, T::DTYPE)?;
        ensure!(
            values.len() == numel,
            "shape {shape:?} needs {numel} values, not {}",
            values.len()
        );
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

    /// A CPU tensor with the shape and values of `array`.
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

impl<T: Element, D: Dimension> TryFrom<Array<T, D>> for Tensor {
    type Error = Error;

    fn try_from(array: Array<T, D>) -> Result<Self> {
        Self::from_ndarray(&array)
    }
}

impl<T: Element> TryFrom<&Tensor> for ArrayD<T> {
    type Error = Error;

    fn try_from(tensor: &Tensor) -> Result<Self> {
        tensor.to_ndarray()
    }
}
