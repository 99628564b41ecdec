//! A collective that has been started.

use std::fmt;

use shardwise_tensor::seam::program::{self, Started};
use shardwise_tensor::{Call, Result, Tensor};

use crate::backend::Transfer;
use crate::board::Ticket;
use crate::record::EventId;
use crate::{World, world};

/// A collective under way.
///
/// Handles may be waited on in any order, on any thread, or dropped. Peers never depend on it.
#[must_use = "a collective's result, and its errors, come from `wait`"]
pub struct Handle<T = Tensor> {
    under_way: UnderWay,
    unpack: Box<dyn FnOnce(Tensor) -> Result<T> + Send>,
}

struct UnderWay {
    world: World,
    call: Option<Call>,
    event: Option<EventId>,
    recorded: Option<Started>,
    /// Taken by `wait`.
    progress: Option<Progress>,
}

/// Where a result will come from.
pub(crate) enum Progress {
    /// Nobody else is involved.
    Done(Tensor),
    /// A fake world's result, and the call's place in its schedule. The input is held as long as a
    /// real backend would hold it.
    Faked { result: Tensor, step: Option<usize>, _input: Tensor },
    /// A shape-only result, which is returned once the members agree.
    Checked(Ticket, Tensor),
    /// The backend is at work.
    Moving(Ticket, Box<dyn Transfer>),
}

impl Handle {
    pub(crate) fn new(world: &World, progress: Progress, event: Option<EventId>) -> Self {
        let (world, progress) = (world.clone(), Some(progress));
        let under_way = UnderWay { world, call: Call::current(), event, recorded: None, progress };
        Self { under_way, unpack: Box::new(Ok) }
    }

    /// Has the wait appear in the programs that have the start.
    pub(super) fn recorded(mut self, started: Started) -> Self {
        self.under_way.recorded = Some(started);
        self
    }

    /// Gives the result another form when it arrives.
    pub(crate) fn unpack<T>(
        self,
        unpack: impl FnOnce(Tensor) -> Result<T> + Send + 'static,
    ) -> Handle<T> {
        Handle { under_way: self.under_way, unpack: Box::new(unpack) }
    }
}

impl<T> Handle<T> {
    /// Waits for the other members and returns the result.
    ///
    /// Fails if they made another call, have failed or left, or don't arrive within the timeout.
    pub fn wait(self) -> Result<T> {
        let Self { mut under_way, unpack } = self;
        let _call = Call::resume(under_way.call);
        let progress = under_way.progress.take().expect("only `wait` takes the progress");
        let world = &under_way.world;
        world::rank_of(world).adopt();
        let mut result = program::unrecorded(|| world.finish(progress));
        if let Some(started) = under_way.recorded.take() {
            result = result.and_then(|result| started.finish(result));
        }
        if let Some(event) = under_way.event {
            world.recorder().end(event);
        }
        result.and_then(unpack).map_err(|error| error.on_rank(world.rank()))
    }
}

impl Drop for UnderWay {
    fn drop(&mut self) {
        if let Some(Progress::Checked(ticket, _) | Progress::Moving(ticket, _)) = &self.progress {
            ticket.abandon();
        }
    }
}

impl<T> fmt::Debug for Handle<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Handle").field("call", &self.under_way.call).finish_non_exhaustive()
    }
}
