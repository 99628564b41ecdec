//! Any collective as messages between pairs of members.
//!
//! An exchange is one stage of messages. So is a reduction: each member receives everybody's values
//! for the elements that it answers for, and folds them with [`reduce`], which makes results equal
//! to the threads backend's bit for bit. A large all-reduce adds a second stage, in which members
//! share their slices; each then moves as many bytes as on a ring.

use std::ops::Range;

use shardwise_tensor::seam::raw;
use shardwise_tensor::{Result, Tensor};

use crate::collective::{Pattern, ReduceOp, Split, reduce};
use crate::monitor::Check;

/// While a member would receive at most this much, one stage of an all-reduce beats two.
const ONE_STAGE_BYTES: usize = 64 << 10;

/// One member's buffers for a collective. They must outlive the messages that point into them.
pub(super) struct Relay {
    me: usize,
    /// Flat, as is `target`.
    source: Tensor,
    target: Tensor,
    /// The elements of `source` that go to each member.
    sent: Vec<Range<usize>>,
    /// The elements of `target` that come from each member.
    received: Vec<Range<usize>>,
    then: Then,
}

/// What follows the messages.
enum Then {
    Nothing,
    Reduce(ReduceOp),
    /// Reduce this member's slice, and share the slices in this buffer.
    Share(ReduceOp, Tensor),
}

/// Bytes on the tensors' device that go to, or come from, another member. There is at least one.
pub(super) struct Message {
    pub member: usize,
    pub start: *mut u8,
    pub bytes: usize,
}

impl Relay {
    /// Allocates what the collective needs.
    pub fn new(check: &Check, input: &Tensor) -> Result<Self> {
        let (me, members, signature) = (check.index(), check.ranks().len(), check.signature());
        let each = |range: &dyn Fn(usize) -> Range<usize>| Vec::from_iter((0..members).map(range));
        let buffer = |length| Tensor::empty(&[length], input.dtype(), input.device());
        let (length, row) = (input.numel(), input.shape().iter().skip(1).product::<usize>());
        let (sent, then) = match &signature.pattern {
            Pattern::AllReduce(op)
                if members == 2 || input.bytes() <= ONE_STAGE_BYTES / (members - 1) =>
            {
                (each(&|_| 0..length), Then::Reduce(*op))
            }
            Pattern::AllReduce(op) => {
                let slices = Split::balanced(length, members);
                (each(&|to| slices.range(to)), Then::Share(*op, buffer(length)?))
            }
            Pattern::ReduceScatter(op, split) => {
                let elements = |rows: Range<usize>| rows.start * row..rows.end * row;
                (each(&|to| elements(split.range(to))), Then::Reduce(*op))
            }
            _ => (each(&|to| signature.sent(me, to)), Then::Nothing),
        };
        // The input of a member that sends nothing may be a huge expanded scalar.
        let source = match sent.iter().all(Range::is_empty) {
            true => buffer(0)?,
            false => input.contiguous()?.reshape(&[length])?,
        };

        let kept = sent[me].len();
        let (received, target) = match (&then, &signature.pattern) {
            (_, Pattern::Broadcast { root }) if *root == me => (each(&|_| 0..0), source.clone()),
            (Then::Nothing, _) => (
                each(&|from| signature.received(me, from)),
                buffer(signature.result.iter().product())?,
            ),
            _ => {
                let place = |from: usize| (from - usize::from(from > me)) * kept;
                (each(&|from| place(from)..place(from) + kept), buffer((members - 1) * kept)?)
            }
        };
        Ok(Self { me, source, target, sent, received, then })
    }

    /// Moves the part of an exchange that stays here. Done after the sends, it overlaps their way.
    pub fn keep_own(&mut self) -> Result<()> {
        match (&self.then, &self.received[self.me]) {
            (Then::Nothing, own) if !own.is_empty() => {
                self.target.write(&[own.start], &slice(&self.source, &self.sent[self.me])?)
            }
            _ => Ok(()),
        }
    }

    /// What this stage sends.
    pub fn sends(&self) -> Result<Vec<Message>> {
        self.messages(&self.source, &self.sent)
    }

    /// What this stage receives. Nothing else reads those bytes until the stage is over.
    pub fn receives(&self) -> Result<Vec<Message>> {
        self.messages(&self.target, &self.received)
    }

    /// Whether this is the last stage.
    pub fn is_last(&self) -> bool {
        !matches!(self.then, Then::Share(..))
    }

    /// The stage that follows this one's messages.
    pub fn next(self) -> Result<Self> {
        let reduced = self.result()?;
        let Then::Share(_, mut target) = self.then else { return Ok(self) };
        target.write(&[self.sent[self.me].start], &reduced)?;
        let sent = vec![0..reduced.numel(); self.sent.len()];
        let (me, received) = (self.me, self.sent);
        Ok(Self { me, source: reduced, target, sent, received, then: Then::Nothing })
    }

    /// The flat result of this stage, once its messages have arrived.
    pub fn result(&self) -> Result<Tensor> {
        let (Then::Reduce(op) | Then::Share(op, _)) = self.then else {
            return Ok(self.target.clone());
        };
        let piece = |from| match from == self.me {
            true => slice(&self.source, &self.sent[from]),
            false => slice(&self.target, &self.received[from]),
        };
        let pieces = (0..self.sent.len()).map(piece).collect::<Result<Vec<_>>>()?;
        reduce(op, &Vec::from_iter(&pieces))
    }

    /// Members start with their next neighbour, so that they do not all write to one at once.
    fn messages(&self, buffer: &Tensor, ranges: &[Range<usize>]) -> Result<Vec<Message>> {
        let (start, size) = (raw::as_ptr(buffer)?.cast_mut(), buffer.dtype().size());
        let others = (self.me + 1..ranges.len()).chain(0..self.me);
        let message = |member: usize| Message {
            member,
            start: start.wrapping_add(ranges[member].start * size),
            bytes: ranges[member].len() * size,
        };
        Ok(others.map(message).filter(|message| message.bytes > 0).collect())
    }
}

fn slice(flat: &Tensor, range: &Range<usize>) -> Result<Tensor> {
    flat.narrow(0, range.start, range.len())
}
