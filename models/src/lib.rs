//! Language models with their parallel plans, and the loops that run them.
//!
//! A model's code holds no sharding: it is written as for one device, and a [`Parallelism`] spreads
//! it over a mesh.
//!
//! ```no_run
//! # use shardwise_mesh::{DeviceMesh, launch};
//! # use shardwise_models::{Generate, Parallelism, Pretrained};
//! # use shardwise_tensor::DType;
//! let pretrained = Pretrained::open("SmolLM2-135M-Instruct")?;
//! launch(2, |world| {
//!     let mut model = pretrained.load(&DeviceMesh::new(&world, [("tp", 2)])?, DType::F32)?;
//!     model.parallelize(&Parallelism::inference())?;
//!     Ok(Generate::new(8).run(&model, &[504, 3575, 282, 4649, 314])?.tokens)
//! })?;
//! # Ok::<(), shardwise_tensor::Error>(())
//! ```
//!
//! | module | job |
//! |---|---|
//! | `json`, `decoding`, `rope`, `window`, `design` | parts of the settings that transformers saved |
//! | `config`, `families`, `family` | all of them, what each family reads from them, and which family they name |
//! | `layers`, `routing`, `cache`, `attention` | what the families build alike, the router loss, and the KV cache |
//! | `llama`, `gpt2` | the families' layers |
//! | `plans`, `positions`, `parallelism` | each family's tensor-parallel plan, how `cp` cuts a row, and what each mesh axis does |
//! | `adapter` | a LoRA's options, and peft's form of them |
//! | `lineage` | which weights belong to a run |
//! | `model` | [`LanguageModel`], one type for all families |
//! | `names`, `weight_files`, `pretrained` | a model's folder, and where and under which names it has its weights |
//! | `adapt` | putting an adapter on a model, and merging it in |
//! | `tokenizer` | between text and token ids, and chat templates |
//! | `hub` | a model's files, from a folder or the Hugging Face hub |
//! | `generate` | continuing prompts |
//! | `examples`, `train` | fine-tuning, with checkpoints and an export |
//! | `records` | files of examples and of prompts |
//! | `estimate` | what a step costs on a mesh of any size |

mod adapt;
mod adapter;
mod attention;
mod cache;
mod config;
mod decoding;
mod design;
mod estimate;
mod examples;
mod execution;
mod families;
mod family;
mod generate;
mod gpt2;
#[cfg(feature = "hub")]
mod hub;
mod json;
mod layers;
mod lineage;
mod llama;
mod model;
mod names;
mod parallelism;
mod plans;
mod positions;
mod pretrained;
#[cfg(feature = "tokenizer")]
mod records;
mod rope;
mod routing;
#[cfg(feature = "tokenizer")]
mod tokenizer;
mod train;
mod weight_files;
mod window;

pub use adapter::Adapter;
pub use cache::Cache;
pub use config::Config;
pub use design::{Architecture, Design};
pub use estimate::{Choice, Cost, Estimate, Footprint, Ranking, Search};
pub use examples::{Example, Examples};
pub use execution::Execution;
pub use families::Family;
pub use generate::{Generate, Generation, Generations, Stop};
#[cfg(feature = "hub")]
pub use hub::{Download, Source};
pub use json::Keys;
pub use model::LanguageModel;
pub use parallelism::Parallelism;
pub use pretrained::Pretrained;
#[cfg(feature = "tokenizer")]
pub use records::{Dataset, Prompt, Records, read_prompts};
pub use shardwise_mesh::Hardware;
#[cfg(feature = "tokenizer")]
pub use tokenizer::{Chat, TextStream, Tokenizer};
pub use train::{Data, LossScale, Progress, Step, Train, Trainer, Training, read_tokens};
