//! Which layers feed which, as the kernel calls of one shape-only run show it.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex};

use itertools::Itertools;
use shardwise_dtensor::DTensor;
use shardwise_tensor::context::{self, PHASE, Phase};
use shardwise_tensor::seam::meter::{Load, Meter};
use shardwise_tensor::seam::raw::storage_id;
use shardwise_tensor::{Result, Tensor};

use super::roles::Role;
use crate::module::Tree;
use crate::{Inner, Level, Module, Visitor, Wrapper, lock};

/// What a run shows of one role. Other roles are given by their numbers.
#[derive(Clone, Default)]
pub(super) struct Seen {
    /// The layers whose outputs reach its input without passing through another layer.
    pub sources: BTreeSet<usize>,
    /// The modules whose very output is its input.
    pub makers: BTreeSet<usize>,
    /// The dims of its output before the features.
    pub rows: Vec<usize>,
    /// The sizes into which those features are split on their way to the next layer.
    pub splits: BTreeSet<usize>,
}

struct Flow {
    roles: Vec<Seen>,
    /// By storage. Each is held, so that no other takes its number.
    values: HashMap<usize, Value>,
}

struct Value {
    _held: Tensor,
    sources: BTreeSet<usize>,
    maker: Option<usize>,
}

/// What `run` shows of each of the `roles` of `tree`. The model stays wrapped.
pub(super) fn trace(
    tree: &Tree,
    roles: &[Role],
    run: impl FnOnce() -> Result<()>,
) -> Result<Vec<Seen>> {
    let flow = Arc::new(Mutex::new(Flow {
        roles: vec![Seen::default(); roles.len()],
        values: HashMap::new(),
    }));
    for (role, Role { nodes, kind, is_experts, .. }) in roles.iter().enumerate() {
        for scope in nodes.iter().flat_map(|&node| &tree.nodes[node].scope) {
            let is_layer = kind.is_some() || *is_experts;
            scope.add(Arc::new(Probe { role, is_layer, flow: flow.clone() }));
        }
    }
    let metered = flow.clone();
    let _meter = context::provide(Meter(Box::new(move |load| {
        if PHASE.get() == Phase::Forward {
            lock(&metered).follow(&load);
        }
    })));
    run()?;
    Ok(std::mem::take(&mut lock(&flow).roles))
}

impl Flow {
    fn value(&mut self, tensor: &Tensor) -> &mut Value {
        let new = || Value { _held: tensor.clone(), sources: BTreeSet::new(), maker: None };
        self.values.entry(storage_id(tensor)).or_insert_with(new)
    }

    fn follow(&mut self, Load { writes, reads, .. }: &Load) {
        let mut sources = BTreeSet::new();
        for read in *reads {
            for source in self.value(read).sources.clone() {
                let Seen { rows, splits, .. } = &mut self.roles[source];
                let counts = rows.iter().counts();
                let sizes = read.shape().iter().counts().into_iter();
                let others = sizes.filter(|(size, count)| counts.get(size) < Some(count));
                splits.extend(others.map(|(size, _)| size));
                sources.insert(source);
            }
        }
        writes.iter().for_each(|written| self.value(written).sources.extend(&sources));
    }
}

struct Probe {
    role: usize,
    is_layer: bool,
    flow: Arc<Mutex<Flow>>,
}

impl Module for Probe {
    fn visit(&self, _: &mut Visitor) {}
}

impl Wrapper for Probe {
    fn forward(&self, inputs: Vec<DTensor>, inner: Inner) -> Result<Vec<DTensor>> {
        let input = inputs.first().map(|input| {
            let flow = &mut *lock(&self.flow);
            let value = flow.value(input.local_tensor());
            (value.sources.clone(), value.maker)
        });
        let (outputs, (sources, maker)) = (inner.run(inputs)?, input.unwrap_or_default());
        let flow = &mut *lock(&self.flow);
        let seen = &mut flow.roles[self.role];
        seen.sources.extend(sources);
        seen.makers.extend(maker);
        if let [output] = &outputs[..] {
            seen.rows = output.shape().split_last().map_or(&[][..], |(_, rows)| rows).to_vec();
            let value = flow.value(output.local_tensor());
            value.maker.get_or_insert(self.role);
            if self.is_layer {
                value.sources = [self.role].into();
            }
        }
        Ok(outputs)
    }

    fn level(&self) -> Level {
        Level::Caller
    }

    fn passes_outputs(&self) -> bool {
        true
    }
}
