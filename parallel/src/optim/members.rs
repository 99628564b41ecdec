//! An optimizer's parameters, with their groups and state: all of a step but the formula.

use std::collections::HashMap;

use itertools::Itertools;
use shardwise_dtensor::DTensor;
use shardwise_tensor::{Result, Tensor, ensure, usage};

use super::{OptimizerState, reduce_gradients};
use crate::Param;

/// The f32 value of a half-precision parameter, in which updates too small for it add up.
const MASTER: &str = "master";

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

#[derive(Debug)]
pub(super) struct Members {
    list: Vec<Member>,
    /// Positions in `list`, by the address of each parameter's slot.
    positions: HashMap<usize, usize>,
    pub lr: f64,
    pub weight_decay: f64,
}

#[derive(Debug)]
struct Member {
    param: Param,
    options: Options,
    state: OptimizerState,
    /// The parameter's revision that the master value stands for. After a change from elsewhere,
    /// the master would undo that change.
    revision: u64,
}

/// One rank's part of one parameter's update.
pub(super) struct Update {
    /// In the accumulator dtype, as the state is.
    pub value: Tensor,
    /// A half-precision parameter itself, which is to be the new `value`, rounded.
    pub rounded: Option<Tensor>,
    /// In the parameter's dtype.
    pub gradient: Tensor,
    /// In the order of the names given to [`Members::step`].
    pub state: Vec<Tensor>,
    pub lr: f64,
    pub weight_decay: f64,
    /// Counting from 1.
    pub step: u64,
}

impl Members {
    pub fn new(params: impl IntoIterator<Item = Param>, lr: f64, weight_decay: f64) -> Self {
        let mut members = Self { list: Vec::new(), positions: HashMap::new(), lr, weight_decay };
        members.add(ParamGroup::new(params));
        members
    }

    pub fn add(&mut self, group: ParamGroup) {
        for param in group.params {
            let at = *self.positions.entry(address(&param)).or_insert(self.list.len());
            if at == self.list.len() {
                let (options, state) = Default::default();
                self.list.push(Member { param, options, state, revision: 0 });
            }
            let options = &mut self.list[at].options;
            options.lr_scale = group.options.lr_scale.or(options.lr_scale);
            options.weight_decay = group.options.weight_decay.or(options.weight_decay);
        }
    }

    pub fn parameters(&self) -> Vec<Param> {
        self.list.iter().map(|member| member.param.clone()).collect()
    }

    /// Runs `formula` on all parameters that have a gradient. The state `names` start as zeros.
    pub fn step(
        &mut self,
        names: &[&'static str],
        formula: impl FnOnce(&mut [Update]) -> Result<()>,
    ) -> Result<()> {
        ensure!(!self.list.is_empty(), "the optimizer has no parameters");
        let rates = self.list.iter().map(|Member { options, .. }| {
            let lr = self.lr * options.lr_scale.unwrap_or(1.0);
            let decay = options.weight_decay.unwrap_or(self.weight_decay);
            check_rate("the learning rate", lr)?;
            check_rate("the weight decay", decay).map(|()| (lr, decay))
        });
        let rates: Vec<_> = rates.try_collect()?;
        reduce_gradients(&self.parameters())?;
        let (mut members, mut updates) = (Vec::new(), Vec::new());
        let lent = self.list.iter_mut().zip(rates).try_for_each(|(member, rates)| {
            if let Some(gradient) = member.param.gradient().get()
                && !member.param.is_frozen()
            {
                let update = member.lend(gradient.local_tensor(), rates, names);
                updates.push(update.map_err(|error| error.about(member.param.name()))?);
                members.push(member);
            }
            Ok(())
        });
        // Whatever fails, each parameter gets its tensors back.
        let mut outcome = lent.and_then(|()| formula(&mut updates));
        let stepped = outcome.is_ok();
        for (member, update) in members.into_iter().zip(updates) {
            member.state.steps += u64::from(stepped);
            outcome = outcome.and(member.take_back(update, names));
        }
        outcome
    }

    pub fn state(&self, param: &Param) -> Result<OptimizerState> {
        let member = &self.list[self.position(param)?];
        let mut state = member.state.clone();
        if let Some(master) = state.tensors.get_mut(MASTER)
            && member.revision != param.revision()
        {
            *master = widened(param)?;
        }
        Ok(state)
    }

    pub fn set_state(&mut self, param: &Param, state: OptimizerState) -> Result<()> {
        let (at, dtype) = (self.position(param)?, param.dtype().accumulator());
        for (name, tensor) in &state.tensors {
            ensure!(
                tensor.shape() == param.shape() && tensor.dtype() == dtype,
                "{name} of {param:?} must be {dtype}{:?}, not {tensor:?}",
                param.shape()
            );
        }
        (self.list[at].state, self.list[at].revision) = (state, param.revision());
        Ok(())
    }

    fn position(&self, param: &Param) -> Result<usize> {
        let found = self.positions.get(&address(param)).copied();
        found.ok_or_else(|| usage!("{param:?} is not one of the optimizer's parameters"))
    }
}

impl Member {
    /// Takes the value and the state out of their `DTensor`s, so that each piece has one owner.
    fn lend(
        &mut self,
        gradient: &Tensor,
        (lr, weight_decay): (f64, f64),
        names: &[&'static str],
    ) -> Result<Update> {
        let (param, kept) = (&self.param, &mut self.state.tensors);
        let (layout, wide) = (param.layout().reduced(), param.dtype().accumulator());
        if self.revision != param.revision() {
            kept.remove(MASTER);
        }
        let piece = |name| {
            let tensor = match kept.get(name) {
                Some(tensor) => tensor.to_layout(&layout)?,
                None if name == MASTER => widened(param)?,
                None => DTensor::full_in(&layout, 0.0, wide)?,
            };
            Ok(tensor.local_tensor().clone())
        };
        let mut state: Vec<_> = with_master(names, param).into_iter().map(piece).try_collect()?;
        let stored = param.lend()?.local_tensor().clone();
        kept.retain(|name, _| *name != MASTER && !names.contains(name));
        let (value, rounded) = match state.split_off(names.len()).pop() {
            Some(master) => (master, Some(stored)),
            None => (stored, None),
        };
        let (gradient, step) = (gradient.clone(), self.state.steps + 1);
        Ok(Update { value, rounded, gradient, state, lr, weight_decay, step })
    }

    fn take_back(&mut self, update: Update, names: &[&'static str]) -> Result<()> {
        let (Update { value, rounded, state, .. }, layout) = (update, self.param.layout());
        let whole = |piece: Tensor| DTensor::from_pieces(&layout, piece.dtype(), |_| Ok(piece));
        let (stored, master) = match rounded {
            Some(rounded) => (rounded, Some((MASTER, value))),
            None => (value, None),
        };
        self.param.set_value(&whole(stored)?)?;
        self.revision = self.param.revision();
        for (name, piece) in names.iter().copied().zip(state).chain(master) {
            self.state.tensors.insert(name, whole(piece)?);
        }
        Ok(())
    }
}

/// `names`, and last the master value if `param` needs one.
pub(super) fn with_master(names: &[&'static str], param: &Param) -> Vec<&'static str> {
    let is_half = param.dtype() != param.dtype().accumulator();
    names.iter().copied().chain(is_half.then_some(MASTER)).collect()
}

pub(super) fn check_rate(what: &str, value: f64) -> Result<()> {
    ensure!(value.is_finite() && value >= 0.0, "{what} must be a number from 0 up, not {value}");
    Ok(())
}

fn widened(param: &Param) -> Result<DTensor> {
    param.value()?.to_dtype(param.dtype().accumulator())
}

fn address(param: &Param) -> usize {
    param.id().addr()
}
