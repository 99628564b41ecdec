use std::cell::RefCell;

use shardwise_mesh::{DeviceMesh, ReduceOp, Verify, World, launch, verify};
use shardwise_tensor::{DType, ErrorKind, Result};

use crate::{assert_fails, assert_refused, floats};

#[test]
fn ranks_run_in_order_on_the_calling_thread() -> Result<()> {
    let order = RefCell::new(Vec::new());
    let shapes = verify(6, |world| {
        order.borrow_mut().push(world.rank());
        let mesh = DeviceMesh::new(&world, [("dp", 2), ("tp", 3)])?;
        let row = mesh.group("tp")?.all_gather(&floats(&[0.]))?.wait()?;
        Ok(mesh.group("dp")?.all_gather(&row)?.wait()?.numel())
    })?;
    assert_eq!((order.into_inner(), shapes), ((0..6).collect(), vec![6; 6]));
    Ok(())
}

#[test]
fn chosen_ranks_of_a_large_world_are_checked_against_each_other() {
    let body = |world: World| {
        let group = DeviceMesh::new(&world, [("dp", 2048), ("tp", 8)])?.group("tp")?;
        let at = group.index().unwrap();
        group.permute(&floats(&[0.]), Some((at + 1) % 8), Some((at + 7) % 8), &[1])?.wait()?;
        let op = if world.rank() == 16_383 { ReduceOp::Max } else { ReduceOp::Sum };
        world.all().all_reduce(&floats(&[0.]), op)?.wait()
    };
    assert_eq!(Verify::new(16_384).ranks([3, 0, 1, 900]).run(body).unwrap().len(), 4);
    let error = Verify::new(16_384).ranks([0, 16_383]).run(body);
    assert_fails(error, ErrorKind::Mismatch, "rank 16383: all_reduce(max)");
    assert_refused(Verify::new(4).ranks([4]).run(body), "no rank 4");
    assert_refused(Verify::new(4).ranks([]).run(body), "at least one rank");
}

#[test]
fn waiting_for_a_send_before_receiving_is_a_deadlock_but_starting_it_is_not() {
    let swap = |wait_first: bool| {
        verify(2, move |world| {
            let (group, peer) = (world.all(), 1 - world.rank());
            let sending = group.send(&floats(&[0.]), peer)?;
            if wait_first {
                sending.wait()?;
            }
            group.recv(&[1], DType::F32, peer)?.wait()
        })
    };
    assert_fails(swap(true), ErrorKind::Mismatch, "rank 1 waits for rank 0 in message 1");
    assert_eq!(swap(false).unwrap().len(), 2);
}

/// Random programs in which one rank may swap, change or skip a call.
#[test]
fn a_program_passes_verification_exactly_when_it_runs() {
    let groups: [&[usize]; 4] = [&[0, 1], &[1, 2], &[2, 0], &[0, 1, 2]];
    let mut passed = 0;
    for seed in 0..80 {
        let body = |world: World| {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut calls: Vec<_> =
                (0..6).map(|_| (groups[rng.usize(..4)], 1, rng.bool())).collect();
            match (rng.usize(..3) == world.rank(), rng.usize(..3), rng.usize(..5)) {
                (true, 0, at) => calls.swap(at, at + 1),
                (true, 1, at) => calls[at].1 = 2,
                (true, _, at) => drop(calls.remove(at)),
                _ => {}
            }
            for (ranks, length, wait) in calls.into_iter().filter(|c| c.0.contains(&world.rank())) {
                let handle = world.group(ranks)?.all_gather(&floats(&vec![0.; length]))?;
                if wait {
                    handle.wait()?;
                }
            }
            Ok(())
        };
        let (verified, ran) = (verify(3, body), launch(3, body));
        assert_eq!(verified.is_ok(), ran.is_ok(), "seed {seed}: {verified:?} but {ran:?}");
        passed += usize::from(ran.is_ok());
    }
    assert!((20..60).contains(&passed), "{passed} programs passed");
}

#[test]
fn a_result_that_only_some_ranks_pass_on_is_no_mismatch() -> Result<()> {
    verify(2, |world| {
        let sum = world.all().all_reduce(&floats(&[1.]), ReduceOp::Sum)?.wait()?;
        let term = if world.rank() == 0 { sum } else { floats(&[0.]) };
        world.all().all_reduce(&term, ReduceOp::Sum)?.wait()
    })
    .map(drop)
}
