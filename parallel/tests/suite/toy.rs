//! What the tests share: tensors from literals, and a small model with awkward sizes.

use shardwise_dtensor::{DTensor, Placement, checkpoint};
use shardwise_mesh::{DeviceMesh, Log, MeshShape, World, launch};
use shardwise_parallel::{
    ColwiseParallel, DeepCopy, Embedding, LayerNorm, Linear, Module, Param, Plan, RmsNorm,
    RowwiseParallel, Scope, SequenceParallel, Weights, parallelize_module,
};
use shardwise_tensor::{DType, Result};

/// Runs `body` on each rank of a mesh such as `"dp=2,tp=3"`.
pub fn on<T: Send>(mesh: &str, body: impl Fn(&DeviceMesh) -> Result<T> + Sync) -> Result<Vec<T>> {
    let shape: MeshShape = mesh.parse()?;
    launch(shape.size(), |world| body(&DeviceMesh::new(&world, &shape)?))
}

/// The first rank of such a mesh, on the fake backend.
pub fn fake(mesh: &str) -> Result<DeviceMesh> {
    let shape: MeshShape = mesh.parse()?;
    DeviceMesh::new(&World::fake(0, shape.size())?, &shape)
}

pub fn matrix(values: &[f32], shape: [usize; 2], mesh: &DeviceMesh) -> Result<DTensor> {
    DTensor::from_vec(values.to_vec(), shape, mesh, Placement::Replicate)
}

/// A layer from one input to these multiples of it.
pub fn column(values: &[f32], mesh: &DeviceMesh) -> Result<Linear> {
    Linear::from_params("", Param::new("column", &matrix(values, [values.len(), 1], mesh)?), None)
}

/// A layer from its inputs to their sum with these weights.
pub fn row(values: &[f32], mesh: &DeviceMesh) -> Result<Linear> {
    Linear::from_params("", Param::new("row", &matrix(values, [1, values.len()], mesh)?), None)
}

/// For an array of two layers.
pub fn colwise_then_rowwise() -> Plan {
    Plan::new().with("0", ColwiseParallel::new()).with("1", RowwiseParallel::new())
}

pub fn chain(layers: &[Linear], x: &DTensor) -> Result<DTensor> {
    layers.iter().try_fold(x.clone(), |x, layer| layer.forward(&x))
}

pub fn values(tensor: &DTensor) -> Result<Vec<f32>> {
    tensor.to_dtype(DType::F32)?.to_vec()
}

/// Empty if there is none.
pub fn gradient(param: &Param) -> Result<Vec<f32>> {
    param.grad()?.as_ref().map_or(Ok(Vec::new()), values)
}

pub fn gradients(module: &impl Module) -> Result<Vec<Vec<f32>>> {
    module.parameters().iter().map(gradient).collect()
}

#[track_caller]
pub fn assert_close(got: &[Vec<f32>], wanted: &[Vec<f32>]) {
    assert_eq!(got.len(), wanted.len());
    for (got, wanted) in got.iter().zip(wanted) {
        approx::assert_relative_eq!(got[..], wanted[..], epsilon = 2e-5, max_relative = 1e-4);
    }
}

#[track_caller]
pub fn assert_refused<T>(outcome: Result<T>, words: &str) {
    let Err(error) = outcome else { panic!("expected an error with {words:?}") };
    assert!(error.message().contains(words), "{words:?} is not in: {error}");
}

/// Such as `"2 all_gather, 1 all_reduce"`.
pub fn counts(log: &Log) -> String {
    let counts = log.counts().into_iter().map(|(kind, count)| format!("{count} {kind}"));
    counts.collect::<Vec<_>>().join(", ")
}

/// The slice along those of `names` that `mesh` has.
pub fn slice(mesh: &DeviceMesh, names: &[&str]) -> Result<DeviceMesh> {
    mesh.submesh(names.iter().filter(|name| mesh.axis(name).is_ok()))
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Recompute {
    Never,
    WithinBlocks,
    AroundBlocks,
}

#[derive(DeepCopy, Module)]
pub struct Block {
    pub norm: LayerNorm,
    pub up: Linear,
    pub down: Linear,
    scope: Scope,
}

impl Block {
    fn body(&self, x: &DTensor) -> Result<DTensor> {
        x.add(self.down.forward(&self.up.forward(&self.norm.forward(x)?)?.gelu()?)?)
    }

    fn forward(&self, x: &DTensor, recompute: Recompute) -> Result<DTensor> {
        match recompute {
            Recompute::Never => self.scope.run(x, |x| self.body(x)),
            Recompute::WithinBlocks => {
                self.scope.run(x, |x| checkpoint(&[x], |x| self.body(&x[0])))
            }
            Recompute::AroundBlocks => checkpoint(&[x], |x| self.forward(&x[0], Recompute::Never)),
        }
    }
}

/// A language model without attention, whose head is tied to its embedding.
#[derive(DeepCopy, Module)]
pub struct Toy {
    pub embed: Embedding,
    pub blocks: Vec<Block>,
    pub norm: RmsNorm,
    pub head: Linear,
    #[module(skip)]
    pub recompute: Recompute,
    scope: Scope,
}

const VOCABULARY: usize = 13;

impl Toy {
    /// Three blocks.
    pub fn new(mesh: &DeviceMesh) -> Result<Self> {
        Self::sized(mesh, 3, 5, 7)
    }

    pub fn sized(mesh: &DeviceMesh, blocks: usize, width: usize, inner: usize) -> Result<Self> {
        let weights = Weights::random(mesh, 1);
        let block = |index| {
            let weights = weights.at("blocks").at(index);
            Ok(Block {
                norm: LayerNorm::new(weights.at("norm"), width, 1e-5)?,
                up: Linear::new(weights.at("up"), width, inner)?,
                down: Linear::new(weights.at("down"), inner, width)?,
                scope: Scope::new(),
            })
        };
        let embed = Embedding::new(weights.at("embed"), VOCABULARY, width)?;
        Ok(Self {
            blocks: (0..blocks).map(block).collect::<Result<_>>()?,
            norm: RmsNorm::new(weights.at("norm"), width, 1e-5)?,
            head: Linear::from_params(weights.at("head"), embed.weight().clone(), None)?,
            embed,
            recompute: Recompute::Never,
            scope: Scope::new(),
        })
    }

    /// Tensor and sequence parallelism on the axes `tp` and `tp2`, where the mesh has them.
    pub fn split(mut self) -> Result<Self> {
        let to_sequence = || RowwiseParallel::new().output(Placement::shard(1));
        let plan = Plan::new()
            .with("embed", to_sequence())
            .with("**.norm", SequenceParallel::new())
            .with("blocks.*.up", ColwiseParallel::new())
            .with("blocks.*.down", to_sequence())
            .with("head", ColwiseParallel::new());
        let mesh = self.mesh();
        if mesh.axis("tp").is_ok() {
            parallelize_module(&mut self, &slice(&mesh, &["tp", "tp2"])?, &plan)?;
        }
        Ok(self)
    }

    pub fn mesh(&self) -> DeviceMesh {
        self.embed.weight().layout().mesh().clone()
    }

    /// The loss on batch number `batch`, whose 5 rows are cut along `dp` and `fsdp`.
    pub fn loss(&self, batch: usize) -> Result<DTensor> {
        let mesh = self.mesh();
        let cuts = |axis: &String| match axis.ends_with("dp") {
            true => Placement::shard(0),
            false => Placement::Replicate,
        };
        let placements: Vec<_> = mesh.names().iter().map(cuts).collect();
        let [inputs, targets] = [0, 1].map(|shift| {
            let ids = (0..15).map(|at| ((at + shift) * (at + batch + 2) % VOCABULARY) as i64);
            DTensor::from_vec(ids.collect(), [5, 3], &mesh, &placements)
        });
        let logits = self.scope.run(&inputs?, |ids| {
            let mut x = self.embed.forward(ids)?;
            for block in &self.blocks {
                x = block.forward(&x, self.recompute)?;
            }
            self.head.forward(&self.norm.forward(&x)?)
        })?;
        logits.flatten(0, 1)?.cross_entropy(&targets?.flatten(0, 1)?)
    }
}

/// What `body` gives for a plain toy on one device.
pub fn alone<T>(body: impl FnOnce(&mut Toy) -> Result<T>) -> Result<T> {
    body(&mut Toy::new(&DeviceMesh::new(&World::solo(), [("one", 1)])?)?)
}
