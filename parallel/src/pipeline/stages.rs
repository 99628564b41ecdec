//! Gives each parameter and module of a model its stage.

use std::collections::HashMap;
use std::iter::repeat_n;
use std::sync::Arc;

use itertools::Itertools;
use shardwise_dtensor::seam::to_stage;
use shardwise_dtensor::{DTensor, Placement};
use shardwise_mesh::seam::slices;
use shardwise_tensor::context::{self, UNCOUNTED};
use shardwise_tensor::{Result, ensure};

use super::balance::balanced;
use crate::module::Tree;
use crate::param::home::{Home, RunningStage, StageMeshes};
use crate::{Inner, LayerKind, Level, Module, Param, Visitor, Wrapper};

/// The modules that `keys` match, in the order of the model's fields. One within another is left out.
pub(super) fn blocks(tree: &Tree, keys: &[String]) -> Result<Vec<usize>> {
    let found: Vec<_> = keys.iter().map(|key| tree.find(key)).flatten_ok().try_collect()?;
    let within = |outer: usize, next: usize| {
        if next < tree.nodes[outer].end { Ok(outer) } else { Err((outer, next)) }
    };
    Ok(found.into_iter().sorted().coalesce(within).collect())
}

/// How many of the `blocks` each of the `stages` takes. A parameter costs as much as it has elements,
/// unless its rows are only looked up.
pub(super) fn sizes_by_cost(tree: &Tree, blocks: &[usize], stages: usize) -> Vec<usize> {
    let elements =
        |(_, param): &(_, Param)| param.shape().iter().map(|&size| size as u128).product();
    let mut costs: Vec<u128> = tree.params.iter().map(elements).collect();
    for table in tree.nodes.iter().filter(|node| node.kind == Some(LayerKind::Embedding)) {
        costs[table.params.clone()].fill(0);
    }
    let starts = blocks.iter().map(|&block| tree.nodes[block].params.start);
    let bounds = starts.chain(blocks.last().map(|&last| tree.nodes[last].params.end)).collect_vec();
    let each = bounds
        .iter()
        .tuple_windows()
        .map(|(&start, &end)| costs[start..end].iter().sum::<u128>().max(1));
    let ends =
        [&costs[..bounds[0]], &costs[bounds[blocks.len()]..]].map(|costs| costs.iter().sum());
    balanced(&each.collect_vec(), ends, stages)
}

/// Moves the parameters to their stages, and wraps the modules. What comes before the first block is
/// the first stage's, what comes after the last is the last stage's, and what lies between two goes
/// with the earlier one. Gives the paths of each stage's modules.
pub(super) fn assign(
    tree: &Tree,
    blocks: &[usize],
    sizes: &[usize],
    meshes: StageMeshes,
) -> Result<Vec<Vec<String>>> {
    let (meshes, last) = (Arc::new(meshes), sizes.len() - 1);
    let of_blocks =
        sizes.iter().enumerate().flat_map(|(stage, &size)| repeat_n(stage, size)).collect_vec();
    // The stage of a place in the list of modules or of parameters, given where blocks start and end there.
    let stage_at = |at: usize, start: &dyn Fn(usize) -> usize, end: usize| match blocks
        .partition_point(|&block| start(block) <= at)
    {
        _ if at >= end => last,
        0 => 0,
        next => of_blocks[next - 1],
    };
    let final_block = &tree.nodes[blocks[blocks.len() - 1]];
    let of_param =
        |at| stage_at(at, &|block| tree.nodes[block].params.start, final_block.params.end);
    let of_node = |at| stage_at(at, &|block| block, final_block.end);

    for (path, param) in &tree.params {
        ensure!(
            *param.layout().mesh() == meshes.whole,
            "the parameters of a pipeline must lie on one mesh, but {path} is not on {:?}",
            meshes.whole
        );
        ensure!(
            param.layout().placements()[meshes.axis] == Placement::Replicate,
            "{path} is cut along the axis of the stages"
        );
    }
    let users = tree
        .params
        .iter()
        .enumerate()
        .map(|(at, (_, param))| (param.id(), of_param(at)))
        .into_group_map();
    let (ranks, mut storage) = (meshes.whole.sizes()[meshes.axis], HashMap::new());
    for (_, param) in tree.params.iter().unique_by(|(_, param)| param.id()) {
        let stages = users[&param.id()].iter().copied().sorted().dedup().collect_vec();
        let indices = stages.iter().map(|stage| stage % ranks).sorted().dedup().collect_vec();
        let mesh = storage
            .entry(indices)
            .or_insert_with_key(|indices| slices(&meshes.whole, meshes.axis, indices));
        param.move_in(
            Home { stages, meshes: meshes.clone(), has_terms_elsewhere: Arc::default() },
            mesh,
        )?;
    }

    let (mut paths, mut at) = (vec![Vec::new(); sizes.len()], 1);
    while let Some(node) = tree.nodes.get(at) {
        let stages = node.params.clone().map(of_param);
        let is_block = blocks.binary_search(&at).is_ok();
        let has_blocks = blocks
            .get(blocks.partition_point(|&block| block <= at))
            .is_some_and(|&it| it < node.end);
        // A module with no weights is left to the stage that made its input.
        let stage = if is_block { Some(of_node(at)) } else { stages.dedup().exactly_one().ok() };
        match (stage.filter(|_| !has_blocks), &node.scope) {
            (Some(stage), Some(scope)) => {
                paths[stage].push(node.path.clone());
                if !tree.is_shared(scope.id()) {
                    scope.add(Arc::new(OnStage { stage, meshes: meshes.clone() }));
                }
                at = node.end;
            }
            _ => at += 1,
        }
    }
    Ok(paths)
}

/// Brings a module's inputs to its stage.
struct OnStage {
    stage: usize,
    meshes: Arc<StageMeshes>,
}

impl Module for OnStage {
    fn visit(&self, _: &mut Visitor) {}
}

impl Wrapper for OnStage {
    fn forward(&self, inputs: Vec<DTensor>, inner: Inner) -> Result<Vec<DTensor>> {
        let mesh = self.meshes.of(self.stage);
        let inputs = inputs.iter().map(|input| to_stage(input, mesh)).try_collect()?;
        let _stage = context::provide::<RunningStage>(RunningStage(self.stage));
        let _uncounted = mesh.coordinate().is_none().then(|| UNCOUNTED.set(true));
        inner.run(inputs)
    }

    fn level(&self) -> Level {
        Level::Stage
    }

    fn passes_outputs(&self) -> bool {
        true
    }
}
