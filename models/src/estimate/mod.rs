//! What a model costs on a mesh of any size, found by running it without values.
//!
//! No figure that is reported has a formula: ranks run the real step on the fake backend, with
//! shape-only tensors, and the timeline and the count of memory do the rest.
//!
//! | module | job |
//! |---|---|
//! | `rank` | one rank's dry run |
//! | `stages` | which ranks of a pipeline to run, and with which layers |
//! | `choices` | the meshes and options that a search considers |
//! | `layer` | what one layer takes under `ep`, `cp` and `tp` alone |
//! | `floor` | the least time and memory that a choice can take |
//! | `frontier` | which choice to run next |
//! | `search` | runs choices until no other can win |

mod choices;
mod floor;
mod frontier;
mod layer;
mod rank;
mod search;
mod stages;

use std::collections::BTreeMap;

use serde::Serialize;
use shardwise_mesh::seam::Rates;
use shardwise_mesh::{Hardware, MeshShape};
use shardwise_tensor::{Call, DType, Result, ensure};

use crate::{Config, Parallelism};

pub use choices::{Choice, Search};
pub use search::Ranking;
use stages::Model;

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
    search: Search,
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
    /// The bytes that it copies to its host for a save in the background.
    pub save_bytes: usize,
    /// The number of collectives, by name.
    pub collectives_per_step: BTreeMap<&'static str, usize>,
    /// The bytes received along each axis. A collective over several counts under their names
    /// joined by commas.
    pub bytes_per_axis: BTreeMap<String, usize>,
    /// The floating-point operations of matrix products and attention.
    pub flops: u128,
    /// The time of the step on all ranks, by the rates of the [`Hardware`].
    pub modelled_seconds: f64,
    /// The tokens of the step, over that time and the number of ranks.
    pub tokens_per_s_per_rank: f64,
    /// The options that [`Search::All`] chose beside the mesh.
    #[serde(skip)]
    pub choice: Option<Choice>,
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
        Self {
            batch,
            seq_len,
            new_tokens: None,
            dtype: DType::F32,
            parallelism,
            hardware,
            search: Search::Meshes,
        }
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

    /// What [`rank`](Self::rank) chooses among.
    pub fn search(self, search: Search) -> Self {
        Self { search, ..self }
    }

    /// The cost on a mesh of this shape.
    #[track_caller]
    pub fn run(&self, config: &Config, shape: &MeshShape) -> Result<Cost> {
        let _call = Call::enter("Estimate::run");
        self.on_mesh(&Model::new(self, config)?, shape).map(|(cost, _)| cost)
    }

    /// That of products.
    fn compute_dtype(&self) -> DType {
        self.parallelism.compute_dtype.unwrap_or(self.dtype)
    }

    /// Refuses a workload that can't be, and gives the rates.
    fn check(&self, config: &Config) -> Result<Rates> {
        let Self { batch, seq_len, dtype, .. } = *self;
        ensure!(batch > 0 && seq_len > 0, "a batch of {batch} x {seq_len} holds no token");
        ensure!(
            batch.checked_mul(seq_len).is_some_and(|tokens| tokens <= MAX_TOKENS),
            "a batch has at most 2^32 tokens, not {batch} x {seq_len}"
        );
        ensure!(self.new_tokens != Some(0), "a generation needs at least one new token");
        ensure!(dtype.is_float(), "a model's dtype is f32, bf16, f16 or f64, not {dtype}");
        config.check_positions(seq_len.saturating_add(self.new_tokens.map_or(0, |new| new - 1)))?;
        Rates::new(&self.hardware)
    }
}

/// Keeps the counts of bytes of any real model within 64 bits.
const MAX_TOKENS: usize = 1 << 32;

/// Refuses a count that has stuck at the top of its range.
fn exact(count: usize, what: &str) -> Result<usize> {
    ensure!(count < usize::MAX, "there are too many {what} to count: 2^64 or more");
    Ok(count)
}

fn as_text<S: serde::Serializer>(shape: &MeshShape, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(shape)
}
