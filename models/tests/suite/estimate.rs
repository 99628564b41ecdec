use std::collections::BTreeMap;

use serde_json::json;
use shardwise_mesh::MeshShape;
use shardwise_models::{
    Config, Cost, Estimate, Generate, Hardware, Parallelism, Pretrained, Train,
};
use shardwise_parallel::PipelineSchedule::{GPipe, Interleaved};
use shardwise_parallel::{Pipeline, Recompute};
use shardwise_tensor::{DType, Result};

use crate::{assert_refused, case, llama_with, on_mesh, tiny};

fn pretrained(name: &str) -> Result<Pretrained> {
    Pretrained::open(case("models").join(name))
}

#[track_caller]
fn assert_foretold(cost: &Cost, (collectives, peak): &(BTreeMap<&str, usize>, usize), name: &str) {
    assert_eq!(cost.collectives_per_step, *collectives, "{name} on {}", cost.mesh);
    assert!(cost.peak_bytes.abs_diff(*peak) <= peak / 20, "{name} needs {peak}, unlike {cost:?}");
}

fn assert_training_foretold(name: &str, shape: &str, how: &Parallelism) -> Result<()> {
    let (pretrained, tokens) = (pretrained(name)?, Vec::from_iter((0..120).map(|at| at * 7 % 101)));
    let real = on_mesh(shape, |mesh| {
        let mut model = pretrained.load(mesh, DType::F32)?;
        model.parallelize(how)?;
        let training = Train::new(5, 11).run(&model, &tokens, drop)?;
        Ok((training.collectives_per_step, training.peak_bytes))
    })?;
    let estimate = Estimate::training(5, 11).parallelism(how.clone());
    // Along `pp` the estimate is that of the fullest stage, and otherwise rank 0's.
    let fullest = real.iter().rev().max_by_key(|(_, peak)| *peak).filter(|_| shape.contains("pp"));
    let cost = estimate.run(pretrained.config(), &shape.parse()?)?;
    assert_foretold(&cost, fullest.unwrap_or(&real[0]), name);
    Ok(())
}

#[test]
fn a_training_step_has_the_estimated_collectives_and_peak() -> Result<()> {
    for name in ["llama", "llama3", "qwen2", "gpt2"] {
        for shape in ["tp=1", "tp=4", "dp=3", "fsdp=3", "cp=2,tp=2", "dp=2,fsdp=2,tp=2"] {
            assert_training_foretold(name, shape, &Parallelism::training())?;
        }
    }
    assert_training_foretold("llama", "fsdp=2", &Parallelism::training().compute_dtype(DType::BF16))
}

#[test]
fn balanced_routing_foretells_a_step_of_the_tiny_mixtral() -> Result<()> {
    assert_training_foretold("mixtral", "ep=2,tp=2", &Parallelism::training())
}

#[test]
fn a_token_has_the_estimated_collectives_and_peak() -> Result<()> {
    for (name, shape) in [("llama", "tp=1"), ("qwen2", "tp=7"), ("gpt2", "tp=2")] {
        let real = on_mesh(shape, |mesh| {
            let generation = Generate::new(9).run(&tiny(name, mesh)?, &[1; 20])?;
            Ok((generation.collectives_per_token, mesh.world().memory().peak()))
        })?;
        let cost =
            Estimate::generation(1, 20, 9).run(pretrained(name)?.config(), &shape.parse()?)?;
        assert_foretold(&cost, &real[0], name);
        assert!(cost.peak_bytes_by_kind.kv_cache > 0 && cost.peak_bytes_by_kind.optimizer == 0);
    }
    Ok(())
}

#[test]
fn llama_405b_runs_on_16384_ranks_without_weights() -> Result<()> {
    let (config, shape) = (Config::read(case("llama-405b.json"))?, "dp=16,fsdp=128,tp=8".parse()?);
    let cost = Estimate::training(2048, 8192).run(&config, &shape)?;
    assert_eq!(cost.parameters, 405_853_388_800);

    let kinds = &cost.peak_bytes_by_kind;
    assert!(kinds.weights.abs_diff(4 * cost.parameters / 1024) < kinds.weights / 1000);
    assert_eq!((kinds.gradients, kinds.optimizer), (kinds.weights, 2 * kinds.weights));
    assert_eq!(4 * kinds.weights + kinds.activations, cost.peak_bytes);
    // Six operations a parameter and token, and some more for attention.
    let share = cost.flops as f64 / (6.0 * cost.parameters as f64 * 2048.0 * 8192.0 / 16384.0);
    assert!((1.0..1.15).contains(&share), "{share}");
    // Two gathers and a scatter of what this tp rank has of each layer.
    let share = cost.bytes_per_axis["fsdp"] as f64 / (3.0 * 4.0 * cost.parameters as f64 / 8.0);
    assert!((0.97..1.0).contains(&share), "{share}");
    Ok(())
}

#[test]
fn a_batch_that_outweighs_the_weights_takes_the_same_collectives() -> Result<()> {
    let config = llama_with(json!({"intermediate_size": 96}))?;
    let [few, many] =
        [1, 32].map(|rows| Estimate::training(rows, 16).run(&config, &"tp=2".parse()?));
    assert_eq!(few?.collectives_per_step, many?.collectives_per_step);
    Ok(())
}

#[test]
fn each_option_of_train_has_the_estimated_collectives_and_peak() -> Result<()> {
    let parts = |count| Pipeline::new().micro_batches(count);
    for (shape, recompute, pipeline) in [
        ("tp=2", Some(Recompute::new()), parts(1)),
        ("fsdp=2,cp=2", Some(Recompute::selective()), parts(1)),
        ("tp=1", None, parts(5)),
        ("fsdp=2", Some(Recompute::new()), parts(3)),
        ("fsdp=2", None, parts(3).reduce_once(true)),
        ("pp=2", None, parts(5)),
        ("pp=2,tp=2", None, parts(4).schedule(GPipe)),
        ("pp=2,fsdp=2", Some(Recompute::new()), parts(3).schedule(Interleaved)),
    ] {
        let how = Parallelism::training().recompute(recompute).pipeline(pipeline);
        assert_training_foretold("llama", shape, &how)?;
    }
    Ok(())
}

#[test]
fn the_time_of_llama_8b_is_within_a_fifth_of_torchtitans() -> Result<()> {
    let config = llama_with(json!({"vocab_size": 128_256, "hidden_size": 4096,
        "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32,
        "num_key_value_heads": 8, "max_position_embeddings": 8192}))?;
    let mut hardware: Hardware = "h100".parse()?;
    hardware.memory_bytes_per_s = 2400e9;
    let how =
        Parallelism::training().compute_dtype(DType::BF16).recompute(Some(Recompute::selective()));
    for (ranks, published) in [(8, 6667.0), (128, 6514.0)] {
        let estimate = Estimate::training(2 * ranks, 8192).parallelism(how.clone());
        let cost = estimate
            .hardware(hardware.clone())
            .run(&config, &MeshShape::new([("fsdp", ranks)])?)?;
        assert!((cost.tokens_per_s_per_rank / published - 1.0).abs() <= 0.2, "{cost:?}");
    }
    Ok(())
}

#[test]
fn time_follows_the_dtype_and_the_bubble_and_memory_does_not_follow_the_batch() -> Result<()> {
    let config = llama_with(json!({"hidden_size": 4096, "intermediate_size": 8192,
        "num_hidden_layers": 8, "max_position_embeddings": 4096}))?;
    let cost = |shape: &str, rows, dtype| {
        let how = Parallelism::training().pipeline(Pipeline::new().micro_batches(rows));
        Estimate::training(rows, 4096).dtype(dtype).parallelism(how).run(&config, &shape.parse()?)
    };
    let (few, many) = (cost("tp=1", 4, DType::F32)?, cost("tp=1", 400, DType::F32)?);
    assert!(many.peak_bytes < few.peak_bytes + few.peak_bytes / 50, "{many:?} and {few:?}");
    assert_eq!(many.flops, 100 * few.flops);
    assert!(few.modelled_seconds > 5.0 * cost("tp=1", 4, DType::BF16)?.modelled_seconds);
    // Four micro-batches go through four stages in seven turns.
    let share = cost("pp=4", 4, DType::F32)?.modelled_seconds / few.modelled_seconds;
    approx::assert_relative_eq!(share, 7.0 / 16.0, max_relative = 0.03);
    Ok(())
}

#[test]
fn a_group_across_hosts_is_modelled_as_slower() -> Result<()> {
    let seconds = |ranks_per_host| {
        let mut hardware = Hardware::default();
        hardware.ranks_per_host = ranks_per_host;
        let estimate = Estimate::training(2, 8).hardware(hardware);
        estimate.run(&llama_with(json!({}))?, &"tp=4".parse()?).map(|cost| cost.modelled_seconds)
    };
    assert!(seconds(2)? > seconds(4)? && seconds(4)? == seconds(8)?);
    assert_refused(seconds(0), "must be positive");
    Ok(())
}

#[test]
fn an_impossible_workload_is_refused() -> Result<()> {
    let (config, shape) = (llama_with(json!({}))?, "tp=2".parse()?);
    for (estimate, cause) in [
        (Estimate::training(0, 8), "holds no token"),
        (Estimate::training(1, 65), "context of 64"),
        (Estimate::training(usize::MAX, 8), "at most 2^32 tokens"),
        (Estimate::training(1, 8).dtype(DType::I64), "not i64"),
        (Estimate::generation(1, 8, 0), "at least one new token"),
        (Estimate::generation(1, 8, usize::MAX), "context of 64"),
    ] {
        assert_refused(estimate.run(&config, &shape), cause);
    }
    assert_refused(Estimate::training(1, 8).rank(&config, 0, 1 << 30), "ranks, not 0");
    Ok(())
}

#[test]
fn flops_past_64_bits_are_exact_and_bytes_past_them_are_refused() -> Result<()> {
    let (most, shape) = (1 << 24, "tp=1".parse()?);
    let huge = |layers: usize| {
        llama_with(json!({"hidden_size": most, "intermediate_size": most, "head_dim": 4096,
            "max_position_embeddings": most, "num_hidden_layers": layers}))
    };
    // Here even one product, or one layer's attention, has more than 2^64.
    let [one, many] = [1, 64].map(|rows| Estimate::training(rows, most).run(&huge(1)?, &shape));
    let (one, many) = (one?, many?);
    assert!(one.flops > u64::MAX.into() && many.flops == 64 * one.flops);
    assert!(serde_json::to_string(&many).unwrap().contains(&format!("\"flops\":{},", many.flops)));
    assert_refused(Estimate::training(256, most).run(&huge(40)?, &shape), "bytes on a rank");
    Ok(())
}

#[test]
fn the_copy_for_a_save_is_that_of_the_rank_that_writes_most() -> Result<()> {
    let (pretrained, tokens) = (pretrained("llama")?, vec![1; 64]);
    for shape in ["tp=1", "fsdp=3", "dp=5", "dp=16"] {
        let folder = tempfile::tempdir().unwrap();
        on_mesh(shape, |mesh| {
            let mut model = pretrained.load(mesh, DType::F32)?;
            model.parallelize(&Parallelism::training())?;
            Train::new(2, 8).steps(1).checkpoint(folder.path()).run(&model, &tokens, drop)
        })?;
        let paths = std::fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().path());
        let files = paths.filter(|path| path.extension().is_some_and(|it| it == "safetensors"));
        let entries = files.map(|path| {
            let bytes = std::fs::read(path).unwrap();
            bytes.len() - 8 - usize::from_le_bytes(bytes[..8].try_into().unwrap())
        });
        let (real, cost) = (
            entries.max().unwrap(),
            Estimate::training(2, 8).run(pretrained.config(), &shape.parse()?)?,
        );
        assert!(cost.save_bytes.abs_diff(real) <= real / 20, "{real}, unlike {cost:?}");
    }
    Ok(())
}
