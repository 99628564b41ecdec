//! Locks and threads, as this crate uses them.

use std::sync::{Mutex, MutexGuard, PoisonError};

use shardwise_tensor::{Error, ErrorKind};

/// Locks `mutex` even if a rank panicked with it: no update in this crate is left half done, and
/// the other ranks need the state to learn of the panic.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The error of a thread that could not be spawned.
pub(crate) fn no_thread(cause: std::io::Error) -> Error {
    Error::new(ErrorKind::Backend, format!("could not start a thread: {cause}"))
}
