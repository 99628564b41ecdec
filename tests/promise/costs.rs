//! No cost grows faster than the job.

use shardwise::prelude::*;
use shardwise::{Device, FakeWorld, checkpoint};

use crate::on;

/// The bytes that rank 0 of 512 receives.
fn received(body: impl Fn(&DeviceMesh) -> Result<()>) -> Result<usize> {
    let mesh =
        DeviceMesh::new(&FakeWorld::new(0, 512).device(Device::Meta).build()?, [("dp", 512)])?;
    Ok(mesh.world().record(|| body(&mesh))?.1.bytes())
}

#[test]
fn the_gradient_of_an_expanded_token_is_summed_before_it_travels() -> Result<()> {
    type Then = fn(DTensor) -> Result<DTensor>;
    let ways: [Then; 4] = [
        Ok,
        |x| x.linear(&DTensor::ones([768, 768], x.mesh(), "R")?),
        |x| x.rms_norm(&DTensor::ones([768], x.mesh(), "R")?, 1e-5),
        |x| x.narrow(1, 1, 100),
    ];
    for (way, then) in ways.into_iter().enumerate() {
        let bytes = received(|mesh| {
            let token = Weights::random(mesh, 0).param("token", [1, 1, 768], Init::Zeros)?;
            let (x, masked) = (
                DTensor::ones([4096, 49, 768], mesh, "S(0)")?,
                token.get()?.expand([4096, 147, 768])?,
            );
            DTensor::cat(&[&x, &then(masked)?], 1)?.pow(2)?.sum(..)?.backward()?;
            token.grad().map(drop)
        })?;
        assert!(bytes <= 8 << 10, "way {way}: {bytes}");
    }
    Ok(())
}

#[test]
fn statistics_of_cut_classes_are_not_gathered() -> Result<()> {
    let bytes = received(|mesh| {
        let logits = DTensor::ones([65536, 65536], mesh, "S(1)")?;
        logits.cross_entropy(&DTensor::arange(0..65536, mesh, "R")?).map(drop)
    })?;
    assert!(bytes <= 4 * 65536 * 4, "{bytes}");
    Ok(())
}

#[test]
fn backward_through_many_parts_makes_no_whole_tensor_for_each() -> Result<()> {
    let mesh = DeviceMesh::new(&World::solo(), [("tp", 1)])?;
    let x = DTensor::ones([64, 256], &mesh, "R")?.requires_grad()?;
    let parts = x.chunk(0, 64)?;
    parts[1..].iter().try_fold(parts[0].clone(), |sum, part| sum.add(part))?.sum(..)?.backward()?;
    // The input and its gradient. Adding up whole tensors would hold four.
    assert!(mesh.world().memory().peak() < 3 * x.local_tensor().bytes());
    assert_eq!(crate::gradient(&x)?, [1.0; 64 * 256]);
    Ok(())
}

#[test]
fn a_checkpoint_does_not_keep_or_gather_again_the_weights_of_a_frozen_teacher() -> Result<()> {
    on("dp=4", |mesh| {
        let layer = |index| Linear::new(Weights::random(mesh, 0).at(index), 16, 16);
        let mut teacher = (0..8).map(layer).collect::<Result<Vec<_>>>()?;
        teacher.parameters().iter().for_each(Param::freeze);
        fully_shard(&mut teacher, mesh, &FullyShard::new().unit("*"))?;
        let (x, student) = (
            DTensor::ones([4, 16], mesh, "S(0)")?,
            DTensor::ones([16], mesh, "R")?.requires_grad()?,
        );
        let taught = || teacher.iter().try_fold(x.clone(), |x, layer| layer.forward(&x));
        let loss = checkpoint(&[], |_| no_grad(taught)?.add(&student)?.sum(..))?;
        assert_eq!(mesh.world().record(|| loss.backward())?.1.count(Collective::AllGather), 0);
        assert!(mesh.world().memory().live() < 8 * 16 * 17 * 4 / 2);
        Ok(())
    })
    .map(drop)
}
