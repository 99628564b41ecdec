//! A collective that has been started.

use std::fmt;

use shardwise_tensor::{Call, Result, Tensor};

use crate::World;
use crate::backend::Transfer;
use crate::board::Ticket;
use crate::record::EventId;

/// A collective under way.
///
/// Handles may be waited on in any order, on any thread, or dropped. Peers never depend on it.
#[must_use = "a collective's result, and its errors, come from `wait`"]
pub struct Handle<T = Tensor> {
    started: Started,
    unpack: Box<dyn FnOnce(Tensor) -> Result<T> + Send>,
}

struct Started {
    world: World,
    call: Option<Call>,
    event: Option<EventId>,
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
        let started = Started { world, call: Call::current(), event, progress };
        Self { started, unpack: Box::new(Ok) }
    }

    /// Gives the result another form when it arrives.
    pub(crate) fn unpack<T>(
        self,
        unpack: impl FnOnce(Tensor) -> Result<T> + Send + 'static,
    ) -> Handle<T> {
        Handle { started: self.started, unpack: Box::new(unpack) }
    }
}

impl<T> Handle<T> {
    /// Waits for the other members and returns the result.
    ///
    /// Fails if they made another call, have failed or left, or don't arrive within the timeout.
    pub fn wait(self) -> Result<T> {
        let Self { mut started, unpack } = self;
        let _call = Call::resume(started.call);
        let progress = started.progress.take().expect("only `wait` takes the progress");
        let world = &started.world;
        let result = world.finish(progress);
        if let Some(event) = started.event {
            world.recorder().end(event);
        }
        result.and_then(unpack).map_err(|error| error.on_rank(world.rank()))
    }
}

impl Drop for Started {
    fn drop(&mut self) {
        if let Some(Progress::Checked(ticket, _) | Progress::Moving(ticket, _)) = &self.progress {
            ticket.abandon();
        }
    }
}

impl<T> fmt::Debug for Handle<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Handle").field("call", &self.started.call).finish_non_exhaustive()
    }
}
