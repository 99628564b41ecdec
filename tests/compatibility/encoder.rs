//! An encoder with a classification head, its plan, and a task for it.

use shardwise::prelude::*;

// Neither 2 nor 3 ranks divide any of these counts.
const VOCABULARY: usize = 11;
const POSITIONS: usize = 7;
const ROWS: usize = 5;
const HEADS: usize = 5;
const HIDDEN: usize = 23;
const CLASSES: usize = 5;

const HEAD: usize = 4;
const WIDTH: usize = HEADS * HEAD;
pub const LAYERS: usize = 2;

#[derive(Module)]
struct Block {
    attention_norm: LayerNorm,
    qkv: Linear,
    out: Linear,
    mlp_norm: LayerNorm,
    up: Linear,
    down: Linear,
    scope: Scope,
}

impl Block {
    fn new(weights: &Weights) -> Result<Self> {
        Ok(Self {
            attention_norm: LayerNorm::new(weights.at("attention_norm"), WIDTH, 1e-5)?,
            qkv: Linear::without_bias(weights.at("qkv"), WIDTH, 3 * WIDTH)?,
            out: Linear::new(weights.at("out"), WIDTH, WIDTH)?,
            mlp_norm: LayerNorm::new(weights.at("mlp_norm"), WIDTH, 1e-5)?,
            up: Linear::new(weights.at("up"), WIDTH, HIDDEN)?,
            down: Linear::new(weights.at("down"), HIDDEN, WIDTH)?,
            scope: Scope::new(),
        })
    }

    fn forward(&self, x: &DTensor) -> Result<DTensor> {
        self.scope.run(x, |x| {
            let [rows, positions, _] = x.sizes()?;
            let heads = |x: &DTensor| x.reshape([rows, positions, HEADS, HEAD])?.transpose(1, 2);
            let qkv = self.qkv.forward(&self.attention_norm.forward(x)?)?.chunk(-1, 3)?;
            let mixed =
                heads(&qkv[0])?.attention(&heads(&qkv[1])?, &heads(&qkv[2])?, Mask::None)?;
            let x = (x + self.out.forward(&mixed.transpose(1, 2)?.flatten(2, 3)?)?)?;
            &x + self.down.forward(&self.up.forward(&self.mlp_norm.forward(&x)?)?.gelu()?)?
        })
    }
}

#[derive(Module)]
pub struct Encoder {
    tokens: Embedding,
    positions: Param,
    layers: Vec<Block>,
    norm: LayerNorm,
    head: Linear,
    scope: Scope,
}

impl Encoder {
    /// Sharded by `plan` on the mesh's `tp` axis, and fully on its `fsdp` axis.
    pub fn new(mesh: &DeviceMesh, plan: &Plan) -> Result<Self> {
        let weights = Weights::random(mesh, 0);
        let small = Init::Normal { mean: 0.0, std: 0.1 };
        let layers = (0..LAYERS).map(|layer| Block::new(&weights.at("layers").at(layer)));
        let mut model = Self {
            tokens: Embedding::new(weights.at("tokens"), VOCABULARY, WIDTH)?,
            positions: weights.param("positions", [POSITIONS, WIDTH], small)?,
            layers: layers.collect::<Result<_>>()?,
            norm: LayerNorm::new(weights.at("norm"), WIDTH, 1e-5)?,
            head: Linear::new(weights.at("head"), WIDTH, CLASSES)?,
            scope: Scope::new(),
        };
        parallelize_module(&mut model, &mesh.submesh(["tp"])?, plan)?;
        fully_shard(&mut model, &mesh.submesh(["fsdp"])?, &FullyShard::new().unit("layers.*"))?;
        Ok(model)
    }

    /// From `[rows, positions]` to `[rows, classes]`, with dropout if there is `noise`.
    pub fn forward(&self, ids: &DTensor, noise: Option<&Generator>) -> Result<DTensor> {
        self.scope.run(ids, |ids| {
            let mut x = (self.tokens.forward(ids)? + self.positions.get()?)?;
            if let Some(noise) = noise {
                x = x.dropout(0.1, noise)?;
            }
            for layer in &self.layers {
                x = layer.forward(&x)?;
            }
            self.head.forward(&self.norm.forward(&x)?.mean(1)?)
        })
    }
}

pub fn plan() -> Plan {
    let block = Plan::new()
        .with("qkv", ColwiseParallel::new().groups(3).unit(HEAD))
        .with("out", RowwiseParallel::new().unit(HEAD))
        .with("up", ColwiseParallel::new())
        .with("down", RowwiseParallel::new());
    Plan::new()
        .with("tokens", RowwiseParallel::new())
        .with_plan("layers.*", &block)
        .with("head", ColwiseParallel::new())
}

/// Rows of ids, and for each its label, which is the id that it holds most often.
pub fn batch(mesh: &DeviceMesh, step: u64) -> Result<(DTensor, DTensor)> {
    let label = |row: usize| (row + step as usize) % CLASSES;
    let id = |at: usize| match at % 3 {
        0 => CLASSES + (at + step as usize) % (VOCABULARY - CLASSES),
        _ => label(at / POSITIONS),
    };
    let ids = (0..ROWS * POSITIONS).map(|at| id(at) as i64).collect();
    let labels = (0..ROWS).map(|row| label(row) as i64).collect();
    let by_rows = [("fsdp", Placement::shard(0))];
    Ok((
        DTensor::from_vec(ids, [ROWS, POSITIONS], mesh, by_rows.clone())?,
        DTensor::from_vec(labels, [ROWS], mesh, by_rows)?,
    ))
}
