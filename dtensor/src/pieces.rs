//! The layout that the ranks' pieces add up to.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use itertools::Itertools;
use shardwise_mesh::DeviceMesh;
use shardwise_mesh::seam::{Exchange, group_over, rank_of};
use shardwise_tensor::{Result, ensure};

use crate::layout::{Axes, Dim, ORIGIN, Shape};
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

pub(crate) fn agree_on_layout(
    mine: &[usize],
    mesh: &DeviceMesh,
    placements: &[Placement],
) -> Result<Layout> {
    let (sizes, ndim) = (mesh.sizes(), mine.len());
    let all = Axes::spanning(sizes);
    let shapes = match mesh.coordinate() {
        Some(_) => Exchange::new(group_over(mesh, &all.to_list())?)?.all_gather(mine)?,
        None => mine.repeat(mesh.size()),
    };
    let shape_at = |at: &[usize]| &shapes[all.position(sizes, at) * ndim..][..ndim];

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
    Ok(layout)
}
