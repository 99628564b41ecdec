//! Moving a tensor between layouts and meshes, and reading it.
//!
//! A redistribution within a mesh changes no value, so autograd doesn't see it: the result shares
//! the input's history, and the gradient goes straight to the layout in which the value was made.

use shardwise_mesh::DeviceMesh;
use shardwise_mesh::seam::{check_same_world, root, stage_of};
use shardwise_tensor::context::{CAUSE, Cause, NARROW};
use shardwise_tensor::{Call, DType, Device, Element, Reduction, Result, Tensor, ensure};
use smallvec::smallvec;

use crate::autograd::terms::{axes_within, has};
use crate::autograd::{Backward, Edge, Terms};
use crate::checkpoint::moving;
use crate::origin::Origin;
use crate::plan::{Move, Transfer, is_one_mesh, move_across};
use crate::replicas::claim_piece;
use crate::stages::{Turn, are_of_one_pipeline, latest, to_stage};
use crate::{DTensor, Layout, Placements, Redistribution};

impl DTensor {
    /// The same value under other placements, moved with the fewest bytes.
    #[track_caller]
    pub fn redistribute(&self, placements: impl Placements) -> Result<DTensor> {
        let _call = Call::enter("redistribute");
        self.to_layout(&Layout::new(self.shape(), self.mesh(), placements)?)
    }

    /// The same value on another mesh of the same world. All ranks of both meshes must call it,
    /// and for a submesh, all ranks of the mesh that it was taken from.
    #[track_caller]
    pub fn to_mesh(&self, mesh: &DeviceMesh, placements: impl Placements) -> Result<DTensor> {
        let _call = Call::enter("to_mesh");
        self.to_layout(&Layout::new(self.shape(), mesh, placements)?)
    }

    /// The same value in `layout`, on this mesh or another.
    #[track_caller]
    pub fn to_layout(&self, layout: &Layout) -> Result<DTensor> {
        let _call = Call::enter("to_layout");
        let stays = is_one_mesh(self.mesh(), layout.mesh());
        if stays && self.layout() == layout {
            Ok(self.unchanged())
        } else if stays || self.shape() != layout.shape() {
            self.follow(Redistribution::new(self.layout(), layout)?, layout)
        } else if let Some(stage) =
            latest([layout.mesh()].into_iter()).or(latest([self.mesh()].into_iter()))
            && are_of_one_pipeline(self.mesh(), layout.mesh())
        {
            // A layout on a pipeline's whole mesh leaves a tensor with its stage.
            to_stage(self, stage)?.to_layout(&layout.on_stage(stage)?)
        } else {
            self.cross_to(layout)
        }
    }

    /// The whole value, on every rank of the mesh.
    #[track_caller]
    pub fn full_tensor(&self) -> Result<Tensor> {
        let (_call, _cause) = (Call::enter("full_tensor"), CAUSE.set(Cause::Read));
        let whole = match stage_of(self.mesh()) {
            Some(stage) => self.on_every_stage(stage)?,
            None => self.to_layout(&Layout::replicated(self.shape(), self.mesh()))?,
        };
        self.mesh().world().synchronize()?;
        self.origin().read_on(self.mesh())?;
        Ok(whole.local_tensor().clone())
    }

    /// The elements of the whole tensor in row-major order. `T` must be the tensor's dtype.
    #[track_caller]
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        let _call = Call::enter("to_vec");
        let (mesh, rank) = (self.mesh(), self.mesh().world().rank());
        ensure!(
            mesh.coordinate().is_some() || stage_of(mesh).is_some(),
            "rank {rank} is outside mesh {mesh}: it has no values; move the tensor with to_mesh"
        );
        self.full_tensor()?.to_vec()
    }

    /// The value of a tensor with one element. `T` must be the tensor's dtype.
    #[track_caller]
    pub fn item<T: Element>(&self) -> Result<T> {
        let _call = Call::enter("item");
        ensure!(self.numel() == 1, "item needs one element, but got {}", self.summary());
        Ok(self.to_vec()?[0])
    }

    pub(crate) fn follow(&self, plan: Redistribution, to: &Layout) -> Result<DTensor> {
        // Half-precision terms travel as f32 too, unless the wire is narrow.
        let is_half = self.dtype().is_float() && self.dtype() != self.dtype().accumulator();
        let travels_wide = self.is_widened()
            || is_half && self.layout().reduction() == Reduction::Sum && !NARROW.get();
        let plan = if travels_wide { plan.gathering_narrow() } else { plan };
        let one = Move::new(self.local_tensor().clone(), self.dtype(), *self.origin(), plan)?;
        let piece = moving(self, || Transfer::start(smallvec![one])?.finish())?.remove(0);
        Ok(Arrival::new(self, to).with(piece))
    }

    fn cross_to(&self, layout: &Layout) -> Result<DTensor> {
        check_same_world(layout.mesh().world(), self.mesh().world())?;
        let (from, to) = (self.layout().reduced(), layout.reduced());
        let stages = [from.mesh(), to.mesh()].map(|mesh| stage_of(root(mesh)));
        if stages[0] != stages[1]
            && let Some(turn) = Turn::current(from.mesh().world())
        {
            ensure!(
                !turn.is_staged,
                "in the closure of a pipeline, {self:?} can't move to {:?}, which has other stages' \
                 ranks; take that mesh from the tensor's own",
                to.mesh()
            );
            let piece = Tensor::empty(&layout.piece_shape(), self.dtype(), Device::Meta)?;
            let moved = DTensor::new(piece, layout.clone()).with_origin(self.origin().on_part());
            return Ok(Backward::new(&[self]).attach_one(moved, |_| Ok(Vec::new())));
        }
        let piece = move_across(self.to_layout(&from)?.local_tensor(), &from, &to)?;
        let origin = match to.mesh().ranks().iter().copied().all(has(from.mesh())) {
            true => self.origin().on_part(),
            // Each slice of the source brings its own values.
            false => claim_piece(&piece, &to)?,
        };
        self.origin().leave(from.mesh());
        let back = move |gradient: DTensor, terms: Option<Terms>| {
            if from.mesh().sizes().is_empty() {
                // Each rank gave the whole, so each gets a copy of the whole gradient.
                let copies = Terms::of_pieces(&Layout::replicated(&[], gradient.mesh()), terms);
                return Ok((Some(gradient.to_layout(&from)?), copies));
            }
            let Some(terms) = terms else { return Ok((Some(gradient.to_layout(&from)?), None)) };
            // The slices of the target went on to different things, so each has a term.
            let (source, target) = (from.mesh(), gradient.mesh().clone());
            let apart = terms.summed_axes(source) - axes_within(source, has(&target));
            let (gradient, terms) = terms.before_sum(gradient, has(source))?;
            let whole = from.with_dims(from.dims().iter().map(|dim| dim.without(apart)).collect());
            let piece = gradient.to_layout(&whole)?.local_tensor().clone();
            Ok((
                Some(DTensor::new(piece, whole.with_pending(apart, Reduction::Sum))),
                terms.beyond(source),
            ))
        };
        Backward::new(&[self])
            .attach_crossing(DTensor::new(piece, to).with_origin(origin), back)
            .to_layout(layout)
    }
}

/// All of a redistributed tensor but its piece.
struct Arrival {
    layout: Layout,
    dtype: DType,
    history: Option<Edge>,
    origin: Origin,
}

impl Arrival {
    fn new(input: &DTensor, layout: &Layout) -> Self {
        Self {
            layout: layout.clone(),
            dtype: input.dtype(),
            history: input.edge().cloned(),
            origin: *input.origin(),
        }
    }

    fn with(self, piece: Tensor) -> DTensor {
        let mut tensor = DTensor::with_dtype(piece, self.layout, self.dtype);
        let parts = tensor.parts_mut();
        (parts.history, parts.origin) = (self.history, self.origin);
        tensor
    }
}

/// Redistributes several tensors at once, in the background, or in another dtype.
///
/// Tensors that need the same collective over the same axes share one, which is how a sharded
/// module gathers its weights together. To that end a pending reduction takes the plainest steps,
/// where [`DTensor::redistribute`] may add one that saves bytes. A tensor whose shards have 1 MiB
/// or more is gathered or scattered by itself, straight from and into its own memory.
///
/// ```
/// # use shardwise_dtensor::{DTensor, Layout, Redistribute};
/// # use shardwise_mesh::{DeviceMesh, World};
/// # use shardwise_tensor::DType;
/// # let world = World::fake(0, 2)?;
/// # let mesh = DeviceMesh::new(&world, [("dp", 2)])?;
/// let a = DTensor::ones([5, 3], &mesh, "S(0)")?;
/// let b = DTensor::ones([7], &mesh, "S(0)")?;
/// let (gathered, log) = world.record(|| {
///     let handle = Redistribute::new()
///         .with(&a, &Layout::new([5, 3], &mesh, "R")?)
///         .with(&b, &Layout::new([7], &mesh, "R")?)
///         .wire(DType::BF16)
///         .start()?;
///     handle.wait()
/// })?;
/// assert_eq!((gathered.len(), log.total()), (2, 1));
/// # Ok::<(), shardwise_tensor::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Redistribute {
    moves: Vec<(DTensor, Layout)>,
    wire: Option<DType>,
}

impl Redistribute {
    /// With no tensor yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a tensor, and the layout on its own mesh that it is to have.
    pub fn with(mut self, tensor: &DTensor, layout: &Layout) -> Self {
        self.moves.push((tensor.clone(), layout.clone()));
        self
    }

    /// Floats travel, and are reduced, as `dtype`. The results have the dtypes of the inputs, and
    /// replicas agree: what stays on a rank is rounded too.
    pub fn wire(self, dtype: DType) -> Self {
        Self { wire: Some(dtype), ..self }
    }

    /// Starts the work. If a plan has several collectives, all but the last are done on return.
    #[track_caller]
    pub fn start(self) -> Result<Redistributing> {
        let _call = Call::enter("redistribute");
        ensure!(self.wire.is_none_or(DType::is_float), "the dtype on the wire must be a float");
        let one = |(tensor, layout): &(DTensor, Layout)| {
            let plan = Redistribution::in_company(tensor.layout(), layout)?;
            match self.wire.filter(|_| tensor.dtype().is_float() && plan.communicates()) {
                Some(wire) => {
                    Move::new(tensor.local_tensor().to_dtype(wire)?, wire, *tensor.origin(), plan)
                }
                None => {
                    Move::new(tensor.local_tensor().clone(), tensor.dtype(), *tensor.origin(), plan)
                }
            }
        };
        let _narrow = self.wire.map(|_| NARROW.set(true));
        let transfer = Transfer::start(self.moves.iter().map(one).collect::<Result<_>>()?)?;
        let arrivals = self.moves.iter().map(|(tensor, layout)| Arrival::new(tensor, layout));
        Ok(Redistributing { transfer, arrivals: arrivals.collect(), wire: self.wire })
    }
}

/// A [`Redistribute`] under way. Handles may be waited on in any order, or dropped.
#[must_use]
pub struct Redistributing {
    transfer: Transfer,
    arrivals: Vec<Arrival>,
    wire: Option<DType>,
}

impl Redistributing {
    /// The tensors in their new layouts, in the order in which they were added.
    #[track_caller]
    pub fn wait(self) -> Result<Vec<DTensor>> {
        let _call = Call::enter("redistribute");
        let arrive = |(piece, arrival): (Tensor, Arrival)| {
            let travelled = self.wire == Some(piece.dtype());
            let piece = if travelled { piece.to_dtype(arrival.dtype)? } else { piece };
            Ok(arrival.with(piece))
        };
        self.transfer.finish()?.into_iter().zip(self.arrivals).map(arrive).collect()
    }
}
