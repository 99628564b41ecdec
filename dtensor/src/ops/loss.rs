//! Cross entropy. If the classes are cut, two numbers a row travel and the logits never do.

use shardwise_tensor::seam::fused;
use shardwise_tensor::{Binary, Call, DType, Reduction, Result, Tensor, ensure};

use super::matmul::rows;
use crate::layout::Shape;
use crate::{DTensor, Rule};

const ROWS: Rule = Rule::new("...c,...->...");

/// What becomes of the losses of the rows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum LossReduction {
    /// Their mean, over the rows that are not ignored.
    #[default]
    Mean,
    /// Their sum.
    Sum,
    /// They are returned as they are.
    None,
}

/// The options of [`DTensor::cross_entropy_with`], which start as PyTorch's defaults.
#[derive(Clone, Debug)]
#[must_use]
pub struct CrossEntropy {
    reduction: LossReduction,
    ignore_index: i64,
    smoothing: f64,
    weights: Option<DTensor>,
}

impl Default for CrossEntropy {
    fn default() -> Self {
        Self { reduction: LossReduction::Mean, ignore_index: -100, smoothing: 0.0, weights: None }
    }
}

impl CrossEntropy {
    /// The mean, ignoring targets of -100.
    pub fn new() -> Self {
        Self::default()
    }

    /// What becomes of the rows' losses.
    pub fn reduction(self, reduction: LossReduction) -> Self {
        Self { reduction, ..self }
    }

    /// Rows with this target have no loss.
    pub fn ignore_index(self, ignore_index: i64) -> Self {
        Self { ignore_index, ..self }
    }

    /// Spreads this share of each target evenly over all classes.
    pub fn label_smoothing(self, smoothing: f64) -> Self {
        Self { smoothing, ..self }
    }

    /// A weight for each class.
    pub fn weights(self, weights: &DTensor) -> Self {
        Self { weights: Some(weights.clone()), ..self }
    }
}

impl DTensor {
    /// The mean cross entropy of logits `[..., classes]` against integer targets `[...]`. The loss
    /// of half-precision logits is f32.
    #[track_caller]
    pub fn cross_entropy(&self, targets: &DTensor) -> Result<DTensor> {
        let _call = Call::enter("cross_entropy");
        self.cross_entropy_with(targets, &CrossEntropy::new())
    }

    /// [`cross_entropy`](Self::cross_entropy) with options.
    #[track_caller]
    pub fn cross_entropy_with(&self, targets: &DTensor, options: &CrossEntropy) -> Result<DTensor> {
        let _call = Call::enter("cross_entropy");
        let (smoothing, last) = (options.smoothing, self.dim(-1)?);
        ensure!(
            (0.0..=1.0).contains(&smoothing),
            "label smoothing must be from 0 to 1, not {smoothing}"
        );
        ensure!(
            targets.shape() == &self.shape()[..last]
                && self.dtype().is_float()
                && !targets.dtype().is_float(),
            "cross entropy needs float logits and one integer target a row, not {} and {}",
            self.summary(),
            targets.summary()
        );
        let operands = ROWS.align("cross_entropy", &[self, &targets.to_dtype(DType::I64)?])?;
        let (logits, targets) = (&operands.inputs()[0], &operands.inputs()[1]);
        let ignored = targets.eq(options.ignore_index)?;
        let (losses, shares) = match &options.weights {
            None => (logits.row_losses(targets, &ignored, options)?, ignored.eq(false)?),
            Some(weights) => logits.weighted_losses(targets, &ignored, weights, options)?,
        };
        match options.reduction {
            LossReduction::None => Ok(losses),
            LossReduction::Sum => losses.sum(..),
            LossReduction::Mean => {
                let count = shares.sum(..)?.statistic()?.to_dtype(losses.dtype())?;
                losses.sum(..)?.mul(count.reciprocal()?)
            }
        }
    }

    /// The losses, and each row's share in their mean.
    fn weighted_losses(
        &self,
        targets: &DTensor,
        ignored: &DTensor,
        weights: &DTensor,
        options: &CrossEntropy,
    ) -> Result<(DTensor, DTensor)> {
        let (classes, smoothing) = (self.size(-1)?, options.smoothing);
        ensure!(
            weights.shape() == [classes],
            "{} needs one weight a class, not {}",
            self.summary(),
            weights.summary()
        );
        let shares = targets.masked_fill(ignored, 0)?.embedding(&weights.unsqueeze(1)?)?;
        let shares = shares.squeeze(-1)?.statistic()?.masked_fill(ignored, 0)?;
        let sharp = options.clone().label_smoothing(0.0);
        let mut losses = self.row_losses(targets, ignored, &sharp)?.mul(&shares)?;
        if smoothing > 0.0 {
            let spread = self
                .to_accumulator()?
                .log_softmax(-1)?
                .mul(weights)?
                .sum(-1)?
                .masked_fill(ignored, 0)?;
            losses = losses.mul(1.0 - smoothing)?.sub(spread.mul(smoothing / classes as f64)?)?;
        }
        Ok((losses, shares))
    }

    /// The fused primitive, for aligned inputs.
    fn row_losses(
        &self,
        targets: &DTensor,
        ignored: &DTensor,
        options: &CrossEntropy,
    ) -> Result<DTensor> {
        let (last, wide) = (self.ndim() - 1, self.dtype().accumulator());
        let (classes, piece) = (self.shape()[last], rows(self.local_tensor())?);
        let (on_target, everywhere) = (1.0 - options.smoothing, options.smoothing / classes as f64);
        let here = targets.located_in(self.layout(), last, Some(options.ignore_index))?;
        let count = here.numel();

        // A row's loss is its logsumexp less its credit, to which each rank adds its own classes.
        let credit = piece.gather(1, &here.reshape(&[count, 1])?)?.to_dtype(wide)?;
        let mut credit = credit.binary_scalar(Binary::Mul, on_target.into())?;
        if everywhere > 0.0 {
            let spread = piece
                .reduce(Reduction::Sum, &[1], wide)?
                .binary_scalar(Binary::Mul, everywhere.into())?;
            credit = credit.binary(Binary::Add, &spread)?;
        }
        let shape: Shape = here.shape().iter().copied().chain([2]).collect();
        let summary = Tensor::cat(&[&piece.logsumexp()?, &credit], 1)?.reshape(&shape)?;
        let both = self.combine_summaries(last, summary, |all| {
            let [lses, credits] = [0, 1].map(|at| all.narrow(2, at, 1)?.reshape(&all.shape()[..2]));
            Tensor::cat(&[&lses?.logsumexp()?, &credits?.reduce(Reduction::Sum, &[1], wide)?], 1)
        })?;
        let [lse, credit] = [0, 1].map(|at| both.narrow(last, at, 1)?.reshape(here.shape()));
        let (lse, credit) = (lse?, credit?);

        let per_row = |piece: Tensor| DTensor::new(piece, targets.layout().clone());
        let losses = per_row(lse.binary(Binary::Sub, &credit)?).masked_fill(ignored, 0)?;
        let losses = losses
            .made_by("cross_entropy", &[self, targets])
            .depending_on(options.smoothing.to_bits());
        let saved = [self, &per_row(lse), &per_row(here), ignored];
        Ok(losses.with_gradient(&[self], saved, move |_, [logits, lse, here, ignored], g| {
            let column = |x: &DTensor| x.local_tensor().reshape(&[count, 1]);
            let (piece, here) = (logits.local_tensor(), here.local_tensor().reshape(&[count])?);
            let (lse, scale) = (column(lse)?, column(&g.masked_fill(ignored, 0)?)?);
            let gradient = fused::cross_entropy_grad(
                &rows(piece)?,
                &lse,
                &here,
                &scale,
                on_target,
                everywhere,
            )?;
            Ok(DTensor::new(gradient.reshape(piece.shape())?, logits.layout().clone()))
        }))
    }
}
