//! The cross entropy of a linear layer's outputs, which exist only a tile at a time.
//!
//! Forward sums up each tile in two numbers a row, and backward makes the tile again. A rank's tiles
//! are its own affair, so what is sent, and where half precision is rounded, is as with whole logits.

#[cfg(test)]
mod tests;
mod tiles;

use itertools::Itertools;
use shardwise_mesh::MAX_AXES;
use shardwise_tensor::context::NARROW;
use shardwise_tensor::{Call, DType, Device, Reduction, Result, Tensor, ensure};

use super::loss::{Credit, Logits, Targets};
use super::matmul::{LINEAR, align};
use crate::layout::DimList;
use crate::origin::Origin;
use crate::{Backward, CrossEntropy, DTensor, Layout, Saved};
use tiles::Tiles;

const NAME: &str = "linear_cross_entropy";

/// A rank's logits are simply held if they take no more than this.
const HELD_BYTES: usize = 64 << 20;
/// What a tile takes, unless there would be more than about `MOST_TILES`.
const TILE_BYTES: usize = 32 << 20;
const MOST_TILES: usize = 256;

impl DTensor {
    /// The [cross entropy](Self::cross_entropy_with) of the logits `self @ weight.T + bias`, for
    /// `self` of shape `[..., width]` and `weight` of shape `[classes, width]`.
    ///
    /// Where a rank's share of the logits is above 64 MiB, it holds only a tile of them at a time,
    /// and backward computes each tile again. Logits that would be a pending sum are held whole.
    ///
    /// ```
    /// # use shardwise_dtensor::{CrossEntropy, DTensor};
    /// # use shardwise_mesh::{DeviceMesh, World};
    /// # let mesh = DeviceMesh::new(&World::solo(), [("tp", 1)])?;
    /// let (x, weight) = (DTensor::ones([3, 8], &mesh, "R")?, DTensor::ones([2, 8], &mesh, "S(0)")?);
    /// let targets = DTensor::from_vec(vec![0_i64, 1, -100], [3], &mesh, "R")?;
    /// let loss = x.linear_cross_entropy(&weight, None, &targets, &CrossEntropy::new())?;
    /// assert!((loss.item::<f32>()? - 2_f32.ln()).abs() < 1e-5);
    /// # Ok::<(), shardwise_tensor::Error>(())
    /// ```
    #[track_caller]
    pub fn linear_cross_entropy(
        &self,
        weight: &DTensor,
        bias: Option<&DTensor>,
        targets: &DTensor,
        options: &CrossEntropy,
    ) -> Result<DTensor> {
        let _call = Call::enter(NAME);
        let sizes = Sizes { held: HELD_BYTES, tile: TILE_BYTES };
        sizes.loss([self, weight], bias, targets, options)
    }
}

/// In bytes, the most logits that are held, and those of a tile.
#[derive(Clone, Copy)]
struct Sizes {
    held: usize,
    tile: usize,
}

impl Sizes {
    fn loss(
        self,
        [x, weight]: [&DTensor; 2],
        bias: Option<&DTensor>,
        targets: &DTensor,
        options: &CrossEntropy,
    ) -> Result<DTensor> {
        let inputs = [x, weight, targets].into_iter().chain(bias).collect_vec();
        if let Some(sent) = DTensor::together(NAME, &inputs)? {
            return self.loss([&sent[0], &sent[1]], sent.get(3), &sent[2], options);
        }
        let operands = align(LINEAR, NAME, x, weight)?;
        let (x, weight) = (&operands.inputs()[0], &operands.inputs()[1]);
        let (of_rows, of_classes) =
            (&x.layout().dims()[..x.ndim() - 1], &weight.layout().dims()[..1]);
        if let Some(bias) = bias {
            ensure!(
                bias.shape() == &weight.shape()[..1],
                "{} is no bias for {}",
                bias.summary(),
                weight.summary()
            );
        }
        // All ranks go by the first one's piece, which is the largest.
        let dims: DimList = of_rows.iter().chain(of_classes).cloned().collect();
        let lengths = dims.iter().map(|dim| dim.len_at(&[0; MAX_AXES]));
        let bytes = lengths.fold(x.dtype().size(), usize::saturating_mul);
        let is_promoted = bias.is_some_and(|bias| bias.dtype() != x.dtype());
        if bytes <= self.held || operands.gives_terms() || is_promoted {
            let logits = bias.into_iter().try_fold(x.linear(weight)?, |y, bias| y.add(bias))?;
            return logits.cross_entropy_with(targets, options);
        }

        let mut inputs = vec![x.clone(), weight.clone()];
        let beside = |dims: &[_]| x.layout().with_dims(dims.into());
        inputs.extend(bias.map(|bias| bias.implied(&beside(of_classes))).transpose()?);
        let layout = x.layout().with_dims(dims);
        let nothing = Tensor::empty(&[], x.dtype(), Device::Meta)?.expand(&layout.piece_shape())?;
        let origin = inputs.iter().map(DTensor::origin).fold(Origin::default(), Origin::and);
        let form = DTensor::new(nothing, layout).with_origin(origin);
        options.check(&form, targets)?;
        let targets = targets.to_dtype(DType::I64)?.implied(&beside(of_rows))?;
        let tile = self.tile.max(bytes / MOST_TILES) / x.dtype().size();
        options.loss(&Unmade { inputs, form, tile }, &targets)
    }
}

/// Logits that are made when they are needed.
struct Unmade {
    /// The hidden states, the weight and any bias, aligned.
    inputs: Vec<DTensor>,
    /// It has no values.
    form: DTensor,
    /// How many elements a tile may have.
    tile: usize,
}

impl Logits for Unmade {
    fn form(&self) -> &DTensor {
        &self.form
    }

    fn row_losses(&self, targets: &Targets, credit: Credit) -> Result<DTensor> {
        let (inputs, tile) = (self.inputs.iter().collect_vec(), self.tile);
        let summary = Tiles::new(&self.inputs, &targets.here, tile)?.summary(credit)?;
        let [losses, lse] = targets.losses(&self.form, &summary, credit)?;
        let backward = Backward::new(&inputs);
        if !backward.is_needed() {
            return Ok(losses);
        }
        let (x, weight) = (inputs[0].layout(), inputs[1].layout());
        // Ranks with other classes each have a term for the rows, and the reverse.
        let summed = [weight.cut_axes(), x.cut_axes(), x.cut_axes()];
        let goal = |(input, summed): (&&DTensor, _)| {
            let layout = input.layout().with_pending(summed, Reduction::Sum);
            input.edge().map(|_| Goal { layout, dtype: input.gradient_dtype() })
        };
        let goals = inputs.iter().zip(summed).map(goal).collect_vec();
        let of_rows = [&targets.here, &lse, &targets.ignored].map(Saved::new);
        let inputs = inputs.into_iter().map(Saved::new).collect_vec();
        Ok(backward.attach_one(losses, move |g| {
            let inputs: Vec<_> = inputs.into_iter().map(Saved::load).try_collect()?;
            let [here, lse, ignored] = Saved::load_all(of_rows)?;
            let (tiles, scale) = (Tiles::new(&inputs, &here, tile)?, g.masked_fill(&ignored, 0)?);
            let dtypes = [0, 1, 2].map(|at| Some(goals.get(at)?.as_ref()?.piece_dtype()));
            let pieces = tiles.gradients(credit, [&lse, &scale], dtypes)?;
            let gradient = |(goal, piece): (Option<Goal>, Option<Tensor>)| {
                let Some((Goal { layout, dtype }, piece)) = goal.zip(piece) else {
                    return Ok(None);
                };
                let whole =
                    DTensor::with_dtype(piece.reshape(&layout.piece_shape())?, layout, dtype);
                Ok(Some(whole.made_by("cross_entropy_backward", &inputs)))
            };
            goals.into_iter().zip(pieces).map(gradient).collect()
        }))
    }

    /// The weighted sum of the logits is linear in the weight, so only the logsumexp takes tiles.
    fn weighted_log_softmax(&self, targets: &Targets, weights: &DTensor) -> Result<DTensor> {
        let weights = weights.to_dtype(self.form.dtype().accumulator())?;
        let inputs: Vec<_> = self.inputs.iter().map(DTensor::to_accumulator).try_collect()?;
        let mut sum = inputs[0].matmul(&weights.matmul(&inputs[1])?.statistic()?)?;
        if let Some(bias) = inputs.get(2) {
            sum = sum.add(bias.mul(&weights)?.sum(..)?.statistic()?)?;
        }
        let lse = self.row_losses(targets, Credit { on_target: 0.0, everywhere: 0.0 })?;
        sum.sub(lse.mul(weights.sum(..)?.statistic()?)?)
    }
}

/// The form of an input's gradient.
struct Goal {
    layout: Layout,
    dtype: DType,
}

impl Goal {
    /// Terms stay f32, as those of any product do.
    fn piece_dtype(&self) -> DType {
        let is_wide = self.layout.is_pending() && !NARROW.get();
        if is_wide { self.dtype.accumulator() } else { self.dtype }
    }
}
