//! The nodes that operators leave behind for backward.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use shardwise_mesh::seam::rank_of;
use shardwise_tensor::context::{self, MODULE, NARROW, Rank};
use shardwise_tensor::seam::program::Recomputation;
use shardwise_tensor::{Call, DType, Result};
use smallvec::SmallVec;

use super::{Gradient, Terms};
use crate::{DTensor, Layout};

/// From the gradients of the outputs to those of the inputs.
type Formula = Box<dyn FnOnce(Vec<Option<DTensor>>) -> Result<Vec<Option<DTensor>>> + Send>;

/// From the gradient on one side of a border between meshes to that on the other, each with its terms.
type Crossing = Box<dyn FnOnce(DTensor, Option<Terms>) -> Result<Crossed> + Send>;

pub(crate) type Crossed = (Option<DTensor>, Option<Terms>);

pub(super) type Receiver = Box<dyn Fn(Vec<Option<DTensor>>) -> Result<()> + Send + Sync>;

/// The layout in which each of a node's values was made, and the dtype of its gradient.
type Outputs = SmallVec<[(Layout, DType); 1]>;

/// One output of a node.
#[derive(Clone)]
pub(crate) struct Edge {
    pub(super) node: Arc<Node>,
    pub(super) output: usize,
}

pub(super) struct Node {
    /// Greater than that of every node that its rank made before it.
    pub order: u64,
    /// The thread that made it, unless that is its rank's own.
    pub spawned_thread: Option<u64>,
    /// Whether it or a node before it has such a thread.
    pub follows_spawned_work: bool,
    /// Whether a guest thread made it while the rank was in `no_grad`, which may or may not have
    /// been meant for it.
    pub is_in_doubt: bool,
    /// What computes the values that it saved.
    pub recomputation: Option<Arc<Recomputation>>,
    /// False only if it is known to have saved none.
    pub may_save: bool,
    pub call: Option<Call>,
    pub module: Option<Arc<str>>,
    pub narrow: bool,
    pub inputs: SmallVec<[Option<Edge>; 2]>,
    pub outputs: Outputs,
    pub keeps_pending: bool,
    /// Whether its formula takes a gradient in any layout, and all that goes on from here is much
    /// smaller. A gradient that comes cut then stays so, and is summed before it travels.
    pub shrinks: bool,
    /// Runs even if no gradient came, with zeros.
    pub always: bool,
    /// Whether this node or one before it always runs.
    pub shared_with_other_ranks: bool,
    pub action: Action,
}

pub(super) enum Action {
    /// `None` once it has run.
    Formula(Mutex<Option<Formula>>),
    /// Likewise.
    Cross(Mutex<Option<Crossing>>),
    /// Adds the gradient to part of its input's.
    Part(Part),
    /// Calls this and passes the gradient on, in any number of backward calls.
    Pass(Box<dyn Fn() -> Result<()> + Send + Sync>),
    Store(Gradient),
    Receive(Receiver),
}

/// Where a piece lies in a piece `of` a larger tensor.
pub(crate) struct Part {
    pub of: Layout,
    pub dim: usize,
    pub offset: usize,
}

/// How many `no_grad` closures a rank's own threads are in.
#[derive(Default)]
struct NoGradDepth(AtomicUsize);

/// Lets a rank's guest threads know of a `no_grad`, while it lives.
pub(super) struct NoGradElsewhere(Arc<NoGradDepth>);

impl NoGradElsewhere {
    pub fn announce() -> Option<Self> {
        let depth = context::rank().filter(|rank| !rank.is_guest())?.shared::<NoGradDepth>();
        depth.0.fetch_add(1, Relaxed);
        Some(Self(depth))
    }

    fn concerns(rank: &Rank) -> bool {
        rank.is_guest() && rank.shared::<NoGradDepth>().0.load(Relaxed) > 0
    }
}

impl Drop for NoGradElsewhere {
    fn drop(&mut self) {
        self.0.0.fetch_sub(1, Relaxed);
    }
}

impl Node {
    fn new(backward: Backward, outputs: &[DTensor], action: Action) -> Arc<Self> {
        let dtype = |output: &DTensor| backward.dtype.unwrap_or(output.dtype());
        let outputs = outputs.iter().map(|x| (x.layout().reduced(), dtype(x))).collect();
        Self::for_layouts(backward, outputs, action)
    }

    pub fn for_layouts(backward: Backward, outputs: Outputs, action: Action) -> Arc<Self> {
        let Backward { inputs, keeps_pending, takes_any_cut, always, may_save, .. } = backward;
        let before = || inputs.iter().flatten().map(|edge| &edge.node);
        let rank = outputs.first().map(|(layout, _)| rank_of(layout.mesh().world()));
        let latest = before().map(|node| node.order).max().unwrap_or(0);
        let spawned_thread = rank.filter(|rank| !rank.is_at_home()).map(|_| context::thread_id());
        let lasting = inputs.iter().flatten().filter(|edge| !edge.node.shrinks);
        let onward = lasting.map(|edge| edge.node.outputs[edge.output].0.numel());
        let shrinks = takes_any_cut
            && onward.fold(0, usize::saturating_add) < outputs[0].0.numel().div_ceil(2);
        Arc::new(Node {
            shrinks,
            may_save,
            narrow: NARROW.get(),
            order: rank.map_or(latest + 1, |rank| rank.tick(latest)),
            spawned_thread,
            follows_spawned_work: spawned_thread.is_some()
                || before().any(|node| node.follows_spawned_work),
            is_in_doubt: rank.is_some_and(|rank| NoGradElsewhere::concerns(rank)),
            recomputation: (!matches!(action, Action::Store(_) | Action::Receive(_)))
                .then(Recomputation::current)
                .flatten(),
            call: Call::current(),
            module: MODULE.get(),
            shared_with_other_ranks: always || before().any(|node| node.shared_with_other_ranks),
            outputs,
            inputs,
            keeps_pending,
            always,
            action,
        })
    }
}

/// Frees a chain of any length without recursion.
impl Drop for Node {
    fn drop(&mut self) {
        let mut edges: Vec<Edge> = self.inputs.drain(..).flatten().collect();
        while let Some(edge) = edges.pop() {
            if let Some(mut node) = Arc::into_inner(edge.node) {
                edges.extend(node.inputs.drain(..).flatten());
            }
        }
    }
}

impl Edge {
    pub(super) fn leaf(value: &DTensor, gradient: Gradient, backward: Backward) -> Self {
        Self {
            node: Node::new(backward, std::slice::from_ref(value), Action::Store(gradient)),
            output: 0,
        }
    }

    /// A node that does nothing but be visited, for a tensor like `layout`.
    pub(crate) fn marker(layout: Layout) -> Self {
        let action = Action::Formula(Mutex::new(None));
        let node = Node::for_layouts(Backward::new(&[]), [(layout, DType::F32)].into(), action);
        Self { node, output: 0 }
    }

    /// A number that none of its rank's other nodes has.
    pub(crate) fn order(&self) -> u64 {
        self.node.order
    }

    pub(super) fn gradient(&self) -> Option<&Gradient> {
        match &self.node.action {
            Action::Store(gradient) => Some(gradient),
            _ => None,
        }
    }

    pub(super) fn dtype(&self) -> DType {
        self.node.outputs[self.output].1
    }
}

/// A node of the graph in the making, for what [`DTensor::with_gradient`] can't express: several
/// outputs, gradients that are computed together, or communication.
#[must_use]
pub struct Backward {
    inputs: SmallVec<[Option<Edge>; 2]>,
    keeps_pending: bool,
    takes_any_cut: bool,
    always: bool,
    forced: bool,
    may_save: bool,
    dtype: Option<DType>,
}

impl Backward {
    /// A node that sends gradients to `inputs`.
    pub fn new(inputs: &[&DTensor]) -> Self {
        let inputs = inputs.iter().map(|input| input.edge().cloned()).collect();
        Self {
            inputs,
            keeps_pending: false,
            takes_any_cut: false,
            always: false,
            forced: false,
            may_save: true,
            dtype: None,
        }
    }

    /// Gradients reach the formula cut as the outputs are, but a pending sum stays pending.
    pub fn keep_pending(self) -> Self {
        Self { keeps_pending: true, ..self }
    }

    /// The formula runs whenever backward passes, with zeros for gradients that didn't come. A
    /// formula that communicates needs this if ranks may have taken different branches.
    pub fn always(self) -> Self {
        Self { always: true, ..self }
    }

    /// Whether a node will be made. If not, there is no need to save anything.
    pub fn is_needed(&self) -> bool {
        self.forced || self.inputs.iter().any(Option::is_some)
    }

    /// Which inputs need a gradient.
    pub fn wanted(&self) -> Vec<bool> {
        self.inputs.iter().map(Option::is_some).collect()
    }

    /// Gives `outputs` their history. `formula` runs once, after all that used them. It gets one
    /// entry for each output and returns one for each input, in any layout.
    pub fn attach(
        self,
        mut outputs: Vec<DTensor>,
        formula: impl FnOnce(Vec<Option<DTensor>>) -> Result<Vec<Option<DTensor>>> + Send + 'static,
    ) -> Vec<DTensor> {
        if self.is_needed() {
            let node =
                Node::new(self, &outputs, Action::Formula(Mutex::new(Some(Box::new(formula)))));
            for (output, tensor) in outputs.iter_mut().enumerate() {
                let edge = tensor.dtype().is_float().then(|| Edge { node: node.clone(), output });
                tensor.parts_mut().history = edge;
            }
        }
        outputs
    }

    /// [`attach`](Self::attach) for one output.
    pub fn attach_one(
        self,
        output: DTensor,
        formula: impl FnOnce(DTensor) -> Result<Vec<Option<DTensor>>> + Send + 'static,
    ) -> DTensor {
        if !self.is_needed() {
            return output;
        }
        let formula = |mut gradients: Vec<Option<DTensor>>| {
            gradients.remove(0).map_or(Ok(Vec::new()), formula)
        };
        self.attach(vec![output], formula).remove(0)
    }

    /// Gives `output` its history, across a border between meshes. `crossing` always runs.
    pub(crate) fn attach_crossing(
        self,
        output: DTensor,
        crossing: impl FnOnce(DTensor, Option<Terms>) -> Result<Crossed> + Send + 'static,
    ) -> DTensor {
        self.always().attach_action(output, || Action::Cross(Mutex::new(Some(Box::new(crossing)))))
    }

    /// Gives `output` its history, as a `part` of the input.
    pub(crate) fn attach_part(self, output: DTensor, part: Part) -> DTensor {
        self.keep_pending().taking_any_cut().attach_action(output, || Action::Part(part))
    }

    pub(super) fn attach_action(
        self,
        mut output: DTensor,
        action: impl FnOnce() -> Action,
    ) -> DTensor {
        if self.is_needed() && output.dtype().is_float() {
            let node = Node::new(self, std::slice::from_ref(&output), action());
            output.parts_mut().history = Some(Edge { node, output: 0 });
        }
        output
    }

    /// The formula is right for a gradient that is cut further than the output.
    pub(crate) fn taking_any_cut(self) -> Self {
        Self { takes_any_cut: true, ..self }
    }

    /// The formula needs no value of forward.
    pub(crate) fn saving_nothing(self) -> Self {
        Self { may_save: false, ..self }
    }

    /// Makes backward visit `earlier` too, although no gradient goes there from this node.
    pub(crate) fn leading_to(mut self, earlier: impl IntoIterator<Item = Edge>) -> Self {
        self.inputs.extend(earlier.into_iter().map(Some));
        self
    }

    /// Gradients reach the formula as `dtype`, and not in the dtypes of the outputs.
    pub(super) fn taking(self, dtype: DType) -> Self {
        Self { dtype: Some(dtype), ..self }
    }

    /// Makes a node even if no input of this rank needs one, because another rank's may.
    pub(crate) fn forced(self, forced: bool) -> Self {
        Self { forced, ..self }
    }
}
