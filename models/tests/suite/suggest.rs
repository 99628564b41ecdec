//! Suggested plans against the written ones. The search sees no name that it could know.

use serde_json::json;
use shardwise_dtensor::{DTensor, no_grad};
use shardwise_mesh::{DeviceMesh, FakeWorld, MeshShape};
use shardwise_models::{Config, LanguageModel, Parallelism};
use shardwise_parallel::{Module, Weights, parallelize_module, reduce_gradients, suggest_plan};
use shardwise_tensor::{DType, Device, Result};

use crate::llama_with;

#[derive(Module)]
struct Renamed {
    x: LanguageModel,
}

fn assert_moves_no_more(config: &Config, shape: &str, trains: bool) -> Result<()> {
    let build = |mesh: &DeviceMesh| {
        Ok(Renamed { x: LanguageModel::new(config, &Weights::random(mesh, 0).dtype(DType::BF16))? })
    };
    let run = |Renamed { x: model }: &Renamed, _: &DeviceMesh| {
        let ids = DTensor::full_in(&model.batch_layout([4, 840])?, 0, DType::I64)?;
        match trains {
            true => model
                .loss(&ids, &ids)?
                .backward()
                .and_then(|()| reduce_gradients(&model.parameters())),
            false => no_grad(|| model.forward(&ids)).map(drop),
        }
    };
    let shape: MeshShape = shape.parse()?;
    let cost = |cut: &dyn Fn(&mut Renamed, &DeviceMesh) -> Result<()>| {
        let world = FakeWorld::new(0, shape.size()).device(Device::Meta).build()?;
        let mesh = DeviceMesh::new(&world, &shape)?;
        let mut model = build(&mesh)?;
        cut(&mut model, &mesh)?;
        world.record(|| run(&model, &mesh)).map(|((), log)| (log.bytes(), log.flops()))
    };
    let how = if trains { Parallelism::training() } else { Parallelism::inference() };
    let (plan, written) =
        (suggest_plan(&shape, build, run)?, cost(&|model, _| model.x.parallelize(&how))?);
    let found = cost(&|model, mesh| parallelize_module(model, mesh, &plan))?;
    assert!(
        found.0 <= written.0 && found.1 <= written.1,
        "{found:?}, not {written:?}, on {shape}: {plan}"
    );
    Ok(())
}

#[test]
fn a_suggested_plan_moves_and_computes_no_more_than_the_written_one() -> Result<()> {
    let llama =
        llama_with(json!({"vocab_size": 128_256, "hidden_size": 8192, "intermediate_size": 28672,
        "num_hidden_layers": 3, "num_attention_heads": 64, "num_key_value_heads": 8,
        "max_position_embeddings": 1024}))?;
    let gpt2 = json!({"model_type": "gpt2", "vocab_size": 50257, "n_embd": 12288, "n_layer": 3,
        "n_head": 96, "n_positions": 1024});
    for config in [llama, gpt2.to_string().parse()?] {
        for shape in ["tp=3", "tp=7", "tp=8"] {
            [false, true]
                .into_iter()
                .try_for_each(|trains| assert_moves_no_more(&config, shape, trains))?;
        }
    }
    Ok(())
}
