//! How the processes of a job part.

use std::thread;
use std::time::Duration;

use shardwise_tensor::{Error, Result};

use super::{Board, Fate};
use crate::lock;
use crate::stopwatch::Stopwatch;

/// How long the others are waited for once the job has failed. It lets ranks that meet the same
/// error end together, in good order.
const FAREWELL: Duration = Duration::from_secs(3);

impl Board {
    /// Waits, once the local ranks have ended, until `staying` names no rank; returns its last word.
    ///
    /// While all is well there is no deadline, since a rank may work on alone for as long as it
    /// likes, as it may on threads.
    pub(crate) fn await_farewells(
        &self,
        mut staying: impl FnMut() -> Result<Vec<usize>>,
    ) -> Result<Vec<usize>> {
        let (start, mut failed_since) = (Stopwatch::start(), None);
        loop {
            let staying = staying()?;
            let overdue = self.failure().is_some()
                && failed_since.get_or_insert_with(Stopwatch::start).elapsed() >= FAREWELL;
            if staying.is_empty() || overdue {
                return Ok(staying);
            }
            thread::sleep(Duration::from_millis(10).min(start.elapsed() / 16));
        }
    }

    /// What has gone wrong in any process, so that each of them can report it.
    pub(crate) fn failure(&self) -> Option<Error> {
        let roll = lock(&self.roll);
        let faults = roll.gone.iter().filter_map(|(rank, fate)| match fate {
            Fate::Failed(fault) | Fate::Silent(fault) => Some((rank, fault)),
            _ => None,
        });
        let first = faults.min_by_key(|(rank, _)| **rank).map(|(_, fault)| fault);
        self.halted.get().or(first).map(|fault| fault.to_error())
    }
}
