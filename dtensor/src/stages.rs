//! Tensors of a pipeline's stages.
//!
//! A stage is a mesh, and a rank outside it runs its operators on shapes alone. An operator belongs
//! to the latest stage among its inputs, and the others are sent there. Like a redistribution, that is
//! nothing that autograd sees: backward sends each gradient to the stage that made its value.

use std::sync::{Arc, Mutex};

use shardwise_mesh::seam::{Stage, check_owner, group_over, rank_of, stage_mesh, stage_of};
use shardwise_mesh::{DeviceMesh, World};
use shardwise_tensor::context::{self, UNCOUNTED};
use shardwise_tensor::{DType, Device, Reduction, Result, Tensor, ensure, usage};
use smallvec::SmallVec;

use crate::layout::Axes;
use crate::origin::Origin;
use crate::tensor::other_mesh;
use crate::{DTensor, Layout, Placement, lock};

/// A piece on its way between two stages.
#[derive(Clone, Debug, PartialEq)]
pub struct Message {
    /// The stage that has it.
    pub from: usize,
    /// The stage that needs it.
    pub to: usize,
    /// That of the piece on this rank's line of the stages' axis.
    pub shape: Vec<usize>,
    /// That of the piece.
    pub dtype: DType,
}

/// Takes each piece that goes between two stages, and gives it if it is for the one that is running.
pub type Courier = Box<dyn Fn(Message, &Tensor) -> Result<Option<Tensor>> + Send + Sync>;

/// A stretch in which a schedule has a rank run at most one stage, and carries what the stages send.
pub struct Turn {
    /// The stage that has values. With none, all of the model is shape-only.
    pub stage: Option<usize>,
    /// Whether the model has several stages.
    pub is_staged: bool,
    courier: Courier,
    away: Mutex<Vec<DeviceMesh>>,
}

/// It is the rank's, so that a thread which the model spawns is in it too.
#[derive(Default)]
struct CurrentTurn(Mutex<Option<Arc<Turn>>>);

impl Turn {
    /// A turn of `stage`.
    pub fn new(stage: Option<usize>, is_staged: bool, courier: Courier) -> Self {
        Self { stage, is_staged, courier, away: Mutex::default() }
    }

    /// The one that the rank of `world` is in.
    pub fn current(world: &World) -> Option<Arc<Self>> {
        lock(&rank_of(world).shared::<CurrentTurn>().0).clone()
    }

    /// Runs `body` in it.
    pub fn take<T>(self, world: &World, body: impl FnOnce() -> Result<T>) -> Result<T> {
        struct End(Arc<CurrentTurn>);
        impl Drop for End {
            fn drop(&mut self) {
                lock(&self.0.0).take();
            }
        }
        let end = End(rank_of(world).shared());
        *lock(&end.0.0) = Some(Arc::new(self));
        body()
    }

    /// `mesh` as the only stage of a pipeline, in which this rank has no values.
    pub fn away(&self, mesh: &DeviceMesh) -> DeviceMesh {
        let mut known = lock(&self.away);
        let is_of_mesh = |away: &DeviceMesh| stage_of(away).is_some_and(|it| it.whole == *mesh);
        let at = known.iter().position(is_of_mesh).unwrap_or_else(|| {
            known.push(stage_mesh(Stage { index: 0, whole: mesh.clone(), place: None }, true));
            known.len() - 1
        });
        known[at].clone()
    }
}

/// The mesh of the pipeline that `mesh` is a stage of, or `mesh` itself.
fn whole_of(mesh: &DeviceMesh) -> &DeviceMesh {
    stage_of(mesh).map_or(mesh, |stage| &stage.whole)
}

/// Whether the meshes are one pipeline's, or its stages'.
pub(crate) fn are_of_one_pipeline(a: &DeviceMesh, b: &DeviceMesh) -> bool {
    (stage_of(a).is_some() || stage_of(b).is_some()) && whole_of(a) == whole_of(b)
}

/// The mesh of the latest stage among `meshes`.
pub(crate) fn latest<'a>(meshes: impl Iterator<Item = &'a DeviceMesh>) -> Option<&'a DeviceMesh> {
    meshes
        .filter_map(|mesh| Some((stage_of(mesh)?.index, mesh)))
        .max_by_key(|it| it.0)
        .map(|it| it.1)
}

impl Layout {
    /// The same cuts on a mesh with the same axes, none of which that cut may have another size.
    pub(crate) fn carried_to(&self, mesh: &DeviceMesh) -> Layout {
        Layout::from_dims(mesh, self.dims().into(), self.pending_axes(), self.reduction())
    }

    /// This layout on the `stage` of its pipeline.
    pub(crate) fn on_stage(&self, stage: &DeviceMesh) -> Result<Layout> {
        ensure!(
            !(self.cut_axes() | self.pending_axes()).meets(axis_of_stages(stage)),
            "{self:?} must be replicated along the axis of the stages, to be used by one of them"
        );
        Ok(self.carried_to(stage))
    }
}

fn axis_of_stages(stage: &DeviceMesh) -> Axes {
    stage_of(stage).and_then(|stage| stage.place).map_or(Axes::NONE, |(axis, _)| Axes::one(axis))
}

impl DTensor {
    /// The inputs of the operator `name` on one mesh, or `None` if they are on one already.
    #[inline]
    pub(crate) fn together(
        name: &str,
        inputs: &[&DTensor],
    ) -> Result<Option<SmallVec<[DTensor; 3]>>> {
        inputs.iter().take(1).try_for_each(|input| check_owner(input.mesh().world()))?;
        match inputs.iter().skip(1).all(|input| input.mesh() == inputs[0].mesh()) {
            true => Ok(None),
            false => Self::on_latest_stage(name, inputs),
        }
    }

    #[cold]
    fn on_latest_stage(name: &str, inputs: &[&DTensor]) -> Result<Option<SmallVec<[DTensor; 3]>>> {
        let mut differing = inputs.windows(2).filter(|pair| pair[0].mesh() != pair[1].mesh());
        match differing.find(|pair| !are_of_one_pipeline(pair[0].mesh(), pair[1].mesh())) {
            Some(pair) => Err(other_mesh(name, pair[0].layout(), pair[1].layout())),
            None => {
                let stage = latest(inputs.iter().map(|input| input.mesh()));
                stage
                    .map(|stage| inputs.iter().map(|input| to_stage(input, stage)).collect())
                    .transpose()
            }
        }
    }

    /// `other` on this tensor's mesh, for the operator `name`.
    pub(crate) fn beside(&self, name: &str, other: &DTensor) -> Result<DTensor> {
        check_owner(self.mesh().world())?;
        let other = to_stage(other, self.mesh())?;
        match other.mesh() == self.mesh() {
            true => Ok(other),
            false => Err(other_mesh(name, self.layout(), other.layout())),
        }
    }

    /// This tensor in `layout`, where this rank has `piece`, or only its shape.
    fn relabelled(&self, layout: Layout, piece: Option<Tensor>) -> Result<DTensor> {
        let _uncounted = UNCOUNTED.set(true);
        let shape_only =
            || Tensor::empty(&layout.piece_shape(), self.local_tensor().dtype(), Device::Meta);
        let piece =
            piece.filter(|_| layout.mesh().coordinate().is_some()).map_or_else(shape_only, Ok)?;
        let mut moved = self.unchanged();
        (moved.parts_mut().layout, moved.parts_mut().piece) = (layout, piece);
        Ok(moved)
    }

    /// This tensor of a stage, replicated on the whole mesh of its pipeline.
    pub(crate) fn on_every_stage(&self, stage: &Stage) -> Result<DTensor> {
        let (Some((axis, root)), None) = (stage.place, Turn::current(stage.whole.world())) else {
            return Err(usage!(
                "the closure of a pipeline can't read {self:?}, which depends on weights: it also \
                 runs where they are only shapes. Return what is to be read"
            ));
        };
        let here = self.to_layout(&Layout::replicated(self.shape(), self.mesh()))?;
        let piece = match self.mesh().coordinate() {
            Some(_) => here.local_tensor().clone(),
            None => Tensor::zeros(&[], self.dtype(), stage.whole.device())?.expand(self.shape())?,
        };
        let piece = group_over(&stage.whole, &[axis])?.broadcast(&piece, root)?.wait()?;
        Ok(DTensor::new(piece, Layout::replicated(self.shape(), &stage.whole)))
    }
}

/// `tensor` on the mesh of a `stage`, if it is of the same pipeline. It keeps its history.
pub fn to_stage(tensor: &DTensor, stage: &DeviceMesh) -> Result<DTensor> {
    let (mesh, piece) = (tensor.mesh(), tensor.local_tensor());
    let Some(to) = stage_of(stage).filter(|_| mesh != stage && are_of_one_pipeline(mesh, stage))
    else {
        return Ok(tensor.clone());
    };
    let Some(from) = stage_of(mesh) else {
        // Every stage has what came of the inputs alone.
        let names =
            axis_of_stages(stage).iter().map(|axis| (&mesh.names()[axis], Placement::Replicate));
        let tensor = tensor.to_layout(&tensor.layout().with(names)?)?;
        return tensor
            .relabelled(tensor.layout().carried_to(stage), Some(tensor.local_tensor().clone()));
    };
    ensure!(
        from.index != to.index,
        "{tensor:?} was kept from another run of a pipeline's closure, where it had other values or none"
    );
    let shape = tensor.layout().carried_to(&to.whole).piece_shape().to_vec();
    let message = Message { from: from.index, to: to.index, shape, dtype: piece.dtype() };
    let arrived = match Turn::current(mesh.world()) {
        Some(turn) => (turn.courier)(message, piece)?,
        None => send_now(&message, piece, from, to)?,
    };
    tensor.relabelled(tensor.layout().carried_to(stage), arrived)
}

/// Without a schedule, all ranks come to each message in the order of the program.
fn send_now(message: &Message, piece: &Tensor, from: &Stage, to: &Stage) -> Result<Option<Tensor>> {
    let Some(((axis, giver), (_, taker))) = from.place.zip(to.place).filter(|(a, b)| a != b) else {
        return Ok(Some(piece.clone()));
    };
    let line = group_over(&to.whole, &[axis])?;
    let _subject = context::subject(format!("stage {} to stage {}", from.index, to.index));
    match line.index() {
        Some(me) if me == giver => line.send(piece, taker).map(|_| None),
        Some(me) if me == taker => {
            line.recv(&message.shape, message.dtype, giver)?.wait().map(Some)
        }
        _ => Ok(None),
    }
}

/// A stage's `term` of a sum, on a `mesh` that has the ranks of that stage and perhaps of others. It is
/// pending along the axis of the stages.
pub fn as_term_on(term: &DTensor, mesh: &DeviceMesh) -> Result<DTensor> {
    if stage_of(term.mesh()).is_none() {
        return Ok(term.clone());
    }
    let (layout, piece) = (term.layout().carried_to(mesh), term.local_tensor());
    let stages = axis_of_stages(term.mesh()) & Axes::spanning(mesh.sizes());
    let layout = layout.with_pending(layout.pending_axes() | stages, Reduction::Sum);
    let piece = match term.mesh().coordinate() {
        Some(_) => piece.clone(),
        None => {
            Tensor::zeros(&[], piece.dtype(), layout.device())?.expand(&layout.piece_shape())?
        }
    };
    let origin = if stages.is_empty() { *term.origin() } else { Origin::default() };
    Ok(term.relabelled(layout, Some(piece))?.with_origin(origin))
}

/// A parameter's `value` as a tensor of `stage`, whose ranks have it.
pub(crate) fn seen_by(value: &DTensor, stage: &DeviceMesh) -> Result<DTensor> {
    value.relabelled(value.layout().carried_to(stage), Some(value.local_tensor().clone()))
}

/// Whether a gradient on `mesh` can go to a value that was `made` on that mesh.
pub(crate) fn leads_back(mesh: &DeviceMesh, made: &DeviceMesh) -> bool {
    are_of_one_pipeline(mesh, made)
        || stage_of(mesh).is_some() && stage_of(made).is_none() && mesh.names() == made.names()
}

/// `gradient` on the `mesh` on which its value was made.
pub(crate) fn send_back(gradient: DTensor, mesh: &DeviceMesh) -> Result<DTensor> {
    match stage_of(mesh) {
        _ if gradient.mesh() == mesh => Ok(gradient),
        Some(_) => to_stage(&gradient, mesh),
        None => as_term_on(&gradient, mesh),
    }
}
