use std::sync::Barrier;

use shardwise_mesh::{FakeWorld, ReduceOp, World, launch};
use shardwise_tensor::{DType, Device, Result, Tensor};

use crate::{assert_refused, body, floats};

#[test]
fn threads_run_every_collective_on_any_number_of_ranks() {
    for ranks in [1, 2, 3, 5, 7] {
        launch(ranks, |world| body::every_collective(&world)).unwrap();
    }
}

#[test]
fn a_world_without_a_launch_runs_every_collective() {
    body::every_collective(&World::solo()).unwrap();
}

#[test]
fn peers_finish_a_shared_reduction_before_a_late_member_waits() {
    let peers_are_done = Barrier::new(3);
    let sums = launch(3, |world| {
        let handle = world.all().all_reduce(&floats(&[1.; 30_000]), ReduceOp::Sum)?;
        if world.rank() == 1 {
            peers_are_done.wait();
            return handle.wait()?.to_vec::<f32>();
        }
        let sum = handle.wait()?.to_vec();
        peers_are_done.wait();
        sum
    });
    assert_eq!(sums.unwrap(), [[3.; 30_000]; 3]);
}

#[test]
fn a_handle_can_be_waited_on_by_another_thread() {
    let sums = launch(2, |world| {
        let handle = world.all().all_reduce(&floats(&[2.]), ReduceOp::Sum)?;
        std::thread::spawn(|| handle.wait()).join().unwrap()?.to_vec::<f32>()
    });
    assert_eq!(sums.unwrap(), [[4.]; 2]);
}

#[test]
fn changing_an_input_after_the_start_does_not_reach_peers() {
    let sums = launch(2, |world| {
        let mut input = floats(&[1.]);
        let handle = world.all().all_reduce(&input, ReduceOp::Sum)?;
        input.write(&[0], &floats(&[100.]))?;
        world.all().barrier()?.wait()?;
        handle.wait()?.to_vec::<f32>()
    });
    assert_eq!(sums.unwrap(), [[2.]; 2]);
}

#[test]
fn sends_started_round_a_ring_complete() {
    let received = launch(3, |world| {
        let (group, me) = (world.all(), world.rank());
        let sending = group.send(&floats(&[me as f32]), (me + 1) % 3)?;
        let message = group.recv(&[1], DType::F32, (me + 2) % 3)?.wait()?;
        sending.wait()?;
        message.to_vec::<f32>()
    });
    assert_eq!(received.unwrap(), [[2.], [0.], [1.]]);
}

#[test]
fn a_result_is_charged_to_the_rank_that_receives_it() {
    let live = launch(3, |world| {
        let piece = world.all().scatter(&floats(&[0.; 3000]), 0)?.wait()?;
        world.all().barrier()?.wait()?;
        Ok((world.memory().live(), piece.bytes()))
    });
    assert_eq!(live.unwrap(), [(4000, 4000); 3]);
}

#[test]
fn a_fake_result_has_a_shape_and_cannot_be_read() -> Result<()> {
    let group = World::fake(1, 4)?.all();
    assert_eq!(group.all_gather(&floats(&[1., 2.]))?.wait()?.shape(), [8]);
    let sum = group.all_reduce(&floats(&[1.]), ReduceOp::Sum)?.wait()?;
    assert_refused(sum.to_vec::<f32>(), "fake backend");
    let piece = group.reduce_scatter(&sum.expand(&[4, 5])?, ReduceOp::Avg)?.wait()?;
    assert_eq!(piece.shape(), [1, 5]);
    Ok(())
}

#[test]
fn a_fake_world_gives_zeros_only_when_asked() -> Result<()> {
    let group = FakeWorld::new(0, 2).zeros(true).build()?.all();
    assert_eq!(group.all_gather(&floats(&[7.]))?.wait()?.to_vec::<f32>()?, [0., 0.]);
    Ok(())
}

#[test]
fn bad_arguments_are_refused_with_their_cause() -> Result<()> {
    let world = World::fake(1, 3)?;
    let (group, x, sum) = (world.all(), floats(&[0.; 4]), ReduceOp::Sum);
    assert_refused(group.reduce_scatter(&x, sum), "use reduce_scatter_uneven");
    assert_refused(group.all_to_all(&x.narrow(0, 0, 1)?.reshape(&[])?), "a scalar has no dim 0");
    assert_refused(group.all_gather_uneven(&x, &[4, 4]), "2 counts were given for the 3 members");
    assert_refused(group.all_gather_uneven(&x, &[4, 3, 4]), "give member 1 3 rows");
    assert_refused(group.all_gather_uneven(&x, &[usize::MAX, 4, 0]), "too large");
    assert_refused(group.reduce_scatter_uneven(&x, &[1, 1, 1], sum), "add up to 3 rows");
    assert_refused(group.all_to_all_uneven(&x, &[1, 2, 1], &[1, 1, 1]), "sends itself 2 rows");
    assert_refused(group.broadcast(&x, 3), "has no member 3");
    assert_refused(group.permute(&x, Some(1), Some(0), &[4]), "sends to itself");
    assert_refused(group.send(&x, 1), "cannot send to itself");
    assert_refused(group.recv(&[0, usize::MAX, 2], DType::F32, 0), "too large");
    assert_refused(
        group.all_gather(&Tensor::empty(&[usize::MAX / 2], DType::U8, Device::Meta)?),
        "too large",
    );
    assert_refused(
        group.all_reduce(&x.to_dtype(DType::I64)?, ReduceOp::Avg),
        "cast them to a float",
    );
    assert_refused(world.group(&[0, 2])?.barrier(), "not a member of group \"ranks\" [0, 2]");
    assert_refused(world.group(&[0, 0]), "rank 0 is listed twice");
    assert_refused(world.group(&[3]), "no rank 3");
    assert_refused(world.group(&[]), "at least one rank");
    Ok(())
}
