//! Compiled steps, recomputed ones, and work on a thread that a rank has spawned.

use serde_json::json;
use shardwise_dtensor::{DTensor, checkpoint, compile};
use shardwise_models::{
    Adapter, Cache, Generate, LanguageModel, Parallelism, Pretrained, Train, Training,
};
use shardwise_parallel::{Module, Pipeline, Recompute, Weights};
use shardwise_tensor::{DType, Result};

use crate::{assert_close, assert_refused, case, llama_with, narrowed, on_mesh, tiny};

fn bits(tensor: &DTensor) -> Result<Vec<u32>> {
    Ok(tensor.to_dtype(DType::F32)?.to_vec()?.into_iter().map(f32::to_bits).collect())
}

fn ids(model: &LanguageModel, step: i64) -> Result<DTensor> {
    model.batch((0..15).map(|at| at * step % 11).collect(), [3, 5])
}

fn trained(
    name: &str,
    mesh: &str,
    parallelism: &Parallelism,
    adapts: bool,
    eager: bool,
) -> Result<Vec<Training>> {
    let tokens = Vec::from_iter((0..400).map(|at| at * at % 11));
    on_mesh(mesh, |mesh| {
        let mut model = Pretrained::open(case("models").join(name))?.load(mesh, DType::F32)?;
        adapts.then(|| model.adapt(&Adapter::new(2))).transpose()?;
        model.parallelize(parallelism)?;
        Train::new(5, 7)
            .steps(6)
            .learning_rate(1e-3)
            .warmup(6)
            .eager(eager)
            .run(&model, &tokens, drop)
    })
}

#[test]
fn compiled_training_has_the_losses_and_the_peak_of_eager_training() -> Result<()> {
    let (plain, parts) = (Parallelism::training, Pipeline::new().micro_batches(3));
    for (name, mesh, parallelism, adapts) in [
        ("llama", "tp=1", plain(), false),
        ("gpt2", "dp=2,cp=2", plain(), false),
        ("llama", "fsdp=3,tp=2", plain().compute_dtype(DType::BF16), false),
        ("llama", "fsdp=2", plain().recompute(Recompute::new()).pipeline(parts.clone()), true),
        ("gpt2", "pp=2,tp=2", plain().pipeline(parts), false),
        ("gemma3", "pp=3", plain().compute_dtype(DType::F16), true),
    ] {
        let [compiled, eager] =
            [false, true].map(|eager| trained(name, mesh, &parallelism, adapts, eager));
        for (compiled, eager) in compiled?.iter().zip(eager?) {
            assert_eq!(compiled.execution.eager_because, None, "{name} on {mesh}");
            assert_close(&narrowed(&compiled.losses), &narrowed(&eager.losses), (name, mesh));
            assert!(compiled.kernels_per_step < eager.kernels_per_step, "{name} on {mesh}");
            // A GPU's arena may have this much room to spare.
            let slack =
                if std::env::var_os("SHARDWISE_TEST_DEVICE").is_some() { 64 << 10 } else { 0 };
            assert!(
                compiled.peak_bytes <= eager.peak_bytes * 21 / 20 + slack,
                "{name} on {mesh}: {} bytes against {}",
                compiled.peak_bytes,
                eager.peak_bytes
            );
        }
    }
    Ok(())
}

#[test]
fn a_model_that_routes_on_the_host_runs_eagerly_and_says_so() -> Result<()> {
    for run in trained("mixtral", "ep=2", &Parallelism::training(), false, false)? {
        assert!(
            !run.execution.compiled
                && run.execution.eager_because.unwrap().contains("the host read a value")
        );
    }
    Ok(())
}

#[test]
fn one_more_layer_adds_ten_kernel_calls_to_a_token() -> Result<()> {
    let calls = |layers: usize| {
        let config = llama_with(json!({"num_hidden_layers": layers}))?;
        on_mesh("tp=1", |mesh| {
            let model = LanguageModel::new(&config, &Weights::random(mesh, 0))?;
            let [compiled, eager] = [false, true]
                .map(|eager| Generate::new(9).stop_tokens([]).eager(eager).run(&model, &[1, 2]));
            let (compiled, eager) = (compiled?, eager?);
            assert_close(&compiled.logprobs, &eager.logprobs, layers);
            Ok(compiled.kernels_per_token)
        })
    };
    assert_eq!(calls(3)?[0] - calls(2)?[0], 10);
    Ok(())
}

#[test]
fn a_cache_grows_within_one_program_until_it_is_full() -> Result<()> {
    on_mesh("dp=2,tp=2", |mesh| {
        let model = tiny("llama", mesh)?;
        let mut step =
            compile(mesh, |cache: &mut Cache, [ids]| Ok([model.forward_cached(ids, cache)?]))
                .exact();
        let (mut cache, mut twin) = (Cache::new(9), Cache::new(9));
        let ids = |at| model.batch(vec![at, 2, 3], [3, 1]);
        for at in 0..9 {
            assert_eq!(
                bits(&step.run(&mut cache, [&ids(at)?])?[0])?,
                bits(&model.forward_cached(&ids(at)?, &mut twin)?)?
            );
        }
        assert_eq!((step.replays(), cache.len()), (6, 9));
        assert_refused(step.run(&mut cache, [&ids(0)?]), "the cache holds 9 of 9 positions");
        Ok(())
    })
    .map(drop)
}

#[test]
fn a_whole_model_in_a_checkpoint_has_the_bits_of_its_gradients() -> Result<()> {
    let mixed = Parallelism::training().compute_dtype(DType::BF16);
    for (name, mesh, parallelism) in [
        ("llama", "fsdp=2,tp=2", mixed),
        ("gpt2", "cp=3", Parallelism::training()),
        ("mixtral", "fsdp=2,ep=2", Parallelism::training()),
    ] {
        on_mesh(mesh, |mesh| {
            let gradients = |recomputes: bool| {
                let mut model =
                    Pretrained::open(case("models").join(name))?.load(mesh, DType::F32)?;
                model.parallelize(&parallelism)?;
                let loss = |_: &[DTensor]| model.loss(&ids(&model, 2)?, &ids(&model, 3)?);
                if recomputes { checkpoint(&[], loss) } else { loss(&[]) }?.backward()?;
                let each =
                    model.parameters().into_iter().map(|param| bits(&param.grad()?.unwrap()));
                each.collect::<Result<Vec<_>>>()
            };
            assert!(gradients(true)? == gradients(false)?, "{name} on {mesh}");
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn an_id_out_of_range_on_a_spawned_thread_is_an_error_of_its_rank() -> Result<()> {
    for mesh in ["tp=1", "tp=2"] {
        let outcome = on_mesh(mesh, |mesh| {
            let (model, ids) =
                (tiny("llama", mesh)?, DTensor::from_vec(vec![9999_i64], [1, 1], mesh, "R")?);
            let logits =
                std::thread::scope(|scope| scope.spawn(|| model.forward(&ids)).join().unwrap());
            logits?.to_vec::<f32>()
        });
        assert!(outcome.unwrap_err().message().contains("index 9999 is out of range"));
    }
    Ok(())
}
