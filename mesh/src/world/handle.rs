//! A collective that has been started.

use std::fmt;

use shardwise_tensor::seam::program::{self, Started};
use shardwise_tensor::{Call, Result, Tensor};

use super::rank::World;
use crate::backend::Transfer;
use crate::record::EventId;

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
    transfer: Box<dyn Transfer>,
}

impl Handle {
    pub(super) fn new(world: World, transfer: Box<dyn Transfer>, event: Option<EventId>) -> Self {
        let under_way = UnderWay { world, call: Call::current(), event, recorded: None, transfer };
        Self { under_way, unpack: Box::new(Ok) }
    }

    /// Has the wait appear in the programs that have the start.
    pub(super) fn recorded(mut self, started: Started) -> Self {
        self.under_way.recorded = Some(started);
        self
    }

    /// Gives the result another form when it arrives.
    pub(super) fn unpack<T>(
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
        let Self { under_way: UnderWay { world, call, event, recorded, transfer }, unpack } = self;
        let _call = Call::resume(call);
        world.state().adopt();
        let mut result = program::unrecorded(|| transfer.finish());
        if let Some(started) = recorded {
            result = result.and_then(|result| started.finish(result));
        }
        if let Some(event) = event {
            world.recorder().end(event);
        }
        result.and_then(unpack).map_err(|error| error.on_rank(world.rank()))
    }
}

impl<T> fmt::Debug for Handle<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Handle").field("call", &self.under_way.call).finish_non_exhaustive()
    }
}
