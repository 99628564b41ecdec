//! `Walk<N>` of `kernels/common.cu`: where `N` tensors keep each element of one shape.

use super::launch::{Argument, Words};
use crate::Tensor;

/// The bytes that a tuned kernel moves at once.
pub(super) const PACK_BYTES: usize = 16;

#[derive(Clone)]
pub(super) struct Walk<const N: usize> {
    /// Innermost first. Each dim costs a division, so those that all tensors cross evenly are merged.
    sizes: [usize; Tensor::MAX_DIMS],
    strides: [[usize; N]; Tensor::MAX_DIMS],
    dims: usize,
    /// Whether each tensor starts where a pack may.
    aligned: [bool; N],
}

impl<const N: usize> Walk<N> {
    /// The walk over tensors of one shape.
    pub fn of(tensors: [&Tensor; N]) -> Self {
        let (mut sizes, mut strides, mut dims) =
            ([1; Tensor::MAX_DIMS], [[0; N]; Tensor::MAX_DIMS], 0);
        for (dim, &size) in
            tensors[0].shape.iter().enumerate().rev().filter(|(_, size)| **size != 1)
        {
            let steps = tensors.map(|tensor| tensor.strides[dim]);
            if dims > 0 && steps == strides[dims - 1].map(|step| step * sizes[dims - 1]) {
                sizes[dims - 1] *= size;
            } else {
                (sizes[dims], strides[dims]) = (size, steps);
                dims += 1;
            }
        }
        Self { sizes, strides, dims: dims.max(1), aligned: tensors.map(Tensor::is_aligned) }
    }

    /// The number of steps.
    pub fn count(&self) -> usize {
        self.sizes.iter().product()
    }

    /// The tensors' strides along the innermost dim.
    pub fn innermost(&self) -> [usize; N] {
        self.strides[0]
    }

    /// Whether tensor `i` lies along `dim` in aligned packs of `width` elements.
    fn has_packs(&self, i: usize, dim: usize, width: usize) -> bool {
        let mut others = (0..self.dims).filter(|&other| other != dim);
        self.aligned[i]
            && self.strides[dim][i] == 1
            && self.sizes[dim].is_multiple_of(width)
            && others.all(|other| self.strides[other][i].is_multiple_of(width))
    }

    /// The same walk in steps of `width` elements, if each tensor has those as a pack, or repeats one.
    pub fn in_packs(&self, width: usize) -> Option<Self> {
        let fits = |i: usize| self.strides[0][i] == 0 || self.has_packs(i, 0, width);
        (self.sizes[0].is_multiple_of(width) && (0..N).all(fits)).then(|| {
            let mut packs = self.clone();
            packs.sizes[0] /= width;
            packs.strides[0] = self.strides[0].map(|step| step * width);
            packs
        })
    }
}

/// Matrices whose rows are packs in one tensor, and whose columns are in another.
pub(super) struct Transposition {
    pub matrices: Walk<2>,
    /// The number of rows and of columns.
    pub shape: [usize; 2],
    /// From row to row in the first tensor, and from column to column in the second.
    pub strides: [usize; 2],
}

impl Walk<2> {
    pub fn as_transposition(&self, width: usize) -> Option<Transposition> {
        let down = (1..self.dims)
            .find(|&dim| self.has_packs(0, 0, width) && self.has_packs(1, dim, width))?;
        let mut matrices = self.clone();
        (matrices.sizes[0], matrices.sizes[down]) = (1, 1);
        let strides = [self.strides[down][0], self.strides[0][1]];
        Some(Transposition { matrices, shape: [self.sizes[down], self.sizes[0]], strides })
    }
}

impl<const N: usize> Argument for &Walk<N> {
    fn append_to(self, words: &mut Words) {
        [self.count(), self.dims].append_to(words);
        self.sizes.append_to(words);
        self.strides.append_to(words);
    }
}

impl Tensor {
    /// The number of rows along the last dim, and their length.
    pub(super) fn rows(&self) -> [usize; 2] {
        let len = self.shape[self.ndim() - 1];
        [self.numel() / len, len]
    }

    pub(super) fn is_aligned(&self) -> bool {
        self.ptr().addr().is_multiple_of(PACK_BYTES)
    }
}
