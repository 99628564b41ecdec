//! Operators that are strided copies.

use super::device_of;
use crate::view::same_but_for;
use crate::{DType, Device, Kernel, Result, Tensor, dispatch, ensure, tape, usage};

impl Tensor {
    /// The values in another dtype. Floats round to nearest, and truncate to become integers;
    /// integers wrap; anything but zero is true.
    pub fn to_dtype(&self, dtype: DType) -> Result<Self> {
        if dtype == self.dtype { Ok(self.clone()) } else { self.copied(dtype) }
    }

    /// A contiguous copy in new storage.
    pub(crate) fn copied(&self, dtype: DType) -> Result<Self> {
        Self::empty(self.shape(), dtype, self.device())?.computed(Kernel::Copy, &[self])
    }

    /// Copies `src` into the box whose first corner is `starts`.
    ///
    /// This happens in place when nothing else holds the storage, and otherwise on a copy. Writing a
    /// shape-only tensor makes this one shape-only.
    pub fn write(&mut self, starts: &[usize], src: &Tensor) -> Result<()> {
        self.expect_dtype_of(src, "write")?;
        let fits = |dim: usize| {
            starts[dim].checked_add(src.shape[dim]).is_some_and(|end| end <= self.shape[dim])
        };
        ensure!(
            starts.len() == self.ndim() && src.ndim() == self.ndim() && (0..self.ndim()).all(fits),
            "{src} does not fit in {self} at {starts:?}"
        );
        if !self.make_writable(&[src])? {
            return Ok(());
        }
        let window = |whole: &Self| {
            let mut window = whole.clone();
            window.shape.copy_from_slice(&src.shape);
            window.offset +=
                starts.iter().zip(&whole.strides).map(|(i, step)| i * step).sum::<usize>();
            Ok(window)
        };
        self.copy_into(window, src)
    }

    fn copy_into(
        &mut self,
        window: impl FnOnce(&Self) -> Result<Self>,
        src: &Tensor,
    ) -> Result<()> {
        self.through(window, |window| dispatch::run(Kernel::Copy, [window], &[src]))
    }

    /// Readies this tensor for a write of `operands` in place. Gives whether there is any to do.
    pub(super) fn make_writable(&mut self, operands: &[&Tensor]) -> Result<bool> {
        for operand in operands {
            if device_of(&[self, operand])? == Device::Meta && !self.is_meta() {
                *self = self.to_device(Device::Meta)?;
            }
        }
        let writes = operands.iter().all(|operand| operand.numel() > 0);
        if writes && !self.is_writable() {
            *self = self.copied(self.dtype)?;
        }
        Ok(writes)
    }

    /// Makes this tensor contiguous, and fit to be written in place, by a copy if need be.
    pub(crate) fn make_exclusive(&mut self) -> Result<()> {
        if !(self.is_contiguous() && self.is_writable()) {
            *self = self.copied(self.dtype)?;
        }
        Ok(())
    }

    fn is_writable(&mut self) -> bool {
        self.is_exclusive() && tape::allow_writes(self)
    }

    /// The tensors one after another along `dim`.
    pub fn cat(parts: &[&Tensor], dim: usize) -> Result<Self> {
        let first = *parts.first().ok_or_else(|| usage!("cat needs at least one tensor"))?;
        first.size(dim)?;
        let mut shape = first.shape.clone();
        for part in &parts[1..] {
            first.expect_dtype_of(part, "cat")?;
            ensure!(
                same_but_for(dim, &first.shape, &part.shape),
                "cannot join {first} and {part} along dim {dim}: their other dims differ"
            );
            shape[dim] = shape[dim].saturating_add(part.shape[dim]);
        }
        let (mut out, mut start) = (Self::empty(&shape, first.dtype, device_of(parts)?)?, 0);
        for part in parts.iter().filter(|part| part.numel() > 0) {
            out.copy_into(|out| out.narrow(dim, start, part.shape[dim]), part)?;
            start += part.shape[dim];
        }
        Ok(out)
    }
}

/// The elements of tensors of any shapes, one tensor after another, as a 1-D tensor.
pub fn pack(parts: &[&Tensor]) -> Result<Tensor> {
    let first = *parts.first().ok_or_else(|| usage!("pack needs at least one tensor"))?;
    parts.iter().try_for_each(|part| first.expect_dtype_of(part, "pack"))?;
    let total = parts.iter().map(|part| part.numel()).fold(0, usize::saturating_add);
    let (mut out, mut start) = (Tensor::empty(&[total], first.dtype, device_of(parts)?)?, 0);
    for part in parts.iter().filter(|part| part.numel() > 0) {
        out.copy_into(|out| out.narrow(0, start, part.numel())?.reshape(part.shape()), part)?;
        start += part.numel();
    }
    Ok(out)
}
