//! `--trace`

use std::fs::{self, File, TryLockError};
use std::io::{Read, Write};
use std::path::Path;
use std::sync::{Mutex, PoisonError};

use shardwise::{Error, Log, Result, World, ensure};

use crate::{output, paths};

/// The most events that are kept of one rank.
const MOST_EVENTS: usize = 40_000;

/// The trace of one launch.
pub struct Trace<'a> {
    path: &'a Path,
    overwrite: bool,
    /// The logs of this process's ranks that failed, by rank. They can't be gathered any more.
    unwritten: Mutex<Vec<(usize, Log)>>,
}

impl<'a> Trace<'a> {
    pub fn new(path: &'a Path, overwrite: bool) -> Self {
        Self { path, overwrite, unwritten: Mutex::default() }
    }

    /// Runs a rank's `body`, and then writes the trace with the other ranks.
    pub fn of<T>(&self, world: &World, body: impl FnOnce() -> Result<T>) -> Result<T> {
        let _locked = (world.rank() == 0).then(|| self.claim()).transpose()?;
        // No rank starts work that a bad path would cut short.
        world.all().barrier()?.wait()?;
        let (result, log, left_out) = world.record_at_most(MOST_EVENTS, || Ok(body()))?;
        if left_out > 0 && world.rank() == 0 {
            output::note(format_args!(
                "the trace has the start and the end, and lacks {left_out} events of rank 0 between"
            ));
        }
        let result =
            result.and_then(|value| log.write_chrome_trace(world, self.path).map(|()| value));
        if result.is_err() {
            self.unwritten.lock().unwrap_or_else(PoisonError::into_inner).push((world.rank(), log));
        }
        result
    }

    /// Opens the file, if it is new or a trace, and locks it against other jobs.
    fn claim(&self) -> Result<File> {
        let (path, name) = (self.path, self.path.display());
        ensure!(
            !paths::is_reserved(path),
            "--trace {name} has the name of a file of a model or a checkpoint; choose another"
        );
        let (mut start, failed) = (Vec::new(), |cause| Error::io(path, cause));
        if path.is_file() && !self.overwrite {
            File::open(path)
                .and_then(|old| old.take(256).read_to_end(&mut start))
                .map_err(failed)?;
        }
        start.retain(|byte| !byte.is_ascii_whitespace());
        ensure!(
            start.is_empty() || start.starts_with(br#"{"traceEvents":"#),
            "won't replace {name}, which is no trace; choose another file, or use --overwrite"
        );
        let mut file = File::options().append(true).create(true).open(path).map_err(failed)?;
        let is_busy = path.is_file() && matches!(file.try_lock(), Err(TryLockError::WouldBlock));
        ensure!(!is_busy, "another job is tracing to {name}; choose another file");
        // Only writing shows a full disk.
        if path.is_file() && file.metadata().map_err(failed)?.len() == 0 {
            file.write_all(Log::chrome_trace([]).as_bytes()).map_err(failed)?;
        }
        Ok(file)
    }

    /// After a failure, the process of rank 0 writes what its ranks recorded, if they got to work.
    pub fn salvage(self) {
        let logs = self.unwritten.into_inner().unwrap_or_else(PoisonError::into_inner);
        if logs.iter().any(|(rank, log)| *rank == 0 && log.operators().next().is_some())
            && let Err(cause) =
                fs::write(self.path, Log::chrome_trace(logs.iter().map(|(_, log)| log)))
        {
            output::note(Error::io(self.path, cause));
        }
    }
}
