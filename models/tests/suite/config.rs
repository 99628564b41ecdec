use serde_json::{Value, json};
use shardwise_mesh::{DeviceMesh, World};
use shardwise_models::{Architecture, Config, LanguageModel};
use shardwise_parallel::Weights;
use shardwise_tensor::{DType, Result};

use crate::{assert_refused, llama_with};

fn logits(changes: Value) -> Result<Vec<f32>> {
    let mesh = DeviceMesh::new(&World::solo(), [("tp", 1)])?;
    let model = LanguageModel::new(&llama_with(changes)?, &Weights::random(&mesh, 0))?;
    model.forward(&model.batch((0..9).collect(), [1, 9])?)?.to_vec()
}

#[test]
fn old_and_new_spellings_of_rope_give_one_model() -> Result<()> {
    let scaling = |mut more: Value| {
        let shared = json!({"factor": 8, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
            "original_max_position_embeddings": 16});
        more.as_object_mut().unwrap().extend(shared.as_object().unwrap().clone());
        more
    };
    let new = logits(
        json!({"rope_parameters": scaling(json!({"rope_type": "llama3", "rope_theta": 500}))}),
    )?;
    for key in ["rope_type", "type"] {
        assert_eq!(
            logits(json!({"rope_theta": 500.0, "rope_scaling": scaling(json!({key: "llama3"}))}))?,
            new
        );
    }
    let unscaled = logits(json!({"rope_theta": 500, "rope_scaling": null}))?;
    assert_eq!(logits(json!({"rope_parameters": {"rope_theta": 500}}))?, unscaled);
    assert!(unscaled != new && unscaled != logits(json!({}))?);
    Ok(())
}

#[test]
fn nulls_and_unknown_keys_change_nothing() -> Result<()> {
    let noisy = json!({"head_dim": null, "num_key_value_heads": null, "hidden_act": null,
        "quantization_config": null, "eos_token_id": null, "made_by": {"a": [1]}});
    assert_eq!(logits(noisy)?, logits(json!({}))?);
    Ok(())
}

#[test]
fn dtypes_end_tokens_and_families_have_two_spellings() -> Result<()> {
    for key in ["dtype", "torch_dtype"] {
        assert_eq!(llama_with(json!({key: "bfloat16"}))?.dtype(), Some(DType::BF16));
    }
    assert_eq!(llama_with(json!({"eos_token_id": 2}))?.stop_tokens(), [2]);
    assert_eq!(llama_with(json!({"eos_token_id": [2, 7]}))?.stop_tokens(), [2, 7]);
    let by_class = llama_with(json!({"model_type": null, "architectures": ["Qwen2ForCausalLM"]}))?;
    assert_eq!(by_class.architecture(), Architecture::Qwen2);
    Ok(())
}

#[test]
fn what_is_not_implemented_or_makes_no_sense_is_refused_by_name() {
    for (changes, cause) in [
        (json!({"model_type": "bert"}), "\"bert\" is not supported"),
        (json!({"model_type": null}), "model_type is missing"),
        (json!({"architectures": ["LlamaForSequenceClassification"]}), "SequenceClassification"),
        (json!({"rope_scaling": {"type": "dynamic", "factor": 2}}), "dynamic"),
        (json!({"rope_scaling": {"type": "llama3", "factor": 2}}), "low_freq_factor is missing"),
        (json!({"partial_rotary_factor": 0.5}), "partial_rotary_factor"),
        (json!({"hidden_act": "mish"}), "mish"),
        (json!({"quantization_config": {"quant_method": "gptq"}}), "quantized weights (gptq)"),
        (json!({"hidden_size": null}), "hidden_size is missing"),
        (json!({"hidden_size": "24"}), "hidden_size: invalid type"),
        (json!({"num_attention_heads": 0}), "num_attention_heads is 0"),
        (json!({"num_key_value_heads": 3}), "no multiple of num_key_value_heads 3"),
        (json!({"head_dim": 5}), "even head_dim"),
        (json!({"vocab_size": 1_u64 << 40}), "vocab_size"),
        (json!({"num_hidden_layers": 1_000_000}), "at most 4096 layers"),
        (json!({"model_type": "mixtral", "num_local_experts": 1}), "num_experts_per_tok 2"),
    ] {
        assert_refused(llama_with(changes), cause);
    }
    assert_refused("[1]".parse::<Config>(), "not a JSON object");
}
