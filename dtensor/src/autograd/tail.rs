//! The end of a graph, of which no saved value comes.
//!
//! It follows from the graph's shape alone, which ranks share. What each has saved would not do:
//! a rank may compute alone, or on threads side by side.

use std::collections::{BTreeMap, HashSet};

use super::graph::Edge;
use crate::DTensor;

/// The [orders](Edge::order), from `oldest` on, of the nodes whose values lead to `outputs`, and on
/// no way there pass a node that may save.
pub(crate) fn tail(outputs: &[DTensor], oldest: u64) -> HashSet<u64> {
    let start = |edge: &Edge| (edge.order(), (edge.node.clone(), false));
    let mut reached: BTreeMap<_, _> = outputs.iter().filter_map(DTensor::edge).map(start).collect();
    let mut tail = HashSet::new();
    // All uses of a value are younger than its node, so they have all been seen.
    while let Some((order, (node, is_saved))) = reached.pop_last().filter(|last| last.0 >= oldest) {
        if !is_saved {
            tail.insert(order);
        }
        for edge in node.inputs.iter().flatten() {
            reached.entry(edge.order()).or_insert(start(edge).1).1 |= is_saved || node.may_save;
        }
    }
    tail
}
