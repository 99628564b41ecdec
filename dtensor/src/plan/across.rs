//! Moves a tensor to another mesh of the same world, in one exchange.

use itertools::Itertools;
use shardwise_mesh::seam::{root, seen_from};
use shardwise_mesh::{Collective, DeviceMesh};
use shardwise_tensor::{Device, Reduction, Result, Tensor};
use smallvec::smallvec;

use super::packing::{Packed, Share};
use super::region::Region;
use super::routes::{Routes, carrying};
use crate::layout::Layout;

/// Whether the meshes are equal on every rank that has them. A slice can equal another mesh on its
/// own ranks alone.
#[inline]
pub(crate) fn is_one_mesh(a: &DeviceMesh, b: &DeviceMesh) -> bool {
    let same_ranks = |a: &DeviceMesh, b: &DeviceMesh| {
        std::ptr::eq(a.ranks(), b.ranks())
            || a.size() == b.size() && a.ranks().iter().all(|&r| b.coordinate_of(r).is_some())
    };
    a == b && (a.sizes().is_empty() || same_ranks(root(a), root(b)))
}

/// A rank's own mesh as a slice of the root of `other`, which it is on all of those ranks. Any other
/// mesh as it is.
fn as_slice(layout: &Layout, other: &DeviceMesh) -> Result<Layout> {
    let mesh = layout.mesh();
    if !mesh.sizes().is_empty() || *mesh != mesh.local() {
        return Ok(layout.clone());
    }
    Ok(Layout::replicated(layout.shape(), &root(other).submesh([""; 0])?))
}

/// This rank's piece under `to`. Neither layout may be pending.
///
/// A submesh is a different slice of its root on different ranks, so all ranks of both roots take
/// part, and each is supplied by its own slice of the source.
pub(crate) fn move_across(piece: &Tensor, from: &Layout, to: &Layout) -> Result<Tensor> {
    let (from, to) = (&as_slice(from, to.mesh())?, &as_slice(to, from.mesh())?);
    let (source, target, world) = (from.mesh(), to.mesh(), from.mesh().world());
    let (me, dtype) = (world.rank(), piece.dtype());
    let roots = [root(source), root(target)];
    let ranks =
        roots.into_iter().flat_map(DeviceMesh::ranks).copied().sorted().dedup().collect_vec();
    let shape_only = || Tensor::empty(&to.piece_shape(), dtype, Device::Meta);
    if roots.iter().all(|root| root.coordinate().is_none()) {
        return shape_only();
    }

    let (old, new) = (Region::held(from), Region::held(to));
    let wanted_at = |rank| seen_from(target, rank).coordinate_of(rank);
    let mut routes = Routes::default();
    for (member, &rank) in ranks.iter().enumerate() {
        if rank == me {
            if source.coordinate().is_some() && target.coordinate().is_some() {
                let old_part = old.overlap(to.dims(), to.here());
                routes.keep = old_part.zip(new.overlap(from.dims(), from.here()));
            }
            continue;
        }
        if supplier_at(from, me, rank).is_some()
            && let Some(region) = wanted_at(rank).and_then(|at| old.overlap(to.dims(), &at))
        {
            routes.send.push((member, region));
        }
        if target.coordinate().is_some()
            && let Some(at) = supplier_at(from, rank, me)
            && let Some(region) = new.overlap(from.dims(), &at)
        {
            routes.receive.push((member, region));
        }
    }

    let piece = match source.coordinate() {
        Some(_) => piece.clone(),
        None => Tensor::empty(&[0], dtype, world.device())?,
    };
    let new_shape = target.coordinate().map_or(smallvec![0], |_| to.piece_shape());
    let shares = smallvec![Share { piece, routes, new_shape }];
    // The slices of a submesh have origins of their own, and outsiders have none.
    let _whole = carrying(from.shape(), 0, [(from, to)]);
    let packed =
        Packed::start(&world.group(&ranks)?, Collective::AllToAll, Reduction::Sum, shares)?;
    let arrived = packed.wait()?.remove(0);
    target.coordinate().map_or_else(shape_only, |_| Ok(arrived))
}

/// The coordinate of `giver` in the source, if it is the replica that serves `taker`. A rank of
/// the source is served by the replicas in line with it, and outsiders take turns.
fn supplier_at(from: &Layout, giver: usize, taker: usize) -> Option<Vec<usize>> {
    let (slice, replicas) = (seen_from(from.mesh(), taker), from.replica_axes());
    let (at, sizes) = (slice.coordinate_of(giver)?, slice.sizes());
    let turn = match slice.coordinate_of(taker) {
        Some(own) => replicas.position(sizes, &own),
        None => taker % replicas.ranks(sizes),
    };
    (replicas.position(sizes, &at) == turn).then_some(at)
}
