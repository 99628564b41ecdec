//! Operators driven by a tensor of indices. An index of -1 means "not here".

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use super::device_of;
use crate::kernel::Locate;
use crate::tensor::Dims;
use crate::view::same_but_for;
use crate::{DType, Kernel, Result, Tensor, dispatch, ensure};

/// Each id's position within the ascending runs `held`, as `I64`: -1 if it is not held or equals
/// `ignore`. Any other id outside `0..size` is an error.
pub fn locate(
    ids: &Tensor,
    held: &[Range<usize>],
    size: usize,
    ignore: Option<i64>,
) -> Result<Tensor> {
    ensure!(
        !ids.dtype.is_float() && ids.dtype != DType::Bool,
        "indices must be integers, not {ids}"
    );
    let held: Vec<_> = held.iter().filter(|run| !run.is_empty()).cloned().collect();
    ensure!(
        held.is_sorted_by(|a, b| a.end <= b.start) && held.iter().all(|run| run.end <= size),
        "the runs {held:?} must ascend within 0..{size}"
    );
    let kernel = Kernel::Locate(Arc::new(Locate { held, size, ignore }));
    Tensor::empty(ids.shape(), DType::I64, ids.device())?
        .computed(kernel, &[&*ids.to_dtype(DType::I64)?.dense()?])
}

/// Copies entry `i` of `src` to entry `ids[i]` of `dim`, in place under the rule of
/// [`Tensor::write`]. An id of -1 writes nothing, and no other may repeat.
pub fn index_copy(table: &mut Tensor, dim: usize, ids: &Tensor, src: &Tensor) -> Result<()> {
    let ids = table.spread(dim, ids)?;
    src.expect("the values to write", table.dtype, ids.shape())?;
    if table.make_writable(&[&ids, src])? {
        dispatch::run(Kernel::Scatter { dim }, [table], &[&ids, src])?;
    }
    Ok(())
}

impl Tensor {
    /// The entries of `dim` that the 1-D `ids`, `I64` or `I32`, name. An id of -1 reads zeros.
    pub fn index_select(&self, dim: usize, ids: &Tensor) -> Result<Self> {
        self.gather(dim, &self.spread(dim, ids)?)
    }

    /// This tensor with entry `i` of `src` added to entry `ids[i]` of `dim`. An id of -1 adds nothing.
    pub fn index_add(&self, dim: usize, ids: &Tensor, src: &Tensor) -> Result<Self> {
        self.scatter_add(dim, &self.spread(dim, ids)?, src)
    }

    /// The 1-D `ids` laid along `dim`, and repeated over this tensor's other dims.
    fn spread(&self, dim: usize, ids: &Tensor) -> Result<Self> {
        self.size(dim)?;
        let ids = ids.as_indices()?;
        ids.expect("the indices", DType::I64, &[ids.numel()])?;
        let (mut line, mut shape) = (Dims::from_elem(1, self.ndim()), self.shape.clone());
        (line[dim], shape[dim]) = (ids.numel(), ids.numel());
        ids.reshape(&line)?.expand(&shape)
    }

    /// For each position of `ids`, the element there but with the id as its index along `dim`.
    /// An id of -1 reads zero.
    pub fn gather(&self, dim: usize, ids: &Tensor) -> Result<Self> {
        let ids = &*self.checked_ids(dim, ids)?;
        Self::empty(ids.shape(), self.dtype, device_of(&[self, ids])?)?
            .computed(Kernel::Gather { dim }, &[self, ids])
    }

    /// This tensor with each element of `src` added where [`gather`](Self::gather) would read it.
    /// `src` has this dtype, or one whose [accumulator](DType::accumulator) that is.
    pub fn scatter_add(&self, dim: usize, ids: &Tensor, src: &Tensor) -> Result<Self> {
        let ids = &*self.checked_ids(dim, ids)?;
        let narrower = Some(src.dtype).filter(|dtype| dtype.accumulator() == self.dtype);
        src.expect("the values to add", narrower.unwrap_or(self.dtype), ids.shape())?;
        Self::empty(self.shape(), self.dtype.accumulator(), device_of(&[self, ids, src])?)?
            .computed(Kernel::Copy, &[self])?
            .computed(Kernel::ScatterAdd { dim }, &[ids, src])?
            .to_dtype(self.dtype)
    }

    /// Kernels take indices as `I64`.
    fn as_indices(&self) -> Result<Cow<'_, Self>> {
        match self.dtype {
            DType::I32 => self.to_dtype(DType::I64).map(Cow::Owned),
            _ => Ok(Cow::Borrowed(self)),
        }
    }

    fn checked_ids<'a>(&self, dim: usize, ids: &'a Tensor) -> Result<Cow<'a, Self>> {
        self.size(dim)?;
        let ids = ids.as_indices()?;
        ensure!(
            ids.dtype == DType::I64 && same_but_for(dim, &self.shape, &ids.shape),
            "indices into dim {dim} of {self} must be i64 or i32 and match its other dims, unlike {ids}"
        );
        Ok(ids)
    }
}
