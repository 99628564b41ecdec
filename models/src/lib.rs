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
//! | `hub` | a model's files, from a folder or the Hugging Face hub |
//! | `tokenizer` | between text and token ids |
//! | `config`, `family`, `rope`, `window`, `decoding`, `json` | the settings that transformers saved |
//! | `pretrained`, `weight_files`, `names` | a model's folder, and where and under which names it has its weights |
//! | `layers` | what the families build alike |
//! | `model` | [`LanguageModel`], one type for all families |
//! | `llama`, `gpt2`, `attention` | the families' layers, and the KV cache |
//! | `parallelism`, `plans` | what each mesh axis does, and each family's tensor-parallel plan |
//! | `generate`, `penalty` | continuing a prompt |
//! | `train` | fine-tuning, with checkpoints and an export |
//! | `lineage` | which weights belong to a run |
//! | `estimate` | what a step costs on a mesh of any size |

mod attention;
mod config;
mod decoding;
mod estimate;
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
mod penalty;
mod plans;
mod pretrained;
mod rope;
#[cfg(feature = "tokenizer")]
mod tokenizer;
mod train;
mod weight_files;
mod window;

pub use attention::Cache;
pub use config::Config;
pub use estimate::{Cost, Estimate, Footprint, Hardware, Ranking};
pub use family::Architecture;
pub use generate::{Generate, Generation, Stop};
#[cfg(feature = "hub")]
pub use hub::{Download, Source};
pub use model::LanguageModel;
pub use parallelism::Parallelism;
pub use pretrained::Pretrained;
#[cfg(feature = "tokenizer")]
pub use tokenizer::{TextStream, Tokenizer};
pub use train::{LossScale, Progress, Step, Train, Trainer, Training, read_tokens};
