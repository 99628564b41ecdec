//! Sets of mesh axes, and walks over their coordinates.

use std::ops::{BitAnd, BitOr, BitOrAssign, Sub};

use shardwise_mesh::MAX_AXES;
use smallvec::SmallVec;

/// A position in a mesh. Entries past the mesh's last axis are zero.
pub(crate) type Coordinate = [usize; MAX_AXES];

/// The first rank's position. No rank holds more of a tensor than it does.
pub(crate) const ORIGIN: Coordinate = [0; MAX_AXES];

/// A set of mesh axes, by index.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Axes(u32);

impl Axes {
    pub const NONE: Axes = Axes(0);

    pub fn one(axis: usize) -> Self {
        Self(1 << axis)
    }

    /// The axes that have more than one rank along them.
    pub fn spanning(sizes: &[usize]) -> Self {
        (0..sizes.len()).filter(|&axis| sizes[axis] > 1).collect()
    }

    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub fn contains(self, axis: usize) -> bool {
        self.0 >> axis & 1 == 1
    }

    pub fn meets(self, other: Axes) -> bool {
        self.0 & other.0 != 0
    }

    pub fn iter(self) -> impl DoubleEndedIterator<Item = usize> + Clone {
        (0..(u32::BITS - self.0.leading_zeros()) as usize).filter(move |&axis| self.contains(axis))
    }

    pub fn to_list(self) -> SmallVec<[usize; MAX_AXES]> {
        self.iter().collect()
    }

    /// How many ranks a group over these axes has.
    pub fn ranks(self, sizes: &[usize]) -> usize {
        self.iter().map(|axis| sizes[axis]).product()
    }

    /// The position of `at` in its group over these axes.
    pub fn position(self, sizes: &[usize], at: &[usize]) -> usize {
        self.iter().fold(0, |position, axis| position * sizes[axis] + at[axis])
    }

    /// The members of `through`'s group over these axes, in the group's order.
    pub fn members(self, sizes: &[usize], through: &[usize]) -> impl Iterator<Item = Coordinate> {
        self.walk(sizes, through, |_| 1)
    }

    /// The coordinates that are first or last along each of these axes. Pieces shrink along an
    /// axis, so these few stand in for the whole mesh when costs are estimated.
    pub fn corners(self, sizes: &[usize]) -> impl Iterator<Item = Coordinate> {
        self.walk(sizes, &[], |size| (size - 1).max(1))
    }

    fn walk(
        self,
        sizes: &[usize],
        through: &[usize],
        stride: fn(usize) -> usize,
    ) -> impl Iterator<Item = Coordinate> {
        let mut first = ORIGIN;
        first[..through.len()].copy_from_slice(through);
        self.iter().for_each(|axis| first[axis] = 0);
        std::iter::successors(Some(first), move |previous| {
            let mut next = *previous;
            for axis in self.iter().rev() {
                next[axis] += stride(sizes[axis]);
                if next[axis] < sizes[axis] {
                    return Some(next);
                }
                next[axis] = 0;
            }
            None
        })
    }
}

impl FromIterator<usize> for Axes {
    fn from_iter<I: IntoIterator<Item = usize>>(axes: I) -> Self {
        axes.into_iter().map(Axes::one).collect()
    }
}

impl FromIterator<Axes> for Axes {
    fn from_iter<I: IntoIterator<Item = Axes>>(sets: I) -> Self {
        sets.into_iter().fold(Axes::NONE, Axes::bitor)
    }
}

impl BitOr for Axes {
    type Output = Axes;
    fn bitor(self, other: Axes) -> Axes {
        Axes(self.0 | other.0)
    }
}

impl BitOrAssign for Axes {
    fn bitor_assign(&mut self, other: Axes) {
        self.0 |= other.0;
    }
}

impl BitAnd for Axes {
    type Output = Axes;
    fn bitand(self, other: Axes) -> Axes {
        Axes(self.0 & other.0)
    }
}

impl Sub for Axes {
    type Output = Axes;
    fn sub(self, other: Axes) -> Axes {
        Axes(self.0 & !other.0)
    }
}
