//! Other ways to look at the same storage.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use crate::storage::Storage;
use crate::tensor::{Dims, checked_numel, contiguous_strides, dims};
use crate::{DType, Result, Tensor, ensure, usage};

/// How a tensor lies in its storage.
#[derive(Clone, PartialEq)]
pub(crate) struct View {
    pub shape: Dims,
    pub strides: Dims,
    pub offset: usize,
    pub dtype: DType,
}

impl View {
    pub fn contiguous(shape: &[usize], dtype: DType) -> Self {
        Self { shape: dims(shape), strides: contiguous_strides(shape), offset: 0, dtype }
    }

    /// The tensor that lies so in `storage`.
    pub fn of(&self, storage: Arc<Storage>) -> Tensor {
        assert!(self.span() <= storage.bytes(), "{self} is past its storage");
        let Self { shape, strides, offset, dtype } = self.clone();
        Tensor { storage, shape, strides, offset, dtype }
    }

    /// Whether `tensor` lies so in its storage.
    #[inline]
    pub fn shows(&self, tensor: &Tensor) -> bool {
        self.is_like(tensor) && self.offset == tensor.offset && same(&self.strides, &tensor.strides)
    }

    pub fn is_like(&self, tensor: &Tensor) -> bool {
        self.dtype == tensor.dtype && same(&self.shape, &tensor.shape)
    }

    pub fn numel(&self) -> usize {
        self.shape.iter().product()
    }

    /// Whether the elements lie in row-major order from the start of the storage on.
    pub fn is_plain(&self) -> bool {
        let usual = contiguous_strides(&self.shape);
        self.offset == 0
            && (0..usual.len()).all(|dim| self.shape[dim] == 1 || self.strides[dim] == usual[dim])
    }

    /// How many bytes its storage needs.
    pub fn span(&self) -> usize {
        self.extent() * self.dtype.size()
    }

    /// How many elements its storage needs.
    pub fn extent(&self) -> usize {
        let mut dims = self.shape.iter().zip(&self.strides);
        let last =
            dims.try_fold(self.offset, |at, (size, step)| Some(at + size.checked_sub(1)? * step));
        last.map_or(0, |last| last + 1)
    }
}

impl fmt::Display for View {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.dtype, self.shape)
    }
}

impl Tensor {
    pub(crate) fn view(&self) -> View {
        let Self { offset, dtype, .. } = *self;
        View { shape: dims(&self.shape), strides: dims(&self.strides), offset, dtype }
    }

    /// Calls `write` on the view that `window` gives, which is exclusive if this tensor is.
    pub(crate) fn through(
        &mut self,
        window: impl FnOnce(&Self) -> Result<Self>,
        write: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let (whole, window) = (self.view(), window(self)?);
        assert!(Arc::ptr_eq(&self.storage, &window.storage), "a window is a view");
        *self = window;
        let written = write(self);
        View { shape: self.shape, strides: self.strides, offset: self.offset, dtype: self.dtype } =
            whole;
        written
    }

    fn viewed(&self, shape: Dims, strides: Dims) -> Self {
        let Self { offset, dtype, .. } = *self;
        Self { storage: self.storage.clone(), shape, strides, offset, dtype }
    }

    /// The `len` entries of `dim` from `start` on.
    pub fn narrow(&self, dim: usize, start: usize, len: usize) -> Result<Self> {
        let size = self.size(dim)?;
        ensure!(
            start <= size && len <= size - start,
            "cannot take {len} entries from {start} on in dim {dim} of {self}"
        );
        let mut view = self.viewed(dims(&self.shape), dims(&self.strides));
        view.shape[dim] = len;
        if len > 0 {
            view.offset += start * self.strides[dim];
        }
        Ok(view)
    }

    /// The view whose dim `i` is this tensor's dim `order[i]`.
    pub fn permute(&self, order: &[usize]) -> Result<Self> {
        ensure!(
            order.len() == self.ndim() && (0..self.ndim()).all(|dim| order.contains(&dim)),
            "{order:?} does not name each dim of {self} once"
        );
        let pick = |from: &[usize]| order.iter().map(|&dim| from[dim]).collect();
        Ok(self.viewed(pick(&self.shape), pick(&self.strides)))
    }

    /// The view with dims `a` and `b` swapped.
    pub fn transpose(&self, a: usize, b: usize) -> Result<Self> {
        self.size(a.max(b))?;
        let mut view = self.viewed(dims(&self.shape), dims(&self.strides));
        view.shape.swap(a, b);
        view.strides.swap(a, b);
        Ok(view)
    }

    /// The same elements in another shape: a view whenever the strides allow, else a copy.
    pub fn reshape(&self, shape: &[usize]) -> Result<Self> {
        let numel = checked_numel(shape, self.dtype)?;
        ensure!(
            numel == self.numel(),
            "cannot reshape {self} to {shape:?}: {} elements are not {numel}",
            self.numel()
        );
        if !self.is_contiguous()
            && let Some(strides) = self.strides_as(shape)
        {
            return Ok(self.viewed(dims(shape), strides));
        }
        Ok(self.dense()?.viewed(dims(shape), contiguous_strides(shape)))
    }

    /// [`reshape`](Self::reshape) that merges the leading dims into the rows of one matrix. Most
    /// operands of a product are one already, which needs no working out.
    #[inline]
    pub(crate) fn as_batch(&self, shape: [usize; 3]) -> Result<Self> {
        match self.strides[..] {
            [down, across] => Ok(self.viewed(dims(&shape), dims(&[down * shape[1], down, across]))),
            _ => self.reshape(&shape),
        }
    }

    /// Strides that show these elements as `shape`, unless one of its dims would span a gap.
    fn strides_as(&self, shape: &[usize]) -> Option<Dims> {
        let mut old = self.shape.iter().zip(&self.strides).rev().filter(|(size, _)| **size != 1);
        let mut strides = dims(shape);
        // What is left of the current run of evenly spaced elements, and their spacing.
        let (mut left, mut step) = (1, 1);
        for (stride, &size) in strides.iter_mut().zip(shape).rev() {
            while left % size != 0 {
                let (&next_size, &next_stride) = old.next()?;
                if left == 1 {
                    step = next_stride;
                } else if next_stride != step * left {
                    return None;
                }
                left *= next_size;
            }
            *stride = step;
            (left, step) = (left / size, step * size);
        }
        Some(strides)
    }

    /// The view that repeats dims of size 1, and adds leading dims, to reach `shape`.
    pub fn expand(&self, shape: &[usize]) -> Result<Self> {
        checked_numel(shape, self.dtype)?;
        let refusal = || usage!("cannot broadcast {self} to {shape:?}");
        let added = shape.len().checked_sub(self.ndim()).ok_or_else(refusal)?;
        let mut strides = Dims::from_elem(0, shape.len());
        for (dim, &size) in self.shape.iter().enumerate() {
            if size == shape[added + dim] {
                strides[added + dim] = self.strides[dim];
            } else if size != 1 {
                return Err(refusal());
            }
        }
        Ok(self.viewed(dims(shape), strides))
    }

    /// The dims in the order in which they lie in memory.
    pub(crate) fn dims_outermost_first(&self) -> Dims {
        let mut order: Dims = (0..self.ndim()).collect();
        order.sort_by_key(|&dim| std::cmp::Reverse(self.strides[dim]));
        order
    }

    /// This tensor if it [is contiguous](Self::is_contiguous), else a copy that is.
    pub fn contiguous(&self) -> Result<Self> {
        self.dense().map(Cow::into_owned)
    }

    /// [`contiguous`](Self::contiguous), without the clone.
    pub(crate) fn dense(&self) -> Result<Cow<'_, Self>> {
        Ok(if self.is_contiguous() {
            Cow::Borrowed(self)
        } else {
            Cow::Owned(self.copied(self.dtype)?)
        })
    }
}

/// Equality that stays inline: shapes are too short to be worth a call to `memcmp`.
#[inline]
pub(crate) fn same(a: &[usize], b: &[usize]) -> bool {
    a.len() == b.len() && a.iter().zip(b).all(|(a, b)| a == b)
}

/// Whether the shapes are equal, but perhaps for `dim`.
pub(crate) fn same_but_for(dim: usize, a: &[usize], b: &[usize]) -> bool {
    a.len() == b.len() && a.iter().zip(b).enumerate().all(|(d, (a, b))| d == dim || a == b)
}

/// The shape to which both shapes broadcast, if there is one.
#[inline]
pub(crate) fn broadcast_shape(a: &[usize], b: &[usize]) -> Option<Dims> {
    let (long, short) = if a.len() >= b.len() { (a, b) } else { (b, a) };
    let mut shape = dims(long);
    for (size, &other) in shape.iter_mut().rev().zip(short.iter().rev()) {
        if *size == 1 {
            *size = other;
        } else if other != 1 && other != *size {
            return None;
        }
    }
    Some(shape)
}
