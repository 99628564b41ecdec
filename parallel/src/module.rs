//! A model as a tree of parameters and scopes, with a dotted path for each.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fmt::{self, Display};
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use itertools::Itertools;
use shardwise_mesh::DeviceMesh;
use shardwise_tensor::{Call, Result, ensure, usage};

use crate::pattern::{self, join};
use crate::{Param, Scope, Wrapper};

/// Something that has parameters. Derive it; `forward` is an ordinary method of any signature.
///
/// ```
/// # use shardwise_mesh::{DeviceMesh, World};
/// # use shardwise_parallel::{Linear, Module, Weights};
/// #[derive(Module)]
/// struct Stack {
///     layers: Vec<Linear>,
///     #[module(skip)]
///     width: usize,
/// }
///
/// # let mesh = DeviceMesh::new(&World::solo(), [("tp", 1)])?;
/// let weights = Weights::random(&mesh, 0).at("layers");
/// let stack = Stack { layers: vec![Linear::new(weights.at(0), 4, 4)?], width: 4 };
/// let (paths, _): (Vec<_>, Vec<_>) = stack.named_parameters().into_iter().unzip();
/// assert_eq!(paths, ["layers.0.weight", "layers.0.bias"]);
/// # Ok::<(), shardwise_tensor::Error>(())
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a `Module`",
    note = "mark a field that holds no parameters with `#[module(skip)]`, or derive `Module` for its type"
)]
pub trait Module {
    /// Shows `visitor` each field that is a [`Param`], a [`Scope`] or another module, in the same
    /// order on every rank.
    fn visit(&self, visitor: &mut Visitor);

    /// All parameters, the non-trainable ones too. A tied one comes once.
    fn parameters(&self) -> Vec<Param> {
        self.named_parameters().into_iter().map(|(_, param)| param).collect()
    }

    /// All parameters with their paths. A tied one comes once, under its first path.
    fn named_parameters(&self) -> Vec<(String, Param)> {
        Tree::of(self).params.into_iter().unique_by(|(_, param)| param.id()).collect()
    }

    /// This module and all within it, parents first. A list of modules counts as one too, and
    /// a module that is shared comes once, under their first path.
    fn named_modules(&self) -> Vec<Submodule> {
        let tree = Arc::new(Tree::of(self));
        let (mut modules, mut scopes, mut index) = (Vec::new(), HashSet::new(), 0);
        while let Some(node) = tree.nodes.get(index) {
            if node.scope.as_ref().is_some_and(|scope| !scopes.insert(scope.id())) {
                index = node.end;
                continue;
            }
            modules.push(Submodule { tree: tree.clone(), index });
            index += 1;
        }
        modules
    }

    /// Reads or draws this rank's piece of every parameter now, rather than on first use.
    #[track_caller]
    fn materialize(&self) -> Result<()> {
        let _call = Call::enter("materialize");
        self.parameters().iter().try_for_each(|param| param.value().map(drop))
    }

    /// Forgets the gradient of every parameter.
    fn zero_grad(&self) {
        self.parameters().iter().for_each(Param::zero_grad);
    }
}

/// One of a model's modules, as it was when [`Module::named_modules`] listed it.
#[derive(Clone)]
pub struct Submodule {
    tree: Arc<Tree>,
    index: usize,
}

impl Submodule {
    /// Its dotted path. That of the model itself is `""`.
    pub fn path(&self) -> &str {
        &self.node().path
    }

    /// The kind of layer that it says it is.
    pub fn kind(&self) -> Option<LayerKind> {
        self.node().kind
    }

    /// Its parameters and those of all within it, with their paths in the model.
    pub fn named_parameters(&self) -> &[(String, Param)] {
        &self.tree.params[self.node().params.clone()]
    }

    /// Has `wrapper` run around its `forward`. It needs a [`Scope`] for that.
    #[track_caller]
    pub fn wrap(&self, wrapper: impl Wrapper) -> Result<()> {
        let _call = Call::enter("wrap");
        self.node().admit(self.named_parameters(), &[], &wrapper)?.add(Arc::new(wrapper));
        Ok(())
    }

    fn node(&self) -> &Node {
        &self.tree.nodes[self.index]
    }
}

impl fmt::Debug for Submodule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Submodule({:?})", self.path())
    }
}

/// What a layer does with its `weight`, which tells a style how to cut it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum LayerKind {
    /// Multiplies by a `weight` of shape `[out, in]`, and adds a `bias` if it has one.
    Linear,
    /// Looks up rows of a `weight` of shape `[rows, width]`.
    Embedding,
}

/// Collects what [`Module::visit`] shows it.
pub struct Visitor {
    tree: Tree,
    /// The module that is being visited, and the one that it is a field of.
    at: usize,
    parent: usize,
    /// Whether what is being visited turned out to be no module: a parameter, a scope or `None`.
    is_leaf: bool,
}

impl Visitor {
    /// Visits a field.
    pub fn child(&mut self, name: impl Display, child: &(impl Module + ?Sized)) {
        let (outer, index) = ((self.at, self.parent), self.tree.nodes.len());
        let (path, first) = (join(&self.tree.nodes[self.at].path, name), self.tree.params.len());
        self.tree.nodes.push(Node { path, params: first..first, ..Node::default() });
        (self.at, self.parent, self.is_leaf) = (index, self.at, false);
        self.fill(child);
        if self.is_leaf && self.tree.nodes.len() == index + 1 {
            self.tree.nodes.pop();
        }
        ((self.at, self.parent), self.is_leaf) = (outer, false);
    }

    /// Visits the fields of the module that it is at, and then those of that module's wrappers.
    fn fill(&mut self, module: &(impl Module + ?Sized)) {
        module.visit(self);
        let is_leaf = self.is_leaf;
        for wrapper in self.tree.nodes[self.at].scope.iter().flat_map(Scope::wrappers).collect_vec()
        {
            wrapper.visit(self);
        }
        self.tree.nodes[self.at].end = self.tree.nodes.len();
        (self.tree.nodes[self.at].params.end, self.is_leaf) = (self.tree.params.len(), is_leaf);
    }

    /// Says that the module is a layer of this kind, so that the built-in styles apply to it.
    pub fn kind(&mut self, kind: LayerKind) {
        self.tree.nodes[self.at].kind = Some(kind);
    }
}

/// A module and all within it, parents first.
#[derive(Default)]
pub(crate) struct Tree {
    pub nodes: Vec<Node>,
    /// A tied parameter comes under each of its paths.
    pub params: Vec<(String, Param)>,
    /// The nodes whose paths have each segment.
    by_segment: OnceLock<HashMap<String, Vec<usize>>>,
    /// The scopes and parameters that come under several paths, by address.
    shared: OnceLock<HashSet<usize>>,
}

#[derive(Default)]
pub(crate) struct Node {
    pub path: String,
    pub kind: Option<LayerKind>,
    pub scope: Option<Scope>,
    /// Where the tree has the parameters of this module and of all within it.
    pub params: Range<usize>,
    /// The first node after those within it.
    pub end: usize,
}

impl Node {
    pub fn name(&self) -> &str {
        if self.path.is_empty() { "the root module" } else { &self.path }
    }

    pub fn scope(&self) -> Result<&Scope> {
        self.scope.as_ref().ok_or_else(|| {
            usage!(
                "{} has no Scope, so nothing can wrap its forward; add a field `scope: Scope` \
                 and run the body as `self.scope.run(x, |x| ..)`",
                self.name()
            )
        })
    }

    /// The scope for `wrapper`, unless one of its parameters would have the path of another: of
    /// those that the module was `listed` with, or of its wrappers and those that are `coming`.
    pub fn admit(
        &self,
        listed: &[(String, Param)],
        coming: &[Arc<dyn Wrapper>],
        wrapper: &impl Wrapper,
    ) -> Result<&Scope> {
        let scope = self.scope()?;
        let own = Tree::of(wrapper);
        ensure!(
            own.nodes
                .iter()
                .all(|node| node.scope.as_ref().is_none_or(|own| own.id() != scope.id())),
            "a wrapper of {} can't have that module as a field; call it with `inner.run`, and mark \
             the field `#[module(skip)]` if it is needed",
            self.name()
        );
        for (name, param) in own.params {
            let path = join(&self.path, &name);
            ensure!(
                !name.is_empty(),
                "a wrapper's parameter needs a name, so make {param:?} a named field of it"
            );
            let has_it =
                |other: &Arc<dyn Wrapper>| Tree::of(other).params.iter().any(|(n, _)| *n == name);
            ensure!(
                listed.iter().all(|(other, _)| *other != path)
                    && !scope.wrappers().iter().chain(coming).any(has_it),
                "{} has a parameter {name:?} already, so a wrapper can't add one",
                self.name()
            );
        }
        Ok(scope)
    }
}

impl Tree {
    pub fn of(module: &(impl Module + ?Sized)) -> Self {
        let tree = Tree { nodes: vec![Node::default()], ..Tree::default() };
        let mut visitor = Visitor { tree, at: 0, parent: 0, is_leaf: false };
        visitor.fill(module);
        visitor.tree
    }

    /// The nodes that `key` matches, of which there must be some.
    pub fn find(&self, key: &str) -> Result<Vec<usize>> {
        let paths = self.nodes.iter().map(|node| node.path.as_str());
        let by_segment = self.by_segment.get_or_init(|| {
            let segments = paths.clone().enumerate().flat_map(|(index, path)| {
                path.split('.').unique().map(move |segment| (segment.to_owned(), index))
            });
            segments.into_group_map()
        });
        // Only the nodes with the key's rarest literal segment are tried, so many keys stay cheap.
        let literals = key.split('.').filter(|segment| !segment.contains('*'));
        let rarest = literals
            .map(|s| by_segment.get(s).map_or(&[][..], Vec::as_slice))
            .min_by_key(|n| n.len());
        let mut found = rarest.map_or_else(|| (0..self.nodes.len()).collect(), <[_]>::to_vec);
        found.retain(|&index| pattern::matches(key, &self.nodes[index].path));
        if found.is_empty() {
            let hint = pattern::nearest(key, paths.skip(1));
            let hint = hint.map_or("\"\" is the root".into(), |p| format!("did you mean {p:?}?"));
            return Err(usage!("{key:?} matches no module; {hint}"));
        }
        Ok(found)
    }

    /// Whether the scope or parameter with this id comes under several paths.
    pub fn is_shared(&self, id: *const ()) -> bool {
        let shared = self.shared.get_or_init(|| {
            let scopes =
                self.nodes.iter().filter_map(|node| Some(node.scope.as_ref()?.id().addr()));
            scopes
                .chain(self.params.iter().map(|(_, param)| param.id().addr()))
                .duplicates()
                .collect()
        });
        shared.contains(&id.addr())
    }

    /// Refuses a `submesh` that is not a slice of every parameter's mesh. A rank's own mesh is the
    /// slice along no axis.
    pub fn check_submesh(&self, submesh: &DeviceMesh) -> Result<()> {
        let meshes = self.params.iter().map(|(path, param)| (path, param.layout().mesh().clone()));
        for (path, mesh) in meshes.dedup_by(|a, b| a.1 == b.1) {
            ensure!(
                *submesh == mesh.local()
                    || mesh.submesh(submesh.names()).is_ok_and(|slice| slice == *submesh),
                "{submesh:?} is not a slice of {mesh:?}, on which {path} lies; take it from that \
                 mesh with submesh"
            );
        }
        Ok(())
    }

    /// Gives each scope its path, for recordings. If the tree is part of a larger model, as the
    /// names that its layers were built with show, the paths keep that prefix.
    pub fn label_scopes(&self) {
        let scopes = self.nodes.iter().filter_map(|node| Some((&node.path, node.scope.as_ref()?)));
        let prefix_of = |(path, scope): (&String, &Scope)| {
            let label = scope.label()?;
            let prefix = label.strip_suffix(path.as_str()).unwrap_or_default();
            Some(
                if path.is_empty() { prefix } else { prefix.strip_suffix('.').unwrap_or("") }
                    .into(),
            )
        };
        let prefix: String =
            scopes.clone().filter_map(prefix_of).all_equal_value().unwrap_or_default();
        for (path, scope) in scopes {
            scope.set_label(&join(&prefix, path));
        }
    }
}

impl Module for Param {
    fn visit(&self, visitor: &mut Visitor) {
        let path = visitor.tree.nodes[visitor.at].path.clone();
        visitor.tree.params.push((path, self.clone()));
        visitor.is_leaf = true;
    }
}

impl Module for Scope {
    fn visit(&self, visitor: &mut Visitor) {
        visitor.tree.nodes[visitor.parent].scope.get_or_insert_with(|| self.clone());
        visitor.is_leaf = true;
    }
}

impl<T: Module> Module for Option<T> {
    fn visit(&self, visitor: &mut Visitor) {
        match self {
            Some(module) => module.visit(visitor),
            None => visitor.is_leaf = true,
        }
    }
}

impl<T: Module> Module for [T] {
    fn visit(&self, visitor: &mut Visitor) {
        self.iter().enumerate().for_each(|(index, module)| visitor.child(index, module));
    }
}

impl<T: Module, const N: usize> Module for [T; N] {
    fn visit(&self, visitor: &mut Visitor) {
        self[..].visit(visitor);
    }
}

impl<T: Module> Module for Vec<T> {
    fn visit(&self, visitor: &mut Visitor) {
        self[..].visit(visitor);
    }
}

impl<K: Display, T: Module> Module for BTreeMap<K, T> {
    fn visit(&self, visitor: &mut Visitor) {
        self.iter().for_each(|(name, module)| visitor.child(name, module));
    }
}

impl<T: Module + ?Sized> Module for Box<T> {
    fn visit(&self, visitor: &mut Visitor) {
        T::visit(self, visitor);
    }
}

impl<T: Module + ?Sized> Module for Arc<T> {
    fn visit(&self, visitor: &mut Visitor) {
        T::visit(self, visitor);
    }
}
