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

/// A mean loss before the division, so that those of micro-batches can be added up.
#[derive(Clone, Debug)]
pub struct LossTerms {
    /// The sum of the rows' losses.
    pub sum: DTensor,
    /// What it is to be divided by, such as the number of targets. It must not depend on weights.
    pub count: DTensor,
}

impl LossTerms {
    /// The sum over the count.
    #[track_caller]
    pub fn mean(&self) -> Result<DTensor> {
        let _call = Call::enter("LossTerms::mean");
        let (dtype, sum) = (self.sum.dtype(), self.sum.to_accumulator()?);
        sum.mul(self.count.statistic()?.to_dtype(sum.dtype())?.reciprocal()?)?.to_dtype(dtype)
    }
}

impl CrossEntropy {
    /// What the sum of the losses of `targets` is divided by in their mean.
    #[track_caller]
    pub fn count(&self, targets: &DTensor) -> Result<DTensor> {
        let (_call, targets) = (Call::enter("CrossEntropy::count"), targets.to_dtype(DType::I64)?);
        let ignored = targets.eq(self.ignore_index)?;
        let weighted = |weights| shares(&targets, &ignored, weights);
        self.weights.as_ref().map_or_else(|| ignored.eq(false), weighted)?.sum(..)
    }
}

/// The weight of each target's class.
fn shares(targets: &DTensor, ignored: &DTensor, weights: &DTensor) -> Result<DTensor> {
    let shares = targets.masked_fill(ignored, 0)?.embedding(&weights.unsqueeze(1)?)?;
    shares.squeeze(-1)?.statistic()?.masked_fill(ignored, 0)
}

impl DTensor {
    /// The terms of the mean [`cross_entropy_with`](Self::cross_entropy_with), for micro-batches.
    #[track_caller]
    pub fn cross_entropy_terms(
        &self,
        targets: &DTensor,
        options: &CrossEntropy,
    ) -> Result<LossTerms> {
        let _call = Call::enter("cross_entropy_terms");
        let sum =
            self.cross_entropy_with(targets, &options.clone().reduction(LossReduction::Sum))?;
        Ok(LossTerms { sum, count: options.count(targets)? })
    }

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
        options.check(self, targets)?;
        let operands = ROWS.align("cross_entropy", &[self, &targets.to_dtype(DType::I64)?])?;
        options.loss(&operands.inputs()[0], &operands.inputs()[1])
    }
}

/// Logits, whether they are held or made when they are needed.
pub(super) trait Logits {
    /// A tensor of their shape, dtype, layout and origin.
    fn form(&self) -> &DTensor;

    /// For each row, its logsumexp less its `credit`.
    fn row_losses(&self, targets: &Targets, credit: Credit) -> Result<DTensor>;

    /// For each row, the sum of its log-probabilities times the `weights` of their classes.
    fn weighted_log_softmax(&self, targets: &Targets, weights: &DTensor) -> Result<DTensor>;
}

/// Targets that are cut as the rows of their logits are.
pub(super) struct Targets {
    pub ids: DTensor,
    pub ignored: DTensor,
    /// Where each lies among this rank's classes, or -1.
    pub here: DTensor,
}

/// The shares of the target's logit, and of every logit, by which a row's loss is less than its
/// logsumexp. Any part of a row gives its own part of the credit.
#[derive(Clone, Copy)]
pub(super) struct Credit {
    pub on_target: f64,
    pub everywhere: f64,
}

impl CrossEntropy {
    /// Refuses targets that don't go with logits like `form`.
    pub(super) fn check(&self, form: &DTensor, targets: &DTensor) -> Result<()> {
        let (smoothing, last) = (self.smoothing, form.dim(-1)?);
        ensure!(
            (0.0..=1.0).contains(&smoothing),
            "label smoothing must be from 0 to 1, not {smoothing}"
        );
        ensure!(
            targets.shape() == &form.shape()[..last]
                && form.dtype().is_float()
                && !targets.dtype().is_float(),
            "cross entropy needs float logits and one integer target a row, not {} and {}",
            form.summary(),
            targets.summary()
        );
        Ok(())
    }

    /// The loss, for `I64` targets that are cut as the rows are.
    pub(super) fn loss(&self, logits: &impl Logits, ids: &DTensor) -> Result<DTensor> {
        let (form, last) = (logits.form(), ids.ndim());
        let here = ids.located_in(form.layout(), last, Some(self.ignore_index))?;
        let here = DTensor::new(here, ids.layout().clone());
        let targets = Targets { ids: ids.clone(), ignored: ids.eq(self.ignore_index)?, here };
        let (losses, shares) = match &self.weights {
            None => {
                let everywhere = self.smoothing / form.shape()[last] as f64;
                let credit = Credit { on_target: 1.0 - self.smoothing, everywhere };
                (logits.row_losses(&targets, credit)?, targets.ignored.eq(false)?)
            }
            Some(weights) => self.weighted_losses(logits, &targets, weights)?,
        };
        match self.reduction {
            LossReduction::None => Ok(losses),
            LossReduction::Sum => losses.sum(..),
            LossReduction::Mean => {
                LossTerms { count: shares.sum(..)?, sum: losses.sum(..)? }.mean()
            }
        }
    }

    /// The losses, and each row's share in their mean.
    fn weighted_losses(
        &self,
        logits: &impl Logits,
        targets: &Targets,
        weights: &DTensor,
    ) -> Result<(DTensor, DTensor)> {
        let (classes, smoothing) = (logits.form().size(-1)?, self.smoothing);
        let Targets { ids, ignored, .. } = targets;
        ensure!(
            weights.shape() == [classes],
            "{} needs one weight a class, not {}",
            logits.form().summary(),
            weights.summary()
        );
        let shares = shares(ids, ignored, weights)?;
        let sharp = Credit { on_target: 1.0, everywhere: 0.0 };
        let mut losses = logits.row_losses(targets, sharp)?.mul(&shares)?;
        if smoothing > 0.0 {
            let spread = logits.weighted_log_softmax(targets, weights)?.masked_fill(ignored, 0)?;
            losses = losses.mul(1.0 - smoothing)?.sub(spread.mul(smoothing / classes as f64)?)?;
        }
        Ok((losses, shares))
    }
}

impl Credit {
    /// The logsumexp and the credit, `[rows, 2]`, of logits `[rows, classes]` with targets `here`.
    pub fn summary(self, logits: &Tensor, here: &Tensor) -> Result<Tensor> {
        let wide = logits.dtype().accumulator();
        let credit = logits.gather(1, &here.reshape(&[here.numel(), 1])?)?.to_dtype(wide)?;
        let mut credit = credit.binary_scalar(Binary::Mul, self.on_target.into())?;
        if self.everywhere > 0.0 {
            let spread = logits
                .reduce(Reduction::Sum, &[1], wide)?
                .binary_scalar(Binary::Mul, self.everywhere.into())?;
            credit = credit.binary(Binary::Add, &spread)?;
        }
        Tensor::cat(&[&logits.logsumexp()?, &credit], 1)
    }

    /// The gradient of such logits, given each row's whole logsumexp and its loss's gradient.
    pub fn gradient(self, logits: &Tensor, [here, lse, scale]: [&Tensor; 3]) -> Result<Tensor> {
        let count = here.numel();
        let (lse, scale) = (lse.reshape(&[count, 1])?, scale.reshape(&[count, 1])?);
        let here = here.reshape(&[count])?;
        fused::cross_entropy_grad(logits, &lse, &here, &scale, self.on_target, self.everywhere)
    }
}

/// The summary of whole rows, from those of their parts, `[rows, parts, 2]`.
pub(super) fn merged(parts: Tensor) -> Result<Tensor> {
    let [lses, credits] = [0, 1].map(|at| parts.narrow(2, at, 1)?.reshape(&parts.shape()[..2]));
    let credit = credits?.reduce(Reduction::Sum, &[1], parts.dtype())?;
    Tensor::cat(&[&lses?.logsumexp()?, &credit], 1)
}

impl Targets {
    /// Each row's loss and its logsumexp, from this rank's `summary` of logits like `form`.
    pub fn losses(&self, form: &DTensor, summary: &Tensor, of: Credit) -> Result<[DTensor; 2]> {
        let (rows, last) = (self.here.local_tensor().shape(), self.ids.ndim());
        let shape: Shape = rows.iter().copied().chain([2]).collect();
        let both = form.combine_summaries(last, summary.reshape(&shape)?, merged)?;
        let [lse, credit] = [0, 1].map(|at| both.narrow(last, at, 1)?.reshape(rows));
        let (lse, credit) = (lse?, credit?);
        let per_row = |piece: Tensor| DTensor::new(piece, self.ids.layout().clone());
        let losses = per_row(lse.binary(Binary::Sub, &credit)?).masked_fill(&self.ignored, 0)?;
        let losses = losses.made_by("cross_entropy", &[form, &self.ids]);
        Ok([losses.depending_on(of.on_target.to_bits()), per_row(lse)])
    }
}

impl Logits for DTensor {
    fn form(&self) -> &DTensor {
        self
    }

    fn row_losses(&self, targets: &Targets, credit: Credit) -> Result<DTensor> {
        let summary = credit.summary(&rows(self.local_tensor())?, targets.here.local_tensor())?;
        let [losses, lse] = targets.losses(self, &summary, credit)?;
        let saved = [self, &lse, &targets.here, &targets.ignored];
        Ok(losses.with_gradient(&[self], saved, move |_, [logits, lse, here, ignored], g| {
            let (piece, scale) = (logits.local_tensor(), g.masked_fill(ignored, 0)?);
            let of_rows = [here, lse, &scale].map(DTensor::local_tensor);
            let gradient = credit.gradient(&rows(piece)?, of_rows)?;
            Ok(DTensor::new(gradient.reshape(piece.shape())?, logits.layout().clone()))
        }))
    }

    fn weighted_log_softmax(&self, _: &Targets, weights: &DTensor) -> Result<DTensor> {
        self.to_accumulator()?.log_softmax(-1)?.mul(weights)?.sum(-1)
    }
}
