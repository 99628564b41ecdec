//! A fingerprint of what a tensor was computed from, which is the same on all ranks of its mesh.
//!
//! Values enter a mesh by a claim: that every rank gave the same whole, or that replicas gave the
//! same piece. Each operator mixes its inputs' origins, and each collective compares its input's.
//! So ranks whose weights, data or seeds differ get an error, at no cost in messages.

use std::hash::Hash;

use shardwise_mesh::seam::{fingerprint, group_over, next_number, note_claim, note_read, rank_of};
use shardwise_mesh::{Backend, DeviceMesh, MAX_AXES};
use shardwise_tensor::{Error, ErrorKind, Result, Scalar};

use crate::layout::{Axes, Layout};

/// What a tensor was computed from. The default is that of a constant.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[must_use]
pub struct Origin {
    /// Of all that went into it and is the same on the whole mesh.
    values: u64,
    /// Of the pieces that went into it and are the same only along that axis.
    along: [u32; MAX_AXES],
    /// Like `values`, but of which claims went into it, whatever their values.
    identity: u64,
    /// Two ranks that are known to have given different pieces as replicas.
    strays: Option<[u32; 2]>,
    /// On a rank's own mesh, which piece of a distributed tensor it came from. Replicas have the same.
    pub(crate) piece: Option<u32>,
}

fn mix(first: u64, second: u64) -> u64 {
    let product = (first.rotate_left(23) ^ second).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    product ^ product >> 32
}

impl Origin {
    /// That of a tensor which is computed from this one and `other`.
    #[inline]
    pub fn and(mut self, other: &Self) -> Self {
        if other.along != [0; MAX_AXES] {
            for (mine, theirs) in self.along.iter_mut().zip(other.along) {
                *mine = mix(u64::from(*mine), theirs.into()) as u32;
            }
        }
        Self {
            values: mix(self.values, other.values),
            identity: mix(self.identity, other.identity),
            strays: self.strays.or(other.strays),
            piece: self.piece.zip(other.piece).map(|(a, b)| a | b).or(self.piece).or(other.piece),
            along: self.along,
        }
    }

    /// That of a tensor which is computed from this one and a `detail`, such as an operator's name.
    #[inline]
    pub fn with(self, detail: impl Hash) -> Self {
        let detail = fingerprint(detail);
        Self { values: mix(self.values, detail), identity: mix(self.identity, detail), ..self }
    }

    /// Claims that all ranks of `mesh` have the `what` with this fingerprint.
    pub(crate) fn of_whole(
        mesh: &DeviceMesh,
        what: &'static str,
        values: impl FnOnce() -> Result<u64>,
    ) -> Result<Self> {
        Self::of_replica(mesh, Axes::spanning(mesh.sizes()), what, values)
    }

    /// Claims that the ranks of `mesh` which differ only along `axes` have it.
    pub(crate) fn of_replica(
        mesh: &DeviceMesh,
        axes: Axes,
        what: &'static str,
        values: impl FnOnce() -> Result<u64>,
    ) -> Result<Self> {
        if axes.is_empty() || !has_peers(mesh) {
            return Ok(Self::default());
        }
        let values = fingerprint(values()?);
        let identity = note_claim(&group_over(mesh, &axes.to_list())?, what, values);
        if axes == Axes::spanning(mesh.sizes()) {
            return Ok(Self { values, identity, ..Self::default() });
        }
        let along = std::array::from_fn(|axis| if axes.contains(axis) { values as u32 } else { 0 });
        Ok(Self { along, identity, ..Self::default() })
    }

    /// That of the next tensor which the ranks of `mesh` make by a collective.
    pub(crate) fn next_on(mesh: &DeviceMesh) -> Result<Self> {
        if !has_peers(mesh) {
            return Ok(Self::default());
        }
        let all = group_over(mesh, &Axes::spanning(mesh.sizes()).to_list())?;
        Ok(Self::default().with(next_number(&all)))
    }

    /// That of this rank's piece of a tensor in `layout`.
    pub(crate) fn of_piece(layout: &Layout) -> Self {
        let (sizes, here) = (layout.mesh().sizes(), layout.here());
        // Each axis has bits of its own, so that `and` can join two of these.
        let place = |place: u32, axis: usize| {
            let index = if layout.replica_axes().contains(axis) { 0 } else { here[axis] };
            place.rotate_left(sizes[axis].next_power_of_two().ilog2()) | index as u32
        };
        Self { piece: Some((0..sizes.len()).fold(0, place)), ..Self::default() }
    }

    /// Marks a tensor of which these two ranks hold different replicas.
    pub(crate) fn astray(self, ranks: [usize; 2]) -> Self {
        Self { strays: Some(ranks.map(|rank| rank as u32)), ..self }
    }

    /// What is left of it on a part of its mesh, whose axes are others.
    pub(crate) fn on_part(self) -> Self {
        Self { along: [0; MAX_AXES], piece: None, ..self }
    }

    /// What is the same on all ranks of the mesh.
    pub fn shared(&self) -> u64 {
        self.values
    }

    /// What is the same on the ranks that differ only along `axes`.
    pub(crate) fn shared_over(&self, axes: Axes) -> u64 {
        let mut axes = axes.iter();
        match (axes.next(), axes.next()) {
            (Some(only), None) => mix(self.values, self.along[only].into()),
            _ => self.values,
        }
    }

    /// Notes that the host reads the tensor, or refuses if its replicas are known to differ.
    pub(crate) fn read_on(&self, mesh: &DeviceMesh) -> Result<()> {
        if let Some([first, other]) = self.strays {
            let report = format!(
                "this comes of pieces that were given to from_local as replicas, but rank {other}'s has \
                 other values than rank {first}'s"
            );
            return Err(Error::new(ErrorKind::Mismatch, report));
        }
        let all = Axes::spanning(mesh.sizes());
        let lines = all.iter().filter(|&axis| self.along[axis] != 0).map(Axes::one);
        for axes in lines.chain([all]).filter(|_| has_peers(mesh)) {
            note_read(&group_over(mesh, &axes.to_list())?, self.identity, self.shared_over(axes));
        }
        Ok(())
    }
}

/// Whether there are other ranks to compare with.
pub(crate) fn has_peers(mesh: &DeviceMesh) -> bool {
    mesh.size() > 1 && mesh.coordinate().is_some() && mesh.world().backend() != Backend::Fake
}

pub(crate) fn bits(number: Scalar) -> u64 {
    match number {
        Scalar::Int(whole) => whole.cast_unsigned(),
        // The sign of a NaN depends on the processor.
        other => Some(other.to_f64()).filter(|real| !real.is_nan()).unwrap_or(f64::NAN).to_bits(),
    }
}

/// Notes an error that came of this rank's pieces, so that it can't go on unless its peers had one too.
pub(crate) fn note_lone_error(mesh: &DeviceMesh, error: &Error) {
    if has_peers(mesh) {
        rank_of(mesh.world()).note_lone_error(error);
    }
}
