//! GPU ranks as processes. Each test runs itself as the job, on this host's loopback.

use std::time::Duration;
use std::{env, fs, thread};

use shardwise_mesh::{ReduceOp, World};
use shardwise_tensor::{ErrorKind, Result};

use crate::nccl::{
    LOCKS, assert_no_communicator_is_counted, assert_ring_is_reported, communicators, count,
    on_nccl, pass_round_a_ring, start_in_orders_that_do_not_fit,
};
use crate::processes::{by_hand, is_worker, launcher, signal_self};
use crate::scenarios::{SCENARIOS, ones};
use crate::{assert_fails, body};

fn all_pass(ranks: usize, variables: &[&str]) {
    by_hand(ranks, variables).iter().for_each(|process| process.passed_in(1));
}

fn all_pass_under_each_lock(ranks: usize) {
    LOCKS.iter().for_each(|lock| all_pass(ranks, &[&format!("STANDIN_LOCK={lock}")]));
}

/// Makes the communicators, after which calls reach NCCL before they are checked.
fn warm_up(world: &World) -> Result<()> {
    count(world, &Vec::from_iter(0..world.size()))?;
    if world.rank() < 2 { count(world, &[0, 1]).map(drop) } else { Ok(()) }
}

#[test]
#[ignore = "needs tests/gpu/stand-in"]
fn a_process_for_each_gpu_runs_every_collective() {
    if !is_worker() {
        all_pass(2, &["SHARDWISE_TOKEN=shared"]);
        return all_pass(3, &[]);
    }
    let ranks = on_nccl(launcher().size()).run(|world| {
        body::every_collective(&world)?;
        pass_round_a_ring(&world, world.rank() > 0).map(|()| world.rank())
    });
    assert_eq!(ranks.unwrap(), [launcher().rank()]);
    assert_no_communicator_is_counted();
}

#[test]
#[ignore = "needs tests/gpu/stand-in"]
fn every_fault_is_reported_to_every_process() {
    if !is_worker() {
        return (2..=4).for_each(all_pass_under_each_lock);
    }
    on_nccl(launcher().size()).run(|world| warm_up(&world)).unwrap();
    for scenario in SCENARIOS.iter().filter(|scenario| scenario.ranks == launcher().size()) {
        let launch = on_nccl(scenario.ranks).timeout(scenario.timeout());
        scenario.check(launcher().rank(), &launch.run(|world| scenario.run(&world)).map(drop));
        assert_eq!(communicators(), 0, "{}", scenario.name);
    }
}

#[test]
#[ignore = "needs tests/gpu/stand-in"]
fn every_fault_is_reported_when_the_calls_have_reached_nccl() {
    if !is_worker() {
        return (2..=4).for_each(all_pass_under_each_lock);
    }
    let found_at_once = SCENARIOS.iter().filter(|scenario| scenario.kind != ErrorKind::Timeout);
    for scenario in found_at_once.filter(|scenario| scenario.ranks == launcher().size()) {
        let outcome = on_nccl(scenario.ranks)
            .run(|world| warm_up(&world).and_then(|()| scenario.run(&world)));
        scenario.check_but_for_numbers(launcher().rank(), &outcome.map(drop));
        assert_no_communicator_is_counted();
    }
}

/// NCCL sees two equal calls, and would give a sum to rank 2, which had no part in the mismatch.
#[test]
#[ignore = "needs tests/gpu/stand-in"]
fn nothing_that_comes_of_a_mismatch_is_read_by_any_rank() {
    if !is_worker() {
        return all_pass(3, &[]);
    }
    for passes_it_on in [false, true] {
        let outcome = on_nccl(3).run(|world| {
            warm_up(&world)?;
            let mut x = ones(&world, if world.rank() == 0 { &[2, 3] } else { &[3, 2] })?;
            if world.rank() < 2 {
                x = world.group(&[0, 1])?.all_reduce(&x, ReduceOp::Sum)?.wait()?;
            }
            if passes_it_on || world.rank() == 2 {
                x = world.all().all_reduce(&x.reshape(&[6])?, ReduceOp::Sum)?.wait()?;
            }
            x.to_vec::<f32>().map(|values| panic!("read {values:?}"))
        });
        assert_fails::<Vec<()>>(outcome, ErrorKind::Mismatch, "rank 1: all_reduce(sum) f32[3, 2]");
    }
}

#[test]
#[ignore = "needs tests/gpu/stand-in"]
fn synchronous_checks_fail_the_call_itself() {
    if !is_worker() {
        return all_pass(2, &["SHARDWISE_CHECKS=synchronous"]);
    }
    let outcome = on_nccl(2).run(|world| {
        warm_up(&world)?;
        let x = ones(&world, &[[2, 3], [3, 2]][world.rank()])?;
        world.all().all_reduce(&x, ReduceOp::Sum)?.wait().map(|_| panic!("it gave a result"))
    });
    assert_fails::<Vec<()>>(outcome, ErrorKind::Mismatch, "ranks disagree");
}

#[test]
#[ignore = "needs tests/gpu/stand-in"]
fn streams_that_wait_in_a_cycle_are_reported_across_processes() {
    if !is_worker() {
        return all_pass(4, &[]);
    }
    let outcome = on_nccl(4).run(start_in_orders_that_do_not_fit);
    assert_fails(outcome, ErrorKind::Mismatch, "in the order in which they were started");
}

#[test]
#[ignore = "needs tests/gpu/stand-in"]
fn a_ring_of_processes_in_which_all_send_first_is_reported_as_a_cycle() {
    if !is_worker() {
        return all_pass(3, &[]);
    }
    assert_ring_is_reported(on_nccl(3).run(|world| pass_round_a_ring(&world, true)));
}

/// Rank 0 serves the store, so its death is tried too.
#[test]
#[ignore = "needs tests/gpu/stand-in"]
fn a_killed_process_is_named_by_the_others() {
    if !is_worker() {
        for victim in [0, 2] {
            let mut processes = by_hand(3, &[&format!("VICTIM={victim}")]);
            processes.remove(victim).failed_saying(&[]);
            processes.iter().for_each(|survivor| survivor.passed_in(1));
        }
        return;
    }
    let victim = env::var("VICTIM").unwrap();
    let outcome = on_nccl(3).run(|world| {
        warm_up(&world)?;
        if world.rank().to_string() == victim {
            signal_self("-KILL");
            loop {
                thread::park();
            }
        }
        count(&world, &[0, 1, 2])
    });
    assert_fails(outcome, ErrorKind::PeerFailed, &format!("rank {victim} was lost"));
    assert_no_communicator_is_counted();
}

/// Ending a communicator in good order would wait for the dead member.
#[test]
#[ignore = "needs tests/gpu/stand-in"]
fn a_process_that_is_killed_after_its_work_does_not_hold_up_the_shutdown() {
    if !is_worker() {
        return by_hand(2, &[])[0].passed_in(1);
    }
    let outcome = on_nccl(2).run(|world| {
        warm_up(&world)?;
        world.shutdown()?;
        if world.rank() == 1 {
            // Long enough for its goodbye to leave.
            thread::sleep(Duration::from_millis(100));
            signal_self("-KILL");
            loop {
                thread::park();
            }
        }
        Ok(())
    });
    assert_fails(outcome, ErrorKind::PeerFailed, "rank 1 was lost");
}

/// Rank 0 waits for nothing on the host, so only its watchdog can notice.
#[test]
#[ignore = "needs tests/gpu/stand-in"]
fn work_that_waits_for_a_frozen_rank_is_aborted_at_the_deadline() {
    if !is_worker() {
        return all_pass(2, &[]);
    }
    on_nccl(2).run(|world| warm_up(&world)).unwrap();
    let outcome = on_nccl(2).timeout(Duration::from_secs(3)).run(|world| {
        warm_up(&world)?;
        let start = || world.all().all_reduce(&ones(&world, &[1])?, ReduceOp::Sum);
        let _handle = (world.rank() == 0).then(start).transpose()?;
        while communicators() > 0 {
            thread::sleep(Duration::from_millis(5));
        }
        world.synchronize()
    });
    assert_fails(outcome, ErrorKind::Timeout, "rank 1 never arrived at collective 3");
}

#[test]
#[ignore = "needs tests/gpu/stand-in"]
fn a_stuck_initialisation_and_a_broken_network_end_every_process() {
    if !is_worker() {
        all_pass(2, &["STANDIN_NCCL_FAULT=init:0"]);
        return all_pass(2, &["STANDIN_NCCL_FAULT=async:1:2"]);
    }
    on_nccl(2).run(|world| ones(&world, &[1])).unwrap();
    let is_stuck = env::var("STANDIN_NCCL_FAULT").unwrap().starts_with("init");
    let (seconds, kind, words) = match is_stuck {
        true => (2, ErrorKind::Timeout, "NCCL to connect for collective 1"),
        false => (90, ErrorKind::Network, "rank 1 failed in collective 2"),
    };
    let launch = on_nccl(2).timeout(Duration::from_secs(seconds));
    assert_fails(launch.run(|world| warm_up(&world)), kind, words);
    assert_eq!(communicators(), 0);
}

#[test]
#[ignore = "needs tests/gpu/stand-in"]
fn a_process_with_no_gpu_and_two_on_one_gpu_are_reported_to_all() {
    if !is_worker() {
        all_pass(2, &["STANDIN_DEVICES={rank}", "SAYS=no GPU is usable"]);
        return all_pass(2, &["STANDIN_DEVICES=1", "SAYS=Duplicate GPU"]);
    }
    let error = on_nccl(2).run(|world| warm_up(&world)).unwrap_err();
    assert!(error.message().contains(&env::var("SAYS").unwrap()), "{error}");
}

/// Rank 0 comes only once rank 1 has given up.
#[test]
#[ignore = "needs tests/gpu/stand-in"]
fn a_join_that_timed_out_is_tried_again_and_a_second_one_is_refused() {
    if !is_worker() {
        let folder = tempfile::tempdir().unwrap();
        return all_pass(2, &[&format!("GAVE_UP={}/mark", folder.path().display())]);
    }
    let mark = env::var("GAVE_UP").unwrap();
    if launcher().rank() == 1 {
        let early = on_nccl(2).timeout(Duration::from_millis(100)).join();
        assert_fails(early, ErrorKind::Timeout, "waiting for rank 0 to launch");
        fs::write(&mark, "").unwrap();
    }
    while !fs::exists(&mark).unwrap() {
        thread::sleep(Duration::from_millis(5));
    }
    let world = on_nccl(2).join().unwrap().remove(0);
    assert_fails(on_nccl(2).join(), ErrorKind::Usage, "under way in this process already");
    assert_eq!(count(&world, &[0, 1]).unwrap(), 2.);
    world.shutdown().unwrap();
}

/// Rank 1 leaves work behind in NCCL. Rank 0 is idle until that drop has returned.
#[test]
#[ignore = "needs tests/gpu/stand-in"]
fn a_dropped_world_leaves_though_its_work_is_unfinished() {
    if !is_worker() {
        let folder = tempfile::tempdir().unwrap();
        return all_pass(2, &[&format!("LEFT={}/mark", folder.path().display())]);
    }
    let (mark, world) = (env::var("LEFT").unwrap(), on_nccl(2).join().unwrap().remove(0));
    warm_up(&world).unwrap();
    if world.rank() == 1 {
        drop(world.all().all_reduce(&ones(&world, &[1]).unwrap(), ReduceOp::Sum).unwrap());
        drop(world);
        return fs::write(mark, "").unwrap();
    }
    while !fs::exists(&mark).unwrap() {
        thread::sleep(Duration::from_millis(5));
    }
    assert_fails(world.shutdown(), ErrorKind::PeerFailed, "rank 1 dropped its world");
}
