//! Parts of a rank's piece, and the copies that gather them up and put them in place.

use std::ops::Range;

use itertools::Itertools;
use shardwise_tensor::{Result, Tensor};
use smallvec::SmallVec;

use crate::layout::{Dim, Layout, Runs, Shape, positions};

/// The product of one set of indices for each dim.
#[derive(Clone, Debug)]
pub(super) struct Region(SmallVec<[Runs; 4]>);

impl Region {
    /// The global indices of this rank's piece.
    pub fn held(layout: &Layout) -> Self {
        Self((0..layout.dims().len()).map(|dim| layout.runs(dim)).collect())
    }

    /// All of a piece of `shape`.
    pub fn all(shape: &[usize]) -> Self {
        Self(shape.iter().map(|&size| Dim::whole(size).runs_at(&[])).collect())
    }

    /// Where, in the piece that holds `self`, lies what the rank at `at` holds under `dims`.
    /// `None` if they share nothing.
    pub fn overlap(&self, dims: &[Dim], at: &[usize]) -> Option<Region> {
        let shared = self.0.iter().zip(dims).map(|(held, dim)| positions(held, &dim.runs_at(at)));
        shared.map(|runs| (!runs.is_empty()).then_some(runs)).collect::<Option<_>>().map(Self)
    }

    pub fn shape(&self) -> Shape {
        self.0.iter().map(|runs| runs.iter().map(Range::len).sum()).collect()
    }

    pub fn numel(&self) -> usize {
        self.0.iter().map(|runs| runs.iter().map(Range::len).sum::<usize>()).product()
    }

    /// The offsets that this region has in a row-major piece of `shape`, if they are consecutive.
    fn span(&self, shape: &[usize]) -> Option<Range<usize>> {
        let (mut first, mut last) = (0, 0);
        for (runs, size) in self.0.iter().zip(shape) {
            first = first * size + runs.first()?.start;
            last = last * size + runs.last()?.end - 1;
        }
        (last + 1 - first == self.numel()).then_some(first..last + 1)
    }

    /// This region of `piece`: a view, unless a dim has several runs.
    pub fn read(&self, piece: &Tensor) -> Result<Tensor> {
        let mut block = piece.clone();
        for (dim, runs) in self.0.iter().enumerate() {
            let part = |run: &Range<usize>| block.narrow(dim, run.start, run.len());
            block = match &runs[..] {
                [] => part(&(0..0))?,
                [run] => part(run)?,
                _ => {
                    let parts: Vec<Tensor> = runs.iter().map(part).try_collect()?;
                    Tensor::cat(&parts.iter().collect_vec(), dim)?
                }
            };
        }
        Ok(block)
    }

    /// Copies `block`, which has this region's shape, into this region of `piece`.
    pub fn write(&self, piece: &mut Tensor, block: &Tensor) -> Result<()> {
        self.write_from(&mut Shape::new(), piece, block)
    }

    fn write_from(&self, starts: &mut Shape, piece: &mut Tensor, block: &Tensor) -> Result<()> {
        let dim = starts.len();
        let Some(runs) = self.0.get(dim) else { return piece.write(starts, block) };
        let mut offset = 0;
        for run in runs {
            starts.push(run.start);
            match runs.len() {
                1 => self.write_from(starts, piece, block)?,
                _ => self.write_from(starts, piece, &block.narrow(dim, offset, run.len())?)?,
            }
            starts.pop();
            offset += run.len();
        }
        Ok(())
    }
}

/// Whether `regions`, one after another, are exactly a row-major piece of `shape`. Then the piece
/// and the flat buffer of a collective are the same memory.
pub(super) fn tile<'a>(mut regions: impl Iterator<Item = &'a Region>, shape: &[usize]) -> bool {
    let end = regions.try_fold(0, |offset, region| {
        region.span(shape).filter(|span| span.start == offset).map(|span| span.end)
    });
    end == Some(shape.iter().product())
}

/// This rank's piece under `to`, out of its piece under `from`, which must contain it. A smaller
/// piece is a copy, so that the larger one can be freed.
pub(crate) fn take(piece: &Tensor, from: &Layout, to: &Layout) -> Result<Tensor> {
    let shape = to.piece_shape();
    if piece.shape() == &shape[..] {
        return Ok(piece.clone());
    }
    let mut taken = Tensor::empty(&shape, piece.dtype(), piece.device())?;
    if let Some(region) = Region::held(from).overlap(to.dims(), to.here()) {
        Region::all(&shape).write(&mut taken, &region.read(piece)?)?;
    }
    Ok(taken)
}

/// This rank's piece under the pending layout `to`: its piece under `from` amid the identity, or
/// the identity alone where an earlier replica has the same piece.
pub(super) fn pad(piece: &Tensor, from: &Layout, to: &Layout) -> Result<Tensor> {
    let (shape, dtype) = (to.piece_shape(), piece.dtype());
    let counts = from.is_first_along(to.pending_axes() & from.replica_axes());
    if counts && piece.shape() == &shape[..] {
        return Ok(piece.clone());
    }
    let mut padded = Tensor::full(&shape, to.reduction().identity(dtype), dtype, piece.device())?;
    if counts && let Some(region) = Region::held(to).overlap(from.dims(), from.here()) {
        region.write(&mut padded, piece)?;
    }
    Ok(padded)
}
