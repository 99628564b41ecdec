//! Ranks arranged along named axes.

mod shape;
mod stage;

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::{Arc, Mutex, OnceLock};

use itertools::Itertools;
use shardwise_tensor::{Call, Device, Result, ensure, usage};

pub use shape::{MAX_AXES, MeshShape};
pub use stage::{Stage, slices, stage_mesh, stage_of};

use crate::members::{MAX_RANKS, Members, abridged, check_ranks};
use crate::monitor::Membership;
use crate::sync::lock;
use crate::world::{Group, World};

/// Ranks arranged in a grid whose axes have names.
///
/// Making, slicing and reshaping a mesh communicate nothing, so ranks may do them in any order, or
/// not at all. A rank may hold a mesh that it is not in.
///
/// ```
/// # use shardwise_mesh::{DeviceMesh, World};
/// //        tp
/// //      0  1  2
/// // dp   3 [4] 5
/// let mesh = DeviceMesh::new(&World::fake(4, 6)?, [("dp", 2), ("tp", 3)])?;
/// assert_eq!(mesh.coordinate(), Some(&[1, 1][..]));
/// assert_eq!(mesh.submesh(["tp"])?.ranks(), [3, 4, 5]);
/// assert_eq!(mesh.group("dp")?.ranks(), [1, 4]);
/// # Ok::<(), shardwise_tensor::Error>(())
/// ```
#[derive(Clone)]
pub struct DeviceMesh(Arc<Inner>);

struct Inner {
    world: World,
    shape: MeshShape,
    ranks: Arc<[usize]>,
    /// Positions in `ranks`, by ascending rank.
    by_rank: Vec<usize>,
    coordinate: Option<Vec<usize>>,
    /// The mesh that this one is a slice of, and the axes of it that the slice runs along.
    origin: Option<(DeviceMesh, Vec<usize>)>,
    stage: Option<Stage>,
    /// Whether this rank takes itself to be outside, even if it is one of `ranks`.
    is_absent: bool,
    groups: Mutex<Vec<(Vec<usize>, Group)>>,
    local: OnceLock<DeviceMesh>,
}

impl DeviceMesh {
    /// Arranges all ranks of `world` in row-major order: the last axis has neighbouring ranks.
    #[track_caller]
    pub fn new(
        world: &World,
        axes: impl IntoIterator<Item = (impl Into<String>, usize)>,
    ) -> Result<Self> {
        let _call = Call::enter("DeviceMesh::new");
        let shape = MeshShape::new(axes)?;
        let (needed, size) = (shape.size(), world.size());
        ensure!(needed == size, "mesh {shape} needs {needed} ranks, but the world has {size}");
        Ok(Self::build(world, shape, (0..size).collect(), None))
    }

    /// Arranges the given ranks in row-major order. They may be any of the world's, in any order.
    #[track_caller]
    pub fn with_ranks(
        world: &World,
        axes: impl IntoIterator<Item = (impl Into<String>, usize)>,
        ranks: impl IntoIterator<Item = usize>,
    ) -> Result<Self> {
        let _call = Call::enter("DeviceMesh::with_ranks");
        let shape = MeshShape::new(axes)?;
        let ranks: Arc<[_]> = ranks.into_iter().take(MAX_RANKS + 1).collect();
        check_ranks(&ranks, world.size())?;
        let (needed, given) = (shape.size(), ranks.len());
        ensure!(needed == given, "mesh {shape} needs {needed} ranks, but {given} were given");
        Ok(Self::build(world, shape, ranks, None))
    }

    fn build(
        world: &World,
        shape: MeshShape,
        ranks: Arc<[usize]>,
        origin: Option<(DeviceMesh, Vec<usize>)>,
    ) -> Self {
        let is_absent = origin.as_ref().is_some_and(|(parent, _)| parent.0.is_absent);
        Self::build_with(world, shape, ranks, origin, None, is_absent)
    }

    fn build_with(
        world: &World,
        shape: MeshShape,
        ranks: Arc<[usize]>,
        origin: Option<(DeviceMesh, Vec<usize>)>,
        stage: Option<Stage>,
        is_absent: bool,
    ) -> Self {
        let mut inner = Inner {
            world: world.clone(),
            by_rank: (0..ranks.len()).sorted_unstable_by_key(|&at| ranks[at]).collect(),
            stage,
            is_absent,
            shape,
            ranks,
            coordinate: None,
            origin,
            groups: Mutex::default(),
            local: OnceLock::new(),
        };
        inner.coordinate = inner.coordinate_of(world.rank()).filter(|_| !is_absent);
        Self(Arc::new(inner))
    }

    /// The slice through this rank along the named axes, in the order given. A rank outside the
    /// mesh gets the first slice.
    #[track_caller]
    pub fn submesh(&self, names: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self> {
        let _call = Call::enter("submesh");
        let axes = self.axes(names)?;
        let shape = MeshShape::new(axes.iter().map(|&axis| self.named_size(axis)))?;
        Ok(self.slice(self.world().rank(), axes, shape))
    }

    /// Merges the named axes, row-major in the order given, into one that stands where the
    /// earliest of them stood. The other axes stay.
    #[track_caller]
    pub fn flatten(
        &self,
        names: impl IntoIterator<Item = impl AsRef<str>>,
        new_name: impl Into<String>,
    ) -> Result<Self> {
        let _call = Call::enter("flatten");
        let merged = self.axes(names)?;
        let at = *merged.iter().min().ok_or_else(|| usage!("name at least one axis to flatten"))?;
        let mut axes = (0..self.sizes().len()).filter(|axis| !merged.contains(axis)).collect_vec();
        let mut shape = axes.iter().map(|&axis| self.named_size(axis)).collect_vec();
        shape
            .insert(at, (new_name.into(), merged.iter().map(|&axis| self.sizes()[axis]).product()));
        axes.splice(at..at, merged);
        Ok(self.slice(self.world().rank(), axes, MeshShape::new(shape)?))
    }

    /// Splits the named axis into `axes`, row-major.
    #[track_caller]
    pub fn unflatten(
        &self,
        name: impl AsRef<str>,
        axes: impl IntoIterator<Item = (impl Into<String>, usize)>,
    ) -> Result<Self> {
        let _call = Call::enter("unflatten");
        let (name, parts) = (name.as_ref(), MeshShape::new(axes)?);
        let at = self.axis(name)?;
        let (size, made) = (self.sizes()[at], parts.size());
        ensure!(size == made, "axis {name:?} has {size} ranks, but {parts} makes {made}");
        let mut shape = self.shape().into_iter().collect_vec();
        shape.splice(at..=at, parts);
        let all = (0..self.sizes().len()).collect();
        Ok(self.slice(self.world().rank(), all, MeshShape::new(shape)?))
    }

    /// The world that its ranks belong to.
    pub fn world(&self) -> &World {
        &self.0.world
    }

    /// Where this rank keeps its tensors.
    pub fn device(&self) -> Device {
        self.0.world.device()
    }

    /// Its axes.
    pub fn shape(&self) -> &MeshShape {
        &self.0.shape
    }

    /// Its axes' names.
    pub fn names(&self) -> &[String] {
        &self.0.shape.names
    }

    /// Its axes' sizes.
    pub fn sizes(&self) -> &[usize] {
        &self.0.shape.sizes
    }

    /// The number of its ranks.
    pub fn size(&self) -> usize {
        self.0.ranks.len()
    }

    /// The position of the axis called `name`. The error suggests the nearest name.
    #[track_caller]
    pub fn axis(&self, name: impl AsRef<str>) -> Result<usize> {
        let _call = Call::enter("axis");
        self.0.shape.axis(name.as_ref())
    }

    /// Its ranks in the world, in row-major order.
    pub fn ranks(&self) -> &[usize] {
        &self.0.ranks
    }

    /// This rank's index along each axis, or `None` if it is outside the mesh.
    pub fn coordinate(&self) -> Option<&[usize]> {
        self.0.coordinate.as_deref()
    }

    /// The coordinate of any rank of the world.
    pub fn coordinate_of(&self, world_rank: usize) -> Option<Vec<usize>> {
        self.0.coordinate_of(world_rank)
    }

    /// The ranks that differ from this one only along the named axis.
    #[track_caller]
    pub fn group(&self, name: impl AsRef<str>) -> Result<Group> {
        let _call = Call::enter("group");
        group_over(self, &[self.axis(name)?])
    }

    /// All of its ranks.
    #[track_caller]
    pub fn whole_group(&self) -> Result<Group> {
        group_over(self, &(0..self.sizes().len()).collect_vec())
    }

    /// This rank alone: a mesh with no axes. It is equal for all meshes of a rank.
    pub fn local(&self) -> Self {
        let rank = self.world().rank();
        match &self.0.origin {
            Some((parent, _)) => parent.local(),
            None if self.sizes().is_empty() && self.ranks() == [rank] => self.clone(),
            None => {
                let shape = || MeshShape { names: Vec::new(), sizes: Vec::new() };
                let alone = || Self::build(self.world(), shape(), [rank].into(), None);
                self.0.local.get_or_init(alone).clone()
            }
        }
    }

    fn named_size(&self, axis: usize) -> (String, usize) {
        (self.names()[axis].clone(), self.sizes()[axis])
    }

    fn axes(&self, names: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Vec<usize>> {
        let axes: Vec<_> = names.into_iter().map(|name| self.axis(name)).try_collect()?;
        self.check_axes(&axes)?;
        Ok(axes)
    }

    fn check_axes(&self, axes: &[usize]) -> Result<()> {
        for (at, &axis) in axes.iter().enumerate() {
            ensure!(axis < self.sizes().len(), "mesh {self} has no axis number {axis}");
            ensure!(!axes[..at].contains(&axis), "mesh axis {:?} is repeated", self.names()[axis]);
        }
        Ok(())
    }

    /// The slice through `rank` along `axes`, given another shape of the same size.
    fn slice(&self, rank: usize, axes: Vec<usize>, shape: MeshShape) -> Self {
        Self::build(self.world(), shape, self.ranks_along(rank, &axes), Some((self.clone(), axes)))
    }

    fn ranks_along(&self, rank: usize, axes: &[usize]) -> Arc<[usize]> {
        let sizes = self.sizes();
        let mut positions = vec![self.0.position_of(rank).unwrap_or(0)];
        for &axis in axes {
            let (size, stride) = (sizes[axis], sizes[axis + 1..].iter().product::<usize>());
            let line = |position: usize| {
                let first = position - position / stride % size * stride;
                (0..size).map(move |index| first + index * stride)
            };
            positions = positions.into_iter().flat_map(line).collect();
        }
        positions.into_iter().map(|position| self.0.ranks[position]).collect()
    }
}

impl Inner {
    fn position_of(&self, rank: usize) -> Option<usize> {
        let found = self.by_rank.binary_search_by_key(&rank, |&at| self.ranks[at]);
        found.ok().map(|at| self.by_rank[at])
    }

    fn coordinate_of(&self, rank: usize) -> Option<Vec<usize>> {
        let mut position = self.position_of(rank)?;
        let mut coordinate = self.shape.sizes.clone();
        for index in coordinate.iter_mut().rev() {
            (position, *index) = (position / *index, position % *index);
        }
        Some(coordinate)
    }
}

/// The ranks that differ from this one only along `axes`, row-major in the order given.
#[track_caller]
pub fn group_over(mesh: &DeviceMesh, axes: &[usize]) -> Result<Group> {
    let mut groups = lock(&mesh.0.groups);
    if let Some((_, group)) = groups.iter().find(|(known, _)| known == axes) {
        return Ok(group.clone());
    }
    let _call = Call::enter("group_over");
    mesh.check_axes(axes)?;
    let rank = if mesh.0.is_absent { usize::MAX } else { mesh.world().rank() };
    let names = axes.iter().map(|&axis| mesh.names()[axis].clone()).collect_vec();
    let members = Members::new(mesh.ranks_along(rank, axes), false);
    let membership = Membership::new(rank, members, names.join("+").into(), names.into());
    let group = Group::new(mesh.world(), membership);
    groups.push((axes.to_vec(), group.clone()));
    Ok(group)
}

/// The mesh from [`DeviceMesh::new`] or [`DeviceMesh::with_ranks`] that `mesh` was derived from.
pub fn root(mesh: &DeviceMesh) -> &DeviceMesh {
    mesh.0.origin.as_ref().map_or(mesh, |(parent, _)| root(parent))
}

/// The slice that the calls which made `mesh` give on another rank. For a rank outside the root, it
/// is the first slice.
pub fn seen_from(mesh: &DeviceMesh, world_rank: usize) -> DeviceMesh {
    match &mesh.0.origin {
        Some((parent, axes)) if mesh.0.position_of(world_rank).is_none() => {
            seen_from(parent, world_rank).slice(world_rank, axes.clone(), mesh.shape().clone())
        }
        _ => mesh.clone(),
    }
}

/// Meshes of different ranks or launches differ, however they are arranged.
impl PartialEq for DeviceMesh {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
            || (self.0.shape == other.0.shape
                && self.0.ranks == other.0.ranks
                && (&self.0.stage, self.0.is_absent) == (&other.0.stage, other.0.is_absent)
                && self.world().is_same(other.world()))
    }
}

impl Eq for DeviceMesh {}

impl Hash for DeviceMesh {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (&self.0.shape, self.0.ranks[0]).hash(state);
    }
}

impl fmt::Display for DeviceMesh {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.shape.fmt(f)
    }
}

impl fmt::Debug for DeviceMesh {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "DeviceMesh({self} over [{}]", abridged(self.ranks()))?;
        self.0.stage.iter().try_for_each(|stage| write!(f, ", stage {}", stage.index))?;
        f.write_str(")")
    }
}
