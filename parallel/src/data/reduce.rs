//! Carries out the sums that gradients have pending on the data-parallel axes.
//!
//! A unit's gradients are scattered to the cuts of the stored weights, and then summed over the
//! axes that replicate those. Each stage runs while backward works on the next unit. What is
//! pending on other axes is left to the optimizer, which reduces it for all units at once.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use itertools::Itertools;
use shardwise_dtensor::seam::{Gradient, State, after_backward, computed, origin_of, uses};
use shardwise_dtensor::{DTensor, Layout, Placement, Redistribute, Redistributing};
use shardwise_tensor::context::{self, CAUSE, Cause, NARROW};
use shardwise_tensor::{DType, Result, ensure};

use super::member::{Member, subject};
use super::order::Order;
use super::unit::Unit;
use crate::lock;
use crate::param::as_terms;

/// What the units of one call to `replicate` or `fully_shard` share.
pub(super) struct Reducer {
    /// The axes that cut the batch.
    pub axes: Vec<String>,
    pub order: Mutex<Order>,
    dtype: Option<DType>,
    units: OnceLock<Vec<Weak<Unit>>>,
    pauses: AtomicUsize,
    unfinished: AtomicBool,
    /// The running backward call owns its stages, so those of one that fails go with it.
    stages: Mutex<Weak<Stages>>,
}

type Stages = Mutex<Vec<Stage>>;

/// A collective under way for the gradients of some members of a unit.
struct Stage {
    unit: Arc<Unit>,
    members: Vec<usize>,
    handle: Redistributing,
}

/// Provided while a backward call runs that is not a step's last, it holds back the reductions of
/// replicated units.
pub(crate) struct HeldBack {
    /// Whether those of sharded units wait too, whose gradients are whole meanwhile.
    pub even_shards: bool,
}

/// Holds reductions back while it lives.
pub(super) struct Paused<'a>(&'a Reducer);

impl Drop for Paused<'_> {
    fn drop(&mut self) {
        self.0.pauses.fetch_sub(1, Relaxed);
    }
}

impl State for Reducer {
    fn settings(&self) -> Option<u64> {
        self.has_finished().then(|| (self.pauses.load(Relaxed) > 0).into())
    }
}

impl Reducer {
    pub fn new(axes: Vec<String>, dtype: Option<DType>) -> Result<Self> {
        if let Some(dtype) = dtype {
            ensure!(dtype.is_float(), "the reduce dtype must be a float, not {dtype}");
        }
        Ok(Self {
            axes,
            order: Mutex::default(),
            dtype,
            units: OnceLock::new(),
            pauses: AtomicUsize::new(0),
            unfinished: AtomicBool::new(false),
            stages: Mutex::default(),
        })
    }

    /// One with the same options, and no units yet.
    pub fn like(&self) -> Result<Self> {
        Self::new(self.axes.clone(), self.dtype)
    }

    pub fn units(&self) -> impl Iterator<Item = Arc<Unit>> {
        self.units.get().into_iter().flatten().filter_map(Weak::upgrade)
    }

    pub fn adopt(&self, units: Vec<Weak<Unit>>) {
        *lock(&self.order) = Order::new(units.len());
        self.units.get_or_init(|| units);
    }

    pub fn unit(&self, index: Option<usize>) -> Option<Arc<Unit>> {
        self.units.get()?[index?].upgrade()
    }

    /// The dtype in which the gradients of a weight that is stored as `stored` are summed.
    pub fn dtype(&self, stored: DType) -> DType {
        self.dtype.unwrap_or(stored.accumulator())
    }

    pub fn pause(self: &Arc<Self>) -> Paused<'_> {
        uses(self);
        self.pauses.fetch_add(1, Relaxed);
        Paused(self)
    }

    pub fn has_finished(&self) -> bool {
        !self.unfinished.load(Relaxed)
    }

    /// Notes that backward has come to the module, and has it end by waiting for the reductions.
    pub fn begin(self: &Arc<Self>) -> Result<()> {
        self.stages().map(drop)
    }

    /// Takes a unit's new gradients, which are cut as its weights were while they were used.
    pub fn receive(self: &Arc<Self>, unit: &Arc<Unit>, new: Vec<Option<DTensor>>) -> Result<()> {
        let stages = self.stages()?;
        let mut stages = lock(&stages);
        self.advance(&mut stages)?;
        stages.extend(self.reduce(unit, new)?);
        Ok(())
    }

    fn stages(self: &Arc<Self>) -> Result<Arc<Stages>> {
        uses(self);
        if let Some(stages) = lock(&self.stages).upgrade() {
            return Ok(stages);
        }
        let stages = Arc::<Stages>::default();
        *lock(&self.stages) = Arc::downgrade(&stages);
        self.unfinished.store(true, Relaxed);
        let (reducer, owned) = (self.clone(), stages.clone());
        after_backward(move || reducer.finish(&mut lock(&owned)))?;
        Ok(stages)
    }

    fn finish(&self, stages: &mut Vec<Stage>) -> Result<()> {
        lock(&self.order).end_step();
        for unit in self.units() {
            uses(&unit);
            unit.end_step();
            // This backward may not have come to a unit that earlier ones added to.
            if unit.held_back.load(Relaxed) {
                stages.extend(self.reduce(&unit, vec![None; unit.members.len()])?);
            }
        }
        while !stages.is_empty() {
            self.advance(stages)?;
        }
        self.unfinished.store(false, Relaxed);
        Ok(())
    }

    fn reduce(&self, unit: &Arc<Unit>, new: Vec<Option<DTensor>>) -> Result<Option<Stage>> {
        uses(unit);
        let is_held = |held: Arc<HeldBack>| held.even_shards || !unit.is_sharded();
        let paused = self.pauses.load(Relaxed) > 0 || context::provided().is_some_and(is_held);
        unit.held_back.store(paused, Relaxed);
        let mut moving = Vec::new();
        for (index, (member, new)) in unit.members.iter().zip(new).enumerate() {
            let (total, dtype) = (&member.slot.gradient, self.dtype(member.slot.dtype));
            let mut new = new.map(|new| terms_as(&new, dtype)).transpose()?;
            let is_unreduced = |gradient: &DTensor| self.is_pending(gradient.layout());
            let has_backlog = total.get().as_ref().is_some_and(is_unreduced);
            if let Some(new) = new.take_if(|new| has_backlog || paused && is_unreduced(new)) {
                hold_back(member, &new)?;
            }
            if has_backlog && !paused {
                new = total.replace(None).map(|all| terms_as(&all, dtype)).transpose()?;
            }
            moving.extend(new.map(|new| (index, new)));
        }
        self.launch(unit, moving)
    }

    /// Waits for each stage, and starts the next.
    fn advance(&self, stages: &mut Vec<Stage>) -> Result<()> {
        for Stage { unit, members, handle } in std::mem::take(stages) {
            stages.extend(self.launch(&unit, members.into_iter().zip(handle.wait()?).collect())?);
        }
        Ok(())
    }

    /// Starts the first stage that has anything to do. If none has, the parameters get `moving`.
    fn launch(&self, unit: &Arc<Unit>, moving: Vec<(usize, DTensor)>) -> Result<Option<Stage>> {
        let members = || moving.iter().map(|(index, _)| &unit.members[*index]);
        let gradients = || moving.iter().map(|(_, gradient)| gradient);
        let _labels = (unit.module(), subject(members()), CAUSE.set(Cause::Gradient));
        let _narrow = NARROW.set(self.dtype.is_some_and(|dtype| dtype != dtype.accumulator()));
        for summed in [&[][..], &self.axes] {
            let goal = |(member, gradient): (&Member, &DTensor)| {
                still_pending(&member.slot.layout(), gradient.layout(), summed)
            };
            let goals: Vec<_> = members().zip(gradients()).map(goal).try_collect()?;
            if gradients().map(DTensor::layout).ne(&goals) {
                let moves = gradients().zip(&goals);
                let all = moves.fold(Redistribute::new(), |all, (from, to)| all.with(from, to));
                let members = moving.iter().map(|(index, _)| *index).collect();
                return Ok(Some(Stage { unit: unit.clone(), members, handle: all.start()? }));
            }
        }
        for (Member { slot, .. }, gradient) in members().zip(gradients()) {
            // Only a gradient that is the first can be rounded without loss of later ones.
            let dtype =
                if slot.gradient.get().is_none() { slot.dtype } else { slot.dtype.accumulator() };
            slot.gradient.add(&gradient.to_dtype(dtype)?)?;
        }
        Ok(None)
    }

    fn is_pending(&self, layout: &Layout) -> bool {
        axes_with(layout, Placement::SUM).any(|axis| self.axes.contains(axis))
    }
}

/// Adds `new` to a member's gradient without communication: shards become terms of a whole sum.
fn hold_back(member: &Member, new: &DTensor) -> Result<()> {
    let (total, sum) = (&member.slot.gradient, Gradient::new());
    sum.add(&as_terms(&new.to_dtype(member.slot.dtype.accumulator())?, &member.axes)?)?;
    total.get().iter().try_for_each(|earlier| sum.add(earlier))?;
    total.replace(sum.get());
    Ok(())
}

/// `stored`, with what `gradient` has pending on the axes that neither cut it nor are `summed`.
fn still_pending(stored: &Layout, gradient: &Layout, summed: &[String]) -> Result<Layout> {
    let free = axes_with(stored, Placement::Replicate).collect_vec();
    let kept =
        axes_with(gradient, Placement::SUM).filter(|a| free.contains(a) && !summed.contains(a));
    stored.with(kept.map(|axis| (axis, Placement::SUM)))
}

fn axes_with(layout: &Layout, wanted: Placement) -> impl Iterator<Item = &String> {
    let axes = layout.mesh().names().iter().zip(layout.placements());
    axes.filter(move |(_, placement)| *placement == wanted).map(|(axis, _)| axis)
}

/// `gradient` with each rank's term as `dtype`, in which the terms will then be summed.
fn terms_as(gradient: &DTensor, dtype: DType) -> Result<DTensor> {
    Ok(computed(gradient.local_tensor().to_dtype(dtype)?, gradient.layout(), origin_of(gradient)))
}
