//! Tensor parallelism: a plan says which style each module gets.
//!
//! A style only fills in a `site`. Nothing changes until the whole plan has been found sound.

mod builtin;
mod hook;
mod lora;
mod precision;
mod recompute;
mod site;
pub(crate) mod source;
mod watch;

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::sync::Arc;

use itertools::Itertools;
use shardwise_dtensor::{Layout, Placement};
use shardwise_mesh::DeviceMesh;
use shardwise_tensor::{Call, Result, ensure};

use crate::module::Tree;
use crate::{Module, Param};

pub use builtin::{
    ColwiseParallel, PrepareModuleInput, PrepareModuleOutput, RowwiseParallel, SequenceParallel,
};
pub use lora::Lora;
pub use precision::{MixedPrecision, NarrowWire};
pub use recompute::Recompute;
pub use site::Site;

/// A way to spread one module over a submesh.
///
/// ```
/// # use shardwise_dtensor::Placement;
/// # use shardwise_parallel::{Site, Style};
/// # use shardwise_tensor::Result;
/// /// Cuts a module's `table` by rows, and gathers what it returns.
/// #[derive(Debug)]
/// struct ByRows;
///
/// impl Style for ByRows {
///     fn apply(&self, site: &mut Site) -> Result<()> {
///         site.place(&site.param("table")?, Placement::shard(0));
///         site.outputs([Some(Placement::Replicate)])
///     }
/// }
/// ```
pub trait Style: fmt::Debug + Send + Sync {
    /// Says what is to become of the module's parameters, inputs and outputs.
    fn apply(&self, site: &mut Site) -> Result<()>;
}

/// Which modules get which styles.
///
/// A key is a dotted path from the module that the plan is applied to, which is itself `""`. In a
/// key, `*` stands for any text within one segment, and the segment `**` for any number of them.
/// A module may get several styles, which apply in order. A plan prints as the Rust that makes it.
///
/// ```
/// # use shardwise_parallel::{ColwiseParallel, Plan, RowwiseParallel};
/// let mlp = Plan::new().with("up", ColwiseParallel::new()).with("down", RowwiseParallel::new());
/// let plan = Plan::new().with("embed", RowwiseParallel::new()).with_plan("layers.*.mlp", &mlp);
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct Plan(Vec<(String, Arc<dyn Style>)>);

impl Plan {
    /// A plan that changes nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Gives `style` to each module that `key` matches.
    pub fn with(mut self, key: impl Into<String>, style: impl Style + 'static) -> Self {
        self.0.push((key.into(), Arc::new(style)));
        self
    }

    /// Adds all of `plan`, for the modules that `key` matches.
    pub fn with_plan(mut self, key: &str, plan: &Plan) -> Self {
        let nested = |(inner, style): &(String, Arc<dyn Style>)| {
            (crate::pattern::join(key, inner), style.clone())
        };
        self.0.extend(plan.0.iter().map(nested));
        self
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Plan::new()")?;
        self.0.iter().try_for_each(|(key, style)| write!(f, "\n    .with({key:?}, {style:?})"))
    }
}

impl fmt::Debug for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Applies `plan` to `module` on the axes of `submesh`, a slice of its parameters' mesh.
///
/// The other axes of parameters and activations stay as they are, and parameters keep their
/// identity. If the plan is refused, the module is unchanged. Parameters that have not been used
/// yet only note their layout; those that hold values move, so all ranks must make this call.
///
/// ```
/// # use shardwise_mesh::{DeviceMesh, World};
/// # use shardwise_parallel::*;
/// let mesh = DeviceMesh::new(&World::fake(0, 6)?, [("dp", 2), ("tp", 3)])?;
/// let mut layers = vec![Linear::new(Weights::random(&mesh, 0).at(0), 8, 32)?];
/// let plan = Plan::new().with("*", ColwiseParallel::new());
/// parallelize_module(&mut layers, &mesh.submesh(["tp"])?, &plan)?;
/// assert_eq!(layers[0].weight().layout().local_shape(), [11, 8]);
/// # Ok::<(), shardwise_tensor::Error>(())
/// ```
#[track_caller]
pub fn parallelize_module(
    module: &mut (impl Module + ?Sized),
    submesh: &DeviceMesh,
    plan: &Plan,
) -> Result<()> {
    let _call = Call::enter("parallelize_module");
    let tree = Tree::of(module);
    tree.check_submesh(submesh)?;
    let mut sites = Vec::new();
    let mut wrapped = Vec::new();
    for (index, styles) in assign(&tree, plan)? {
        let node = &tree.nodes[index];
        let mut site = Site::new(node, &tree.params[node.params.clone()], submesh);
        for style in styles {
            style.apply(&mut site).map_err(|error| error.about(node.name()))?;
        }
        wrapped.extend(site.needs_its_scope().then_some(index));
        sites.push(site);
    }
    let dtypes = sites.iter().filter_map(Site::compute_dtype).collect();
    precision::assign(&tree, &dtypes)?;
    for Move { param, layout, axes } in moves(&sites)? {
        param.move_to(&layout, &axes)?;
        param.place_followers()?;
    }
    tree.label_scopes();
    wrapped.into_iter().for_each(|index| watch::expect_run(&tree, index));
    sites.into_iter().try_for_each(Site::install)?;
    if !dtypes.is_empty() {
        // The module is listed again, since its new wrappers' parameters compute like its own.
        for (param, dtype, extent) in precision::assign(&Tree::of(module), &dtypes)? {
            param.compute_in(dtype, extent);
        }
    }
    Ok(())
}

type Styled<'a> = (usize, Vec<&'a dyn Style>);

/// Each module's styles. A module that the tree has under several paths comes once.
fn assign<'a>(tree: &'a Tree, plan: &'a Plan) -> Result<Vec<Styled<'a>>> {
    let mut by_node = BTreeMap::<usize, Vec<&dyn Style>>::new();
    for (key, style) in &plan.0 {
        for node in tree.find(key).map_err(|error| error.about("in the plan"))? {
            by_node.entry(node).or_default().push(&**style);
        }
    }
    let (mut styled, mut by_scope) = (Vec::<Styled>::new(), HashMap::new());
    for (index, styles) in by_node {
        let (node, next) = (&tree.nodes[index], styled.len());
        let first = node.scope.as_ref().map_or(next, |s| *by_scope.entry(s.id()).or_insert(next));
        match styled.get(first) {
            None => styled.push((index, styles)),
            Some((twin, others)) => {
                ensure!(
                    format!("{others:?}") == format!("{styles:?}"),
                    "{} and {} are one module, so they can't be both {others:?} and \
                     {styles:?}",
                    tree.nodes[*twin].name(),
                    node.name()
                );
            }
        }
    }
    Ok(styled)
}

struct Move {
    param: Param,
    layout: Layout,
    axes: Vec<String>,
}

/// Where each parameter goes. All that place it on some axis must agree on the outcome.
fn moves(sites: &[Site]) -> Result<Vec<Move>> {
    type Request<'a> = (&'a str, &'a Param, &'a [(String, Placement)]);
    let requests = sites.iter().flat_map(|site| {
        site.placed().map(|(param, changes)| -> Request { (site.name(), param, changes) })
    });
    let mut by_param = requests.clone().into_group_map_by(|(_, param, _)| param.id());
    let settle = |requests: Vec<Request>| {
        let (param, mut axes) = (requests[0].1, Vec::<String>::new());
        let mut layout = param.layout();
        for (at, &(path, _, changes)) in requests.iter().enumerate() {
            let placed = param.placed(&layout, changes)?;
            let (before, after) = (layout.placements(), placed.placements());
            let names = placed.mesh().names().iter().zip(before.iter().zip(&after));
            for (axis, (before, after)) in names.filter(|(axis, _)| axes.contains(axis)) {
                ensure!(
                    before == after,
                    "{} is one parameter, so it can't be {before} on {axis:?} for {} and {after} \
                     for {path}; a tied Embedding and Linear agree if one is rowwise and the \
                     other colwise",
                    param.name(),
                    requests[at - 1].0
                );
            }
            axes.extend(changes.iter().map(|(axis, _)| axis.clone()));
            layout = placed;
        }
        Ok(Move { param: param.clone(), layout, axes })
    };
    requests.filter_map(|(_, param, _)| by_param.remove(&param.id())).map(settle).collect()
}
