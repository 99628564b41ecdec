//! The order in which backward visits nodes. It is the same on all ranks, since they communicate.

use std::collections::HashMap;
use std::sync::Arc;

use super::graph::Node;

/// Gives each node a turn, which is later than those of the nodes that it sends gradients to.
pub(super) enum Order {
    /// As they were made. Ranks make the nodes that communicate in one order.
    OfCreation,
    /// Threads that run side by side do not, so there the shape of the graph decides.
    OfShape(HashMap<*const Node, u64>),
}

impl Order {
    pub fn below(root: &Arc<Node>) -> Self {
        if !root.threads.are_several() {
            return Self::OfCreation;
        }
        // The first input comes last. In a `local_map` it leads to what differs between ranks, and
        // the others to what they share.
        fn inputs(node: &Node) -> impl Iterator<Item = &Node> {
            let rotated = node.inputs.iter().skip(1).chain(node.inputs.first());
            rotated.flatten().map(|edge| &*edge.node)
        }
        let (mut turns, mut path) = (HashMap::new(), vec![(&**root, inputs(root))]);
        while let Some((node, rest)) = path.last_mut() {
            match rest.find(|&input| !turns.contains_key(&std::ptr::from_ref(input))) {
                Some(input) => path.push((input, inputs(input))),
                None => {
                    turns.insert(std::ptr::from_ref(*node), turns.len() as u64);
                    path.pop();
                }
            }
        }
        Self::OfShape(turns)
    }

    pub fn turn(&self, node: &Arc<Node>) -> u64 {
        match self {
            Self::OfCreation => node.order,
            Self::OfShape(turns) => turns[&Arc::as_ptr(node)],
        }
    }
}
