//! What a model costs on a mesh of any size, found by running it without values.
//!
//! Nothing here has a formula for memory or traffic: rank 0 runs the real step on the fake backend,
//! with shape-only tensors, and the recorder and the memory count do the rest. `hardware` turns the
//! result into a time, by which `search` ranks meshes.

mod hardware;
mod search;

use std::collections::BTreeMap;

use itertools::Itertools;
use serde::Serialize;
use shardwise_dtensor::DTensor;
use shardwise_mesh::{DeviceMesh, FakeWorld, Log, MeshShape, World};
use shardwise_parallel::{Module, Weights};
use shardwise_tensor::{Call, DType, Device, Memory, Result, ensure};

use crate::{Cache, Config, LanguageModel, Parallelism, Train, Trainer};

pub use hardware::Hardware;
pub use search::Ranking;

/// A dry run of training or generation. It needs no weights, and one thread plays any mesh.
///
/// ```
/// # use shardwise_models::{Config, Estimate};
/// let config: Config = r#"{
///     "model_type": "llama", "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008,
///     "num_hidden_layers": 2, "num_attention_heads": 32
/// }"#.parse()?;
/// let cost = Estimate::training(512, 2048).run(&config, &"fsdp=64,tp=8".parse()?)?;
/// assert!(cost.bytes_per_axis["tp"] > cost.bytes_per_axis["fsdp"]);
/// # Ok::<(), shardwise_tensor::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use = "nothing is estimated until `run` or `rank`"]
pub struct Estimate {
    batch: usize,
    seq_len: usize,
    /// `None` for training.
    new_tokens: Option<usize>,
    dtype: DType,
    parallelism: Parallelism,
    hardware: Hardware,
}

/// What the fullest rank needs for a step of training or for one new token.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Cost {
    /// The mesh.
    #[serde(serialize_with = "as_text")]
    pub mesh: MeshShape,
    /// The elements of all parameters of the whole model. Tied ones count once.
    pub parameters: usize,
    /// The most bytes that tensors hold at once.
    pub peak_bytes: usize,
    /// The parts of `peak_bytes`.
    pub peak_bytes_by_kind: Footprint,
    /// The number of collectives, by name.
    pub collectives_per_step: BTreeMap<&'static str, usize>,
    /// The bytes received along each axis. A collective over several counts under their names
    /// joined by commas.
    pub bytes_per_axis: BTreeMap<String, usize>,
    /// The floating-point operations of matrix products and attention.
    pub flops: u128,
    /// The time by the [`Hardware`] model.
    pub modelled_seconds: f64,
}

/// A peak of memory by kind, in bytes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Footprint {
    /// The weights, as they are stored.
    pub weights: usize,
    /// Their gradients, once backward has made them all.
    pub gradients: usize,
    /// The optimizer's state.
    pub optimizer: usize,
    /// Cached keys and values.
    pub kv_cache: usize,
    /// What the peak needs beyond the others: activations, gathered weights and buffers.
    pub activations: usize,
}

impl Estimate {
    /// A training step on `batch` rows of `seq_len` tokens in all, in f32.
    pub fn training(batch: usize, seq_len: usize) -> Self {
        let (parallelism, hardware) = (Parallelism::training(), Hardware::default());
        Self { batch, seq_len, new_tokens: None, dtype: DType::F32, parallelism, hardware }
    }

    /// Adding `new_tokens` to each of `batch` prompts of `seq_len` tokens, in f32. The peak covers
    /// all of it, and a step is the first token after the prompt's own pass.
    pub fn generation(batch: usize, seq_len: usize, new_tokens: usize) -> Self {
        let (new_tokens, parallelism) = (Some(new_tokens), Parallelism::inference());
        Self { new_tokens, parallelism, ..Self::training(batch, seq_len) }
    }

    /// The weights' dtype.
    pub fn dtype(self, dtype: DType) -> Self {
        Self { dtype, ..self }
    }

    /// How the model is spread over the mesh.
    pub fn parallelism(self, parallelism: Parallelism) -> Self {
        Self { parallelism, ..self }
    }

    /// The rates by which time is modelled.
    pub fn hardware(self, hardware: Hardware) -> Self {
        Self { hardware, ..self }
    }

    /// The cost on a mesh of this shape.
    #[track_caller]
    pub fn run(&self, config: &Config, shape: &MeshShape) -> Result<Cost> {
        let _call = Call::enter("Estimate::run");
        self.check(config)?;
        let play = |rank| {
            let world = FakeWorld::new(rank, shape.size()).device(Device::Meta).build()?;
            // The caller may be a rank itself, whose count this must stay out of.
            world.context().enter(|| self.run_in(&world, config, shape))
        };
        let (mut cost, others) = play(0)?;
        for rank in others {
            let (other, _) = play(rank)?;
            let modelled_seconds = cost.modelled_seconds.max(other.modelled_seconds);
            cost = Cost {
                modelled_seconds,
                ..if other.peak_bytes > cost.peak_bytes { other } else { cost }
            };
        }
        Ok(cost)
    }

    /// The cost on one rank, and the ranks of later stages that may have a higher one: the last, and
    /// the one with most layers.
    fn run_in(
        &self,
        world: &World,
        config: &Config,
        shape: &MeshShape,
    ) -> Result<(Cost, Vec<usize>)> {
        let memory = world.memory();
        let weights = Weights::random(&DeviceMesh::new(world, shape)?, 0).dtype(self.dtype);
        let mut model = LanguageModel::new(config, &weights)?;
        model.parallelize(&self.parallelism)?;
        model.materialize()?;

        let mut kinds = Footprint { weights: live_bytes(memory)?, ..Footprint::default() };
        let log = match self.new_tokens {
            None => self.train(&model, &mut kinds)?,
            Some(new_tokens) => self.generate(&model, new_tokens, &mut kinds)?,
        };
        let steady = [kinds.weights, kinds.gradients, kinds.optimizer, kinds.kv_cache];
        kinds.activations = steady.into_iter().fold(memory.peak(), usize::saturating_sub);
        exact(log.bytes(), "bytes to receive")?;

        let mut bytes_per_axis = BTreeMap::<_, usize>::new();
        for event in log.collectives() {
            *bytes_per_axis.entry(event.axes.join(",")).or_default() += event.bytes;
        }
        let sizes = model.parameters().into_iter().map(|param| param.shape().iter().product());
        let (pipeline, axis) = (model.pipeline(), shape.axis("pp").ok());
        let ranks = axis.map_or(1, |axis| shape.sizes()[axis]);
        let stride: usize = axis.map_or(1, |axis| shape.sizes()[axis + 1..].iter().product());
        let modules = |at: &usize| {
            pipeline.stages().iter().skip(*at).step_by(ranks).map(Vec::len).sum::<usize>()
        };
        let others =
            (1..ranks).rev().max_by_key(modules).into_iter().chain((1..ranks).last()).dedup();
        let busy = match self.new_tokens {
            None => 1.0 - pipeline.timetable(&self.ids(&model, 1)?)?.idle_share(),
            Some(_) => 1.0 / ranks as f64,
        };
        let cost = Cost {
            mesh: shape.clone(),
            parameters: exact(sizes.fold(0, usize::saturating_add), "parameters")?,
            peak_bytes: memory.peak(),
            collectives_per_step: log.counts(),
            bytes_per_axis,
            flops: log.flops(),
            modelled_seconds: self.hardware.seconds(&log, kinds.weights) / busy,
            peak_bytes_by_kind: kinds,
        };
        Ok((cost, others.map(|at| at * stride).collect()))
    }

    fn check(&self, config: &Config) -> Result<()> {
        let Self { batch, seq_len, dtype, .. } = *self;
        ensure!(batch > 0 && seq_len > 0, "a batch of {batch} x {seq_len} holds no token");
        ensure!(
            batch.checked_mul(seq_len).is_some_and(|tokens| tokens <= MAX_TOKENS),
            "a batch has at most 2^32 tokens, not {batch} x {seq_len}"
        );
        ensure!(self.new_tokens != Some(0), "a generation needs at least one new token");
        ensure!(dtype.is_float(), "a model's dtype is f32, bf16, f16 or f64, not {dtype}");
        config.check_positions(seq_len.saturating_add(self.new_tokens.map_or(0, |new| new - 1)))?;
        self.hardware.check()
    }

    fn train(&self, model: &LanguageModel, kinds: &mut Footprint) -> Result<Log> {
        let mut trainer = Trainer::new(model, &Train::new(self.batch, self.seq_len).eager(true))?;
        let world = model.mesh().world();
        let mut step = || {
            let ids = || self.ids(model, self.seq_len);
            // A training loop reads the loss, which is one more collective.
            trainer.step(&ids()?, &ids()?)?.loss.full_tensor().map(drop)
        };
        // The first step makes the optimizer's state, and teaches the prefetch its order.
        step()?;
        let log = world.record(step)?.1;
        let with_state = live_bytes(world.memory())?;
        drop(trainer);
        (kinds.gradients, kinds.optimizer) = (kinds.weights, with_state - world.memory().live());
        Ok(log)
    }

    fn generate(&self, model: &LanguageModel, new: usize, kinds: &mut Footprint) -> Result<Log> {
        let (world, mut cache) = (model.mesh().world(), Cache::new(self.seq_len + new - 1));
        let mut pass = |length| {
            let logits =
                || model.forward_cached(&self.ids(model, length)?, &mut cache)?.full_tensor();
            world.record(logits).map(|(_, log)| log)
        };
        let prompt = pass(self.seq_len)?;
        let log = if new > 1 { pass(1)? } else { prompt };
        let with_cache = live_bytes(world.memory())?;
        drop(cache);
        kinds.kv_cache = with_cache - world.memory().live();
        Ok(log)
    }

    fn ids(&self, model: &LanguageModel, length: usize) -> Result<DTensor> {
        DTensor::full_in(&model.batch_layout([self.batch, length])?, 0, DType::I64)
    }
}

/// Keeps the counts of bytes of any real model within 64 bits.
const MAX_TOKENS: usize = 1 << 32;

/// Refuses a count that has stuck at the top of its range.
fn exact(count: usize, what: &str) -> Result<usize> {
    ensure!(count < usize::MAX, "there are too many {what} to count: 2^64 or more");
    Ok(count)
}

/// The peak shows whether the count has ever overflowed.
fn live_bytes(memory: &Memory) -> Result<usize> {
    exact(memory.peak(), "bytes on a rank").map(|_| memory.live())
}

fn as_text<S: serde::Serializer>(shape: &MeshShape, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(shape)
}
