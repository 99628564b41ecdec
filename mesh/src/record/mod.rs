//! What a rank did: its operators and collectives, in order.

mod log;

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock, Mutex};
use std::time::{Duration, Instant, SystemTime};

use shardwise_tensor::context::{CAUSE, Cause, MODULE, PHASE, Phase};
use shardwise_tensor::{Call, DType};

pub use log::Log;

use crate::collective::{Collective, Pattern, ReduceOp, Signature};
use crate::monitor::Membership;
use crate::sync::lock;

/// One thing that a rank did.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Event {
    /// It computed.
    Operator(OperatorEvent),
    /// It communicated.
    Collective(CollectiveEvent),
}

/// A collective, as one member saw it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CollectiveEvent {
    /// Which collective.
    pub kind: Collective,
    /// Its reduction, if it has one.
    pub op: Option<ReduceOp>,
    /// The group's name.
    pub group: Arc<str>,
    /// The members' ranks.
    pub ranks: Arc<[usize]>,
    /// The mesh axes that the group runs along; none for a group that no mesh made.
    pub axes: Arc<[String]>,
    /// The type of what was sent.
    pub dtype: DType,
    /// The shape of this rank's input, or for `recv`, of what arrives.
    pub shape: Vec<usize>,
    /// What this rank receives from the others: the elements that it lacked for a gather or an
    /// exchange, n-1 times its piece for a reduce-scatter, and 2(n-1)⌈L/n⌉ of an all-reduce's L.
    pub bytes: usize,
    /// Why it was issued.
    pub cause: Cause,
    /// In which pass.
    pub phase: Phase,
    /// By which module.
    pub module: Option<Arc<str>>,
    /// For which parameter.
    pub subject: Option<Arc<str>>,
    /// The user's call that led to it.
    pub call: Option<Call>,
    /// From its start to the end of its wait, since the Unix epoch. It is empty if the handle was
    /// not waited on during the recording.
    pub times: Range<Duration>,
}

/// A primitive operator.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct OperatorEvent {
    /// Which operator.
    pub name: &'static str,
    /// Its inputs' types, shapes and layouts.
    pub inputs: Vec<String>,
    /// Its result's.
    pub output: String,
    /// The floating-point operations that it took on this rank.
    pub flops: u128,
    /// In which pass it ran.
    pub phase: Phase,
    /// In which module.
    pub module: Option<Arc<str>>,
    /// The user's call that led to it.
    pub call: Option<Call>,
    /// From the event before it to its return, since the Unix epoch.
    pub times: Range<Duration>,
}

impl Event {
    /// The module that it happened in.
    pub fn module(&self) -> Option<&str> {
        match self {
            Self::Operator(event) => event.module.as_deref(),
            Self::Collective(event) => event.module.as_deref(),
        }
    }

    /// The pass that it happened in.
    pub fn phase(&self) -> Phase {
        match self {
            Self::Operator(event) => event.phase,
            Self::Collective(event) => event.phase,
        }
    }
}

/// Collects a rank's events while any recording is under way.
#[derive(Default)]
pub(crate) struct Recorder {
    /// Changes only under the tape's lock.
    recordings: AtomicUsize,
    tape: Mutex<Tape>,
}

#[derive(Default)]
struct Tape {
    /// How many events came before those that are kept.
    erased: usize,
    events: Vec<Event>,
    /// The most events that the outermost recording keeps, and how many it has cut from its middle.
    limit: usize,
    cut: usize,
    /// When anything last happened.
    latest: Duration,
}

/// An event's place among all that a rank has recorded.
#[derive(Clone, Copy)]
pub(crate) struct EventId(usize);

/// A recording under way. It ends when dropped.
pub(crate) struct Recording<'a> {
    recorder: &'a Recorder,
    start: usize,
}

impl Recorder {
    #[inline]
    pub fn is_on(&self) -> bool {
        self.recordings.load(Ordering::Relaxed) > 0
    }

    pub fn begin(&self, limit: usize) -> Recording<'_> {
        let mut tape = lock(&self.tape);
        if self.recordings.fetch_add(1, Ordering::Relaxed) == 0 {
            tape.limit = limit;
        }
        tape.tick();
        Recording { recorder: self, start: tape.events.len() }
    }

    pub fn operator(&self, name: &'static str, inputs: Vec<String>, output: String, flops: u128) {
        let mut tape = lock(&self.tape);
        if self.is_on() {
            let times = tape.latest..tape.tick();
            let (phase, module) = (PHASE.get(), MODULE.get());
            let call = Call::current();
            let event = OperatorEvent { name, inputs, output, flops, phase, module, call, times };
            self.make_room(&mut tape);
            tape.events.push(Event::Operator(event));
        }
    }

    pub fn collective(
        &self,
        membership: &Membership,
        index: usize,
        call: &Signature,
    ) -> Option<EventId> {
        if !self.is_on() {
            return None;
        }
        let mut tape = lock(&self.tape);
        self.make_room(&mut tape);
        let (id, now) = (EventId(tape.erased + tape.cut + tape.events.len()), tape.tick());
        tape.events.push(Event::Collective(CollectiveEvent {
            kind: call.pattern.kind(),
            op: match call.pattern {
                Pattern::AllReduce(op) | Pattern::ReduceScatter(op, _) => Some(op),
                _ => None,
            },
            group: membership.name.clone(),
            ranks: membership.members.ranks.clone(),
            axes: membership.axes.clone(),
            dtype: call.dtype,
            shape: call.operand_shape().to_vec(),
            bytes: call.bytes(index, membership.members.ranks.len()),
            cause: CAUSE.get(),
            phase: PHASE.get(),
            module: MODULE.get(),
            subject: call.subject.clone(),
            call: Call::current(),
            times: now..now,
        }));
        Some(id)
    }

    /// Notes that a collective's wait has ended.
    pub fn end(&self, EventId(id): EventId) {
        let tape = &mut *lock(&self.tape);
        let now = tape.tick();
        if let Some(Event::Collective(event)) = tape.find(id) {
            event.times.end = now;
        }
    }

    /// A full tape loses the older half of what follows its first events.
    fn make_room(&self, tape: &mut Tape) {
        let (first, length) = (tape.limit / 2, tape.events.len());
        if length >= tape.limit.max(1) && self.recordings.load(Ordering::Relaxed) == 1 {
            tape.cut += tape.events.drain(first..length - tape.limit / 4).count();
        }
    }
}

impl Tape {
    /// The time since the Unix epoch, so that processes' traces line up, on a clock that never
    /// goes back.
    fn tick(&mut self) -> Duration {
        static ORIGIN: LazyLock<(Duration, Instant)> = LazyLock::new(|| {
            (SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(), Instant::now())
        });
        self.latest = ORIGIN.0 + ORIGIN.1.elapsed();
        self.latest
    }

    fn find(&mut self, id: usize) -> Option<&mut Event> {
        let (at, first) = (id.checked_sub(self.erased)?, self.limit / 2);
        let at =
            if at < first { at } else { at.checked_sub(self.cut).filter(|&at| at >= first)? };
        self.events.get_mut(at)
    }

    fn erase(&mut self) -> Vec<Event> {
        self.erased += self.events.len() + std::mem::take(&mut self.cut);
        std::mem::take(&mut self.events)
    }
}

impl Recording<'_> {
    /// Its events, and how many were left out.
    pub fn events(self) -> (Vec<Event>, usize) {
        let mut tape = lock(&self.recorder.tape);
        let alone = self.start == 0 && self.recorder.recordings.load(Ordering::Relaxed) == 1;
        let cut = tape.cut;
        if alone { (tape.erase(), cut) } else { (tape.events[self.start..].to_vec(), 0) }
    }
}

impl Drop for Recording<'_> {
    fn drop(&mut self) {
        let mut tape = lock(&self.recorder.tape);
        if self.recorder.recordings.fetch_sub(1, Ordering::Relaxed) == 1 {
            tape.erase();
        }
    }
}
