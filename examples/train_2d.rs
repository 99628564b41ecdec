//! Trains on a 2 x 2 mesh, fully sharded over tensor parallelism, and resumes on 3 x 1.
//!
//! `cargo run --example train_2d [cpu|cuda]`

use std::path::Path;

use shardwise::Error;
use shardwise::prelude::*;

const STEPS: u64 = 40;

#[derive(Module)]
struct Mlp {
    up: Linear,
    down: Linear,
    scope: Scope,
}

impl Mlp {
    fn new(weights: &Weights) -> Result<Self> {
        Ok(Self {
            up: Linear::new(weights.at("up"), 16, 50)?,
            down: Linear::new(weights.at("down"), 50, 16)?,
            scope: Scope::new(),
        })
    }

    fn forward(&self, x: &DTensor) -> Result<DTensor> {
        self.scope.run(x, |x| self.down.forward(&self.up.forward(x)?.gelu()?))
    }
}

/// Trains until step `end`, from the checkpoint in `folder` if there is one. Gives the last loss.
fn train(mesh: &DeviceMesh, folder: &Path, end: u64) -> Result<f32> {
    let mut model = Mlp::new(&Weights::random(mesh, 0))?;
    let plan = Plan::new().with("up", ColwiseParallel::new()).with("down", RowwiseParallel::new());
    parallelize_module(&mut model, &mesh.submesh(["tp"])?, &plan)?;
    fully_shard(&mut model, &mesh.submesh(["fsdp"])?, &FullyShard::new())?;

    let schedule = Schedule::warmup_cosine(0.03, 5, STEPS);
    let mut optimizer = AdamW::new(model.parameters(), schedule.at(0));
    let (mut data, mut start) = (Generator::new(mesh, 1)?, 0);
    if let Some(saved) = Checkpoint::find(mesh, folder)? {
        saved.restore().module("model", &model).optimizer("adamw", &mut optimizer).run()?;
        (data, start) = (saved.generator("data")?, saved.value("step")?);
    }

    let mut last = f32::NAN;
    for step in start..end {
        let x = DTensor::randn([32, 16], mesh, "S(0),R", &data)?;
        let error = model.forward(&x)?.sub(x.tanh()?)?;
        let loss = error.mul(&error)?.mean(..)?;
        loss.backward()?;
        optimizer.set_learning_rate(schedule.at(step));
        optimizer.clip_and_step(1.0)?;
        optimizer.zero_grad();

        // Reading takes all ranks, though only one prints.
        last = loss.item()?;
        if mesh.world().rank() == 0 && (step + 1) % 10 == 0 {
            println!("{mesh}: loss {last:.5} at step {}", step + 1);
        }
    }
    let save = Save::new(mesh).module("model", &model).optimizer("adamw", &optimizer);
    save.generator("data", &data).value("step", &end).write(folder)?;
    Ok(last)
}

fn main() -> Result<()> {
    let device = std::env::args().nth(1).map_or(Ok(DeviceKind::Cpu), |name| name.parse())?;
    let folder = tempfile::tempdir().map_err(|cause| Error::io(std::env::temp_dir(), cause))?;
    let run = |fsdp: usize, tp: usize, name: &str, end: u64| {
        let losses = Launch::new(fsdp * tp).device(device).run(|world| {
            let mesh = DeviceMesh::new(&world, [("fsdp", fsdp), ("tp", tp)])?;
            train(&mesh, &folder.path().join(name), end)
        });
        losses.map(|losses| losses[0])
    };
    run(2, 2, "sharded", STEPS / 2)?;
    let (resumed, unbroken) = (run(3, 1, "sharded", STEPS)?, run(1, 1, "alone", STEPS)?);
    assert!((resumed - unbroken).abs() < 1e-5, "{resumed} should be one device's {unbroken}");
    Ok(())
}
