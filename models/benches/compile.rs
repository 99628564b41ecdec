//! How long it takes to record and compile a training step, by the number of layers.

use std::time::Instant;

use shardwise_mesh::{DeviceMesh, World};
use shardwise_models::{Config, LanguageModel, Parallelism, Train, Trainer};
use shardwise_parallel::Weights;
use shardwise_tensor::Result;

fn main() -> Result<()> {
    // The model is narrow and its peers are fake, so nearly all of the time is the host's.
    let world = World::fake(0, 16)?;
    let mesh = DeviceMesh::new(&world, [("fsdp", 4), ("tp", 4)])?;
    for layers in [8, 32, 128] {
        let config: Config = format!(
            r#"{{"model_type": "llama", "vocab_size": 320, "hidden_size": 64, "intermediate_size": 128,
                "num_hidden_layers": {layers}, "num_attention_heads": 32, "num_key_value_heads": 8}}"#
        )
        .parse()?;
        let mut model = LanguageModel::new(&config, &Weights::random(&mesh, 0))?;
        model.parallelize(&Parallelism::training())?;
        let (mut trainer, ids) =
            (Trainer::new(&model, &Train::new(4, 16))?, model.batch(vec![1; 64], [4, 16])?);
        print!("{layers} layers:");
        for what in ["first step", "recording", "recording and compiling", "replay"] {
            let started = Instant::now();
            trainer.step(&ids, &ids)?;
            print!(" {what} {:.1?};", started.elapsed());
        }
        println!(" {:?}", trainer.execution());
    }
    Ok(())
}
