//! Which modules are repeats of one another, by their structure alone.

use std::collections::{HashMap, HashSet};

use itertools::Itertools;

use crate::module::{Node, Tree};
use crate::{LayerKind, Plan, Style};

/// The modules that have one place in blocks that are built alike. They get the same styles.
pub(super) struct Role {
    pub nodes: Vec<usize>,
    keys: Vec<String>,
    pub kind: Option<LayerKind>,
    pub has_scope: bool,
    pub is_experts: bool,
    /// Whether it is a block of layers that has siblings like itself.
    pub is_repeated: bool,
    /// The features that a layer takes and gives.
    pub inputs: usize,
    pub outputs: usize,
    /// The first role that has the same weight.
    pub tie: usize,
}

impl Role {
    pub fn with(&self, plan: Plan, style: impl Style + Clone + 'static) -> Plan {
        self.keys.iter().fold(plan, |plan, key| plan.with(key, style.clone()))
    }
}

/// The roles of a tree, in the order of their first modules.
pub(super) fn of(tree: &Tree) -> Vec<Role> {
    let (mut known, mut members) = (HashMap::new(), Vec::<(Vec<usize>, bool)>::new());
    let (mut parents, mut scopes) = (Vec::<(usize, usize)>::new(), HashSet::new());
    for (index, node) in tree.nodes.iter().enumerate() {
        parents.retain(|&(parent, _)| index < tree.nodes[parent].end);
        let parent = parents.last().copied();
        let params = tree.params[node.params.clone()].iter();
        let build = params.map(|(path, it)| (&path[node.path.len()..], it.shape())).collect_vec();
        // Layers of one shape still differ in their job, as q and k do.
        let is_block = node.kind.is_none() && node.end > index + 1;
        let start = parent.map_or(0, |(parent, _)| tree.nodes[parent].path.len());
        let name = (!is_block).then(|| &node.path[start..]);
        let role = *known
            .entry((parent.map(|it| it.1), name, node.kind.is_some(), build))
            .or_insert_with(|| {
                members.push((Vec::new(), false));
                members.len() - 1
            });
        let (nodes, is_repeated) = &mut members[role];
        *is_repeated |= nodes.last().zip(parent).is_some_and(|(last, parent)| *last > parent.0);
        // A module that is shared is styled under its first path.
        nodes.extend(node.scope.as_ref().is_none_or(|it| scopes.insert(it.id())).then_some(index));
        parents.push((index, role));
    }

    let mut ties = HashMap::new();
    let role = |(role, (nodes, is_repeated)): (usize, (Vec<usize>, bool))| {
        let node: &Node = &tree.nodes[nodes[0]];
        let params = &tree.params[node.params.clone()];
        let weight = params.iter().find(|(path, _)| path.rsplit('.').next() == Some("weight"));
        let weight =
            weight.map(|(_, it)| it).filter(|it| node.kind.is_some() && it.shape().len() == 2);
        let (inputs, outputs) = match (node.kind, weight.map(|it| it.shape())) {
            (Some(LayerKind::Linear), Some(&[rows, columns])) => (columns, rows),
            (_, Some(&[rows, columns])) => (rows, columns),
            _ => (0, 0),
        };
        Role {
            keys: keys(tree, &nodes),
            kind: node.kind.filter(|_| inputs * outputs > 0 && node.scope.is_some()),
            has_scope: node.scope.is_some(),
            is_experts: node.scope.as_ref().is_some_and(|scope| scope.is_built_in())
                && params.iter().any(|(_, param)| param.shape().len() == 3),
            tie: weight.map_or(role, |weight| *ties.entry(weight.id()).or_insert(role)),
            nodes,
            is_repeated,
            inputs,
            outputs,
        }
    };
    members.into_iter().filter(|(nodes, _)| !nodes.is_empty()).enumerate().map(role).collect()
}

/// One key with stars if that matches just these `nodes`, and otherwise their paths.
fn keys(tree: &Tree, nodes: &[usize]) -> Vec<String> {
    let paths = nodes.iter().map(|&node| &tree.nodes[node].path).collect_vec();
    let mut key = paths[0].split('.').collect_vec();
    for path in &paths {
        let differing =
            key.iter_mut().zip(path.split('.')).filter(|(ours, theirs)| *ours != theirs);
        differing.for_each(|(ours, _)| *ours = "*");
    }
    match key.join(".") {
        key if tree.find(&key).is_ok_and(|found| found == nodes) => vec![key],
        _ => paths.into_iter().cloned().collect(),
    }
}
