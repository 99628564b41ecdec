//! One rank's view of a job.

use std::ops::Deref;
use std::sync::{Arc, Mutex, OnceLock, mpsc};
use std::time::Duration;
use std::{fmt, thread};

use shardwise_tensor::context::{self, Context, Rank, Supervisor};
use shardwise_tensor::{Call, Device, Error, ErrorKind, Memory, Result, Tensor, ensure, usage};

use crate::abort::Abort;
use crate::backend::{Backend, Endpoint, Job, Transfer};
use crate::claims::Journal;
use crate::collective::{Pattern, Signature};
use crate::members::Members;
use crate::monitor::{Membership, Monitor};
use crate::record::{EventId, Log, Recorder};
use crate::sync::lock;

/// How long a world that is dropped waits for other processes to end too.
const DROP_PATIENCE: Duration = Duration::from_secs(2);

/// One rank's view of a job: who it is, where it computes, and how it reaches the others.
///
/// [`launch`](crate::launch) gives one to each rank, and so does
/// [`Launch::join`](crate::Launch::join). [`World::fake`] and [`World::solo`] make one on the spot.
#[derive(Clone)]
pub struct World(Arc<Inner>);

struct Inner {
    rank: usize,
    size: usize,
    device: Device,
    backend: Backend,
    state: Arc<Rank>,
    abort: Abort,
    endpoint: Box<dyn Endpoint>,
    /// Whether a launch made it. Then it has a share of the job until it has shut down.
    is_launched: bool,
    job: Mutex<Option<SharedJob>>,
    recorder: Recorder,
    journal: Journal,
    everyone: OnceLock<Arc<Membership>>,
    /// How shutting down went.
    ended: OnceLock<Result<()>>,
}

/// What a world is made of.
pub(crate) struct Parts {
    pub rank: usize,
    pub size: usize,
    pub device: Device,
    pub backend: Backend,
    pub abort: Abort,
    pub endpoint: Box<dyn Endpoint>,
    pub job: Option<SharedJob>,
}

/// A share in this process's part of a job, which lasts until all shares have been released.
#[derive(Clone)]
pub(crate) struct SharedJob {
    job: Arc<Box<dyn Job>>,
    monitor: Arc<Monitor>,
}

impl SharedJob {
    pub fn new(job: Box<dyn Job>, monitor: &Arc<Monitor>) -> Self {
        Self { job: Arc::new(job), monitor: monitor.clone() }
    }

    pub fn release(self) -> Result<()> {
        Arc::into_inner(self.job).map_or(Ok(()), |job| job.close())
    }
}

impl Deref for SharedJob {
    type Target = dyn Job;

    fn deref(&self) -> &Self::Target {
        &**self.job
    }
}

impl World {
    pub(crate) fn new(Parts { rank, size, device, backend, abort, endpoint, job }: Parts) -> Self {
        let world = Self(Arc::new(Inner {
            rank,
            size,
            device,
            backend,
            state: Rank::new(),
            abort,
            endpoint,
            is_launched: job.is_some(),
            job: Mutex::new(job),
            recorder: Recorder::default(),
            journal: Journal::default(),
            everyone: OnceLock::new(),
            ended: OnceLock::new(),
        }));
        if world.0.is_launched {
            world.0.state.shared::<Launched>().0.get_or_init(|| rank);
        }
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
        self.0.endpoint.timeout()
    }

    /// The handle that stops this job.
    pub fn abort_handle(&self) -> Abort {
        self.0.abort.clone()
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
        Ok((value, Log::new(self.rank(), self.backend(), events), left_out))
    }

    /// Waits for the checks that run beside the work, so that what is read or saved next comes
    /// from collectives on which all ranks agreed. Where checks come first, it only notices an
    /// abort.
    #[track_caller]
    pub fn synchronize(&self) -> Result<()> {
        let _call = Call::enter("World::synchronize");
        self.check_owner()?;
        let synchronized = self.0.endpoint.admitted().and_then(|()| self.0.before_read());
        synchronized.map_err(|error| error.on_rank(self.rank()))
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
        self.0.journal.clear();
        self.0.endpoint.survivors()
    }

    /// Leaves the job: finishes the checks and the collectives that are owed.
    ///
    /// A launch does this when the body returns. After [`Launch::join`](crate::Launch::join), the
    /// last of this process's worlds to shut down also waits for the other processes, with no
    /// deadline while all is well, and returns the failure of any. Calling it again returns the same
    /// outcome, and a later collective is an error.
    ///
    /// Dropping a world's last handle does the same, but can return nothing. And if other processes
    /// keep it waiting for two seconds, it fails the job and leaves.
    #[track_caller]
    pub fn shutdown(&self) -> Result<()> {
        let _call = Call::enter("World::shutdown");
        self.end(None)
    }

    /// Shuts down, in good order or because of a `failure`.
    pub(crate) fn end(&self, failure: Option<&Error>) -> Result<()> {
        self.0.end(failure)
    }

    #[inline]
    pub(super) fn recorder(&self) -> &Recorder {
        &self.0.recorder
    }

    pub(super) fn journal(&self) -> &Journal {
        &self.0.journal
    }

    /// This rank's view of the group of all ranks.
    pub(super) fn everyone(&self) -> &Arc<Membership> {
        self.0.everyone.get_or_init(|| {
            let members = Members::new((0..self.size()).collect(), false);
            Membership::new(self.rank(), members, "world".into(), Arc::default())
        })
    }

    /// Starts a collective whose arguments are valid, and gives its event if it is being recorded.
    pub(super) fn start(
        &self,
        group: &Arc<Membership>,
        signature: Signature,
        input: &Tensor,
    ) -> Result<(Box<dyn Transfer>, Option<EventId>)> {
        let index = group.position()?;
        self.check_owner()?;
        self.usable()?;
        if group.members.ranks.len() == 1 {
            let result = match signature.pattern {
                Pattern::Permute { from: None, .. } => signature.blank(input.device())?,
                _ => input.clone(),
            };
            return Ok((Box::new(result), None));
        }
        tracing::trace!(rank = self.rank(), "{group}: {signature}");
        let event = self.0.recorder.collective(group, index, &signature);
        Ok((self.0.endpoint.start(group, signature, input)?, event))
    }

    /// Refuses the world of one launched rank on a thread of another. Its tensors are pieces that the
    /// other does not hold, and its collectives are not the other's to join.
    #[inline]
    pub(super) fn check_owner(&self) -> Result<()> {
        let entered = self.0.is_launched.then(|| self.0.state.other_entered()).flatten();
        match entered.and_then(|rank| rank.shared::<Launched>().0.get().copied()) {
            Some(rank) => Err(foreign(self.rank(), rank)),
            None => Ok(()),
        }
    }

    #[inline]
    pub(super) fn state(&self) -> &Arc<Rank> {
        &self.0.state
    }

    fn usable(&self) -> Result<()> {
        ensure!(
            self.0.ended.get().is_none(),
            "this world has shut down; communicate before `shutdown`, and inside the launch"
        );
        self.0.endpoint.admitted()
    }

    /// Whether its tensors may meet those of `other`. Worlds that no launch made are alike if they
    /// play the same part.
    pub(crate) fn is_same(&self, other: &World) -> bool {
        let part = |world: &World| (!world.0.is_launched).then(|| (world.rank(), world.size()));
        Arc::ptr_eq(&self.0, &other.0) || part(self).is_some() && part(self) == part(other)
    }
}

impl Inner {
    fn end(&self, failure: Option<&Error>) -> Result<()> {
        let end = || {
            let compared = match failure {
                None => self.endpoint.compare_reads(self.journal.reads(self.rank)),
                Some(_) => Ok(()),
            };
            let ended = compared.and(self.endpoint.shutdown(failure));
            let closed = lock(&self.job).take().map_or(Ok(()), SharedJob::release);
            ended.and(closed).map_err(|error| error.on_rank(self.rank))
        };
        self.ended.get_or_init(end).clone()
    }

    /// Ends a world that was dropped. The program may be on its way out with an error that nobody
    /// has seen yet, so a timer fails the job, which ends every wait for other processes.
    fn end_unasked(&self) -> Result<()> {
        let rank = self.rank;
        let failure = |what| Error::new(ErrorKind::PeerFailed, format!("rank {rank} {what}"));
        if thread::panicking() {
            return self.end(Some(&failure("panicked")));
        }
        let monitor = lock(&self.job).as_ref().map(|job| job.monitor.clone());
        let Some(monitor) = monitor.filter(|monitor| monitor.has_remote_ranks()) else {
            return self.end(None);
        };
        let left = &failure("dropped its world without `shutdown`, while others were at work");
        thread::scope(|scope| {
            let (_ending, ended) = mpsc::channel::<()>();
            let timer = thread::Builder::new().spawn_scoped(scope, move || {
                if ended.recv_timeout(DROP_PATIENCE) == Err(mpsc::RecvTimeoutError::Timeout) {
                    monitor.depart(rank, Some(left));
                }
            });
            self.end(timer.is_err().then_some(left))
        })
    }
}

/// Peers must not wait for a rank that nobody can act for any more.
impl Drop for Inner {
    fn drop(&mut self) {
        if self.ended.get().is_none()
            && let Err(error) = self.end_unasked()
        {
            tracing::warn!("{error}");
        }
    }
}

/// Once a rank has shut down, its tensors are only values.
impl Supervisor for Inner {
    fn check(&self) -> Result<()> {
        self.endpoint.admitted().or_else(|error| self.ended.get().map(drop).ok_or(error))
    }

    fn before_read(&self) -> Result<()> {
        match self.ended.get() {
            None => self.endpoint.synchronize().map_err(|error| error.on_rank(self.rank)),
            Some(_) => Ok(()),
        }
    }
}

/// Marks the ranks that a launch made.
#[derive(Default)]
struct Launched(OnceLock<usize>);

#[cold]
pub(super) fn foreign(owner: usize, user: usize) -> Error {
    let launch = if owner == user { " of another launch or world" } else { "" };
    usage!(
        "rank {user} was given a tensor or a group of rank {owner}{launch}; each rank must make \
         its own, so share a plain Tensor, and give it to from_whole"
    )
}

impl fmt::Debug for World {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Inner { rank, size, device, backend, .. } = &*self.0;
        write!(f, "World(rank {rank} of {size}, {device}, {backend})")
    }
}
