//! The one step that changes cuts when nothing is to be reduced.

use shardwise_mesh::Collective;

use super::{Action, Step};
use crate::layout::{Axes, Dim, Layout, elements_at};

/// The number of elements that the rank at `at` needs under `to` and doesn't hold under `from`.
pub(super) fn lacked(from: &[Dim], to: &[Dim], at: &[usize]) -> usize {
    let held: usize = to.iter().zip(from).map(|(new, old)| new.shared_with(old, at)).product();
    elements_at(to, at) - held
}

pub(super) fn plan(from: &Layout, to: Layout) -> Step {
    let sizes = from.mesh().sizes();
    // `crossed`: axes over which elements travel. `replicas`: axes that join the group because,
    // as they start cutting the same dim, a few of their ranks would otherwise do all the sending.
    let (mut crossed, mut replicas) = (Axes::NONE, Axes::NONE);
    for (old, new) in from.dims().iter().zip(to.dims()) {
        let lost = old.axes() - old.axes_kept_in(new);
        if !lost.is_empty() {
            crossed |= lost;
            replicas |= new.axes() - from.cut_axes();
        }
    }
    // Empty pieces can leave nothing to send although cuts change. Else the walk ends at once.
    let mut ranks = (from.cut_axes() | to.cut_axes()).members(sizes, &[]);
    if crossed.is_empty() || ranks.all(|at| lacked(from.dims(), to.dims(), &at) == 0) {
        return Step::local(Action::Slice, to);
    }
    let axes = crossed | replicas;
    let same_pieces = || from.dims().iter().zip(to.dims()).all(|(old, new)| old.has_pieces_of(new));
    let collective = if !axes.meets(to.cut_axes()) {
        Collective::AllGather
    } else if (axes - to.cut_axes()).ranks(sizes) <= replicas.ranks(sizes) && same_pieces() {
        // Each rank wants one whole piece, and no piece has more takers than holders.
        Collective::Permute
    } else {
        Collective::AllToAll
    };
    Step { action: Action::Communicate(collective), axes, to }
}
