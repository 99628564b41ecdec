//! A job whose processes are threads of the test, each a launch of one rank with a monitor and
//! sockets of its own. Only their tensors take a short cut.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{process, thread};

use itertools::Itertools;
use shardwise_tensor::{Device, Result, Tensor};

use crate::backend::checked::{Checks, Transport, checked};
use crate::backend::{Backend, Endpoint, Job, Settings};
use crate::collective::{Pattern, Signature, reduce};
use crate::launch::{Launch, run};
use crate::launcher::tests::{detect, lookup};
use crate::members::GroupId;
use crate::monitor::{Check, Checker, Monitor};
use crate::rendezvous::{self, Network};
use crate::world::World;

pub const TOKEN: &str = "the-token-of-the-job";

/// Every call that has been started, by group, number and member.
type Inputs = Mutex<HashMap<(GroupId, u64, usize), Arc<(Signature, Tensor)>>>;

#[derive(Clone)]
pub struct Cluster {
    pub size: usize,
    pub launch: Launch,
    pub checks: Checks,
    pub master: SocketAddr,
    pub token: &'static str,
    pub job: &'static str,
    inputs: Arc<Inputs>,
}

/// What a rank's body can see of its process.
#[derive(Default)]
pub struct Process {
    /// Taking it closes the sockets, as the end of a process does.
    pub network: Mutex<Option<Network>>,
    pub last_check: Mutex<Option<Check>>,
}

impl Cluster {
    /// Each has a loopback address of its own, on which its port is sure to be free.
    pub fn new(size: usize) -> Self {
        static COUNT: AtomicU8 = AtomicU8::new(1);
        let [.., high, low] = process::id().to_be_bytes();
        let master = ([127, high | 128, low, COUNT.fetch_add(1, Ordering::Relaxed)], 19_000).into();
        let launch = Launch::new(size).threads(1).timeout(Duration::from_secs(120));
        let (checks, inputs) = (Checks::Before, Arc::default());
        Self { size, launch, checks, master, token: TOKEN, job: "a-job", inputs }
    }

    pub fn beside(self) -> Self {
        Self { checks: Checks::Beside, ..self }
    }

    pub fn timeout(self, milliseconds: u64) -> Self {
        Self { launch: self.launch.timeout(Duration::from_millis(milliseconds)), ..self }
    }

    /// Runs every process, and gives how each one's launch ended.
    pub fn run<T: Send>(
        &self,
        body: impl Fn(World, &Process) -> Result<T> + Sync,
    ) -> Vec<Result<T>> {
        self.inputs.lock().unwrap().clear();
        thread::scope(|scope| {
            let body = &body;
            let spawn = |rank| scope.spawn(move || self.process(rank, body));
            let threads = (0..self.size).map(spawn).collect_vec();
            threads.into_iter().map(|thread| thread.join().unwrap()).collect()
        })
    }

    pub fn process<T: Send>(
        &self,
        rank: usize,
        body: impl Fn(World, &Process) -> Result<T> + Sync,
    ) -> Result<T> {
        let process = Arc::default();
        let joined = self.launch.join_on(|settings| self.open(rank, settings, &process))?;
        let outcomes = run(joined, Duration::MAX, |world| body(world, &process))?;
        Ok(outcomes.into_results()?.remove(0))
    }

    /// One process's [`Launch::join`].
    pub fn join(&self, rank: usize) -> Result<World> {
        self.launch.join_on(|settings| self.open(rank, settings, &Arc::default()))?.world(rank)
    }

    fn open(
        &self,
        rank: usize,
        settings: &Settings,
        process: &Arc<Process>,
    ) -> Result<(Arc<Monitor>, Box<dyn Job>)> {
        let Self { size, master, token, job, .. } = self;
        let (host, port) = (master.ip(), master.port());
        let variables = format!(
            "RANK={rank} WORLD_SIZE={size} MASTER_ADDR={host} MASTER_PORT={port} \
             SHARDWISE_TOKEN={token} TORCHELASTIC_RUN_ID={job}"
        );
        let monitor = Monitor::new(*size, Some(rank), settings.timeout);
        settings.abort.watch(&monitor);
        let launcher = detect(&variables)?.unwrap();
        let network = rendezvous::join(&launcher, &|name| lookup(&variables, name), &monitor)?;
        *process.network.lock().unwrap() = Some(network);
        let (checks, inputs, process) = (self.checks, self.inputs.clone(), process.clone());
        Ok((monitor, Box::new(ShortCut { checks, inputs, process })))
    }
}

#[derive(Clone)]
struct ShortCut {
    checks: Checks,
    inputs: Arc<Inputs>,
    process: Arc<Process>,
}

impl Job for ShortCut {
    fn backend(&self) -> Backend {
        Backend::Mpi
    }

    /// Enough that no wait spins.
    fn ranks_on_host(&self) -> Option<usize> {
        Some(1024)
    }

    fn connect(&self, checker: &Arc<Checker>) -> Result<(Device, Box<dyn Endpoint>)> {
        Ok((Device::Cpu, checked(checker, self.checks, self.clone())))
    }

    fn close(&self) -> Result<()> {
        self.process.network.lock().unwrap().take().map_or(Ok(()), |network| network.close())
    }
}

impl Transport for ShortCut {
    type Work = Arc<Inputs>;

    fn start(&self, check: &Check, input: &Tensor) -> Result<Self::Work> {
        let place = (check.members().id(), check.number(), check.index());
        self.inputs
            .lock()
            .unwrap()
            .insert(place, Arc::new((check.signature().clone(), input.clone())));
        *self.process.last_check.lock().unwrap() = Some(check.clone());
        Ok(self.inputs.clone())
    }

    /// It waits only for the members that it needs something from.
    fn finish(inputs: Self::Work, check: &Check) -> Result<Tensor> {
        let (me, signature, members) = (check.index(), check.signature(), 0..check.ranks().len());
        let call_of = |member| {
            let place = (check.members().id(), check.number(), member);
            check.poll_until(|| Ok(inputs.lock().unwrap().get(&place).cloned()))
        };
        let cut = |x: &Tensor, range: std::ops::Range<usize>| x.narrow(0, range.start, range.len());
        if let Pattern::AllReduce(op) | Pattern::ReduceScatter(op, _) = signature.pattern {
            let piece = |member| match (&signature.pattern, &call_of(member)?.1) {
                (Pattern::ReduceScatter(_, split), input) => cut(input, split.range(me)),
                (_, input) => Ok(input.clone()),
            };
            return reduce(
                op,
                &members.map(piece).collect::<Result<Vec<_>>>()?.iter().collect_vec(),
            );
        }
        let length = signature.result.iter().product();
        let mut flat = Tensor::empty(&[length], signature.dtype, Device::Cpu)?;
        for from in members.filter(|&from| !signature.received(me, from).is_empty()) {
            let (theirs, input) = &*call_of(from)?;
            let piece = cut(&input.reshape(&[input.numel()])?, theirs.sent(from, me))?;
            flat.write(&[signature.received(me, from).start], &piece)?;
        }
        flat.reshape(&signature.result)
    }
}
