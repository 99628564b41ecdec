//! Recording calls as steps over numbered buffers.
//!
//! A tape knows a buffer by the version of its storage, and holds on to none that was made while
//! it was open. It does hold those that came from outside, so they keep the values that it saw. A
//! write in place that it cannot repeat goes to a copy, or ends that version. So what
//! recomputation misses, such as work on a thread that has not entered the context, is simply kept.
//! A replay on other inputs cannot do that, so such work spoils its tape.

use std::collections::HashMap;
use std::fmt;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};

use smallvec::SmallVec;

use crate::context::{self, Guard, LABELS, Labels, PHASE, Phase, Provided, UNCOUNTED};
use crate::kernel::Kernel;
use crate::storage::{Storage, Watch};
use crate::view::View;
use crate::{Call, Device, Result, Tensor, lock};

/// A collective, as a value that can be started again. Two are equal if their `Debug` texts are.
pub trait Communication: fmt::Display + fmt::Debug + Send + Sync {
    /// Starts it on `input`. What this gives waits for the result.
    fn start(&self, input: &Tensor) -> Result<Box<dyn FnOnce() -> Result<Tensor>>>;

    /// Whether recomputation repeats it. If not, its result is kept.
    fn is_recomputed(&self) -> bool;

    /// The ranks that take part.
    fn ranks(&self) -> &[usize];

    /// If it treats each element alone, the same collective on a flat tensor of so many `elements`.
    fn flat(&self, elements: usize) -> Option<Arc<dyn Communication>>;
}

/// What a step does.
#[derive(Clone)]
pub(crate) enum Work {
    Kernel(Kernel),
    /// Starts the collective with this number, on what the step reads.
    Start(usize, Arc<dyn Communication>),
    /// Waits for the collective with this number, whose result the step writes.
    Wait(usize),
    /// Something for the host to do.
    Effect(Arc<dyn Fn() -> Result<()> + Send + Sync>),
    /// Tells a log of the operator that made what the step reads. It needs no values.
    Note(Arc<dyn Fn() + Send + Sync>),
    /// The point with this number, by which what the step reads is complete, and until which it is kept.
    Mark(usize),
}

/// A view of a numbered buffer.
#[derive(Clone, PartialEq)]
pub(crate) struct Operand {
    pub buffer: usize,
    pub view: View,
}

#[derive(Clone)]
pub(crate) struct Step {
    pub work: Work,
    pub writes: SmallVec<[Operand; 1]>,
    pub reads: SmallVec<[Operand; 2]>,
    pub call: Option<Call>,
    pub labels: Labels,
    pub phase: Phase,
}

impl Step {
    pub fn operands(&self) -> impl Iterator<Item = &Operand> {
        self.writes.iter().chain(&self.reads)
    }

    pub fn kernel(&self) -> Option<&Kernel> {
        match &self.work {
            Work::Kernel(kernel) => Some(kernel),
            _ => None,
        }
    }
}

/// Where a replay gets a buffer from.
#[derive(Clone)]
pub(crate) enum Buffer {
    /// It makes it.
    Made { bytes: usize, device: Device, is_counted: bool },
    /// It is an input or the result of a collective.
    Given { bytes: usize, device: Device },
    /// It was there before.
    Outside(Held),
}

/// Storage, or a way to get its like again.
#[derive(Clone)]
pub(crate) enum Held {
    Here(Arc<Storage>),
    Elsewhere(Arc<Source>),
}

/// The note on an alias whose values can be had again.
pub(crate) struct Source(pub Box<dyn Fn() -> Result<Arc<Storage>> + Send + Sync>);

impl Held {
    pub fn of(storage: &Arc<Storage>) -> Self {
        storage.noted().map_or_else(|| Self::Here(storage.clone()), |(_, of)| Self::Elsewhere(of))
    }

    pub fn get(&self) -> Result<Arc<Storage>> {
        match self {
            Self::Here(storage) => Ok(storage.clone()),
            Self::Elsewhere(source) => source.0(),
        }
    }
}

/// What a tape is recorded for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// To do all of it again, on other inputs.
    Replay,
    /// To get back what backward needs.
    Recompute(Policy),
}

/// Which results recomputation keeps.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Policy {
    /// None.
    #[default]
    Full,
    /// Those of products, attention and collectives, which count as coming from outside.
    Selective,
}

pub(crate) struct Tape {
    purpose: Purpose,
    /// `None` once it is closed.
    open: Mutex<Option<Recorded>>,
}

#[derive(Default)]
pub(crate) struct Recorded {
    pub buffers: Vec<Buffer>,
    pub steps: Vec<Step>,
    /// What first used a value that a replay would compute, in a way that it could not repeat.
    pub spoiled_by: Option<(&'static str, Option<Call>)>,
    pub optional: Vec<Optional>,
    /// For a replay, those of all storage that was made while it was open.
    pub watches: Vec<Arc<Watch>>,
    known: HashMap<u64, Known>,
}

/// A collective that recomputation may yet be spared. Until that is settled, its result is held.
pub(crate) struct Optional {
    pub key: Key,
    pub number: usize,
    pub buffer: usize,
    pub result: Arc<Storage>,
}

/// What the collectives that start now are [optional](crate::recompute::optional) under.
#[derive(Clone, Copy)]
pub(crate) struct Key(pub u64);

#[derive(Clone, Copy)]
struct Known {
    buffer: usize,
    /// Whether a write in place can be recorded as one.
    is_writable: bool,
}

/// The tapes that this thread records on, outermost first.
#[derive(Default)]
struct Tapes(Vec<Arc<Tape>>);

#[inline]
fn tapes() -> Option<Arc<Tapes>> {
    context::provided::<Tapes>().filter(|tapes| !tapes.0.is_empty())
}

impl Tapes {
    fn spoil(&self, tensor: &Tensor, cause: &'static str) {
        self.each(|tape, recorded| {
            if recorded.computes(tape.purpose, tensor) {
                recorded.spoiled_by.get_or_insert((cause, Call::current()));
            }
        });
    }

    fn each(&self, mut record: impl FnMut(&Arc<Tape>, &mut Recorded)) {
        for tape in &self.0 {
            lock(&tape.open).iter_mut().for_each(|recorded| record(tape, recorded));
        }
    }
}

impl Tape {
    pub fn new(purpose: Purpose) -> Arc<Self> {
        let tape = Arc::new(Self { purpose, open: Mutex::new(Some(Recorded::default())) });
        if purpose == Purpose::Replay {
            REPLAY_TAPES.fetch_add(1, Relaxed);
            if let Some(all) = context::rank().map(|rank| rank.shared::<ReplayTapes>()) {
                let mut all = lock(&all.0);
                all.retain(|tape| tape.strong_count() > 0);
                all.push(Arc::downgrade(&tape));
            }
        }
        tape
    }

    /// This thread records on the tape while the guard lives, and on those that it did before.
    pub fn record(self: &Arc<Self>) -> Guard<Provided> {
        let outer = tapes().map_or_else(Vec::new, |tapes| tapes.0.clone());
        context::provide(Tapes([outer, vec![self.clone()]].concat()))
    }

    pub fn close(&self) -> Recorded {
        lock(&self.open).take().unwrap_or_default()
    }

    /// Changes what has been recorded so far, unless it is closed.
    pub fn edit(&self, edit: impl FnOnce(&mut Recorded)) {
        if let Some(recorded) = &mut *lock(&self.open) {
            edit(recorded);
        }
    }

    /// The buffer of `storage`, if a replay would compute it. From now on its values stay.
    pub fn seal(&self, storage: &Storage) -> Option<usize> {
        let mut open = lock(&self.open);
        let Recorded { known, buffers, .. } = open.as_mut()?;
        let known = known.get_mut(&storage.version())?;
        known.is_writable = false;
        (!matches!(buffers[known.buffer], Buffer::Outside(_))).then_some(known.buffer)
    }

    /// Makes `tensor`, whose storage must be new to the tape, an input that may be written in place.
    pub fn input(&self, tensor: &Tensor) -> Option<Operand> {
        let mut open = lock(&self.open);
        let (recorded, version) = (open.as_mut()?, tensor.storage.version());
        let input = recorded.given(tensor);
        recorded.known.get_mut(&version)?.is_writable = true;
        Some(input)
    }

    /// Whether a replay would compute `tensor`, or be given it.
    pub fn computes(&self, tensor: &Tensor) -> bool {
        lock(&self.open).as_ref().is_some_and(|recorded| recorded.computes(self.purpose, tensor))
    }
}

impl Drop for Tape {
    fn drop(&mut self) {
        if self.purpose == Purpose::Replay {
            REPLAY_TAPES.fetch_sub(1, Relaxed);
        }
    }
}

/// A rank's tapes for replays, of which its other threads must know, and how many all ranks have.
#[derive(Default)]
struct ReplayTapes(Mutex<Vec<Weak<Tape>>>);
static REPLAY_TAPES: AtomicUsize = AtomicUsize::new(0);

/// Spoils the rank's replays that would compute one of `tensors`, if this thread is not part of them.
#[inline]
fn note_unrecorded_use(tensors: &[&Tensor]) {
    if REPLAY_TAPES.load(Relaxed) == 0 || context::provided::<Tapes>().is_some() {
        return;
    }
    let Some(all) = context::rank().map(|rank| rank.shared::<ReplayTapes>()) else { return };
    let all = Tapes(lock(&all.0).iter().filter_map(Weak::upgrade).collect());
    for tensor in tensors {
        all.spoil(tensor, "a thread that had not entered the context used a value");
    }
}

impl Recorded {
    fn add(&mut self, storage: &Storage, buffer: Buffer) -> usize {
        let is_writable = matches!(buffer, Buffer::Made { .. });
        self.known.insert(storage.version(), Known { buffer: self.buffers.len(), is_writable });
        self.buffers.push(buffer);
        self.buffers.len() - 1
    }

    fn given(&mut self, tensor: &Tensor) -> Operand {
        let (view, device) = (tensor.view(), tensor.device());
        Operand {
            buffer: self.add(&tensor.storage, Buffer::Given { bytes: view.span(), device }),
            view,
        }
    }

    fn computes(&self, purpose: Purpose, tensor: &Tensor) -> bool {
        let known = self.known.get(&seen_for(purpose, &tensor.storage).version());
        known.is_some_and(|known| !matches!(self.buffers[known.buffer], Buffer::Outside(_)))
    }

    fn watch(&mut self, purpose: Purpose, storage: &Storage) {
        if purpose == Purpose::Replay && storage.device() != Device::Meta {
            let new = || Arc::new(Watch { call: Call::current(), ..Watch::default() });
            self.watches.push(storage.watch.get_or_init(new).clone());
        }
    }

    pub fn operand(&mut self, purpose: Purpose, tensor: &Tensor) -> Operand {
        let storage = seen_for(purpose, &tensor.storage);
        let buffer = match self.known.get(&storage.version()) {
            Some(known) => known.buffer,
            None => self.add(storage, Buffer::Outside(Held::of(storage))),
        };
        Operand { buffer, view: tensor.view() }
    }

    pub fn push(
        &mut self,
        work: Work,
        writes: impl IntoIterator<Item = Operand>,
        reads: impl IntoIterator<Item = Operand>,
    ) {
        let (writes, reads) = (writes.into_iter().collect(), reads.into_iter().collect());
        let (call, labels, phase) = (Call::current(), LABELS.get(), PHASE.get());
        self.steps.push(Step { work, writes, reads, call, labels, phase });
    }
}

/// A replay of everything has the steps that made a value, so it has no use for a source.
fn seen_for(purpose: Purpose, storage: &Arc<Storage>) -> &Arc<Storage> {
    match storage.noted::<Source>() {
        Some((behind, _)) if purpose == Purpose::Replay => seen_for(purpose, behind),
        _ => storage,
    }
}

/// Notes new storage, which `tensor` fills.
#[inline]
pub(crate) fn record_new(tensor: &Tensor) {
    let Some(tapes) = tapes() else { return };
    let (bytes, device, is_counted) = (tensor.bytes(), tensor.device(), !UNCOUNTED.get());
    tapes.each(|tape, recorded| {
        let buffer = Buffer::Made { bytes, device, is_counted };
        recorded.watch(tape.purpose, &tensor.storage);
        recorded.add(&tensor.storage, buffer);
    });
}

/// Whether a kernel may write to `tensor` in place, as far as the tapes are concerned.
pub(crate) fn allow_writes(tensor: &Tensor) -> bool {
    let mut allow = true;
    tapes().iter().for_each(|tapes| {
        tapes.each(|_, recorded| {
            allow &= recorded.known.get(&tensor.storage.version()).is_some_and(|k| k.is_writable);
        });
    });
    allow
}

/// Notes a kernel call that is about to run, and stops recording while the guard lives.
#[inline]
pub(crate) fn record_kernel(
    kernel: &Kernel,
    writes: &[&Tensor],
    reads: &[&Tensor],
) -> Option<Guard<Provided>> {
    let Some(tapes) = tapes() else {
        writes.iter().for_each(|out| out.storage.retire_version());
        note_unrecorded_use(reads);
        return None;
    };
    let renew = |out: &&Tensor| {
        let old = out.storage.version();
        out.storage.retire_version();
        (old, out.storage.version())
    };
    let versions: SmallVec<[_; 2]> = writes.iter().map(renew).collect();
    tapes.each(|tape, recorded| {
        let is_kept = tape.purpose == Purpose::Recompute(Policy::Selective)
            && matches!(kernel, Kernel::MatMul | Kernel::GroupedMatMul(_) | Kernel::Attention(_));
        for (old, new) in &versions {
            let known = recorded.known.remove(old).filter(|_| !is_kept);
            recorded.known.extend(known.map(|known| (*new, known)));
        }
        if is_kept {
            return;
        }
        let mut operands = |tensors: &[&Tensor]| -> SmallVec<[_; 2]> {
            tensors.iter().map(|tensor| recorded.operand(tape.purpose, tensor)).collect()
        };
        let (writes, reads) = (operands(writes), operands(reads));
        recorded.push(Work::Kernel(kernel.clone()), writes, reads);
    });
    Some(context::provide(Tapes::default()))
}

/// Notes that the host is shown the values of `tensor`.
pub(crate) fn record_host_read(tensor: &Tensor) {
    match tapes() {
        // Only what the closure has itself put together on the host is the same in each run.
        Some(tapes) => tapes.each(|tape, recorded| {
            let is_own = |watch| recorded.watches.iter().rev().any(|own| Arc::ptr_eq(own, watch));
            if recorded.computes(tape.purpose, tensor)
                || !tensor.storage.watch.get().is_some_and(is_own)
            {
                recorded.spoiled_by.get_or_insert(("the host read a value", Call::current()));
            }
        }),
        None => note_unrecorded_use(&[tensor]),
    }
}

/// Notes that the open call does something which no replay could repeat.
pub(crate) fn spoil(cause: &'static str) {
    let Some(tapes) = tapes() else { return };
    tapes.each(|_, recorded| _ = recorded.spoiled_by.get_or_insert((cause, Call::current())));
}

/// Whether this thread's calls are being recorded.
#[inline]
pub fn is_recording() -> bool {
    tapes().is_some()
}

/// Runs `body` without recording it. A backend's own kernels run so.
#[inline]
pub fn unrecorded<T>(body: impl FnOnce() -> T) -> T {
    let _unrecorded = tapes().map(|_| context::provide(Tapes::default()));
    body()
}

/// Runs `body`, which recomputation must not repeat, as it must not a prefetch or the making of
/// state. What it computes is kept, like anything else that came from outside.
#[inline]
pub fn not_recomputed<T>(body: impl FnOnce() -> T) -> T {
    let others = |tapes: Arc<Tapes>| {
        let others = tapes.0.iter().filter(|tape| tape.purpose == Purpose::Replay);
        context::provide(Tapes(others.cloned().collect()))
    };
    let _others = tapes().map(others);
    body()
}

/// Has recomputation call `effect` when it gets this far, on every rank that gets here now.
pub fn when_recomputed(effect: impl Fn() -> Result<()> + Send + Sync + 'static) {
    let Some(tapes) = tapes() else { return };
    let effect = Arc::new(effect);
    tapes.each(|tape, recorded| {
        if tape.purpose != Purpose::Replay {
            recorded.push(Work::Effect(effect.clone()), [], []);
        }
    });
}

/// Has a replay call `effect` when it gets this far.
pub fn when_run_again(effect: impl Fn() -> Result<()> + Send + Sync + 'static) {
    let Some(tapes) = tapes() else { return };
    let effect = Arc::new(effect);
    tapes.each(|tape, recorded| {
        if tape.purpose == Purpose::Replay {
            recorded.push(Work::Effect(effect.clone()), [], []);
        }
    });
}

/// Has a replay that computes `result` call `note` then, so that logs show the operator again.
pub fn when_replayed(result: &Tensor, note: impl Fn() + Send + Sync + 'static) {
    let Some(tapes) = tapes() else { return };
    let note = Arc::new(note);
    tapes.each(|tape, recorded| {
        let result = recorded.operand(tape.purpose, result);
        let is_kept = matches!(recorded.buffers[result.buffer], Buffer::Outside(_));
        if tape.purpose == Purpose::Replay || !is_kept {
            recorded.push(Work::Note(note.clone()), [], [result]);
        }
    });
}

/// A collective that is under way, on the tapes that saw it start.
pub struct Started {
    /// Each with the collective's number there.
    tapes: Vec<(Arc<Tape>, usize)>,
    key: Option<Key>,
    /// The backend has only borrowed it, so this keeps it in the count of memory.
    _input: Tensor,
}

impl Started {
    /// Records that `communication` starts on `input`.
    pub fn record(communication: Arc<dyn Communication>, input: &Tensor) -> Self {
        let mut started = Vec::new();
        tapes().iter().for_each(|tapes| {
            tapes.each(|tape, recorded| {
                let is_repeated = match tape.purpose {
                    Purpose::Replay => true,
                    Purpose::Recompute(Policy::Full) => communication.is_recomputed(),
                    Purpose::Recompute(Policy::Selective) => false,
                };
                if is_repeated {
                    let (number, input) =
                        (recorded.steps.len(), recorded.operand(tape.purpose, input));
                    recorded.push(Work::Start(number, communication.clone()), [], [input]);
                    started.push((tape.clone(), number));
                }
            });
        });
        Self {
            tapes: started,
            key: context::provided::<Key>().as_deref().copied(),
            _input: input.clone(),
        }
    }

    /// Records that the collective gave `result`, and gives the tensor to go on with.
    pub fn finish(self, result: Tensor) -> Result<Tensor> {
        // A backend may give the input back, or a view of a peer's, but a replay needs a buffer.
        let result = unrecorded(|| result.contiguous())?.alias(None);
        for (tape, number) in self.tapes {
            if let Some(recorded) = &mut *lock(&tape.open) {
                let given = recorded.given(&result);
                recorded.watch(tape.purpose, &result.storage);
                if let Some(key) = self.key.filter(|_| tape.purpose != Purpose::Replay) {
                    let (buffer, result) = (given.buffer, result.storage.clone());
                    recorded.optional.push(Optional { key, number, buffer, result });
                }
                recorded.push(Work::Wait(number), [given], []);
            }
        }
        Ok(result)
    }
}
