//! What a style sees of a module, and may ask for.

use std::sync::Arc;

use itertools::Itertools;
use shardwise_dtensor::{DTensor, Placement};
use shardwise_mesh::DeviceMesh;
use shardwise_tensor::{DType, Result, usage};

use super::hook::{Hook, redistributing};
use crate::module::Node;
use crate::pattern::join;
use crate::target::Changes;
use crate::{LayerKind, Level, Param, Wrapper};

/// A module as a [`Style`](super::Style) sees it. What the style asks for here takes effect once
/// the whole plan has been accepted.
pub struct Site<'a> {
    node: &'a Node,
    params: &'a [(String, Param)],
    mesh: &'a DeviceMesh,
    placed: Vec<(Param, Changes)>,
    /// Each parameter that is to be cut as another is, after that one, and with the dim.
    followers: Vec<(Param, Param, isize)>,
    wrappers: Vec<Arc<dyn Wrapper>>,
    compute_dtype: Option<DType>,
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
        self.wrap(Hook(Level::Inputs, hook))
    }

    /// Has `hook` change the outputs after each forward pass.
    pub fn on_outputs(
        &mut self,
        hook: impl Fn(&mut [DTensor]) -> Result<()> + Send + Sync + 'static,
    ) -> Result<()> {
        self.wrap(Hook(Level::Outputs, hook))
    }

    /// Has `wrapper` run around the module's `forward`. Its parameters can be placed like any other.
    pub fn wrap(&mut self, wrapper: impl Wrapper) -> Result<()> {
        self.node.admit(self.params, &self.wrappers, &wrapper)?;
        self.wrappers.push(Arc::new(wrapper));
        Ok(())
    }

    /// Whether anything is lost if the module's scope never runs. Mixed precision's casts of the
    /// weights are not.
    pub(super) fn needs_its_scope(&self) -> bool {
        self.wrappers.len() > usize::from(self.compute_dtype.is_some())
    }

    /// Has `follower` be cut along `dim` as `leader` is, by this plan or any other.
    pub(super) fn follow(&mut self, follower: &Param, leader: &Param, dim: isize) {
        self.followers.push((leader.clone(), follower.clone(), dim));
    }

    pub(super) fn compute_in(&mut self, dtype: DType) {
        self.compute_dtype = Some(dtype);
    }

    pub(super) fn new(node: &'a Node, params: &'a [(String, Param)], mesh: &'a DeviceMesh) -> Self {
        Self {
            node,
            params,
            mesh,
            placed: Vec::new(),
            followers: Vec::new(),
            wrappers: Vec::new(),
            compute_dtype: None,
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

    /// The module's path and compute dtype, if it has one.
    pub(super) fn compute_dtype(&self) -> Option<(&'a str, DType)> {
        self.compute_dtype.map(|dtype| (self.path(), dtype))
    }

    pub(super) fn install(self) -> Result<()> {
        if let Some(scope) = &self.node.scope {
            self.wrappers.into_iter().for_each(|wrapper| scope.add(wrapper));
        }
        self.followers.iter().try_for_each(|(leader, follower, dim)| leader.lead(follower, *dim))
    }
}
