//! What the boards of a job's processes tell each other.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use shardwise_tensor::{Error, ErrorKind, Result};

use crate::collective::Signature;
use crate::group::Members;

/// Carries notices between the processes of a job.
///
/// This is all that a backend does towards mismatch checks, dead ranks and deadlocks. A notice is
/// a few hundred opaque bytes: one for each collective, to the group's members, and one to
/// everybody when a rank stalls or ends. When a peer's process dies, call
/// [`Board::lose`](super::Board::lose) after delivering what it sent.
pub trait Link: Send + Sync {
    /// Gets `message` to [`Board::deliver`](super::Board::deliver) in each process that runs one of
    /// the ranks `to`: once for each process, and after this process's earlier messages.
    ///
    /// It is called from any thread and must not wait for the receivers. A message to a process
    /// that has ended is dropped without an error.
    fn send(&self, to: &[usize], message: &[u8]) -> Result<()>;

    /// Delivers what has arrived. Waiting ranks call it often, so a link that has no thread of its
    /// own can make progress here.
    fn poll(&self) -> Result<()> {
        Ok(())
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Notice {
    /// A member's next call.
    Posted {
        members: Members,
        index: usize,
        signature: Arc<Signature>,
    },
    Stalled {
        rank: usize,
        stall: Stall,
    },
    /// The stall is of the rank's stream, and counts the calls that this has reached.
    Jammed {
        rank: usize,
        stall: Stall,
    },
    Resumed {
        rank: usize,
    },
    /// These rounds can never complete.
    Failed {
        rounds: Vec<(Members, u64)>,
        fault: Fault,
    },
    Left {
        rank: usize,
        fate: Fate,
    },
    Halted(Fault),
}

impl Notice {
    /// Whether it names only ranks of a job of `size`.
    pub fn fits(&self, size: usize) -> bool {
        let inside = |members: &Members| members.ranks.iter().all(|&rank| rank < size);
        match self {
            Self::Posted { members, index, .. } => inside(members) && *index < members.ranks.len(),
            Self::Stalled { rank, stall } | Self::Jammed { rank, stall } => {
                *rank < size && inside(&stall.members)
            }
            Self::Resumed { rank } | Self::Left { rank, .. } => *rank < size,
            Self::Failed { rounds, .. } => rounds.iter().all(|(members, _)| inside(members)),
            Self::Halted(_) => true,
        }
    }
}

/// Why a rank is not coming.
#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Fate {
    Returned,
    Failed(Fault),
    /// It missed a deadline.
    Silent(Fault),
    /// It has given up what it was doing, and waits for the other survivors.
    Regrouping,
}

/// A rank that has been waiting for a while, and can post nothing until its wait ends.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Stall {
    pub members: Members,
    pub number: u64,
    pub call: Arc<Signature>,
    /// How many calls it had posted in each of its groups.
    pub posted: Vec<(Members, u64)>,
}

/// An error that belongs to no one rank or call, and can cross processes.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Fault {
    kind: Kind,
    message: Arc<str>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
enum Kind {
    Mismatch,
    Timeout,
    PeerFailed,
    Aborted,
    Store,
    Network,
    Backend,
}

impl Fault {
    pub fn new(kind: ErrorKind, message: impl Into<Arc<str>>) -> Self {
        let kind = match kind {
            ErrorKind::Mismatch => Kind::Mismatch,
            ErrorKind::Timeout => Kind::Timeout,
            ErrorKind::PeerFailed => Kind::PeerFailed,
            ErrorKind::Aborted => Kind::Aborted,
            ErrorKind::Store => Kind::Store,
            ErrorKind::Network => Kind::Network,
            _ => Kind::Backend,
        };
        Self { kind, message: message.into() }
    }

    /// What the peers of `rank` are told when it ends with `error`. An error that is already about
    /// the job passes along unchanged, so the end of a chain still hears the root cause.
    pub fn echo(rank: usize, error: &Error) -> Self {
        use ErrorKind::{Aborted, Mismatch, PeerFailed, Timeout};
        let message = error.message();
        match (error.kind(), error.call()) {
            (kind @ (Mismatch | Timeout | PeerFailed | Aborted), _) => Self::new(kind, message),
            (_, Some(call)) => {
                Self::new(PeerFailed, format!("rank {rank} failed in {call}: {message}"))
            }
            (_, None) => Self::new(PeerFailed, format!("rank {rank} failed: {message}")),
        }
    }

    pub fn is_mismatch(&self) -> bool {
        matches!(self.kind, Kind::Mismatch)
    }

    #[cold]
    pub fn to_error(&self) -> Error {
        let kind = match self.kind {
            Kind::Mismatch => ErrorKind::Mismatch,
            Kind::Timeout => ErrorKind::Timeout,
            Kind::PeerFailed => ErrorKind::PeerFailed,
            Kind::Aborted => ErrorKind::Aborted,
            Kind::Store => ErrorKind::Store,
            Kind::Network => ErrorKind::Network,
            Kind::Backend => ErrorKind::Backend,
        };
        Error::new(kind, &*self.message)
    }
}
