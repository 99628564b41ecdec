//! `--trace`

use std::fs::{self, File};
use std::path::Path;
use std::sync::{Mutex, PoisonError};

use shardwise::{Error, Log, Result, World};

use crate::output;

/// The trace of one launch.
pub struct Trace<'a> {
    path: &'a Path,
    /// The logs of this process's ranks that failed, by rank. They can't be gathered any more.
    unwritten: Mutex<Vec<(usize, Log)>>,
}

impl<'a> Trace<'a> {
    pub fn new(path: &'a Path) -> Self {
        Self { path, unwritten: Mutex::default() }
    }

    /// Runs a rank's `body`, and then writes the trace with the other ranks.
    pub fn of<T>(&self, world: &World, body: impl FnOnce() -> Result<T>) -> Result<T> {
        if world.rank() == 0 {
            // A bad path is refused before the work.
            let opened = File::options().append(true).create(true).open(self.path);
            opened.map_err(|cause| Error::io(self.path, cause))?;
        }
        let (result, log) = world.record(|| Ok(body()))?;
        let result =
            result.and_then(|value| log.write_chrome_trace(world, self.path).map(|()| value));
        if result.is_err() {
            self.unwritten.lock().unwrap_or_else(PoisonError::into_inner).push((world.rank(), log));
        }
        result
    }

    /// After a failure, the process of rank 0 writes what its ranks recorded.
    pub fn salvage(self) {
        let logs = self.unwritten.into_inner().unwrap_or_else(PoisonError::into_inner);
        if logs.iter().any(|(rank, _)| *rank == 0)
            && let Err(cause) =
                fs::write(self.path, Log::chrome_trace(logs.iter().map(|(_, log)| log)))
        {
            output::note(Error::io(self.path, cause));
        }
    }
}
