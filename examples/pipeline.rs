//! Pipelines a model of one's own, and tests its schedule on a fake mesh.
//!
//! `cargo run --example pipeline [cpu|cuda]`

use shardwise::prelude::*;
use shardwise::{LossTerms, PipelineSchedule, Pipelined, Verify};

const WIDTH: usize = 16;

#[derive(Module)]
struct Block {
    up: Linear,
    down: Linear,
    scope: Scope,
}

#[derive(Module)]
struct Model {
    blocks: Vec<Block>,
    head: Linear,
}

impl Model {
    fn new(weights: &Weights) -> Result<Self> {
        let block = |index| {
            let weights = weights.at("blocks").at(index);
            let up = Linear::new(weights.at("up"), WIDTH, 2 * WIDTH)?;
            Ok(Block {
                up,
                down: Linear::new(weights.at("down"), 2 * WIDTH, WIDTH)?,
                scope: Scope::new(),
            })
        };
        Ok(Self {
            blocks: (0..6).map(block).collect::<Result<_>>()?,
            head: Linear::new(weights.at("head"), WIDTH, 1)?,
        })
    }

    /// It knows nothing of stages.
    fn forward(&self, x: &DTensor) -> Result<DTensor> {
        let mut x = x.clone();
        for Block { up, down, scope } in &self.blocks {
            x = scope.run(&x, |x| x.add(down.forward(&up.forward(x)?.gelu()?)?))?;
        }
        self.head.forward(&x)
    }
}

fn options() -> Pipeline {
    Pipeline::new().stages("blocks.*").schedule(PipelineSchedule::Interleaved).micro_batches(4)
}

fn build(world: &World) -> Result<(DeviceMesh, Model, Pipelined)> {
    let mesh = DeviceMesh::new(world, [("pp", 3), ("dp", 2)])?;
    let mut model = Model::new(&Weights::random(&mesh, 0))?;
    parallelize_module(&mut model, &mesh, &Plan::new().with("blocks.*", Recompute::new()))?;
    replicate(&mut model, &mesh.submesh(["dp"])?)?;
    let pipeline = options().apply(&mut model, &mesh.submesh(["pp"])?)?;
    Ok((mesh, model, pipeline))
}

/// Forward and backward, towards the sum of each row.
fn step(mesh: &DeviceMesh, model: &Model, pipeline: &Pipelined) -> Result<DTensor> {
    let x = DTensor::randn([30, WIDTH], mesh, "R,S(0)", &Generator::resume(1, 0))?;
    pipeline.run([&x, &x.sum(Keep(1))?], |[x, wanted]| {
        let sum = model.forward(x)?.sub(wanted)?.pow(2)?.sum(..)?;
        Ok(LossTerms { sum, count: DTensor::full([], x.size(0)?, DType::I64, mesh, "R,R")? })
    })
}

fn main() -> Result<()> {
    println!("{}\n", options().timetable(3)?);
    // With no devices, this shows that no rank can wait for ever, even on NCCL.
    Verify::new(6).in_order(true).run(|world| {
        let (mesh, model, pipeline) = build(&world)?;
        step(&mesh, &model, &pipeline).map(drop)
    })?;

    let device = std::env::args().nth(1).map_or(Ok(DeviceKind::Cpu), |name| name.parse())?;
    let losses = Launch::new(6).device(device).run(|world| {
        let (mesh, model, pipeline) = build(&world)?;
        let (mut optimizer, mut losses) = (AdamW::new(model.parameters(), 0.01), Vec::new());
        for _ in 0..10 {
            losses.push(step(&mesh, &model, &pipeline)?.item::<f32>()?);
            optimizer.clip_and_step(1.0)?;
            optimizer.zero_grad();
        }
        Ok(losses)
    })?;
    println!("the loss fell from {:.3} to {:.3}", losses[0][0], losses[0][9]);
    Ok(())
}
