//! Walks the graph from a result back to its leaves.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use shardwise_tensor::context::{self, CAUSE, Cause, MODULE, NO_GRAD, PHASE, Phase};
use shardwise_tensor::{Call, Reduction, Result, ensure, usage};
use smallvec::{SmallVec, smallvec};

use super::gradient::{accumulate, cut_like};
use super::graph::{Action, Edge, Node};
use super::order::Order;
use crate::{DTensor, Layout, lock};

type Callback = Box<dyn FnOnce() -> Result<()> + Send>;

/// What the running backward call ends with.
#[derive(Default)]
struct Afterwards(Mutex<Vec<Callback>>);

/// Has the backward call that is running on this thread end with `callback`, such as a wait for
/// reductions that it started. Outside backward, `callback` runs at once.
pub fn after_backward(callback: impl FnOnce() -> Result<()> + Send + 'static) -> Result<()> {
    let Some(afterwards) = context::provided::<Afterwards>() else { return callback() };
    lock(&afterwards.0).push(Box::new(callback));
    Ok(())
}

pub(super) fn run(root: &Edge, gradient: &DTensor) -> Result<()> {
    let _modes = (PHASE.set(Phase::Backward), NO_GRAD.set(true));
    let afterwards = Arc::<Afterwards>::default();
    {
        let _afterwards = context::provide::<Afterwards>(afterwards.clone());
        let mut frontier = Frontier { visits: BTreeMap::new(), order: Order::below(&root.node) };
        frontier.reach(root, Some(gradient.detach()))?;
        // All uses of a value have later turns than the node that made it, so they have all run.
        while let Some((_, visit)) = frontier.visits.pop_last() {
            visit.run(&mut frontier)?;
        }
    }
    let callbacks = std::mem::take(&mut *lock(&afterwards.0));
    callbacks.into_iter().try_for_each(|callback| callback())
}

/// The nodes that have been reached and have not yet run.
struct Frontier {
    visits: BTreeMap<(u64, *const Node), Visit>,
    order: Order,
}

struct Visit {
    node: Arc<Node>,
    /// For each output, the sum of its contributions in each way that they are cut.
    sums: SmallVec<[SmallVec<[DTensor; 1]>; 1]>,
}

impl Frontier {
    fn reach(&mut self, edge: &Edge, gradient: Option<DTensor>) -> Result<()> {
        let node = &edge.node;
        let visit =
            self.visits.entry((self.order.turn(node), Arc::as_ptr(node))).or_insert_with(|| {
                Visit { node: node.clone(), sums: smallvec![SmallVec::new(); node.outputs.len()] }
            });
        let Some(gradient) = gradient else { return Ok(()) };
        let (layout, dtype) = &node.outputs[edge.output];
        ensure!(
            gradient.shape() == layout.shape() && gradient.mesh() == layout.mesh(),
            "{gradient:?} can't be the gradient of {layout:?}: they need one shape and one mesh"
        );
        let _cause = CAUSE.set(Cause::Gradient);
        let gradient = match gradient.layout().reduction() {
            Reduction::Sum => gradient.to_dtype(*dtype)?,
            _ => gradient.to_layout(layout)?.to_dtype(*dtype)?,
        };
        let sums = &mut visit.sums[edge.output];
        match sums.iter_mut().find(|sum| sum.layout().dims() == gradient.layout().dims()) {
            Some(sum) => *sum = accumulate(sum, &gradient)?,
            None => sums.push(gradient),
        }
        Ok(())
    }
}

impl Visit {
    fn run(self, frontier: &mut Frontier) -> Result<()> {
        let node = &*self.node;
        let _call = Call::resume(node.call.or(Call::current()));
        let _module = MODULE.set(node.module.clone());
        // The replay may communicate, so it comes at a point that all ranks share: the first visit.
        node.recomputation.iter().try_for_each(|recomputation| recomputation.run())?;
        let mut gradients = Vec::with_capacity(node.outputs.len());
        for (sums, (layout, dtype)) in self.sums.into_iter().zip(&node.outputs) {
            gradients.push(match settle(sums, layout, node.keeps_pending)? {
                None if node.always => Some(DTensor::full_in(layout, 0, *dtype)?),
                gradient => gradient,
            });
        }
        let results = match &node.action {
            Action::Receive(receive) => return receive(gradients),
            _ if gradients.iter().all(Option::is_none) => Vec::new(),
            Action::Store(store) => {
                return gradients.iter().flatten().try_for_each(|g| store.add(g));
            }
            Action::Formula(formula) => {
                ensure!(
                    !node.is_in_doubt,
                    "this ran on another thread while the rank was in no_grad, so it may or may \
                     not be meant to have a gradient; run that thread's work in \
                     `world.context().enter(..)`, with the context taken where it is spawned"
                );
                let formula = lock(formula).take().ok_or_else(|| {
                    usage!(
                        "backward has been through this operator before, and freed what it \
                         saved; run forward again, or add the losses and call backward once"
                    )
                })?;
                formula(gradients)?
            }
        };
        // Nodes are reached even without a gradient, for the sake of those that always run.
        let results = results.into_iter().chain(std::iter::repeat(None));
        let mut onward = node.inputs.iter().zip(results);
        onward.try_for_each(|(edge, result)| {
            edge.as_ref().map_or(Ok(()), |e| frontier.reach(e, result))
        })
    }
}

/// The sum of `sums`, in `layout`.
fn settle(
    sums: SmallVec<[DTensor; 1]>,
    layout: &Layout,
    keeps_pending: bool,
) -> Result<Option<DTensor>> {
    let _cause = CAUSE.set(Cause::Gradient);
    let mut total = None;
    for sum in sums {
        let sum =
            sum.to_layout(&if keeps_pending { cut_like(layout, &sum) } else { layout.clone() })?;
        total = Some(total.map_or(Ok(sum.clone()), |total| accumulate(&total, &sum))?);
    }
    Ok(total)
}
