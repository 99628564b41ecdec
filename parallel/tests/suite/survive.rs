//! Training on after a rank has failed.

use shardwise_mesh::{DeviceMesh, Launch};
use shardwise_parallel::{
    AdamW, FullyShard, Module, Optimizer, fully_shard, move_module, move_optimizer, replicate,
};
use shardwise_tensor::{ErrorKind, Result, usage};

use crate::toy::*;

fn step(toy: &Toy, optimizer: &mut AdamW, batch: usize) -> Result<Vec<f32>> {
    let loss = toy.loss(batch)?;
    loss.backward()?;
    optimizer.step()?;
    optimizer.zero_grad();
    values(&loss)
}

#[test]
fn survivors_train_on_as_one_device_would() -> Result<()> {
    let wanted = alone(|toy| {
        let mut optimizer = AdamW::new(toy.parameters(), 0.01);
        (0..4).map(|batch| step(toy, &mut optimizer, batch)).collect::<Result<Vec<_>>>()
    })?;
    for (axis, size) in [("tp", 1), ("tp", 2), ("fsdp", 2)] {
        let outcomes = Launch::new(3 * size).run_each(|world| {
            let mesh = DeviceMesh::new(&world, [("dp", 3), (axis, size)])?;
            let (mut toy, dp) = (Toy::new(&mesh)?.split()?, mesh.submesh(["dp"])?);
            match mesh.submesh(["fsdp"]) {
                Ok(fsdp) => fully_shard(&mut toy, &fsdp, &FullyShard::new().replicate_on(&dp))?,
                Err(_) => replicate(&mut toy, &dp)?,
            };
            let mut optimizer = AdamW::new(toy.parameters(), 0.01);
            let first = step(&toy, &mut optimizer, 0)?;
            // Whether or not this fails, all ranks have then finished their first step.
            let met = world.all().barrier()?.wait();
            if world.rank() / size == 0 {
                return met.and(Err(usage!("gone")));
            }
            let failure = step(&toy, &mut optimizer, 1).unwrap_err();
            assert_eq!(failure.kind(), ErrorKind::PeerFailed);

            let ranks = world.survivors()?;
            move_module(
                &mut toy,
                &DeviceMesh::with_ranks(&world, [("dp", 2), (axis, size)], ranks)?,
            )?;
            move_optimizer(&mut optimizer)?;
            let rest = (1..4).map(|batch| step(&toy, &mut optimizer, batch));
            std::iter::once(Ok(first)).chain(rest).collect::<Result<Vec<_>>>()
        })?;
        for outcome in outcomes.into_iter().skip(size) {
            assert_close(&outcome?, &wanted);
        }
    }
    Ok(())
}

#[test]
fn survivors_that_are_a_step_apart_follow_the_first() -> Result<()> {
    for ahead in [0, 1] {
        let results = on("dp=2", |mesh| {
            let mut toy = Toy::new(mesh)?;
            replicate(&mut toy, mesh)?;
            let mut optimizer = AdamW::new(toy.parameters(), 0.01);
            toy.loss(0)?.backward()?;
            if mesh.world().rank() == ahead {
                optimizer.step()?;
            }
            move_module(&mut toy, mesh)?;
            move_optimizer(&mut optimizer)?;
            step(&toy, &mut optimizer, 1)?;
            let weight = toy.head.weight();
            Ok((optimizer.state(weight)?.steps, values(&weight.value()?)?))
        })?;
        assert_eq!(results[0], results[1]);
        assert_eq!(results[0].0, 2 - ahead as u64);
    }
    Ok(())
}

#[test]
fn shards_that_were_lost_are_not_made_up() -> Result<()> {
    let mesh = fake("fsdp=3")?;
    let mut toy = Toy::new(&mesh)?;
    fully_shard(&mut toy, &mesh, &FullyShard::new())?;
    let smaller = DeviceMesh::with_ranks(mesh.world(), [("fsdp", 2)], [0, 2])?;
    assert_refused(move_module(&mut toy, &smaller), "embed.weight: rank 0 doesn't hold");
    assert_eq!(toy.mesh(), mesh);
    Ok(())
}
