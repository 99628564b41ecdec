//! What `generation_config.json` does to an answer. The numbers come from transformers 5.27.

use std::fs;

use serde_json::{Value, json};
use shardwise_models::{Estimate, Generate, Generation, Parallelism, Pretrained, Train};
use shardwise_tensor::{DType, Result};
use tempfile::TempDir;

use crate::files::{copy_of, edit};
use crate::keys::{changed, train};
use crate::{assert_close, assert_refused, on_mesh};

const FILE: &str = "generation_config.json";
const PROMPT: [u32; 6] = [5, 17, 42, 9, 7, 33];
/// What the tiny GPT-2 says to it, without a penalty and with one of 1.7.
const PLAIN: [u32; 7] = [40, 51, 47, 70, 47, 47, 47];
const PENALIZED: [u32; 7] = [40, 51, 47, 70, 30, 15, 46];

pub fn generate(
    folder: &TempDir,
    shape: &str,
    options: Generate,
    prompt: &[u32],
) -> Result<Generation> {
    let pretrained = Pretrained::open(folder)?;
    let mut ranks = on_mesh(shape, |mesh| {
        let mut model = pretrained.load(mesh, DType::F32)?;
        model.parallelize(&Parallelism::inference())?;
        options.run(&model, prompt)
    })?;
    assert!(ranks.iter().all(|rank| rank.tokens == ranks[0].tokens));
    Ok(ranks.remove(0))
}

fn answer(folder: &TempDir) -> Result<Vec<u32>> {
    Ok(generate(folder, "tp=1", Generate::new(7), &PROMPT)?.tokens)
}

fn with_settings(name: &str, settings: Value) -> TempDir {
    let folder = copy_of(name);
    edit(&folder, FILE, |_| settings.to_string().into());
    folder
}

#[test]
fn a_repetition_penalty_changes_the_tokens_but_not_their_log_probabilities() -> Result<()> {
    for (name, penalty, tokens, logprobs) in [
        (
            "gpt2",
            1.7,
            [40, 51, 47, 70, 30, 15, 46],
            [-2.53303, -2.42519, -2.34314, -2.32077, -3.17627, -3.11173, -2.72098],
        ),
        (
            "gpt2",
            0.6,
            [40, 40, 40, 40, 40, 51, 70],
            [-2.53303, -2.74258, -2.77245, -2.77512, -2.35883, -1.5898, -2.1981],
        ),
        (
            "qwen2",
            1.7,
            [39, 21, 29, 83, 51, 54, 11],
            [-1.59367, -2.13176, -2.2476, -3.00251, -2.75581, -3.18874, -3.12365],
        ),
        (
            "llama3",
            1.7,
            [63, 73, 68, 86, 51, 77, 16],
            [-2.83579, -2.17652, -2.55668, -2.30917, -2.78461, -1.45193, -2.36592],
        ),
    ] {
        let folder = with_settings(name, json!({"repetition_penalty": penalty}));
        for shape in ["tp=1", "tp=3"] {
            let got = generate(&folder, shape, Generate::new(7), &PROMPT)?;
            assert_eq!(got.tokens, tokens, "{name} on {shape}");
            assert_close(&got.logprobs, &logprobs, (name, shape));
        }
    }
    Ok(())
}

#[test]
fn sampling_has_the_penalty_too() -> Result<()> {
    let folder = with_settings("gpt2", json!({"repetition_penalty": 1.7}));
    let narrow = Generate::new(7).temperature(1.0).top_p(1e-6);
    assert_eq!(generate(&folder, "tp=2", narrow, &PROMPT)?.tokens, PENALIZED);
    Ok(())
}

#[test]
fn the_settings_in_config_json_count_only_where_there_is_no_generation_config() -> Result<()> {
    let without_file = |folder: TempDir| {
        assert_eq!(answer(&folder)?, PLAIN);
        fs::remove_file(folder.path().join(FILE)).unwrap();
        answer(&folder)
    };
    assert_eq!(without_file(changed("gpt2", json!({"repetition_penalty": 1.7})))?, PENALIZED);
    assert_eq!(without_file(changed("gpt2", json!({"eos_token_id": 47})))?, PLAIN[..3]);
    assert_refused(
        without_file(changed("gpt2", json!({"num_beams": 3}))),
        "config.json: num_beams",
    );
    Ok(())
}

#[test]
fn settings_that_leave_a_greedy_answer_alone_are_accepted() -> Result<()> {
    for settings in [
        json!({"do_sample": true, "temperature": 0.6, "top_k": 20, "top_p": 0.9, "min_p": 0.1,
            "top_h": 0.4, "typical_p": 0.5, "epsilon_cutoff": 0.1, "eta_cutoff": 0.1}),
        json!({"max_length": 8, "max_new_tokens": 2, "num_return_sequences": 2, "pad_token_id": 7,
            "bos_token_id": 5, "decoder_start_token_id": 1}),
        json!({"length_penalty": 2.0, "early_stopping": true, "num_beam_groups": 2,
            "diversity_penalty": 0.5}),
        json!({"use_cache": false, "cache_implementation": "static", "prefill_chunk_size": 2,
            "prompt_lookup_num_tokens": 3, "renormalize_logits": true, "remove_invalid_values": true}),
        json!({"num_beams": 1, "repetition_penalty": 1, "encoder_repetition_penalty": 1.0,
            "guidance_scale": 1, "min_length": 0, "no_repeat_ngram_size": 0, "penalty_alpha": 0.0,
            "suppress_tokens": [], "token_healing": false, "forced_eos_token_id": null}),
    ] {
        assert_eq!(answer(&with_settings("gpt2", settings.clone()))?, PLAIN, "{settings}");
    }
    Ok(())
}

#[test]
fn every_other_setting_is_refused_by_name() {
    let settings = json!({
        "num_beams": 4, "penalty_alpha": 0.6, "dola_layers": "high", "constraints": [{}],
        "force_words_ids": [[3]], "guidance_scale": 1.5, "sequence_bias": [[[3], 2.0]],
        "encoder_repetition_penalty": 1.2, "no_repeat_ngram_size": 2,
        "encoder_no_repeat_ngram_size": 2, "bad_words_ids": [[3]], "min_length": 9,
        "min_new_tokens": 1, "forced_bos_token_id": 0, "forced_eos_token_id": 0,
        "exponential_decay_length_penalty": [2, 1.5], "suppress_tokens": [0],
        "begin_suppress_tokens": [0], "watermarking_config": {}, "stop_strings": ["."],
        "max_time": 1.0, "token_healing": true, "is_assistant": true,
        "assistant_ensemble_weight": 0.5, "cache_implementation": "quantized",
        "repetition_penalty": 0, "eos_token_id": "</s>",
    });
    for (key, value) in settings.as_object().unwrap() {
        assert_refused(
            answer(&with_settings("gpt2", json!({key: value}))),
            &format!("{FILE}: {key}"),
        );
    }
}

#[test]
fn what_stops_a_generation_stops_neither_training_nor_an_estimate() -> Result<()> {
    let step = |folder: &TempDir| train(folder, "tp=1", Train::new(2, 8).steps(1));
    let wanted = step(&copy_of("gpt2"))?;
    for (folder, cause) in [
        (with_settings("gpt2", json!({"num_beams": 4})), "num_beams"),
        (with_settings("gpt2", json!("no object")), "not a JSON object"),
        (changed("gpt2", json!({"sliding_window": 3})), "sliding_window"),
    ] {
        assert_refused(answer(&folder), cause);
        assert_eq!(step(&folder)?, wanted);
        Estimate::generation(1, 8, 2).run(Pretrained::open(&folder)?.config(), &"tp=2".parse()?)?;
    }
    Ok(())
}

#[test]
fn a_window_that_only_transformers_cache_has_is_refused_once_it_would_matter() -> Result<()> {
    for key in ["sliding_window", "attention_chunk_size"] {
        assert_eq!(answer(&changed("gpt2", json!({key: 12})))?, PLAIN);
        assert_refused(answer(&changed("gpt2", json!({key: 11}))), key);
    }
    Ok(())
}
