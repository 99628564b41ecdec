//! What a launch asks of a backend.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use shardwise_tensor::{Error, Result, usage};

use crate::abort::Abort;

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

/// A launch's options, with the defaults filled in.
#[derive(Clone, Debug)]
pub(crate) struct Settings {
    /// The number of ranks in the whole job.
    pub ranks: usize,
    pub device: DeviceKind,
    /// The backend that was asked for, if any was.
    pub backend: Option<Backend>,
    /// Whether calls must be compared before any result is returned.
    #[cfg_attr(not(feature = "cuda"), expect(dead_code, reason = "only NCCL has a choice"))]
    pub synchronous_checks: bool,
    pub timeout: Duration,
    pub abort: Abort,
}
