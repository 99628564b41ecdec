use serde_json::json;
use shardwise_dtensor::{DTensor, strict};
use shardwise_mesh::{DeviceMesh, Log, MeshShape, World, verify};
use shardwise_models::{Config, LanguageModel, Parallelism};
use shardwise_parallel::{AdamW, Module, Optimizer, Weights};
use shardwise_tensor::{DType, Result};

use crate::{assert_close, assert_refused, case, llama_with, on_mesh};

fn model(config: &Config, mesh: &DeviceMesh, how: &Parallelism) -> Result<LanguageModel> {
    let mut model = LanguageModel::new(config, &Weights::random(mesh, 3))?;
    model.parallelize(how)?;
    Ok(model)
}

fn on_fake(config: &Config, rank: usize, shape: &str) -> Result<LanguageModel> {
    let shape: MeshShape = shape.parse()?;
    model(
        config,
        &DeviceMesh::new(&World::fake(rank, shape.size())?, &shape)?,
        &Parallelism::training(),
    )
}

/// Forward and backward on 3 rows of 5 tokens, which no mesh here divides.
fn backward(model: &LanguageModel) -> Result<DTensor> {
    let ids = |step: i64| model.batch((0..15).map(|at| at * step % 13).collect(), [3, 5]);
    let loss = model.loss(&ids(5)?, &ids(7)?)?;
    loss.backward().map(|()| loss)
}

fn step(model: &LanguageModel) -> Result<Log> {
    let mut optimizer = AdamW::new(model.parameters(), 1e-3);
    let step = || {
        backward(model)?.full_tensor()?;
        optimizer.clip_and_step(1.0)
    };
    Ok(model.mesh().world().record(step)?.1)
}

/// The loss, then each parameter's gradient.
fn results(config: &Config, shape: &str, how: &Parallelism) -> Result<Vec<(String, Vec<f32>)>> {
    let ranks = on_mesh(shape, |mesh| {
        let model = model(config, mesh, how)?;
        let mut results = vec![("loss".to_owned(), backward(&model)?.to_vec()?)];
        for (path, param) in model.named_parameters() {
            results.push((path, param.grad()?.unwrap().to_vec()?));
        }
        Ok(results)
    });
    Ok(ranks?.pop().unwrap())
}

fn assert_as_on_one_device(config: &Config, shapes: &[&str], how: Parallelism) -> Result<()> {
    let wanted = results(config, "tp=1", &how)?;
    for shape in shapes {
        for ((path, got), (_, wanted)) in results(config, shape, &how)?.iter().zip(&wanted) {
            assert_close(got, wanted, (shape, path));
        }
    }
    Ok(())
}

fn same_everywhere(config: &Config, shapes: &[&str]) -> Result<()> {
    assert_as_on_one_device(config, shapes, Parallelism::training())
}

fn tiny_config(name: &str) -> Result<Config> {
    Config::read(case("models").join(name).join("config.json"))
}

#[test]
fn heads_need_not_divide_among_the_ranks() -> Result<()> {
    same_everywhere(&llama_with(json!({}))?, &["tp=3", "tp=5"])
}

#[test]
fn ranks_may_outnumber_the_kv_heads() -> Result<()> {
    same_everywhere(&llama_with(json!({"num_key_value_heads": 1}))?, &["tp=2", "tp=3", "tp=7"])
}

#[test]
fn features_and_vocabulary_need_not_divide_among_the_ranks() -> Result<()> {
    let config = llama_with(json!({"hidden_size": 7, "head_dim": 4, "intermediate_size": 3,
        "attention_bias": true, "mlp_bias": true, "tie_word_embeddings": true}))?;
    same_everywhere(&config, &["tp=2", "tp=4"])
}

#[test]
fn every_axis_gives_the_gradients_of_one_device() -> Result<()> {
    let shapes =
        ["dp=2", "fsdp=4", "cp=3", "tp=2,cp=2", "dp=2,fsdp=2,cp=2,tp=2", "fsdp=2,tp=2,tp2=2"];
    ["qwen2", "gpt2"].iter().try_for_each(|name| same_everywhere(&tiny_config(name)?, &shapes))
}

#[test]
fn experts_give_the_gradients_of_one_device() -> Result<()> {
    let shapes = ["tp=3", "ep=2", "ep=7", "ep=3,tp=2", "dp=2,ep=2", "ep=2,fsdp=2,cp=2,tp=2"];
    same_everywhere(&tiny_config("mixtral")?, &shapes)
}

#[test]
fn options_change_no_gradient() -> Result<()> {
    let how = Parallelism::training().sequence_parallel(false).reshard_after_forward(false);
    assert_as_on_one_device(&tiny_config("llama")?, &["fsdp=2,tp=2"], how)
}

#[test]
fn bf16_compute_keeps_f32_weights_and_gradients_on_any_mesh() -> Result<()> {
    for name in ["llama", "gpt2", "mixtral"] {
        let config = tiny_config(name)?;
        let exact = results(&config, "tp=1", &Parallelism::training())?[0].1[0];
        for shape in ["tp=1", "dp=2", "fsdp=2,tp=2"] {
            let how = Parallelism::training().compute_dtype(DType::BF16);
            let error = (results(&config, shape, &how)?[0].1[0] - exact).abs() / exact;
            assert!(error > 0.0 && error < 0.02, "{name} on {shape} is off by {error}");
        }
    }
    Ok(())
}

#[test]
fn two_tensor_axes_cut_keys_and_values_on_the_first_alone() -> Result<()> {
    let config = llama_with(json!({"num_attention_heads": 12, "num_key_value_heads": 3,
        "head_dim": 2, "attention_bias": true}))?;
    let model = on_fake(&config, 5, "tp=3,tp2=2")?;
    let held = |name: &str| {
        let path = format!("model.layers.0.self_attn.{name}.weight");
        let (_, param) = model.named_parameters().into_iter().find(|(at, _)| *at == path).unwrap();
        param.layout().held()[0][0].clone()
    };
    assert_eq!([held("q_proj"), held("k_proj"), held("v_proj")], [20..24, 4..6, 4..6]);
    same_everywhere(&config, &["tp=3,tp2=2", "tp2=3,tp=2", "tp=4,tp2=2"])
}

#[test]
fn tensor_parallel_plans_ask_for_every_collective() -> Result<()> {
    for name in ["llama", "gpt2", "mixtral"] {
        for shape in ["tp=2", "tp=7", "fsdp=2,tp=2,tp2=2"] {
            let model = on_fake(&tiny_config(name)?, 0, shape)?;
            strict(|| backward(&model))?;
        }
    }
    Ok(())
}

#[test]
fn a_step_of_two_layers_on_fsdp_and_tp_takes_at_most_34_collectives() -> Result<()> {
    for name in ["llama", "qwen2"] {
        let config = tiny_config(name)?;
        let real =
            on_mesh("fsdp=2,tp=2", |mesh| step(&model(&config, mesh, &Parallelism::training())?))?;
        assert!(real[0].total() <= 34, "{name}:\n{}", real[0]);
        assert_eq!(step(&on_fake(&config, 0, "fsdp=2,tp=2")?)?.counts(), real[0].counts());
    }
    Ok(())
}

#[test]
fn the_logits_are_never_gathered() -> Result<()> {
    let log = step(&on_fake(&llama_with(json!({"vocab_size": 50_000}))?, 0, "tp=2")?)?;
    assert!(log.bytes() < 50_000, "{log}");
    Ok(())
}

#[test]
fn a_dry_run_of_uneven_experts_has_one_schedule_on_all_ranks() -> Result<()> {
    let config = tiny_config("mixtral")?;
    let counts = verify(4, |world| {
        let mesh = DeviceMesh::new(&world, [("ep", 2), ("tp", 2)])?;
        Ok(step(&model(&config, &mesh, &Parallelism::training())?)?.counts()["all_to_all"])
    })?;
    assert_eq!(counts, [10; 4]);
    Ok(())
}

#[test]
fn a_mesh_that_the_model_cannot_use_is_refused() -> Result<()> {
    let config = llama_with(json!({}))?;
    assert_refused(on_fake(&config, 0, "dp=2,sp=2"), "no use for the axis \"sp\"");
    assert_refused(on_fake(&config, 0, "ep=2"), "this model has none");
    assert_refused(on_fake(&config, 0, "tp=2")?.parallelize(&Parallelism::training()), "already");
    Ok(())
}
