//! A transformer block with tensor and sequence parallelism, checked against one device:
//! `cargo run --example transformer_block -- [cpu|cuda] [RANKS]`.

use shardwise::prelude::*;
use shardwise::usage;

// Two ranks divide neither the heads, nor the hidden features, nor the positions.
const HEADS: usize = 5;
const HEAD: usize = 8;
const WIDTH: usize = HEADS * HEAD;
const HIDDEN: usize = 99;
const POSITIONS: usize = 7;

#[derive(Module)]
struct Block {
    attention_norm: RmsNorm,
    qkv: Linear,
    out: Linear,
    mlp_norm: RmsNorm,
    gate_up: Linear,
    down: Linear,
}

impl Block {
    fn new(weights: &Weights) -> Result<Self> {
        Ok(Self {
            attention_norm: RmsNorm::new(weights.at("attention_norm"), WIDTH, 1e-5)?,
            qkv: Linear::new(weights.at("qkv"), WIDTH, 3 * WIDTH)?,
            out: Linear::new(weights.at("out"), WIDTH, WIDTH)?,
            mlp_norm: RmsNorm::new(weights.at("mlp_norm"), WIDTH, 1e-5)?,
            gate_up: Linear::new(weights.at("gate_up"), WIDTH, 2 * HIDDEN)?,
            down: Linear::new(weights.at("down"), HIDDEN, WIDTH)?,
        })
    }

    /// As for one device: all shapes are global.
    fn forward(&self, x: &DTensor) -> Result<DTensor> {
        let [batch, positions, _] = x.sizes()?;
        let qkv = self.qkv.forward(&self.attention_norm.forward(x)?)?.chunk(-1, 3)?;
        let heads = |x: &DTensor| x.reshape([batch, positions, HEADS, HEAD])?.transpose(1, 2);
        let mixed = heads(&qkv[0])?.attention(&heads(&qkv[1])?, &heads(&qkv[2])?, Mask::Causal)?;
        let x = x.add(self.out.forward(&mixed.transpose(1, 2)?.flatten(2, 3)?)?)?;

        let gate_up = self.gate_up.forward(&self.mlp_norm.forward(&x)?)?.chunk(-1, 2)?;
        x.add(self.down.forward(&gate_up[0].silu()?.mul(&gate_up[1])?)?)
    }
}

/// Heads and features are cut within attention and the MLP, and positions between them.
fn plan() -> Plan {
    let to_positions = RowwiseParallel::new().output(Placement::shard(1));
    Plan::new()
        .with("*_norm", SequenceParallel::new())
        .with("qkv", ColwiseParallel::new().groups(3).unit(HEAD))
        .with("out", to_positions.clone().unit(HEAD))
        .with("gate_up", ColwiseParallel::new().groups(2))
        .with("down", to_positions)
}

/// The block's output followed by a weight's gradient, and a table of what this rank did.
fn run(mesh: &DeviceMesh) -> Result<(Vec<f32>, String)> {
    let mut block = Block::new(&Weights::random(mesh, 0))?;
    parallelize_module(&mut block, mesh, &plan())?;
    let x = DTensor::randn([2, POSITIONS, WIDTH], mesh, "S(1)", &Generator::new(mesh, 1)?)?;
    // In strict mode, communication that the plan did not ask for is an error.
    let (y, log) = mesh.world().record(|| {
        strict(|| {
            let y = block.forward(&x)?;
            y.mul(&y)?.mean(..)?.backward()?;
            Ok(y)
        })
    })?;
    let gradient = block.qkv.weight().grad()?.ok_or_else(|| usage!("qkv got no gradient"))?;
    Ok(([y.to_vec()?, gradient.to_vec()?].concat(), log.table()))
}

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let device = arguments.next().map_or(Ok(DeviceKind::Cpu), |name| name.parse())?;
    let ranks = arguments.next().map_or(Ok(2), |count| count.parse());
    let ranks = ranks.map_err(|error| usage!("the number of ranks: {error}"))?;

    let (wanted, _) = run(&DeviceMesh::new(&World::solo(), [("tp", 1)])?)?;
    Launch::new(ranks).device(device).run(|world| {
        let (got, table) = run(&DeviceMesh::new(&world, [("tp", ranks)])?)?;
        assert!(got.iter().zip(&wanted).all(|(got, wanted)| (got - wanted).abs() < 1e-4));
        if world.rank() == 0 {
            println!("{table}\nOutput and gradient match one device.");
        }
        Ok(())
    })?;
    Ok(())
}
