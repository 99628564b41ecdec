//! One rank's view of a job.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use itertools::Itertools;
use shardwise_tensor::context::{self, Context, Rank, Supervisor};
use shardwise_tensor::seam::raw::lend;
use shardwise_tensor::{Call, Device, Error, Memory, Result, Tensor, ensure, usage};

use crate::backend::{Checks, Transport};
use crate::board::Seat;
use crate::collective::{Pattern, Progress, Signature};
use crate::group::Team;
use crate::record::Recorder;
use crate::verify::Schedule;
use crate::{Abort, Backend, Group, Handle, Log, MAX_RANKS, lock};

/// One rank's view of a job: who it is, where it computes, and how it reaches the others.
///
/// [`launch`](crate::launch) gives one to each rank. [`World::fake`] and [`World::solo`] make one
/// on the spot.
#[derive(Clone)]
pub struct World(Arc<Inner>);

struct Inner {
    rank: usize,
    size: usize,
    device: Device,
    backend: Backend,
    state: Arc<Rank>,
    abort: Abort,
    peers: Peers,
    recorder: Recorder,
    calls: AtomicU64,
    everyone: OnceLock<Arc<Team>>,
    /// How shutting down went.
    ended: OnceLock<Result<()>>,
}

enum Peers {
    Real(Connection),
    /// Nobody else runs. A world of one is this too, and never asks for a result.
    Fake {
        zeros: bool,
        schedule: Option<Mutex<Schedule>>,
    },
}

/// How a launched rank reaches its peers.
pub(crate) struct Connection {
    pub seat: Arc<Seat>,
    pub transport: Box<dyn Transport>,
    pub checks: Checks,
}

/// The options of a fake world. See [`World::fake`].
#[derive(Clone, Debug)]
#[must_use = "call `build` to get the world"]
pub struct FakeWorld {
    rank: usize,
    size: usize,
    device: Device,
    zeros: bool,
    abort: Abort,
}

impl FakeWorld {
    /// Plays `rank` of `size`, on the CPU.
    pub fn new(rank: usize, size: usize) -> Self {
        Self { rank, size, device: Device::Cpu, zeros: false, abort: Abort::new() }
    }

    /// Where tensors are made. On [`Device::Meta`] nothing takes memory or time.
    pub fn device(self, device: Device) -> Self {
        Self { device, ..self }
    }

    /// Makes collectives return zeros, for stepping through a program that reads their results.
    pub fn zeros(self, zeros: bool) -> Self {
        Self { zeros, ..self }
    }

    /// Makes the world.
    #[track_caller]
    pub fn build(self) -> Result<World> {
        let _call = Call::enter("FakeWorld::build");
        self.build_with(None)
    }

    pub(crate) fn abort_on(self, abort: &Abort) -> Self {
        Self { abort: abort.clone(), ..self }
    }

    pub(crate) fn build_with(self, schedule: Option<Schedule>) -> Result<World> {
        let Self { rank, size, device, zeros, abort } = self;
        check_size(size)?;
        check_ranks(&[rank], size)?;
        let peers = Peers::Fake { zeros, schedule: schedule.map(Mutex::new) };
        Ok(World::new(rank, size, device, Backend::Fake, abort, peers))
    }
}

impl World {
    /// Plays `rank` of a world of `size` on this thread, alone. [`FakeWorld`] has more options.
    ///
    /// What a collective returns is shape-only, so reading it is an error and never a made-up
    /// number.
    #[track_caller]
    pub fn fake(rank: usize, size: usize) -> Result<Self> {
        FakeWorld::new(rank, size).build()
    }

    /// A world of one CPU rank on this thread, with no launch.
    pub fn solo() -> Self {
        let peers = Peers::Fake { zeros: false, schedule: None };
        Self::new(0, 1, Device::Cpu, Backend::Threads, Abort::new(), peers)
    }

    pub(crate) fn connected(
        to: Connection,
        device: Device,
        backend: Backend,
        abort: Abort,
    ) -> Self {
        let (rank, size) = (to.seat.rank(), to.seat.board().size());
        let world = Self::new(rank, size, device, backend, abort, Peers::Real(to));
        world.0.state.shared::<Launched>().0.get_or_init(|| rank);
        world
    }

    fn new(
        rank: usize,
        size: usize,
        device: Device,
        backend: Backend,
        abort: Abort,
        peers: Peers,
    ) -> Self {
        let world = Self(Arc::new(Inner {
            rank,
            size,
            device,
            backend,
            state: Rank::new(),
            abort,
            peers,
            recorder: Recorder::default(),
            calls: AtomicU64::new(0),
            everyone: OnceLock::new(),
            ended: OnceLock::new(),
        }));
        world.0.state.supervise(Arc::<Inner>::downgrade(&world.0));
        world.0.state.adopt();
        world
    }

    /// Which rank this is, from 0.
    pub fn rank(&self) -> usize {
        self.0.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.0.size
    }

    /// Where this rank keeps its tensors.
    #[inline]
    pub fn device(&self) -> Device {
        // Whoever asks is about to make one, which should count against this rank.
        self.0.state.adopt();
        self.0.device
    }

    /// How ranks communicate.
    pub fn backend(&self) -> Backend {
        self.0.backend
    }

    /// Counts the bytes of this rank's tensors.
    pub fn memory(&self) -> &Memory {
        self.0.state.memory()
    }

    /// This rank, with the modes that the calling thread is in, for another thread to enter.
    ///
    /// A thread that uses the rank's tensors works for the rank in any case. Entering adds the
    /// closures that are running here: `no_grad`, `strict`, `checkpoint`, and a module's scope.
    ///
    /// ```
    /// # use shardwise_mesh::launch;
    /// # use shardwise_tensor::{DType, Device, Tensor};
    /// launch(2, |world| {
    ///     let context = world.context();
    ///     let load = move || context.enter(|| Tensor::zeros(&[100], DType::F32, Device::Cpu));
    ///     let batch = std::thread::spawn(load).join().unwrap()?;
    ///     assert_eq!(world.memory().live(), batch.bytes());
    ///     Ok(())
    /// })?;
    /// # Ok::<(), shardwise_tensor::Error>(())
    /// ```
    pub fn context(&self) -> Context {
        self.0.state.context()
    }

    /// How long a wait in any group may last. `None` in a world that never waits.
    pub fn timeout(&self) -> Option<Duration> {
        self.connection().map(|to| to.seat.board().timeout())
    }

    /// The handle that stops this job.
    pub fn abort_handle(&self) -> Abort {
        self.0.abort.clone()
    }

    /// The group of `ranks`, in that order. This rank need not be one of them.
    #[track_caller]
    pub fn group(&self, ranks: &[usize]) -> Result<Group> {
        let _call = Call::enter("World::group");
        ensure!(!ranks.is_empty(), "a group needs at least one rank");
        check_ranks(ranks, self.size())?;
        Ok(Group::new(self, Arc::new(Team::new(self.rank(), ranks.into(), "ranks", vec![]))))
    }

    /// The group of all ranks.
    pub fn all(&self) -> Group {
        let team = || Arc::new(Team::new(self.rank(), (0..self.size()).collect(), "world", vec![]));
        Group::new(self, self.0.everyone.get_or_init(team).clone())
    }

    /// Runs `body`, and returns with its value what this rank did meanwhile. Recordings nest.
    ///
    /// ```
    /// # use shardwise_mesh::{Collective, World};
    /// let world = World::fake(0, 4)?;
    /// let ((), log) = world.record(|| world.all().barrier()?.wait())?;
    /// assert_eq!(log.count(Collective::Barrier), 1);
    /// # Ok::<(), shardwise_tensor::Error>(())
    /// ```
    pub fn record<T>(&self, body: impl FnOnce() -> Result<T>) -> Result<(T, Log)> {
        self.record_at_most(usize::MAX, body).map(|(value, log, _)| (value, log))
    }

    /// [`record`](Self::record) in bounded memory: of more than `events` events, the first and the
    /// last are kept. Also gives how many were left out between them.
    ///
    /// Nothing is left out while another recording is under way, within this one or around it.
    pub fn record_at_most<T>(
        &self,
        events: usize,
        body: impl FnOnce() -> Result<T>,
    ) -> Result<(T, Log, usize)> {
        let recording = self.0.recorder.begin(events);
        context::take_flops();
        let value = body()?;
        let (events, left_out) = recording.events();
        Ok((value, Log::new(self, events), left_out))
    }

    /// Waits for the checks that run beside the work, so that what is read or saved next comes
    /// from collectives on which all ranks agreed. Where checks come first, it only notices an
    /// abort.
    #[track_caller]
    pub fn synchronize(&self) -> Result<()> {
        let _call = Call::enter("World::synchronize");
        check_owner(self)?;
        self.0.admitted()?;
        match self.connection() {
            Some(to) if self.0.ended.get().is_none() => {
                to.seat.check_used().and_then(|()| to.transport.synchronize())
            }
            _ => Ok(()),
        }
        .map_err(|error| error.on_rank(self.rank()))
    }

    /// After a failure, agrees with the other live ranks on who is left, in ascending order.
    ///
    /// Every rank that means to go on calls it. Calls that were under way fail, which brings the
    /// ranks that were waiting in them here too, and all groups start afresh. A rank that does not
    /// come within the timeout is left out. Give the result to
    /// [`DeviceMesh::with_ranks`](crate::DeviceMesh::with_ranks).
    #[track_caller]
    pub fn survivors(&self) -> Result<Vec<usize>> {
        let _call = Call::enter("World::survivors");
        self.usable()?;
        ensure!(
            self.backend() != Backend::Nccl,
            "a failure ends a job on the nccl backend; restart it from a checkpoint"
        );
        self.connection().map_or_else(|| Ok((0..self.size()).collect()), |to| to.seat.regroup())
    }

    /// Leaves the job: finishes the checks and the collectives that are owed.
    ///
    /// A launch does this when the body returns. Calling it again returns the same outcome, and a
    /// later collective is an error.
    #[track_caller]
    pub fn shutdown(&self) -> Result<()> {
        let _call = Call::enter("World::shutdown");
        self.end(None)
    }

    /// Shuts down, because the body returned or because of its `failure`.
    pub(crate) fn end(&self, failure: Option<&Error>) -> Result<()> {
        let end = || {
            let Some(Connection { seat, transport, .. }) = self.connection() else { return Ok(()) };
            // Peers are told first, so that none waits for this rank while it waits for them.
            seat.board().depart(self.rank(), failure);
            let checked = match failure {
                None => seat.check_used().and_then(|()| seat.check_abandoned()),
                Some(_) => Ok(()),
            };
            let closed = transport.shutdown(failure.or(checked.as_ref().err()));
            checked.and(closed).map_err(|error| error.on_rank(self.rank()))
        };
        self.0.ended.get_or_init(end).clone()
    }

    pub(crate) fn next_serial(&self) -> u64 {
        self.0.calls.fetch_add(1, Ordering::Relaxed)
    }

    pub(crate) fn recorder(&self) -> &Recorder {
        &self.0.recorder
    }

    pub(crate) fn take_schedule(&self) -> Schedule {
        match &self.0.peers {
            Peers::Fake { schedule: Some(schedule), .. } => std::mem::take(&mut lock(schedule)),
            _ => Schedule::default(),
        }
    }

    /// Starts a collective whose arguments are valid. Every one comes through here.
    pub(crate) fn start(
        &self,
        team: &Team,
        signature: Signature,
        input: &Tensor,
    ) -> Result<Handle> {
        let index = team.position()?;
        check_owner(self)?;
        self.usable()?;
        if team.members.ranks.len() == 1 {
            let result = match signature.pattern {
                Pattern::Permute { from: None, .. } => blank(&signature, input.device())?,
                _ => input.clone(),
            };
            return Ok(Handle::new(self, Progress::Done(result), None));
        }
        tracing::trace!(rank = self.rank(), "{team}: {signature}");
        let event = self.0.recorder.collective(team, index, &signature);
        let progress = match &self.0.peers {
            Peers::Fake { zeros, schedule } => {
                let result = match zeros {
                    true => Tensor::zeros(&signature.result, signature.dtype, input.device())?,
                    false => blank(&signature, Device::Meta)?,
                };
                let step =
                    schedule.as_ref().map(|steps| lock(steps).post(&team.members, signature));
                Progress::Faked { result, step, _input: input.clone() }
            }
            Peers::Real(to) if input.is_meta() => {
                let result = blank(&signature, Device::Meta)?;
                Progress::Checked(to.seat.post(team, signature.into(), None)?, result)
            }
            Peers::Real(Connection { seat, transport, checks }) => {
                let shared = (*checks == Checks::WithInput).then(|| lend(input));
                let ticket = seat.post(team, signature.into(), shared)?;
                let transfer = transport.start(&ticket, input)?;
                Progress::Moving(ticket, transfer)
            }
        };
        Ok(Handle::new(self, progress, event))
    }

    /// Waits for a collective's result.
    pub(crate) fn finish(&self, progress: Progress) -> Result<Tensor> {
        match progress {
            Progress::Done(result) => Ok(result),
            Progress::Faked { result, step, .. } => {
                if let (Peers::Fake { schedule: Some(schedule), .. }, Some(step)) =
                    (&self.0.peers, step)
                {
                    lock(schedule).wait(step);
                }
                Ok(result)
            }
            Progress::Checked(ticket, result) => ticket.agreed().map(|()| result),
            Progress::Moving(ticket, transfer) => {
                if self.connection().is_some_and(|to| to.checks == Checks::Beside) {
                    ticket.defer();
                } else {
                    ticket.agreed()?;
                }
                transfer.finish(&ticket)
            }
        }
    }

    fn connection(&self) -> Option<&Connection> {
        match &self.0.peers {
            Peers::Real(connection) => Some(connection),
            Peers::Fake { .. } => None,
        }
    }

    fn usable(&self) -> Result<()> {
        ensure!(
            self.0.ended.get().is_none(),
            "this world has shut down; communicate before `shutdown`, and inside the launch"
        );
        self.0.admitted()
    }

    /// Whether its tensors may meet those of `other`. Worlds that no launch made are alike if they
    /// play the same part.
    pub(crate) fn is_same(&self, other: &World) -> bool {
        let part =
            |world: &World| world.connection().is_none().then(|| (world.rank(), world.size()));
        Arc::ptr_eq(&self.0, &other.0) || part(self).is_some() && part(self) == part(other)
    }
}

impl Inner {
    /// Fails if the job was stopped, or has gone on without this rank.
    #[inline]
    fn admitted(&self) -> Result<()> {
        match &self.peers {
            Peers::Real(to) => to.seat.board().admits(self.rank),
            Peers::Fake { .. } => self.abort.check(),
        }
    }
}

/// Once a rank has shut down, its tensors are only values.
impl Supervisor for Inner {
    fn check(&self) -> Result<()> {
        self.admitted().or_else(|error| self.ended.get().map(drop).ok_or(error))
    }

    fn before_read(&self) -> Result<()> {
        match &self.peers {
            Peers::Real(to) if self.ended.get().is_none() => to.transport.synchronize(),
            _ => Ok(()),
        }
        .map_err(|error| error.on_rank(self.rank))
    }
}

/// Marks the ranks that a launch made.
#[derive(Default)]
struct Launched(OnceLock<usize>);

/// What the threads of this world's rank share.
#[inline]
pub fn rank_of(world: &World) -> &Arc<Rank> {
    &world.0.state
}

/// Refuses the world of one launched rank on a thread of another. Its tensors are pieces that the
/// other does not hold, and its collectives are not the other's to join.
#[inline]
pub fn check_owner(world: &World) -> Result<()> {
    let entered = world.connection().and_then(|_| world.0.state.other_entered());
    match entered.and_then(|rank| rank.shared::<Launched>().0.get().copied()) {
        Some(rank) => Err(foreign(world.rank(), rank)),
        None => Ok(()),
    }
}

/// Refuses two worlds whose tensors may not meet.
pub fn check_same_world(first: &World, second: &World) -> Result<()> {
    check_owner(first)?;
    if first.is_same(second) { Ok(()) } else { Err(foreign(second.rank(), first.rank())) }
}

#[cold]
fn foreign(owner: usize, user: usize) -> Error {
    let launch = if owner == user { " of another launch or world" } else { "" };
    usage!(
        "rank {user} was given a tensor or a group of rank {owner}{launch}; each rank must make \
         its own, so share a plain Tensor, and give it to from_whole"
    )
}

/// Whether a [`World::record`] is under way.
#[inline]
pub fn is_recording(world: &World) -> bool {
    world.0.recorder.is_on()
}

/// Adds an operator that has just run to the recordings under way.
pub fn note_operator(
    world: &World,
    name: &'static str,
    inputs: Vec<String>,
    output: String,
    flops: u128,
) {
    world.0.recorder.operator(name, inputs, output, flops);
}

impl fmt::Debug for World {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Inner { rank, size, device, backend, .. } = &*self.0;
        write!(f, "World(rank {rank} of {size}, {device}, {backend})")
    }
}

/// A result that has no values: it is shape-only, or has no elements.
fn blank(signature: &Signature, device: Device) -> Result<Tensor> {
    Tensor::empty(&signature.result, signature.dtype, device)
}

pub(crate) fn check_size(size: usize) -> Result<()> {
    ensure!((1..=MAX_RANKS).contains(&size), "a world has 1 to {MAX_RANKS} ranks, not {size}");
    Ok(())
}

/// Checks that `ranks` are different ranks of a world of `size`.
pub(crate) fn check_ranks(ranks: &[usize], size: usize) -> Result<()> {
    for &rank in ranks {
        ensure!(rank < size, "there is no rank {rank} in a world of {size} (ranks count from 0)");
    }
    match ranks.iter().duplicates().next() {
        Some(rank) => Err(usage!("rank {rank} is listed twice")),
        None => Ok(()),
    }
}
