//! The time that a fake rank's shape-only work would take.
//!
//! The rank has two streams, as on NCCL. Kernels follow one another on the first. A collective starts on
//! the second once the kernels and the collectives before it have ended, and a wait holds up the first.
//!
//! ```text
//! kernels      [layer 1 ][layer 2 ]    [layer 3 ]
//! collectives  [gather 2][gather 3     ]
//! ```

use std::collections::{BTreeMap, HashMap};
use std::ops::AddAssign;
use std::sync::{Arc, Mutex};

use shardwise_tensor::context;
use shardwise_tensor::seam::meter::Meter;

use crate::collective::{Pattern, Signature};
use crate::hardware::{Rates, Spread};
use crate::members::GroupId;
use crate::monitor::Membership;
use crate::sync::lock;

/// What a rank did in some stretch of its program.
#[derive(Clone, Debug, Default)]
pub struct Tally {
    /// The time on the stream of kernels. Waits for messages are not in it.
    pub seconds: f64,
    /// The part of that before its first collective.
    pub lead_seconds: Option<f64>,
    /// The longest that a send or a receive takes.
    pub message_seconds: f64,
    /// Floating-point operations, with no discount for a mask.
    pub flops: u128,
    /// The number of collectives, by name.
    pub collectives: BTreeMap<&'static str, usize>,
    /// The bytes received, by the axes of the group.
    pub bytes: BTreeMap<Arc<[String]>, usize>,
}

impl AddAssign<&Tally> for Tally {
    fn add_assign(&mut self, other: &Tally) {
        self.lead_seconds =
            self.lead_seconds.or(other.lead_seconds.map(|lead| self.seconds + lead));
        self.seconds += other.seconds;
        self.message_seconds = self.message_seconds.max(other.message_seconds);
        self.flops = self.flops.saturating_add(other.flops);
        other
            .collectives
            .iter()
            .for_each(|(name, count)| *self.collectives.entry(name).or_default() += count);
        other.bytes.iter().for_each(|(axes, bytes)| self.receive(axes, *bytes));
    }
}

impl Tally {
    fn receive(&mut self, axes: &Arc<[String]>, bytes: usize) {
        let total = self.bytes.entry(axes.clone()).or_default();
        *total = total.saturating_add(bytes);
    }
}

/// The clocks of a rank's two streams.
#[derive(Debug)]
pub struct Timeline {
    rates: Rates,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    kernels: f64,
    collectives: f64,
    /// When the lap began, and what it has had so far.
    lap: (f64, Tally),
    spreads: HashMap<GroupId, Spread>,
}

/// A collective on the timeline, and when it ends.
pub(crate) struct Timed(Arc<Timeline>, f64);

impl Timeline {
    /// Runs `body`, whose work on this thread goes on a new timeline. Masks are taken to leave the share
    /// `unmasked` of attention's scores.
    pub fn play<T>(rates: &Rates, unmasked: f64, body: impl FnOnce(&Arc<Timeline>) -> T) -> T {
        let timeline = Arc::new(Self { rates: rates.clone(), state: Mutex::default() });
        let metered = timeline.clone();
        let _meter = context::provide(Meter(Box::new(move |load| {
            let state = &mut *lock(&metered.state);
            state.kernels += metered.rates.kernel(&load, unmasked);
            state.lap.1.flops = state.lap.1.flops.saturating_add(load.flops);
        })));
        let _timeline = context::provide::<Self>(timeline.clone());
        body(&timeline)
    }

    /// What has happened since the last lap.
    pub fn lap(&self) -> Tally {
        let state = &mut *lock(&self.state);
        let (start, tally) = std::mem::replace(&mut state.lap, (state.kernels, Tally::default()));
        Tally { seconds: state.kernels - start, ..tally }
    }

    /// Puts a call by the member at `index` on this thread's timeline, if it has one.
    pub(crate) fn start(group: &Membership, index: usize, call: &Signature) -> Option<Timed> {
        let timeline = context::provided::<Self>()?;
        let (rates, members, mut guard) = (&timeline.rates, &group.members, lock(&timeline.state));
        let State { kernels, collectives, lap: (start, tally), spreads } = &mut *guard;
        let bytes = call.bytes(index, members.ranks.len());
        *tally.collectives.entry(call.pattern.kind().name()).or_default() += 1;
        tally.receive(&group.axes, bytes);

        let spread = *spreads.entry(members.id()).or_insert_with(|| rates.spread(&members.ranks));
        let seconds = match call.pattern {
            // Only the schedule knows when the other end is ready.
            Pattern::Send | Pattern::Recv => {
                tally.message_seconds =
                    tally.message_seconds.max(rates.exchange(bytes as f64, spread));
                return None;
            }
            Pattern::AllGather(_) | Pattern::AllReduce(_) | Pattern::ReduceScatter(..) => {
                rates.ring(bytes as f64, spread)
            }
            _ => rates.exchange(bytes as f64, spread),
        };
        tally.lead_seconds.get_or_insert(*kernels - *start);
        let end = collectives.max(*kernels) + seconds;
        *collectives = end;
        drop(guard);
        Some(Timed(timeline, end))
    }
}

impl Timed {
    pub fn wait(self) {
        let state = &mut *lock(&self.0.state);
        state.kernels = state.kernels.max(self.1);
    }
}
