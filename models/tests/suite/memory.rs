//! What makes a step fit: recomputation, state that is cut over all data axes, and a loss in tiles.

use serde_json::json;
use shardwise_dtensor::{DTensor, strict};
use shardwise_mesh::{DeviceMesh, FakeWorld, Log, MeshShape};
use shardwise_models::{Config, Estimate, LanguageModel, Parallelism};
use shardwise_parallel::{Inner, Module, Recompute, Visitor, Weights, Wrapper};
use shardwise_tensor::{DType, Device, Result};

use crate::{assert_close, case, llama_with, on_mesh};

fn model(config: &Config, mesh: &DeviceMesh, how: &Parallelism) -> Result<LanguageModel> {
    let mut model = LanguageModel::new(config, &Weights::random(mesh, 3))?;
    model.parallelize(how)?;
    model.materialize().map(|()| model)
}

fn tiny_config(name: &str) -> Result<Config> {
    Config::read(case("models").join(name).join("config.json"))
}

/// Inputs, and targets of which every fifth is ignored.
fn batch(model: &LanguageModel, shape: [usize; 2], vocabulary: i64) -> Result<[DTensor; 2]> {
    let places = || 0..(shape[0] * shape[1]) as i64;
    let target = |at| if at % 5 == 1 { LanguageModel::IGNORED } else { at * 7919 % vocabulary };
    let inputs = model.batch(places().map(|at| at * 104_729 % vocabulary).collect(), shape)?;
    Ok([inputs, model.batch(places().map(target).collect(), shape)?])
}

/// The loss and all gradients, and what computing them took.
fn step(model: &LanguageModel, loss: impl FnOnce() -> Result<DTensor>) -> Result<(Vec<f32>, Log)> {
    let (loss, log) = model.mesh().world().record(|| {
        let loss = loss()?;
        loss.backward().map(|()| loss)
    })?;
    let mut results = loss.to_vec()?;
    for param in model.parameters() {
        results.extend(param.grad()?.unwrap().to_vec::<f32>()?);
    }
    Ok((results, log))
}

#[test]
fn recomputation_changes_no_bit_and_selective_repeats_no_product_or_collective() -> Result<()> {
    let (exact, mixed) =
        (Parallelism::training(), Parallelism::training().compute_dtype(DType::BF16));
    for (name, shape, how) in [
        ("llama", "tp=1", &mixed),
        ("llama", "fsdp=5", &exact),
        ("qwen2", "fsdp=2,cp=2,tp=3", &mixed),
        ("gpt2", "dp=2,tp=3", &exact),
        ("mixtral", "ep=7", &exact),
        ("mixtral", "fsdp=2,ep=3,tp=2", &mixed),
    ] {
        let config = tiny_config(name)?;
        on_mesh(shape, |mesh| {
            let run = |recompute| {
                let model = model(&config, mesh, &how.clone().recompute(recompute))?;
                let [inputs, targets] = batch(&model, [3, 5], 13)?;
                step(&model, || model.loss(&inputs, &targets))
            };
            let (plain, selective) = (run(None)?, run(Some(Recompute::selective()))?);
            let full = run(Some(Recompute::new()))?;
            assert!(plain.0 == selective.0 && plain.0 == full.0, "{name} on {shape}");
            let costs = |log: &Log| (log.counts(), log.bytes(), log.flops());
            assert_eq!(costs(&plain.1), costs(&selective.1), "{name} on {shape}");
            let of_weights = |log: &Log| {
                log.collectives().filter(|event| event.axes.contains(&"fsdp".into())).count()
            };
            assert_eq!(of_weights(&plain.1), of_weights(&full.1), "{name} on {shape}");
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn a_replay_leaves_out_the_last_product_of_a_layer_and_its_reduction() -> Result<()> {
    let (config, shape) = (llama_with(json!({}))?, "tp=2".parse()?);
    let cost = |recompute| {
        let how = Parallelism::training().recompute(recompute);
        Estimate::training(2, 8).parallelism(how).run(&config, &shape)
    };
    let (plain, full) = (cost(None)?, cost(Some(Recompute::new()))?);
    let more = |name| full.collectives_per_step[name] - plain.collectives_per_step[name];
    assert_eq!([more("all_gather"), more("reduce_scatter")], [2 * 2, 2]);
    // For each of two layers and 16 tokens: q, k, v and o, attention, and gate and up.
    assert_eq!(full.flops - plain.flops, 2 * 16 * (4 * 2 * 24 * 12 + 4 * 8 * 12 + 2 * 2 * 24 * 5));
    Ok(())
}

/// What a third layer adds to what forward keeps on each rank, in units of its input there.
fn kept_by_a_layer(family: &str, shape: &str, recompute: Option<Recompute>) -> Result<Vec<f64>> {
    on_mesh(shape, |mesh| {
        let kept = |layers: usize| {
            let config = llama_with(json!({"model_type": family, "num_hidden_layers": layers,
                "hidden_size": 256, "intermediate_size": 96, "num_key_value_heads": 2,
                "num_local_experts": 3, "num_experts_per_tok": 2}))?;
            let model =
                model(&config, mesh, &Parallelism::training().recompute(recompute.clone()))?;
            let ([inputs, targets], memory) = (batch(&model, [4, 32], 13)?, mesh.world().memory());
            let (before, loss) = (memory.live(), model.loss(&inputs, &targets)?);
            let kept = memory.live() - before;
            loss.backward().map(|()| kept as f64)
        };
        Ok((kept(3)? - kept(2)?) / (4 * 32 * 256 * 4 / mesh.size()) as f64)
    })
}

#[test]
fn under_full_recomputation_one_more_layer_keeps_only_its_input() -> Result<()> {
    for (family, shape) in [
        ("llama", "tp=1"),
        ("llama", "fsdp=4"),
        ("llama", "fsdp=2,cp=2,tp=2"),
        ("mixtral", "tp=1"),
        ("mixtral", "fsdp=4"),
        ("mixtral", "ep=2,tp=2"),
    ] {
        let kept = kept_by_a_layer(family, shape, Some(Recompute::new()))?;
        assert!(
            kept.iter().all(|kept| (0.9..=1.1).contains(kept)),
            "{family} on {shape}: {kept:?}"
        );
    }
    Ok(())
}

#[test]
fn selective_recomputation_keeps_less_than_none() -> Result<()> {
    for (family, shape) in [("llama", "tp=1"), ("llama", "fsdp=2,tp=2"), ("mixtral", "ep=2")] {
        let all = kept_by_a_layer(family, shape, None)?[0];
        let some = kept_by_a_layer(family, shape, Some(Recompute::selective()))?[0];
        assert!(some < all, "{family} on {shape}: {some} against {all}");
    }
    Ok(())
}

#[test]
fn beside_fsdp_only_dp_replicates_the_state() -> Result<()> {
    let config = llama_with(json!({"model_type": "mixtral", "hidden_size": 96, "vocab_size": 192,
        "intermediate_size": 96, "num_key_value_heads": 4, "num_local_experts": 12}))?;
    let state = |shape: &str| {
        let kinds = Estimate::training(24, 8).run(&config, &shape.parse()?)?.peak_bytes_by_kind;
        Result::Ok((kinds.weights, kinds.optimizer))
    };
    for shape in
        ["fsdp=3,cp=4", "ep=4,fsdp=3", "cp=2,fsdp=2,ep=3", "fsdp=1,cp=12", "dp=2,fsdp=6,cp=2"]
    {
        assert_eq!(state(shape)?, state("fsdp=12")?, "{shape}");
    }
    assert_eq!(state("dp=3,cp=4")?, state("tp=1")?);
    Ok(())
}

const LARGE: i64 = 50_021;

fn large_vocabulary() -> Result<Config> {
    llama_with(json!({"vocab_size": LARGE, "hidden_size": 8, "num_hidden_layers": 1,
        "tie_word_embeddings": true, "max_position_embeddings": 4096}))
}

#[test]
fn a_loss_in_tiles_gives_and_sends_what_whole_logits_do() -> Result<()> {
    let config = large_vocabulary()?;
    // The first rank's logits are above the limit, and on `fsdp` the second's are below it.
    for (shape, length) in [("fsdp=2,tp=2", 340), ("cp=2", 227)] {
        on_mesh(shape, |mesh| {
            let new = || model(&config, mesh, &Parallelism::training());
            let (tiled, whole) = (new()?, new()?);
            let [inputs, targets] = batch(&tiled, [3, length], LARGE)?;
            let got = step(&tiled, || tiled.loss(&inputs, &targets))?;
            let wanted = step(&whole, || whole.forward(&inputs)?.cross_entropy(&targets))?;
            let scaled = |all: &[f32]| Vec::from_iter(all[1..].iter().map(|x| x * 100.0));
            assert_close(&got.0[..1], &wanted.0[..1], shape);
            assert_close(&scaled(&got.0), &scaled(&wanted.0), shape);
            assert_eq!((got.1.counts(), got.1.bytes()), (wanted.1.counts(), wanted.1.bytes()));
            assert!(got.1.flops() > wanted.1.flops(), "{shape} took no tiles");
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn the_logits_of_a_large_vocabulary_are_never_all_held() -> Result<()> {
    let mixed = Parallelism::training().compute_dtype(DType::BF16).narrow_wire(true);
    for (shape, ranks) in [("tp=1", 1), ("fsdp=2,cp=2,tp=3", 12)] {
        for how in [Parallelism::training(), mixed.clone()] {
            let estimate = Estimate::training(4 * ranks, 4096).parallelism(how);
            let peak = estimate.run(&large_vocabulary()?, &shape.parse()?)?.peak_bytes;
            assert!(peak < 4 * 4096 * LARGE as usize * 2 / 10, "{peak} on {shape}");
        }
    }
    Ok(())
}

/// Halves what its module gives, or only says that it might.
struct Halving(bool);

impl Module for Halving {
    fn visit(&self, _: &mut Visitor) {}
}

impl Wrapper for Halving {
    fn forward(&self, inputs: Vec<DTensor>, inner: Inner) -> Result<Vec<DTensor>> {
        let outputs = inner.run(inputs)?;
        if self.0 { outputs.iter().map(|output| output.mul(0.5)).collect() } else { Ok(outputs) }
    }

    fn passes_outputs(&self) -> bool {
        !self.0
    }
}

fn wrapped(mesh: &DeviceMesh, path: &str, wrapper: Halving) -> Result<LanguageModel> {
    let model = model(&large_vocabulary()?, mesh, &Parallelism::training())?;
    model.named_modules().iter().find(|module| module.path() == path).unwrap().wrap(wrapper)?;
    Ok(model)
}

#[test]
fn a_wrapper_of_the_head_or_the_model_gets_logits_unless_it_passes_them_on() -> Result<()> {
    for path in ["lm_head", ""] {
        on_mesh("tp=2", |mesh| {
            let model = wrapped(mesh, path, Halving(true))?;
            let [inputs, targets] = batch(&model, [2, 3], LARGE)?;
            let wanted = model.forward(&inputs)?.cross_entropy(&targets)?.item::<f32>()?;
            assert_eq!(model.loss(&inputs, &targets)?.item::<f32>()?, wanted, "{path:?}");
            Ok(())
        })?;
        for halves in [false, true] {
            let shape: MeshShape = "tp=2".parse()?;
            let world = FakeWorld::new(0, 2).device(Device::Meta).build()?;
            let model = wrapped(&DeviceMesh::new(&world, &shape)?, path, Halving(halves))?;
            let [inputs, targets] = batch(&model, [2, 4096], LARGE)?;
            strict(|| model.loss(&inputs, &targets)?.backward())?;
            assert_eq!(world.memory().peak() > 4096 * LARGE as usize * 4, halves, "{path:?}");
        }
    }
    Ok(())
}
