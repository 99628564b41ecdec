//! Walks the graph from a result back to its leaves.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use shardwise_mesh::DeviceMesh;
use shardwise_mesh::seam::stage_of;
use shardwise_tensor::context::{
    self, CAUSE, Cause, MODULE, NARROW, NO_GRAD, PHASE, Phase, UNCOUNTED,
};
use shardwise_tensor::{Call, Reduction, Result, ensure, usage};
use smallvec::{SmallVec, smallvec};

use super::Terms;
use super::gradient::as_dtype;
use super::graph::{Action, Edge, Node, Part};
use super::order::Order;
use super::sums::Sums;
use crate::origin::Origin;
use crate::stages::leads_back;
use crate::tensor::other_mesh;
use crate::{DTensor, Layout, lock, strict};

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

pub(super) fn run(root: &Edge, result: &DTensor, gradient: &DTensor) -> Result<()> {
    let _modes = (PHASE.set(Phase::Backward), NO_GRAD.set(true));
    let afterwards = Arc::<Afterwards>::default();
    {
        let _afterwards = context::provide::<Afterwards>(afterwards.clone());
        let (mesh, origin) = (result.mesh().clone(), result.origin().and(gradient.origin()));
        let mut frontier =
            Frontier { visits: BTreeMap::new(), order: Order::below(&root.node), mesh, origin };
        frontier.reach(root, Some(gradient.detach()), None, &None)?;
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
    /// Those of the result that backward began at.
    mesh: DeviceMesh,
    origin: Origin,
}

struct Visit {
    node: Arc<Node>,
    /// One for each output.
    sums: SmallVec<[Sums; 1]>,
    terms: Option<Terms>,
}

impl Frontier {
    /// Gives a gradient the origin of the result, which covers all that it can depend on. Its own
    /// would depend on the branches that a rank took.
    fn stamped(&self, gradient: DTensor) -> DTensor {
        // A stage has one origin for the result, and the stages have different ones.
        let is_beside = match stage_of(&self.mesh) {
            Some(_) => gradient.mesh().shape() == self.mesh.shape(),
            None => *gradient.mesh() == self.mesh,
        };
        gradient.with_origin(if is_beside { self.origin } else { Origin::default() })
    }

    /// Comes to the node of `edge`, with the gradient of its value, or of a `part` of that, or with none.
    fn reach(
        &mut self,
        edge: &Edge,
        gradient: Option<DTensor>,
        part: Option<&Part>,
        terms: &Option<Terms>,
    ) -> Result<()> {
        let (node, gradient) = (&edge.node, gradient.map(|gradient| self.stamped(gradient)));
        let visit =
            self.visits.entry((self.order.turn(node), Arc::as_ptr(node))).or_insert_with(|| {
                Visit {
                    node: node.clone(),
                    sums: smallvec![Sums::default(); node.outputs.len()],
                    terms: None,
                }
            });
        let Some(gradient) = visit.agree(gradient, terms)? else { return Ok(()) };
        let (layout, dtype) = &node.outputs[edge.output];
        let (_cause, sums) = (CAUSE.set(Cause::Gradient), &mut visit.sums[edge.output]);
        if let Some(part) = part {
            return sums.add_part(part, &as_dtype(&gradient, *dtype)?);
        }
        if gradient.mesh() != layout.mesh() && !leads_back(gradient.mesh(), layout.mesh()) {
            return Err(other_mesh("backward", layout, gradient.layout()));
        }
        ensure!(
            gradient.shape() == layout.shape(),
            "{gradient:?} can't be the gradient of {layout:?}: they need one shape"
        );
        sums.add(match gradient.layout().reduction() {
            Reduction::Sum => as_dtype(&gradient, *dtype)?,
            _ => gradient.to_layout(layout)?.to_dtype(*dtype)?,
        })
    }
}

impl Visit {
    /// Brings `gradient`, which comes with `terms`, and the sums so far to the same terms.
    fn agree(
        &mut self,
        gradient: Option<DTensor>,
        terms: &Option<Terms>,
    ) -> Result<Option<DTensor>> {
        let Some(known) = self.terms.as_ref().or(terms.as_ref()) else { return Ok(gradient) };
        if !self.node.shared_with_other_ranks {
            return gradient.map(|gradient| known.check_complete().map(|()| gradient)).transpose();
        }
        let implied = known.implied_on(self.node.outputs[0].0.mesh());
        let [old, new] = [&self.terms, terms].map(|terms| terms.clone().unwrap_or(implied.clone()));
        let (terms, gradient) = match gradient {
            gradient if self.sums.iter().all(Sums::is_empty) => (new, gradient),
            None => (old, None),
            Some(gradient) => {
                let common = old.common(&new)?;
                self.sums
                    .iter_mut()
                    .try_for_each(|sums| sums.change(|sum| old.converted(sum, &common)))?;
                (common.clone(), Some(new.converted(&gradient, &common)?))
            }
        };
        self.terms = Some(terms);
        Ok(gradient)
    }

    fn run(self, frontier: &mut Frontier) -> Result<()> {
        let (node, mut terms) = (&*self.node, self.terms);
        let _call = Call::resume(node.call.or(Call::current()));
        let _labels = (MODULE.set(node.module.clone()), NARROW.set(node.narrow));
        let is_away = |(layout, _): &(Layout, _)| layout.mesh().coordinate().is_none();
        let _uncounted = node.outputs.iter().all(is_away).then(|| UNCOUNTED.set(true));
        // The replay may communicate, so it comes at a point that all ranks share: the first visit.
        node.recomputation.iter().try_for_each(|recomputation| recomputation.run())?;
        let mut gradients = Vec::with_capacity(node.outputs.len());
        for (sums, (layout, dtype)) in self.sums.into_iter().zip(&node.outputs) {
            gradients.push(match sums.settle(node, layout)? {
                None if node.always => Some(frontier.stamped(DTensor::full_in(layout, 0, *dtype)?)),
                gradient => gradient,
            });
        }
        let mut part = None;
        let results = match &node.action {
            Action::Receive(receive) => return receive(gradients),
            _ if gradients.iter().all(Option::is_none) => Vec::new(),
            Action::Store(store) => {
                return gradients.iter().flatten().try_for_each(|g| store.add(g));
            }
            _ if node.is_in_doubt => {
                return Err(usage!(
                    "this ran on another thread while the rank was in no_grad, so it may or may \
                     not be meant to have a gradient; run that thread's work in \
                     `world.context().enter(..)`, with the context taken where it is spawned"
                ));
            }
            Action::Formula(formula) => {
                // A pending gradient that is kept wide would be reduced before any kernel saw it.
                let gradients = gradients.into_iter().map(|g| g.map(DTensor::unrounded)).collect();
                let _moves = node.shrinks.then(strict::gradients);
                once(formula)?(gradients)?
            }
            Action::Cross(crossing) => {
                let gradient = gradients.pop().flatten().expect("a crossing always has a gradient");
                let crossed;
                (crossed, terms) = once(crossing)?(gradient, terms)?;
                vec![crossed]
            }
            Action::Part(own) => {
                part = Some(own);
                gradients
            }
            Action::Pass(hook) => hook().map(|()| gradients)?,
        };
        // Nodes are reached even without a gradient, for the sake of those that always run.
        let results = results.into_iter().chain(std::iter::repeat(None));
        let mut onward = node.inputs.iter().zip(results);
        onward.try_for_each(|(edge, result)| {
            edge.as_ref().map_or(Ok(()), |edge| frontier.reach(edge, result, part, &terms))
        })
    }
}

fn once<T>(formula: &Mutex<Option<T>>) -> Result<T> {
    lock(formula).take().ok_or_else(|| {
        usage!(
            "backward has been through this operator before, and freed what it saved; run forward \
             again, or add the losses and call backward once"
        )
    })
}
