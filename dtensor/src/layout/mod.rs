//! Where the elements of a tensor lie on a mesh.

mod axes;
mod dim;
mod overlap;
mod picture;
mod placement;
mod translate;

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use itertools::Itertools;
use shardwise_mesh::DeviceMesh;
use shardwise_tensor::{Call, Device, Reduction, Result, Tensor, ensure, usage};
use smallvec::SmallVec;

pub(crate) use axes::{Axes, Coordinate, ORIGIN};
pub(crate) use dim::{Cut, Dim, Factor, Runs, positions};
pub use placement::{Placement, Placements, Shard};

pub(crate) type Shape = SmallVec<[usize; 6]>;
pub(crate) type DimList = SmallVec<[Dim; 4]>;

/// A tensor's global shape, its mesh, and which rank holds what.
///
/// Layouts are kept in a normal form, so two spellings of one layout compare equal, and an axis
/// of size 1 is replicated whatever it was given.
///
/// ```
/// # use shardwise_dtensor::Layout;
/// # use shardwise_mesh::{DeviceMesh, World};
/// let mesh = DeviceMesh::new(&World::fake(1, 2)?, [("tp", 2)])?;
/// // Three heads of 64 on two ranks: the second rank holds the last head.
/// let layout = Layout::new([192, 8], &mesh, "S(0,unit=64)")?;
/// assert_eq!(layout.held(), [[128..192], [0..8]]);
/// # Ok::<(), shardwise_tensor::Error>(())
/// ```
#[derive(Clone, PartialEq, Eq)]
pub struct Layout(Arc<Parts>);

#[derive(PartialEq)]
struct Parts {
    shape: Shape,
    dims: DimList,
    cut: Axes,
    pending: Axes,
    /// `Sum` when nothing is pending.
    reduction: Reduction,
    mesh: DeviceMesh,
}

impl Eq for Parts {}

impl Layout {
    /// The layout that `placements` give a tensor of `shape`.
    #[track_caller]
    pub fn new(
        shape: impl AsRef<[usize]>,
        mesh: &DeviceMesh,
        placements: impl Placements,
    ) -> Result<Self> {
        let _call = Call::enter("Layout::new");
        let shape = shape.as_ref();
        check_shape(shape)?;
        Self::replicated(shape, mesh).place(placements.on(mesh)?.into_iter().enumerate().collect())
    }

    /// This layout with other placements on the named axes, and the same on the rest. New cuts
    /// divide what the remaining cuts leave.
    #[track_caller]
    pub fn with(
        &self,
        changes: impl IntoIterator<Item = (impl AsRef<str>, Placement)>,
    ) -> Result<Self> {
        let _call = Call::enter("Layout::with");
        self.place(placement::by_index(self.mesh(), changes)?)
    }

    /// This layout once its pending reduction is carried out.
    #[must_use]
    pub fn reduced(&self) -> Self {
        self.with_pending(Axes::NONE, Reduction::Sum)
    }

    /// The mesh.
    pub fn mesh(&self) -> &DeviceMesh {
        &self.0.mesh
    }

    /// The shape of the whole tensor.
    pub fn shape(&self) -> &[usize] {
        &self.0.shape
    }

    /// The shape of this rank's piece.
    pub fn local_shape(&self) -> Vec<usize> {
        self.piece_shape().to_vec()
    }

    /// The indices that this rank holds: for each dim, ascending ranges. Its piece is their
    /// product, in the same order.
    pub fn held(&self) -> Vec<Vec<Range<usize>>> {
        self.dims().iter().map(|dim| dim.runs_at(self.here()).into_vec()).collect()
    }

    /// [`held`](Self::held) for any rank of the world, or `None` if it is outside the mesh.
    pub fn held_by(&self, rank: usize) -> Option<Vec<Vec<Range<usize>>>> {
        let at = self.mesh().coordinate_of(rank)?;
        Some(self.dims().iter().map(|dim| dim.runs_at(&at).into_vec()).collect())
    }

    /// Whether every rank holds the whole value.
    pub fn is_replicated(&self) -> bool {
        (self.0.cut | self.0.pending).is_empty()
    }

    /// Whether a reduction is still to be carried out.
    pub fn is_pending(&self) -> bool {
        !self.0.pending.is_empty()
    }

    /// Whether this rank is the first of those that hold its piece. Counting or saving only such
    /// ranks' pieces counts replicas once.
    pub fn is_first_replica(&self) -> bool {
        self.mesh().coordinate().is_some() && self.is_first_along(self.replica_axes())
    }
}

impl Layout {
    pub(crate) fn replicated(shape: &[usize], mesh: &DeviceMesh) -> Self {
        let dims = shape.iter().map(|&size| Dim::whole(size)).collect();
        Self::from_dims(mesh, dims, Axes::NONE, Reduction::Sum)
    }

    /// No axis may cut twice, or both cut and be pending.
    pub(crate) fn from_dims(
        mesh: &DeviceMesh,
        dims: DimList,
        pending: Axes,
        reduction: Reduction,
    ) -> Self {
        let cut = cut_axes(&dims);
        debug_assert!(!cut.meets(pending));
        let reduction = if pending.is_empty() { Reduction::Sum } else { reduction };
        let shape = dims.iter().map(Dim::size).collect();
        Self(Arc::new(Parts { shape, dims, cut, pending, reduction, mesh: mesh.clone() }))
    }

    pub(crate) fn with_dims(&self, dims: DimList) -> Self {
        if dims == self.0.dims {
            return self.clone();
        }
        Self::from_dims(self.mesh(), dims, self.0.pending, self.0.reduction)
    }

    pub(crate) fn with_dim(&self, index: usize, dim: Dim) -> Self {
        let mut dims = self.0.dims.clone();
        dims[index] = dim;
        self.with_dims(dims)
    }

    pub(crate) fn with_whole(&self, index: usize) -> Self {
        self.with_dim(index, Dim::whole(self.shape()[index]))
    }

    pub(crate) fn with_pending(&self, pending: Axes, reduction: Reduction) -> Self {
        if pending == self.0.pending && (pending.is_empty() || reduction == self.0.reduction) {
            return self.clone();
        }
        Self::from_dims(self.mesh(), self.0.dims.clone(), pending, reduction)
    }

    pub(crate) fn dims(&self) -> &[Dim] {
        &self.0.dims
    }

    pub(crate) fn numel(&self) -> usize {
        self.shape().iter().product()
    }

    pub(crate) fn cut_axes(&self) -> Axes {
        self.0.cut
    }

    pub(crate) fn pending_axes(&self) -> Axes {
        self.0.pending
    }

    pub(crate) fn replica_axes(&self) -> Axes {
        Axes::spanning(self.mesh().sizes()) - self.0.cut - self.0.pending
    }

    pub(crate) fn reduction(&self) -> Reduction {
        self.0.reduction
    }

    pub(crate) fn cut_by(&self, axis: usize) -> Cut {
        Cut { axis, parts: self.mesh().sizes()[axis] }
    }

    /// This rank's coordinate. A rank outside the mesh follows the first rank, on shapes alone.
    pub(crate) fn here(&self) -> &[usize] {
        self.mesh().coordinate().unwrap_or(&ORIGIN)
    }

    /// Where this rank keeps its piece.
    pub(crate) fn device(&self) -> Device {
        self.mesh().coordinate().map_or(Device::Meta, |_| self.mesh().device())
    }

    pub(crate) fn is_first_along(&self, axes: Axes) -> bool {
        axes.iter().all(|axis| self.here()[axis] == 0)
    }

    pub(crate) fn piece_shape(&self) -> Shape {
        self.dims().iter().map(|dim| dim.len_at(self.here())).collect()
    }

    pub(crate) fn runs(&self, dim: usize) -> Runs {
        self.dims()[dim].runs_at(self.here())
    }

    pub(crate) fn name_axes(&self, axes: Axes) -> String {
        axes.iter().map(|axis| &self.mesh().names()[axis]).join(",")
    }
}

pub(crate) fn cut_axes(dims: &[Dim]) -> Axes {
    dims.iter().map(Dim::axes).collect()
}

/// The number of elements that the rank at `at` holds.
pub(crate) fn elements_at(dims: &[Dim], at: &[usize]) -> usize {
    dims.iter().map(|dim| dim.len_at(at)).product()
}

/// Refuses a shape whose size in bytes could overflow.
pub(crate) fn check_shape(shape: &[usize]) -> Result<()> {
    const MAX_ELEMENTS: usize = 1 << 56;
    let limit = Tensor::MAX_DIMS;
    ensure!(shape.len() <= limit, "shape {shape:?} has more than {limit} dims");
    let elements = shape.iter().try_fold(1_usize, |total, &size| total.checked_mul(size.max(1)));
    ensure!(
        elements.is_some_and(|elements| elements <= MAX_ELEMENTS),
        "shape {shape:?} has more than 2^56 elements"
    );
    Ok(())
}

/// Turns a dim that may count from the end into an index into `shape`.
pub(crate) fn resolve_dim(dim: isize, shape: &[usize]) -> Result<usize> {
    let index = if dim < 0 { shape.len().checked_add_signed(dim) } else { Some(dim as usize) };
    index
        .filter(|&index| index < shape.len())
        .ok_or_else(|| usage!("dim {dim} is out of range for shape {shape:?}"))
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.placements().as_slice() {
            [] => f.write_str("local"),
            placements => write!(f, "{}", placements.iter().format(",")),
        }
    }
}

impl fmt::Debug for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} as {self} on {}", self.shape(), self.mesh())
    }
}
