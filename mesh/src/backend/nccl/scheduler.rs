//! Putting work on its streams, and taking it out of the queues when it has finished.
//!
//! A rank does this whenever it starts or waits for a collective, and a thread does it meanwhile.
//!
//! A process launches one collective at a time, for all of its own members together, once that is
//! the next work of each. So between threads, whatever has been launched can finish with no help from
//! the host, and a call that waits for a GPU within the driver comes back. No call made here waits for
//! another process.

use std::sync::{Arc, Mutex};

use shardwise_tensor::seam::raw::CollectiveLaunch;
use shardwise_tensor::{Error, ErrorKind, Result};

use super::communicator::{self, Communicator};
use super::communicators::Communicators;
use super::library::{Nccl, UniqueId};
use super::watchdog::Watchdog;
use super::work::{Queue, Queues, Work};
use crate::monitor::{Check, Monitor};
use crate::sync::lock;

pub(super) struct Scheduler {
    pub monitor: Arc<Monitor>,
    pub queues: Arc<Queues>,
    pub communicators: Arc<Communicators>,
    pub watchdog: Arc<Watchdog>,
    current: Mutex<Option<PendingLaunch>>,
}

/// One collective on its way to the streams of this process's members.
struct PendingLaunch {
    members: Vec<Member>,
    /// Asked for once their communicators are ready.
    turn: Option<CollectiveLaunch>,
    /// Whether NCCL has been given the calls.
    is_called: bool,
}

type Member = (Arc<Queue>, Arc<Work>);

impl Scheduler {
    pub fn new(monitor: &Arc<Monitor>, queues: Queues) -> Self {
        let (monitor, queues) = (monitor.clone(), Arc::new(queues));
        let communicators = Arc::<Communicators>::default();
        let watchdog = Watchdog::new(monitor.clone(), queues.clone(), communicators.clone()).into();
        Self { monitor, queues, communicators, watchdog, current: Mutex::default() }
    }

    /// Launches what can be launched. A failure halts the job before the lock is let go, so NCCL
    /// gets no call after it.
    pub fn launch(&self) -> Result<()> {
        let current = &mut *lock(&self.current);
        loop {
            self.monitor.running()?;
            if current.is_none() {
                *current = self.choose()?;
            }
            let Some(launch) = current else { return Ok(()) };
            let first = launch.members[0].0.clone();
            if !self.advance(launch).map_err(|error| self.watchdog.halt(&first, error))? {
                return Ok(());
            }
            *current = None;
        }
    }

    /// Takes out the work that is done and checked. Failures are looked for last, since work that a
    /// peer gave up may end with wrong values.
    pub fn retire(&self, queue: &Queue) -> Result<()> {
        let has_finished = |work: &Work| {
            let is_done = work.done.get().map_or(Ok(false), |done| done.is_done())?;
            Ok(self.watchdog.inspect_work(&work.check)? && is_done)
        };
        while let Some(work) = queue.front()
            && has_finished(&work).map_err(|error| self.watchdog.halt(queue, error))?
        {
            queue.finish(&work);
        }
        Ok(())
    }

    /// Halts the job and gives up all work. Returns the error that halted it first.
    pub fn fail(&self, error: &Error) -> Error {
        self.monitor.halt(error);
        self.abort();
        self.monitor.running().err().unwrap_or_else(|| error.clone())
    }

    /// Gives up all work, without waiting for peers. The job must have been halted, or be over.
    pub fn abort(&self) {
        // The first frees whoever has the lock, and the second ends what that thread made meanwhile.
        self.watchdog.abort();
        let mut current = lock(&self.current);
        self.watchdog.abort();
        let turn = CollectiveLaunch::request();
        *current = None;
        for queue in self.queues.iter().filter(|queue| !queue.is_empty()) {
            // An abort may return before the work has ended, and its buffers are freed next.
            let end = queue.stream.record();
            match end.and_then(|end| queue.gpu.stream().wait(&end).map(|()| end)) {
                Ok(end) => {
                    turn.ends_at(queue.gpu.ordinal(), Arc::new(end));
                    drop(queue.take_all());
                }
                Err(_) => std::mem::forget(queue.take_all()),
            }
        }
    }

    /// A collective that is the next work of each of its members here, and may go ahead.
    fn choose(&self) -> Result<Option<PendingLaunch>> {
        for queue in self.queues.iter() {
            let Some(work) = queue.next() else { continue };
            let Some(members) = self.members_at(&work.check) else { continue };
            let verdict = if work.is_held { work.check.verdict() } else { Some(Ok(())) };
            if verdict.transpose().map_err(|error| self.watchdog.halt(queue, error))?.is_some() {
                return Ok(Some(PendingLaunch { members, turn: None, is_called: false }));
            }
        }
        Ok(None)
    }

    /// The members in this process, by position, if all of them have come to `check`.
    fn members_at(&self, check: &Check) -> Option<Vec<Member>> {
        let is_same = |work: &Arc<Work>| {
            work.check.number() == check.number() && work.check.members() == check.members()
        };
        let member = |&rank| {
            let queue = self.queues.of(rank)?;
            Some((queue.clone(), queue.next().filter(is_same)?))
        };
        check.ranks().iter().filter(|rank| self.queues.ranks.contains(rank)).map(member).collect()
    }

    /// Moves `launch` along, and says whether its work is on the streams.
    fn advance(&self, launch: &mut PendingLaunch) -> Result<bool> {
        let PendingLaunch { members, turn, is_called } = launch;
        let communicators = || -> Option<Vec<_>> {
            members.iter().map(|(_, work)| self.communicators.get(&work.check)).collect()
        };
        if communicators().is_none() {
            self.connect(members)?;
        }
        let Some(communicators) = communicators() else { return Ok(false) };
        let are_ready = || {
            members.iter().zip(&communicators).try_fold(true, |all, ((queue, _), communicator)| {
                let is_ready = communicator.is_ready().map_err(|e| self.watchdog.halt(queue, e))?;
                Result::<_>::Ok(is_ready && all)
            })
        };
        if !are_ready()? {
            return Ok(false);
        }
        let turn = turn.get_or_insert_with(CollectiveLaunch::request);
        if !*is_called {
            if !turn.is_granted() {
                return Ok(false);
            }
            *is_called = true;
            if members.len() > 1 {
                turn.across_gpus(|| {
                    call(members, &communicators)?;
                    let place = members[0].1.check.place();
                    let what = format_args!("NCCL to connect for {place}");
                    self.monitor.poll_until(what, &[], || Ok(are_ready()?.then_some(())))
                })?;
            } else if !call(members, &communicators).and_then(|()| are_ready())? {
                return Ok(false);
            }
        }
        for (queue, work) in members.iter() {
            let done = Arc::new(queue.stream.record()?);
            turn.ends_at(queue.gpu.ordinal(), done.clone());
            work.done.get_or_init(|| done);
        }
        Ok(true)
    }

    /// Begins to make the members' communicators, if it can. That loads NCCL's kernels, so it waits
    /// until all that has been launched has finished.
    fn connect(&self, members: &[Member]) -> Result<()> {
        self.queues.iter().try_for_each(|queue| self.retire(queue))?;
        if self.queues.iter().any(|queue| queue.any(Work::is_launched)) {
            return Ok(());
        }
        let Some(id) = share_id(&members[0].1.check)? else { return Ok(()) };
        for (queue, work) in members {
            let check = &work.check;
            let made = Communicator::new(queue.gpu, id, check.index(), check.ranks().len());
            self.communicators.insert(check, made.map_err(|e| self.watchdog.halt(queue, e))?);
        }
        Ok(())
    }
}

/// Gives NCCL the members' calls, to run once their buffers are filled.
fn call(members: &[Member], communicators: &[Arc<Communicator>]) -> Result<()> {
    members.iter().try_for_each(|(queue, work)| queue.stream.wait(&work.filled))?;
    let each = (members.iter().zip(communicators))
        .map(|((queue, work), communicator)| (&**communicator, &work.calls[..], &queue.stream));
    // SAFETY: work keeps its buffers until it is done, or until the stream on which they are freed
    // has been told to wait for that.
    unsafe { communicator::launch(each) }
}

/// The id of the group of `check`, once its first member has made one. Only the lowest of this
/// process's members asks.
fn share_id(check: &Check) -> Result<Option<UniqueId>> {
    if check.index() == 0 && check.communicator_id().is_none() {
        check.share_communicator_id(&Nccl::get()?.unique_id()?.0);
    }
    let malformed = |_| Error::new(ErrorKind::Network, "a malformed NCCL id arrived");
    check.communicator_id().map(|id| id.try_into().map(UniqueId).map_err(malformed)).transpose()
}
