//! What moves and reduces buffers.
//!
//! A backend is three small things:
//!
//! | trait | one for each | job |
//! |---|---|---|
//! | [`Job`] | process | says which ranks run here, and connects each |
//! | [`Transport`] | rank | all-reduce, reduce-scatter and a general exchange |
//! | [`Link`](crate::board::Link) | process among several | carries notices between boards |
//!
//! Everything else is above it. Arguments are validated before a transport sees them. The
//! [`Board`] numbers the calls, compares their signatures, notices dead ranks and deadlocks, and
//! keeps the deadline. A transport never sees a barrier, a group of one or a shape-only tensor.

mod choice;
#[cfg(feature = "mpi")]
mod mpi;
#[cfg(feature = "cuda")]
mod nccl;
#[cfg(feature = "mpi")]
mod relay;
mod threads;

use std::fmt;
use std::ops::Range;
use std::str::FromStr;
use std::sync::Arc;

use shardwise_tensor::seam::fused;
use shardwise_tensor::{Binary, Device, Error, Result, Tensor, usage};

use crate::board::{Board, Seat, Ticket};
use crate::{Launcher, ReduceOp};

/// How ranks communicate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Backend {
    /// Ranks are threads of this process, and read each other's memory.
    Threads,
    /// Ranks are GPUs, as threads or processes.
    Nccl,
    /// Ranks are CPU processes, started by `mpirun`.
    Mpi,
    /// One rank plays its part alone. Collectives give shape-only tensors.
    Fake,
}

/// What kind of device each rank computes on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DeviceKind {
    /// The processor.
    #[default]
    Cpu,
    /// An NVIDIA GPU.
    Cuda,
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Threads => "threads",
            Self::Nccl => "nccl",
            Self::Mpi => "mpi",
            Self::Fake => "fake",
        })
    }
}

impl FromStr for Backend {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        [Self::Threads, Self::Nccl, Self::Mpi, Self::Fake]
            .into_iter()
            .find(|backend| backend.to_string().eq_ignore_ascii_case(text))
            .ok_or_else(|| usage!("unknown backend {text:?}: use threads, nccl, mpi or fake"))
    }
}

impl fmt::Display for DeviceKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Cpu => "cpu",
            Self::Cuda => "cuda",
        })
    }
}

impl FromStr for DeviceKind {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        [Self::Cpu, Self::Cuda]
            .into_iter()
            .find(|kind| kind.to_string().eq_ignore_ascii_case(text))
            .ok_or_else(|| usage!("unknown device {text:?}: use cpu or cuda"))
    }
}

/// What a [`Launch`](crate::Launch) asks of a backend.
#[derive(Clone, Debug)]
pub struct Settings {
    /// The number of ranks in the whole job.
    pub ranks: usize,
    /// What they compute on.
    pub device: DeviceKind,
    /// The backend that was asked for, if any was.
    pub backend: Option<Backend>,
    /// Whether calls must be compared before any result is returned.
    pub synchronous_checks: bool,
}

/// Picks the backend and joins the job, on the thread that called `Launch::run`.
///
/// A job of several processes calls [`Board::attach`] here. Whatever blocks goes through
/// [`Board::poll_until`], so that the timeout and an abort cover initialisation too.
#[cfg_attr(not(any(feature = "cuda", feature = "mpi")), expect(unused_variables))]
pub(crate) fn open(settings: &Settings, board: &Arc<Board>) -> Result<Box<dyn Job>> {
    let launcher = Launcher::detect()?;
    match choice::choose(settings, launcher.as_ref(), visible_gpus)? {
        Backend::Threads => Ok(Box::new(threads::ThreadsJob::new(settings)?)),
        #[cfg(feature = "mpi")]
        Backend::Mpi => Ok(Box::new(mpi::MpiJob::new(board)?)),
        #[cfg(feature = "cuda")]
        Backend::Nccl => Ok(Box::new(nccl::NcclJob::new(settings, launcher, board)?)),
        other => Err(choice::not_built(other, launcher.as_ref())),
    }
}

fn visible_gpus() -> usize {
    #[cfg(feature = "cuda")]
    if let Ok(count) = shardwise_tensor::seam::raw::Gpu::count() {
        return count;
    }
    0
}

/// This process's part in a job. Each of its ranks gets a thread.
pub trait Job: Sync {
    /// Which backend this is.
    fn backend(&self) -> Backend;

    /// The ranks that run in this process.
    fn local_ranks(&self) -> Range<usize>;

    /// How many ranks share the cores that this process may use.
    fn ranks_on_host(&self) -> usize {
        self.local_ranks().len()
    }

    /// Makes a rank's device and transport. It runs on that rank's thread, before its body.
    fn connect(&self, seat: &Arc<Seat>) -> Result<(Device, Box<dyn Transport>)>;

    /// Leaves the job, once every local rank has ended and told the board so.
    fn close(&self, _failure: Option<&Error>) -> Result<()> {
        Ok(())
    }
}

/// When the members' signatures are compared, relative to the work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Checks {
    /// The input is posted on the board with the signature, for peers to read with
    /// [`Ticket::input`]. [`Transfer::finish`] is called once the members agree.
    WithInput,
    /// [`Transfer::finish`] is called once the members agree. If mismatched calls would harm the
    /// library, hold the work back until [`Ticket::verdict`] allows it.
    Before,
    /// [`Transfer::finish`] is called without waiting. A failed check surfaces at a later
    /// collective, at the latest the first in another group, or in `World::synchronize`, which every
    /// read goes through. [`Settings::synchronous_checks`] makes this behave as `Before`.
    Beside,
}

/// Moves and reduces one rank's buffers.
pub trait Transport: Send + Sync {
    /// When this transport wants the members' calls compared.
    fn checks(&self) -> Checks;

    /// Starts a collective whose signature has just been posted, without waiting for peers.
    ///
    /// There are three primitives, told apart by `ticket.signature().pattern`:
    ///
    /// - `AllReduce` and `ReduceScatter`. Results must be those of [`reduce`] up to the order of
    ///   summation, and bit-identical on all members.
    /// - Any other pattern is an exchange. `Signature::sent` gives the elements of the contiguous
    ///   input that go to each member, and `Signature::received` where each member's land in the
    ///   result, which they fill exactly. A transport may use a native all-gather or broadcast
    ///   where the pattern is one.
    ///
    /// The communicator is identified by [`Ticket::ranks`], in that order. A send and its receive
    /// are an exchange between the two ranks `[sender, receiver]`, numbered apart from that pair's
    /// collectives ([`Ticket::is_point_to_point`]). `input` may be strided or empty, and must not
    /// be changed unless nobody else holds it.
    fn start(&self, ticket: &Ticket, input: &Tensor) -> Result<Box<dyn Transfer>>;

    /// Waits for the work that was started, under the deadline. The checks have passed by then.
    fn synchronize(&self) -> Result<()> {
        Ok(())
    }

    /// Frees the communicators; called once. After a `failure`, it must not wait for peers.
    fn shutdown(&self, _failure: Option<&Error>) -> Result<()> {
        Ok(())
    }
}

/// A collective under way. If it is dropped or finished late, peers still get their results.
pub trait Transfer: Send {
    /// The result, of shape `ticket.signature().result`. Waiting goes through
    /// [`Ticket::poll_until`].
    fn finish(self: Box<Self>, ticket: &Ticket) -> Result<Tensor>;
}

/// What reducing `pieces` means on every backend: in order, half precision rounded once.
pub fn reduce(op: ReduceOp, pieces: &[&Tensor]) -> Result<Tensor> {
    let (ReduceOp::Avg, [first, ..]) = (op, pieces) else {
        return fused::combine(op.reduction(), pieces);
    };
    // The sum may overflow a half-precision type in which the average fits.
    let dtype = first.dtype();
    let wide: Vec<_> =
        pieces.iter().map(|x| x.to_dtype(dtype.accumulator())).collect::<Result<_>>()?;
    fused::combine(op.reduction(), &Vec::from_iter(&wide))?
        .binary_scalar(Binary::Div, pieces.len().into())?
        .to_dtype(dtype)
}
