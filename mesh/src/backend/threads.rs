//! Ranks as threads of one process.
//!
//! Each member posts its input with its call, and builds its own result from what the others
//! posted. Nobody does anything for a peer after posting, so a late or dropped handle holds nobody
//! up. Only tensor operations are used, so any device works.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use shardwise_tensor::context::UNCOUNTED;
use shardwise_tensor::{DType, Device, Result, Tensor, ensure};
use smallvec::{SmallVec, smallvec};

use super::checked::{Checks, Transport, checked};
use super::interface::{Endpoint, Job};
use super::settings::{Backend, DeviceKind, Settings};
use crate::collective::{Pattern, ReduceOp, Shape, Split, reduce, rows};
use crate::monitor::{Check, Checker};

/// The most ranks that run as threads.
const MAX_THREAD_RANKS: usize = 1024;

/// From this size on, the members of an all-reduce share out the work.
const SHARED_BYTES: usize = 32 << 10;

pub(super) struct ThreadsJob(DeviceKind);

impl ThreadsJob {
    pub(super) fn new(&Settings { ranks, device, .. }: &Settings) -> Result<Self> {
        ensure!(
            ranks <= MAX_THREAD_RANKS,
            "{ranks} ranks are too many to run as threads (the limit is {MAX_THREAD_RANKS}); \
             the fake backend plays one rank of a larger world"
        );
        Ok(Self(device))
    }
}

impl Job for ThreadsJob {
    fn backend(&self) -> Backend {
        Backend::Threads
    }

    fn connect(&self, checker: &Arc<Checker>) -> Result<(Device, Box<dyn Endpoint>)> {
        let device = match self.0 {
            DeviceKind::Cpu => Device::Cpu,
            DeviceKind::Cuda => Device::Cuda(0),
        };
        // A missing device is reported here rather than by the body's first operator.
        Tensor::empty(&[1], DType::U8, device)?;
        Ok((device, checked(checker, Checks::WithInput, SharedMemory)))
    }
}

struct SharedMemory;

/// As on every backend, a rank's memory counts the input and the result from the start of a
/// collective to its end. The posted copies are not counted, so a dry run gives the same peak.
struct Buffers {
    mine: Tensor,
    room: Tensor,
}

impl Transport for SharedMemory {
    type Work = Buffers;

    fn start(&self, check: &Check, input: &Tensor) -> Result<Buffers> {
        let room = Tensor::empty(&check.signature().result, input.dtype(), Device::Meta)?;
        Ok(Buffers { mine: input.clone(), room })
    }

    fn finish(Buffers { mine, room }: Buffers, check: &Check) -> Result<Tensor> {
        let (me, members) = (check.index(), check.ranks().len());
        let inputs = (0..members).map(|member| check.input(member));
        drop(room);
        match &check.signature().pattern {
            // Between two members, sharing out would touch more memory than it saves.
            Pattern::AllReduce(op) if members > 2 && mine.bytes() >= SHARED_BYTES => {
                all_reduce_in_slices(check, *op)
            }
            Pattern::AllReduce(op) if inputs.clone().all(|x| x.device() == mine.device()) => {
                reduce(*op, &inputs.collect::<SmallVec<[_; 8]>>())
            }
            Pattern::AllReduce(op) => reduce_inputs(check, *op, |x| Ok(Cow::Borrowed(x))),
            Pattern::ReduceScatter(op, split) => {
                reduce_inputs(check, *op, |x| take_rows(x, split.range(me)))
            }
            Pattern::Broadcast { root } if *root == me => Ok(mine),
            _ => exchange(check),
        }
    }
}

/// Reduces the same part of every member's input, on this member's device.
fn reduce_inputs<'a>(
    check: &'a Check,
    op: ReduceOp,
    part: impl Fn(&'a Tensor) -> Result<Cow<'a, Tensor>>,
) -> Result<Tensor> {
    let device = check.input(check.index()).device();
    let mut pieces = SmallVec::<[_; 4]>::new();
    for member in 0..check.ranks().len() {
        pieces.push(on_device(part(check.input(member))?, device)?);
    }
    reduce(op, &pieces.iter().map(AsRef::as_ref).collect::<SmallVec<[_; 8]>>())
}

/// Each member starts with its own slice, then takes the others', reducing those that nobody has
/// begun. Slices are cut along one dim, which copies nothing whatever the strides.
fn all_reduce_in_slices(check: &Check, op: ReduceOp) -> Result<Tensor> {
    let (me, members) = (check.index(), check.ranks().len());
    let mine = check.input(me);
    let shape = mine.shape();
    let enough = |&dim: &usize| shape[dim] >= 4 * members;
    let longest = (0..shape.len()).max_by_key(|&dim| shape[dim]);
    let dim = (0..shape.len()).find(enough).or(longest).unwrap_or(0);
    let split = Split::balanced(shape[dim], members);

    let mut result = Tensor::empty(shape, mine.dtype(), mine.device())?;
    let mut starts: Shape = smallvec![0; shape.len()];
    for member in (me..members).chain(0..me) {
        let part = split.range(member);
        let slice = check.shared(member).get_or_init(|| {
            // The slice is the group's, whichever member gets to it first.
            let _uncounted = UNCOUNTED.set(true);
            reduce_inputs(check, op, |x| x.narrow(dim, part.start, part.len()).map(Cow::Owned))
        });
        let slice = slice.as_ref().map_err(Clone::clone)?;
        starts[dim] = part.start;
        result.write(&starts, &*on_device(Cow::Borrowed(slice), mine.device())?)?;
    }
    Ok(result)
}

/// Copies what each member sends here, so that the result is charged to this rank and keeps no
/// peer's storage alive.
fn exchange(check: &Check) -> Result<Tensor> {
    let (me, signature) = (check.index(), check.signature());
    let device = check.input(me).device();
    let mut result = Tensor::empty(&signature.result, signature.dtype, device)?;
    let mut starts: Shape = smallvec![0; result.ndim()];
    for member in 0..check.ranks().len() {
        let sent = check.signature_of(member).sent_rows(member, me);
        if sent.is_empty() {
            continue;
        }
        if let Some(start) = starts.first_mut() {
            *start = signature.received_rows(me, member).start;
        }
        result.write(&starts, &*on_device(take_rows(check.input(member), sent)?, device)?)?;
    }
    Ok(result)
}

fn take_rows(tensor: &Tensor, range: Range<usize>) -> Result<Cow<'_, Tensor>> {
    if range.len() == rows(tensor.shape()) {
        return Ok(Cow::Borrowed(tensor));
    }
    tensor.narrow(0, range.start, range.len()).map(Cow::Owned)
}

fn on_device(tensor: Cow<'_, Tensor>, device: Device) -> Result<Cow<'_, Tensor>> {
    if tensor.device() == device { Ok(tensor) } else { tensor.to_device(device).map(Cow::Owned) }
}
