//! The one error type of every Shardwise crate.

use std::fmt;
use std::path::Path;

use crate::Call;

/// The result of anything in Shardwise that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, for programs to match on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A bad argument: shapes that don't fit, an unknown axis, a malformed file.
    Usage,
    /// Ranks disagree on a collective, or wait for each other in a cycle.
    Mismatch,
    /// A rank did not arrive before the deadline.
    Timeout,
    /// Another rank failed, panicked or left early.
    PeerFailed,
    /// The job was told to stop.
    Aborted,
    /// A device or its library failed, is missing, or is out of memory.
    Backend,
    /// The store through which ranks meet refused a request.
    Store,
    /// A connection failed.
    Network,
    /// A file could not be read or written.
    Io,
}

/// A failure, with its kind and, where they are known, the rank and the user's call.
///
/// ```
/// # use shardwise_tensor::{ErrorKind, Tensor};
/// let error = Tensor::from_vec(vec![1_f32, 2.0, 3.0], &[2, 2]).unwrap_err();
/// assert_eq!(error.kind(), ErrorKind::Usage);
/// ```
#[derive(Clone)]
pub struct Error(Box<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    message: String,
    rank: Option<usize>,
    call: Option<Call>,
}

impl Error {
    /// An error that belongs to the [`Call`] that is open on this thread.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Box::new(Details { kind, message: message.into(), rank: None, call: Call::current() }))
    }

    /// A failure to read or write `path`.
    pub fn io(path: impl AsRef<Path>, cause: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Io, format!("{}: {cause}", path.as_ref().display()))
    }

    /// Names the rank on which this happened, unless one is named already.
    #[must_use]
    pub fn on_rank(mut self, rank: usize) -> Self {
        self.0.rank.get_or_insert(rank);
        self
    }

    /// Puts `subject` (a parameter, a file, a plan's key) before the message.
    #[must_use]
    pub fn about(mut self, subject: impl fmt::Display) -> Self {
        self.0.message = format!("{subject}: {}", self.0.message);
        self
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The cause in words, without the rank or the call.
    pub fn message(&self) -> &str {
        &self.0.message
    }

    /// The rank on which this happened.
    pub fn rank(&self) -> Option<usize> {
        self.0.rank
    }

    /// The user's call that failed.
    pub fn call(&self) -> Option<Call> {
        self.0.call
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Details { message, rank, call, .. } = &*self.0;
        let gap = if message.contains('\n') { '\n' } else { ' ' };
        match (rank, call) {
            (Some(rank), Some(call)) => write!(f, "{message}{gap}(rank {rank}, in {call})"),
            (Some(rank), None) => write!(f, "{message}{gap}(rank {rank})"),
            (None, Some(call)) => write!(f, "{message}{gap}(in {call})"),
            (None, None) => f.write_str(message),
        }
    }
}

// `main` and `unwrap` print errors with `Debug`, so it is written for people too.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.0.kind)
    }
}

// Nothing converts into it with `From`. One such impl would stop the compiler from inferring the
// error type of users' closures such as `|x| Ok(f(x)?)`.
impl std::error::Error for Error {}

/// Makes an [`Error`] of kind [`ErrorKind::Usage`], with the arguments of `format!`.
#[macro_export]
macro_rules! usage {
    ($($message:tt)+) => {
        $crate::Error::new($crate::ErrorKind::Usage, ::std::format!($($message)+))
    };
}

/// Returns a [`usage!`] error unless the condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return ::std::result::Result::Err($crate::usage!($($message)+));
        }
    };
}
