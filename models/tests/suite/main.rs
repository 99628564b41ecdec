//! The models against transformers' answers in `tests/cases`, and against one device.
//!
//! `SHARDWISE_TEST_DEVICE` picks the device: `cpu` (the default) or `cuda`.

mod adapters;
mod batches;
mod config;
mod context;
mod decoding;
mod estimate;
mod families;
mod files;
mod generate;
mod keys;
mod layouts;
mod memory;
mod pipelines;
mod plans;
#[cfg(feature = "tokenizer")]
mod records;
mod replay;
mod search;
mod suggest;
#[cfg(feature = "tokenizer")]
mod tokenizer;
mod train;
mod tune;
mod window;

use std::env;
use std::fmt::Debug;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use shardwise_mesh::{DeviceKind, DeviceMesh, Launch, MeshShape};
use shardwise_models::{Config, LanguageModel, Parallelism, Pretrained};
use shardwise_tensor::{DType, Result};

fn case(name: impl AsRef<Path>) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/cases").join(name)
}

/// The lines of a file of cases.
fn cases<T: DeserializeOwned>(name: &str) -> Vec<T> {
    let text = std::fs::read_to_string(case(name)).unwrap();
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn narrowed(values: &[f64]) -> Vec<f32> {
    values.iter().map(|&value| value as f32).collect()
}

fn launcher(shape: &MeshShape) -> Result<Launch> {
    let device = env::var("SHARDWISE_TEST_DEVICE").map_or(Ok(DeviceKind::Cpu), |d| d.parse())?;
    Ok(Launch::new(shape.size()).device(device))
}

/// What `body` gives on each rank of a mesh.
fn on_mesh<T: Send>(shape: &str, body: impl Fn(&DeviceMesh) -> Result<T> + Sync) -> Result<Vec<T>> {
    let shape: MeshShape = shape.parse()?;
    launcher(&shape)?.run(|world| body(&DeviceMesh::new(&world, &shape)?))
}

/// One of the tiny models, ready to generate.
fn tiny(name: &str, mesh: &DeviceMesh) -> Result<LanguageModel> {
    let mut model = Pretrained::open(case("models").join(name))?.load(mesh, DType::F32)?;
    model.parallelize(&Parallelism::inference())?;
    Ok(model)
}

/// A small Llama's configuration, with some keys changed.
fn llama_with(changes: Value) -> Result<Config> {
    let mut config = json!({
        "model_type": "llama", "vocab_size": 13, "hidden_size": 24, "intermediate_size": 10,
        "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 64,
    });
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    config.to_string().parse()
}

#[track_caller]
fn assert_close(got: &[f32], wanted: &[f32], what: impl Debug) {
    let close = |(a, b): (&f32, &f32)| (a - b).abs() <= 1e-4 * b.abs().max(1.0);
    let all_close = got.len() == wanted.len() && got.iter().zip(wanted).all(close);
    assert!(all_close, "{what:?}: got {got:?}, wanted {wanted:?}");
}

#[track_caller]
fn assert_refused<T: Debug>(result: Result<T>, cause: &str) {
    let error = result.unwrap_err();
    assert!(error.message().contains(cause) && !error.message().contains('\n'), "{error}");
}
