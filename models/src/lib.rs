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
//! | `config`, `rope`, `window`, `json`, `pretrained` | reading what transformers saved |
//! | `hub` | a model's files, from a folder or the Hugging Face hub |
//! | `tokenizer` | between text and token ids |
//! | `model` | [`LanguageModel`], one type for all families |
//! | `llama`, `gpt2`, `attention` | the families' layers, and the KV cache |
//! | `parallelism`, `plans` | what each mesh axis does, and each family's tensor-parallel plan |
//! | `generate` | continuing a prompt |
//! | `train` | fine-tuning, with checkpoints and an export |
//! | `lineage` | which weights belong to a run |
//! | `estimate` | what a step costs on a mesh of any size |

mod attention;
mod config;
mod estimate;
mod generate;
mod gpt2;
#[cfg(feature = "hub")]
mod hub;
mod json;
mod lineage;
mod llama;
mod model;
mod parallelism;
mod plans;
mod pretrained;
mod rope;
#[cfg(feature = "tokenizer")]
mod tokenizer;
mod train;
mod window;

pub use attention::Cache;
pub use config::{Architecture, Config};
pub use estimate::{Cost, Estimate, Footprint, Hardware, Ranking};
pub use generate::{Generate, Generation, Stop};
#[cfg(feature = "hub")]
pub use hub::{Download, Source};
pub use model::LanguageModel;
pub use parallelism::Parallelism;
pub use pretrained::Pretrained;
#[cfg(feature = "tokenizer")]
pub use tokenizer::{TextStream, Tokenizer};
pub use train::{Progress, Step, Train, Trainer, Training, read_tokens};
