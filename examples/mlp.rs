//! Trains an MLP on several devices: `cargo run --example mlp -- [cpu|cuda] [MESH]`.
//!
//! The mesh has the axes `dp` and `tp`, and is `dp=2,tp=2` unless given. Every mesh prints the same
//! losses.

use shardwise::MeshShape;
use shardwise::prelude::*;

const WIDTH: usize = 32;

#[derive(Module)]
struct Mlp {
    up: Linear,
    down: Linear,
}

impl Mlp {
    fn new(weights: &Weights) -> Result<Self> {
        Ok(Self {
            up: Linear::new(weights.at("up"), WIDTH, 100)?,
            down: Linear::new(weights.at("down"), 100, WIDTH)?,
        })
    }

    fn forward(&self, x: &DTensor) -> Result<DTensor> {
        self.down.forward(&self.up.forward(x)?.gelu()?)
    }
}

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let device = arguments.next().map_or(Ok(DeviceKind::Cpu), |name| name.parse())?;
    let shape: MeshShape = arguments.next().as_deref().unwrap_or("dp=2,tp=2").parse()?;

    Launch::new(shape.size()).device(device).run(|world| {
        let mesh = DeviceMesh::new(&world, &shape)?;
        let mut mlp = Mlp::new(&Weights::random(&mesh, 0))?;
        let plan =
            Plan::new().with("up", ColwiseParallel::new()).with("down", RowwiseParallel::new());
        parallelize_module(&mut mlp, &mesh.submesh(["tp"])?, &plan)?;
        replicate(&mut mlp, &mesh.submesh(["dp"])?)?;

        let mut optimizer = AdamW::new(mlp.parameters(), 1e-2);
        let generator = Generator::new(&mesh, 1)?;
        for step in 0..=60 {
            // One global batch, of which each rank draws only its own rows.
            let x = DTensor::randn([64, WIDTH], &mesh, [("dp", Placement::shard(0))], &generator)?;
            let error = mlp.forward(&x)?.sub(x.sin()?)?;
            let loss = error.mul(&error)?.mean(..)?;
            loss.backward()?;
            optimizer.step()?;
            optimizer.zero_grad();

            if step % 10 == 0 {
                // Reading a value is a collective, so all ranks do it.
                let loss = loss.item::<f32>()?;
                if world.rank() == 0 {
                    println!("step {step:2}  loss {loss:.4}");
                }
            }
        }
        Ok(())
    })?;
    Ok(())
}
