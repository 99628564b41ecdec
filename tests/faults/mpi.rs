//! Ranks that are processes under mpirun. Each test runs itself as the job.

use std::process;
use std::thread;
use std::time::Duration;

use shardwise_mesh::{Backend, Launch, ReduceOp, World, launch};
use shardwise_tensor::{Error, ErrorKind, Result, Tensor};

use crate::processes::{is_worker, launcher, mpirun, signal_self};
use crate::scenarios::{SCENARIOS, ones};
use crate::{assert_fails, body, join};

fn barrier(world: &World) -> Result<()> {
    world.all().barrier()?.wait()
}

#[test]
fn every_collective_is_right_in_whole_messages_and_in_chunks() {
    if !is_worker() {
        for (ranks, bytes) in [(1, ""), (2, ""), (3, "1001"), (5, "")] {
            mpirun(ranks, &[&format!("SHARDWISE_MPI_MESSAGE_BYTES={bytes}")]).passed_in(ranks);
        }
        return;
    }
    let ranks = Launch::new(launcher().size())
        .backend(Backend::Mpi)
        .run(|world| body::every_collective(&world).map(|()| world.rank()));
    assert_eq!(ranks.unwrap(), [launcher().rank()]);
}

#[test]
fn every_fault_is_reported_to_every_rank() {
    if !is_worker() {
        return (2..=4).for_each(|ranks| mpirun(ranks, &[]).passed_in(ranks));
    }
    launch(launcher().size(), Ok).unwrap();
    for scenario in SCENARIOS.iter().filter(|scenario| scenario.ranks == launcher().size()) {
        let launch = Launch::new(scenario.ranks).timeout(scenario.timeout());
        scenario.check(launcher().rank(), &launch.run(|world| scenario.run(&world)).map(drop));
    }
}

/// The second stage of the all-reduce needs rank 1, which is asleep or gone by then.
#[test]
fn peers_finish_without_a_member_that_drops_its_handle() {
    if !is_worker() {
        return mpirun(3, &[]).passed_in(3);
    }
    for stay in [200, 0] {
        let result = launch(3, |world| {
            let handle = world.all().all_reduce(&ones(&world, &[100_000])?, ReduceOp::Sum)?;
            if world.rank() != 1 {
                assert_eq!(handle.wait()?.to_vec::<f32>()?, [3.; 100_000]);
                return Ok(());
            }
            drop(handle);
            thread::sleep(Duration::from_millis(stay));
            Ok(())
        });
        result.unwrap();
    }
}

#[test]
fn sums_equal_those_of_one_device_bit_for_bit() {
    if !is_worker() {
        return mpirun(3, &[]).passed_in(3);
    }
    let input = |rank: usize| {
        let mut rng = fastrand::Rng::with_seed(rank as u64);
        Tensor::from_vec((0..50_001).map(|_| rng.f32()).collect(), &[50_001]).unwrap()
    };
    let sum =
        launch(3, |world| world.all().all_reduce(&input(world.rank()), ReduceOp::Sum)?.wait());
    let expected = shardwise_mesh::seam::reduce(ReduceOp::Sum, &[&input(0), &input(1), &input(2)]);
    assert_eq!(sum.unwrap()[0].to_bytes().unwrap(), expected.unwrap().to_bytes().unwrap());
}

#[test]
fn rank_0_hears_of_a_failure_that_it_never_waited_for() {
    if !is_worker() {
        return mpirun(2, &[]).passed_in(2);
    }
    let missing = || Error::io("weights.bin", "not found");
    let result = launch(2, |world| if world.rank() == 1 { Err(missing()) } else { Ok(()) });
    let kind = [ErrorKind::PeerFailed, ErrorKind::Io][launcher().rank()];
    assert_fails(result, kind, "weights.bin: not found");

    let on_all = launch(2, |_| Err::<(), _>(missing())).unwrap_err();
    assert_eq!(on_all.to_string(), format!("weights.bin: not found (rank {})", launcher().rank()));
}

#[test]
fn an_abort_in_one_process_ends_the_waits_of_all() {
    if !is_worker() {
        return mpirun(2, &[]).passed_in(2);
    }
    let result = launch(2, |world| {
        if world.rank() == 1 {
            world.abort_handle().abort("interrupted");
        }
        barrier(&world)
    });
    assert_fails(result, ErrorKind::Aborted, "interrupted");
}

#[test]
fn another_number_of_ranks_is_refused() {
    if !is_worker() {
        return mpirun(2, &[]).passed_in(2);
    }
    assert_fails(launch(1, Ok), ErrorKind::Usage, "mpirun started 2 processes");
}

#[test]
fn a_stopped_process_is_named_and_the_job_is_aborted() {
    if !is_worker() {
        let printed = mpirun(2, &[]);
        return printed.failed_saying(&["rank 0 never arrived", "rank 0 did not stop; aborting"]);
    }
    launch(2, Ok).unwrap();
    let result = Launch::new(2).timeout(Duration::from_secs(1)).run(|world| {
        barrier(&world)?;
        if world.rank() == 0 {
            signal_self("-STOP");
            loop {
                thread::park();
            }
        }
        barrier(&world)
    });
    assert_fails(result, ErrorKind::Timeout, "rank 0 never arrived");
}

/// Rank 1 is all that leads from rank 0 to ranks 5 and 6 in the tree.
#[test]
fn a_stopped_process_hides_no_other_from_the_report() {
    if !is_worker() {
        return mpirun(7, &[]).failed_saying(&[": rank 1 never arrived", ": rank 1 did not stop"]);
    }
    launch(7, Ok).unwrap();
    let result = Launch::new(7).timeout(Duration::from_secs(2)).run(|world| {
        barrier(&world)?;
        if world.rank() == 1 {
            signal_self("-STOP");
            loop {
                thread::park();
            }
        }
        barrier(&world)
    });
    eprintln!("{}", assert_fails(result, ErrorKind::Timeout, "never arrived"));
}

/// Both have sent their first input by the time that they learn of the mismatch.
#[test]
fn what_was_sent_for_a_mismatch_is_never_received_as_a_later_call() {
    if !is_worker() {
        return mpirun(2, &[]).passed_in(2);
    }
    let result = launch(2, |world| {
        let sum = |length| world.all().all_reduce(&ones(&world, &[length])?, ReduceOp::Sum);
        let (first, second) = (sum(100_000 + world.rank())?, sum(100_000));
        assert_fails(second.and_then(|it| it.wait()), ErrorKind::Mismatch, "on collective 1");
        first.wait()
    });
    assert_fails(result, ErrorKind::Mismatch, "ranks disagree");
    launch(2, |world| body::every_collective(&world)).unwrap();
}

#[test]
fn a_process_joins_without_a_closure_and_hears_of_a_failure_when_it_shuts_down() {
    if !is_worker() {
        return mpirun(3, &[]).passed_in(3);
    }
    join::serve_and_shut_down(&Launch::new(3), 3);
    let world = Launch::new(3).join().unwrap().remove(0);
    if world.rank() == 2 {
        world.abort_handle().abort("no space left");
    }
    assert_fails(world.shutdown(), ErrorKind::Aborted, "no space left");
}

#[test]
fn a_process_that_is_killed_or_exits_ends_the_job() {
    if !is_worker() {
        mpirun(2, &["KILLED=1"]).failed_saying(&["rank 1", "signal 9"]);
        return mpirun(2, &[]).failed_saying(&["rank 1 exited during a launch"]);
    }
    let result = launch(2, |world| {
        if world.rank() == 1 {
            std::env::var_os("KILLED").inspect(|_| signal_self("-KILL"));
            process::exit(0);
        }
        barrier(&world)
    });
    result.unwrap();
}

#[test]
fn a_process_that_never_launches_ends_the_job_at_the_deadline() {
    if !is_worker() {
        return mpirun(2, &[]).failed_saying(&["timed out", "waiting for every process to start"]);
    }
    while launcher().rank() == 1 {
        thread::park();
    }
    Launch::new(2).timeout(Duration::from_millis(300)).run(Ok).unwrap();
}
