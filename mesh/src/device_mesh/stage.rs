//! The meshes of a pipeline's stages.

use super::DeviceMesh;

/// What makes a mesh that of a pipeline stage. It has the axes of the whole mesh, and one rank along
/// the axis of the stages.
#[derive(Clone, Debug, PartialEq)]
pub struct Stage {
    /// Its number, from 0.
    pub index: usize,
    /// The mesh of the whole pipeline.
    pub whole: DeviceMesh,
    /// The axis of the stages, and this one's index along it. A pipeline of one stage has none.
    pub place: Option<(usize, usize)>,
}

/// The mesh of `stage`. A rank that `is_absent` has only shapes there, even if the stage is its own.
pub fn stage_mesh(stage: Stage, is_absent: bool) -> DeviceMesh {
    let whole = &stage.whole;
    let part = stage.place.map_or_else(|| whole.clone(), |(axis, at)| slices(whole, axis, &[at]));
    let (shape, ranks) = (part.shape().clone(), part.0.ranks.clone());
    DeviceMesh::build_with(part.world(), shape, ranks, None, Some(stage), is_absent)
}

/// The stage that `mesh` is of.
#[inline]
pub fn stage_of(mesh: &DeviceMesh) -> Option<&Stage> {
    mesh.0.stage.as_ref()
}

/// The mesh of the ranks of `whole` that have one of the ascending `indices` along `axis`.
pub fn slices(whole: &DeviceMesh, axis: usize, indices: &[usize]) -> DeviceMesh {
    let (size, stride) = (whole.sizes()[axis], whole.sizes()[axis + 1..].iter().product::<usize>());
    let lines = whole.ranks().chunks(size * stride);
    let ranks =
        lines.flat_map(|line| indices.iter().flat_map(move |at| &line[at * stride..][..stride]));
    let mut shape = whole.shape().clone();
    shape.sizes[axis] = indices.len();
    DeviceMesh::build(whole.world(), shape, ranks.copied().collect(), None)
}
