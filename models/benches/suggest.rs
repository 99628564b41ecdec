//! How long `suggest_plan` takes for 80 layers, through forward and backward.

use std::time::Instant;

use shardwise_dtensor::DTensor;
use shardwise_models::{Config, LanguageModel};
use shardwise_parallel::{Weights, suggest_plan};
use shardwise_tensor::{DType, Result};

const LLAMA: &str = r#"{"model_type": "llama", "vocab_size": 128256, "hidden_size": 8192,
    "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64,
    "num_key_value_heads": 8}"#;
const GPT2: &str =
    r#"{"model_type": "gpt2", "vocab_size": 50257, "n_embd": 12288, "n_layer": 80, "n_head": 96}"#;

fn main() -> Result<()> {
    for (name, config) in [("Llama", LLAMA), ("GPT-2", GPT2)] {
        let config: Config = config.parse()?;
        for shape in ["tp=8", "tp=7"] {
            let start = Instant::now();
            let plan = suggest_plan(
                &shape.parse()?,
                |mesh| LanguageModel::new(&config, &Weights::random(mesh, 0).dtype(DType::BF16)),
                |model, _| {
                    let ids = DTensor::full_in(&model.batch_layout([8, 1024])?, 0, DType::I64)?;
                    model.loss(&ids, &ids)?.backward()
                },
            )?;
            println!("{name} on {shape}: {:.2?}\n{plan}\n", start.elapsed());
        }
    }
    Ok(())
}
