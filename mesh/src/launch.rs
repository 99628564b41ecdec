//! Starting this process's ranks, and gathering how they ended.

use std::any::Any;
use std::io::{self, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, mpsc};
use std::time::Duration;
use std::{env, process, thread};

use itertools::Itertools;
use shardwise_tensor::{Error, ErrorKind, Result, ensure, usage};

use crate::backend::{self, Checks, Job, Settings};
use crate::board::{Board, Seat};
use crate::group::name_ranks;
use crate::launcher::variable;
use crate::stopwatch::{self, Stopwatch};
use crate::world::{Connection, check_size, rank_of};
use crate::{Abort, Backend, DeviceKind, FakeWorld, World};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);
const DEFAULT_GRACE: Duration = Duration::from_secs(30);
const MAX_THREADS_ON_HOST: usize = 4096;

/// Untouched stack costs nothing, and a deep model's graph is dropped recursively.
const STACK_BYTES: usize = 64 << 20;

/// Runs `body` as each of `ranks` ranks, and returns the results of those in this process.
///
/// If a rank fails or panics, the waits that depend on it end, and the error returned is that
/// rank's rather than a peer's echo of it. [`Launch`] has the options.
///
/// ```
/// let ranks = shardwise_mesh::launch(3, |world| Ok(world.rank()))?;
/// assert_eq!(ranks, [0, 1, 2]);
/// # Ok::<(), shardwise_tensor::Error>(())
/// ```
pub fn launch<T: Send>(ranks: usize, body: impl Fn(World) -> Result<T> + Sync) -> Result<Vec<T>> {
    Launch::new(ranks).run(body)
}

/// A [`launch`] with options.
///
/// ```
/// # use std::time::Duration;
/// # use shardwise_mesh::Launch;
/// let job = Launch::new(3).threads(1).timeout(Duration::from_secs(30));
/// assert_eq!(job.run(|world| Ok(world.rank()))?, [0, 1, 2]);
/// # Ok::<(), shardwise_tensor::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use = "nothing starts until `run`"]
pub struct Launch {
    settings: Settings,
    threads: Option<usize>,
    timeout: Option<Duration>,
    grace: Duration,
    abort: Option<Abort>,
}

impl Launch {
    /// A job of `ranks` CPU ranks.
    pub fn new(ranks: usize) -> Self {
        Self {
            settings: Settings {
                ranks,
                device: DeviceKind::Cpu,
                backend: None,
                synchronous_checks: false,
            },
            threads: None,
            timeout: None,
            grace: DEFAULT_GRACE,
            abort: None,
        }
    }

    /// What the ranks compute on.
    pub fn device(mut self, device: DeviceKind) -> Self {
        self.settings.device = device;
        self
    }

    /// How the ranks communicate. On [`Backend::Fake`], rank 0 runs alone.
    ///
    /// By default, GPU ranks use NCCL unless they must share one GPU, and CPU ranks are threads
    /// unless a launcher started them.
    pub fn backend(mut self, backend: Backend) -> Self {
        self.settings.backend = Some(backend);
        self
    }

    /// How many threads each rank's kernels use. By default the ranks share out the cores.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads: Some(threads), ..self }
    }

    /// How long any wait may last, in every group and during initialisation.
    ///
    /// The default is the seconds in `SHARDWISE_TIMEOUT`, or ten minutes. Time for which the process
    /// is suspended does not count.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// How long a frozen rank is waited for once the job is over; 30 seconds by default.
    ///
    /// A thread cannot be stopped from outside, and a launch cannot return while one borrows its
    /// body. So when the only ranks left have missed a deadline or been aborted, and stay for this
    /// long, the error is printed and the process exits with status 1. [`Duration::MAX`] waits.
    pub fn grace(self, grace: Duration) -> Self {
        Self { grace, ..self }
    }

    /// Compares the ranks' calls before any result is returned, even on a backend that would do so
    /// beside the work. It is slower there, and a mismatch is reported by the call that made it.
    ///
    /// `SHARDWISE_CHECKS=synchronous` does the same.
    pub fn synchronous_checks(mut self, synchronous_checks: bool) -> Self {
        self.settings.synchronous_checks = synchronous_checks;
        self
    }

    /// Lets `abort` stop the job.
    pub fn abort_on(self, abort: &Abort) -> Self {
        Self { abort: Some(abort.clone()), ..self }
    }

    /// Runs `body` as each rank. See [`launch`].
    pub fn run<T: Send>(&self, body: impl Fn(World) -> Result<T> + Sync) -> Result<Vec<T>> {
        self.execute(backend::open, body)?.into_results()
    }

    /// Runs `body` as each rank, and returns how each of this process's ranks ended.
    ///
    /// It is for jobs that outlive a rank; the outer error means that none started.
    pub fn run_each<T: Send>(
        &self,
        body: impl Fn(World) -> Result<T> + Sync,
    ) -> Result<Vec<Result<T>>> {
        run_each_on(self, backend::open, body)
    }

    fn execute<T: Send>(
        &self,
        open: impl FnOnce(&Settings, &Arc<Board>) -> Result<Box<dyn Job>>,
        body: impl Fn(World) -> Result<T> + Sync,
    ) -> Result<Outcomes<T>> {
        let ranks = self.settings.ranks;
        check_size(ranks)?;
        ensure!(self.threads != Some(0), "a rank needs at least one thread");
        let timeout = self.timeout.map_or_else(timeout_from_environment, Ok)?;
        ensure!(!timeout.is_zero(), "the timeout must be longer than zero");
        let abort = self.abort.clone().unwrap_or_default();
        abort.check()?;

        if self.settings.backend == Some(Backend::Fake) {
            let world = FakeWorld::new(0, ranks).abort_on(&abort).build_with(None)?;
            let threads = self.threads.unwrap_or_else(cores);
            let result = thread::scope(|scope| {
                let thread = spawn_rank(scope, 0, || run_body(&world, threads, &body))?;
                thread.join().map_err(|payload| panicked(0, &*payload))?
            });
            return Ok(Outcomes { results: vec![result], first_to_fail: None });
        }

        let board = Board::new(ranks, timeout);
        abort.watch(&board);
        let mut settings = self.settings.clone();
        settings.synchronous_checks |= synchronous_checks_from_environment()?;
        let job = open(&settings, &board)?;
        let (cores, neighbours) = (cores(), job.ranks_on_host().max(1));
        let threads = self.threads.unwrap_or((cores / neighbours).max(1));
        ensure!(
            neighbours.saturating_mul(threads) <= MAX_THREADS_ON_HOST,
            "{neighbours} ranks of {threads} threads are past the limit of {MAX_THREADS_ON_HOST} \
             threads on a host"
        );
        board.allow_spinning(neighbours <= cores);
        tracing::debug!(ranks, backend = %job.backend(), threads, ?timeout, "launching");

        let results = self.run_threads(&*job, &board, &|rank| {
            let world = connect(&*job, &board, rank, &settings, &abort)?;
            let result = run_body(&world, threads, &body);
            let ended = world.end(result.as_ref().err());
            result.and_then(|value| ended.map(|()| value))
        });
        let first_to_fail = board.first_to_fail().map(|rank| rank - job.local_ranks().start);
        let outcomes = Outcomes { results, first_to_fail };
        let failure = outcomes.root_cause();
        let closed = job.close(failure);
        if failure.is_none() {
            closed?;
        }
        Ok(outcomes)
    }

    /// Gives each local rank a thread. However one ends, the board hears of it.
    fn run_threads<T: Send>(
        &self,
        job: &dyn Job,
        board: &Board,
        run_rank: &(dyn Fn(usize) -> Result<T> + Sync),
    ) -> Vec<Result<T>> {
        let depart = |rank: usize, error: Error| {
            board.depart(rank, Some(&error));
            error.on_rank(rank)
        };
        thread::scope(|scope| {
            let (ended, endings) = mpsc::channel();
            let spawn = |rank: usize| {
                let ended = ended.clone();
                let spawned = spawn_rank(scope, rank, move || {
                    let result = catching(rank, || run_rank(rank)).map_err(|e| depart(rank, e));
                    ended.send(rank).expect("the launch outlives its ranks");
                    result
                });
                spawned.map_err(|error| depart(rank, error))
            };
            let threads = job.local_ranks().map(spawn).collect_vec();
            drop(ended);
            let started = job.local_ranks().zip(&threads).filter(|(_, thread)| thread.is_ok());
            self.supervise(board, started.map(|(rank, _)| rank).collect(), &endings);
            let joined = threads.into_iter().map(|thread| thread.map(|thread| thread.join()));
            job.local_ranks()
                .zip(joined)
                .map(|(rank, r)| r?.map_err(|p| panicked(rank, &*p))?)
                .collect()
        })
    }

    /// Waits for the `running` ranks to end, and ends the process if only frozen ones are left.
    fn supervise(&self, board: &Board, mut running: Vec<usize>, endings: &mpsc::Receiver<usize>) {
        let mut over_since = None;
        while !running.is_empty() {
            stopwatch::tick();
            match endings.recv_timeout(stopwatch::TICK) {
                Ok(rank) => running.retain(|&other| other != rank),
                Err(mpsc::RecvTimeoutError::Disconnected) => return,
                Err(mpsc::RecvTimeoutError::Timeout) => {
                    let errors = running.iter().map(|&rank| board.admits(rank).err());
                    if let Some([error, ..]) = errors.collect::<Option<Vec<_>>>().as_deref()
                        && over_since.get_or_insert_with(Stopwatch::start).elapsed() >= self.grace
                    {
                        let frozen = name_ranks(&running);
                        let _ = writeln!(
                            io::stderr(),
                            "error: {error}\n{frozen} did not stop; exiting"
                        );
                        process::exit(1);
                    }
                }
            }
        }
    }
}

/// [`Launch::run_each`] on a backend of the caller's.
pub fn run_each_on<T: Send>(
    launch: &Launch,
    open: impl FnOnce(&Settings, &Arc<Board>) -> Result<Box<dyn Job>>,
    body: impl Fn(World) -> Result<T> + Sync,
) -> Result<Vec<Result<T>>> {
    Ok(launch.execute(open, body)?.results)
}

/// How this process's ranks ended, in the order of their ranks.
struct Outcomes<T> {
    results: Vec<Result<T>>,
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

    fn into_results(self) -> Result<Vec<T>> {
        match self.root_cause() {
            Some(error) => Err(error.clone()),
            None => self.results.into_iter().collect(),
        }
    }
}

fn connect(
    job: &dyn Job,
    board: &Arc<Board>,
    rank: usize,
    settings: &Settings,
    abort: &Abort,
) -> Result<World> {
    let seat = Seat::new(board, rank);
    let (device, transport) = job.connect(&seat)?;
    let checks = match transport.checks() {
        Checks::Beside if settings.synchronous_checks => Checks::Before,
        checks => checks,
    };
    let connection = Connection { seat, transport, checks };
    Ok(World::connected(connection, device, job.backend(), abort.clone()))
}

fn spawn_rank<'scope, T: Send + 'scope>(
    scope: &'scope thread::Scope<'scope, '_>,
    rank: usize,
    run: impl FnOnce() -> T + Send + 'scope,
) -> Result<thread::ScopedJoinHandle<'scope, T>> {
    let builder = thread::Builder::new().name(format!("rank {rank}")).stack_size(STACK_BYTES);
    (builder.spawn_scoped(scope, move || tracing::info_span!("rank", rank).in_scope(run))).map_err(
        |cause| Error::new(ErrorKind::Backend, format!("could not start a thread: {cause}")),
    )
}

/// Runs a rank's body on this thread, in the rank's context.
fn run_body<T>(world: &World, threads: usize, body: &impl Fn(World) -> Result<T>) -> Result<T> {
    rank_of(world).set_threads(threads)?;
    let result = world.context().enter(|| catching(world.rank(), || body(world.clone())));
    // Tensors that outlive the launch keep the rank alive, but must not keep its threads.
    rank_of(world).set_threads(1)?;
    result.map_err(|error| error.on_rank(world.rank()))
}

/// How many threads this process can run at once.
fn cores() -> usize {
    thread::available_parallelism().map_or(1, usize::from)
}

fn catching<T>(rank: usize, run: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(run)).map_err(|payload| panicked(rank, &*payload))?
}

fn panicked(rank: usize, payload: &(dyn Any + Send)) -> Error {
    let text = payload.downcast_ref::<String>().map(String::as_str);
    let text = text.or(payload.downcast_ref::<&str>().copied()).unwrap_or("no message");
    Error::new(ErrorKind::PeerFailed, format!("rank {rank} panicked: {text}"))
}

fn timeout_from_environment() -> Result<Duration> {
    let Some(text) = env::var_os("SHARDWISE_TIMEOUT").filter(|text| !text.is_empty()) else {
        return Ok(DEFAULT_TIMEOUT);
    };
    let seconds = text.to_str().and_then(|text| text.trim().parse().ok());
    (seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()))
        .filter(|timeout| !timeout.is_zero())
        .ok_or_else(|| usage!("SHARDWISE_TIMEOUT is {text:?}, not a positive number of seconds"))
}

fn synchronous_checks_from_environment() -> Result<bool> {
    match variable("SHARDWISE_CHECKS").as_deref().map(str::trim) {
        None => Ok(false),
        Some("synchronous") => Ok(true),
        Some(text) => Err(usage!("SHARDWISE_CHECKS is {text:?}; it can only be \"synchronous\"")),
    }
}
