//! Many prompts at once, against transformers and against each prompt alone.

use serde::Deserialize;
use shardwise_mesh::DeviceMesh;
use shardwise_models::{Generate, Stop};
use shardwise_parallel::Module;
use shardwise_tensor::Result;

use crate::{assert_close, assert_refused, cases, on_mesh, tiny};

#[derive(Deserialize)]
struct Case {
    model: String,
    max_new_tokens: usize,
    results: Vec<Answer>,
}

#[derive(Deserialize)]
struct Answer {
    prompt_tokens: Vec<u32>,
    tokens: Vec<u32>,
    logprobs: Vec<f32>,
}

#[test]
fn each_answer_is_that_of_transformers() -> Result<()> {
    let meshes = ["dp=3,tp=2", "pp=2,tp=2", "tp=3", "ep=3", "cp=2,fsdp=2"];
    for (Case { model, max_new_tokens, results }, shape) in
        cases("batch.jsonl").into_iter().zip(meshes)
    {
        let prompts = Vec::from_iter(results.iter().map(|answer| &answer.prompt_tokens));
        let options = Generate::new(max_new_tokens).batch(4).prefill_chunk(13);
        let run = |mesh: &DeviceMesh| {
            options.run_many(&tiny(&model["models/".len()..], mesh)?, &prompts, |_, _| Ok(()))
        };
        for got in on_mesh(shape, run)? {
            assert_eq!(got.results.len(), results.len());
            for (got, wanted) in got.results.iter().zip(&results) {
                assert_eq!(got.tokens, wanted.tokens, "{model}");
                assert_close(&got.logprobs, &wanted.logprobs, &model);
            }
        }
    }
    Ok(())
}

#[test]
fn sampled_answers_are_those_of_each_prompt_alone() -> Result<()> {
    let mut rng = fastrand::Rng::with_seed(17);
    for (name, shape) in [
        ("gpt2", "dp=2"),
        ("window", "tp=1"),
        ("gemma3", "dp=3,pp=2"),
        ("mixtral", "ep=2,tp=2"),
        ("llama", "tp=5"),
    ] {
        let prompts = Vec::from_iter(
            (0..rng.usize(4..9))
                .map(|_| Vec::from_iter((0..rng.usize(1..30)).map(|_| rng.u32(..80)))),
        );
        let options =
            Generate::new(7).temperature(1.2).top_k(rng.usize(2..40)).top_p(0.95).seed(rng.u64(..));
        let options = options.repetition_penalty(1.3).stop_tokens((0..80).step_by(6));
        let alone = on_mesh("tp=1", |mesh| {
            let model = tiny(name, mesh)?;
            prompts.iter().map(|prompt| options.run(&model, prompt)).collect::<Result<Vec<_>>>()
        })?;
        let options = options.batch(rng.usize(2..5)).prefill_chunk(rng.usize(1..40));
        for together in
            on_mesh(shape, |mesh| options.run_many(&tiny(name, mesh)?, &prompts, |_, _| Ok(())))?
        {
            for (got, wanted) in together.results.iter().zip(&alone[0]) {
                assert_eq!((&got.tokens, got.stop), (&wanted.tokens, wanted.stop), "{name}");
                assert_close(&got.logprobs, &wanted.logprobs, name);
            }
        }
    }
    Ok(())
}

#[test]
fn top_k_of_one_is_greedy_and_reports_the_models_own_probabilities() -> Result<()> {
    on_mesh("tp=1", |mesh| {
        let model = tiny("llama", mesh)?;
        let greedy = Generate::new(8).run(&model, &[3, 4])?;
        let narrow = Generate::new(8).temperature(5.0).top_k(1).run(&model, &[3, 4])?;
        assert_eq!(narrow.tokens, greedy.tokens);
        assert_close(&narrow.logprobs, &greedy.logprobs, "top-k");
        assert_ne!(
            Generate::new(8).temperature(5.0).top_k(9).run(&model, &[3, 4])?.tokens,
            greedy.tokens
        );
        assert_refused(Generate::new(1).top_k(0).run(&model, &[3]), "top-k must be at least 1");
        assert_refused(
            Generate::new(1).run_many(&model, &[vec![3], vec![]], |_, _| Ok(())),
            "prompt 1",
        );
        Ok(())
    })
    .map(drop)
}

#[test]
fn a_place_is_refilled_as_soon_as_its_answer_ends() -> Result<()> {
    on_mesh("tp=1", |mesh| {
        let model = tiny("llama", mesh)?;
        // The context of 128 ends the first three answers after one token each.
        let prompts = [vec![1; 128], vec![2; 128], vec![3; 128], vec![4; 5], vec![5; 4]];
        let mut ended = Vec::new();
        let (_, log) = mesh.world().record(|| {
            Generate::new(20).batch(2).run_many(&model, &prompts, |index, answer| {
                ended.push((index, answer.stop));
                Ok(())
            })
        })?;
        assert_eq!(ended[..3], [0, 1, 2].map(|index| (index, Stop::Context)));
        // Three passes read prompts, and the last two answers share the other 19.
        let passes = log.operators().filter(|event| event.name == "attention").count()
            / model.config().layers();
        assert_eq!((ended.len(), passes), (5, 3 + 19));
        Ok(())
    })
    .map(drop)
}

#[test]
fn the_cache_holds_the_prompts_at_hand_and_the_heads_that_a_rank_uses() -> Result<()> {
    let held = |shape, lengths: &[usize]| {
        let prompts = Vec::from_iter(lengths.iter().map(|&length| vec![1; length]));
        on_mesh(shape, |mesh| {
            let (model, memory) = (tiny("llama", mesh)?, mesh.world().memory());
            model.materialize()?;
            let mut with_cache = 0;
            Generate::new(1).run_many(&model, &prompts, |_, _| {
                with_cache = memory.live();
                Ok(())
            })?;
            Ok(with_cache - memory.live())
        })
    };
    let one = held("tp=1", &[100])?[0];
    assert_eq!(held("tp=1", &[100, 2, 3, 5])?, [one * 110 / 100]);
    assert_eq!(held("dp=2", &[100, 100, 100, 100])?, [2 * one; 2]);
    // Each pair of the six heads has one of the three kv heads.
    assert_eq!(held("tp=7", &[100])?, [1, 1, 1, 1, 1, 1, 0].map(|heads| heads * one / 3));
    Ok(())
}
