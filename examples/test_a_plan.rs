//! A unit test of a plan for 32 devices that runs on one thread:
//! `cargo run --example test_a_plan -- [cpu|cuda|meta]`.
//!
//! `verify` plays each rank in turn on the fake backend, and checks that their collectives match
//! and can't deadlock. On `meta` tensors are shapes alone, so the model may have any size.

use shardwise::prelude::*;
use shardwise::{Device, Log, Verify};

#[derive(Module)]
struct Mlp {
    up: Linear,
    down: Linear,
    scope: Scope,
}

impl Mlp {
    fn forward(&self, x: &DTensor) -> Result<DTensor> {
        self.scope.run(x, |x| self.down.forward(&self.up.forward(x)?.gelu()?))
    }
}

/// What each rank does in forward and backward under `plan`.
fn dry_run(plan: &Plan, device: Device) -> Result<Vec<Log>> {
    Verify::new(32).device(device).run(|world| {
        let mesh = DeviceMesh::new(&world, [("fsdp", 4), ("tp", 8)])?;
        let weights = Weights::random(&mesh, 0);
        let mut mlp = Mlp {
            up: Linear::new(weights.at("up"), 64, 250)?,
            down: Linear::new(weights.at("down"), 250, 64)?,
            scope: Scope::new(),
        };
        parallelize_module(&mut mlp, &mesh.submesh(["tp"])?, plan)?;
        fully_shard(&mut mlp, &mesh.submesh(["fsdp"])?, &FullyShard::new())?;

        let x = DTensor::ones([16, 64], &mesh, [("fsdp", Placement::shard(0))])?;
        let ((), log) = world.record(|| strict(|| mlp.forward(&x)?.sum(..)?.backward()))?;
        Ok(log)
    })
}

fn main() -> Result<()> {
    let device = std::env::args().nth(1).map_or(Ok(Device::Meta), |name| name.parse())?;

    // The plan takes one all-reduce, beside the gather and the scatter of the weights.
    let plan = Plan::new().with("up", ColwiseParallel::new()).with("down", RowwiseParallel::new());
    let logs = dry_run(&plan, device)?;
    for log in &logs {
        assert_eq!(
            log.counts(),
            [("all_gather", 1), ("all_reduce", 1), ("reduce_scatter", 1)].into()
        );
    }
    println!("{}", logs[0].table());

    // With the styles swapped the answer is as right, but the activation is reduced at its widest.
    let swapped =
        Plan::new().with("up", RowwiseParallel::new()).with("down", ColwiseParallel::new());
    let (bytes, swapped) = (logs[0].bytes(), dry_run(&swapped, device)?[0].bytes());
    assert!(bytes < swapped);
    println!("Rank 0 receives {bytes} bytes, and {swapped} with the styles swapped.");
    Ok(())
}
