//! GPU ranks as threads of one process.

mod locks;
mod versions;

use std::ffi::c_int;
use std::sync::Barrier;
use std::thread;
use std::time::Duration;

use shardwise_mesh::{Abort, Backend, DeviceKind, DeviceMesh, Launch, ReduceOp, World};
use shardwise_tensor::seam::raw::Library;
use shardwise_tensor::{DType, Device, ErrorKind, Result, Tensor};

use crate::scenarios::{SCENARIOS, ones};
use crate::{alone, assert_fails, body};

pub fn on_nccl(ranks: usize) -> Launch {
    let launch = Launch::new(ranks).device(DeviceKind::Cuda).backend(Backend::Nccl);
    launch.timeout(Duration::from_secs(90))
}

/// What a call that waits within the driver may hold up: the values of `STANDIN_LOCK`.
pub const LOCKS: [&str; 2] = ["context", "process"];

/// How many of this process's communicators have been neither destroyed nor aborted.
pub fn communicators() -> c_int {
    counter().expect("not on the stand-in")()
}

/// For the tests that `tests/gpu/check` also runs on the real NCCL, which keeps no count.
#[track_caller]
pub fn assert_no_communicator_is_counted() {
    assert_eq!(counter().map_or(0, |count| count()), 0);
}

fn counter() -> Result<extern "C" fn() -> c_int> {
    // SAFETY: this is the function's signature.
    unsafe { Library::nccl()?.function("standinCommunicators") }
}

/// Counts the ranks, reading the sum with nothing but the tensor's own method.
pub fn count(world: &World, ranks: &[usize]) -> Result<f32> {
    let sum = world.group(ranks)?.all_reduce(&ones(world, &[1])?, ReduceOp::Sum)?.wait()?;
    Ok(sum.to_vec()?[0])
}

/// Every call is matched, but no GPU can get to the one that its neighbour is at.
pub fn start_in_orders_that_do_not_fit(world: World) -> Result<()> {
    let mesh = DeviceMesh::new(&world, [("dp", 2), ("tp", 2)])?;
    let start = |axis| mesh.group(axis)?.all_reduce(&ones(&world, &[1])?, ReduceOp::Sum);
    ["dp", "tp"].into_iter().try_for_each(|axis| start(axis)?.wait()?.to_vec::<f32>().map(drop))?;
    let order = if matches!(world.rank(), 0 | 3) { ["tp", "dp"] } else { ["dp", "tp"] };
    order.map(start).into_iter().try_for_each(|handle| handle?.wait()?.to_vec::<f32>().map(drop))
}

/// Starts a send and a receive, with a collective before and after them, and only then waits.
pub fn pass_round_a_ring(world: &World, sends_first: bool) -> Result<()> {
    let (group, me, n) = (world.all(), world.rank(), world.size());
    let x = Tensor::full(&[2], me, DType::F32, world.device())?;
    let before = group.all_reduce(&x, ReduceOp::Max)?;
    let send = || group.send(&x, (me + 1) % n);
    let early = sends_first.then(send).transpose()?;
    let receiving = group.recv(&[2], DType::F32, (me + n - 1) % n)?;
    let sending = early.map_or_else(send, Ok)?;
    let after = group.all_reduce(&x, ReduceOp::Min)?;
    for (handle, rank) in [(after, 0), (receiving, (me + n - 1) % n), (before, n - 1)] {
        assert_eq!(handle.wait()?.to_vec::<f32>()?, [rank as f32; 2]);
    }
    sending.wait()
}

#[track_caller]
pub fn assert_ring_is_reported<T>(outcome: Result<T>) {
    let error =
        assert_fails(outcome, ErrorKind::Mismatch, "in the order in which they were started");
    assert!(error.message().contains("message 1 from rank 2 to rank 0"), "{error}");
}

#[test]
#[ignore = "needs tests/gpu/stand-in"]
fn threads_that_share_a_gpu_run_every_collective() {
    for ranks in [2, 3] {
        let launch = on_nccl(ranks).backend(Backend::Threads);
        launch.run(|world| body::every_collective(&world)).unwrap();
    }
}

#[test]
#[ignore = "needs tests/gpu/stand-in"]
fn a_thread_for_each_gpu_runs_every_collective_and_leaves_no_communicator() {
    alone(&[], || {
        for ranks in [1, 2, 3, 5] {
            let devices = on_nccl(ranks).run(|world| {
                body::every_collective(&world)?;
                if ranks > 1 {
                    pass_round_a_ring(&world, world.rank() > 0)?;
                }
                Ok(world.device())
            });
            assert_eq!(devices.unwrap(), Vec::from_iter((0..ranks).map(Device::Cuda)));
            assert_eq!(communicators(), 0);
        }
    });
}

#[test]
#[ignore = "needs tests/gpu/stand-in"]
fn every_fault_is_reported_to_every_thread() {
    for lock in LOCKS {
        alone(&[("STANDIN_LOCK", lock)], || {
            for scenario in SCENARIOS {
                let launch = on_nccl(scenario.ranks).timeout(scenario.timeout());
                let outcomes = launch.run_each(|world| scenario.run(&world)).unwrap();
                outcomes
                    .iter()
                    .enumerate()
                    .for_each(|(rank, outcome)| scenario.check(rank, outcome));
                assert_eq!(communicators(), 0, "{}", scenario.name);
            }
        });
    }
}

#[test]
#[ignore = "needs tests/gpu/stand-in"]
fn streams_that_wait_in_a_cycle_are_reported() {
    for outcome in on_nccl(4).run_each(start_in_orders_that_do_not_fit).unwrap() {
        assert_fails(outcome, ErrorKind::Mismatch, "in the order in which they were started");
    }
}

#[test]
#[ignore = "needs tests/gpu/stand-in"]
fn a_ring_in_which_all_send_first_is_reported_as_a_cycle() {
    for outcome in on_nccl(3).run_each(|world| pass_round_a_ring(&world, true)).unwrap() {
        assert_ring_is_reported(outcome);
    }
}

#[test]
#[ignore = "needs tests/gpu/stand-in"]
fn a_rank_computes_and_reads_while_its_collective_waits_for_a_peer() {
    let rank_0_has_read = Barrier::new(2);
    let sums = on_nccl(2).run(|world| {
        count(&world, &[0, 1])?;
        if world.rank() == 1 {
            rank_0_has_read.wait();
        }
        let mut input = ones(&world, &[3])?;
        let handle = world.all().all_reduce(&input, ReduceOp::Sum)?;
        input.write(&[0], &Tensor::full(&[1], 7, DType::F32, world.device())?)?;
        assert_eq!(input.to_vec::<f32>()?, [7., 1., 1.]);
        if world.rank() == 0 {
            rank_0_has_read.wait();
        }
        drop(input);
        let sum = handle.wait()?;
        assert_eq!(world.memory().live(), sum.bytes());
        sum.to_vec::<f32>()
    });
    assert_eq!(sums.unwrap(), [[2.; 3]; 2]);
}

#[test]
#[ignore = "needs tests/gpu/stand-in"]
fn only_the_members_of_a_group_make_its_communicator() {
    alone(&[], || {
        let counted = on_nccl(3).run(|world| match world.rank() {
            1 => Ok(None),
            _ => Ok(Some((count(&world, &[2, 0])?, communicators()))),
        });
        assert_eq!(counted.unwrap(), [Some((2., 2)), None, Some((2., 2))]);
    });
}

#[test]
#[ignore = "needs tests/gpu/stand-in"]
fn a_host_tensor_comes_back_to_the_host() {
    let gathered = on_nccl(2).run(|world| {
        let all =
            world.all().all_gather(&Tensor::from_vec(vec![world.rank() as u8], &[1])?)?.wait()?;
        Ok((all.device(), all.to_vec::<u8>()?))
    });
    assert_eq!(gathered.unwrap(), vec![(Device::Cpu, vec![0, 1]); 2]);
}

#[test]
#[ignore = "needs tests/gpu/stand-in"]
fn a_stuck_initialisation_ends_at_the_deadline_or_at_an_abort() {
    alone(&[("STANDIN_NCCL_FAULT", "init:1")], || {
        let launch = on_nccl(2).timeout(Duration::from_secs(2));
        on_nccl(2).run(|world| ones(&world, &[1])).unwrap();
        for outcome in launch.run_each(|world| count(&world, &[0, 1])).unwrap() {
            assert_fails(outcome, ErrorKind::Timeout, "NCCL to connect for collective 1");
        }

        let abort = Abort::new();
        let result = thread::scope(|scope| {
            scope.spawn(|| {
                while communicators() < 2 {
                    thread::sleep(Duration::from_millis(1));
                }
                abort.abort("interrupted");
            });
            on_nccl(2).abort_on(&abort).run(|world| count(&world, &[0, 1]))
        });
        assert_fails(result, ErrorKind::Aborted, "interrupted");
        assert_eq!(communicators(), 0);
    });
}

/// The abort of the second communicator waits for work that is queued behind the first one's.
#[test]
#[ignore = "needs tests/gpu/stand-in"]
fn an_asynchronous_error_reaches_every_rank_instead_of_a_value() {
    alone(&[("STANDIN_NCCL_FAULT", "async:2:2")], || {
        let outcomes = on_nccl(3).run_each(|world| {
            let groups = [world.group(&[1, 0])?, world.all()];
            let groups = groups.iter().rev().filter(|group| group.index().is_some());
            let mut sum = ones(&world, &[1])?;
            for group in groups.clone().chain(groups) {
                sum = group.all_reduce(&sum, ReduceOp::Sum)?.wait()?;
            }
            sum.to_vec::<f32>()
        });
        for outcome in outcomes.unwrap() {
            let error = assert_fails(outcome, ErrorKind::Network, "rank 2 failed in collective 2");
            assert!(error.message().contains("cut the connection"), "{error}");
        }
        assert_eq!(communicators(), 0);
    });
}

#[test]
#[ignore = "needs tests/gpu/stand-in"]
fn more_ranks_than_gpus_share_one_unless_nccl_was_asked_for() {
    alone(&[("STANDIN_DEVICES", "2")], || {
        assert_fails(on_nccl(3).run(Ok), ErrorKind::Usage, "a GPU for each of 3 ranks");
        let backend = |ranks| Launch::new(ranks).device(DeviceKind::Cuda).run(|w| Ok(w.backend()));
        assert_eq!(backend(2).unwrap(), [Backend::Nccl; 2]);
        assert_eq!(backend(3).unwrap(), [Backend::Threads; 3]);
    });
}
