//! The graph: what it keeps, what it frees, and when it reduces.

use shardwise_dtensor::{DTensor, no_grad};
use shardwise_mesh::Collective;
use shardwise_tensor::Result;

use crate::{assert_refused, fake, gradient, on, vector};

#[test]
fn gradients_add_up_over_backward_calls() {
    on("tp=3", |mesh| {
        let x = vector(&[1., 2.], mesh, "S(0)")?.requires_grad()?;
        x.mul(&x)?.sum(..)?.backward()?;
        x.redistribute("R")?.sum(..)?.backward()?;
        assert_eq!(gradient(&x)?, [3., 5.]);
        Ok(())
    });
}

#[test]
fn no_grad_and_detach_cut_the_history() {
    on("tp=2", |mesh| {
        let x = vector(&[1., 2., 3.], mesh, "S(0)")?.requires_grad()?;
        let constant = no_grad(|| x.redistribute("R")?.mul(2))?;
        assert_refused(constant.sum(..)?.backward(), "no history");
        x.mul(&constant)?.add(x.detach().exp()?)?.sum(..)?.backward()?;
        assert_eq!(gradient(&x)?, [2., 4., 6.]);
        Ok(())
    });
}

#[test]
fn a_graph_serves_one_backward() -> Result<()> {
    let loss = DTensor::ones([2], &fake(0, "tp=2"), "S(0)")?.requires_grad()?.exp()?.sum(..)?;
    loss.backward()?;
    assert_refused(loss.backward(), "run forward again");
    Ok(())
}

#[test]
fn three_uses_of_a_replicated_value_share_one_reduction() -> Result<()> {
    let mesh = fake(0, "tp=3");
    let x = DTensor::ones([2, 4], &mesh, "R")?.requires_grad()?;
    let (hidden, w) = (x.tanh()?, DTensor::ones([5, 4], &mesh, "S(0)")?);
    let loss = hidden.linear(&w)?.mul(hidden.linear(&w)?)?.add(hidden.linear(&w)?)?.sum(..)?;
    let (_, log) = mesh.world().record(|| loss.backward())?;
    assert_eq!((log.count(Collective::AllReduce), log.total()), (1, 1));
    Ok(())
}

#[test]
fn saved_tensors_are_freed_as_backward_passes_them() {
    on("tp=1", |mesh| {
        let world = mesh.world().clone();
        let x = DTensor::ones([1000], mesh, "R")?.requires_grad()?;
        let watched = x.on_backward(move || {
            let live = world.memory().live();
            assert!(live < 5 * 4000, "{live} bytes are still held");
            Ok(())
        });
        let loss = (0..50).try_fold(watched, |y, _| y.sin())?.sum(..)?;
        assert!(mesh.world().memory().live() >= 50 * 4000);
        loss.backward()?;
        assert!(x.grad().is_some());
        Ok(())
    });
}

#[test]
fn a_very_deep_graph_neither_overflows_nor_leaks() {
    on("tp=1", |mesh| {
        let (three, one) = (vector(&[3.], mesh, "R")?, vector(&[1.], mesh, "R")?);
        let (x, before) = (three.requires_grad()?, mesh.world().memory().live());
        let deep = || (0..100_000).try_fold(x.clone(), |y, _| y.mul(&one));
        drop(deep()?);
        deep()?.backward()?;
        assert_eq!(gradient(&x)?, [1.]);
        drop(x);
        assert_eq!(mesh.world().memory().live(), before);
        Ok(())
    });
}
