//! A fingerprint of what a tensor was computed from, which is the same on all ranks of its mesh.
//!
//! Values enter a mesh by a claim: that every rank gave the same whole, or that replicas gave the
//! same piece. Each operator mixes its inputs' origins, and each collective compares its input's.
//! So ranks whose weights, data or seeds differ get an error, at no cost in messages.

use std::hash::Hash;

use shardwise_mesh::seam::{
    count_in, fingerprint, group_over, note_claim, note_error, note_read, root,
};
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
    /// On a rank's own mesh, which pieces it came from.
    pub(crate) owner: Option<Owner>,
    /// Known only while a micro-batch is held against its batch.
    pub(crate) rows: Rows,
}

/// How a tensor depends on the rows of a batch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Rows {
    /// It is a constant that a sum may start from.
    Zero,
    #[default]
    NotAtAll,
    /// Each of its elements comes from one row. The next row's are `unit` indices on along their dim,
    /// and `stride` elements on in row-major order.
    Singly { unit: usize, stride: usize },
    /// It is a sum of a term for each row.
    AsSum,
    /// In any other way, since the operator with this number.
    Coupled(u32),
}

/// Which ranks hold the same piece. The bits of two can be joined, to tell apart what either does.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Owner(pub u64);

impl Owner {
    /// Marks values from the host of one rank.
    pub const THIS_RANK: Self = Self(1 << 63);

    /// That of this rank's piece in `layout`: its place, the axes that matter, and the slice.
    pub fn of_piece(layout: &Layout) -> Self {
        let (mesh, apart) = (layout.mesh(), layout.cut_axes() | layout.pending_axes());
        let place = |place: u64, axis: usize| {
            let index = if apart.contains(axis) { layout.here()[axis] } else { 0 };
            place << mesh.sizes()[axis].next_power_of_two().ilog2() | index as u64
        };
        let axes: u64 = apart.iter().map(|axis| 1 << axis).sum();
        let slice = if root(mesh).size() > mesh.size() { Self::among(mesh.ranks()).0 } else { 0 };
        Self((0..mesh.sizes().len()).fold(0, place) | axes << 30 | slice)
    }

    /// That of a value which these ranks share.
    pub fn among(ranks: &[usize]) -> Self {
        Self((ranks[0] as u64 + 1) << 40)
    }

    pub fn join(first: Option<Self>, second: Option<Self>) -> Option<Self> {
        first.zip(second).map(|(first, second)| Self(first.0 | second.0)).or(first).or(second)
    }
}

fn mix(first: u64, second: u64) -> u64 {
    let product = (first.rotate_left(23) ^ second).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    product ^ product >> 32
}

impl Origin {
    /// That of a tensor which is computed from this one and `other`.
    #[inline]
    pub fn and(mut self, other: &Self) -> Self {
        self.absorb(other);
        self.rows = self.rows.max(Rows::NotAtAll);
        self
    }

    /// That of the result of the operator `name`.
    #[inline]
    pub(crate) fn of_operator<'a>(name: &str, inputs: impl Iterator<Item = &'a Self>) -> Self {
        let name = name.bytes().fold(0_u64, |all, byte| all.rotate_left(7) ^ u64::from(byte));
        let mut origin = Self { values: name, identity: name, ..Self::default() };
        inputs.for_each(|input| origin.absorb(input));
        origin
    }

    #[inline]
    fn absorb(&mut self, other: &Self) {
        (self.values, self.identity) =
            (mix(self.values, other.values), mix(self.identity, other.identity));
        let is_plain =
            other.strays.is_none() && other.owner.is_none() && matches!(other.rows, Rows::NotAtAll);
        if !is_plain || other.along.iter().fold(0, |any, lane| any | lane) != 0 {
            self.absorb_the_rest(other);
        }
    }

    #[cold]
    fn absorb_the_rest(&mut self, other: &Self) {
        if other.along != [0; MAX_AXES] {
            for (mine, theirs) in self.along.iter_mut().zip(other.along) {
                *mine = mix(u64::from(*mine), theirs.into()) as u32;
            }
        }
        (self.strays, self.rows) = (self.strays.or(other.strays), self.rows.max(other.rows));
        self.owner = Owner::join(self.owner, other.owner);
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

    /// That of the next tensor of this `kind` that the ranks of `mesh` make of their own pieces. One
    /// that has skipped a batch, or takes such tensors in another order, then has another.
    pub(crate) fn next_on(mesh: &DeviceMesh, kind: impl Hash) -> Result<Self> {
        if !has_peers(mesh) {
            return Ok(Self::default());
        }
        let all = group_over(mesh, &Axes::spanning(mesh.sizes()).to_list())?;
        Ok(Self::default().with((&kind, count_in(&all, &kind))))
    }

    /// [`next_on`](Self::next_on) for pieces in `layout`. Replicas are known by their values.
    pub(crate) fn next_in(layout: &Layout) -> Result<Self> {
        match layout.is_replicated() {
            true => Ok(Self::default()),
            false => Self::next_on(layout.mesh(), layout.shape()),
        }
    }

    /// That of a tensor on a rank's own mesh.
    pub(crate) fn owned_by(owner: Owner) -> Self {
        Self { owner: Some(owner), ..Self::default() }
    }

    /// Marks a tensor of which these two ranks hold different replicas.
    pub(crate) fn astray(self, ranks: [usize; 2]) -> Self {
        Self { strays: Some(ranks.map(|rank| rank as u32)), ..self }
    }

    /// What is left of it on a part of its mesh, whose axes are others.
    pub(crate) fn on_part(self) -> Self {
        Self { along: [0; MAX_AXES], owner: None, ..self }
    }

    /// What is the same on all ranks of the mesh.
    pub fn shared(&self) -> u64 {
        self.values
    }

    /// What is the same along each axis.
    pub(crate) fn along(&self) -> [u32; MAX_AXES] {
        self.along
    }

    pub(crate) fn has_strays(&self) -> bool {
        self.strays.is_some()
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
        self.leave(mesh);
        Ok(())
    }

    /// Notes that the tensor goes where no collective of `mesh` compares it.
    pub(crate) fn leave(&self, mesh: &DeviceMesh) {
        let all = Axes::spanning(mesh.sizes());
        let lines = all.iter().filter(|&axis| self.along[axis] != 0).map(Axes::one);
        for axes in lines.chain([all]).filter(|_| has_peers(mesh)) {
            if let Ok(group) = group_over(mesh, &axes.to_list()) {
                note_read(&group, self.identity, self.shared_over(axes));
            }
        }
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

/// Notes an error that came of this rank's pieces on `mesh`, so that its peers may not have had it.
pub(crate) fn note_lone_error(mesh: &DeviceMesh, error: &Error) {
    if let Ok(all) = group_over(mesh, &Axes::spanning(mesh.sizes()).to_list()) {
        note_error(&all, error);
    }
}
