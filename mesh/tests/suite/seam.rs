//! What a backend of several processes gets from the board.
//!
//! Each "process" here is a launch of one rank with a board of its own. They share only a post
//! office, so all that a rank knows of its peers came through a `Link`.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, Weak};
use std::thread;
use std::time::Duration;

use itertools::Itertools;
use shardwise_mesh::seam;
use shardwise_mesh::seam::{
    Board, Checks, Job, Link, Pattern, Seat, Ticket, Transfer, Transport, reduce,
};
use shardwise_mesh::{Backend, Launch, ReduceOp, World};
use shardwise_tensor::{Device, ErrorKind, Result, Tensor, usage};

use crate::{assert_fails, body, floats};

/// A collective, its sender and its receiver.
type Address = (Arc<[usize]>, bool, u64, usize, usize);

#[derive(Default)]
struct PostOffice {
    notices: Mutex<HashMap<usize, Vec<Vec<u8>>>>,
    parcels: Mutex<HashMap<Address, Tensor>>,
}

#[derive(Clone)]
struct Process {
    rank: usize,
    checks: Checks,
    board: Weak<Board>,
    office: Arc<PostOffice>,
    delivering: Arc<Mutex<()>>,
}

impl Link for Process {
    fn send(&self, to: &[usize], message: &[u8]) -> Result<()> {
        let mut notices = self.office.notices.lock().unwrap();
        to.iter().for_each(|&rank| notices.entry(rank).or_default().push(message.into()));
        Ok(())
    }

    fn poll(&self) -> Result<()> {
        let (_in_order, board) = (self.delivering.lock(), self.board.upgrade().unwrap());
        let notices = self.office.notices.lock().unwrap().remove(&self.rank);
        notices.iter().flatten().try_for_each(|notice| board.deliver(notice))
    }
}

impl Job for Process {
    fn backend(&self) -> Backend {
        Backend::Mpi
    }

    fn local_ranks(&self) -> Range<usize> {
        self.rank..self.rank + 1
    }

    fn connect(&self, _seat: &Arc<Seat>) -> Result<(Device, Box<dyn Transport>)> {
        Ok((Device::Cpu, Box::new(self.clone())))
    }
}

fn address(ticket: &Ticket, from: usize, to: usize) -> Address {
    (ticket.ranks().clone(), ticket.is_point_to_point(), ticket.number(), from, to)
}

impl Transport for Process {
    fn checks(&self) -> Checks {
        self.checks
    }

    fn start(&self, ticket: &Ticket, input: &Tensor) -> Result<Box<dyn Transfer>> {
        let (me, signature) = (ticket.index(), ticket.signature());
        for to in 0..ticket.ranks().len() {
            let cut = |x: &Tensor, range: Range<usize>| x.narrow(0, range.start, range.len());
            let parcel = match &signature.pattern {
                Pattern::AllReduce(_) => input.clone(),
                Pattern::ReduceScatter(_, split) => cut(input, split.range(to))?,
                _ => cut(&input.reshape(&[input.numel()])?, signature.sent(me, to))?,
            };
            self.office.parcels.lock().unwrap().insert(address(ticket, me, to), parcel);
        }
        Ok(Box::new(self.clone()))
    }
}

impl Transfer for Process {
    fn finish(self: Box<Self>, ticket: &Ticket) -> Result<Tensor> {
        let (me, signature) = (ticket.index(), ticket.signature());
        let take =
            |from| Ok(self.office.parcels.lock().unwrap().remove(&address(ticket, from, me)));
        let parcels = (0..ticket.ranks().len()).map(|from| ticket.poll_until(|| take(from)));
        let parcels: Vec<_> = parcels.try_collect()?;
        if let Pattern::AllReduce(op) | Pattern::ReduceScatter(op, _) = signature.pattern {
            return reduce(op, &parcels.iter().collect_vec());
        }
        let mut flat =
            Tensor::empty(&[signature.result.iter().product()], signature.dtype, Device::Cpu)?;
        for (from, parcel) in parcels.iter().enumerate() {
            assert_eq!(signature.received(me, from).len(), parcel.numel());
            flat.write(&[signature.received(me, from).start], parcel)?;
        }
        flat.reshape(&signature.result)
    }
}

fn processes<T: Send>(
    launch: &Launch,
    ranks: usize,
    checks: Checks,
    body: impl Fn(World) -> Result<T> + Sync,
) -> Vec<Result<T>> {
    let office = Arc::<PostOffice>::default();
    let process = |rank: usize| {
        let open = |_: &_, board: &Arc<Board>| {
            let (office, delivering) = (office.clone(), Arc::default());
            let process =
                Process { rank, checks, board: Arc::downgrade(board), office, delivering };
            board.attach(process.local_ranks(), Arc::new(process.clone()));
            Ok(Box::new(process) as Box<dyn Job>)
        };
        seam::run_each_on(launch, open, &body).unwrap().remove(0)
    };
    thread::scope(|scope| {
        let threads = (0..ranks).map(|rank| scope.spawn(move || process(rank))).collect_vec();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

fn run<T: Send>(ranks: usize, body: impl Fn(World) -> Result<T> + Sync) -> Vec<Result<T>> {
    processes(&Launch::new(ranks), ranks, Checks::Before, body)
}

#[test]
fn three_primitives_carry_every_collective() {
    for checks in [Checks::Before, Checks::Beside] {
        let results = processes(&Launch::new(3), 3, checks, |world| body::every_collective(&world));
        results.into_iter().for_each(Result::unwrap);
    }
}

fn disagree(world: &World) -> Result<Tensor> {
    world.all().all_reduce(&floats(&[1.]), [ReduceOp::Sum, ReduceOp::Max][world.rank()])?.wait()
}

#[test]
fn a_mismatch_crosses_processes() {
    for result in run(2, |world| disagree(&world)) {
        assert_fails(
            result,
            ErrorKind::Mismatch,
            &format!("rank 1: all_reduce(max) f32[1] at {}", file!()),
        );
    }
}

#[test]
fn a_check_beside_the_work_fails_before_a_read_and_before_the_end() {
    let read = |world: World| Ok(disagree(&world).and_then(|_| world.synchronize()));
    for result in processes(&Launch::new(2), 2, Checks::Beside, read) {
        assert_fails(result.and_then(|read| read), ErrorKind::Mismatch, "ranks disagree");
    }
    for result in processes(&Launch::new(2), 2, Checks::Beside, |world| disagree(&world)) {
        assert_fails(result, ErrorKind::Mismatch, "ranks disagree");
    }
}

#[test]
fn synchronous_checks_fail_the_call_itself() {
    let launch = Launch::new(2).synchronous_checks(true);
    for result in processes(&launch, 2, Checks::Beside, |world| Ok(disagree(&world))) {
        assert_fails(result.unwrap(), ErrorKind::Mismatch, "ranks disagree");
    }
}

#[test]
fn a_failure_and_its_cause_cross_processes() {
    let mut results = run(3, |world| match world.rank() {
        2 => Err(usage!("the disk is full")),
        _ => world.all().barrier()?.wait(),
    });
    for result in results.drain(..2) {
        assert_fails(result, ErrorKind::PeerFailed, "rank 2 failed: the disk is full");
    }
}

#[test]
fn a_cycle_is_found_across_processes() {
    let results =
        run(3, |world| world.group(&[world.rank(), (world.rank() + 1) % 3])?.barrier()?.wait());
    for result in results {
        assert_fails(result, ErrorKind::Mismatch, "rank 2 waits for rank 0");
    }
}

#[test]
fn an_abort_crosses_processes() {
    let results = run(2, |world| {
        if world.rank() == 1 {
            world.abort_handle().abort("enough");
        }
        world.all().barrier()?.wait()
    });
    results.into_iter().for_each(|result| assert_fails(result, ErrorKind::Aborted, "enough"));
}

#[test]
fn a_lost_process_and_a_damaged_notice_are_errors() {
    let board = Board::new(2, Duration::MAX);
    assert_fails(board.deliver(b"{\"Resumed\":{\"rank\":2}}"), ErrorKind::Network, "malformed");
    board.lose(1, "its connection closed");
    let waited = board.poll_until("a peer", &[1], || Ok(None::<()>));
    assert_fails(waited, ErrorKind::PeerFailed, "rank 1 was lost: its connection closed");
}
