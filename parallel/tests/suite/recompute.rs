//! `Recompute` on a model of one's own.

use shardwise_dtensor::{CrossEntropy, DTensor, Generator, Placement};
use shardwise_mesh::{DeviceMesh, launch};
use shardwise_parallel::{
    ColwiseParallel, FullyShard, Linear, Module, Plan, Recompute, RowwiseParallel, Scope, Weights,
    fully_shard, parallelize_module,
};
use shardwise_tensor::Result;

#[derive(Module)]
struct Block {
    up: Linear,
    down: Linear,
    scope: Scope,
}

#[derive(Module)]
struct Net {
    blocks: Vec<Block>,
    head: Linear,
    scope: Scope,
}

impl Net {
    fn new(weights: &Weights) -> Result<Self> {
        let block = |index| {
            let at = weights.at("blocks").at(index);
            let (up, down) = (Linear::new(at.at("up"), 6, 11)?, Linear::new(at.at("down"), 11, 6)?);
            Ok(Block { up, down, scope: Scope::new() })
        };
        let (blocks, head) = ((0..2).map(block).collect::<Result<_>>()?, weights.at("head"));
        Ok(Self { blocks, head: Linear::new(head, 6, 7)?, scope: Scope::new() })
    }

    fn loss(&self, x: &DTensor, targets: &DTensor) -> Result<DTensor> {
        let generator = Generator::resume(4, 0);
        self.scope.run(x, |x| {
            let x = self.blocks.iter().try_fold(x.clone(), |x, Block { up, down, scope }| {
                scope.run(&x, |x| {
                    let hidden = up.forward(x)?.gelu()?.dropout(0.3, &generator)?;
                    x.add(down.forward(&hidden)?.tanh()?)
                })
            })?;
            self.head.cross_entropy(&x, targets, &CrossEntropy::new())
        })
    }
}

/// The gradients with `recompute`, which comes before or after the other styles and `fully_shard`.
fn gradients(mesh: &DeviceMesh, recompute: &Plan, comes_first: bool) -> Result<Vec<Vec<f32>>> {
    let (mut net, nothing) = (Net::new(&Weights::random(mesh, 1))?, Plan::new());
    let plan = Plan::new()
        .with("blocks.*.up", ColwiseParallel::new())
        .with("blocks.*.down", RowwiseParallel::new().output(Placement::shard(0)))
        .with("head", ColwiseParallel::new());
    parallelize_module(&mut net, mesh, if comes_first { recompute } else { &nothing })?;
    parallelize_module(&mut net, &mesh.submesh(["tp"])?, &plan)?;
    let units = FullyShard::new().unit("blocks.*").unit("head");
    fully_shard(&mut net, &mesh.submesh(["fsdp"])?, &units)?;
    parallelize_module(&mut net, mesh, if comes_first { &nothing } else { recompute })?;

    let x = DTensor::randn([5, 6], mesh, "S(0),R", &Generator::resume(2, 0))?;
    net.loss(&x, &DTensor::arange(1..6, mesh, "S(0),R")?)?.backward()?;
    net.parameters().iter().map(|param| param.grad()?.unwrap().to_vec()).collect()
}

#[test]
fn what_a_module_does_aside_with_its_last_sum_keeps_its_gradient_and_the_ranks_in_step()
-> Result<()> {
    launch(3, |world| {
        let mesh = DeviceMesh::new(&world, [("tp", 3)])?;
        let run = |plan: Plan| {
            let mut block = Net::new(&Weights::random(&mesh, 1))?.blocks.remove(0);
            let plan = plan.with("up", ColwiseParallel::new()).with("down", RowwiseParallel::new());
            parallelize_module(&mut block, &mesh, &plan)?;
            let (x, mut aside) = (DTensor::ones([5, 6], &mesh, "R")?, Vec::new());
            let y = block.scope.run(&x, |x| {
                let y = block.down.forward(&block.up.forward(x)?.gelu()?)?;
                // A second loss, and a value that one rank computes alone.
                aside.push(y.sin()?.sum(..)?);
                aside.extend((world.rank() == 1).then(|| y.cos()).transpose()?);
                x.add(y)
            })?;
            y.sum(..)?.add(&aside[0])?.backward()?;
            block.up.weight().grad()?.unwrap().to_vec::<f32>()
        };
        assert_eq!(run(Plan::new().with("", Recompute::new()))?, run(Plan::new())?);
        Ok(())
    })
    .map(drop)
}

#[test]
fn recomputing_any_module_changes_no_bit_whatever_lies_within_or_around_it() -> Result<()> {
    let (full, selective) = (Recompute::new, Recompute::selective);
    let plans = [
        Plan::new().with("blocks.*", full()),
        Plan::new().with("blocks.*", selective()),
        Plan::new().with("blocks.*.down", full()).with("head", full()),
        Plan::new().with("", full()).with("blocks.*", selective()),
        Plan::new().with("", selective()).with("blocks.*", full()),
    ];
    launch(6, |world| {
        let mesh = DeviceMesh::new(&world, [("fsdp", 2), ("tp", 3)])?;
        let wanted = gradients(&mesh, &Plan::new(), true)?;
        for plan in &plans {
            assert_eq!(gradients(&mesh, plan, true)?, wanted, "{plan:?}");
            assert_eq!(gradients(&mesh, plan, false)?, wanted, "{plan:?}");
        }
        Ok(())
    })
    .map(drop)
}
