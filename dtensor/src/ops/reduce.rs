//! Reductions. Over a dim that is cut they stay pending or exchange statistics, never the tensor.

use std::ops::RangeFull;

use itertools::Itertools;
use shardwise_tensor::{Call, DType, Reduction, Result, ensure};

use crate::layout::{Shape, resolve_dim};
use crate::rule::{letters, letters_with};
use crate::strict::statistics;
use crate::{DTensor, Rule};

/// The dims that a reduction works on, and drops unless they are wrapped in [`Keep`].
///
/// ```
/// # use shardwise_dtensor::{DTensor, Keep};
/// # use shardwise_mesh::{DeviceMesh, World};
/// # let mesh = DeviceMesh::new(&World::solo(), [("tp", 1)])?;
/// let x = DTensor::ones([2, 3, 4], &mesh, "R")?;
/// assert_eq!(x.sum(-1)?.shape(), [2, 3]);
/// assert_eq!(x.sum(Keep([0, 2]))?.shape(), [1, 3, 1]);
/// assert_eq!(x.sum(..)?.ndim(), 0);
/// # Ok::<(), shardwise_tensor::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Dims {
    /// `None` for all.
    listed: Option<Vec<isize>>,
    keep: bool,
}

/// Keeps the reduced dims, with size 1.
#[derive(Clone, Copy, Debug)]
pub struct Keep<D>(pub D);

impl From<RangeFull> for Dims {
    fn from(_: RangeFull) -> Self {
        Self { listed: None, keep: false }
    }
}

impl From<&[isize]> for Dims {
    fn from(dims: &[isize]) -> Self {
        Self { listed: Some(dims.to_vec()), keep: false }
    }
}

impl<const N: usize> From<[isize; N]> for Dims {
    fn from(dims: [isize; N]) -> Self {
        dims[..].into()
    }
}

impl From<isize> for Dims {
    fn from(dim: isize) -> Self {
        [dim].into()
    }
}

impl<D: Into<Dims>> From<Keep<D>> for Dims {
    fn from(Keep(dims): Keep<D>) -> Self {
        Self { keep: true, ..dims.into() }
    }
}

impl DTensor {
    /// The sum. Integers and bools are summed as i64, and half precision in f32.
    #[track_caller]
    pub fn sum(&self, dims: impl Into<Dims>) -> Result<DTensor> {
        let _call = Call::enter("sum");
        let x = self.to_dtype(if self.dtype().is_float() { self.dtype() } else { DType::I64 })?;
        x.over(dims.into(), DTensor::total)
    }

    /// The mean.
    #[track_caller]
    pub fn mean(&self, dims: impl Into<Dims>) -> Result<DTensor> {
        let _call = Call::enter("mean");
        self.to_float()?.over(dims.into(), DTensor::average)
    }

    /// The unbiased variance.
    #[track_caller]
    pub fn var(&self, dims: impl Into<Dims>) -> Result<DTensor> {
        let _call = Call::enter("var");
        self.to_float()?.implied_reduced()?.over(dims.into(), |x, dims| {
            let centered = x.to_accumulator()?.centered(dims)?;
            centered.mul(&centered)?.total(dims)?.div(x.count(dims).saturating_sub(1))
        })
    }

    /// The largest element, or NaN if there is one. Ties share the gradient.
    #[track_caller]
    pub fn amax(&self, dims: impl Into<Dims>) -> Result<DTensor> {
        let _call = Call::enter("amax");
        self.over(dims.into(), |x, dims| x.extreme(Reduction::Max, dims))
    }

    /// The smallest element, or NaN if there is one. Ties share the gradient.
    #[track_caller]
    pub fn amin(&self, dims: impl Into<Dims>) -> Result<DTensor> {
        let _call = Call::enter("amin");
        self.over(dims.into(), |x, dims| x.extreme(Reduction::Min, dims))
    }

    /// Whether any element is not zero.
    #[track_caller]
    pub fn any(&self, dims: impl Into<Dims>) -> Result<DTensor> {
        let _call = Call::enter("any");
        self.to_dtype(DType::Bool)?.over(dims.into(), |x, dims| Ok(x.fold(Reduction::Max, dims)?.1))
    }

    /// Whether no element is zero.
    #[track_caller]
    pub fn all(&self, dims: impl Into<Dims>) -> Result<DTensor> {
        let _call = Call::enter("all");
        self.to_dtype(DType::Bool)?.over(dims.into(), |x, dims| Ok(x.fold(Reduction::Min, dims)?.1))
    }

    /// The vector norm of order `ord`, which may be 0 or infinite.
    #[track_caller]
    pub fn norm(&self, ord: f64, dims: impl Into<Dims>) -> Result<DTensor> {
        let _call = Call::enter("norm");
        ensure!(!ord.is_nan(), "the order of a norm can't be NaN");
        self.to_float()?.implied_reduced()?.over(dims.into(), |x, dims| match ord {
            f64::INFINITY => x.abs()?.extreme(Reduction::Max, dims),
            f64::NEG_INFINITY => x.abs()?.extreme(Reduction::Min, dims),
            0.0 => x.ne(0)?.to_dtype(DType::I64)?.total(dims)?.statistic(),
            1.0 => x.abs()?.total(dims),
            _ => {
                let x = x.to_accumulator()?;
                let y = x.detach().abs()?.pow(ord)?.total(dims)?.statistic()?.pow(ord.recip())?;
                Ok(y.clone().with_gradient(&[&x], [&x, &y], move |_, [x, y], g| {
                    let slope = x.abs()?.div(y)?.pow(ord - 1.0)?.mul(x.sign()?)?;
                    g.mul(slope.masked_fill(&x.eq(0)?, 0)?)
                }))
            }
        })
    }

    /// `log(sum(exp(x)))`, without overflow.
    #[track_caller]
    pub fn logsumexp(&self, dims: impl Into<Dims>) -> Result<DTensor> {
        let _call = Call::enter("logsumexp");
        self.to_float()?.implied_reduced()?.over(dims.into(), |x, dims| {
            let x = x.to_accumulator()?;
            let top = x.detach().fold(Reduction::Max, dims)?.1.statistic()?;
            let top = top.masked_fill(&top.abs()?.eq(f64::INFINITY)?, 0)?;
            x.sub(&top)?.exp()?.total(dims)?.statistic()?.log()?.add(top)
        })
    }

    /// `exp(x)`, scaled to add up to 1 along `dim`.
    #[track_caller]
    pub fn softmax(&self, dim: isize) -> Result<DTensor> {
        let _call = Call::enter("softmax");
        Ok(self.normalized(self.dim(dim)?, false)?.along(self.dim(dim)?, self))
    }

    /// The logarithm of [`softmax`](Self::softmax).
    #[track_caller]
    pub fn log_softmax(&self, dim: isize) -> Result<DTensor> {
        let _call = Call::enter("log_softmax");
        Ok(self.normalized(self.dim(dim)?, true)?.along(self.dim(dim)?, self))
    }

    /// The running sum along `dim`, which is gathered if it is cut.
    #[track_caller]
    pub fn cumsum(&self, dim: isize) -> Result<DTensor> {
        let _call = Call::enter("cumsum");
        let x = self.to_dtype(if self.dtype().is_float() { self.dtype() } else { DType::I64 })?;
        Ok(x.running_sum(self.dim(dim)?, false)?.along(self.dim(dim)?, self))
    }
}

impl DTensor {
    /// Applies `reduce`, which keeps the dims and may widen the dtype, as `dims` asks.
    fn over(
        &self,
        dims: Dims,
        reduce: impl FnOnce(&DTensor, &[usize]) -> Result<DTensor>,
    ) -> Result<DTensor> {
        let indices: Shape = match &dims.listed {
            None => (0..self.ndim()).collect(),
            Some(listed) => {
                listed.iter().map(|&dim| resolve_dim(dim, self.shape())).try_collect()?
            }
        };
        ensure!(indices.iter().all_unique(), "dims {indices:?} name a dim twice");
        let reduced = reduce(self, &indices)?.to_dtype(self.dtype())?;
        let left = self.shape().iter().enumerate().filter(|(dim, _)| !indices.contains(dim));
        if dims.keep {
            Ok(reduced)
        } else {
            reduced.view(&left.map(|(_, &n)| n).collect::<Shape>())
        }
    }

    /// The reduction primitive: the aligned input, and the result with `dims` kept.
    fn fold(&self, reduction: Reduction, dims: &[usize]) -> Result<(DTensor, DTensor)> {
        let all = letters(self.ndim());
        let kept =
            all.char_indices().map(|(dim, letter)| if dims.contains(&dim) { '_' } else { letter });
        let signature = format!("{all}->{}", kept.collect::<String>());
        let (name, dtype) = match reduction {
            Reduction::Sum => ("sum", self.dtype().accumulator()),
            Reduction::Max => ("amax", self.dtype()),
            _ => ("amin", self.dtype()),
        };
        let rule = Rule::new(&signature).reduces_with(reduction).linear_in_each(&[0]);
        let operands = rule.align(name, &[self])?;
        let y =
            operands.output(operands.piece(0).reduce(reduction, dims, dtype)?)?.depending_on(dims);
        Ok((operands.inputs()[0].clone(), y))
    }

    /// The sum with `dims` kept, in the accumulator's dtype.
    pub(super) fn total(&self, dims: &[usize]) -> Result<DTensor> {
        let (x, y) = self.fold(Reduction::Sum, dims)?;
        let layout = x.layout().reduced();
        Ok(y.with_gradient(&[&x], [], move |_, [], g| {
            Ok(DTensor::new(g.local_tensor().expand(&layout.piece_shape())?, layout.clone()))
        }))
    }

    pub(super) fn average(&self, dims: &[usize]) -> Result<DTensor> {
        self.total(dims)?.div(self.count(dims))
    }

    pub(super) fn centered(&self, dims: &[usize]) -> Result<DTensor> {
        self.sub(self.average(dims)?.statistic()?)
    }

    fn count(&self, dims: &[usize]) -> usize {
        dims.iter().map(|&dim| self.shape()[dim]).product()
    }

    fn extreme(&self, reduction: Reduction, dims: &[usize]) -> Result<DTensor> {
        ensure!(self.count(dims) > 0, "{} has no {reduction} over dims {dims:?}", self.summary());
        let (x, y) = self.fold(reduction, dims)?;
        let dims = Shape::from(dims);
        Ok(y.clone().with_gradient(&[&x], [&x, &y], move |_, [x, y], g| {
            let winners = x.statistic()?.eq(y.statistic()?)?.to_dtype(g.dtype())?;
            winners.mul(g.div(winners.total(&dims)?.statistic()?)?)
        }))
    }

    fn normalized(&self, dim: usize, log: bool) -> Result<DTensor> {
        let x = self.to_float()?.implied_reduced()?;
        let y = if x.layout().dims()[dim].is_whole() {
            let last = x.ndim() - 1;
            let piece =
                x.local_tensor().transpose(dim, last)?.softmax(log)?.transpose(dim, last)?;
            DTensor::new(piece, x.layout().clone())
                .made_by(if log { "log_softmax" } else { "softmax" }, &[&x])
        } else {
            let wide = x.detach().to_accumulator()?;
            let shifted = wide.sub(wide.fold(Reduction::Max, &[dim])?.1.statistic()?)?;
            let exp = shifted.exp()?;
            let total = exp.total(&[dim])?.statistic()?;
            if log { shifted.sub(total.log()?)? } else { exp.div(total)? }.to_dtype(x.dtype())?
        };
        Ok(y.clone().with_gradient(&[&x], [&y], move |_, [y], g| {
            let total = |x: &DTensor| x.total(&[dim])?.statistic();
            if log { g.sub(y.exp()?.mul(total(g)?)?) } else { y.mul(g.sub(total(&g.mul(y)?)?)?) }
        }))
    }

    fn running_sum(&self, dim: usize, reverse: bool) -> Result<DTensor> {
        let dims = letters_with(self.ndim(), dim, 'z');
        let signature = format!("{dims}->{dims}");
        let operands =
            Rule::new(&signature).whole("z").linear_in_each(&[0]).align("cumsum", &[self])?;
        let y = operands.output(operands.piece(0).cumsum(dim, reverse)?)?;
        Ok(y.with_gradient(&[self], [], move |_, [], g| g.running_sum(dim, !reverse)))
    }

    /// Undoes broadcasting from `shape`.
    pub(super) fn sum_to(&self, shape: &[usize]) -> Result<DTensor> {
        if self.shape() == shape {
            return Ok(self.unchanged());
        }
        let added = self.ndim() - shape.len();
        let spread =
            (0..self.ndim()).filter(|&dim| dim < added || shape[dim - added] != self.shape()[dim]);
        self.total(&spread.collect::<Shape>())?.view(shape)
    }

    /// Carries out the pending reduction of a statistic.
    pub(super) fn statistic(&self) -> Result<DTensor> {
        statistics(|| self.implied_reduced())
    }
}
