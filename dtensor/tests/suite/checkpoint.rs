//! Recomputation gives the gradients that keeping everything gives, to the bit.

use std::thread;

use shardwise_dtensor::{Buffer, DTensor, Generator, Layout, checkpoint, collective, local_map};
use shardwise_mesh::{Collective, DeviceMesh};
use shardwise_tensor::context::{Cause, Phase};
use shardwise_tensor::{Binary, Result};

use crate::{assert_refused, gradient, on, vector};

/// Holds the gradient of `x` under `checkpoint` against that without it.
fn assert_same(mesh: &str, body: impl Fn(&DTensor) -> Result<DTensor> + Sync) {
    on(mesh, |mesh| {
        let run = |recomputes: bool| {
            let x =
                DTensor::randn([7, 5], mesh, "S(0)", &Generator::resume(1, 0))?.requires_grad()?;
            let y = if recomputes { checkpoint(&[], |_| body(&x))? } else { body(&x)? };
            y.sin()?.sum(..)?.backward()?;
            gradient(&x)
        };
        assert_eq!(run(true)?, run(false)?);
        Ok(())
    });
}

#[test]
fn a_checkpoint_saves_memory_and_gives_the_same_gradient() {
    on("tp=3", |mesh| {
        let run = |checkpointed: bool| {
            let generator = Generator::resume(5, 0);
            let x = DTensor::randn([7, 40], mesh, "S(1)", &generator)?.requires_grad()?;
            let body = move |x: &[DTensor]| {
                (0..6).try_fold(x[0].clone(), |y, _| y.softmax(1)?.dropout(0.3, &generator)?.sin())
            };
            let before = mesh.world().memory().live();
            let y = if checkpointed {
                checkpoint(&[&x], body)?
            } else {
                body(std::slice::from_ref(&x))?
            };
            let held = mesh.world().memory().live().saturating_sub(before);
            y.mul(&x)?.sum(..)?.backward()?;
            Result::Ok((held, gradient(&x)?))
        };
        let (plain, checkpointed) = (run(false)?, run(true)?);
        assert_eq!(plain.1, checkpointed.1);
        assert!(4 * checkpointed.0 < plain.0, "{} against {}", checkpointed.0, plain.0);
        Ok(())
    });
}

#[test]
fn the_closure_runs_once_and_may_borrow_change_and_return_anything() {
    on("tp=3", |mesh| {
        let (x, mut runs) = (vector(&[1., 2.], mesh, "S(0)")?.requires_grad()?, 0);
        let (name, cube) = checkpoint(&[], |_| {
            runs += 1;
            Ok(("cube", x.pow(2)?.mul(&x)?))
        })?;
        cube.sum(..)?.backward()?;
        assert_eq!((name, runs, gradient(&x)?), ("cube", 1, vec![3., 12.]));
        Ok(())
    });
}

#[test]
fn outputs_may_go_to_separate_backward_calls() {
    on("tp=3", |mesh| {
        let x = vector(&[0., 0.], mesh, "S(0)")?.requires_grad()?;
        let both = checkpoint(&[&x], |x| Ok([x[0].mul(2)?.exp()?, x[0].mul(3)?.exp()?]))?;
        both.iter().try_for_each(|y| y.sum(..)?.backward())?;
        assert_eq!(gradient(&x)?, [5., 5.]);
        Ok(())
    });
}

#[test]
fn a_value_that_is_changed_in_place_is_recomputed_as_it_was_saved() {
    assert_same("tp=3", |x| {
        let mut factor = x.detach().cos()?;
        let y = x.mul(&factor)?;
        factor.update_local(|piece| piece.write(&[0, 0], &piece.binary(Binary::Mul, piece)?))?;
        y.mul(&factor)
    });
}

#[test]
fn state_is_written_once_and_the_replay_sees_what_forward_saw() {
    on("tp=2", |mesh| {
        let x = vector(&[1., 2.], mesh, "R")?.requires_grad()?;
        let mut cache = Buffer::new(&x, 0, 6)?;
        cache.append(&x)?;
        let y = checkpoint(&[&x], |x| {
            cache.append(&x[0].mul(10)?)?;
            x[0].mul(cache.contents()?.sum(..)?)
        })?;
        cache.write(0, &x.mul(0)?)?;
        y.sum(..)?.backward()?;
        assert_eq!(gradient(&x)?, [33., 33.]);
        assert_eq!(cache.contents()?.to_vec::<f32>()?, [0., 0., 10., 20.]);
        Ok(())
    });
}

#[test]
fn what_another_thread_computed_is_recomputed_if_it_entered_and_kept_if_not() {
    for enters in [false, true] {
        assert_same("tp=3", |x| {
            let (before, context) = (x.tanh()?, x.mesh().world().context());
            let work = || before.softmax(0)?.exp();
            let work = || if enters { context.enter(work) } else { work() };
            thread::scope(|scope| scope.spawn(work).join().unwrap())?.mul(&before)
        });
    }
}

#[test]
fn an_inner_checkpoint_keeps_nothing_that_the_outer_one_made() {
    on("tp=1", |mesh| {
        let x = DTensor::ones([1000], mesh, "R")?.requires_grad()?;
        let before = mesh.world().memory().live();
        let inner = |y: DTensor, _| checkpoint(&[&y], |y| y[0].sin()?.cos());
        let y = checkpoint(&[&x], |x| (0..5).try_fold(x[0].clone(), inner))?;
        assert_eq!(mesh.world().memory().live() - before, 4000);
        y.sum(..)?.backward()
    });
}

#[test]
fn a_replay_repeats_collectives_and_flops_but_no_read() {
    on("tp=3", |mesh| {
        let x = DTensor::ones([4, 6], mesh, "S(1)")?.requires_grad()?;
        let y = checkpoint(&[&x], |x| {
            let product = x[0].linear(&x[0].detach())?.redistribute("R")?;
            let scale = x[0].sum(..)?.item::<f32>()?;
            product.div(scale)?.sin()
        })?;
        let ((), log) = mesh.world().record(|| y.backward_with(&y))?;
        let kinds: Vec<_> = log.collectives().map(|e| (e.kind, e.cause, e.phase)).collect();
        assert_eq!(kinds, [(Collective::AllReduce, Cause::Asked, Phase::Backward)]);
        assert_eq!(log.flops(), 2 * (2 * 4 * 2 * 4));
        assert_eq!(log.operators().filter(|event| event.name == "sin").count(), 0);
        Ok(())
    });
}

#[test]
fn ranks_replay_together_whatever_each_did_with_a_collective() {
    let run = |mesh: &DeviceMesh, recomputes: bool| {
        let x = vector(&[1., 2., 3., 4.], mesh, "S(0)")?.requires_grad()?;
        let (group, rank) = (mesh.group("tp")?, mesh.world().rank());
        let body = |piece: &[DTensor]| {
            let sum = collective::all_reduce(&piece[0].pow(2)?.sum(..)?, &group)?;
            let plain =
                group.all_reduce(sum.local_tensor(), shardwise_mesh::ReduceOp::Max)?.wait()?;
            match rank % 3 {
                0 => sum.pow(2)?.mul(DTensor::from_whole(&plain, sum.mesh(), Vec::new())?),
                1 => sum.detach().mul(0),
                _ => Ok(sum),
            }
        };
        let terms = Layout::new([0_usize; 0], mesh, "P(sum)")?;
        let loss = local_map(&[&x], &terms, |piece| match recomputes {
            true => checkpoint(&[&piece[0]], body),
            false => body(piece),
        })?;
        loss.backward()?;
        gradient(&x)
    };
    for mesh in ["tp=2", "tp=3", "tp=5"] {
        on(mesh, |mesh| {
            assert_eq!(run(mesh, true)?, run(mesh, false)?);
            Ok(())
        });
    }
}

#[test]
fn a_very_long_chain_of_checkpoints_is_dropped_without_recursion() {
    let chain = || {
        let mesh = crate::fake(0, "tp=1");
        let x = DTensor::ones([2], &mesh, "R")?.requires_grad()?;
        (0..20_000).try_fold(x, |y, _| checkpoint(&[&y], |x| x[0].sin()?.exp()?.add(&y))).map(drop)
    };
    thread::Builder::new().stack_size(1 << 18).spawn(chain).unwrap().join().unwrap().unwrap();
}

#[test]
fn backward_within_the_closure_is_refused() {
    on("tp=2", |mesh| {
        let x = vector(&[1., 2.], mesh, "R")?.requires_grad()?;
        assert_refused(
            checkpoint(&[&x], |x| x[0].exp()?.sin()?.sum(..)?.backward()),
            "still running",
        );
        Ok(())
    });
}
