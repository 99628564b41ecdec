//! Parameters that communicate as one.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use itertools::Itertools;
use shardwise_dtensor::seam::{Sink, State, from_source, uses};
use shardwise_dtensor::{DTensor, Layout, is_grad_enabled};
use shardwise_tensor::context::{Guard, MODULE};
use shardwise_tensor::seam::program::{self, not_recomputed};
use shardwise_tensor::{DType, Result, ensure, usage};

use super::gather::{Gather, Shards};
use super::member::Member;
use super::reduce::Reducer;
use crate::param::Supplier;
use crate::{Copier, Inner, Level, Module, Param, Scope, Visitor, Wrapper, lock};

/// A bucket of `replicate`, or a unit of `fully_shard`.
pub(super) struct Unit {
    pub(super) members: Vec<Member>,
    /// Whether `no_sync` may have left some of its gradients unreduced.
    pub(super) held_back: AtomicBool,
    index: usize,
    label: Option<Arc<str>>,
    reducer: Arc<Reducer>,
    /// `None` for a bucket.
    gather: Option<Gather>,
    /// How many passes are within its scope.
    running: AtomicUsize,
    /// Where the gradients of the uses since the last backward go. It is made by the first use,
    /// so backward comes to it just when they are all complete.
    sink: Mutex<Option<Sink>>,
}

/// A unit before it is installed.
pub(super) struct Draft<'a> {
    pub members: Vec<(Member, &'a Param)>,
    pub scope: Option<(&'a Scope, Gather)>,
}

impl Unit {
    pub(super) fn install(reducer: Reducer, drafts: Vec<Draft>) -> Arc<Reducer> {
        let reducer = Arc::new(reducer);
        let install = |(index, draft): (usize, Draft)| {
            let (scope, gather) = draft.scope.unzip();
            let unit =
                Self::new(&reducer, index, draft.members, scope.and_then(Scope::label), gather);
            if let Some(scope) = scope {
                scope.add(Arc::new(Gathering(unit.clone())));
            }
            Arc::downgrade(&unit)
        };
        reducer.adopt(drafts.into_iter().enumerate().map(install).collect());
        reducer
    }

    /// The `index`-th unit of `reducer`, which supplies its members from now on.
    fn new(
        reducer: &Arc<Reducer>,
        index: usize,
        members: Vec<(Member, &Param)>,
        label: Option<Arc<str>>,
        gather: Option<Gather>,
    ) -> Arc<Self> {
        let (members, params): (Vec<_>, Vec<_>) = members.into_iter().unzip();
        let unit = Arc::new(Unit {
            members,
            held_back: AtomicBool::new(false),
            index,
            label,
            reducer: reducer.clone(),
            gather,
            running: AtomicUsize::new(0),
            sink: Mutex::default(),
        });
        for (index, param) in params.iter().enumerate() {
            param.supply_by(Supplied { unit: unit.clone(), index });
        }
        unit
    }

    /// Groups the parameters that have been copied as `reducer` has their originals. A copy of part
    /// of a model may have only some units, and some members of each.
    fn copy_all(reducer: &Reducer, copier: &mut Copier) -> Result<()> {
        let (copy, mut units) = (Arc::new(reducer.like()?), Vec::new());
        for unit in reducer.units() {
            let copied = |member: &Member| copier.get::<Param>(Arc::as_ptr(&member.slot));
            let params = unit.members.iter().filter_map(|it| Some((it, copied(it)?))).collect_vec();
            if params.is_empty() {
                continue;
            }
            let members = params.iter().map(|(it, param)| (it.taken_by(param), param)).collect();
            let gather = unit.gather.as_ref().map(|gather| Gather::new(gather.reshards));
            let made = Self::new(&copy, units.len(), members, unit.label.clone(), gather);
            units.push(Arc::downgrade(&copier.once(Arc::as_ptr(&unit), |_| Ok(made))?));
        }
        copy.adopt(units);
        Ok(())
    }

    /// A member's value for a forward pass. Outside the unit's scope it works too, and leaves the
    /// unit gathered.
    fn get(self: &Arc<Self>, index: usize) -> Result<DTensor> {
        uses(self);
        let slot = &self.members[index].slot;
        let track = |value: DTensor| {
            if !slot.is_tracked() {
                return Ok(value);
            }
            let (reducer, gradient, mesh) =
                (self.reducer.clone(), slot.gradient.clone(), value.mesh().clone());
            self.sink()?.track(index, &value, move || {
                gradient.expect_terms(&mesh);
                reducer.begin()
            })
        };
        let Some(gather) = &self.gather else { return track(slot.for_compute()?) };
        let (unit, shards) = (self.clone(), gather.shards(&self.members)?);
        let source = move || Ok(unit.weights(&shards)?[index].clone());
        // Only for what the scope uses does backward start a gather on all ranks.
        track(if self.running.load(Relaxed) > 0 {
            from_source(source)
        } else {
            not_recomputed(source)
        }?)
    }

    /// Before the body of the unit's scope.
    fn enter(self: &Arc<Self>) -> Result<()> {
        self.prefetch()?;
        if let Some(gather) =
            self.gather.as_ref().filter(|_| program::is_recording() && is_grad_enabled())
        {
            // Ranks may differ in which weights they recompute with, so all start the gather here.
            let (unit, shards) = (self.clone(), gather.shards(&self.members)?);
            program::when_recomputed(move || unit.start(&shards));
        }
        // Each pass has its own sink, or whole gradients would wait for the earliest pass.
        lock(&self.sink).take();
        self.sink()?;
        let advice = lock(&self.reducer.order).enter(self.index);
        if let Some(unit) = self.reducer.unit(advice.release) {
            unit.release();
        }
        self.reducer.unit(advice.prefetch).map_or(Ok(()), |unit| unit.prefetch())
    }

    /// After the body of the unit's scope.
    fn exit(self: &Arc<Self>, outputs: &mut [DTensor]) -> Result<()> {
        let Some(gather) = &self.gather else { return Ok(()) };
        self.reshard();
        if !outputs.iter().any(DTensor::is_tracked) {
            // Backward will not come here to free what a replay gathers.
            let unit = self.clone();
            program::when_recomputed(move || {
                unit.reshard();
                Ok(())
            });
            return Ok(());
        }
        let (next, sink) = (lock(&self.reducer.order).leave(self.index), self.sink()?);
        for output in outputs {
            let (unit, shards) = (self.clone(), gather.shards(&self.members)?);
            // Ranks may differ in what the body's backward loads, so all start the gather here.
            *output = sink.reached_from(output).on_backward(move || {
                unit.reducer.begin()?;
                unit.start(&shards)?;
                unit.reducer.unit(next).map_or(Ok(()), |next| next.prefetch())
            });
        }
        Ok(())
    }

    /// Attributes what follows to the unit's module.
    pub(super) fn module(&self) -> Guard<Option<Arc<str>>> {
        MODULE.set(self.label.clone())
    }

    pub(super) fn end_step(&self) {
        lock(&self.sink).take();
        self.release();
    }

    fn sink(self: &Arc<Self>) -> Result<Sink> {
        let mut sink = lock(&self.sink);
        if let Some(sink) = &*sink {
            return Ok(sink.clone());
        }
        let leaves: Vec<_> = self.members.iter().map(|member| self.leaf(member)).try_collect()?;
        let (unit, _module) = (Arc::downgrade(self), self.module());
        let receive = move |gradients| {
            let Some(unit) = unit.upgrade() else { return Ok(()) };
            unit.reshard();
            unit.reducer.receive(&unit, gradients)
        };
        Ok(sink.insert(Sink::new(leaves, receive)).clone())
    }

    /// The layout in which `member` is used, and the dtype in which its gradient is taken.
    fn leaf(&self, member: &Member) -> Result<(Layout, DType)> {
        let (stored, used) = (member.slot.dtype, member.slot.compute_dtype());
        // What will be summed in f32 is asked for in f32, which products give for nothing.
        let is_widened = self.reducer.dtype(stored) == used.accumulator();
        let dtype = if is_widened { used.accumulator() } else { used };
        member.gathered(&member.slot.layout()).map(|layout| (layout, dtype))
    }

    /// In a pipeline, whether any of its members belongs to the stage that this rank is running.
    fn is_here(&self) -> bool {
        self.members.iter().any(|member| member.slot.is_here())
    }

    pub(super) fn is_sharded(&self) -> bool {
        self.gather.is_some()
    }

    fn prefetch(self: &Arc<Self>) -> Result<()> {
        uses(self);
        let Some(gather) = self.gather.as_ref().filter(|_| self.is_here()) else { return Ok(()) };
        self.start(&gather.shards(&self.members)?)
    }

    fn start(&self, shards: &Shards) -> Result<()> {
        let _module = self.module();
        self.gather.iter().try_for_each(|gather| gather.start(&self.members, shards))
    }

    fn weights(&self, shards: &Shards) -> Result<Arc<[DTensor]>> {
        let _module = self.module();
        self.gather.as_ref().map_or(Ok(shards.clone()), |gather| gather.wait(&self.members, shards))
    }

    fn reshard(&self) {
        self.gather.iter().filter(|gather| gather.reshards).for_each(Gather::release);
    }

    fn release(&self) {
        self.gather.iter().for_each(Gather::release);
    }
}

impl State for Unit {
    fn settings(&self) -> Option<u64> {
        Some(
            self.gather.as_ref().map_or(0, Gather::remembered) << 1
                | u64::from(self.held_back.load(Relaxed)),
        )
    }

    fn set(&self, _: Vec<DTensor>, settings: u64) {
        self.held_back.store(settings & 1 != 0, Relaxed);
    }
}

/// Gathers a unit's weights while its module runs.
struct Gathering(Arc<Unit>);

impl Module for Gathering {
    fn visit(&self, _: &mut Visitor) {}
}

impl Wrapper for Gathering {
    fn forward(&self, inputs: Vec<DTensor>, inner: Inner) -> Result<Vec<DTensor>> {
        if !self.0.is_here() {
            return inner.run(inputs);
        }
        self.0.enter()?;
        self.0.running.fetch_add(1, Relaxed);
        let outputs = inner.run(inputs);
        self.0.running.fetch_sub(1, Relaxed);
        let mut outputs = outputs?;
        self.0.exit(&mut outputs).map(|()| outputs)
    }

    fn level(&self) -> Level {
        Level::Parameters
    }

    fn passes_outputs(&self) -> bool {
        true
    }

    fn for_copy(&self, copier: &mut Copier) -> Result<Option<Box<dyn Wrapper>>> {
        let unit = copier.get(Arc::as_ptr(&self.0)).ok_or_else(|| {
            usage!("a unit of fully_shard can't be copied without its parameters")
        })?;
        Ok(Some(Box::new(Self(unit))))
    }
}

/// How one member gets its value from its unit.
struct Supplied {
    unit: Arc<Unit>,
    index: usize,
}

impl Supplier for Supplied {
    fn get(&self) -> Result<DTensor> {
        self.unit.get(self.index)
    }

    fn leaf(&self) -> Result<(Layout, DType)> {
        self.unit.leaf(&self.unit.members[self.index])
    }

    fn forget(&self) {
        lock(&self.unit.sink).take();
        self.unit.gather.iter().for_each(Gather::forget);
    }

    fn supply_copies(&self, copier: &mut Copier) -> Result<()> {
        let reducer = &self.unit.reducer;
        copier.once(Arc::as_ptr(reducer), |copier| Unit::copy_all(reducer, copier))
    }

    fn check_placeable(&self) -> Result<()> {
        ensure!(
            self.unit.gather.is_none(),
            "{} has been through fully_shard, which must come after parallelize_module and place",
            self.unit.members[self.index].slot.name
        );
        Ok(())
    }
}
