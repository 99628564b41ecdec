//! Sliding windows. The tiny Mistral has one of 7, which its cases reach well past.

use serde_json::{Value, json};
use shardwise_models::{Generate, LanguageModel};
use shardwise_parallel::Weights;
use shardwise_tensor::Result;

use crate::generate::reproduce;
use crate::{assert_close, assert_refused, llama_with, on_mesh};

#[test]
fn generation_past_the_window_gives_the_reference() -> Result<()> {
    ["tp=1", "tp=3", "cp=2,tp=2"]
        .into_iter()
        .try_for_each(|shape| reproduce("window", shape).map(drop))
}

/// How many of the last tokens bear on the last logits of a model of two layers.
fn reach(changes: Value) -> Result<usize> {
    const LENGTH: usize = 9;
    let config = llama_with(changes)?;
    let reach = on_mesh("tp=1", |mesh| {
        let model = LanguageModel::new(&config, &Weights::random(mesh, 0))?;
        let logits = |changed: usize| {
            let ids = (0..LENGTH).map(|at| if at < changed { 12 } else { at as i64 }).collect();
            model.forward(&model.batch(ids, [1, LENGTH])?)?.select(1, -1)?.to_vec::<f32>()
        };
        let all = (0..LENGTH).map(logits).collect::<Result<Vec<_>>>()?;
        Ok(LENGTH + 1 - all.iter().take_while(|logits| **logits == all[0]).count())
    })?;
    Ok(reach[0])
}

#[test]
fn each_family_puts_its_window_on_the_layers_that_transformers_does() -> Result<()> {
    let (slides, full) = ("sliding_attention", "full_attention");
    // Two windows of 3 reach 5 tokens, and one full layer reaches all 9.
    for (family, mut changes, wanted) in [
        ("mistral", json!({}), 5),
        ("mistral", json!({"sliding_window": null}), 9),
        ("mistral", json!({"layer_types": [slides, full]}), 9),
        ("mixtral", json!({"num_local_experts": 1, "num_experts_per_tok": 1}), 5),
        ("llama", json!({}), 9),
        ("qwen2", json!({"max_window_layers": 0}), 9),
        ("qwen2", json!({"use_sliding_window": true, "max_window_layers": 0}), 5),
        ("qwen2", json!({"use_sliding_window": true, "max_window_layers": 1}), 9),
        ("qwen2", json!({"use_sliding_window": true, "layer_types": [slides, slides]}), 5),
    ] {
        changes["model_type"] = family.into();
        changes.as_object_mut().unwrap().entry("sliding_window").or_insert(3.into());
        assert_eq!(reach(changes.clone())?, wanted, "{changes}");
    }
    Ok(())
}

#[test]
fn a_cache_keeps_each_layer_to_its_own_window() -> Result<()> {
    let config = llama_with(json!({"model_type": "qwen2", "sliding_window": 3,
        "use_sliding_window": true, "max_window_layers": 1}))?;
    on_mesh("tp=3", |mesh| {
        let (model, prompt) =
            (LanguageModel::new(&config, &Weights::random(mesh, 0))?, [5, 1, 7, 2]);
        let made = Generate::new(6).run(&model, &prompt)?;
        let ids: Vec<i64> = prompt.iter().chain(&made.tokens).map(|&id| id.into()).collect();
        let all =
            model.forward(&model.batch(ids.clone(), [1, 10])?)?.log_softmax(-1)?.to_vec::<f32>()?;
        let wanted: Vec<_> = (4..10).map(|at| all[(at - 1) * 13 + ids[at] as usize]).collect();
        assert_close(&made.logprobs, &wanted, "with a cache");
        Ok(())
    })?;
    Ok(())
}

#[test]
fn a_window_that_makes_no_sense_is_refused() {
    for (changes, cause) in [
        (json!({"model_type": "mistral", "sliding_window": 0}), "sliding_window is 0"),
        (json!({"model_type": "mistral", "sliding_window": -1}), "sliding_window"),
        (
            json!({"model_type": "qwen2", "layer_types": ["full_attention"]}),
            "lists 1 layers, not 2",
        ),
        (json!({"model_type": "qwen2", "layer_types": ["full_attention", "mamba"]}), "\"mamba\""),
        (
            json!({"model_type": "qwen2", "layer_types": ["full_attention", "sliding_attention"]}),
            "needs use_sliding_window",
        ),
    ] {
        assert_refused(llama_with(changes), cause);
    }
}
