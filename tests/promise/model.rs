//! A small language model whose structure, plan and data parallelism are drawn from seeds.

use std::sync::Arc;

use fastrand::Rng;
use shardwise::prelude::*;
use shardwise::{checkpoint, local_map};

pub const VOCABULARY: usize = 11;

/// What a block does to its branch, beside its layers.
#[derive(Clone, Copy, Debug)]
enum Twist {
    Dropout,
    Mapped,
    ByHand,
    ThroughSubmesh,
    ThroughSomeRanks,
    Stopped,
    Chunked,
    Recut,
}

#[derive(Module)]
struct Block {
    norm: Arc<LayerNorm>,
    up: Linear,
    down: Linear,
    #[module(skip)]
    twists: Vec<Twist>,
    #[module(skip)]
    is_recomputed: bool,
    scope: Scope,
}

#[derive(Module)]
pub struct Model {
    embed: Embedding,
    blocks: Vec<Block>,
    head: Linear,
    scope: Scope,
}

impl Twist {
    fn apply(self, x: &DTensor, generator: &Generator) -> Result<DTensor> {
        let (mesh, cut) = (x.mesh(), || x.redistribute("S(0),S(2)"));
        match self {
            Self::Dropout => x.dropout(0.25, generator),
            Self::Mapped => {
                let x = x.redistribute("S(0),R")?;
                local_map(&[&x], x.layout(), |it| {
                    if it[0].numel() == 0 { Ok(it[0].clone()) } else { it[0].softmax(-1) }
                })
            }
            Self::ByHand => DTensor::from_local(&cut()?.to_local().sin()?, mesh, "S(0),S(2)"),
            Self::ThroughSubmesh => {
                x.to_mesh(&mesh.submesh(["tp"])?, "S(1)")?.tanh()?.to_mesh(mesh, "S(0),R")
            }
            Self::ThroughSomeRanks => {
                let ranks: Vec<_> = (0..mesh.size()).rev().step_by(2).collect();
                let some = DeviceMesh::with_ranks(mesh.world(), [("some", ranks.len())], ranks)?;
                x.to_mesh(&some, "S(2)")?.cos()?.to_mesh(mesh, "S(0),R")
            }
            Self::Stopped => x.mul(no_grad(cut)?.sigmoid()?),
            Self::Chunked => DTensor::cat(&Vec::from_iter(x.chunk(1, 2)?.iter().rev()), 1),
            Self::Recut => x.redistribute("S(2),S(0)"),
        }
    }
}

impl Block {
    fn forward(&self, x: &DTensor, generator: &Generator) -> Result<DTensor> {
        let body = |x: &DTensor| {
            let branch = self.down.forward(&self.up.forward(&self.norm.forward(x)?)?.gelu()?)?;
            x.add(self.twists.iter().try_fold(branch, |x, twist| twist.apply(&x, generator))?)
        };
        self.scope.run(x, |x| {
            if self.is_recomputed { checkpoint(&[x], |it| body(&it[0])) } else { body(x) }
        })
    }
}

impl Model {
    /// `seed` decides the function and the weights. `mesh` has the axes `dp` and `tp`.
    pub fn new(mesh: &DeviceMesh, seed: u64) -> Result<Self> {
        use Twist::*;
        let (mut rng, weights) =
            (Rng::with_seed(seed), Weights::random(mesh, seed).dtype(DType::F64));
        let (width, mut blocks) = (rng.usize(2..6), Vec::<Block>::new());
        for index in 0..rng.usize(1..4) {
            let (weights, inner) = (weights.at("blocks").at(index), 2 * rng.usize(1..4));
            let all = [
                Dropout,
                Mapped,
                ByHand,
                ThroughSubmesh,
                ThroughSomeRanks,
                Stopped,
                Chunked,
                Recut,
            ];
            let own_norm = || LayerNorm::new(weights.at("norm"), width, 1e-2).map(Arc::new);
            let tied = blocks.last().filter(|_| rng.u8(..4) == 0).map(|block| block.norm.clone());
            blocks.push(Block {
                norm: tied.map_or_else(own_norm, Ok)?,
                up: Linear::new(weights.at("up"), width, inner)?,
                down: Linear::new(weights.at("down"), inner, width)?,
                twists: (0..rng.usize(..4)).map(|_| all[rng.usize(..all.len())]).collect(),
                is_recomputed: rng.bool(),
                scope: Scope::new(),
            });
        }
        let embed = Embedding::new(weights.at("embed"), VOCABULARY, width)?;
        let head = match rng.bool() {
            true => Linear::from_params(weights.at("head"), embed.weight().clone(), None)?,
            false => Linear::new(weights.at("head"), width, VOCABULARY)?,
        };
        let model = Self { embed, blocks, head, scope: Scope::new() };
        model.parameters().iter().skip(1).filter(|_| rng.u8(..8) == 0).for_each(Param::freeze);
        Ok(model)
    }

    /// Cuts it by a plan and a kind of data parallelism that `rng` draws.
    pub fn spread(&mut self, mesh: &DeviceMesh, rng: &mut Rng) -> Result<()> {
        let mut plan = Plan::new();
        if rng.bool() {
            plan = plan.with("embed", RowwiseParallel::new()).with("head", ColwiseParallel::new());
        }
        for index in 0..self.blocks.len() {
            for layer in ["up", "down"] {
                let path = format!("blocks.{index}.{layer}");
                plan = match rng.u8(..5) {
                    0 => plan.with(&path, ColwiseParallel::new()),
                    1 => plan.with(
                        &path,
                        ColwiseParallel::new().groups(if layer == "up" { 2 } else { 1 }),
                    ),
                    2 => plan.with(&path, RowwiseParallel::new()),
                    3 => plan.with(&path, RowwiseParallel::new().output(Placement::shard(1))),
                    _ => plan,
                };
            }
        }
        parallelize_module(self, &mesh.submesh(["tp"])?, &plan)?;
        let (dp, units) =
            (mesh.submesh(["dp"])?, FullyShard::new().reshard_after_forward(rng.bool()));
        match rng.u8(..4) {
            0 => Ok(()),
            1 => replicate(self, &dp).map(drop),
            2 => fully_shard(self, &dp, &units).map(drop),
            _ => fully_shard(self, &dp, &units.unit("blocks.*")).map(drop),
        }
    }

    pub fn loss(&self, ids: &DTensor, generator: &Generator) -> Result<DTensor> {
        let logits = self.scope.run(ids, |ids| {
            let x = self.embed.forward(ids)?;
            self.head
                .forward(&self.blocks.iter().try_fold(x, |x, block| block.forward(&x, generator))?)
        })?;
        logits.flatten(0, 1)?.cross_entropy(&ids.flatten(0, 1)?)
    }
}
