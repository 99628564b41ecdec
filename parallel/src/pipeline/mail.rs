//! What the stages send each other during a step.
//!
//! NCCL runs a GPU's sends, receives and collectives in one order, so ranks must start theirs in
//! orders that fit. Each message has the time at which the timetable has it ready, and both its ends
//! start it before their first pass that begins no earlier. All ranks then follow one order, in which
//! nothing waits for what comes later. A rank waits for a message only where it uses it.

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use itertools::Itertools;
use shardwise_dtensor::seam::{Courier, Message};
use shardwise_mesh::{Group, Handle};
use shardwise_tensor::context::{
    self, CAUSE, Cause, MODULE, PHASE, Phase, UNCOUNTED, WHOLE, Whole,
};
use shardwise_tensor::{Device, Result, Tensor, ensure, usage};

use super::schedule::{Action, Timetable};
use crate::lock;

/// The messages of one micro-batch in the order of the program: those of forward, and of backward.
pub(super) type Messages = [Vec<Message>; 2];

/// A courier that only lists the messages of a shape-only pass.
pub(super) fn listing(messages: &Arc<Mutex<Messages>>) -> Courier {
    let messages = messages.clone();
    Box::new(move |message, _| {
        let (is_backward, Message { from, to, .. }) = (PHASE.get() == Phase::Backward, &message);
        ensure!(
            is_backward == (from > to),
            "{} of stage {to} needs a value of stage {from} in its {} pass, which runs before that one's. \
             Stages follow the order of the model's fields, so declare them in the order of their use",
            MODULE.get().as_deref().unwrap_or("an operator"),
            PHASE.get()
        );
        lock(&messages)[usize::from(is_backward)].push(message);
        Ok(None)
    })
}

/// Whether a message is one of backward, its micro-batch, and its place among those.
type Key = (bool, usize, usize);

enum Letter {
    Here(Tensor),
    Coming(Handle),
}

/// One rank's messages in one step.
pub(super) struct Mail {
    /// The ranks along the axis of the stages.
    line: Group,
    /// For each micro-batch.
    messages: Vec<Arc<Messages>>,
    /// A fingerprint of the batch, on which the stages must agree.
    batch: u64,
    /// Those that this rank has yet to start, with their times.
    due: VecDeque<(usize, Key)>,
    letters: Arc<Mutex<HashMap<Key, Letter>>>,
    /// In a dry run, which micro-batches have passes. The messages of the others are only counted.
    pub is_run: Option<Vec<bool>>,
}

impl Mail {
    pub fn new(
        line: Group,
        messages: Vec<Arc<Messages>>,
        timetable: &Timetable,
        batch: u64,
    ) -> Self {
        let is_mine = |stage: usize| Some(stage % line.size()) == line.index();
        let mut due = Vec::new();
        for ((micro_batch, messages), is_backward) in
            messages.iter().enumerate().cartesian_product([false, true])
        {
            let messages = messages[usize::from(is_backward)].iter().enumerate();
            for (at, message) in messages.filter(|(_, it)| is_mine(it.from) != is_mine(it.to)) {
                let time = timetable.end(is_backward, message.from, micro_batch);
                due.extend(time.map(|time| (time, (is_backward, micro_batch, at))));
            }
        }
        due.sort_unstable();
        Self { line, messages, batch, due: due.into(), letters: Arc::default(), is_run: None }
    }

    /// Starts the sends and receives that are due by `time`.
    pub fn start_until(&mut self, time: usize) -> Result<()> {
        while let Some((_, key @ (is_backward, micro_batch, at))) =
            self.due.pop_front_if(|it| it.0 <= time)
        {
            let Message { from, to, shape, dtype } =
                &self.messages[micro_batch][usize::from(is_backward)][at];
            let _subject =
                context::subject(format!("micro-batch {micro_batch} from stage {from} to {to}"));
            let _whole = WHOLE.set(Some(Arc::new(Whole {
                shape: shape[..].into(),
                cuts: 0,
                origin: self.batch,
            })));
            let _labels =
                is_backward.then(|| (PHASE.set(Phase::Backward), CAUSE.set(Cause::Gradient)));
            let (mut letters, ranks) = (lock(&self.letters), self.line.size());
            if self.is_run.as_ref().is_some_and(|is_run| !is_run[micro_batch]) {
                let _uncounted = UNCOUNTED.set(true);
                match Some(from % ranks) == self.line.index() {
                    true => drop(
                        self.line.send(&Tensor::empty(shape, *dtype, Device::Meta)?, to % ranks)?,
                    ),
                    false => drop(self.line.recv(shape, *dtype, from % ranks)?),
                }
                continue;
            }
            match letters.remove(&key) {
                Some(Letter::Here(piece)) => drop(self.line.send(&piece, to % ranks)?),
                _ => drop(
                    letters
                        .insert(key, Letter::Coming(self.line.recv(shape, *dtype, from % ranks)?)),
                ),
            }
        }
        Ok(())
    }

    /// Runs the pass `action`, which is given its courier.
    pub fn serve<T>(&self, action: &Action, pass: impl FnOnce(Courier) -> Result<T>) -> Result<T> {
        let &Action { is_backward, stage, micro_batch, .. } = action;
        let (messages, letters) = (self.messages[micro_batch].clone(), self.letters.clone());
        let (planned, count) =
            (messages[usize::from(is_backward)].len(), Arc::new(AtomicUsize::new(0)));
        let differs =
            || usage!("micro-batches of one shape must send the same tensors between the stages");
        let counter = count.clone();
        let value = pass(Box::new(move |message, piece| {
            let key @ (.., at) = (is_backward, micro_batch, counter.fetch_add(1, Relaxed));
            if messages[usize::from(is_backward)].get(at) != Some(&message) {
                return Err(differs());
            }
            if message.from == stage {
                lock(&letters).insert(key, Letter::Here(piece.clone()));
            }
            let letter = (message.to == stage).then(|| lock(&letters).remove(&key)).flatten();
            letter
                .map(|letter| match letter {
                    Letter::Here(piece) => Ok(piece),
                    Letter::Coming(handle) => handle.wait(),
                })
                .transpose()
        }))?;
        if count.load(Relaxed) == planned { Ok(value) } else { Err(differs()) }
    }
}
