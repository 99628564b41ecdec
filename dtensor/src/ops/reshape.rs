//! Reshaping. Merging dims moves no data, nor does splitting one at a boundary between its factors.
//! Any other split first moves the cuts to such a boundary, which is an exchange and not a gather.

use std::ops::Range;

use shardwise_tensor::{Call, Result, Tensor, ensure, usage};

use crate::DTensor;
use crate::layout::{Dim, DimList, Layout, Shape, check_shape, resolve_dim};

/// An entry of a new shape: a `usize`, or a signed integer that may be `-1`.
pub trait Extent: Copy + std::fmt::Debug + TryInto<i64> {}

impl Extent for usize {}
impl Extent for isize {}
impl Extent for i32 {}
impl Extent for i64 {}

/// The sizes of `shape`, with `None` for each `-1`.
pub(super) fn extents<E: Extent>(
    shape: &[E],
) -> Result<impl Iterator<Item = Option<usize>> + Clone> {
    let value = |extent: &E| (*extent).try_into().ok().filter(|&size| size >= -1);
    ensure!(shape.iter().all(|extent| value(extent).is_some()), "{shape:?} is not a shape");
    Ok(shape.iter().map(move |extent| usize::try_from(value(extent)?).ok()))
}

impl DTensor {
    /// The same elements in row-major order under another shape, in which one entry may be `-1`.
    #[track_caller]
    pub fn reshape<E: Extent>(&self, shape: impl AsRef<[E]>) -> Result<DTensor> {
        let (_call, asked) = (Call::enter("reshape"), shape.as_ref());
        let sizes = extents(asked)?;
        let known = sizes.clone().flatten().fold(1, usize::saturating_mul);
        let misfit = || usage!("{} can't be reshaped to {asked:?}", self.summary());
        let inferred = match sizes.clone().filter(Option::is_none).count() {
            0 if known == self.numel() => 0,
            1 if known > 0 && self.numel().is_multiple_of(known) => self.numel() / known,
            _ => return Err(misfit()),
        };
        let shape: Shape = sizes.map(|size| size.unwrap_or(inferred)).collect();
        check_shape(&shape)?;
        self.view(&shape)
    }

    /// Merges the dims from `first` to `last`, both included.
    #[track_caller]
    pub fn flatten(&self, first: isize, last: isize) -> Result<DTensor> {
        let _call = Call::enter("flatten");
        let (first, last, mut shape) =
            (self.dim(first)?, self.dim(last)?, Shape::from(self.shape()));
        ensure!(first <= last, "can't flatten from dim {first} back to dim {last}");
        let merged = shape.drain(first..=last).product();
        shape.insert(first, merged);
        self.view(&shape)
    }

    /// Drops `dim` if its size is 1.
    #[track_caller]
    pub fn squeeze(&self, dim: isize) -> Result<DTensor> {
        let _call = Call::enter("squeeze");
        let (dim, mut shape) = (self.dim(dim)?, Shape::from(self.shape()));
        if shape[dim] == 1 {
            shape.remove(dim);
        }
        self.view(&shape)
    }

    /// Adds a dim of size 1, which becomes `dim` of the result.
    #[track_caller]
    pub fn unsqueeze(&self, dim: isize) -> Result<DTensor> {
        let _call = Call::enter("unsqueeze");
        let mut shape = Shape::from_elem(1, self.ndim() + 1);
        check_shape(&shape)?;
        let dim = resolve_dim(dim, &shape)
            .map_err(|_| usage!("{} has no place for dim {dim}", self.summary()))?;
        shape[..dim].copy_from_slice(&self.shape()[..dim]);
        shape[dim + 1..].copy_from_slice(&self.shape()[dim..]);
        let mut dims = DimList::from(self.layout().dims());
        dims.insert(dim, Dim::whole(1));
        self.reshaped(self, self.layout().with_dims(dims))
    }

    /// `reshape` to a shape that is known to fit.
    pub(super) fn view(&self, shape: &[usize]) -> Result<DTensor> {
        if self.shape() == shape {
            return Ok(self.unchanged());
        }
        if self.layout().cut_axes().is_empty() || self.numel() == 0 {
            let whole = shape.iter().map(|&size| Dim::whole(size)).collect();
            return self.reshaped(self, self.layout().with_dims(whole));
        }
        let (mut merged, mut movable, mut split) = (DimList::new(), DimList::new(), DimList::new());
        for (old, new) in blocks(self.shape(), shape) {
            let dim = Dim::merge(&self.layout().dims()[old]);
            let parts = split_into(&dim, &shape[new.clone()]);
            movable.push(match parts {
                Some(_) => dim.clone(),
                None => Dim::merge(&recut(&dim, &shape[new.clone()])),
            });
            split.extend(parts.unwrap_or_else(|| recut(&dim, &shape[new])));
            merged.push(dim);
        }
        if merged == movable {
            return self.reshaped(self, self.layout().with_dims(split));
        }
        let flat = self.relaid(self.layout().with_dims(merged))?;
        self.reshaped(
            &flat.implied(&self.layout().with_dims(movable))?,
            self.layout().with_dims(split),
        )
    }

    /// This tensor's result: the pieces of `source` in `layout`.
    fn reshaped(&self, source: &DTensor, layout: Layout) -> Result<DTensor> {
        let (y, from) = (source.relaid(layout)?, self.layout().clone());
        Ok(self.as_view("reshape", y, move |g| g.view(from.shape())))
    }

    /// The same pieces under a layout that puts the same elements in them.
    fn relaid(&self, layout: Layout) -> Result<DTensor> {
        let (piece, shape) = (self.local_tensor(), layout.piece_shape());
        let piece = match self.numel() {
            0 => Tensor::empty(&shape, piece.dtype(), piece.device())?,
            _ => piece.reshape(&shape)?,
        };
        Ok(DTensor::with_dtype(piece, layout, self.dtype()))
    }
}

/// Pairs the shortest runs of old and new dims that have the same number of elements. A dim of
/// size 1 that the other side lacks joins a neighbour.
fn blocks<'a>(
    old: &'a [usize],
    new: &'a [usize],
) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
    let (mut i, mut j) = (0, 0);
    std::iter::from_fn(move || {
        let (first_i, first_j) = (i, j);
        let (mut a, mut b) = (*old.get(i)?, new.get(j).copied().unwrap_or(1));
        (i, j) = (i + 1, (j + 1).min(new.len()));
        while a != b {
            if a < b {
                (a, i) = (a * old[i], i + 1);
            } else {
                (b, j) = (b * new[j], j + 1);
            }
        }
        if i == old.len() || j == new.len() {
            (i, j) = (old.len(), new.len());
        }
        Some((first_i..i, first_j..j))
    })
}

/// `dim` as dims of `sizes`, if that leaves every element where it is.
fn split_into(dim: &Dim, sizes: &[usize]) -> Option<DimList> {
    let Some((_, inner_sizes)) = sizes.split_first() else {
        return dim.is_whole().then(DimList::new);
    };
    let (mut outer, mut dims) = (dim.clone(), DimList::new());
    for &size in inner_sizes.iter().rev() {
        let (rest, inner) = outer.split(size)?;
        outer = rest;
        dims.push(inner);
    }
    dims.push(outer);
    dims.reverse();
    Some(dims)
}

/// Dims of `sizes`, with all cuts of `dim` on the first that is longer than 1.
fn recut(dim: &Dim, sizes: &[usize]) -> DimList {
    let mut dims: DimList = sizes.iter().map(|&size| Dim::whole(size)).collect();
    if let Some(first) = dims.iter_mut().find(|dim| dim.size() > 1) {
        *first = dim.cuts().fold(first.clone(), |dim, cut| dim.cut_further(cut));
    }
    dims
}
