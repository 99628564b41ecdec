//! The steps that carry out a pending reduction, and the search for the layout to do it in.

use std::cmp::Reverse;

use itertools::Itertools;
use shardwise_mesh::Collective;
use smallvec::smallvec;

use super::exchange::{self, lacked};
use super::{Action, Aim, Step, Steps};
use crate::layout::{Axes, Dim, DimList, Layout, ORIGIN, cut_axes, elements_at};

/// About how many middle layouts are weighed at most.
const MAX_CANDIDATES: usize = 700;

/// The elements that a plan must save to make up for an exchange that it would not otherwise have.
pub(crate) const WORTH_A_COLLECTIVE: usize = 1 << 14;

pub(super) fn scatter_cost(ranks: usize, piece: usize) -> usize {
    (ranks - 1).saturating_mul(piece)
}

pub(crate) fn all_reduce_cost(ranks: usize, elements: usize) -> usize {
    elements.div_ceil(ranks).saturating_mul(2 * (ranks - 1))
}

/// Reduces over `reduced`, in a layout from which `goal` is one exchange away at most.
pub(super) fn plan(from: &Layout, reduced: Axes, goal: &Layout, aim: Aim, steps: &mut Steps) {
    let scattered = reduced & goal.cut_axes();
    let within = goal.dims().iter().zip(from.dims()).all(|(new, old)| new.is_within(old));
    let movable = reduced | (goal.cut_axes() & from.replica_axes());
    let mut middle = match within && (scattered.is_empty() || scattered == reduced) {
        true => goal.clone(),
        false => cheapest_middle(from, reduced, movable, goal),
    };
    // Axes that are replicated before and after can share out the work, and exchange the results.
    let spare = from.replica_axes() & goal.replica_axes();
    if aim == Aim::FewestBytes && !spare.is_empty() {
        let cost = |middle: &Layout| {
            Cost::below(Cost::WORST, middle.dims(), reduced, goal).map_or(0, |cost| cost.elements)
        };
        let to_beat = cost(&middle).saturating_sub(if within { WORTH_A_COLLECTIVE } else { 0 });
        let shared = (to_beat > 0).then(|| cheapest_middle(from, reduced, movable | spare, goal));
        middle = shared.filter(|shared| cost(shared) < to_beat).unwrap_or(middle);
    }

    let (scattered, rest) = (reduced & middle.cut_axes(), reduced - middle.cut_axes());
    let cut = || middle.with_pending(from.pending_axes() - scattered, from.reduction());
    if !scattered.is_empty() {
        let action = Action::Communicate(Collective::ReduceScatter);
        let at_once = Step { action, axes: scattered, to: cut() };
        let stages = (aim == Aim::FewestBytes).then(|| in_stages(from, &at_once)).flatten();
        steps.extend(stages.unwrap_or_else(|| smallvec![at_once]));
    } else if middle.dims() != from.dims() {
        steps.push(Step::local(Action::Slice, cut()));
    }
    if !rest.is_empty() {
        let action = Action::Communicate(Collective::AllReduce);
        steps.push(Step { action, axes: rest, to: middle });
    }
}

/// The all-reduce `step` as a reduce-scatter and an all-gather, if it is large and a dim can be cut
/// about evenly.
pub(super) fn in_halves(step: &Step) -> Option<[Step; 2]> {
    let Step { axes, to, .. } = step;
    let (ranks, elements) = (axes.ranks(to.mesh().sizes()), elements_at(to.dims(), &ORIGIN));
    let cut = |index: usize| {
        let cuts = axes.iter().map(|axis| to.cut_by(axis));
        to.with_dim(index, cuts.fold(to.dims()[index].clone(), |dim, cut| dim.cut_further(cut)))
    };
    // The outermost dim that will do, since its pieces need no packing.
    let is_even =
        |middle: &Layout| elements_at(middle.dims(), &ORIGIN) * ranks <= elements + elements / 8;
    let middle = (0..to.dims().len())
        .filter(|_| elements / 2 > WORTH_A_COLLECTIVE)
        .map(cut)
        .find(is_even)?;
    let gather = exchange::plan(&middle, to.clone());
    Some([
        Step { action: Action::Communicate(Collective::ReduceScatter), axes: *axes, to: middle },
        gather,
    ])
}

/// A reduce-scatter for each axis of `at_once`, if that saves a ninth of the bytes. It can when
/// pieces are very uneven: the fullest rank then gets fewer terms, some of them sums already.
fn in_stages(from: &Layout, at_once: &Step) -> Option<Steps> {
    let (Step { action, axes, to }, mut stages) = (at_once, Steps::new());
    if axes.iter().count() == 1 {
        return None;
    }
    let (mut left, mut elements) = (*axes, 0);
    for cut in to.dims().iter().flat_map(Dim::cuts).filter(|cut| axes.contains(cut.axis)) {
        left = left - Axes::one(cut.axis);
        let dims: DimList = to.dims().iter().map(|dim| dim.without(left)).collect();
        let before = stages.last().map_or(from, |stage| &stage.to);
        if !dims.iter().zip(before.dims()).all(|(new, old)| new.is_within(old)) {
            return None;
        }
        elements += scatter_cost(cut.parts, elements_at(&dims, &ORIGIN));
        let to = Layout::from_dims(to.mesh(), dims, to.pending_axes() | left, from.reduction());
        stages.push(Step { action: *action, axes: Axes::one(cut.axis), to });
    }
    (elements + elements / 8 < at_once.received(from, &ORIGIN)).then_some(stages)
}

/// Tries the ways in which the `movable` axes can divide the pieces of `from` further.
fn cheapest_middle(from: &Layout, reduced: Axes, movable: Axes, goal: &Layout) -> Layout {
    // Axes in the order in which they cut in `goal`, each with the dim that it cuts there.
    let homes = goal.dims().iter().enumerate();
    let homes = homes.flat_map(|(index, dim)| dim.cuts().map(move |cut| (cut.axis, Some(index))));
    let homeless = (movable - goal.cut_axes()).iter().map(|axis| (axis, None));
    let axes = homes.filter(|(axis, _)| movable.contains(*axis)).chain(homeless).collect_vec();

    let affordable = |count: &usize| (count + 1).pow(axes.len() as u32) <= MAX_CANDIDATES;
    let longest = (0..from.dims().len())
        .sorted_by_key(|&dim| Reverse(from.dims()[dim].len_at(&ORIGIN)))
        .take((1..=from.dims().len()).take_while(affordable).count())
        .collect_vec();
    let choices = |&(_, home): &(usize, Option<usize>)| {
        [home, None].into_iter().chain(longest.iter().copied().map(Some)).unique().collect_vec()
    };

    let mut best = (Cost::WORST, DimList::from(from.dims()));
    for chosen in axes.iter().map(choices).multi_cartesian_product() {
        let mut dims = DimList::from(from.dims());
        let cuts = axes
            .iter()
            .zip(chosen)
            .filter_map(|(&(axis, home), dim)| Some((axis, dim?, dim == home)));
        // Cuts that stay go first, so that those which will move again lie inside them.
        for (axis, index, _) in cuts.sorted_by_key(|&(_, _, stays)| !stays) {
            let (cut, dim) = (from.cut_by(axis), &dims[index]);
            let as_in_goal = goal.dims()[index].around(axis);
            let as_in_goal = as_in_goal.and_then(|(groups, unit)| dim.cut(cut, groups, unit));
            dims[index] = as_in_goal.unwrap_or_else(|| dim.cut_further(cut));
        }
        if let Some(cost) = Cost::below(best.0, &dims, reduced, goal) {
            best = (cost, dims);
        }
    }
    goal.with_dims(best.1)
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Cost {
    elements: usize,
    collectives: usize,
}

impl Cost {
    const WORST: Cost = Cost { elements: usize::MAX, collectives: usize::MAX };

    /// The cost of reducing in `middle` and going on to `goal`, if it is below `limit`.
    fn below(limit: Cost, middle: &[Dim], reduced: Axes, goal: &Layout) -> Option<Cost> {
        let (sizes, cut) = (goal.mesh().sizes(), cut_axes(middle));
        let (scattering, summing) = ((reduced & cut).ranks(sizes), (reduced - cut).ranks(sizes));
        let (mut elements, mut exchanges) = (0, false);
        for at in (cut | goal.cut_axes()).corners(sizes) {
            let (piece, lacks) = (elements_at(middle, &at), lacked(middle, goal.dims(), &at));
            let reducing = scatter_cost(scattering, piece) + all_reduce_cost(summing, piece);
            (elements, exchanges) = (elements.max(reducing + lacks), exchanges || lacks > 0);
            if elements > limit.elements {
                return None;
            }
        }
        let collectives = [scattering > 1, summing > 1, exchanges].map(usize::from).iter().sum();
        Some(Cost { elements, collectives }).filter(|cost| *cost < limit)
    }
}
