//! Adapters: what is trained, saved and exported.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use shardwise_mesh::{DeviceMesh, World};
use shardwise_models::{
    Adapter, Data, Generate, Parallelism, Pretrained, Train, Trainer, Training,
};
use shardwise_parallel::{Checkpoint, Module, Optimizer};
use shardwise_tensor::{DType, Result};
use tempfile::{TempDir, tempdir};

use crate::tune::{examples, prepared};
use crate::{assert_close, assert_refused, case, cases, narrowed, on_mesh};

fn run(name: &str, shape: &str, adapter: Option<&Adapter>, options: &Train) -> Result<Training> {
    let (training, held_out) = (examples("data/ids.jsonl"), examples("data/ids-eval.jsonl"));
    let data = Data::from(&training).evaluated_on(&held_out);
    Ok(on_mesh(shape, |mesh| {
        options.run(&prepared(name, mesh, adapter, &Parallelism::training())?, data, drop)
    })?
    .remove(0))
}

fn options(steps: u64) -> Train {
    Train::new(7, 16).learning_rate(0.02).steps(steps)
}

/// A copy of one of peft's adapters, with some options changed.
fn saved_with(changes: Value) -> TempDir {
    let (folder, source) = (tempdir().unwrap(), case("adapters/qwen3"));
    let mut config: Value =
        serde_json::from_slice(&fs::read(source.join("adapter_config.json")).unwrap()).unwrap();
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    fs::write(folder.path().join("adapter_config.json"), config.to_string()).unwrap();
    fs::copy(
        source.join("adapter_model.safetensors"),
        folder.path().join("adapter_model.safetensors"),
    )
    .unwrap();
    folder
}

#[test]
fn generation_with_one_of_pefts_gives_its_answer() -> Result<()> {
    let answers =
        cases::<Value>("generate.jsonl").into_iter().filter(|case| case["adapter"].is_string());
    for (answer, shape) in answers.zip(["tp=3", "pp=2,tp=2"]) {
        let (adapter, name) = (
            Adapter::open(case(answer["adapter"].as_str().unwrap()))?,
            answer["model"].as_str().unwrap(),
        );
        let prompt: Vec<u32> = serde_json::from_value(answer["prompt_tokens"].clone()).unwrap();
        let got = on_mesh(shape, |mesh| {
            let model = prepared(
                &name["models/".len()..],
                mesh,
                Some(&adapter),
                &Parallelism::inference(),
            )?;
            Generate::new(12).run(&model, &prompt)
        })?;
        assert_eq!(json!(got[0].tokens), answer["tokens"]);
    }
    Ok(())
}

#[test]
fn it_adds_no_collective_that_grows_with_the_tokens() -> Result<()> {
    let added = |dtype, length: usize| {
        let bytes = |adapter: Option<&Adapter>| {
            let ranks = on_mesh("tp=2", |mesh| {
                let model =
                    prepared("deep", mesh, adapter, &Parallelism::training().compute_dtype(dtype))?;
                // With the embedding trained, both models send gradients all the way back.
                model.parameters().iter().for_each(|param| param.unfreeze());
                let ids = model.batch(vec![1; length], [1, length])?;
                Ok(mesh.world().record(|| model.loss(&ids, &ids)?.backward())?.1.bytes())
            });
            Result::Ok(ranks?[0])
        };
        Result::Ok(bytes(Some(&Adapter::new(3)))? - bytes(None)?)
    };
    assert_eq!([added(DType::F32, 40)?, added(DType::BF16, 40)?], [0, 0]);
    Ok(())
}

#[test]
fn the_models_own_weights_get_no_gradient_no_state_and_no_place_in_a_checkpoint() -> Result<()> {
    let adapter = Adapter::new(2).targets(["v_proj"]);
    on_mesh("fsdp=2,tp=2", |mesh| {
        let model = prepared("deep", mesh, Some(&adapter), &Parallelism::training())?;
        let ids = model.batch((0..12).collect(), [2, 6])?;
        model.loss(&ids, &ids)?.backward()?;
        for (path, param) in model.named_parameters() {
            assert_eq!(param.grad()?.is_some(), path.contains(".lora_"), "{path}");
        }
        assert_eq!(Trainer::new(&model, &options(1))?.optimizer().parameters().len(), 2 * 5);
        Ok(())
    })?;
    let folder = tempdir().unwrap();
    let first = run("deep", "fsdp=2,tp=2", Some(&adapter), &options(2).checkpoint(folder.path()))?;
    let saved = Checkpoint::open(&DeviceMesh::new(&World::solo(), [("tp", 1)])?, &folder)?;
    assert!(saved.tensors().all(|(name, ..)| name.contains(".v_proj.lora_")));

    let resume = |adapter: Option<&Adapter>| {
        run("deep", "pp=3", adapter, &options(4).checkpoint(folder.path()))
    };
    assert_refused(resume(None), "its adapter is of rank 2");
    assert_refused(
        resume(Some(&adapter.clone().alpha(1.0))),
        "its adapter is of rank 2 and scale 2.0",
    );
    let losses = [first.losses, resume(Some(&adapter))?.losses].concat();
    assert_close(
        &narrowed(&losses),
        &narrowed(&run("deep", "tp=1", Some(&adapter), &options(4))?.losses),
        "resumed",
    );
    Ok(())
}

#[test]
fn both_kinds_of_export_give_the_loss_of_the_run() -> Result<()> {
    for (name, shape) in [("gpt2", "tp=3"), ("gemma3", "pp=2,fsdp=2"), ("qwen3_moe", "ep=2,tp=2")] {
        let source = Pretrained::open(case("models").join(name))?;
        let [adapter, whole, checkpoint] = [(); 3].map(|()| tempdir().unwrap());
        // Each export replaces the one of its kind before, which is of the same run.
        for (steps, merges) in [(1, false), (2, false), (3, true), (3, false)] {
            let folder = if merges { &whole } else { &adapter };
            let exporting = options(steps)
                .checkpoint(checkpoint.path())
                .export(&source, folder.path())
                .merge(merges);
            let wanted = run(name, shape, Some(&Adapter::new(3)), &exporting)?.eval_losses;
            let got = match merges {
                true => run(folder.path().to_str().unwrap(), "tp=1", None, &options(0))?,
                false => run(name, "tp=2", Some(&Adapter::open(folder)?), &options(0))?,
            };
            assert_close(&narrowed(&got.eval_losses), &narrowed(&wanted), (name, steps));
            let has = |file: &str| folder.path().join(file).exists();
            assert_eq!([has("config.json"), has("adapter_config.json")], [merges, !merges]);
        }
        for (folder, cause) in [(adapter, "which another run exported"), (whole, "holds a model")] {
            let other = options(1).export(&source, folder.path());
            assert_refused(run(name, "tp=1", Some(&Adapter::new(3)), &other), cause);
        }
    }
    Ok(())
}

#[test]
fn an_export_never_replaces_the_model_under_its_adapter() -> Result<()> {
    let folder = tempdir().unwrap();
    for file in ["config.json", "model.safetensors"] {
        fs::copy(case("models/deep").join(file), folder.path().join(file)).unwrap();
    }
    let in_place = options(1).export(&Pretrained::open(&folder)?, folder.path()).overwrite(true);
    assert_refused(
        run(folder.path().to_str().unwrap(), "tp=1", Some(&Adapter::new(1)), &in_place),
        "on which the adapter builds",
    );
    Ok(())
}

#[test]
fn an_option_that_is_not_applied_is_refused_by_name() -> Result<()> {
    let use_it = |folder: &Path| run("qwen3", "tp=1", Some(&Adapter::open(folder)?), &options(0));
    for (key, value) in [
        ("use_dora", json!(true)),
        ("peft_type", json!("IA3")),
        ("bias", json!("all")),
        ("modules_to_save", json!(["lm_head"])),
        ("alpha_pattern", json!({"q_proj": 1})),
        ("init_lora_weights", json!("pissa")),
        ("lora_dropout", json!(0.1)),
        ("of_a_later_version", json!(1)),
    ] {
        assert_refused(use_it(saved_with(json!({key: value})).path()), key);
    }
    assert_refused(use_it(saved_with(json!({"r": 4})).path()), "lora_A");
    assert_refused(
        use_it(saved_with(json!({"target_modules": ["q_proj"]})).path()),
        "down_proj.lora_A",
    );
    assert_refused(
        run("deep", "tp=1", Some(&Adapter::new(2).targets(["proj"])), &options(0)),
        "this model's are q_proj",
    );

    let stabilized =
        use_it(saved_with(json!({"use_rslora": true, "lora_alpha": 5.0 / 3_f64.sqrt()})).path())?;
    assert_close(
        &narrowed(&stabilized.eval_losses),
        &narrowed(&use_it(&case("adapters/qwen3"))?.eval_losses),
        "rslora",
    );
    Ok(())
}
