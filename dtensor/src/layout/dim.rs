//! How one dim is cut: a product of factors, each cut by an ordered list of mesh axes.
//!
//! ```text
//! 18 = 3 x 3 x 2, the middle factor cut by an axis of 2:   S(0,groups=3,unit=2)
//! index  0 1 2 3 4 5   6 7 8 9 10 11   12 13 14 15 16 17
//! rank   0 0 0 0 1 1   0 0 0 0 1  1    0  0  0  0  1  1
//! ```

use std::ops::Range;
use std::sync::Arc;

use shardwise_mesh::MAX_AXES;
use smallvec::{SmallVec, smallvec};

use super::axes::{Axes, ORIGIN};

/// Indices along a dim, as ascending ranges that neither touch nor are empty.
pub(crate) type Runs = SmallVec<[Range<usize>; 1]>;

/// One mesh axis at work on a factor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Cut {
    pub axis: usize,
    pub parts: usize,
}

/// One factor of a dim. Each cut divides what the cuts before it left, by `torch.chunk`'s rule.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Factor {
    pub size: usize,
    pub cuts: SmallVec<[Cut; 2]>,
}

impl Factor {
    pub fn new(size: usize, cuts: &[Cut]) -> Self {
        Self { size, cuts: cuts.into() }
    }

    fn piece(&self, at: &[usize]) -> Range<usize> {
        self.cuts.iter().fold(0..self.size, |left, cut| {
            let step = left.len().div_ceil(cut.parts);
            let start = (left.start + step * at[cut.axis]).min(left.end);
            start..(start + step).min(left.end)
        })
    }

    /// Whether `self x inner` is cut exactly as the one factor with both lists of cuts is.
    fn joins(&self, inner: &Factor) -> bool {
        (inner.cuts.is_empty() || self.piece(&ORIGIN).len() <= 1)
            && cuts_scale(self.size, inner.size, &self.cuts)
    }
}

/// Whether cutting `blocks x unit` elements puts every boundary where cutting `blocks` does.
fn cuts_scale(blocks: usize, unit: usize, cuts: &[Cut]) -> bool {
    let Some((cut, rest)) = cuts.split_first().filter(|_| blocks > 0) else { return true };
    let step = blocks.div_ceil(cut.parts);
    (blocks * unit).div_ceil(cut.parts) == step * unit
        && cuts_scale(step, unit, rest)
        && cuts_scale(blocks % step, unit, rest)
}

/// The size of a dim and the way that it is cut, in normal form: factors that can be joined are,
/// cuts of a factor of size 1 stand first, and a dim that is empty or uncut has no factors.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Dim {
    size: usize,
    axes: Axes,
    factors: Option<Arc<[Factor]>>,
}

impl Dim {
    pub const fn whole(size: usize) -> Self {
        Self { size, axes: Axes::NONE, factors: None }
    }

    pub fn from_factors(factors: impl IntoIterator<Item = Factor>) -> Self {
        let mut single = Factor::new(1, &[]);
        let mut joined = SmallVec::<[Factor; 4]>::new();
        for mut factor in factors {
            factor.cuts.retain(|cut| cut.parts > 1);
            if factor.size == 1 {
                single.cuts.extend(factor.cuts);
                continue;
            }
            while joined.last().is_some_and(|outer| outer.joins(&factor)) {
                let mut outer = joined.remove(joined.len() - 1);
                outer.size *= factor.size;
                outer.cuts.extend(factor.cuts);
                factor = outer;
            }
            joined.push(factor);
        }
        if !single.cuts.is_empty() {
            single.cuts.sort_by_key(|cut| cut.axis);
            joined.insert(0, single);
        }
        let size = joined.iter().map(|factor| factor.size).product();
        let axes: Axes = joined.iter().flat_map(|f| &f.cuts).map(|cut| cut.axis).collect();
        if size == 0 || axes.is_empty() {
            return Self::whole(size);
        }
        Self { size, axes, factors: Some(joined.into_iter().collect()) }
    }

    /// The dim that `dims`, outermost first, merge into. Every rank holds the same elements.
    pub fn merge(dims: &[Dim]) -> Self {
        match dims {
            [dim] => dim.clone(),
            _ if dims.iter().all(Dim::is_whole) => {
                Self::whole(dims.iter().map(Dim::size).product())
            }
            _ => Self::from_factors(dims.iter().flat_map(Dim::factors)),
        }
    }

    pub fn size(&self) -> usize {
        self.size
    }

    pub fn axes(&self) -> Axes {
        self.axes
    }

    pub fn is_whole(&self) -> bool {
        self.factors.is_none()
    }

    pub fn factors(&self) -> SmallVec<[Factor; 4]> {
        match &self.factors {
            Some(factors) => factors.iter().cloned().collect(),
            None => smallvec![Factor::new(self.size, &[])],
        }
    }

    /// The cuts, outermost first.
    pub fn cuts(&self) -> impl Iterator<Item = Cut> {
        self.factors.iter().flat_map(|all| all.iter()).flat_map(|f| f.cuts.iter().copied())
    }

    /// The number of indices that the rank at `at` holds.
    pub fn len_at(&self, at: &[usize]) -> usize {
        match &self.factors {
            Some(factors) => factors.iter().map(|factor| factor.piece(at).len()).product(),
            None => self.size,
        }
    }

    /// The indices that the rank at `at` holds. Planning, loading, saving, random numbers and
    /// pictures all come down to this function.
    pub fn runs_at(&self, at: &[usize]) -> Runs {
        let Some(factors) = &self.factors else {
            return (self.size > 0).then_some(0..self.size).into_iter().collect();
        };
        let mut runs: Runs = smallvec![0..1];
        for factor in factors.iter() {
            let (piece, size) = (factor.piece(at), factor.size);
            if piece.is_empty() {
                return Runs::new();
            } else if piece.len() == size {
                runs.iter_mut().for_each(|run| *run = run.start * size..run.end * size);
            } else {
                let outer = runs.iter().flat_map(Range::clone);
                runs = outer.map(|i| i * size + piece.start..i * size + piece.end).collect();
            }
        }
        runs
    }

    /// Whether each rank's indices follow one another.
    pub fn is_contiguous(&self) -> bool {
        self.runs_at(&ORIGIN).len() <= 1
    }

    /// Splits off an inner dim of `size`, if that leaves every element where it is.
    pub fn split(&self, size: usize) -> Option<(Dim, Dim)> {
        if size == 0 || !self.size.is_multiple_of(size) {
            return None;
        }
        if self.is_whole() {
            return Some((Self::whole(self.size / size), Self::whole(size)));
        }
        let (mut outer, mut inner, mut wanted) = (self.factors(), Vec::new(), size);
        while wanted > 1 {
            let factor = outer.pop()?;
            if wanted.is_multiple_of(factor.size) {
                wanted /= factor.size;
                inner.push(factor);
            } else if factor.size.is_multiple_of(wanted) {
                let (above, below) = (0..=factor.cuts.len())
                    .map(|count| factor.cuts.split_at(count))
                    .map(|(a, b)| (Factor::new(factor.size / wanted, a), Factor::new(wanted, b)))
                    .find(|(above, below)| above.joins(below))?;
                outer.push(above);
                inner.push(below);
                wanted = 1;
            } else {
                return None;
            }
        }
        Some((Self::from_factors(outer), Self::from_factors(inner.into_iter().rev())))
    }

    /// The part from `start` on, and where it starts in the piece at `at`, if taking it leaves
    /// every element where it is: it must be whole blocks of an outer factor that is not cut.
    pub fn narrow(&self, start: usize, length: usize, at: &[usize]) -> Option<(Dim, usize)> {
        if self.is_whole() {
            return Some((Self::whole(length), start));
        }
        let mut factors = self.factors();
        let outer = factors.iter_mut().find(|factor| factor.size > 1)?;
        let (block, held) = (self.size / outer.size, self.len_at(at) / outer.size);
        if !(outer.cuts.is_empty()
            && length > 0
            && start.is_multiple_of(block)
            && length.is_multiple_of(block))
        {
            return None;
        }
        outer.size = length / block;
        Some((Self::from_factors(factors), start / block * held))
    }

    /// Cuts the factor that lies inside `groups` and outside `unit`, after the cuts that it has.
    /// Gives `None` if the present cuts don't leave such a factor.
    pub fn cut(&self, cut: Cut, groups: usize, unit: usize) -> Option<Dim> {
        if self.size == 0 || cut.parts == 1 {
            return Some(self.clone());
        }
        let (outer, rest) = self.split(self.size / groups)?;
        let (middle, inner) = rest.split(unit)?;
        let mut factors = middle.factors();
        let [factor] = &mut factors[..] else { return None };
        factor.cuts.push(cut);
        Some(Self::from_factors(outer.factors().into_iter().chain(factors).chain(inner.factors())))
    }

    /// Divides each rank's piece further, at the factor of which most is left.
    pub fn cut_further(&self, cut: Cut) -> Dim {
        let mut factors = self.factors();
        if let Some(longest) = factors.iter_mut().rev().max_by_key(|f| f.piece(&ORIGIN).len()) {
            longest.cuts.push(cut);
        }
        Self::from_factors(factors)
    }

    /// The `groups` and `unit` around the factor that `axis` cuts.
    pub fn around(&self, axis: usize) -> Option<(usize, usize)> {
        let factors = self.factors.as_ref()?;
        let at = factors.iter().position(|f| f.cuts.iter().any(|cut| cut.axis == axis))?;
        let product = |factors: &[Factor]| factors.iter().map(|factor| factor.size).product();
        Some((product(&factors[..at]), product(&factors[at + 1..])))
    }

    pub fn without(&self, axes: Axes) -> Dim {
        if !self.axes.meets(axes) {
            return self.clone();
        }
        let mut factors = self.factors();
        factors.iter_mut().for_each(|factor| factor.cuts.retain(|cut| !axes.contains(cut.axis)));
        Self::from_factors(factors)
    }

    /// This dim, then the same with one cut fewer each time, down to the whole dim.
    pub fn coarsenings(&self) -> impl Iterator<Item = Dim> + use<> {
        std::iter::successors(Some(self.clone()), |dim| {
            Some(dim.without(Axes::one(dim.cuts().last()?.axis)))
        })
    }

    /// Whether every rank's indices are among those that it holds under `coarser`.
    pub fn is_within(&self, coarser: &Dim) -> bool {
        if coarser.is_whole() || self == coarser {
            return true;
        }
        if let (Some([fine]), Some([coarse])) =
            (self.factors.as_deref(), coarser.factors.as_deref())
            && fine.cuts.starts_with(&coarse.cuts)
        {
            return true;
        }
        let mut sizes = [1; MAX_AXES];
        self.cuts().chain(coarser.cuts()).for_each(|cut| sizes[cut.axis] = cut.parts);
        (self.axes | coarser.axes)
            .members(&sizes, &[])
            .all(|at| self.shared_with(coarser, &at) == self.len_at(&at))
    }

    /// The number of indices that the rank at `at` holds under both dims.
    pub fn shared_with(&self, other: &Dim, at: &[usize]) -> usize {
        let (Some(ours), Some(theirs)) = (&self.factors, &other.factors) else {
            return self.len_at(at).min(other.len_at(at));
        };
        let held = |factors: &[Factor]| -> SmallVec<[_; 8]> {
            factors.iter().map(|factor| (factor.size, factor.piece(at))).collect()
        };
        super::overlap::count(&held(ours), &held(theirs)).unwrap_or_else(|| {
            positions(&self.runs_at(at), &other.runs_at(at)).iter().map(Range::len).sum()
        })
    }

    /// The axes across which no index has to travel when this dim becomes `next`.
    pub fn axes_kept_in(&self, next: &Dim) -> Axes {
        if self == next {
            return self.axes;
        }
        let kept = |factor: &Factor| {
            let prefix = |count| factor.cuts[..count].iter().map(|cut| cut.axis).collect();
            let mut prefixes = (1..=factor.cuts.len()).rev().map(prefix);
            prefixes.find(|&axes| next.is_within(&self.without(self.axes - axes)))
        };
        self.factors.iter().flat_map(|factors| factors.iter()).filter_map(kept).collect()
    }

    /// Whether both dims are cut into the same pieces, whichever axes hand them out.
    pub fn has_pieces_of(&self, other: &Dim) -> bool {
        let pieces = |dim: &Dim| -> Vec<(usize, Vec<usize>)> {
            let parts = |factor: &Factor| factor.cuts.iter().map(|cut| cut.parts).collect();
            dim.factors().iter().map(|factor| (factor.size, parts(factor))).collect()
        };
        self == other || pieces(self) == pieces(other)
    }
}

/// Where the indices of `wanted` lie in a piece that holds `held`. Those not held are left out.
pub(crate) fn positions(held: &[Range<usize>], wanted: &[Range<usize>]) -> Runs {
    let (mut found, mut offset, mut first) = (Runs::new(), 0, 0);
    for run in held {
        first += wanted[first..].iter().take_while(|other| other.end <= run.start).count();
        for other in wanted[first..].iter().take_while(|other| other.start < run.end) {
            let start = offset + other.start.max(run.start) - run.start;
            let end = offset + other.end.min(run.end) - run.start;
            match found.last_mut() {
                Some(last) if last.end == start => last.end = end,
                _ => found.push(start..end),
            }
        }
        offset += run.len();
    }
    found
}
