//! The way out of a mesh and back in: each rank's piece as a tensor of its own.
//!
//! Gradients cross by one convention, which is right whatever the ranks do in between: what they
//! compute are terms of one sum. So the ranks' gradients of a replicated input add up, and of the
//! replicas of an output only one counts. `autograd::terms` keeps track of which are replicas.

use std::sync::{Arc, Mutex, Weak};

use itertools::Itertools;
use shardwise_mesh::DeviceMesh;
use shardwise_mesh::seam::{check_same_world, rank_of, take_own_errors};
use shardwise_tensor::{Call, Reduction, Result, Tensor, context, ensure};

use crate::autograd::terms::has;
use crate::autograd::{Backward, Crossed, Edge, Terms, is_grad_enabled};
use crate::origin::{Origin, Owner, note_lone_error};
use crate::pieces::{CutSizes, agree_on_layout};
use crate::replicas::claim_piece;
use crate::rows::Event;
use crate::stages::{are_of_one_pipeline, latest, to_stage};
use crate::{DTensor, Layout, Placement, Placements, lock};

/// What a running [`local_map`] has to reach in backward.
struct Crossings {
    /// Whether any input of the map is tracked, on which all ranks agree.
    tracked: bool,
    output: Layout,
    edges: Mutex<Vec<Edge>>,
}

/// A rank's running maps, innermost last, for threads that one of them spawned.
#[derive(Default)]
struct RunningMaps(Mutex<Vec<Weak<Crossings>>>);

impl Crossings {
    fn begin(tracked: bool, output: &Layout) -> Arc<Self> {
        let map = Arc::new(Self { tracked, output: output.clone(), edges: Mutex::default() });
        let maps = rank_of(output.mesh().world()).shared::<RunningMaps>();
        let mut maps = lock(&maps.0);
        maps.retain(|map| map.strong_count() > 0);
        maps.push(Arc::downgrade(&map));
        map
    }

    fn current() -> Option<Arc<Self>> {
        context::provided().or_else(|| {
            let maps = context::rank().filter(|rank| rank.is_guest())?.shared::<RunningMaps>();
            lock(&maps.0).iter().rev().find_map(|map| map.upgrade())
        })
    }
}

/// Within a [`local_map`], which piece of its output this rank computes.
pub(crate) fn piece_being_mapped() -> Option<Owner> {
    let map = Crossings::current().filter(|map| !map.output.mesh().sizes().is_empty())?;
    Some(Owner::of_piece(&map.output))
}

/// Gives `output` a backward `crossing` that all ranks must run, whatever becomes of `output`.
pub(crate) fn in_step(
    input: &DTensor,
    output: DTensor,
    within_map: bool,
    crossing: impl FnOnce(DTensor, Option<Terms>) -> Result<Crossed> + Send + 'static,
) -> DTensor {
    let map = Crossings::current();
    let forced = within_map && map.as_ref().is_some_and(|map| map.tracked) && is_grad_enabled();
    let output = Backward::new(&[input]).forced(forced).attach_crossing(output, crossing);
    map.iter().for_each(|map| lock(&map.edges).extend(output.edge().cloned()));
    output
}

/// Within a [`local_map`], has backward come to this point on every rank.
pub(crate) fn have_backward_visit() {
    if let Some(map) = Crossings::current().filter(|map| map.tracked) {
        let local = Layout::replicated(&[], &map.output.mesh().local());
        lock(&map.edges).push(Edge::marker(local));
    }
}

/// Runs `body` on each rank's pieces of `inputs`, and takes what it returns as that rank's piece
/// of a tensor in `output`.
///
/// Ranks may take different branches and have tensors of different sizes within `body`, and may
/// call the functions of [`collective`](crate::collective). Backward keeps them in step even if a
/// rank uses none of an input. Pass every tracked tensor that `body` needs through `inputs`.
///
/// ```
/// # use shardwise_dtensor::{DTensor, local_map};
/// # use shardwise_mesh::{DeviceMesh, launch};
/// launch(2, |world| {
///     let mesh = DeviceMesh::new(&world, [("tp", 2)])?;
///     let x = DTensor::arange(0..5, &mesh, "S(0)")?;
///     let y = local_map(&[&x], x.layout(), |pieces| pieces[0].cumsum(0))?;
///     assert_eq!(y.to_vec::<i64>()?, [0, 1, 3, 3, 7]);
///     Ok(())
/// })?;
/// # Ok::<(), shardwise_tensor::Error>(())
/// ```
#[track_caller]
pub fn local_map(
    inputs: &[&DTensor],
    output: &Layout,
    body: impl FnOnce(&[DTensor]) -> Result<DTensor>,
) -> Result<DTensor> {
    let call = Call::enter("local_map");
    let stage = latest(inputs.iter().map(|input| input.mesh()).chain([output.mesh()]));
    let stage = stage.filter(|stage| are_of_one_pipeline(stage, output.mesh()));
    let output = &stage.map_or(Ok(output.clone()), |stage| output.on_stage(stage))?;
    let inputs: Vec<_> = inputs.iter().map(|input| to_stage(input, output.mesh())).try_collect()?;
    // What the body brings in from elsewhere is known only by its turn.
    let beside = inputs.iter().filter(|input| input.mesh() == output.mesh());
    let given = beside.map(|input| *input.origin()).reduce(|all, next| all.and(&next));
    let given = given.map_or_else(|| Origin::next_in(output), Ok)?;
    let map = Crossings::begin(inputs.iter().any(|input| input.edge().is_some()), output);
    let piece = {
        let _map = context::provide::<Crossings>(map.clone());
        let pieces = inputs.iter().map(DTensor::to_local).collect_vec();
        drop(call);
        body(&pieces)
    };
    let piece = piece.inspect_err(|error| note_lone_error(output.mesh(), error))?;
    let (_call, crossings) = (Call::enter("local_map"), std::mem::take(&mut *lock(&map.edges)));
    let rows = || inputs.iter().map(|input| input.origin().rows).collect();
    let origin = given.and(&claim_piece(piece.local_tensor(), output)?);
    // Nothing is known of the body, so one that takes the rows away is taken to add them up.
    let origin =
        origin.after(output.mesh(), || (Event::Operator("sum", output.shape().into()), rows()));
    join(&piece, output, origin, crossings)
}

/// This rank's piece of a tensor: a plain [`Tensor`], or a [`DTensor`] on the rank's own mesh.
pub trait Piece {
    /// The piece as a tensor on `mesh.local()`.
    fn on_rank(self, mesh: &DeviceMesh) -> Result<DTensor>;

    /// Its values, where they lie now.
    fn values(&self) -> &Tensor;
}

impl Piece for &DTensor {
    fn on_rank(self, _: &DeviceMesh) -> Result<DTensor> {
        self.check_local()?;
        Ok(self.clone())
    }

    fn values(&self) -> &Tensor {
        self.local_tensor()
    }
}

impl Piece for &Tensor {
    fn on_rank(self, mesh: &DeviceMesh) -> Result<DTensor> {
        DTensor::from_whole(self, &mesh.local(), Placement::Replicate)
    }

    fn values(&self) -> &Tensor {
        self
    }
}

impl DTensor {
    /// This rank's piece, as a tensor on the rank's own one-rank mesh, where it keeps its history
    /// and every operator. Of a pending tensor it is this rank's term, rounded to the tensor's dtype.
    #[must_use]
    #[track_caller]
    pub fn to_local(&self) -> DTensor {
        let _call = Call::enter("to_local");
        let (layout, piece) = (self.layout().clone(), self.local_tensor());
        // If the cast fails, so will whatever uses the piece.
        let piece = piece.to_dtype(self.dtype()).unwrap_or_else(|_| piece.clone());
        let local = Layout::replicated(piece.shape(), &self.mesh().local());
        CutSizes::note(&layout);
        let origin = match self.mesh().sizes().is_empty() {
            true => *self.origin(),
            false => Origin::owned_by(Owner::of_piece(&layout)),
        };
        self.origin().leave(self.mesh());
        in_step(
            self,
            DTensor::new(piece, local).with_origin(origin),
            false,
            move |gradient, terms| {
                check_differentiable(&layout)?;
                let (mesh, mut summed) = (layout.mesh(), layout.replica_axes());
                let (gradient, terms) = match terms {
                    None => (gradient, None),
                    Some(terms) => {
                        summed = summed & terms.summed_axes(mesh);
                        let (gradient, terms) = terms.before_sum(gradient, has(mesh))?;
                        (gradient, terms.beyond(mesh))
                    }
                };
                let pending = layout.with_pending(summed, Reduction::Sum);
                Ok((Some(DTensor::new(gradient.local_tensor().clone(), pending)), terms))
            },
        )
    }

    /// The tensor of which each rank gives its piece. The ranks tell each other their pieces'
    /// shapes, so uneven pieces give the right global shape and pieces that `placements` can't
    /// produce are an error. So is any use of replicas that differ. On the fake backend
    /// the other pieces are taken to be like this one.
    #[track_caller]
    pub fn from_local(
        piece: impl Piece,
        mesh: &DeviceMesh,
        placements: impl Placements,
    ) -> Result<DTensor> {
        let _call = Call::enter("from_local");
        let values = piece.values().clone();
        let (piece, placements) = (piece.on_rank(mesh)?, placements.on(mesh)?);
        let (layout, origin) = agree_on_layout(&values, mesh, &placements)?;
        join(&piece, &layout, origin, Vec::new())
    }

    /// [`from_local`](Self::from_local) for a known layout, without communication.
    #[track_caller]
    pub fn from_local_in(piece: impl Piece, layout: &Layout) -> Result<DTensor> {
        let _call = Call::enter("from_local_in");
        let next = Origin::next_in(layout)?.with(take_own_errors(layout.mesh().world()));
        let origin = next.and(&claim_piece(piece.values(), layout)?);
        let joined = join(&piece.on_rank(layout.mesh())?, layout, origin, Vec::new());
        joined.inspect_err(|error| note_lone_error(layout.mesh(), error))
    }

    pub(crate) fn check_local(&self) -> Result<()> {
        ensure!(self.mesh().size() == 1, "{self:?} is not one rank's piece; call to_local first");
        Ok(())
    }
}

fn join(piece: &DTensor, layout: &Layout, origin: Origin, crossings: Vec<Edge>) -> Result<DTensor> {
    piece.check_local()?;
    check_same_world(layout.mesh().world(), piece.mesh().world())?;
    let (shape, rank) = (layout.piece_shape(), layout.mesh().world().rank());
    let tensor = match layout.mesh().coordinate() {
        Some(_) => piece.local_tensor().clone(),
        None => Tensor::empty(&shape, piece.dtype(), layout.device())?,
    };
    ensure!(
        tensor.shape() == &shape[..],
        "rank {rank}'s piece of {layout:?} has shape {shape:?}, not {:?}",
        piece.shape()
    );
    let (global, local) = (layout.clone(), piece.layout().clone());
    let backward = Backward::new(&[piece]).leading_to(crossings);
    Ok(backward.attach_crossing(
        DTensor::new(tensor, layout.clone()).with_origin(origin),
        move |gradient, outer| {
            check_differentiable(&global)?;
            let piece = global
                .mesh()
                .coordinate()
                .map(|_| DTensor::new(gradient.local_tensor().clone(), local));
            Ok((piece, Terms::of_pieces(&global, outer)))
        },
    ))
}

fn check_differentiable(layout: &Layout) -> Result<()> {
    ensure!(
        layout.reduction() == Reduction::Sum,
        "the terms of {layout:?} have no gradient; only those of a pending sum do"
    );
    Ok(())
}
