//! A thread for each of this process's ranks, and how they ended.

use std::any::Any;
use std::io::{self, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc;
use std::time::Duration;
use std::{process, thread};

use itertools::Itertools;
use shardwise_tensor::{Error, ErrorKind, Result};

use super::join::Joined;
use crate::members::name_ranks;
use crate::monitor::Monitor;
use crate::stopwatch::{self, Stopwatch};
use crate::sync::no_thread;
use crate::world::{World, rank_of};

/// Untouched stack costs nothing, and a deep model's graph is dropped recursively.
const STACK_BYTES: usize = 64 << 20;

/// How this process's ranks ended, in the order of their ranks.
pub(crate) struct Outcomes<T> {
    pub results: Vec<Result<T>>,
    first_to_fail: Option<usize>,
}

impl<T> Outcomes<T> {
    /// The first error in time, as the lowest rank that had it tells it.
    fn root_cause(&self) -> Option<&Error> {
        let mut errors = self.results.iter().filter_map(|result| result.as_ref().err());
        match self.first_to_fail.and_then(|at| self.results[at].as_ref().err()) {
            // Its echoes read the same, but it has the right rank.
            Some(first) if first.kind() == ErrorKind::PeerFailed => Some(first),
            Some(first) => errors.find(|error| error.message() == first.message()),
            None => errors.next(),
        }
    }

    pub fn into_results(self) -> Result<Vec<T>> {
        match self.root_cause() {
            Some(error) => Err(error.clone()),
            None => self.results.into_iter().collect(),
        }
    }
}

/// Runs `body` as each local rank, and leaves the job. Frozen ranks get `grace`.
pub(crate) fn run<T: Send>(
    joined: Joined,
    grace: Duration,
    body: impl Fn(World) -> Result<T> + Sync,
) -> Result<Outcomes<T>> {
    let monitor = joined.monitor.clone();
    let results = on_threads(&monitor, grace, &|rank| {
        let world = joined.world(rank)?;
        let result = world.context().enter(|| catching(rank, || body(world.clone())));
        // Tensors that outlive the launch keep the rank alive, but must not keep its threads.
        let released = rank_of(&world).set_threads(1);
        let ended = world.end(result.as_ref().err());
        result.and_then(|value| ended.and(released).map(|()| value))
    });
    let first_to_fail = monitor.first_to_fail().map(|rank| rank - monitor.local_ranks().start);
    let (outcomes, closed) = (Outcomes { results, first_to_fail }, joined.close());
    if outcomes.root_cause().is_none() {
        closed?;
    }
    Ok(outcomes)
}

/// Gives each local rank a thread. However one ends, the monitor hears of it.
fn on_threads<T: Send>(
    monitor: &Monitor,
    grace: Duration,
    run_rank: &(dyn Fn(usize) -> Result<T> + Sync),
) -> Vec<Result<T>> {
    let depart = |rank: usize, error: Error| {
        monitor.depart(rank, Some(&error));
        error.on_rank(rank)
    };
    thread::scope(|scope| {
        let (ended, endings) = mpsc::channel();
        let spawn = |rank: usize| {
            let ended = ended.clone();
            let builder =
                thread::Builder::new().name(format!("rank {rank}")).stack_size(STACK_BYTES);
            let spawned = builder.spawn_scoped(scope, move || {
                let _span = tracing::info_span!("rank", rank).entered();
                let result = catching(rank, || run_rank(rank)).map_err(|e| depart(rank, e));
                ended.send(rank).expect("the launch outlives its ranks");
                result
            });
            spawned.map_err(|cause| depart(rank, no_thread(cause)))
        };
        let threads = monitor.local_ranks().map(spawn).collect_vec();
        drop(ended);
        let started = monitor.local_ranks().zip(&threads).filter(|(_, thread)| thread.is_ok());
        supervise(monitor, grace, started.map(|(rank, _)| rank).collect(), &endings);
        let joined = threads.into_iter().map(|thread| thread.map(|thread| thread.join()));
        let ranks = monitor.local_ranks().zip(joined);
        ranks.map(|(rank, result)| result?.map_err(|panic| panicked(rank, &*panic))?).collect()
    })
}

/// Waits for the `running` ranks to end, and ends the process if only frozen ones are left.
fn supervise(
    monitor: &Monitor,
    grace: Duration,
    mut running: Vec<usize>,
    endings: &mpsc::Receiver<usize>,
) {
    let mut over_since = None;
    while !running.is_empty() {
        stopwatch::tick();
        match endings.recv_timeout(stopwatch::TICK) {
            Ok(rank) => running.retain(|&other| other != rank),
            Err(mpsc::RecvTimeoutError::Disconnected) => return,
            Err(mpsc::RecvTimeoutError::Timeout) => {
                let errors = running.iter().map(|&rank| monitor.admits(rank).err());
                if let Some([error, ..]) = errors.collect::<Option<Vec<_>>>().as_deref()
                    && over_since.get_or_insert_with(Stopwatch::start).elapsed() >= grace
                {
                    let frozen = name_ranks(&running);
                    let _ =
                        writeln!(io::stderr(), "error: {error}\n{frozen} did not stop; exiting");
                    process::exit(1);
                }
            }
        }
    }
}

fn catching<T>(rank: usize, run: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(run)).map_err(|payload| panicked(rank, &*payload))?
}

fn panicked(rank: usize, payload: &(dyn Any + Send)) -> Error {
    let text = payload.downcast_ref::<String>().map(String::as_str);
    let text = text.or(payload.downcast_ref::<&str>().copied()).unwrap_or("no message");
    Error::new(ErrorKind::PeerFailed, format!("rank {rank} panicked: {text}"))
}
