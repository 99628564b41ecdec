//! What the gradients of different ranks are to each other, where no layout says it.
//!
//! A layout relates the ranks of its own mesh. When pieces, or a submesh's tensors, went into a
//! tensor on a larger mesh, their gradients are terms of one sum over that mesh. Along the axes that
//! replicated the tensor, each rank has a copy of the same term. A leaf that belongs to one rank
//! wants its copy, while a sum over ranks must count one, so the copies are dropped only there.

use shardwise_mesh::DeviceMesh;
use shardwise_mesh::seam::root;
use shardwise_tensor::{Result, ensure};

use crate::layout::Axes;
use crate::{DTensor, Layout};

#[derive(Clone)]
pub(crate) struct Terms {
    mesh: DeviceMesh,
    copies: Axes,
    /// Axes on which copies were dropped early, to be added to terms that were none.
    dropped: Axes,
}

impl Terms {
    /// For the pieces of a tensor in `layout`, whose own gradient had `outer`.
    pub fn of_pieces(layout: &Layout, outer: Option<Terms>) -> Option<Self> {
        let (mesh, replicas) = (layout.mesh(), layout.replica_axes());
        match outer {
            Some(outer) => {
                let lines = replicas.members(mesh.sizes(), layout.here());
                let ranks: Vec<_> = lines.map(|at| rank_at(mesh, &at)).collect();
                Some(Self {
                    copies: outer.copies | axes_within(&outer.mesh, |r| ranks.contains(&r)),
                    ..outer
                })
            }
            None if mesh.sizes().is_empty() => None,
            None => Some(Self { mesh: mesh.clone(), copies: replicas, dropped: Axes::NONE }),
        }
    }

    /// Readies `gradient` for a sum over the ranks that `is_summed` admits. Gives it with its copies
    /// dropped, and what still holds beyond those ranks.
    pub fn before_sum(
        self,
        gradient: DTensor,
        is_summed: impl Fn(usize) -> bool,
    ) -> Result<(DTensor, Self)> {
        let summed = axes_within(&self.mesh, is_summed);
        let gradient = self.counted_once(&gradient, self.copies & summed)?;
        Ok((
            gradient,
            Self { copies: self.copies - summed, dropped: self.dropped - summed, ..self },
        ))
    }

    /// These, unless `mesh` has all their ranks, so that its layouts say it all.
    pub fn beyond(self, mesh: &DeviceMesh) -> Option<Self> {
        (axes_within(&self.mesh, has(mesh)) != Axes::spanning(self.mesh.sizes())).then_some(self)
    }

    /// Whether `rank` is in another slice of the same mesh, and so has a whole sum of its own.
    pub fn is_in_another_slice(&self, rank: usize) -> bool {
        !has(&self.mesh)(rank) && has(root(&self.mesh))(rank) && self.mesh.coordinate().is_some()
    }

    /// The axes of `mesh` along which the ranks hold terms of one sum.
    pub fn summed_axes(&self, mesh: &DeviceMesh) -> Axes {
        let has_outsiders = !mesh.ranks().iter().copied().all(has(root(&self.mesh)));
        axes_within(mesh, |rank| has_outsiders || !self.is_in_another_slice(rank))
    }

    /// Refuses a gradient that goes to one rank's own leaves, after other ranks' copies were dropped.
    pub(super) fn check_complete(&self) -> Result<()> {
        ensure!(
            self.dropped.is_empty(),
            "a leaf of one rank or submesh went into a replicated result both as a replica and as a \
             term of a sum over mesh [{}], so it has no one gradient; make it a leaf on that mesh, and \
             take its piece with to_local",
            self.mesh
        );
        Ok(())
    }

    /// What a gradient on `mesh` that came with no terms is, on this mesh. Pieces are terms, and
    /// the tensors of a submesh are copies.
    pub(super) fn implied_on(&self, mesh: &DeviceMesh) -> Self {
        let beyond = Axes::spanning(self.mesh.sizes()) - axes_within(&self.mesh, has(mesh));
        let copies = if mesh.sizes().is_empty() { Axes::NONE } else { beyond };
        Self { mesh: self.mesh.clone(), copies, dropped: Axes::NONE }
    }

    /// The terms under which gradients with these and with `other` can be added.
    pub(super) fn common(&self, other: &Self) -> Result<Self> {
        let (mesh, is_same) = (self.mesh.clone(), self.mesh == other.mesh);
        ensure!(
            is_same
                || mesh.size() == other.mesh.size()
                    && mesh.ranks().iter().copied().all(has(&other.mesh)),
            "one piece went into tensors on both {mesh:?} and {:?}, whose gradients can't be added; \
             make the tensor on one of them, and move it to the other with to_mesh",
            other.mesh
        );
        let copies = if is_same { self.copies & other.copies } else { Axes::NONE };
        let lost = (self.copies | other.copies | self.dropped | other.dropped) - copies;
        let dropped = if is_same || lost.is_empty() { lost } else { Axes::spanning(mesh.sizes()) };
        Ok(Self { mesh, copies, dropped })
    }

    /// `gradient`, which came with these, as one that has the `common` terms.
    pub(super) fn converted(&self, gradient: &DTensor, common: &Self) -> Result<DTensor> {
        self.counted_once(gradient, self.copies - common.copies)
    }

    fn counted_once(&self, gradient: &DTensor, copies: Axes) -> Result<DTensor> {
        let at = self.mesh.coordinate().unwrap_or_default();
        if copies.iter().all(|axis| at.get(axis).is_none_or(|&index| index == 0)) {
            return Ok(gradient.clone());
        }
        gradient.zeroed_here()
    }
}

/// Whether a rank is one of those of `mesh`.
pub(crate) fn has(mesh: &DeviceMesh) -> impl Fn(usize) -> bool {
    |rank| mesh.coordinate_of(rank).is_some()
}

fn rank_at(mesh: &DeviceMesh, at: &[usize]) -> usize {
    mesh.ranks()[Axes::spanning(mesh.sizes()).position(mesh.sizes(), at)]
}

/// The axes of `mesh` along which, from this rank, all ranks are admitted.
pub(crate) fn axes_within(mesh: &DeviceMesh, admits: impl Fn(usize) -> bool) -> Axes {
    let (sizes, here) = (mesh.sizes(), mesh.coordinate().unwrap_or_default());
    let is_within =
        |&axis: &usize| Axes::one(axis).members(sizes, here).all(|at| admits(rank_at(mesh, &at)));
    Axes::spanning(sizes).iter().filter(is_within).collect()
}
