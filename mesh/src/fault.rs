//! The one form in which an error travels between ranks.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use shardwise_tensor::Error;
use shardwise_tensor::ErrorKind::{self, *};

/// A kind travels as its place in this list.
const KINDS: [ErrorKind; 9] =
    [Backend, Usage, Mismatch, Timeout, PeerFailed, Aborted, Store, Network, Io];

/// An error without its call, which means nothing on another rank.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Fault {
    kind: usize,
    message: Arc<str>,
}

impl Fault {
    pub fn new(kind: ErrorKind, message: impl Into<Arc<str>>) -> Self {
        Self { kind: KINDS.iter().position(|&it| it == kind).unwrap_or(0), message: message.into() }
    }

    pub fn of(error: &Error) -> Self {
        Self::new(error.kind(), error.message())
    }

    /// What the peers of `rank` are told when it ends with `error`. An error that is already about
    /// the job passes along unchanged, so the end of a chain still hears the root cause.
    pub fn echo(rank: usize, error: &Error) -> Self {
        let message = error.message();
        match (error.kind(), error.call()) {
            (Mismatch | Timeout | PeerFailed | Aborted, _) => Self::of(error),
            (_, Some(call)) => {
                Self::new(PeerFailed, format!("rank {rank} failed in {call}: {message}"))
            }
            (_, None) => Self::new(PeerFailed, format!("rank {rank} failed: {message}")),
        }
    }

    pub fn kind(&self) -> ErrorKind {
        KINDS.get(self.kind).copied().unwrap_or(Backend)
    }

    #[cold]
    pub fn to_error(&self) -> Error {
        Error::new(self.kind(), &*self.message)
    }
}
