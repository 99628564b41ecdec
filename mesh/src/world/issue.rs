//! A collective as a value, and the one function that starts one.

use std::fmt;
use std::sync::Arc;

use shardwise_tensor::context::{CAUSE, Cause, LABELS};
use shardwise_tensor::seam::program::{self, Communication, Started};
use shardwise_tensor::seam::raw;
use shardwise_tensor::{Result, Tensor};

use super::handle::Handle;
use super::rank::World;
use crate::claims::Site;
use crate::collective::{Pattern, Shape, Signature, Whole};
use crate::monitor::Membership;

/// All of a collective but its input. Its arguments are valid.
#[derive(Clone)]
pub(super) struct CollectiveCall {
    pub world: World,
    pub membership: Arc<Membership>,
    pub pattern: Pattern,
    /// The shape of what arrives here.
    pub result: Shape,
}

impl CollectiveCall {
    /// Starts it. Every collective, and every replay of one, comes through here.
    pub fn issue(self, input: &Tensor) -> Result<Handle> {
        // A group of one gives its input back, which a replay does by itself.
        if self.membership.members.ranks.len() == 1 || !program::is_recording() {
            return self.post(input);
        }
        // What a backend holds must not look like a tensor that the recorded closure has kept.
        let handle = program::unrecorded(|| self.clone().post(&raw::lend(input)))?;
        let is_read = CAUSE.get() == Cause::Read;
        Ok(handle.recorded(Started::record(Arc::new(Recorded { call: self, is_read }), input)))
    }

    fn post(self, input: &Tensor) -> Result<Handle> {
        let (Self { world, membership, pattern, result }, labels) = (self, LABELS.get());
        world.state().adopt();
        let signature = Signature {
            pattern,
            dtype: input.dtype(),
            shape: input.shape().into(),
            result,
            meta: input.is_meta(),
            narrow: labels.narrow && input.dtype() != input.dtype().accumulator(),
            journal: labels.whole.as_ref().map(|_| world.journal().clone()),
            subject: labels.subject,
            whole: labels.whole.map(|whole| Whole {
                shape: whole.shape.clone(),
                cuts: whole.cuts,
                origin: whole.origin,
            }),
            group: membership.name.clone(),
            site: Site::current(),
        };
        let started = world.start(&membership, signature, input);
        let (transfer, event) = started.map_err(|error| error.on_rank(world.rank()))?;
        Ok(Handle::new(world, transfer, event))
    }
}

struct Recorded {
    call: CollectiveCall,
    is_read: bool,
}

impl Communication for Recorded {
    fn start(&self, input: &Tensor) -> Result<Box<dyn FnOnce() -> Result<Tensor>>> {
        let handle = self.call.clone().issue(input)?;
        Ok(Box::new(move || handle.wait()))
    }

    /// The peer of a send or a receive need not be recomputing, and the host has had what it read.
    fn is_recomputed(&self) -> bool {
        !self.is_read
            && !matches!(self.call.pattern, Pattern::Send | Pattern::Recv | Pattern::Barrier)
    }

    fn ranks(&self) -> &[usize] {
        &self.call.membership.members.ranks
    }

    fn flat(&self, elements: usize) -> Option<Arc<dyn Communication>> {
        let call = CollectiveCall { result: [elements][..].into(), ..self.call.clone() };
        matches!(call.pattern, Pattern::AllReduce(_)).then(|| Arc::new(Self { call, ..*self }) as _)
    }
}

impl fmt::Debug for Recorded {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let CollectiveCall { pattern, result, membership, .. } = &self.call;
        write!(f, "{pattern:?} to {result:?} over {:?}", membership.members)
    }
}

impl fmt::Display for Recorded {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} over {}", self.call.pattern, self.call.membership.name)
    }
}
