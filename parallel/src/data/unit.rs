//! Parameters that communicate as one.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use itertools::Itertools;
use shardwise_dtensor::{DTensor, Layout, Placement, Sink};
use shardwise_mesh::context::{self, Guard, Phase};
use shardwise_tensor::Result;

use super::DataParallel;
use super::gather::{Gather, Shards};
use super::reduce::Reducer;
use crate::param::Slot;
use crate::weights::fingerprint;
use crate::{Param, Scope, lock};

/// A bucket of `replicate`, or a unit of `fully_shard`.
pub(crate) struct Unit {
    pub(super) members: Vec<Member>,
    /// Whether `no_sync` may have left some of its gradients unreduced.
    pub(super) held_back: AtomicBool,
    index: usize,
    label: Option<Arc<str>>,
    reducer: Arc<Reducer>,
    /// `None` for a bucket.
    gather: Option<Gather>,
    /// Where the gradients of the uses since the last backward go. It is made by the first use,
    /// so backward comes to it just when they are all complete.
    sink: Mutex<Option<Sink>>,
}

pub(super) struct Member {
    path: String,
    pub slot: Arc<Slot>,
    /// The axes on which it is cut while stored and whole while used.
    pub axes: Vec<String>,
}

/// A unit before it is installed.
pub(super) struct Draft<'a> {
    pub members: Vec<(Member, &'a Param)>,
    pub scope: Option<(&'a Scope, Gather)>,
}

impl Member {
    pub fn new(path: &str, param: &Param, axes: Vec<String>) -> Self {
        let path = if path.is_empty() { param.name() } else { path };
        Self { path: path.to_owned(), slot: param.slot().clone(), axes }
    }

    /// The layout in which it is used, given that in which it is stored.
    pub fn gathered(&self, stored: &Layout) -> Result<Layout> {
        stored.with(self.axes.iter().map(|axis| (axis, Placement::Replicate)))
    }
}

/// Says that the collectives which follow are for `members`. Ranks that took different branches
/// then get a mismatch, and never the sum of one parameter's gradient with another's.
pub(super) fn subject<'a>(members: impl IntoIterator<Item = &'a Member>) -> Guard {
    let paths = members.into_iter().map(|member| &member.path).collect_vec();
    let all = paths.iter().join(", ");
    context::subject(match paths[..] {
        [first, _, _, _, ..] => {
            let (more, mark) = (paths.len() - 1, fingerprint(all.bytes()) as u32);
            format!("{first} and {more} more (#{mark:08x})")
        }
        _ => all,
    })
}

impl Unit {
    pub(super) fn install(reducer: Reducer, drafts: Vec<Draft>) -> DataParallel {
        let reducer = Arc::new(reducer);
        let install = |(index, draft): (usize, Draft)| {
            let (members, params): (Vec<_>, Vec<_>) = draft.members.into_iter().unzip();
            let (scope, gather) = draft.scope.unzip();
            let unit = Arc::new(Unit {
                members,
                held_back: AtomicBool::new(false),
                index,
                label: scope.and_then(Scope::label),
                reducer: reducer.clone(),
                gather,
                sink: Mutex::default(),
            });
            params.iter().enumerate().for_each(|(index, param)| param.join(&unit, index));
            if let Some(scope) = scope {
                scope.change(|wrapping| wrapping.units.push(unit.clone()));
            }
            Arc::downgrade(&unit)
        };
        reducer.adopt(drafts.into_iter().enumerate().map(install).collect());
        DataParallel(reducer)
    }

    pub fn is_sharded(&self) -> bool {
        self.gather.is_some()
    }

    /// A member's value for a forward pass. Outside the unit's scope it works too, and leaves the
    /// unit gathered.
    pub fn get(self: &Arc<Self>, index: usize) -> Result<DTensor> {
        let slot = &self.members[index].slot;
        let track = |value: DTensor| {
            if !slot.is_tracked() {
                return Ok(value);
            }
            let reducer = self.reducer.clone();
            Ok(self.sink()?.track(index, &value)?.on_backward(move || reducer.begin()))
        };
        let Some(gather) = &self.gather else { return track(slot.value()?) };
        let (unit, shards) = (self.clone(), gather.shards(&self.members)?);
        let source = move || Ok(unit.weights(&shards)?[index].clone());
        Ok(track(source()?)?.with_source(source))
    }

    /// Before the body of the unit's scope.
    pub fn enter(self: &Arc<Self>) -> Result<()> {
        self.prefetch()?;
        // In backward a checkpoint is running the body again, for the pass that is being undone.
        if context::current_phase() == Phase::Forward {
            // Each pass has its own sink, or whole gradients would wait for the earliest pass.
            lock(&self.sink).take();
            self.sink()?;
            let advice = lock(&self.reducer.order).enter(self.index);
            if let Some(unit) = self.reducer.unit(advice.release) {
                unit.release();
            }
            self.reducer.unit(advice.prefetch).map_or(Ok(()), |unit| unit.prefetch())?;
        }
        Ok(())
    }

    /// After the body of the unit's scope.
    pub fn exit(self: &Arc<Self>, outputs: &mut [DTensor]) -> Result<()> {
        let Some(gather) = &self.gather else { return Ok(()) };
        if context::current_phase() == Phase::Backward {
            return Ok(());
        }
        self.reshard();
        if !outputs.iter().any(DTensor::is_tracked) {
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

    /// Drops all that was made from the stored values, which are about to change.
    pub fn forget_values(&self) {
        lock(&self.sink).take();
        self.gather.iter().for_each(Gather::forget);
    }

    /// Attributes what follows to the unit's module.
    pub(super) fn module(&self) -> Guard {
        context::module(self.label.clone())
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
        let leaf = |member: &Member| {
            let stored = member.slot.dtype;
            let used = self.gather.as_ref().map_or(stored, |gather| gather.dtype(stored));
            // What will be summed in f32 is asked for in f32, which products give for nothing.
            let is_widened = self.reducer.dtype(stored) == used.accumulator();
            let dtype = if is_widened { used.accumulator() } else { used };
            member.gathered(&member.slot.layout()).map(|layout| (layout, dtype))
        };
        let leaves: Vec<_> = self.members.iter().map(leaf).try_collect()?;
        let (unit, _module) = (Arc::downgrade(self), self.module());
        let receive = move |gradients| {
            let Some(unit) = unit.upgrade() else { return Ok(()) };
            unit.reshard();
            unit.reducer.receive(&unit, gradients)
        };
        Ok(sink.insert(Sink::new(leaves, receive)).clone())
    }

    fn prefetch(&self) -> Result<()> {
        let Some(gather) = &self.gather else { return Ok(()) };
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
