//! The ways to cut a few layers together, and the plan that a set of them makes.

use std::collections::{BTreeMap, BTreeSet};

use itertools::{Itertools, iproduct};
use shardwise_dtensor::Placement;

use super::flow::Seen;
use super::roles::Role;
use crate::{
    ColwiseParallel, ExpertTensorParallel, LayerKind, Plan, PrepareModuleOutput, RowwiseParallel,
};

/// A style for each of some roles.
pub(super) type Move = BTreeMap<usize, Cut>;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Cut {
    Colwise {
        groups: usize,
        unit: usize,
    },
    /// Colwise with a replicated output, so that nothing after it changes.
    Gathered,
    Rowwise {
        unit: usize,
    },
    Experts,
    /// No style, but no other move may give it one.
    Whole,
}

/// A model, as far as a search needs to know it.
pub(super) struct Model {
    pub roles: Vec<Role>,
    pub seen: Vec<Seen>,
    pub ranks: usize,
}

impl Model {
    /// Each layer with the ways to cut it alone, and each set of layers that feed others with the ways to
    /// cut the features between them.
    pub fn moves(&self) -> Vec<Vec<Move>> {
        let layers = (0..self.roles.len()).filter(|&role| self.roles[role].kind.is_some());
        let layers = layers.collect_vec();
        let mut links = Vec::<[BTreeSet<usize>; 2]>::new();
        for &taker in layers.iter().filter(|&&it| self.roles[it].kind == Some(LayerKind::Linear)) {
            let mut link = [self.seen[taker].sources.clone(), [taker].into()];
            for other in
                links.extract_if(.., |other| !other[0].is_disjoint(&self.seen[taker].sources))
            {
                link.iter_mut().zip(other).for_each(|(ours, theirs)| ours.extend(theirs));
            }
            links.push(link);
        }
        links.retain(|[givers, takers]| {
            !givers.is_empty()
                && givers.is_disjoint(takers)
                && givers.iter().all(|it| layers.contains(it))
        });
        let tied = layers.iter().copied().into_group_map_by(|&role| self.roles[role].tie);
        let experts = (0..self.roles.len()).filter(|&role| self.roles[role].is_experts);
        (links.iter().map(|[givers, takers]| self.between(givers, takers)))
            .chain(tied.into_values().map(|roles| self.alone(&roles)))
            .chain(experts.map(|role| vec![[(role, Cut::Experts)].into()]))
            .sorted_by_key(|ways| ways[0].keys().copied().collect_vec())
            .collect()
    }

    /// The `givers` colwise and the `takers` rowwise, in blocks that the code between them may need whole.
    fn between(&self, givers: &BTreeSet<usize>, takers: &BTreeSet<usize>) -> Vec<Move> {
        let taken = self.roles[takers.first().copied().unwrap_or(0)].inputs;
        let splits = givers.iter().flat_map(|&role| &self.seen[role].splits).copied().sorted();
        let way = |(is_wide_only, is_packed, blocks): (bool, bool, Option<usize>)| {
            // Blocks that the ranks share evenly lie where single features would.
            let unit = |features: usize| match blocks {
                Some(blocks) if !features.is_multiple_of(blocks) => None,
                Some(blocks) if !blocks.is_multiple_of(self.ranks) => Some(features / blocks),
                _ => Some(1),
            };
            let colwise = givers.iter().map(|&role| {
                let given = self.roles[role].outputs;
                // With more ranks than kv heads, k and v may be better left whole.
                if is_wide_only && given < taken {
                    return Some((role, Cut::Whole));
                }
                let groups =
                    if is_packed && given.is_multiple_of(taken) { given / taken } else { 1 };
                Some((role, Cut::Colwise { groups, unit: unit(given / groups)? }))
            });
            let rowwise = takers
                .iter()
                .map(|&it| Some((it, Cut::Rowwise { unit: unit(self.roles[it].inputs)? })));
            colwise.chain(rowwise).collect::<Option<Move>>()
        };
        let blocks = [None].into_iter().chain(splits.filter(|&size| size > 1).map(Some));
        iproduct!([false, true], [true, false], blocks).filter_map(way).unique().collect()
    }

    /// The two dims of the weight that these `roles` share.
    fn alone(&self, roles: &[usize]) -> Vec<Move> {
        let cut = |role: usize, by_rows: bool| match (self.roles[role].kind
            == Some(LayerKind::Linear))
            == by_rows
        {
            true if self.seen.iter().any(|it| it.sources.contains(&role)) => (role, Cut::Gathered),
            true => (role, Cut::Colwise { groups: 1, unit: 1 }),
            false => (role, Cut::Rowwise { unit: 1 }),
        };
        [true, false].map(|by_rows| roles.iter().map(|&role| cut(role, by_rows)).collect()).into()
    }

    /// The places of `moves` that cut each layer once, and add the fewest bytes of traffic. They come in the
    /// order of their first roles, so that few sets of roles have to be told apart at any point.
    pub fn cover(&self, moves: &[(&Move, f64)]) -> Vec<usize> {
        const MOST_SETS: usize = 256;
        let for_a_role = 1.0 + 2.0 * moves.iter().map(|(_, bytes)| bytes.abs()).sum::<f64>();
        let mut sets = vec![(0.0, BTreeSet::<usize>::new(), Vec::new())];
        for (at, &(cuts, bytes)) in moves.iter().enumerate() {
            // Beside a layer that is cut alone, every rank does all the work. So its bytes count twice.
            let is_alone = cuts.keys().map(|&role| self.roles[role].tie).all_equal();
            let worth = for_a_role * cuts.len() as f64 - bytes * if is_alone { 2.0 } else { 1.0 };
            let first = cuts.keys().next();
            sets.iter_mut().for_each(|(_, taken, _)| taken.retain(|role| Some(role) >= first));
            let free =
                sets.iter().filter(|(_, taken, _)| cuts.keys().all(|it| !taken.contains(it)));
            let grown = free.map(|(sum, taken, chosen)| {
                let taken = taken.iter().chain(cuts.keys()).copied().collect();
                (sum + worth, taken, [&chosen[..], &[at]].concat())
            });
            let all =
                sets.iter().cloned().chain(grown).sorted_by(|a, b| f64::total_cmp(&b.0, &a.0));
            sets = all.unique_by(|(_, taken, _)| taken.clone()).take(MOST_SETS).collect();
        }
        sets.swap_remove(0).2
    }

    /// `by_sequence` leaves sums cut along the last dim before the features.
    pub fn plan(&self, moves: &[&Move], by_sequence: bool) -> Plan {
        let cuts: Move =
            moves.iter().flat_map(|it| it.iter()).map(|(role, cut)| (*role, *cut)).collect();
        // An input that several colwise layers need is gathered once, by the module that makes it.
        let colwise =
            cuts.iter().filter(|(_, cut)| by_sequence && matches!(cut, Cut::Colwise { .. }));
        let makers =
            colwise.flat_map(|(role, _)| &self.seen[*role].makers).duplicates().collect_vec();
        self.roles.iter().enumerate().fold(Plan::new(), |plan, (at, role)| {
            let dim = self.seen[at].rows.len().checked_sub(1);
            let output = dim.filter(|_| by_sequence).map(|dim| Placement::shard(dim as isize));
            match cuts.get(&at) {
                Some(&Cut::Colwise { groups, unit }) => {
                    role.with(plan, ColwiseParallel::new().groups(groups).unit(unit))
                }
                Some(Cut::Gathered) => {
                    role.with(plan, ColwiseParallel::new().output(Placement::Replicate))
                }
                Some(&Cut::Rowwise { unit }) => {
                    let style = RowwiseParallel::new().unit(unit);
                    role.with(plan, output.into_iter().fold(style, RowwiseParallel::output))
                }
                Some(Cut::Experts) => {
                    let style = ExpertTensorParallel::new();
                    role.with(plan, output.into_iter().fold(style, ExpertTensorParallel::output))
                }
                None if makers.contains(&&at) => {
                    role.with(plan, PrepareModuleOutput::new([Some(Placement::Replicate)]))
                }
                None | Some(Cut::Whole) => plan,
            }
        })
    }
}
