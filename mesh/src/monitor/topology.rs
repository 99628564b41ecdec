//! Which processes talk to each other. None has more than seven neighbours for the job, and five
//! for each of its groups, however large those are.

use itertools::Itertools;
use smallvec::SmallVec;

use super::matching::Digest;

/// How many children a node of a tree has.
const FAN_OUT: usize = 4;

pub(super) type Neighbours = SmallVec<[usize; FAN_OUT + 3]>;

/// The parent and the children of `node` in a tree of `size` nodes.
pub(super) fn tree(node: usize, size: usize) -> Neighbours {
    let children = FAN_OUT * node + 1..size.min(FAN_OUT * (node + 1) + 1);
    node.checked_sub(1).map(|before| before / FAN_OUT).into_iter().chain(children).collect()
}

/// Whom `rank` tells the job's news: its neighbours in a tree, which is quick, and in a ring, which
/// leads round processes that are dead or frozen.
pub(crate) fn overlay(rank: usize, size: usize) -> impl Iterator<Item = usize> {
    let ring = [(rank + 1) % size, (rank + size - 1) % size];
    tree(rank, size).into_iter().chain(ring).filter(move |&other| other != rank).unique()
}

/// One node's part in adding up the digests of a tree, so that every node learns the sum.
///
/// A node tells a neighbour the sum of its own side of their edge, as soon as it has heard from all
/// its other neighbours. So there is one message each way on an edge, and no root to wait for.
#[derive(Default)]
pub(super) struct Tally {
    pub own: Option<Digest>,
    heard: SmallVec<[(usize, Digest); FAN_OUT + 1]>,
    told: Neighbours,
}

impl Tally {
    pub fn hear(&mut self, from: usize, digest: Digest) {
        if !self.has_heard(from) {
            self.heard.push((from, digest));
        }
    }

    /// Tells those `neighbours` that can be told now, and gives the sum once it is known.
    pub fn advance(
        &mut self,
        neighbours: &[usize],
        mut tell: impl FnMut(usize, Digest),
    ) -> Option<Digest> {
        let own = self.own?;
        let silent: Neighbours =
            neighbours.iter().copied().filter(|&n| !self.has_heard(n)).collect();
        let sum_without = |neighbour: Option<usize>| {
            let others = self.heard.iter().filter(|(from, _)| Some(*from) != neighbour);
            others.fold(own, |sum, (_, digest)| sum.add(*digest))
        };
        for &to in neighbours {
            if silent.iter().all(|&other| other == to) && !self.told.contains(&to) {
                tell(to, sum_without(Some(to)));
                self.told.push(to);
            }
        }
        silent.is_empty().then(|| sum_without(None))
    }

    fn has_heard(&self, neighbour: usize) -> bool {
        self.heard.iter().any(|(from, _)| *from == neighbour)
    }
}
