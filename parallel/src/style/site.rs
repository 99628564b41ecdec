//! What a style sees of a module, and may ask for.

use std::sync::{Arc, Mutex};

use itertools::Itertools;
use shardwise_dtensor::{DTensor, Layout, Placement};
use shardwise_mesh::DeviceMesh;
use shardwise_tensor::{Result, ensure, usage};

use crate::module::Node;
use crate::pattern::join;
use crate::scope::Hook;
use crate::{LayerKind, Param, lock};

/// New placements for some axes.
pub(super) type Changes = Vec<(String, Placement)>;

/// A module as a [`Style`](super::Style) sees it. What the style asks for here takes effect once
/// the whole plan has been accepted.
pub struct Site<'a> {
    node: &'a Node,
    params: &'a [(String, Param)],
    mesh: &'a DeviceMesh,
    placed: Vec<(Param, Changes)>,
    on_inputs: Vec<Hook>,
    on_outputs: Vec<Hook>,
}

impl<'a> Site<'a> {
    /// The module's path.
    pub fn path(&self) -> &'a str {
        &self.node.path
    }

    /// The submesh that the plan is applied on.
    pub fn mesh(&self) -> &'a DeviceMesh {
        self.mesh
    }

    /// The kind of layer that the module says it is.
    pub fn kind(&self) -> Option<LayerKind> {
        self.node.kind
    }

    /// The parameters of the module and of all within it.
    pub fn parameters(&self) -> Vec<Param> {
        self.params.iter().map(|(_, param)| param.clone()).collect()
    }

    /// The parameter at `path` within the module.
    pub fn param(&self, path: &str) -> Result<Param> {
        self.find(path).ok_or_else(|| {
            let paths = self.params.iter().map(|(path, _)| path).take(8).format(", ");
            usage!("it has no parameter {path:?} among [{paths}]")
        })
    }

    /// Gives `param` this placement on every axis of the submesh.
    pub fn place(&mut self, param: &Param, placement: Placement) {
        self.place_on(param, self.everywhere(&placement));
    }

    /// Gives `param` a placement on each of the named axes.
    pub fn place_on(
        &mut self,
        param: &Param,
        changes: impl IntoIterator<Item = (impl Into<String>, Placement)>,
    ) {
        let changes = changes.into_iter().map(|(axis, to)| (axis.into(), to)).collect();
        self.placed.push((param.clone(), changes));
    }

    /// Brings each input to its placement on every axis of the submesh. `None` leaves one alone.
    pub fn inputs(
        &mut self,
        placements: impl IntoIterator<Item = Option<Placement>>,
    ) -> Result<()> {
        let each = placements.into_iter().map(|to| Some(self.everywhere(&to?))).collect();
        self.on_inputs(redistributing("input", each))
    }

    /// [`inputs`](Self::inputs) for the outputs.
    pub fn outputs(
        &mut self,
        placements: impl IntoIterator<Item = Option<Placement>>,
    ) -> Result<()> {
        let each = placements.into_iter().map(|to| Some(self.everywhere(&to?))).collect();
        self.on_outputs(redistributing("output", each))
    }

    /// Has `hook` change the inputs before each forward pass.
    pub fn on_inputs(
        &mut self,
        hook: impl Fn(&mut [DTensor]) -> Result<()> + Send + Sync + 'static,
    ) -> Result<()> {
        self.node.scope().map(|_| self.on_inputs.push(Arc::new(hook)))
    }

    /// Has `hook` change the outputs after each forward pass.
    pub fn on_outputs(
        &mut self,
        hook: impl Fn(&mut [DTensor]) -> Result<()> + Send + Sync + 'static,
    ) -> Result<()> {
        self.node.scope().map(|_| self.on_outputs.push(Arc::new(hook)))
    }

    pub(super) fn new(node: &'a Node, params: &'a [(String, Param)], mesh: &'a DeviceMesh) -> Self {
        Self {
            node,
            params,
            mesh,
            placed: Vec::new(),
            on_inputs: Vec::new(),
            on_outputs: Vec::new(),
        }
    }

    pub(super) fn name(&self) -> &'a str {
        self.node.name()
    }

    pub(super) fn find(&self, path: &str) -> Option<Param> {
        let wanted = join(self.path(), path);
        self.params.iter().find(|(path, _)| *path == wanted).map(|(_, param)| param.clone())
    }

    pub(super) fn everywhere(&self, placement: &Placement) -> Changes {
        self.mesh.names().iter().map(|axis| (axis.clone(), placement.clone())).collect()
    }

    pub(super) fn placed(&self) -> impl Iterator<Item = (&Param, &[(String, Placement)])> + Clone {
        self.placed.iter().map(|(param, changes)| (param, &changes[..]))
    }

    pub(super) fn install(self) {
        if let Some(scope) = &self.node.scope {
            scope.change(|wrapping| {
                wrapping.on_inputs.extend(self.on_inputs);
                wrapping.on_outputs.extend(self.on_outputs);
            });
        }
    }
}

/// A hook that makes its changes to each tensor that has some.
pub(super) fn redistributing(
    side: &'static str,
    each: Vec<Option<Changes>>,
) -> impl Fn(&mut [DTensor]) -> Result<()> + use<> {
    let targets = each.into_iter().map(|changes| changes.map(Target::new)).collect_vec();
    move |tensors| {
        let (given, wanted) = (tensors.len(), targets.len());
        ensure!(given == wanted, "its style is for {wanted} {side}s, but its scope has {given}");
        for (tensor, target) in tensors.iter_mut().zip(&targets) {
            if let Some(target) = target {
                *tensor = tensor.to_layout(&target.for_layout(tensor.layout())?)?;
            }
        }
        Ok(())
    }
}

/// Changes to a layout, with the last answer kept: a layer sees the same one token after token.
struct Target {
    changes: Changes,
    last: Mutex<Option<(Layout, Layout)>>,
}

impl Target {
    fn new(changes: Changes) -> Self {
        Self { changes, last: Mutex::new(None) }
    }

    fn for_layout(&self, layout: &Layout) -> Result<Layout> {
        let mut last = lock(&self.last);
        if let Some((_, to)) = last.as_ref().filter(|(from, _)| from == layout) {
            return Ok(to.clone());
        }
        let to = layout.with(self.changes.iter().map(|(axis, to)| (axis, to.clone())))?;
        Ok(last.insert((layout.clone(), to)).1.clone())
    }
}
