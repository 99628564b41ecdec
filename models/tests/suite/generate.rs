use serde::Deserialize;
use shardwise_mesh::DeviceMesh;
use shardwise_models::{Cache, Generate, Generation, Parallelism, Pretrained, Stop};
use shardwise_parallel::Module;
use shardwise_tensor::{DType, Result};

use crate::{assert_close, assert_refused, case, launcher, on_mesh, tiny};

#[derive(Deserialize)]
struct Answer {
    model: String,
    prompt_tokens: Vec<u32>,
    tokens: Vec<u32>,
    logprobs: Vec<f32>,
}

fn answer(name: &str) -> Answer {
    let text = std::fs::read_to_string(case("generate.jsonl")).unwrap();
    let mut answers = text.lines().map(|line| serde_json::from_str::<Answer>(line).unwrap());
    answers.find(|answer| answer.model == format!("models/{name}")).unwrap()
}

/// Holds every rank's generation against the reference, and gives the first one's.
pub fn reproduce(name: &str, shape: &str) -> Result<Generation> {
    let Answer { prompt_tokens, tokens, logprobs, .. } = answer(name);
    let options = Generate::new(tokens.len());
    let mut ranks = on_mesh(shape, |mesh| options.run(&tiny(name, mesh)?, &prompt_tokens))?;
    for generation in &ranks {
        assert_eq!(generation.tokens, tokens, "{name} on {shape}");
        assert_close(&generation.logprobs, &logprobs, (name, shape));
    }
    Ok(ranks.remove(0))
}

fn on_one_device(name: &str, options: Generate, prompt: &[u32]) -> Result<Generation> {
    Ok(on_mesh("tp=1", |mesh| options.run(&tiny(name, mesh)?, prompt))?.remove(0))
}

#[test]
fn every_tp_gives_the_reference_for_two_collectives_a_layer_plus_two() -> Result<()> {
    for name in ["llama", "llama3", "qwen2", "gpt2", "mixtral"] {
        for shape in ["tp=1", "tp=2", "tp=3", "tp=5", "tp=7", "tp=2,tp2=2"] {
            let counts = Vec::from_iter(reproduce(name, shape)?.collectives_per_token);
            let wanted = [("all_gather", 1), ("all_reduce", 5)];
            assert_eq!(counts, wanted[..if shape == "tp=1" { 0 } else { 2 }], "{name} on {shape}");
        }
    }
    Ok(())
}

#[test]
fn experts_generate_on_any_number_of_ranks() -> Result<()> {
    for shape in ["ep=2", "ep=7", "ep=3,tp=2"] {
        assert_eq!(reproduce("mixtral", shape)?.collectives_per_token["all_to_all"], 6);
    }
    Ok(())
}

#[test]
fn the_axes_of_training_generate_too() -> Result<()> {
    ["dp=2,tp=2", "fsdp=3", "cp=2,tp=2"].iter().try_for_each(|on| reproduce("llama", on).map(drop))
}

#[test]
fn a_cache_filled_in_parts_gives_the_logits_of_one_pass() -> Result<()> {
    for name in ["llama3", "gpt2"] {
        on_mesh("tp=3", |mesh| {
            let (model, mut cache) = (tiny(name, mesh)?, Cache::new(7));
            let ids = model.batch((10..24).collect(), [2, 7])?;
            let whole = model.forward(&ids)?;
            for (start, length) in [(0, 3), (3, 1), (4, 3)] {
                let logits = model.forward_cached(&ids.narrow(1, start, length)?, &mut cache)?;
                let wanted = whole.narrow(1, start + length - 1, 1)?;
                assert_close(&logits.to_vec()?, &wanted.to_vec()?, (name, start));
            }
            assert_refused(model.forward_cached(&ids, &mut cache), "holds 7 of 7 positions");
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn a_rank_holds_only_its_share_of_the_weights_and_the_cache() -> Result<()> {
    let held = |shape| {
        let ranks = on_mesh(shape, |mesh| {
            let (model, memory) = (tiny("llama", mesh)?, mesh.world().memory());
            model.materialize()?;
            let (weights, mut cache) = (memory.peak(), Cache::new(100));
            model.forward_cached(&model.batch(vec![1], [1, 1])?, &mut cache)?;
            let with_cache = memory.live();
            drop(cache);
            Ok([weights, with_cache - memory.live()].map(|bytes| bytes as f64))
        });
        ranks.map(|ranks| ranks[0])
    };
    let (whole, third) = (held("tp=1")?, held("tp=3")?);
    assert!(third[0] < 0.36 * whole[0] && third[1] < 0.36 * whole[1], "{third:?} of {whole:?}");
    Ok(())
}

#[test]
fn a_seed_gives_the_same_samples_on_any_mesh() -> Result<()> {
    let sample = |shape, seed| {
        let options = Generate::new(10).temperature(1.3).top_p(0.9).seed(seed);
        on_mesh(shape, |mesh| Ok(options.run(&tiny("qwen2", mesh)?, &[5, 6])?.tokens))
    };
    let wanted = sample("tp=1", 7)?.remove(0);
    assert!(sample("tp=3", 7)?.iter().all(|tokens| *tokens == wanted));
    assert_ne!(sample("tp=1", 8)?[0], wanted);
    Ok(())
}

#[test]
fn generation_ends_at_a_stop_token_the_length_or_the_context() -> Result<()> {
    let Answer { prompt_tokens, tokens, .. } = answer("llama");
    let stopped =
        on_one_device("llama", Generate::new(9).stop_tokens([tokens[2]]), &prompt_tokens)?;
    assert_eq!((&stopped.tokens[..], stopped.stop), (&tokens[..3], Stop::Token));
    let none = on_one_device("llama", Generate::new(0), &prompt_tokens)?;
    assert_eq!((none.tokens.len(), none.stop), (0, Stop::Length));
    let full = on_one_device("llama", Generate::new(usize::MAX), &[1; 126])?;
    assert_eq!((full.tokens.len(), full.stop), (3, Stop::Context));
    Ok(())
}

#[test]
fn tokens_are_streamed_once_however_often_the_run_is_repeated() -> Result<()> {
    on_mesh("tp=2", |mesh| {
        let mut streamed = Vec::new();
        let generation =
            Generate::new(4).repeat(2).stream(&tiny("gpt2", mesh)?, &[3], |token| {
                streamed.push(token);
                Ok(())
            })?;
        assert_eq!(streamed, generation.tokens);
        assert!(generation.decode_tokens_per_s.is_some());
        Ok(())
    })
    .map(drop)
}

#[test]
fn half_precision_stays_near_the_reference() -> Result<()> {
    for name in ["llama3", "gpt2", "mixtral"] {
        let Answer { prompt_tokens, tokens, logprobs, .. } = answer(name);
        on_mesh("tp=2", |mesh| {
            let mut model = Pretrained::open(case("models").join(name))?.load(mesh, DType::F16)?;
            model.parallelize(&Parallelism::inference())?;
            let generation = Generate::new(1).run(&model, &prompt_tokens)?;
            assert_eq!(generation.tokens[0], tokens[0]);
            assert!((generation.logprobs[0] - logprobs[0]).abs() < 0.03, "{name}: {generation:?}");
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn a_bad_request_is_refused_on_every_rank() -> Result<()> {
    let (plain, shape) = (|| Generate::new(2), "tp=3".parse()?);
    let requests: [(Generate, &[u32], &str); 7] = [
        (plain(), &[], "the prompt is empty"),
        (plain(), &[1, 101], "token id 101 (at position 1)"),
        (plain(), &[1; 129], "past the model's context of 128"),
        (plain().stop_tokens([500]), &[1], "the stop tokens: token id 500"),
        (plain().temperature(f64::NAN), &[1], "temperature"),
        (plain().top_p(0.0), &[1], "top-p"),
        (plain().repeat(0), &[1], "repeat"),
    ];
    launcher(&shape)?.run(|world| {
        let model = tiny("llama", &DeviceMesh::new(&world, &shape)?)?;
        for (options, prompt, cause) in &requests {
            assert_refused(options.run(&model, prompt), cause);
        }
        assert_refused(model.batch(vec![1, -1], [1, 2]), "token id -1");
        assert_refused(model.forward(&model.batch(Vec::new(), [2, 0])?), "holds no token");
        Ok(())
    })?;
    Ok(())
}

#[test]
fn greedy_answers_in_half_precision_are_the_same_on_any_number_of_ranks() -> Result<()> {
    let answers = |shape| {
        let by_rank = on_mesh(shape, |mesh| {
            let mut model = Pretrained::open(case("models/llama"))?.load(mesh, DType::BF16)?;
            model.parallelize(&Parallelism::inference())?;
            let answer = |seed: u32| {
                let prompt: Vec<_> = (1..5).map(|at| (seed * 17 + at * at * 7) % 97 + 3).collect();
                Ok(Generate::new(16).stop_tokens([]).run(&model, &prompt)?.tokens)
            };
            (0..20).map(answer).collect::<Result<Vec<_>>>()
        });
        by_rank.map(|mut answers| answers.remove(0))
    };
    let [one, two, three] = [answers("tp=1")?, answers("tp=2")?, answers("tp=3")?];
    let same = (0..20)
        .filter(|&at| one[at].len() == 16 && one[at] == two[at] && one[at] == three[at])
        .count();
    println!("{same} of 20 answers are the same");
    assert!(same >= 19, "{same}");
    Ok(())
}
