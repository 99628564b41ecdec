//! The order in which backward visits nodes. It must be the same on all ranks, since they communicate.
//!
//! Nodes go in reverse order of creation. But threads that ran side by side interleave differently on
//! each rank, so their branches of the graph go one after another, in the order of the operands that
//! they lead to. Where ranks still differ, the digests of their gradients do too, which is an error.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use itertools::Itertools;

use super::graph::Node;

/// Gives each node a turn, which is later than those of the nodes that it sends gradients to.
pub(super) struct Order(Option<HashMap<*const Node, u64>>);

impl Order {
    pub fn below(root: &Arc<Node>) -> Self {
        if !root.follows_spawned_work {
            return Self(None);
        }
        let (mut found, mut nodes, mut waiting) = (HashMap::new(), Vec::new(), vec![&**root]);
        while let Some(node) = waiting.pop() {
            if let Entry::Vacant(entry) = found.entry(address(node)) {
                entry.insert(nodes.len());
                nodes.push(node);
                waiting.extend(inputs(node).rev());
            }
        }
        nodes.sort_by_key(|node| node.order);
        let both_spawned = |a: &&Node, b: &&Node| a.spawned_thread.and(b.spawned_thread).is_some();
        for stretch in nodes.chunk_by_mut(both_spawned) {
            if !stretch.iter().map(|node| node.spawned_thread).all_equal() {
                let branches = branches(stretch, &found);
                stretch.sort_by_key(|&node| branches[&address(node)]);
            }
        }
        Self(Some(nodes.into_iter().map(address).zip(0..).collect()))
    }

    pub fn turn(&self, node: &Arc<Node>) -> u64 {
        self.0.as_ref().map_or(node.order, |turns| turns[&Arc::as_ptr(node)])
    }
}

fn address(node: &Node) -> *const Node {
    node
}

fn inputs(node: &Node) -> impl DoubleEndedIterator<Item = &Node> {
    node.inputs.iter().flatten().map(|edge| &*edge.node)
}

/// For each of `nodes`, when the first of those that it is connected to among them was `found`.
fn branches(nodes: &[&Node], found: &HashMap<*const Node, usize>) -> HashMap<*const Node, usize> {
    let mut neighbours: HashMap<_, _> =
        nodes.iter().map(|&node| (address(node), Vec::new())).collect();
    for (node, input) in
        nodes.iter().flat_map(|&node| inputs(node).map(|input| (address(node), address(input))))
    {
        if let Some(users) = neighbours.get_mut(&input) {
            users.push(node);
            neighbours.entry(node).or_default().push(input);
        }
    }
    let mut branches = HashMap::new();
    for first in nodes.iter().map(|&node| address(node)).sorted_by_key(|node| found[node]) {
        let mut waiting = vec![first];
        while let Some(node) = waiting.pop() {
            if let Some(others) = neighbours.remove(&node) {
                branches.insert(node, found[&first]);
                waiting.extend(others);
            }
        }
    }
    branches
}
