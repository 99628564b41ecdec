//! The layout that the ranks' pieces add up to.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use itertools::Itertools;
use shardwise_mesh::DeviceMesh;
use shardwise_mesh::seam::{Exchange, group_over, rank_of, take_own_errors};
use shardwise_tensor::seam::raw;
use shardwise_tensor::{Result, Tensor, ensure};

use crate::layout::{Axes, Coordinate, Dim, ORIGIN, Shape};
use crate::origin::{Origin, has_peers};
use crate::{Layout, Placement, lock};

/// The cut dims whose pieces a rank outside their mesh took last. It hears nothing of the members'
/// pieces, so it takes one that is as long as before to come from a dim that is as long as before.
#[derive(Default)]
pub(crate) struct CutSizes(Mutex<VecDeque<(Arc<[usize]>, Dim)>>);

impl CutSizes {
    const KEPT: usize = 64;

    pub fn note(layout: &Layout) {
        let mesh = layout.mesh();
        if mesh.coordinate().is_none() {
            let sizes = rank_of(mesh.world()).shared::<Self>();
            let mut sizes = lock(&sizes.0);
            for dim in layout.dims().iter().filter(|dim| !dim.is_whole()) {
                sizes.push_front((mesh.ranks().into(), dim.clone()));
            }
            sizes.truncate(Self::KEPT);
        }
    }

    fn find(mesh: &DeviceMesh, axes: Axes, first_piece: usize) -> Option<usize> {
        let sizes = rank_of(mesh.world()).shared::<Self>();
        let fits = |(ranks, dim): &&(Arc<[usize]>, Dim)| {
            **ranks == *mesh.ranks() && dim.axes() == axes && dim.len_at(&ORIGIN) == first_piece
        };
        lock(&sizes.0).iter().find(fits).map(|(_, dim)| dim.size())
    }
}

/// The layout of the tensor of which each rank gives its `piece`, and its origin.
pub(crate) fn agree_on_layout(
    piece: &Tensor,
    mesh: &DeviceMesh,
    placements: &[Placement],
) -> Result<(Layout, Origin)> {
    let (sizes, ndim, mut mine) = (mesh.sizes(), piece.ndim(), piece.shape().to_vec());
    let all = Axes::spanning(sizes);
    let replicas: Axes =
        all.iter().filter(|&axis| placements[axis] == Placement::Replicate).collect();
    if !replicas.is_empty() {
        mine.push(if has_peers(mesh) && !piece.is_meta() {
            raw::checksum(piece)? as usize
        } else {
            0
        });
    }
    let told = match mesh.coordinate() {
        Some(_) => Exchange::new(group_over(mesh, &all.to_list())?)?.all_gather(&mine)?,
        None => mine.repeat(mesh.size()),
    };
    let told_at = |at: &[usize]| &told[all.position(sizes, at) * mine.len()..][..mine.len()];
    let shape_at = |at: &[usize]| &told_at(at)[..ndim];

    let total = |dim: usize| {
        let cuts = |placement: &Placement| match placement {
            Placement::Shard(shard) => {
                shard.dim() == dim as isize || shard.dim() == dim as isize - ndim as isize
            }
            _ => false,
        };
        let axes: Axes = placements.iter().positions(cuts).collect();
        let known =
            mesh.coordinate().is_none().then(|| CutSizes::find(mesh, axes, mine[dim])).flatten();
        known.unwrap_or_else(|| axes.members(sizes, &[]).map(|at| shape_at(&at)[dim]).sum())
    };
    let layout = Layout::new((0..ndim).map(total).collect::<Shape>(), mesh, placements)?;
    for (at, rank) in
        all.members(sizes, &[]).zip(mesh.ranks()).filter(|_| mesh.coordinate().is_some())
    {
        let expected: Shape = layout.dims().iter().map(|dim| dim.len_at(&at)).collect();
        ensure!(
            shape_at(&at) == &expected[..],
            "the pieces add up to {layout:?}, of which rank {rank} would hold {expected:?}, \
             but it gave {:?}",
            shape_at(&at)
        );
    }
    let checksum = || Ok(mine[ndim] as u64);
    let origin = Origin::next_on(mesh, "from_local")?
        .with(take_own_errors(mesh.world()))
        .and(&Origin::of_replica(mesh, replicas, "pieces", checksum)?);
    let stray = |at: Coordinate| {
        let first = replicas.members(sizes, &at).next()?;
        let ranks = [first, at].map(|at| mesh.ranks()[all.position(sizes, &at)]);
        (told_at(&first) != told_at(&at)).then_some(ranks)
    };
    Ok((
        layout,
        all.members(sizes, &[]).find_map(stray).map_or(origin, |ranks| origin.astray(ranks)),
    ))
}
