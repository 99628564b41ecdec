//! Keeping a tensor for later without its memory: it is fetched again, or computed again.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use crate::steps::{Replay, Steps, laid_out_as};
use crate::storage::Storage;
use crate::tape::{self, Buffer, Held, Key, Policy, Purpose, Source, Tape, Work};
use crate::view::View;
use crate::{Result, Tensor, context, lock, usage};

/// `tensor`, marked so that whatever [keeps](Kept) it or a view of it calls `source` for the same
/// values instead. A gathered weight uses this to be freed after forward.
pub fn with_source(
    tensor: &Tensor,
    source: impl Fn() -> Result<Tensor> + Send + Sync + 'static,
) -> Tensor {
    let view = tensor.view();
    let fetch = move || laid_out_as(&view, &source()?);
    tensor.alias(Some(Arc::new(Source(Box::new(fetch)))))
}

/// A tensor that will be needed later, and whose memory is free until then.
pub struct Kept(Arc<Source>, View);

impl Kept {
    /// `None` if there is no way to get `tensor` again, so that the caller has to hold on to it.
    #[inline]
    pub fn new(tensor: &Tensor) -> Option<Self> {
        Some(Self(source_of(&tensor.storage, Recomputation::current())?, tensor.view()))
    }

    /// The tensor.
    pub fn get(&self) -> Result<Tensor> {
        Ok(self.1.of(self.0.0()?))
    }
}

fn source_of(storage: &Arc<Storage>, within: Option<Arc<Recomputation>>) -> Option<Arc<Source>> {
    if let Some((_, source)) = storage.noted() {
        return Some(source);
    }
    std::iter::successors(within, |inner| inner.outer.clone()).find_map(|r| r.source_of(storage))
}

/// Runs `body`, whose collectives a recomputation can later be [spared](Recomputation::spare) by `key`.
pub fn optional<T>(key: u64, body: impl FnOnce() -> T) -> T {
    let _key = context::provide(Key(key));
    body()
}

/// The calls that a closure made, from which what was [kept](Kept) within it is computed again.
pub struct Recomputation {
    outer: Option<Arc<Recomputation>>,
    tape: Arc<Tape>,
    /// Where each buffer that is wanted goes.
    wanted: Mutex<HashMap<usize, Weak<Slot>>>,
    state: Mutex<State>,
}

type Slot = OnceLock<Arc<Storage>>;

enum State {
    Recording,
    Recorded(Steps),
    Ran(Result<()>),
}

/// Ends a recording, also when its closure panics.
struct Recording(Arc<Recomputation>);

impl Recomputation {
    /// Runs `body`, and records it for as long as anything that was kept within it lives.
    pub fn record<T>(policy: Policy, body: impl FnOnce() -> T) -> T {
        let recording = Recording(Arc::new(Self {
            outer: Self::current(),
            tape: Tape::new(Purpose::Recompute(policy)),
            wanted: Mutex::default(),
            state: Mutex::new(State::Recording),
        }));
        let _tape = recording.0.tape.record();
        let _current = context::provide::<Self>(recording.0.clone());
        body()
    }

    /// The innermost one that this thread is recording.
    #[inline]
    pub fn current() -> Option<Arc<Self>> {
        context::provided()
    }

    /// At the end of the closure, drops the [`optional`] collectives of the keys that `choose` gives,
    /// which is told the lowest. All ranks must choose alike. One that needs such a result keeps it.
    pub fn spare(&self, choose: impl FnOnce(u64) -> HashSet<u64>) {
        self.tape.edit(|recorded| {
            let optional = std::mem::take(&mut recorded.optional);
            let Some(keys) = optional.iter().map(|one| one.key.0).min().map(choose) else { return };
            let mut spared = HashSet::new();
            for one in optional.into_iter().filter(|one| keys.contains(&one.key.0)) {
                recorded.buffers[one.buffer] = Buffer::Outside(Held::Here(one.result));
                spared.insert(one.number);
            }
            recorded.steps.retain(|step| match &step.work {
                Work::Start(number, _) | Work::Wait(number) => !spared.contains(number),
                _ => true,
            });
        });
    }

    /// Computes what was kept, unless that has been done. It repeats collectives, so all ranks
    /// must call it at the same point.
    pub fn run(&self) -> Result<()> {
        self.outer.iter().try_for_each(|outer| outer.run())?;
        let mut state = lock(&self.state);
        let outcome = match &*state {
            State::Recording => return Ok(()),
            State::Ran(outcome) => return outcome.clone(),
            State::Recorded(steps) => tape::not_recomputed(|| self.replay(steps)),
        };
        *state = State::Ran(outcome.clone());
        outcome
    }

    fn replay(&self, steps: &Steps) -> Result<()> {
        let mut replay = Replay::new(steps);
        replay.run()?;
        for (buffer, slot) in std::mem::take(&mut *lock(&self.wanted)) {
            if let Some(slot) = slot.upgrade() {
                slot.set(replay.take(buffer)?).ok();
            }
        }
        Ok(())
    }

    fn source_of(self: &Arc<Self>, storage: &Storage) -> Option<Arc<Source>> {
        let mut wanted = lock(&self.wanted);
        let known = wanted.entry(self.tape.seal(storage)?).or_default();
        let slot = known.upgrade().unwrap_or_default();
        *known = Arc::downgrade(&slot);
        let this = self.clone();
        Some(Arc::new(Source(Box::new(move || {
            this.run()?;
            slot.get().cloned().ok_or_else(|| {
                usage!("backward cannot go through a checkpoint whose closure is still running")
            })
        }))))
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        let Recomputation { outer, tape, wanted, state } = &*self.0;
        let (recorded, mut wanted) = (tape.close(), lock(wanted));
        wanted.retain(|_, slot| slot.strong_count() > 0);
        let mut steps = Steps::leading_to(recorded, &Vec::from_iter(wanted.keys().copied()));
        drop(wanted);
        for held in steps.outside() {
            if let Held::Here(storage) = held
                && let Some(source) = source_of(storage, outer.clone())
            {
                *held = Held::Elsewhere(source);
            }
        }
        *lock(state) = State::Recorded(steps);
    }
}
