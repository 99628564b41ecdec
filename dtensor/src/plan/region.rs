//! Parts of a rank's piece, and the copies that gather them up and put them in place.

use std::ops::Range;

use itertools::Itertools;
use shardwise_tensor::{Result, Tensor};
use smallvec::{SmallVec, smallvec};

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

    /// Where a dim has one run in each of its equal periods, as a block-cyclic cut gives it, this is
    /// `shape` with that dim split into periods, and the region there. One copy then moves all its runs.
    fn folded(&self, shape: &[usize]) -> Option<(Shape, Region)> {
        let fold = |(dim, runs): (usize, &Runs)| {
            let [first, second, ..] = &runs[..] else { return None };
            let period = second.start - first.start;
            let (outer, start) = (first.start / period, first.start % period);
            let follows =
                |(a, b): (&Range<usize>, &Range<usize>)| *b == (a.start + period..a.end + period);
            let folds = shape.len() < Tensor::MAX_DIMS
                && shape[dim].is_multiple_of(period)
                && start + first.len() <= period
                && runs.iter().tuple_windows().all(follows);
            folds.then(|| {
                let (mut shape, mut region) = (Shape::from(shape), self.clone());
                shape[dim] /= period;
                shape.insert(dim + 1, period);
                region.0[dim] = smallvec![outer..outer + runs.len()];
                region.0.insert(dim + 1, smallvec![start..start + first.len()]);
                (shape, region)
            })
        };
        self.0.iter().enumerate().find_map(fold)
    }

    /// This region of `piece`: a view, unless a dim has several runs.
    pub fn read(&self, piece: &Tensor) -> Result<Tensor> {
        self.read_in_any_shape(piece)?.reshape(&self.shape())
    }

    /// The elements of [`read`](Self::read) in their order, which more often are a view.
    pub fn read_in_any_shape(&self, piece: &Tensor) -> Result<Tensor> {
        if let Some((shape, region)) = self.folded(piece.shape()) {
            return region.read_in_any_shape(&piece.reshape(&shape)?);
        }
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
        let whole = Shape::from(piece.shape());
        let Some((shape, region)) = self.folded(&whole) else {
            return self.write_from(&mut Shape::new(), piece, block);
        };
        *piece = piece.reshape(&shape)?;
        region.write(piece, &block.reshape(&region.shape())?)?;
        piece.reshape(&whole).map(|written| *piece = written)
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
