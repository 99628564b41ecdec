//! Pipelines and micro-batches of the stock models, against one device.

use shardwise_mesh::DeviceMesh;
use shardwise_models::{
    Estimate, Generate, LanguageModel, Parallelism, Pretrained, Train, read_tokens,
};
use shardwise_parallel::PipelineSchedule::{GPipe, Interleaved, OneFOneB};
use shardwise_parallel::{Pipeline, Recompute};
use shardwise_tensor::{DType, Result};
use tempfile::tempdir;

use crate::{assert_close, case, llama_with, on_mesh};

fn load(name: &str, mesh: &DeviceMesh, parallelism: &Parallelism) -> Result<LanguageModel> {
    let mut model = Pretrained::open(case("models").join(name))?.load(mesh, DType::F32)?;
    model.parallelize(parallelism).map(|()| model)
}

fn options(steps: u64) -> Train {
    Train::new(5, 11).learning_rate(0.003).steps(steps)
}

/// The loss and the norm of each step.
fn train(name: &str, shape: &str, parallelism: &Parallelism, options: &Train) -> Result<Vec<f32>> {
    let tokens = read_tokens(case("train.json"), |_| unreachable!())?;
    let run = on_mesh(shape, |mesh| options.run(&load(name, mesh, parallelism)?, &tokens, drop))?
        .remove(0);
    Ok(run
        .losses
        .iter()
        .zip(&run.grad_norms)
        .flat_map(|(&loss, &norm)| [loss as f32, norm as f32])
        .collect())
}

#[test]
fn each_family_trains_and_generates_as_on_one_device() -> Result<()> {
    for (name, shape, schedule, micro_batches, recompute) in [
        ("llama", "pp=2,fsdp=2", Interleaved, 3, Some(Recompute::new())),
        ("llama", "dp=2", OneFOneB, 7, None),
        ("qwen2", "pp=3,cp=2", OneFOneB, 2, None),
        ("gpt2", "tp=2,pp=2", GPipe, 5, Some(Recompute::selective())),
        ("mixtral", "pp=2,ep=2", OneFOneB, 3, None),
    ] {
        let pipeline = Pipeline::new().schedule(schedule).micro_batches(micro_batches);
        let training = Parallelism::training().pipeline(pipeline.clone()).recompute(recompute);
        let wanted = train(name, "tp=1", &Parallelism::training(), &options(2))?;
        assert_close(&train(name, shape, &training, &options(2))?, &wanted, (name, shape));

        let answer = |mesh: &DeviceMesh| {
            let model = load(name, mesh, &Parallelism::inference().pipeline(pipeline.clone()))?;
            Ok(Generate::new(4).run(&model, &[5, 6, 7])?.tokens)
        };
        let wanted = on_mesh("tp=1", answer)?.remove(0);
        assert!(
            on_mesh(shape, answer)?.iter().all(|tokens| *tokens == wanted),
            "{name} on {shape}"
        );
    }
    Ok(())
}

#[test]
fn a_checkpoint_and_an_export_move_between_pipelined_and_plain_meshes() -> Result<()> {
    let plain = Parallelism::training();
    let wanted = train("gpt2", "tp=1", &plain, &options(4))?;
    let folder = tempdir().unwrap();
    let (source, export) = (Pretrained::open(case("models/gpt2"))?, folder.path().join("export"));
    for (step, shape) in (1..).zip(["pp=3", "fsdp=2,tp=2", "pp=3"]) {
        let options =
            options(step).checkpoint(folder.path().join("checkpoint")).export(&source, &export);
        assert_close(
            &train("gpt2", shape, &plain, &options)?,
            &wanted[2 * step as usize - 2..][..2],
            shape,
        );
    }
    let tokens = read_tokens(case("train.json"), |_| unreachable!())?;
    let next = on_mesh("tp=1", |mesh| {
        options(1).run(
            &Pretrained::open(&export)?.load(mesh, DType::F32)?,
            &tokens[3 * 5 * 12..],
            drop,
        )
    })?;
    assert_close(&[next[0].losses[0] as f32], &wanted[6..7], "the export");
    Ok(())
}

#[test]
fn a_rank_holds_only_its_stage_and_the_micro_batches_in_flight() -> Result<()> {
    let config = llama_with(
        serde_json::json!({ "num_hidden_layers": 16, "hidden_size": 256, "intermediate_size": 512 }),
    )?;
    let cost = |shape: &str, pipeline: Pipeline| {
        let estimate =
            Estimate::training(32, 64).parallelism(Parallelism::training().pipeline(pipeline));
        estimate
            .run(&config, &shape.parse()?)
            .map(|cost| (cost.peak_bytes_by_kind, cost.flops as f64))
    };
    let parts = Pipeline::new().micro_batches(16);
    let (whole, flops) = cost("dp=1", Pipeline::new())?;
    let (fullest, _) = cost("pp=4", parts.clone().sizes([1, 2, 12, 1]))?;
    approx::assert_relative_eq!(
        fullest.weights as f64 / whole.weights as f64,
        0.75,
        max_relative = 0.02
    );
    // More micro-batches than a rank has rows give it no more work.
    assert_eq!(cost("dp=8", parts.clone())?.1, flops / 8.0);
    for (shape, pipeline, weights, activations) in [
        ("dp=1", parts.clone(), 1.0, 1.0 / 16.0),
        ("pp=4", parts.clone(), 0.25, 1.0 / 16.0),
        ("pp=4", parts.schedule(GPipe), 0.25, 0.25),
    ] {
        let (kinds, own_flops) = cost(shape, pipeline)?;
        approx::assert_relative_eq!(
            kinds.weights as f64 / whole.weights as f64,
            weights,
            max_relative = 0.02
        );
        approx::assert_relative_eq!(
            kinds.optimizer as f64 / whole.optimizer as f64,
            weights,
            max_relative = 0.02
        );
        approx::assert_relative_eq!(own_flops / flops, weights, max_relative = 0.02);
        let (peak, all) = (kinds.activations as f64, (whole.activations + whole.gradients) as f64);
        assert!(peak < 1.2 * activations * all, "{shape}: {kinds:?} of {whole:?}");
    }
    Ok(())
}
