//! Between backward and the update: reducing what is still pending, and clipping.

use std::sync::Arc;

use itertools::Itertools;
use shardwise_dtensor::seam::{Origin, computed, origin_of, with_claim};
use shardwise_dtensor::{DTensor, Layout, Placement, Redistribute};
use shardwise_mesh::DeviceMesh;
use shardwise_mesh::seam::{root, seen_from};
use shardwise_tensor::context::{CAUSE, Cause};
use shardwise_tensor::seam::fused::{self};
use shardwise_tensor::{Binary, Call, DType, Reduction, Result, Tensor, Unary, ensure};

use crate::{Param, naming};

/// What PyTorch adds to the norm before it divides by it.
const EPS: f64 = 1e-6;

/// Brings each gradient to its parameter's layout. Those that are pending on the same axes share
/// one collective. Optimizers and clipping do this themselves.
#[track_caller]
pub fn reduce_gradients(params: &[Param]) -> Result<()> {
    let (_call, _cause) = (Call::enter("reduce_gradients"), CAUSE.set(Cause::Gradient));
    for (label, param) in
        naming::by_name(params.iter().filter(|param| param.pipeline_mesh().is_some()))
    {
        let _subject = naming::subject([&label[..]]);
        param.ready_copies()?;
    }
    let mut unreduced = trained(params);
    unreduced.retain(|one| *one.gradient.layout() != one.param.layout().reduced());
    // Ranks that share one mesh may differ in what they have on others.
    let start = |mesh| {
        let together = unreduced.iter().filter(|one| one.gradient.mesh() == mesh).collect_vec();
        let _subject = naming::subject(together.iter().map(|one| &one.label[..]));
        let moves = together.iter().fold(Redistribute::new(), |moves, one| {
            moves.with(&one.gradient, &one.param.layout().reduced())
        });
        Ok((together, moves.start()?))
    };
    let started = unreduced.iter().map(|one| one.gradient.mesh()).unique().map(start);
    for (together, moves) in started.collect::<Result<Vec<_>>>()? {
        for (one, gradient) in together.into_iter().zip(moves.wait()?) {
            one.param.gradient().replace(Some(gradient));
        }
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
/// host doesn't wait. If the norm is not finite, optimizers leave these parameters alone until their
/// gradients are cleared or set. All ranks of the parameters' meshes must call it.
#[track_caller]
pub fn clip_grad_norm(params: &[Param], clip: impl Into<Clip>) -> Result<DTensor> {
    let (_call, clip) = (Call::enter("clip_grad_norm"), clip.into());
    let norm = clip.measure(params)?;
    let (trained, measured) = (trained(params), Arc::new(norm.local_tensor().clone()));
    for Trained { param, gradient, .. } in &trained {
        // A rank outside the mesh has no values, and may not have the norm.
        param.set_measured_norm(gradient.mesh().coordinate().map(|_| measured.clone()));
    }
    if clip.limit == f64::INFINITY && clip.loss_scale == 1.0 {
        return Ok(norm);
    }
    let factor = clip.factor(&measured)?;
    for Trained { param, gradient, .. } in trained {
        let (piece, wide) = (gradient.local_tensor(), gradient.dtype().accumulator());
        let scaled = piece.to_dtype(wide)?.binary(Binary::Mul, &factor.to_dtype(wide)?)?;
        let scaled =
            computed(scaled.to_dtype(piece.dtype())?, gradient.layout(), origin_of(&gradient));
        param.gradient().replace(Some(scaled));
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
    pub(super) fn factor(self, norm: &Tensor) -> Result<Tensor> {
        (norm.binary_scalar(Binary::Add, EPS.into())?.unary(Unary::Reciprocal)?)
            .binary_scalar(Binary::Mul, self.limit.into())?
            .binary_scalar(Binary::Minimum, 1.0.into())?
            .binary_scalar(Binary::Div, self.loss_scale.into())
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
        // A pipeline's ranks all get the norm, even one whose stage has no parameters.
        let around = |param: &Param| {
            param.pipeline_mesh().cloned().unwrap_or_else(|| param.layout().mesh().clone())
        };
        let mesh = spanning(&params.iter().map(around).unique().collect_vec())?;
        let counted = meshes.into_iter().filter(|slice| is_first_slice(slice, &mesh)).collect_vec();
        let any_f64 = params.iter().any(|param| param.dtype() == DType::F64);
        let dtype = if any_f64 { DType::F64 } else { DType::F32 };
        let mut pieces = vec![Tensor::zeros(&[0], dtype, mesh.device())?];
        let trained = trained(params);
        for Trained { gradient, .. } in &trained {
            if gradient.layout().is_first_replica() && counted.contains(gradient.mesh()) {
                pieces.push(gradient.local_tensor().clone());
            }
        }

        let mut mine = self.term(&pieces, dtype)?;
        // The other slices of a submesh count for nothing, unless what they have is not finite.
        let others = trained.iter().map(|one| &one.gradient);
        let others =
            others.filter(|it| !counted.contains(it.mesh()) && it.mesh().coordinate().is_some());
        let others = others.map(|gradient| gradient.local_tensor().clone()).collect_vec();
        if !others.is_empty() {
            mine = unless_infinite(&mine, &self.term(&others, dtype)?)?;
        }
        let pending = Layout::new([], &mesh, Placement::Partial(op))?;
        // Of the parameters on smaller meshes, ranks may have different ones.
        let shared = trained.iter().filter(|one| one.gradient.mesh().size() == mesh.size());
        let _subject = naming::subject(shared.map(|one| &one.label[..]));
        let _cause = CAUSE.set(Cause::Statistic);
        let total = computed(mine.reshape(&[])?, &pending, Origin::default());
        let total = with_claim(total, "limits on the norm, or loss scales,", || {
            Ok([limit, loss_scale].map(f64::to_bits))
        })?;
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

/// A parameter that an update would change.
pub(super) struct Trained<'a> {
    pub label: String,
    pub param: &'a Param,
    pub gradient: DTensor,
}

/// Each of them once, in an order that does not depend on that of `params`.
pub(super) fn trained(params: &[Param]) -> Vec<Trained<'_>> {
    let named = naming::by_name(params.iter().filter(|param| !param.is_frozen())).into_iter();
    let with = |(label, param): (_, _)| {
        Some(Trained { label, param, gradient: Param::gradient(param).get()? })
    };
    named.filter_map(with).collect()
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

/// `factor`, or NaN if `norm` is not finite.
pub(super) fn unless_infinite(factor: &Tensor, norm: &Tensor) -> Result<Tensor> {
    factor.binary(Binary::Add, &norm.binary(Binary::Sub, norm)?)
}
