//! The candidates that a search has yet to run, and which of them to run next.
//!
//! The order decides nothing if the search runs to its end. But the floors of some meshes are far too low,
//! and a pipeline takes long to run, so in the order of floors a budget would go to a few of those.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;

use super::choices::Axes;

/// Candidates whose floors are about as far from the truth.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Family {
    /// Those that have been run with a few layers.
    Probed,
    Plain(Option<usize>, [usize; 3]),
    Staged(usize, bool, [usize; 3]),
}

impl Family {
    pub fn of(&Axes { pp, fsdp, ep, cp, tp, .. }: &Axes) -> Self {
        match pp {
            1 => Self::Plain(fsdp, [ep, cp, tp]),
            _ => Self::Staged(pp, fsdp.is_some(), [ep, cp, tp]),
        }
    }

    fn is_staged(self) -> bool {
        matches!(self, Self::Staged(..))
    }
}

/// A candidate that has been taken out.
pub(super) struct Lead {
    pub at: usize,
    pub family: Family,
    floor: f64,
}

#[derive(Default)]
pub(super) struct Frontier {
    families: BTreeMap<Family, Members>,
    /// The work that has gone into candidates without stages, and with them.
    spent: [usize; 2],
}

#[derive(Default)]
struct Members {
    /// By their floors. Numbers that are not negative have the order of their bits.
    open: BTreeSet<(u64, usize)>,
    /// The least factor by which a floor has been too low.
    excess: Option<f64>,
}

impl Frontier {
    pub fn insert(&mut self, family: Family, floor: f64, at: usize) {
        self.families.entry(family).or_default().open.insert((floor.to_bits(), at));
    }

    pub fn keep_below(&mut self, bound: f64) {
        self.families.values_mut().for_each(|it| drop(it.open.split_off(&(bound.to_bits(), 0))));
    }

    pub fn len(&self) -> usize {
        self.families.values().map(|members| members.open.len()).sum()
    }

    /// The lowest floor.
    pub fn least(&self) -> f64 {
        let firsts = self.families.values().filter_map(|members| members.open.first());
        firsts.map(|(bits, _)| f64::from_bits(*bits)).fold(f64::INFINITY, f64::min)
    }

    pub fn spent(&self) -> usize {
        self.spent.iter().sum()
    }

    /// Up to `count` of the most promising. Pipelines get half of the work. If it `is_late`, those that have
    /// been probed come first.
    pub fn take(&mut self, count: usize, is_late: bool) -> Vec<Lead> {
        let wants_stages = self.spent[1] < self.spent[0];
        let order = |(&family, members): (&Family, &Members)| {
            let firsts = members.open.iter().take(if members.excess.is_some() { count } else { 1 });
            let excess = members.excess.unwrap_or(1.0);
            let turn = (is_late && family != Family::Probed, family.is_staged() != wants_stages);
            let entry = |&(bits, at): &_| {
                (turn, (f64::from_bits(bits) * excess).to_bits(), at, family, bits)
            };
            firsts.map(entry).collect_vec()
        };
        let best = self.families.iter().flat_map(order).k_smallest(count).collect_vec();
        let take = |(_, _, at, family, bits)| {
            self.families.entry(family).or_default().open.remove(&(bits, at));
            Lead { at, family, floor: f64::from_bits(bits) }
        };
        best.into_iter().map(take).collect()
    }

    /// Notes that `lead` has come to `value`, for so much `work`.
    pub fn learn(&mut self, lead: &Lead, value: f64, work: usize) {
        self.spent[usize::from(lead.family.is_staged())] += work;
        let (excess, factor) =
            (&mut self.families.entry(lead.family).or_default().excess, value / lead.floor);
        *excess = Some(excess.map_or(factor, |known| known.min(factor)));
    }
}
