//! What this rank sends and receives in one step. Only the step's own group is looked at.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use shardwise_mesh::Collective;
use shardwise_tensor::context::{Guard, WHOLE, Whole};

use super::Step;
use super::region::Region;
use crate::layout::{Axes, Layout};

/// A region of this rank's piece, and the position in the group that it goes to or comes from.
pub(super) type Route = (usize, Region);

/// Routes are in the group's order and never empty. A block that is the same for every member
/// has one route, at position 0.
#[derive(Default)]
pub(super) struct Routes {
    pub send: Vec<Route>,
    pub receive: Vec<Route>,
    /// What stays on this rank: its region in the old piece and in the new one.
    pub keep: Option<(Region, Region)>,
}

impl Routes {
    pub fn new(from: &Layout, step: &Step) -> Self {
        let (to, here, sizes) = (&step.to, from.here(), from.mesh().sizes());
        let members = || step.axes.members(sizes, here).enumerate();
        let everything = |layout: &Layout| {
            let all = Region::all(&layout.piece_shape());
            Vec::from_iter((all.numel() > 0).then_some((0, all)))
        };
        if step.collective() == Some(Collective::AllReduce) {
            return Self { send: everything(from), receive: everything(to), keep: None };
        }
        let (old, new) = (Region::held(from), Region::held(to));
        let to_member =
            |(member, at): (usize, [usize; _])| Some((member, old.overlap(to.dims(), &at)?));
        let from_member =
            |(member, at): (usize, [usize; _])| Some((member, new.overlap(from.dims(), &at)?));
        let staying = old.overlap(to.dims(), here);
        match step.collective() {
            Some(Collective::ReduceScatter) => Self {
                send: members().filter_map(to_member).collect(),
                receive: everything(to),
                keep: None,
            },
            Some(Collective::AllGather) => Self {
                send: Vec::from_iter(staying.map(|region| (0, region))),
                receive: members().filter_map(from_member).collect(),
                keep: None,
            },
            _ => {
                let supply = Supply::new(from, step);
                let takers = members().filter(|(_, at)| supply.sends(here, at));
                let givers = members().filter(|(_, at)| supply.sends(at, here));
                Self {
                    send: takers.filter_map(to_member).collect(),
                    receive: givers.filter_map(from_member).collect(),
                    keep: staying.zip(new.overlap(from.dims(), here)),
                }
            }
        }
    }
}

/// Which of the replicas of a piece sends it to a given rank.
struct Supply<'a> {
    sizes: &'a [usize],
    /// Axes of the group along which the old pieces differ.
    holders: Axes,
    /// Axes of the group along which the old pieces are the same.
    replicas: Axes,
    /// Axes of the group along which the new pieces are the same.
    takers: Axes,
}

impl<'a> Supply<'a> {
    fn new(from: &'a Layout, step: &Step) -> Self {
        Self {
            sizes: from.mesh().sizes(),
            holders: step.axes & from.cut_axes(),
            replicas: step.axes - from.cut_axes(),
            takers: step.axes - step.to.cut_axes(),
        }
    }

    /// Ranks that want the same piece are served by different replicas, and no rank is sent
    /// anything of a piece that it holds itself.
    fn sends(&self, giver: &[usize], taker: &[usize]) -> bool {
        let position = |axes: Axes, at| axes.position(self.sizes, at);
        let turn = position(self.takers, taker) + position(self.replicas, taker);
        position(self.replicas, giver) == turn % self.replicas.ranks(self.sizes)
            && self.holders.iter().any(|axis| giver[axis] != taker[axis])
    }
}

/// The number of elements that leave this rank in `step`.
pub(super) fn elements_sent(from: &Layout, step: &Step) -> usize {
    let Some(collective) = step.collective() else { return 0 };
    let (sizes, routes) = (from.mesh().sizes(), Routes::new(from, step));
    let total = |routes: &[Route]| routes.iter().map(|(_, region)| region.numel()).sum::<usize>();
    match collective {
        Collective::AllReduce => step.received(from, from.here()),
        Collective::AllGather => total(&routes.send).saturating_mul(step.axes.ranks(sizes) - 1),
        Collective::ReduceScatter => total(&routes.send) - total(&routes.receive),
        _ => total(&routes.send),
    }
}

/// A number for these changes of layout that is the same in every process.
pub(super) fn fingerprint<'a>(legs: impl IntoIterator<Item = (&'a Layout, &'a Layout)>) -> u64 {
    let mut hasher = DefaultHasher::new();
    legs.into_iter().for_each(|(from, to)| (from.dims(), to.dims()).hash(&mut hasher));
    hasher.finish()
}

/// Says that the collectives which follow carry pieces of a tensor through these changes of layout.
pub(super) fn carrying<'a>(
    shape: &[usize],
    origin: u64,
    legs: impl IntoIterator<Item = (&'a Layout, &'a Layout)>,
) -> Guard<Option<Arc<Whole>>> {
    WHOLE.set(Some(Arc::new(Whole { shape: shape.into(), cuts: fingerprint(legs), origin })))
}
