//! Between backward and the update: reducing what is still pending, and clipping.

use itertools::Itertools;
use shardwise_dtensor::{DTensor, Layout, Placement, Redistribute};
use shardwise_mesh::DeviceMesh;
use shardwise_mesh::seam::{root, seen_from};
use shardwise_tensor::context::{CAUSE, Cause};
use shardwise_tensor::seam::fused::{self};
use shardwise_tensor::{Binary, Call, DType, Reduction, Result, Tensor, Unary, ensure};

use crate::Param;

/// What PyTorch adds to the norm before it divides by it.
const EPS: f64 = 1e-6;

/// Brings each gradient to its parameter's layout. Those that are pending on the same axes share
/// one collective. Optimizers and clipping do this themselves.
#[track_caller]
pub fn reduce_gradients(params: &[Param]) -> Result<()> {
    let (_call, _cause) = (Call::enter("reduce_gradients"), CAUSE.set(Cause::Gradient));
    let (mut moves, mut moved) = (Redistribute::new(), Vec::new());
    for (param, gradient) in gradients(params) {
        let layout = param.layout().reduced();
        if *gradient.layout() != layout {
            moves = moves.with(&gradient, &layout);
            moved.push(param);
        }
    }
    for (param, gradient) in moved.into_iter().zip(moves.start()?.wait()?) {
        param.gradient().replace(Some(gradient));
    }
    Ok(())
}

/// A limit on the norm of all gradients taken as one vector. A number converts into a limit on the
/// 2-norm.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Clip {
    limit: f64,
    /// How the terms of the norm are joined.
    join: Reduction,
    loss_scale: f64,
}

impl From<f64> for Clip {
    fn from(limit: f64) -> Self {
        Self::l2(limit)
    }
}

/// Scales the gradients so that their norm is within `clip`, and gives the norm that they had.
///
/// The norm takes one collective, over any mix of layouts and meshes. Replicas count once, as do
/// the slices of a submesh, and a NaN anywhere makes it NaN on every rank. No value is read, so the
/// host doesn't wait. All ranks of the parameters' meshes must call it.
#[track_caller]
pub fn clip_grad_norm(params: &[Param], clip: impl Into<Clip>) -> Result<DTensor> {
    let (_call, clip) = (Call::enter("clip_grad_norm"), clip.into());
    let norm = clip.measure(params)?;
    if clip.limit == f64::INFINITY && clip.loss_scale == 1.0 {
        return Ok(norm);
    }
    let factor = (norm.local_tensor().binary_scalar(Binary::Add, EPS.into())?)
        .unary(Unary::Reciprocal)?
        .binary_scalar(Binary::Mul, clip.limit.into())?
        .binary_scalar(Binary::Minimum, 1.0.into())?
        .binary_scalar(Binary::Div, clip.loss_scale.into())?;
    for (param, mut gradient) in gradients(params) {
        gradient.update_local(|piece| {
            let wide = piece.dtype().accumulator();
            *piece = piece
                .to_dtype(wide)?
                .binary(Binary::Mul, &factor.to_dtype(wide)?)?
                .to_dtype(piece.dtype())?;
            Ok(())
        })?;
        param.gradient().replace(Some(gradient));
    }
    Ok(norm)
}

impl Clip {
    /// A limit on the root of the sum of squares.
    pub fn l2(limit: f64) -> Self {
        Self { limit, join: Reduction::Sum, loss_scale: 1.0 }
    }

    /// A limit on the largest magnitude.
    pub fn infinity(limit: f64) -> Self {
        Self { join: Reduction::Max, ..Self::l2(limit) }
    }

    /// The gradients are those of `loss_scale` times the loss, which keeps small ones from
    /// vanishing in f16. The factor is taken out of the norm, and out of the gradients.
    pub fn loss_scale(self, loss_scale: f64) -> Self {
        Self { loss_scale, ..self }
    }

    /// What gradients of this norm are multiplied by.
    pub(super) fn factor(self, norm: f64) -> f64 {
        (self.limit / (norm + EPS)).min(1.0) / self.loss_scale
    }

    /// The norm of the gradients, which this reduces first.
    pub(super) fn measure(self, params: &[Param]) -> Result<DTensor> {
        let Self { limit, join: op, loss_scale } = self;
        ensure!(loss_scale > 0.0, "the loss scale must be above 0, not {loss_scale}");
        ensure!(limit >= 0.0, "the limit on the gradient norm must be from 0 up, not {limit}");
        ensure!(!params.is_empty(), "there are no parameters whose gradients could be clipped");
        reduce_gradients(params)?;

        let meshes = params.iter().map(|param| param.layout().mesh().clone()).unique();
        let meshes = meshes.collect_vec();
        let mesh = spanning(&meshes)?;
        let counted = meshes.into_iter().filter(|slice| is_first_slice(slice, &mesh)).collect_vec();
        let any_f64 = params.iter().any(|param| param.dtype() == DType::F64);
        let dtype = if any_f64 { DType::F64 } else { DType::F32 };
        let mut pieces = vec![Tensor::zeros(&[0], dtype, mesh.device())?];
        for (_, gradient) in gradients(params) {
            if gradient.layout().is_first_replica() && counted.contains(gradient.mesh()) {
                pieces.push(gradient.local_tensor().clone());
            }
        }

        let mine = self.term(&pieces, dtype)?;
        let pending = Layout::new([], &mesh, Placement::Partial(op))?;
        let _cause = CAUSE.set(Cause::Statistic);
        let total = DTensor::from_local_in(&mine.reshape(&[])?, &pending)?;
        let total = total.to_layout(&pending.reduced())?;
        if op == Reduction::Sum { total.sqrt()? } else { total }.div(loss_scale)
    }

    /// This rank's term of the norm, or of its square.
    fn term(self, pieces: &[Tensor], dtype: DType) -> Result<Tensor> {
        if self.join == Reduction::Sum {
            return fused::sum_of_squares(&pieces.iter().collect_vec(), dtype);
        }
        let largest = |piece: &Tensor| {
            piece.unary(Unary::Abs)?.reduce(Reduction::Max, &(0..piece.ndim()).collect_vec(), dtype)
        };
        let each: Vec<_> = pieces.iter().map(largest).try_collect()?;
        let all = fused::pack(&each.iter().collect_vec())?.reduce(Reduction::Max, &[0], dtype)?;
        all.binary_scalar(Binary::Maximum, 0.into())
    }
}

/// The gradients that an update would use, each once.
fn gradients(params: &[Param]) -> impl Iterator<Item = (&Param, DTensor)> {
    let trained = params.iter().filter(|param| !param.is_frozen()).unique_by(|param| param.id());
    trained.filter_map(|param| Some((param, param.gradient().get()?)))
}

/// The least mesh through this rank that holds a slice of each of `meshes`.
fn spanning(meshes: &[DeviceMesh]) -> Result<DeviceMesh> {
    // A rank's own mesh lies within any other.
    let shared = meshes.iter().filter(|mesh| !mesh.names().is_empty()).collect_vec();
    if shared.len() <= 1 {
        return Ok(shared.first().copied().unwrap_or(&meshes[0]).clone());
    }
    let roots = shared.iter().map(|mesh| root(mesh).clone()).unique().collect_vec();
    let [root] = &roots[..] else {
        let ranks = roots.iter().flat_map(DeviceMesh::ranks).copied().sorted().dedup();
        let ranks = ranks.collect_vec();
        return DeviceMesh::with_ranks(meshes[0].world(), [("ranks", ranks.len())], ranks);
    };
    let runs_along = |mesh: &DeviceMesh, axis: usize| {
        !mesh.ranks().iter().map(|&rank| root.coordinate_of(rank).map(|at| at[axis])).all_equal()
    };
    let names = root.names().iter().enumerate();
    let names = names.filter(|&(axis, _)| shared.iter().any(|mesh| runs_along(mesh, axis)));
    let names = names.map(|(_, name)| name).collect_vec();
    if names.is_empty() { Ok(shared[0].clone()) } else { root.submesh(names) }
}

/// Whether `slice` is the one of its kind that the first rank of `mesh` has.
fn is_first_slice(slice: &DeviceMesh, mesh: &DeviceMesh) -> bool {
    let first = mesh.ranks()[0];
    if slice.names().is_empty() {
        slice.ranks() == [first]
    } else {
        seen_from(slice, first) == *slice
    }
}
