//! Faults among processes. Groups of more than five have members that only others lead to.

use std::sync::Barrier;
use std::thread;
use std::time::Duration;

use itertools::Itertools;
use shardwise_tensor::{ErrorKind, Result, Tensor, usage};

use super::cluster::Cluster;
use super::{assert_fails, body, floats};
use crate::abort::Abort;
use crate::collective::ReduceOp;
use crate::monitor::Monitor;
use crate::verify::verify;
use crate::world::World;

fn barrier(world: &World, ranks: &[usize]) -> Result<()> {
    world.group(ranks)?.barrier()?.wait()
}

#[track_caller]
fn all_fail<T>(results: Vec<Result<T>>, kind: ErrorKind, words: &str) {
    results.into_iter().for_each(|result| assert_fails(result, kind, words));
}

#[test]
fn three_primitives_carry_every_collective() {
    for cluster in [Cluster::new(3), Cluster::new(6).beside()] {
        cluster.run(|world, _| body::every_collective(&world)).into_iter().for_each(Result::unwrap);
    }
}

fn disagree(world: &World) -> Result<Tensor> {
    world.all().all_reduce(&floats(&[1.]), [ReduceOp::Sum, ReduceOp::Max][world.rank()])?.wait()
}

#[test]
fn a_check_beside_the_work_fails_before_a_read_and_before_the_end() {
    let (cluster, words) = (Cluster::new(2).beside(), "rank 1: all_reduce(max) f32[1] at");
    let read = |world: World| disagree(&world).and_then(|_| world.synchronize()).map(|()| panic!());
    all_fail::<()>(cluster.run(|world, _| read(world)), ErrorKind::Mismatch, words);
    all_fail(cluster.run(|world, _| disagree(&world)), ErrorKind::Mismatch, words);
}

/// Rank 1 makes no call until rank 0 has gone on to another group, and rank 2 has its result.
#[test]
fn a_change_of_group_blocks_no_host_but_no_rank_reads_what_came_of_a_mismatch() {
    for root_of_1 in [0, 1] {
        let have_gone_on = Barrier::new(3);
        let results = Cluster::new(3).beside().run(|world, _| {
            let pass =
                |ranks: &[usize], root| world.group(ranks)?.broadcast(&floats(&[1.]), root)?.wait();
            match world.rank() {
                0 => drop((pass(&[0, 1], 0)?, pass(&[0, 2], 0)?, have_gone_on.wait())),
                1 => drop((have_gone_on.wait(), pass(&[0, 1], root_of_1)?)),
                _ => drop((pass(&[0, 2], 0)?, have_gone_on.wait())),
            }
            world.synchronize().inspect(|()| assert_eq!(root_of_1, 0, "it was allowed to read"))
        });
        match root_of_1 {
            0 => results.into_iter().for_each(Result::unwrap),
            _ => all_fail(results, ErrorKind::Mismatch, "rank 1: broadcast(root 1)"),
        }
    }
}

#[test]
fn a_rank_that_returns_fails_or_is_lost_is_named_by_all_wherever_it_is_in_the_tree() {
    let cluster = Cluster::new(23);
    for culprit in [0, 1, 5, 22] {
        for (fault, words) in
            ["returned without joining", "failed: full", "was lost"].iter().enumerate()
        {
            let mut results = cluster.run(|world, process| {
                world.all().barrier()?.wait()?;
                match (world.rank() == culprit, fault) {
                    (false, _) => world.all().barrier()?.wait(),
                    (_, 0) => Ok(()),
                    (_, 1) => Err(usage!("full")),
                    _ => process
                        .network
                        .lock()
                        .unwrap()
                        .take()
                        .map(drop)
                        .ok_or_else(|| usage!("no network")),
                }
            });
            drop(results.remove(culprit));
            all_fail(results, ErrorKind::PeerFailed, &format!("rank {culprit} {words}"));
        }
    }
}

#[test]
fn a_timeout_blames_the_rank_at_the_end_of_a_chain_through_other_groups() {
    let results = Cluster::new(11).timeout(2000).run(|world, _| match world.rank() {
        10 => loop {
            world.synchronize()?;
            thread::sleep(Duration::from_millis(5));
        },
        1 => {
            thread::sleep(Duration::from_millis(800));
            barrier(&world, &[1, 10])
        }
        _ => barrier(&world, &(0..10).collect_vec()),
    });
    for words in ["rank 1 never arrived at collective 1", "held up by rank 10", "rank 1 is waiting"]
    {
        all_fail(results.clone(), ErrorKind::Timeout, words);
    }
}

#[test]
fn cycles_are_found_however_long_and_whoever_waits_for_them() {
    let ring = |world: World| barrier(&world, &[world.rank(), (world.rank() + 1) % 13]);
    all_fail(
        Cluster::new(13).run(|world, _| ring(world)),
        ErrorKind::Mismatch,
        "12 waits for rank 0",
    );
    let results = Cluster::new(13).run(|world, _| {
        if let 7 | 12 = world.rank() {
            barrier(&world, &[world.rank(), 19 - world.rank()])?;
        }
        world.all().barrier()?.wait()
    });
    all_fail(results, ErrorKind::Mismatch, "rank 12 waits for rank 7");
}

/// Each rank waits for the next for longer than it takes to send probes.
#[test]
fn a_chain_of_slow_ranks_is_no_deadlock_and_nobody_asks_for_statuses() {
    let results = Cluster::new(32).run(|world, process| {
        let rank = world.rank();
        match rank {
            31 => thread::sleep(Duration::from_millis(600)),
            28.. => barrier(&world, &[rank, rank + 1])?,
            _ => {}
        }
        if rank > 28 {
            barrier(&world, &[rank - 1, rank])?;
        }
        world.all().barrier()?.wait()?;
        Ok(process.network.lock().unwrap().as_ref().unwrap().usage().messages)
    });
    let most = results.into_iter().map(Result::unwrap).max().unwrap();
    // An inquiry would have most ranks hear 31 statuses, and pass them on.
    assert!(most < 48, "{most}");
}

/// Random programs in which one rank may change, swap or skip a call.
#[test]
fn a_program_runs_on_processes_exactly_when_it_passes_verification() {
    let groups: [&[usize]; 4] =
        [&[0, 1, 2, 3, 4, 5, 6], &[6, 5, 4, 3, 2, 1, 0], &[1, 6], &[5, 0, 3]];
    let (cluster, mut passed) = (Cluster::new(7), 0);
    for seed in 0..40 {
        let body = |world: World| {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut calls = (0..5).map(|_| (groups[rng.usize(..4)], rng.u8(..3), 0)).collect_vec();
            match (rng.usize(..7) == world.rank(), rng.usize(..4), rng.usize(..4)) {
                (true, 0, at) => calls.swap(at, at + 1),
                (true, 1, at) => drop(calls.remove(at)),
                (true, _, at) => calls[at].2 = 1,
                _ => {}
            }
            for (ranks, kind, error) in
                calls.into_iter().filter(|call| call.0.contains(&world.rank()))
            {
                let group = world.group(ranks)?;
                let (me, n) = (group.index().unwrap(), ranks.len());
                let (next, last, rows) = ((me + 1) % n, (me + n - 1) % n, |n| floats(&vec![0.; n]));
                let send = (0..n).map(|to| (2 * me + to) % 3).collect_vec();
                let mut receive = (0..n).map(|from| (2 * from + me) % 3).collect_vec();
                receive[next] += error;
                let handle = match kind {
                    0 => group.all_gather(&rows(1 + error)),
                    1 => group.permute(&rows(me), Some(next), Some(last), &[last + error]),
                    _ => group.all_to_all_uneven(&rows(send.iter().sum()), &send, &receive),
                };
                handle?.wait()?;
            }
            Ok(())
        };
        let verified = verify(7, body);
        for ran in cluster.run(|world, _| body(world)) {
            assert_eq!(verified.is_ok(), ran.is_ok(), "seed {seed}: {verified:?} but {ran:?}");
            assert!(ran.is_ok() || ran.is_err_and(|error| error.kind() != ErrorKind::Timeout));
        }
        passed += usize::from(verified.is_ok());
    }
    assert!((8..32).contains(&passed), "{passed} programs passed");
}

#[test]
fn an_abort_crosses_processes() {
    let results = Cluster::new(7).run(|world, _| {
        if world.rank() == 6 {
            world.abort_handle().abort("enough");
        }
        world.all().barrier()?.wait()
    });
    all_fail(results, ErrorKind::Aborted, "enough");
}

#[test]
fn a_rendezvous_that_lacks_a_rank_ends_at_the_deadline_or_on_an_abort() {
    let cluster = Cluster::new(3).timeout(1500);
    thread::scope(|scope| {
        let follower = scope.spawn(|| cluster.process(1, |_, _| Ok(())));
        let results = vec![cluster.process(0, |_, _| Ok(())), follower.join().unwrap()];
        all_fail(results, ErrorKind::Timeout, "waiting for rank 2 to launch");
    });
    for rank in [0, 1] {
        let (abort, mut cluster) = (Abort::new(), Cluster::new(3));
        cluster.launch = cluster.launch.abort_on(&abort);
        thread::scope(|scope| {
            let launch = scope.spawn(|| cluster.process(rank, |_, _| Ok(())));
            thread::sleep(Duration::from_millis(50));
            abort.abort("interrupted");
            assert_fails(launch.join().unwrap(), ErrorKind::Aborted, "interrupted");
        });
    }
}

#[test]
fn a_damaged_message_is_an_error() {
    let monitor = Monitor::new(2, Some(0), Duration::MAX);
    assert_fails(
        monitor.deliver(1, &[9; 3]),
        ErrorKind::Network,
        "rank 1 sent a malformed message",
    );
}
