//! The layouts that a check tries, and values to fill them.

use fastrand::Rng;
use itertools::Itertools;
use shardwise_mesh::DeviceMesh;
use shardwise_tensor::seam::fused;
use shardwise_tensor::{DType, Reduction, Result, Tensor};

use crate::layout::{Axes, Dim, DimList};
use crate::{DTensor, Layout, Placement};

/// A layout for each input, many times over.
pub(super) fn combinations(
    inputs: &[Tensor],
    mesh: &DeviceMesh,
    samples: usize,
    rng: &mut Rng,
) -> Result<Vec<Vec<Layout>>> {
    let choices: Vec<Vec<Layout>> = inputs.iter().map(|input| plain(input, mesh)).try_collect()?;
    let count = choices.iter().map(Vec::len).fold(1, usize::saturating_mul);
    let mut combinations = if count <= samples {
        choices.into_iter().multi_cartesian_product().collect_vec()
    } else {
        let mut pick = || choices.iter().map(|all| rng.usize(..all.len())).collect_vec();
        let picks = std::iter::repeat_with(&mut pick).unique().take(samples);
        picks
            .map(|picks| choices.iter().zip(picks).map(|(all, i)| all[i].clone()).collect())
            .collect()
    };
    for _ in 0..if mesh.size() > 1 { samples.div_ceil(3) } else { 0 } {
        combinations.push(inputs.iter().map(|input| random(input, mesh, rng)).try_collect()?);
    }
    Ok(combinations)
}

/// Every list of `R`, `S(dim)` and `P(sum)`.
fn plain(tensor: &Tensor, mesh: &DeviceMesh) -> Result<Vec<Layout>> {
    let shards = (0..tensor.ndim() as isize).map(Placement::shard);
    let sum = (tensor.dtype() != DType::Bool).then_some(Placement::SUM);
    let placements = shards.chain([Placement::Replicate]).chain(sum);
    let mut layouts = Vec::new();
    for list in vec![placements; mesh.sizes().len()].into_iter().multi_cartesian_product() {
        let layout = Layout::new(tensor.shape(), mesh, list)?;
        if !layouts.contains(&layout) {
            layouts.push(layout);
        }
    }
    Ok(layouts)
}

pub(super) fn random(tensor: &Tensor, mesh: &DeviceMesh, rng: &mut Rng) -> Result<Layout> {
    let whole = Layout::new(tensor.shape(), mesh, Placement::Replicate)?;
    let (mut dims, mut pending) = (DimList::from(whole.dims()), Axes::NONE);
    let mut axes = Axes::spanning(mesh.sizes()).to_list();
    rng.shuffle(&mut axes);
    for axis in axes {
        match rng.usize(..5) {
            0 => {}
            1 => pending |= Axes::one(axis),
            _ if dims.is_empty() => {}
            _ => {
                let (index, cut) = (rng.usize(..dims.len()), whole.cut_by(axis));
                let dim: &Dim = &dims[index];
                let mut divisor = |n: usize| {
                    let divisors = (1..=n.min(64)).filter(|&d| n.is_multiple_of(d)).collect_vec();
                    rng.choice(divisors).filter(|_| rng.bool()).unwrap_or(1)
                };
                let groups = divisor(dim.size());
                let unit = divisor(dim.size() / groups);
                dims[index] = dim.cut(cut, groups, unit).unwrap_or_else(|| dim.cut_further(cut));
            }
        }
    }
    let reduction = match rng.usize(..6) {
        0 => Reduction::Min,
        1 => Reduction::Max,
        _ if tensor.dtype() == DType::Bool => Reduction::Max,
        _ => Reduction::Sum,
    };
    Ok(Layout::from_dims(mesh, dims, pending, reduction))
}

pub(super) fn spread(tensor: &Tensor, layout: &Layout, rng: &mut Rng) -> Result<DTensor> {
    let (axes, sizes, dtype) = (layout.pending_axes(), layout.mesh().sizes(), tensor.dtype());
    let (count, mine) = (axes.ranks(sizes), axes.position(sizes, layout.here()));
    if count == 1 {
        return DTensor::cut_from(tensor, layout);
    }
    // One rank owns each element. For a sum, the others take terms off it where that is exact.
    let divisible = layout.reduction() == Reduction::Sum
        && matches!(dtype, DType::F32 | DType::F64 | DType::I64 | DType::I32);
    let step = if dtype.is_float() { 1.0 / 128.0 } else { 1.0 };
    let (mut owned, mut shifts) = (Vec::new(), Vec::new());
    for value in tensor.to_dtype(DType::F64)?.to_vec::<f64>()? {
        let exact =
            divisible && (value / step).fract() == 0.0 && (value.abs() < 1e4 || !dtype.is_float());
        let mut terms = (0..count).map(|_| f64::from(rng.i32(-256..=256)) * step).collect_vec();
        let owner = rng.usize(..count);
        terms[owner] -= terms.iter().sum::<f64>();
        owned.push(owner == mine);
        shifts.push(if exact { terms[mine] } else { 0.0 });
    }
    let identity = Tensor::full(&[], layout.reduction().identity(dtype), dtype, tensor.device())?;
    let term = Tensor::from_vec(owned, tensor.shape())?.where_else(tensor, &identity)?;
    let term = fused::combine(
        Reduction::Sum,
        &[&term, &Tensor::from_vec(shifts, tensor.shape())?.to_dtype(dtype)?],
    )?;
    let piece = DTensor::cut_from(&term, &layout.reduced())?;
    Ok(DTensor::new(piece.local_tensor().clone(), layout.clone()))
}
