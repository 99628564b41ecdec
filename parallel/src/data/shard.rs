//! Weights, gradients and optimizer state cut along the axes that cut the batch.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};

use itertools::Itertools;
use shardwise_dtensor::{Layout, Placement, Shard};
use shardwise_mesh::DeviceMesh;
use shardwise_tensor::{Call, DType, Result, usage};

use super::gather::Gather;
use super::member::Member;
use super::reduce::Reducer;
use super::unit::{Draft, Unit};
use super::{DataParallel, broadcast_non_trainable, first_piece, unclaimed};
use crate::Module;
use crate::module::Tree;
use crate::param::{Slot, check_compute_dtype};

/// The options of [`fully_shard`].
#[derive(Clone, Debug)]
#[must_use]
pub struct FullyShard {
    units: Vec<String>,
    reshard_after_forward: bool,
    compute_dtype: Option<DType>,
    reduce_dtype: Option<DType>,
    replicate_on: Option<DeviceMesh>,
}

impl Default for FullyShard {
    fn default() -> Self {
        Self {
            units: Vec::new(),
            reshard_after_forward: true,
            compute_dtype: None,
            reduce_dtype: None,
            replicate_on: None,
        }
    }
}

impl FullyShard {
    /// The whole module as one unit, in its own dtype.
    pub fn new() -> Self {
        Self::default()
    }

    /// Makes a unit of each module that `key` matches, as in a [`Plan`](crate::Plan). Each needs a
    /// [`Scope`](crate::Scope). A parameter belongs to the innermost unit that has all its uses.
    pub fn unit(mut self, key: impl Into<String>) -> Self {
        self.units.push(key.into());
        self
    }

    /// Whether the units that [`unit`](Self::unit) named free their weights after forward and
    /// gather them again in backward, as they do by default. The parameters outside them stay
    /// gathered, since backward starts with those, unless `unit("")` names the root too.
    pub fn reshard_after_forward(self, reshard_after_forward: bool) -> Self {
        Self { reshard_after_forward, ..self }
    }

    /// Weights are gathered and used as `dtype`, as under [`MixedPrecision`](crate::MixedPrecision)
    /// on the whole module. They are stored, and updated, in their own.
    pub fn compute_dtype(self, dtype: DType) -> Self {
        Self { compute_dtype: Some(dtype), ..self }
    }

    /// Gradients travel and are summed as `dtype`, rather than in f32.
    pub fn reduce_dtype(self, dtype: DType) -> Self {
        Self { reduce_dtype: Some(dtype), ..self }
    }

    /// The shards are replicated along the axes of `submesh`, which also cut the batch, and
    /// backward reduces their gradients there too. This is hybrid sharding, or HSDP.
    pub fn replicate_on(self, submesh: &DeviceMesh) -> Self {
        Self { replicate_on: Some(submesh.clone()), ..self }
    }
}

/// Cuts the parameters of `module` along the axes of `submesh`. This is PyTorch's FSDP.
///
/// Each unit gathers its weights in one collective when its [`Scope`](crate::Scope) is entered,
/// while the unit before it computes, and scatters its gradients in one during backward. The
/// parameters outside all named units form one more, for which `module` itself needs a scope.
///
/// Call it after [`parallelize_module`](crate::parallelize_module), on all ranks. Parameters keep
/// their identity, and those that an earlier call took are left to it. If the options are refused,
/// the module is unchanged.
///
/// ```
/// # use shardwise_mesh::{DeviceMesh, World};
/// # use shardwise_parallel::*;
/// let mesh = DeviceMesh::new(&World::fake(0, 4)?, [("fsdp", 4)])?;
/// let weights = Weights::random(&mesh, 0);
/// let mut layers = [Linear::new(weights.at(0), 8, 10)?, Linear::new(weights.at(1), 10, 8)?];
/// fully_shard(&mut layers, &mesh, &FullyShard::new().unit("*"))?;
/// assert_eq!(layers[0].weight().layout().local_shape(), [3, 8]);
/// # Ok::<(), shardwise_tensor::Error>(())
/// ```
#[track_caller]
pub fn fully_shard(
    module: &mut (impl Module + ?Sized),
    submesh: &DeviceMesh,
    options: &FullyShard,
) -> Result<DataParallel> {
    let _call = Call::enter("fully_shard");
    let (tree, mut axes) = (Tree::of(module), submesh.names().to_vec());
    tree.check_submesh(submesh)?;
    if let Some(replicas) = &options.replicate_on {
        tree.check_submesh(replicas)?;
        axes.extend_from_slice(replicas.names());
    }
    if let Some(axis) = axes.iter().duplicates().next() {
        return Err(usage!("axis {axis:?} can't both shard the weights and replicate them"));
    }
    options.compute_dtype.map(check_compute_dtype).transpose()?;
    let reducer = Reducer::new(axes.clone(), options.reduce_dtype)?;

    let mut named = BTreeSet::new();
    for key in &options.units {
        named.extend(tree.find(key).map_err(|error| error.about("among the units"))?);
    }
    let owners = owners(&tree, &named)?;
    let by_owner = unclaimed(&tree)?.into_iter().into_group_map_by(|(_, p)| owners[&p.id()]);
    let (mut drafts, mut moves) = (Vec::new(), Vec::new());
    for (node, params) in by_owner.into_iter().sorted_by_key(|(node, _)| *node) {
        let scope = tree.nodes[node]
            .scope()
            .map_err(|error| error.about(format!("{} needs a unit to gather it", params[0].0)))?;
        let mut members = Vec::new();
        for (path, param) in params {
            let (layout, cut) =
                sharded(&param.layout().reduced(), submesh).map_err(|e| e.about(path))?;
            members.push((Member::new(path, param, cut), param));
            moves.push((param, layout));
        }
        let reshards = options.reshard_after_forward && named.contains(&node);
        let gather = Gather::new(reshards);
        drafts.push(Draft { members, scope: Some((scope, gather)) });
    }

    moves.iter().try_for_each(|(param, layout)| param.move_to(layout, &axes))?;
    broadcast_non_trainable(&tree, &axes)?;
    if let Some(dtype) = options.compute_dtype {
        moves.iter().for_each(|(param, _)| param.compute_in(dtype, tree.params.len()));
    }
    tree.label_scopes();
    Ok(DataParallel(Unit::install(reducer, drafts)))
}

/// For each parameter, the innermost of the `named` nodes that has all its paths, or else the root.
/// A module that has several paths counts under its first.
fn owners(tree: &Tree, named: &BTreeSet<usize>) -> Result<HashMap<*const Slot, usize>> {
    let (mut around, mut first_of) = (vec![vec![0]; tree.params.len()], HashMap::new());
    for &index in named {
        let node = &tree.nodes[index];
        let unit = *first_of.entry(node.scope()?.id()).or_insert(index);
        around[node.params.clone()].iter_mut().for_each(|units| units.push(unit));
    }
    let by_param = tree.params.iter().map(|(_, param)| param.id()).zip(around).into_group_map();
    let innermost = |paths: Vec<Vec<usize>>| {
        let shared = |unit: &&usize| paths.iter().all(|units| units.contains(unit));
        paths[0].iter().rfind(shared).copied().unwrap_or(0)
    };
    Ok(by_param.into_iter().map(|(param, paths)| (param, innermost(paths))).collect())
}

/// `layout`, cut further by the axes of `submesh` that don't cut it yet, and those axes.
fn sharded(layout: &Layout, submesh: &DeviceMesh) -> Result<(Layout, Vec<String>)> {
    let (placements, piece) = (layout.placements(), first_piece(layout));
    let placements = || layout.mesh().names().iter().zip(&placements);
    let is_free = |axis: &String| placements().contains(&(axis, &Placement::Replicate));
    let (axes, sizes): (Vec<_>, Vec<_>) =
        submesh.shape().into_iter().filter(|(axis, _)| is_free(axis)).unzip();
    if piece.is_empty() {
        return Ok((layout.clone(), Vec::new()));
    }
    let cutter = |dim: usize| {
        placements().find_map(|(axis, placement)| match placement {
            Placement::Shard(shard) if shard.dim() == dim as isize => Some((axis, shard)),
            _ => None,
        })
    };
    let uncut = (0..piece.len()).filter(|&dim| cutter(dim).is_none());
    let largest = uncut.min_by_key(|&dim| Reverse(piece[dim]));
    // Rows that come in blocks, or are fewer than the ranks, would be shared out badly.
    let in_blocks = cutter(0).is_some_and(|(_, shard)| !shard.is_plain());
    let too_few = piece[0] < sizes.iter().product();
    let shard = match (largest, cutter(0)) {
        (Some(dim), _) if in_blocks || too_few && piece[dim] > piece[0] => Shard::new(dim as isize),
        (_, Some((axis, _))) => Shard::new(0).after(axis),
        (_, None) => Shard::new(0),
    };
    Ok((layout.with(axes.iter().map(|axis| (axis, shard.clone().into())))?, axes))
}
