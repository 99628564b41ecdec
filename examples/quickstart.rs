//! An MLP that is written for one device and runs on a 2 x 2 mesh.

use shardwise::prelude::*;

#[derive(Module)]
struct Mlp {
    up: Linear,
    down: Linear,
}

impl Mlp {
    fn forward(&self, x: &DTensor) -> Result<DTensor> {
        self.down.forward(&self.up.forward(x)?.gelu()?)
    }
}

fn main() -> Result<()> {
    // Four threads here; under torchrun, mpirun or srun the same closure is one rank of the job.
    launch(4, |world| {
        let mesh = DeviceMesh::new(&world, [("dp", 2), ("tp", 2)])?;
        let weights = Weights::random(&mesh, 0);
        let mut mlp = Mlp {
            up: Linear::new(weights.at("up"), 512, 2048)?,
            down: Linear::new(weights.at("down"), 2048, 512)?,
        };
        let plan =
            Plan::new().with("up", ColwiseParallel::new()).with("down", RowwiseParallel::new());
        parallelize_module(&mut mlp, &mesh.submesh(["tp"])?, &plan)?;

        let x = DTensor::ones([8, 512], &mesh, [Placement::shard(0), Placement::Replicate])?;
        let (y, log) = world.record(|| mlp.forward(&x))?;
        assert_eq!(log.count(Collective::AllReduce), 1);
        if world.rank() == 0 {
            println!("{:#?}\n{y:?}\n\n{}", mlp.parameters(), log.table());
        }
        y.full_tensor()
    })?;
    Ok(())
}
