//! Training, against PyTorch's losses.

use std::fs;
use std::path::Path;

use serde::Deserialize;
use serde_json::json;
use shardwise_mesh::{Abort, DeviceMesh, World};
use shardwise_models::{
    LanguageModel, LossScale, Parallelism, Pretrained, Progress, Train, Trainer, Training,
    read_tokens,
};
use shardwise_parallel::{Checkpoint, Module, Optimizer, Weights, reduce_gradients};
use shardwise_tensor::{DType, Result};
use tempfile::tempdir;

use crate::{assert_close, assert_refused, case, llama_with, narrowed, on_mesh};

/// Eight steps of [`options`].
#[derive(Deserialize)]
struct Reference {
    model: String,
    losses: Vec<f32>,
    grad_norms: Vec<f32>,
}

fn reference(name: &str) -> Reference {
    let lines = fs::read_to_string(case("train.jsonl")).unwrap();
    let mut all = lines.lines().map(|line| serde_json::from_str::<Reference>(line).unwrap());
    all.find(|reference| reference.model == format!("models/{name}")).unwrap()
}

fn options(steps: u64) -> Train {
    Train::new(5, 11).learning_rate(0.003).steps(steps)
}

fn tokens() -> Vec<u32> {
    read_tokens(case("train.json"), |_| unreachable!()).unwrap()
}

fn load(folder: &Path, mesh: &DeviceMesh, dtype: DType) -> Result<LanguageModel> {
    let mut model = Pretrained::open(case("models").join(folder))?.load(mesh, dtype)?;
    model.parallelize(&Parallelism::training())?;
    Ok(model)
}

fn run(name: impl AsRef<Path>, mesh: &str, options: &Train, tokens: &[u32]) -> Result<Training> {
    let name = name.as_ref();
    let train = |mesh: &DeviceMesh| options.run(&load(name, mesh, DType::F32)?, tokens, drop);
    Ok(on_mesh(mesh, train)?.remove(0))
}

fn saved_step(folder: &Path) -> Result<u64> {
    Checkpoint::open(&DeviceMesh::new(&World::solo(), [("tp", 1)])?, folder)?.value("step")
}

#[test]
fn losses_and_norms_match_pytorch_on_awkward_meshes() -> Result<()> {
    let cases = [
        ("llama", &["tp=1", "tp=7", "dp=2,fsdp=2,tp=2", "cp=2,tp=2"][..]),
        ("llama3", &["fsdp=2,tp=2", "cp=3"]),
        ("qwen2", &["fsdp=7", "tp=2,tp2=2"]),
        ("gpt2", &["dp=3", "fsdp=2,tp=3"]),
        ("mixtral", &["ep=3", "ep=2,tp=2", "fsdp=2,ep=3"]),
    ];
    for (name, meshes) in cases {
        let wanted = reference(name);
        for mesh in meshes {
            let got = run(name, mesh, &options(4), &tokens())?;
            assert_close(&narrowed(&got.losses), &wanted.losses[..4], (name, mesh));
            assert_close(&narrowed(&got.grad_norms), &wanted.grad_norms[..4], (name, mesh));
        }
    }
    Ok(())
}

#[test]
fn a_run_resumes_on_another_mesh_with_the_reference_losses() -> Result<()> {
    for name in ["llama", "gpt2", "mixtral"] {
        let folder = tempdir().unwrap();
        let until =
            |steps, mesh| run(name, mesh, &options(steps).checkpoint(folder.path()), &tokens());
        let (first, second) = (until(4, "fsdp=2,tp=2")?, until(8, "tp=3")?);
        assert_eq!(second.resumed_from, 4);
        let losses = [first.losses, second.losses].concat();
        assert_close(&narrowed(&losses), &reference(name).losses, name);
        assert_eq!(until(8, "tp=1")?.losses, [0.0; 0]);
        assert_refused(until(7, "tp=1"), "step 8, which is past step 7");
    }
    Ok(())
}

#[test]
fn a_resumed_run_goes_on_at_its_token_and_refuses_other_data() -> Result<()> {
    let (folder, tokens) = (tempdir().unwrap(), tokens());
    let resume = |options: Train, tokens: &[u32]| {
        run("llama", "tp=2", &options.checkpoint(folder.path()), tokens)
    };
    // At a rate of 0 the weights stay, so a loss depends on its tokens alone.
    let still = |rows, length, steps| Train::new(rows, length).learning_rate(0.0).steps(steps);
    resume(still(5, 11, 2), &tokens[..130])?;
    assert_refused(resume(still(5, 11, 3), &tokens[..130]), "enough for 2 steps");
    assert_refused(resume(still(5, 11, 3), &tokens[1..]), "other data");
    assert_refused(resume(still(5, 11, 3), &tokens[..100]), "other data");
    let wanted = run("llama", "tp=2", &still(3, 7, 1), &tokens[120..])?;
    assert_eq!(resume(still(3, 7, 3), &tokens)?.losses, wanted.losses);
    let other_model = run("qwen2", "tp=2", &options(4).checkpoint(folder.path()), &tokens);
    assert_refused(other_model, "\"model.model.");
    Ok(())
}

#[test]
fn a_run_that_diverges_stops_and_keeps_its_last_good_checkpoint() -> Result<()> {
    let folder = tempdir().unwrap();
    let train =
        |options: Train| run("llama", "fsdp=2", &options.checkpoint(folder.path()), &tokens());
    train(options(2))?;
    assert_refused(train(options(8).learning_rate(1e38)), "the loss at step 4 is NaN");
    assert_refused(train(options(8).learning_rate(1e38).save_every(1)), "after step 3 is NaN");
    assert_eq!(saved_step(folder.path())?, 2);
    assert_close(
        &narrowed(&train(options(4))?.losses),
        &reference("llama").losses[2..4],
        "resumed",
    );
    Ok(())
}

#[test]
fn what_cannot_be_trained_is_refused_before_the_first_step() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let refusals = [
        (options(17), "too little data to reach step 17"),
        (Train::new(usize::MAX, 11), "enough for 0 steps"),
        (Train::new(0, 11), "holds no token"),
        (Train::new(1, usize::MAX), "context"),
        (options(1).learning_rate(f64::NAN), "learning rate"),
        (options(1).clip(0.0), "limit"),
        (options(1).save_every(1), "needs a checkpoint"),
        (options(1).checkpoint(file.path()), "Not a directory"),
    ];
    for (options, cause) in refusals {
        let train = |mesh: &DeviceMesh| {
            options
                .run(&load("llama".as_ref(), mesh, DType::F32)?, &tokens(), |_| panic!("started"))
        };
        assert_refused(on_mesh("tp=2", train), cause);
    }
    assert_refused(run("llama", "tp=1", &options(1), &[5000; 60]), "5000");
}

#[test]
fn the_rate_follows_the_schedule_and_saves_come_when_due() -> Result<()> {
    let folder = tempdir().unwrap();
    let options = Train::new(5, 11).learning_rate(0.5).warmup(2).cosine(0.25);
    let options = options.checkpoint(folder.path()).save_every(3);
    on_mesh("tp=1", |mesh| {
        let (mut rates, mut saves) = (Vec::new(), Vec::new());
        let model = load("llama".as_ref(), mesh, DType::F32)?;
        options.run(&model, &tokens()[..250], |progress| match progress {
            Progress::Stepped { learning_rate, .. } => rates.push(learning_rate),
            Progress::Saved { step, .. } => saves.push(step),
            _ => (),
        })?;
        assert_eq!((rates, saves), (vec![0.25, 0.5, 0.5, 0.375], vec![3, 4]));
        Ok(())
    })
    .map(drop)
}

#[test]
fn half_precision_follows_the_curve_of_f32() -> Result<()> {
    for dtype in [DType::BF16, DType::F16] {
        let train = |mesh: &DeviceMesh| {
            options(8).run(&load("llama".as_ref(), mesh, dtype)?, &tokens(), drop)
        };
        let losses = narrowed(&on_mesh("fsdp=2,tp=2", train)?[0].losses);
        let mut gaps = losses.iter().zip(reference("llama").losses).map(|(a, b)| (a - b).abs());
        assert!(gaps.all(|gap| gap < 0.03), "{dtype}: {losses:?}");
    }
    Ok(())
}

#[test]
fn heads_of_64_train_in_bf16_as_on_one_cpu() -> Result<()> {
    let config =
        llama_with(json!({"vocab_size": 101, "hidden_size": 128, "intermediate_size": 72,
        "num_attention_heads": 2, "num_key_value_heads": 1, "tie_word_embeddings": true}))?;
    let tokens = Vec::from_iter((0..500).map(|at| at * at % 101));
    for (stored, how) in [
        (DType::F32, Parallelism::training().compute_dtype(DType::BF16)),
        (DType::BF16, Parallelism::training()),
    ] {
        let train = |mesh: &DeviceMesh| {
            let mut model = LanguageModel::new(&config, &Weights::random(mesh, 0).dtype(stored))?;
            model.parallelize(&how)?;
            let run = Train::new(2, 40).learning_rate(0.003).steps(5).run(&model, &tokens, drop)?;
            Ok([run.losses, run.grad_norms].concat())
        };
        let wanted = train(&DeviceMesh::new(&World::solo(), [("tp", 1)])?)?;
        for mesh in ["tp=1", "tp=2"] {
            let got = &on_mesh(mesh, train)?[0];
            let close = got.iter().zip(&wanted).all(|(a, b)| (a - b).abs() < 0.01 * b);
            assert!(close && got[4] < 0.9 * got[0], "{stored} on {mesh}: {got:?}, not {wanted:?}");
        }
    }
    Ok(())
}

#[test]
fn an_f16_step_whose_gradients_overflow_is_taken_again_at_a_lower_scale() -> Result<()> {
    let norm = |dtype| {
        on_mesh("tp=2", |mesh| {
            let model = load("llama".as_ref(), mesh, dtype)?;
            // Small inputs to the first norm have large gradients.
            let embedding = &model.parameters()[0];
            embedding.set_value(&embedding.value()?.mul(0.02)?)?;
            let last =
                model.named_parameters().into_iter().find(|(path, _)| path == "model.norm.weight");
            let (_, gain) = last.unwrap();
            gain.set_value(&gain.value()?.mul(50.0)?)?;
            let run = Train::new(1, 1).run(&model, &[1, 2], drop)?;
            Ok((run.grad_norms[0], run.collectives_per_step["all_gather"]))
        })
    };
    let ((wide, once), (half, again)) = (norm(DType::F32)?[0], norm(DType::F16)?[0]);
    assert!(again > once && (half / wide - 1.0).abs() < 0.01, "{half} for {wide}");
    Ok(())
}

#[test]
fn f16_compute_scales_the_loss_by_a_factor_that_grows_and_resumes() -> Result<()> {
    let config = llama_with(json!({"num_hidden_layers": 1}))?;
    let (tokens, folder) =
        (Vec::from_iter((0..13).cycle().take(1000)), tempfile::tempdir().unwrap());
    let scale_after = |shape, steps| {
        on_mesh(shape, |mesh| {
            let mut model = LanguageModel::new(&config, &Weights::random(mesh, 0))?;
            model.parallelize(&Parallelism::training().compute_dtype(DType::F16))?;
            Train::new(1, 8).steps(steps).checkpoint(folder.path()).run(&model, &tokens, drop)?;
            Checkpoint::open(mesh, &folder)?.value::<LossScale>("loss_scale")
        })
    };
    assert_eq!(scale_after("tp=1", 98)?[0].factor(), 4096.0);
    assert_eq!(scale_after("fsdp=2", 100)?[0].factor(), 8192.0);
    Ok(())
}

#[test]
fn a_step_on_two_axes_takes_at_most_34_collectives_as_a_dry_run_says() -> Result<()> {
    let counts = run("llama", "fsdp=2,tp=2", &options(1), &tokens())?.collectives_per_step;
    assert!(counts.values().sum::<usize>() <= 34, "{counts:?}");

    let world = World::fake(0, 4)?;
    let mesh = DeviceMesh::new(&world, [("fsdp", 2), ("tp", 2)])?;
    let model = load("llama".as_ref(), &mesh, DType::F32)?;
    let (ids, mut trainer) =
        (model.batch(vec![1; 55], [5, 11])?, Trainer::new(&model, &options(1))?);
    for _ in 0..2 {
        let (_, log) = world.record(|| trainer.step(&ids, &ids)?.loss.full_tensor())?;
        assert_eq!(log.counts(), counts);
    }
    Ok(())
}

#[test]
fn four_shards_hold_under_three_tenths_of_the_state() -> Result<()> {
    let held = |mesh| {
        let bytes = on_mesh(mesh, |mesh| {
            let model = load("llama".as_ref(), mesh, DType::F32)?;
            let (ids, mut trainer) =
                (model.batch(vec![1; 8], [4, 2])?, Trainer::new(&model, &options(1))?);
            model.loss(&ids, &ids)?.backward()?;
            trainer.optimizer().step()?;
            Ok(mesh.world().memory().live())
        });
        bytes.map(|bytes| bytes.into_iter().max().unwrap() as f64)
    };
    let share = held("fsdp=4")? / held("fsdp=1")?;
    assert!((0.25..=0.3).contains(&share), "{share}");
    Ok(())
}

#[test]
fn an_update_copies_no_weight_and_no_gradient() -> Result<()> {
    for name in ["llama", "gpt2", "mixtral"] {
        for mesh in ["tp=1", "tp=2", "dp=2", "fsdp=2"] {
            on_mesh(mesh, |mesh| {
                let model = load(name.as_ref(), mesh, DType::F32)?;
                let (ids, memory) = (model.batch(vec![1; 8], [4, 2])?, mesh.world().memory());
                let mut trainer = Trainer::new(&model, &options(1))?;
                trainer.step(&ids, &ids)?;
                model.loss(&ids, &ids)?.backward()?;
                reduce_gradients(&model.parameters())?;
                memory.reset_peak();
                let before = memory.peak();
                trainer.optimizer().clip_and_step(1.0)?;
                assert!(
                    memory.peak() - before < 1000,
                    "{name} on {mesh}: {}",
                    memory.peak() - before
                );
                Ok(())
            })?;
        }
    }
    Ok(())
}

#[test]
fn memory_is_flat_over_200_steps() -> Result<()> {
    let config = llama_with(serde_json::json!({"num_hidden_layers": 1}))?;
    let tokens: Vec<u32> = (0..13).cycle().take(200 * 8).collect();
    on_mesh("fsdp=2,tp=2", |mesh| {
        let mut model = LanguageModel::new(&config, &Weights::random(mesh, 0))?;
        model.parallelize(&Parallelism::training())?;
        let mut live = Vec::new();
        Train::new(2, 3).run(&model, &tokens, |_| live.push(mesh.world().memory().live()))?;
        // A peer may still be reading a buffer, so single samples can be high, and a leak lifts all.
        let least = |steps: &[usize]| steps.iter().copied().min();
        assert_eq!((live.len(), least(&live[151..])), (201, least(&live[1..51])));
        Ok(())
    })
    .map(drop)
}

#[test]
fn an_export_has_the_sources_entries_and_the_trained_weights() -> Result<()> {
    for name in ["llama", "qwen2", "gpt2", "mixtral"] {
        let (folder, source) = (tempdir().unwrap(), case("models").join(name));
        on_mesh("fsdp=2,tp=2", |mesh| {
            let model = load(&source, mesh, DType::F32)?;
            Pretrained::open(&source)?.export(&model, &folder)?;
            options(2).run(&model, &tokens(), drop)?;
            Pretrained::open(&source)?.export(&model, &folder)?;
            let names = |at: &Path| Weights::safetensors(mesh, [at.join("model.safetensors")]);
            assert_eq!(names(folder.path())?.names(), names(&source)?.names());
            Ok(())
        })?;
        let other_run = |mesh: &DeviceMesh| {
            Pretrained::open(&source)?.export(&load(&source, mesh, DType::F32)?, &folder)
        };
        assert_refused(on_mesh("tp=2", other_run), "another run exported");
        let next = run(folder.path(), "tp=1", &options(1), &tokens()[120..])?;
        assert_close(&narrowed(&next.losses), &reference(name).losses[2..3], name);
    }
    Ok(())
}

#[test]
fn text_gives_the_same_tokens_wherever_it_was_saved() -> Result<()> {
    let folder = tempdir().unwrap();
    let read = |name: &str, bytes: &[u8]| {
        fs::write(folder.path().join(name), bytes).unwrap();
        read_tokens(folder.path().join(name), |text| Ok(text.chars().map(u32::from).collect()))
    };
    let utf16 = |text: &str, bytes: fn(u16) -> [u8; 2]| -> Vec<u8> {
        text.encode_utf16().flat_map(bytes).collect()
    };
    let (clean, windows) = (read("a.txt", "né\n\n🙂\n".as_bytes())?, "\u{feff}né\r\n\r\n🙂\r\n");
    for bytes in
        [windows.into(), utf16(windows, u16::to_le_bytes), utf16(windows, u16::to_be_bytes)]
    {
        assert_eq!(read("a.txt", &bytes)?, clean);
    }
    assert_eq!(read("a.JSON", &utf16("\u{feff}[1,\r\n2]\r\n", u16::to_le_bytes))?, [1, 2]);
    assert_refused(read("a.txt", b"n\xe9"), "not UTF-8");
    assert_refused(read("a.txt", &utf16("no mark", u16::to_le_bytes)), "byte order mark");
    assert_refused(read("a.json", b"[1, -2]"), "not a list of token ids");
    Ok(())
}

#[test]
fn a_last_step_that_diverges_is_an_error_without_a_checkpoint_too() {
    let diverging = options(1).learning_rate(1e39);
    assert_refused(run("llama", "tp=2", &diverging, &tokens()), "the loss after step 1");
}

#[test]
fn the_checkpoint_of_another_model_of_the_same_shapes_is_refused() -> Result<()> {
    let folder = tempdir().unwrap();
    let train = |changes, steps| {
        let (config, options) = (llama_with(changes)?, Train::new(1, 3).checkpoint(folder.path()));
        let options = options.steps(steps);
        on_mesh("tp=1", |mesh| {
            options.run(&LanguageModel::new(&config, &Weights::random(mesh, 0))?, &[1; 8], drop)
        })
    };
    train(json!({}), 1)?;
    assert_refused(train(json!({"num_attention_heads": 2}), 2), "is of another model");
    assert_refused(train(json!({"rope_theta": 5e5}), 2), "rope frequency");
    assert_refused(train(json!({"hidden_act": "relu"}), 2), "activation is silu, not relu");
    assert_eq!(train(json!({"hidden_act": "swish"}), 2)?[0].resumed_from, 1);
    Ok(())
}

#[test]
fn all_ranks_stop_and_save_at_one_step_when_one_is_told_to() -> Result<()> {
    let folder = tempdir().unwrap();
    let runs = on_mesh("dp=2,tp=3", |mesh| {
        let (model, stop) = (load("llama".as_ref(), mesh, DType::F32)?, Abort::new());
        let options = options(8).checkpoint(folder.path());
        let first = options.clone().stop_on(&stop).run(&model, &tokens(), |progress| {
            if mesh.world().rank() == 4 && matches!(progress, Progress::Stepped { step: 3, .. }) {
                stop.abort("enough");
            }
        })?;
        Ok([first, options.run(&model, &tokens(), drop)?])
    })?;
    for [first, second] in runs {
        assert!(first.stopped && !second.stopped && second.resumed_from == 3);
        let losses = [first.losses, second.losses].concat();
        assert_close(&narrowed(&losses), &reference("llama").losses, "stopped");
    }
    Ok(())
}
