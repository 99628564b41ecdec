//! Faults among ranks that are threads.

use std::sync::Barrier;
use std::thread;
use std::time::Duration;

use shardwise_mesh::{Abort, DeviceMesh, Launch, ReduceOp, World, launch, verify};
use shardwise_tensor::{ErrorKind, Result, usage};

use crate::scenarios::{SCENARIOS, ones};
use crate::{alone, assert_fails, in_own_process};

fn barrier(world: &World, ranks: &[usize]) -> Result<()> {
    world.group(ranks)?.barrier()?.wait()
}

fn count_members(mesh: &DeviceMesh) -> Result<f32> {
    let sum = mesh.group("dp")?.all_reduce(&ones(mesh.world(), &[1])?, ReduceOp::Sum)?.wait()?;
    Ok(sum.to_vec::<f32>()?[0])
}

fn mesh_of_survivors(world: &World) -> Result<DeviceMesh> {
    let ranks = world.survivors()?;
    DeviceMesh::with_ranks(world, [("dp", ranks.len())], ranks)
}

/// Stands for a rank that is frozen until the others have given up on it.
fn freeze(world: &World) {
    while world.synchronize().is_ok() {
        thread::sleep(Duration::from_millis(5));
    }
}

#[test]
fn every_fault_is_reported_to_every_rank() {
    for scenario in SCENARIOS {
        let launch = Launch::new(scenario.ranks).timeout(scenario.timeout());
        let outcomes = launch.run_each(|world| scenario.run(&world)).unwrap();
        outcomes.iter().enumerate().for_each(|(rank, outcome)| scenario.check(rank, outcome));
    }
}

#[test]
fn verify_finds_every_fault_of_the_schedule() {
    let of_the_schedule = |name| !["error", "panic", "chain", "frozen"].contains(&name);
    for scenario in SCENARIOS.iter().filter(|scenario| of_the_schedule(scenario.name)) {
        scenario.check(0, &verify(scenario.ranks, |world| scenario.run(&world)).map(drop));
    }
}

#[test]
fn a_mismatch_shows_each_call_at_the_users_line() {
    let line = line!() + 5;
    let result = launch(2, |world| {
        let group = DeviceMesh::new(&world, [("tp", 2)])?.group("tp")?;
        let x = ones(&world, &[8, 16])?;
        match world.rank() {
            0 => group.all_reduce(&x, ReduceOp::Sum)?.wait(),
            _ => group.all_gather(&x)?.wait(),
        }
    });
    let expected = format!(
        "ranks disagree on collective 1 of group \"tp\" [0, 1]\n  \
         rank 0: all_reduce(sum) f32[8, 16] at {file}:{line}\n  \
         rank 1: all_gather      f32[8, 16] at {file}:{}",
        line + 1,
        file = file!()
    );
    assert_eq!(result.unwrap_err().message(), expected);
}

#[test]
fn faults_behind_dropped_handles_are_still_reported() {
    let dropped =
        launch(2, |world| world.all().all_gather(&ones(&world, &[world.rank()])?).map(drop));
    assert_fails(dropped, ErrorKind::Mismatch, "ranks disagree on collective 1");
    let unheard = launch(2, |world| match world.rank() {
        0 => world.all().send(&ones(&world, &[1])?, 1).map(drop),
        _ => Ok(()),
    });
    assert_fails(unheard, ErrorKind::PeerFailed, "rank 1 returned without joining message 1");
}

#[test]
fn a_launch_returns_the_root_cause_rather_than_an_echo() {
    let failed = launch(5, |world| match world.rank() {
        3 => Err(usage!("no such file")),
        _ => world.all().barrier()?.wait().map_err(|echo| usage!("wrapped: {echo}")),
    });
    assert_eq!(failed.unwrap_err().to_string(), "no such file (rank 3)");
    let panicked = launch(3, |world| {
        assert!(world.rank() != 1, "a bug");
        world.all().barrier()?.wait()
    });
    let error = assert_fails(panicked, ErrorKind::PeerFailed, "rank 1 panicked: a bug");
    assert_eq!(error.rank(), Some(1));
    assert_eq!(launch(5, |_| Err::<(), _>(usage!("on all"))).unwrap_err().rank(), Some(0));
}

#[test]
fn ranks_that_stay_alive_after_an_error_each_hear_of_a_death() {
    let both_have_heard = Barrier::new(2);
    let outcomes = Launch::new(3).run_each(|world| {
        if world.rank() == 2 {
            return Err(usage!("gone"));
        }
        assert_fails(world.all().barrier()?.wait(), ErrorKind::PeerFailed, "rank 2 failed: gone");
        both_have_heard.wait();
        count_members(&DeviceMesh::with_ranks(&world, [("dp", 2)], [0, 1])?)
    });
    assert_eq!(outcomes.unwrap().into_iter().flatten().collect::<Vec<_>>(), [2., 2.]);
}

/// Ranks 0 and 1 share no group with the rank that dies, and are further on when they hear.
#[test]
fn survivors_regroup_wherever_the_failure_found_them() {
    let outcomes = Launch::new(5).run_each(|world| {
        let (rank, mesh) = (world.rank(), DeviceMesh::new(&world, [("dp", 5)])?);
        if rank == 3 {
            return Err(usage!("gone"));
        }
        let step = || {
            if rank >= 2 {
                barrier(&world, &[2, 3, 4])?;
            }
            barrier(&world, &[0, 1, 2, 4])?;
            count_members(&mesh)
        };
        assert_fails(step(), ErrorKind::PeerFailed, "rank 3 failed: gone");
        let mesh = mesh_of_survivors(&world)?;
        assert_eq!((mesh.ranks(), count_members(&mesh)?), (&[0, 1, 2, 4][..], 4.));

        if rank == 0 {
            return Err(usage!("gone too"));
        }
        assert_fails(count_members(&mesh), ErrorKind::PeerFailed, "rank 0 failed: gone too");
        count_members(&mesh_of_survivors(&world)?)
    });
    assert_eq!(outcomes.unwrap().into_iter().flatten().collect::<Vec<_>>(), [3.; 3]);
}

#[test]
fn survivors_go_on_without_a_frozen_rank_and_it_cannot_return() {
    let outcomes = Launch::new(3).timeout(Duration::from_millis(500)).run_each(|world| {
        let mesh = DeviceMesh::new(&world, [("dp", 3)])?;
        if world.rank() == 1 {
            freeze(&world);
        }
        assert_fails(count_members(&mesh), ErrorKind::Timeout, "rank 1 never arrived");
        count_members(&mesh_of_survivors(&world)?)
    });
    let mut outcomes = outcomes.unwrap();
    assert_fails(outcomes.remove(1), ErrorKind::Timeout, "rank 1 never arrived");
    assert_eq!(outcomes.into_iter().flatten().collect::<Vec<_>>(), [2., 2.]);
}

#[test]
fn a_timeout_blames_the_frozen_rank_at_the_end_of_a_chain() {
    let result =
        Launch::new(3).timeout(Duration::from_millis(800)).run(|world| match world.rank() {
            0 => barrier(&world, &[0, 1]),
            1 => {
                thread::sleep(Duration::from_millis(300));
                barrier(&world, &[1, 2])
            }
            _ => Ok(()).inspect(|()| freeze(&world)),
        });
    let error = assert_fails(result, ErrorKind::Timeout, "rank 1 never arrived");
    assert!(error.message().contains("held up by rank 2"), "{error}");
}

#[test]
fn a_slow_rank_is_not_taken_for_a_deadlock() {
    let result = launch(3, |world| {
        if world.rank() == 2 {
            thread::sleep(Duration::from_millis(100));
        }
        let groups = [[1, 2], [0, 1], [0, 2]].into_iter().filter(|g| g.contains(&world.rank()));
        groups.map(|ranks| barrier(&world, &ranks)).collect::<Result<Vec<_>>>()
    });
    assert_eq!(result.unwrap().concat().len(), 6);
}

#[test]
fn the_environment_sets_the_timeout_of_every_group() {
    alone(&[("SHARDWISE_TIMEOUT", "0.25")], || {
        let result = launch(4, |world| {
            if world.rank() == 3 {
                freeze(&world);
            }
            DeviceMesh::new(&world, [("dp", 2), ("tp", 2)])?.group("tp")?.barrier()?.wait()
        });
        assert_fails(result, ErrorKind::Timeout, "timed out after 250ms: rank 3 never arrived");
    });
}

#[test]
fn a_malformed_timeout_is_refused() {
    alone(&[("SHARDWISE_TIMEOUT", "soon")], || {
        assert_fails(launch(2, Ok), ErrorKind::Usage, "SHARDWISE_TIMEOUT is \"soon\"");
    });
}

#[test]
fn a_rank_that_never_thaws_ends_the_process_with_the_error() {
    let Some(output) = in_own_process(&[]) else {
        let launch = Launch::new(2).timeout(Duration::from_millis(100)).grace(Duration::ZERO);
        let returned = launch.run(|world| {
            while world.rank() == 1 {
                thread::park();
            }
            world.all().barrier()?.wait()
        });
        panic!("the launch returned {returned:?}");
    };
    let printed = String::from_utf8_lossy(&output.stderr);
    assert!(
        printed.contains("rank 1 never arrived") && printed.contains("did not stop"),
        "{printed}"
    );
    assert_eq!(output.status.code(), Some(1));
}

#[test]
fn an_abort_from_another_thread_ends_waiting_and_computing_ranks() {
    let (abort, started) = (Abort::new(), Barrier::new(4));
    let outcomes = thread::scope(|scope| {
        scope.spawn(|| {
            started.wait();
            abort.abort("interrupted");
        });
        Launch::new(3).abort_on(&abort).run_each(|world| {
            started.wait();
            if world.rank() == 2 {
                freeze(&world);
            }
            world.all().barrier()?.wait()
        })
    });
    for outcome in outcomes.unwrap() {
        assert_fails(outcome, ErrorKind::Aborted, "interrupted");
    }
}

#[test]
fn an_abort_before_the_launch_starts_no_rank() {
    let abort = Abort::new();
    abort.abort("first");
    abort.abort("second");
    let result = Launch::new(2).abort_on(&abort).run(|_| -> Result<()> { panic!("started") });
    assert_fails(result, ErrorKind::Aborted, "first");
}

#[test]
fn shutdown_is_idempotent_and_releases_peers_at_once() {
    let peer_was_released = Barrier::new(2);
    let result = launch(2, |world| {
        if world.rank() == 0 {
            assert_fails(barrier(&world, &[0, 1]), ErrorKind::PeerFailed, "rank 1 returned");
        }
        world.shutdown()?;
        world.shutdown()?;
        peer_was_released.wait();
        Ok(barrier(&world, &[0, 1]))
    });
    for late in result.unwrap() {
        assert_fails(late, ErrorKind::Usage, "has shut down");
    }
}
