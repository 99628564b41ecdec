//! An optimizer's parameters, with their groups and state: all of a step but the formula.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use itertools::Itertools;
use shardwise_dtensor::no_grad;
use shardwise_dtensor::seam::{named, with_claim};
use shardwise_mesh::DeviceMesh;
use shardwise_tensor::context::{self, UNCOUNTED};
use shardwise_tensor::{DType, Device, Result, Tensor, ensure, usage};

use super::batch::{Batch, Entry};
use super::counts::{Counts, Row};
use super::formula::{Declared, Formula};
use super::gradients::{Trained, reduce_gradients, trained, unless_infinite};
use super::member::{self, Member, Tensors};
use super::rate::Rate;
use crate::Param;

/// Parameters that an optimizer treats differently from the rest.
///
/// ```
/// # use shardwise_mesh::{DeviceMesh, World};
/// # use shardwise_parallel::{AdamW, Linear, Module, ParamGroup, Weights};
/// # let mesh = DeviceMesh::new(&World::solo(), [("tp", 1)])?;
/// # let model = Linear::new(Weights::random(&mesh, 0), 4, 4)?;
/// let vectors = model.parameters().into_iter().filter(|param| param.shape().len() < 2);
/// let optimizer =
///     AdamW::new(model.parameters(), 1e-3).group(ParamGroup::new(vectors).weight_decay(0.0));
/// # Ok::<(), shardwise_tensor::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct ParamGroup {
    params: Vec<Param>,
    options: Options,
}

#[derive(Clone, Copy, Debug, Default)]
struct Options {
    lr_scale: Option<f64>,
    weight_decay: Option<f64>,
}

impl ParamGroup {
    /// These parameters, whether or not the optimizer has them already. For one that is in several
    /// groups, the last group that sets an option decides it.
    pub fn new(params: impl IntoIterator<Item = Param>) -> Self {
        Self { params: params.into_iter().collect(), options: Options::default() }
    }

    /// Their learning rate is `scale` times the optimizer's, so it follows a schedule too.
    pub fn learning_rate_scale(mut self, scale: f64) -> Self {
        self.options.lr_scale = Some(scale);
        self
    }

    /// Their weight decay, instead of the optimizer's.
    pub fn weight_decay(mut self, weight_decay: f64) -> Self {
        self.options.weight_decay = Some(weight_decay);
        self
    }
}

/// What an [`Optimizer`](super::Optimizer) keeps for one parameter.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct OptimizerState {
    /// How many times the parameter has been updated.
    pub steps: u64,
    /// The state that the formula declares, and for a half-precision parameter `master`. There is
    /// none before the first update.
    pub tensors: Tensors,
}

/// The part that all optimizers share.
#[derive(Debug)]
pub struct Members {
    list: Vec<Member>,
    /// Positions in `list`, by the address of each parameter's slot.
    positions: HashMap<usize, usize>,
    counts: Counts,
    pub(super) rate: Rate,
    pub(super) weight_decay: f64,
    /// A number that no other optimizer has, nor this one with other options.
    pub(super) identity: u64,
}

impl Members {
    pub(super) fn new(params: impl IntoIterator<Item = Param>, lr: f64) -> Self {
        let (list, positions, counts) = Default::default();
        let mut members =
            Self { list, positions, counts, rate: Rate::new(lr), weight_decay: 0.0, identity: 0 };
        members.add(ParamGroup::new(params));
        members
    }

    /// Notes that an option has changed.
    pub(super) fn renew(&mut self) {
        static MADE: AtomicU64 = AtomicU64::new(0);
        self.identity = MADE.fetch_add(1, Relaxed);
    }

    pub(super) fn add(&mut self, group: ParamGroup) {
        self.renew();
        for param in group.params {
            let at = *self.positions.entry(param.id().addr()).or_insert(self.list.len());
            if at == self.list.len() {
                self.list.push(Member::new(param));
            }
            let member = &mut self.list[at];
            member.lr_scale = group.options.lr_scale.or(member.lr_scale);
            member.weight_decay = group.options.weight_decay.or(member.weight_decay);
        }
    }

    pub(super) fn parameters(&self) -> Vec<Param> {
        self.list.iter().map(|member| member.param.clone()).collect()
    }

    /// Refuses a step that must not be taken.
    pub(super) fn check(&self, formula: &dyn Formula) -> Result<()> {
        ensure!(!self.list.is_empty(), "the optimizer has no parameters");
        formula.check()?;
        for member in &self.list {
            let (Row { scale, weight_decay, .. }, param) = (self.row(member), &member.param);
            check_rate("the learning rate", self.rate.peek() * scale)?;
            check_rate("the weight decay", weight_decay)?;
            ensure!(
                param.is_frozen() || !param.gradient().is_incomplete(),
                "a backward call has failed, so the gradient of {} may be incomplete; call \
                 zero_grad, and take the batch again or skip it",
                param.name()
            );
        }
        Ok(())
    }

    /// Runs `formula` on all parameters that have a gradient, which is multiplied by `factor`. None
    /// is updated if that is NaN, nor one whose gradient was clipped to a norm that is not finite.
    pub(super) fn step(&mut self, formula: &dyn Formula, factor: Option<Tensor>) -> Result<()> {
        let (params, mesh) = (self.parameters(), &self.mesh());
        reduce_gradients(&params)?;
        let mut rows = self.list.iter().map(|member| self.row(member)).collect_vec();
        let is_clipped = factor.is_some();
        let mut factors = Factors::new(factor, mesh.device())?;
        let entry = |Trained { label, param, gradient }| {
            let (row, norm) = (self.position(param)?, param.measured_norm());
            let declared = self.declared(formula, param)?;
            rows[row].factor = norm.as_ref().map_or(Ok(0), |norm| factors.guarded_by(norm))?;
            let (weight_decay, is_measured) =
                (rows[row].weight_decay, is_clipped || norm.is_some());
            // Hosts may differ in the last bits of a schedule's cosine.
            let rates = [self.rate.peek() * rows[row].scale, weight_decay]
                .map(|rate| (rate as f32).to_bits());
            let gradient =
                with_claim(named(gradient, &label), "learning rates or weight decays", || {
                    Ok(rates)
                })?;
            Ok(Entry { row, label, gradient, declared, weight_decay, is_measured })
        };
        let entries = &trained(&params).into_iter().map(entry).collect::<Result<Vec<_>>>()?;

        let numbers = &self.counts.numbers(&rows, &self.rate, &factors.list, mesh)?;
        let mut batch = Batch { members: &mut self.list, entries, numbers, done: 0 };
        let outcome = no_grad(|| formula.update_all(&mut batch));
        let done = entries[..batch.done].iter().map(|entry| entry.row);
        outcome.and(self.counts.advance(numbers, done, mesh))
    }

    /// The tensors that there are for `param` once it has been updated.
    pub(crate) fn declared(&self, formula: &dyn Formula, param: &Param) -> Result<Vec<Declared>> {
        let declared = self.list[self.position(param)?].declare(formula.state(param));
        declared.map_err(|error| error.about(param.name()))
    }

    pub(super) fn state(&self, formula: &dyn Formula, param: &Param) -> Result<OptimizerState> {
        let _subject = context::subject(param.name());
        let (member, steps) = (&self.list[self.position(param)?], self.steps(param)?);
        let declared = self.declared(formula, param)?.into_iter().filter(|_| steps > 0);
        let tensors = declared.map(|state| Ok((state.name, member.current(&state)?)));
        let tensors = tensors.collect::<Result<_>>().map_err(|error| error.about(param.name()))?;
        Ok(OptimizerState { steps, tensors })
    }

    pub(crate) fn steps(&self, param: &Param) -> Result<u64> {
        self.counts.get(self.position(param)?)
    }

    /// Its tensors as they were left, on whatever mesh that was.
    pub(crate) fn kept(&self, param: &Param) -> Result<Tensors> {
        Ok(self.list[self.position(param)?].kept())
    }

    pub(crate) fn set_state(
        &mut self,
        formula: &dyn Formula,
        param: &Param,
        state: OptimizerState,
    ) -> Result<()> {
        for declared in self.declared(formula, param)? {
            let tensor = state.tensors.get(declared.name);
            tensor.into_iter().try_for_each(|tensor| member::check(&declared, tensor))?;
        }
        let row = self.position(param)?;
        self.counts.set(row, state.steps, self.list.len(), &self.mesh())?;
        self.list[row].keep(state.tensors);
        Ok(())
    }

    fn row(&self, member: &Member) -> Row {
        Row {
            scale: member.lr_scale.unwrap_or(1.0),
            weight_decay: member.weight_decay.unwrap_or(self.weight_decay),
            factor: 0,
        }
    }

    /// That of the first parameter, or of its whole pipeline.
    fn mesh(&self) -> DeviceMesh {
        let param = &self.list[0].param;
        param.pipeline_mesh().unwrap_or(param.layout().mesh()).clone()
    }

    fn position(&self, param: &Param) -> Result<usize> {
        let found = self.positions.get(&param.id().addr()).copied();
        found.ok_or_else(|| usage!("{param:?} is not one of the optimizer's parameters"))
    }
}

/// The factors on a step's gradients: first the step's own, then one for each measured norm.
struct Factors {
    list: Vec<Tensor>,
    by_norm: HashMap<*const Tensor, usize>,
}

impl Factors {
    fn new(own: Option<Tensor>, device: Device) -> Result<Self> {
        let _uncounted = UNCOUNTED.set(true);
        let own = own.map_or_else(|| Tensor::full(&[], 1, DType::F64, device), Ok)?;
        Ok(Self { list: vec![own], by_norm: HashMap::new() })
    }

    /// The place of the factor that is the step's own, or NaN if `norm` is not finite.
    fn guarded_by(&mut self, norm: &Arc<Tensor>) -> Result<usize> {
        let at = *self.by_norm.entry(Arc::as_ptr(norm)).or_insert(self.list.len());
        if at == self.list.len() {
            self.list.push(unless_infinite(&self.list[0], &norm.to_dtype(DType::F64)?)?);
        }
        Ok(at)
    }
}

pub(super) fn check_rate(what: &str, value: f64) -> Result<()> {
    ensure!(value.is_finite() && value >= 0.0, "{what} must be a number from 0 up, not {value}");
    Ok(())
}
