//! The threads that a rank spawns, and tensors that reach a rank which did not make them.

use std::sync::{Barrier, OnceLock};
use std::thread;

use shardwise_dtensor::{DTensor, Layout, collective, local_map, no_grad, strict};
use shardwise_mesh::{Abort, DeviceMesh, Launch, World};
use shardwise_tensor::{ErrorKind, Result};

use crate::{assert_refused, fake, gradient, on, vector};

fn spawned<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(work).join().unwrap())
}

#[test]
fn gradients_do_not_depend_on_which_thread_came_first() {
    on("dp=3", |mesh| {
        let x = vector(&[1., 10., 100.], mesh, "S(0)")?;
        let branch = |scale: f64| -> Result<_> {
            let w = DTensor::ones([1], mesh, "R")?.requires_grad()?;
            Ok((x.mul(&w)?.mul(scale)?.sum(..)?, w))
        };
        // Threads that run side by side may end in either order, and here the ranks differ in it.
        let ((first, a), (second, b)) = match mesh.world().rank() % 2 {
            0 => (spawned(|| branch(1.))?, spawned(|| branch(2.))?),
            _ => {
                let second = spawned(|| branch(2.))?;
                (spawned(|| branch(1.))?, second)
            }
        };
        first.add(second)?.backward()?;
        assert_eq!([gradient(&a)?, gradient(&b)?], [[111.], [222.]]);
        Ok(())
    });
}

#[test]
fn a_spawned_thread_counts_against_its_rank_without_entering() {
    on("tp=2", |mesh| {
        let memory = mesh.world().memory();
        let x = spawned(|| DTensor::from_vec(vec![1_f32; 1000], [1000], mesh, "R"))?;
        let y = spawned(|| x.sin())?;
        assert_eq!(memory.live(), 8000);
        spawned(|| drop((x, y)));
        assert_eq!(memory.live(), 0);
        Ok(())
    });
}

#[test]
fn fake_worlds_on_one_thread_each_count_their_own() -> Result<()> {
    let (first, second) = (fake(0, "tp=2"), fake(1, "tp=2"));
    let (x, y) = (DTensor::ones([100], &first, "R")?, DTensor::ones([10], &second, "R")?);
    let _held = (x.sin()?, y.sin()?);
    assert_eq!([first, second].map(|mesh| mesh.world().memory().live()), [800, 80]);
    Ok(())
}

#[test]
fn a_spawned_thread_that_only_computes_notices_an_abort() {
    let (abort, started) = (Abort::new(), Barrier::new(2));
    let outcome = thread::scope(|scope| {
        scope.spawn(|| (started.wait(), abort.abort("enough")));
        Launch::new(1).abort_on(&abort).run(|world| {
            let x = DTensor::ones([0], &DeviceMesh::new(&world, [("tp", 1)])?, "R")?;
            started.wait();
            spawned(|| std::iter::repeat_with(|| x.sin()).try_for_each(|y| y.map(drop)))
        })
    });
    assert_eq!(outcome.unwrap_err().kind(), ErrorKind::Aborted);
}

#[test]
fn entering_carries_the_modes_over() {
    on("tp=2", |mesh| {
        let x = DTensor::ones([4, 4], mesh, "S(0)")?.requires_grad()?;
        let context = no_grad(|| strict(|| mesh.world().context()));
        assert!(!spawned(|| context.enter(|| x.sin()))?.is_tracked());
        assert_refused(
            spawned(|| context.enter(|| x.cumsum(0)?.add(x.transpose(0, 1)?))),
            "strict",
        );
        Ok(())
    });
}

#[test]
fn a_gradient_never_leaks_out_of_no_grad_through_a_thread_that_did_not_enter() {
    on("tp=2", |mesh| {
        let x = vector(&[1., 2.], mesh, "R")?.requires_grad()?;
        let target = no_grad(|| spawned(|| x.mul(2)))?;
        assert_eq!(target.to_vec::<f32>()?, [2., 4.]);
        assert_refused(x.mul(target)?.sum(..)?.backward(), "world.context().enter");
        Ok(())
    });
}

#[test]
fn a_collective_on_a_spawned_thread_stays_in_step_within_a_map() {
    on("tp=3", |mesh| {
        let (x, group) = (vector(&[1., 2., 3.], mesh, "S(0)")?.requires_grad()?, mesh.group("tp")?);
        let loss = local_map(&[&x], &Layout::new([1], mesh, "P(sum)")?, |piece| {
            let sum = spawned(|| collective::all_reduce(&piece[0], &group))?;
            if mesh.world().rank() == 0 { sum.pow(2) } else { piece[0].mul(0) }
        })?;
        loss.backward()?;
        assert_eq!(gradient(&x)?, [12.; 3]);
        Ok(())
    });
}

#[test]
fn a_tensor_of_another_rank_or_launch_is_refused_everywhere() {
    let table = |mesh: &DeviceMesh| vector(&[0., 1., 2., 3.], mesh, "S(0)")?.requires_grad();
    let refuse = |mesh: &DeviceMesh, foreign: &DTensor, whose: &str| {
        let own = table(mesh)?;
        assert_refused(own.add(foreign), whose);
        assert_refused(spawned(|| own.add(foreign)), whose);
        assert_refused(DTensor::cat(&[foreign, &own], 0), whose);
        assert_refused(foreign.sin(), whose);
        assert_refused(foreign.to_vec::<f32>(), whose);
        assert_refused(foreign.to_layout(own.layout()), whose);
        assert_refused(foreign.backward_with(foreign), whose);
        assert_refused(DTensor::from_local_in(&foreign.to_local(), own.layout()), whose);
        Ok(())
    };
    let (shared, made) = (OnceLock::new(), Barrier::new(2));
    on("tp=2", |mesh| {
        if mesh.world().rank() == 0 {
            shared.set(table(mesh)?).unwrap();
        }
        made.wait();
        if mesh.world().rank() == 1 {
            refuse(mesh, shared.get().unwrap(), "of rank")
        } else {
            Ok(())
        }
    });
    let earlier = on("tp=2", table);
    on("tp=2", |mesh| refuse(mesh, &earlier[mesh.world().rank()], "of another launch"));
}

#[test]
fn worlds_of_one_mix_with_each_other_and_serve_within_a_rank() {
    on("tp=2", |_| {
        let one = || vector(&[1.], &DeviceMesh::new(&World::solo(), [("one", 1)])?, "R");
        assert_eq!(one()?.add(one()?)?.to_vec::<f32>()?, [2.]);
        Ok(())
    });
}
