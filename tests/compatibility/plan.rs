//! Unit tests of the encoder's plan, on fake meshes.

use shardwise::context::{Cause, Phase};
use shardwise::prelude::*;
use shardwise::{Device, ErrorKind, Log, Verify};

use crate::encoder::{Encoder, LAYERS, batch, plan};

/// Records one training step, in which nothing may be sent that `plan` did not ask for.
fn step(world: &World, fsdp: usize, plan: &Plan) -> Result<Log> {
    let mesh = DeviceMesh::new(world, [("fsdp", fsdp), ("tp", world.size() / fsdp)])?;
    let (model, (ids, labels)) = (Encoder::new(&mesh, plan)?, batch(&mesh, 0)?);
    let mut optimizer = AdamW::new(model.parameters(), 1e-3);
    let step = || {
        model.forward(&ids, None)?.cross_entropy(&labels)?.backward()?;
        optimizer.step()
    };
    Ok(world.record(|| strict(step))?.1)
}

#[test]
fn forward_takes_two_all_reduces_a_layer_and_one_for_the_tokens() -> Result<()> {
    for log in verify(3, |world| step(&world, 1, &plan()))? {
        let forward = log.collectives().filter(|event| event.phase == Phase::Forward);
        let asked: Vec<_> = forward.filter(|event| event.cause == Cause::Asked).collect();
        assert_eq!(asked.len(), 2 * LAYERS + 1, "{}", log.table());
        assert!(asked.iter().all(|event| event.kind == Collective::AllReduce));
        assert_eq!(asked[1].module.as_deref(), Some("layers.0.out"));
    }
    Ok(())
}

#[test]
fn the_ranks_of_a_large_mesh_agree() -> Result<()> {
    let job = Verify::new(512).ranks([0, 1, 511]).device(Device::Meta);
    for log in job.run(|world| step(&world, 64, &plan()))? {
        // One for each layer's gradients, and one for the rest.
        assert_eq!(log.count(Collective::ReduceScatter), LAYERS + 1, "{}", log.table());
    }
    Ok(())
}

#[test]
fn a_plan_that_cuts_through_heads_is_refused_in_strict_mode() {
    let careless = Plan::new().with("layers.*.qkv", ColwiseParallel::new());
    let error = verify(2, |world| step(&world, 1, &careless)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Usage);
    assert!(error.message().contains("strict"), "{error}");
}

#[test]
fn a_misspelt_key_is_refused() {
    let misspelt = plan().with("haed", ColwiseParallel::new());
    let error = verify(2, |world| step(&world, 1, &misspelt)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Usage);
    assert!(error.message().contains("haed"), "{error}");
}
