//! Every key of `config.json` that transformers' code reads for our families, and what it does here.
//! The numbers come from transformers 5.27.

use itertools::Itertools;
use serde_json::{Value, json};
use shardwise_mesh::{DeviceMesh, World};
use shardwise_models::{Config, Generate, LanguageModel, Parallelism, Pretrained, Train};
use shardwise_parallel::{Module, Weights};
use shardwise_tensor::{DType, Result};
use tempfile::TempDir;

use crate::files::{copy_of, edit};
use crate::{assert_close, assert_refused, on_mesh};

const LLAMAS: &[&str] = &["llama", "mistral", "qwen2", "mixtral"];
const ALL: &[&str] = &["llama", "mistral", "qwen2", "mixtral", "gpt2"];
const GPT2: &[&str] = &["gpt2"];

fn merged(mut base: Value, changes: &Value) -> Value {
    base.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    base
}

/// A small model that has only the keys that it must have, and `changes`.
fn config(family: &str, changes: &Value) -> Result<Config> {
    let sizes = match family {
        "gpt2" => json!({"n_embd": 8, "n_layer": 2, "n_head": 2}),
        _ => json!({"hidden_size": 8, "intermediate_size": 5, "num_hidden_layers": 2,
            "num_attention_heads": 2}),
    };
    let base = merged(json!({"model_type": family, "vocab_size": 13}), &sizes);
    merged(base, changes).to_string().parse()
}

/// The logits of a batch, and all gradients of its loss.
fn outcome(family: &str, changes: &Value) -> Result<[Vec<f32>; 2]> {
    let mesh = DeviceMesh::new(&World::solo(), [("tp", 1)])?;
    let model = LanguageModel::new(&config(family, changes)?, &Weights::random(&mesh, 0))?;
    let ids = model.batch(vec![1, 12, 7, 3, 0, 7, 5], [1, 7])?;
    model.loss(&ids, &model.batch((2..9).collect(), [1, 7])?)?.backward()?;
    let mut gradients = Vec::new();
    for param in model.parameters() {
        gradients.extend(param.grad()?.unwrap().to_vec::<f32>()?);
    }
    Ok([model.forward(&ids)?.to_vec()?, gradients])
}

#[test]
fn these_keys_change_the_logits() -> Result<()> {
    let llama3 = json!({"rope_type": "llama3", "factor": 8, "low_freq_factor": 1,
        "high_freq_factor": 4, "original_max_position_embeddings": 16});
    let qwen2_window = json!({"use_sliding_window": true, "sliding_window": 2});
    let kinds = json!(["sliding_attention", "full_attention"]);
    let none = || json!({});
    // The families, what the key needs beside it, and the key.
    for (families, beside, key, value) in [
        (ALL, none(), "vocab_size", json!(14)),
        (ALL, none(), "hidden_size", json!(12)),
        (ALL, none(), "num_hidden_layers", json!(1)),
        (ALL, none(), "num_attention_heads", json!(4)),
        (LLAMAS, none(), "intermediate_size", json!(6)),
        (LLAMAS, none(), "num_key_value_heads", json!(1)),
        (LLAMAS, none(), "head_dim", json!(6)),
        (LLAMAS, none(), "rms_norm_eps", json!(0.1)),
        (LLAMAS, none(), "tie_word_embeddings", json!(true)),
        (&LLAMAS[..3], none(), "hidden_act", json!("gelu")),
        (LLAMAS, none(), "rope_theta", json!(3)),
        (LLAMAS, none(), "rope_parameters", json!({"rope_theta": 3})),
        (LLAMAS, none(), "rope_scaling", json!({"type": "linear", "factor": 2})),
        (LLAMAS, none(), "rope_parameters", llama3.clone()),
        (LLAMAS, json!({"rope_scaling": llama3}), "original_max_position_embeddings", json!(64)),
        (&["llama"], none(), "attention_bias", json!(true)),
        (&["llama"], none(), "mlp_bias", json!(true)),
        (&["mistral", "ministral", "mixtral"], none(), "sliding_window", json!(2)),
        (&["mistral", "ministral"], json!({"sliding_window": 2}), "layer_types", kinds.clone()),
        (&["qwen2"], qwen2_window.clone(), "layer_types", kinds),
        (&["qwen2"], qwen2_window, "max_window_layers", json!(1)),
        (
            &["qwen2"],
            json!({"sliding_window": 2, "max_window_layers": 0}),
            "use_sliding_window",
            json!(true),
        ),
        (&["mixtral"], none(), "num_local_experts", json!(3)),
        (&["mixtral"], none(), "num_experts_per_tok", json!(1)),
        (GPT2, none(), "n_embd", json!(12)),
        (GPT2, none(), "n_layer", json!(1)),
        (GPT2, none(), "n_head", json!(4)),
        (GPT2, none(), "n_inner", json!(5)),
        (GPT2, none(), "activation_function", json!("relu")),
        (GPT2, none(), "layer_norm_epsilon", json!(0.1)),
        (GPT2, none(), "scale_attn_weights", json!(false)),
        (GPT2, none(), "scale_attn_by_inverse_layer_idx", json!(true)),
        (GPT2, none(), "tie_word_embeddings", json!(false)),
    ] {
        for family in families {
            let [with, _] = outcome(family, &merged(beside.clone(), &json!({key: value})))?;
            assert!(with != outcome(family, &beside)?[0], "{key} of {family}");
        }
    }
    Ok(())
}

#[test]
fn these_spellings_and_defaults_give_one_model() -> Result<()> {
    let none = || json!({});
    let heads = |kv| merged(json!({"num_attention_heads": 64, "head_dim": 2}), &kv);
    let kv_heads = |count: Value| heads(json!({"num_key_value_heads": count}));
    let kinds = |full| json!({"sliding_window": 2, "layer_types": [full, "sliding_attention"]});
    let act = |name| json!({"activation_function": name});
    for (families, one, other) in [
        (GPT2, json!({"hidden_size": 12}), json!({"n_embd": 12})),
        (GPT2, json!({"num_hidden_layers": 1}), json!({"n_layer": 1})),
        (GPT2, json!({"num_attention_heads": 4}), json!({"n_head": 4})),
        (GPT2, json!({"max_position_embeddings": 9}), json!({"n_positions": 9})),
        (GPT2, act("gelu_python"), act("gelu")),
        (GPT2, act("swish"), act("silu")),
        (GPT2, act("gelu_pytorch_tanh"), act("gelu_new")),
        (GPT2, act("gelu_python_tanh"), act("gelu_new")),
        (GPT2, act("gelu_fast"), act("gelu_new")),
        (GPT2, act("gelu_accurate"), act("gelu_new")),
        (GPT2, none(), json!({"n_inner": 32, "n_positions": 1024, "layer_norm_epsilon": 1e-5})),
        (GPT2, none(), act("gelu_new")),
        (
            &["mixtral"],
            json!({"num_experts": 3, "num_local_experts": 5}),
            json!({"num_experts": 3}),
        ),
        (&["mixtral"], json!({"num_experts": 3}), json!({"num_local_experts": 3})),
        (&["mixtral"], none(), json!({"num_local_experts": 8, "num_experts_per_tok": 2})),
        (&["mixtral"], none(), json!({"rms_norm_eps": 1e-5, "rope_theta": 1e6})),
        (&LLAMAS[..3], none(), json!({"rms_norm_eps": 1e-6, "rope_theta": 1e4})),
        (LLAMAS, none(), json!({"hidden_act": "silu", "head_dim": 4})),
        (&["mistral", "qwen2"], kinds("attention"), kinds("full_attention")),
        (&["llama"], heads(none()), kv_heads(json!(64))),
        (&["mistral", "mixtral"], heads(none()), kv_heads(json!(8))),
        (&["qwen2"], heads(none()), kv_heads(json!(32))),
        (LLAMAS, kv_heads(Value::Null), kv_heads(json!(64))),
        (LLAMAS, json!({"pad_token_id": -1}), json!({"pad_token_id": 12})),
    ] {
        for family in families {
            let window = json!({"use_sliding_window": one.get("layer_types").is_some()});
            let [a, b] = [&one, &other].map(|keys| outcome(family, &merged(window.clone(), keys)));
            assert!(a? == b?, "{one} and {other} of {family}");
        }
    }
    Ok(())
}

#[test]
fn these_keys_change_nothing() -> Result<()> {
    for (families, keys) in [
        // These would in transformers' training, and are documented as never applied.
        (LLAMAS, json!({"attention_dropout": 0.5})),
        (GPT2, json!({"attn_pdrop": 0.5, "embd_pdrop": 0.5, "resid_pdrop": 0.5})),
        (
            &["mixtral"],
            json!({"router_jitter_noise": 0.5, "output_router_logits": true,
                "router_aux_loss_coef": 0.5}),
        ),
        // These do nothing there either, or change only the rounding.
        (ALL, json!({"initializer_range": 0.5, "use_cache": false, "bos_token_id": 7})),
        (ALL, json!({"pretraining_tp": 2, "attn_implementation": "eager", "per_layer_config": {}})),
        (GPT2, json!({"reorder_and_upcast_attn": true, "n_ctx": 3, "pad_token_id": 7})),
        (&LLAMAS[1..], json!({"attention_bias": true, "mlp_bias": true})),
        (&["llama", "qwen2", "gpt2"], json!({"sliding_window": 2, "attention_chunk_size": 2})),
        (LLAMAS, json!({"pad_token_id": 13})),
        (LLAMAS, json!({"pad_token_id": -14})),
    ] {
        for family in families {
            assert!(outcome(family, &keys)? == outcome(family, &json!({}))?, "{keys} of {family}");
        }
    }
    Ok(())
}

#[test]
fn these_keys_are_refused_by_name() {
    for (families, key, value) in [
        (ALL, "quantization_config", json!({"quant_method": "awq"})),
        (ALL, "is_causal", json!(false)),
        (ALL, "is_encoder_decoder", json!(true)),
        (ALL, "per_layer_config", json!({"0": {"intermediate_size": 3}})),
        (ALL, "configuration_files", json!(["config.4.0.0.json"])),
        (ALL, "vocab_size", Value::Null),
        (LLAMAS, "partial_rotary_factor", json!(0.5)),
        (LLAMAS, "rope_parameters", json!({"full_attention": {"rope_theta": 3}})),
        (LLAMAS, "hidden_act", json!("quick_gelu")),
        (LLAMAS, "pad_token_id", json!([7])),
        (&["mixtral"], "hidden_act", json!("gelu")),
        (&["mistral", "qwen2"], "layer_types", json!(["chunked_attention", "full_attention"])),
        (GPT2, "activation_function", json!("quick_gelu")),
        (GPT2, "add_cross_attention", json!(true)),
    ] {
        families
            .iter()
            .for_each(|family| assert_refused(config(family, &json!({key: value})), key));
    }
    for kind in ["dynamic", "longrope", "proportional"] {
        assert_refused(config("llama", &json!({"rope_scaling": {"rope_type": kind}})), kind);
    }
}

#[test]
fn sizes_that_would_exhaust_a_dry_run_are_refused() {
    let most = 1 << 24;
    for (family, keys, cause) in [
        ("mixtral", json!({"num_local_experts": most}), "num_local_experts is 16777216"),
        ("mixtral", json!({"num_experts": 4097}), "num_local_experts is 4097"),
        ("mixtral", json!({"num_experts": 4096, "num_hidden_layers": 17}), "65536 in all"),
        ("llama", json!({"head_dim": most}), "head_dim is 16777216"),
        ("llama", json!({"num_attention_heads": most, "head_dim": 2}), "65536 attention heads"),
        ("gpt2", json!({"n_layer": most}), "n_layer is 16777216"),
    ] {
        assert_refused(config(family, &keys), cause);
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    file.as_file().set_len(1 << 33).unwrap();
    assert_refused(Config::read(&file), "longer than 32 MiB");
}

#[test]
fn the_context_has_each_familys_default_and_grows_with_linear_scaling() -> Result<()> {
    let contexts = ALL.iter().map(|family| Ok(config(family, &json!({}))?.context()));
    assert_eq!(contexts.collect::<Result<Vec<_>>>()?, [2048, 131_072, 32_768, 131_072, 1024]);
    for (factor, context) in [(4.0, 40), (1.3, 13), (0.5, 10), (1e30, 1 << 24)] {
        let keys = json!({"max_position_embeddings": 10,
            "rope_parameters": {"rope_type": "linear", "factor": factor}});
        assert_eq!(config("llama", &keys)?.context(), context);
    }
    Ok(())
}

/// A copy of a tiny model, with changes to its `config.json`.
pub fn changed(name: &str, changes: Value) -> TempDir {
    let folder = copy_of(name);
    edit(&folder, "config.json", |text| {
        merged(serde_json::from_slice(&text).unwrap(), &changes).to_string().into()
    });
    folder
}

/// The losses and the gradient norms of some steps.
pub fn train(folder: &TempDir, shape: &str, options: Train) -> Result<[Vec<f32>; 2]> {
    let tokens =
        (0..400).map(|i| if i % 3 == 0 { 7 } else { (i * i * 13 + i) % 101 }).collect_vec();
    let (pretrained, options) = (Pretrained::open(folder)?, options.learning_rate(0.003));
    let mut ranks = on_mesh(shape, |mesh| {
        let mut model = pretrained.load(mesh, DType::F32)?;
        model.parallelize(&Parallelism::training())?;
        let training = options.run(&model, &tokens, drop)?;
        Ok([training.losses, training.grad_norms]
            .map(|all| all.iter().map(|&x| x as f32).collect()))
    })?;
    Ok(ranks.remove(0))
}

#[test]
fn the_padding_token_is_trained_as_in_transformers() -> Result<()> {
    for (name, losses, norms) in [
        ("llama", [5.00369, 5.37697, 5.25356], [5.23443, 4.67929, 5.99559]),
        ("qwen2", [5.50253, 5.651, 5.17819], [5.94669, 7.10847, 6.90631]),
        ("mixtral", [6.04559, 5.63467, 4.99316], [7.16709, 6.63448, 6.06882]),
        ("gpt2", [5.50073, 4.63994, 4.50047], [5.32447, 3.3394, 3.26169]),
    ] {
        let folder = changed(name, json!({"pad_token_id": 7}));
        for shape in ["tp=1", "fsdp=2,tp=3"] {
            let got = train(&folder, shape, Train::new(3, 8).steps(3))?;
            assert_close(&got.concat(), &[losses, norms].concat(), (name, shape));
        }
    }
    Ok(())
}

fn greedy(folder: &TempDir, prompt: &[u32]) -> Result<Vec<u32>> {
    Ok(crate::decoding::generate(folder, "tp=2", Generate::new(6), prompt)?.tokens)
}

#[test]
fn linear_scaling_gives_transformers_answers_past_the_stated_length() -> Result<()> {
    let keys = json!({"max_position_embeddings": 16, "rope_parameters": null,
        "rope_scaling": {"type": "linear", "factor": 4.0}});
    let (folder, prompt) =
        (changed("llama", keys), (0..65).map(|i| (i * 7 + 3) % 101).collect_vec());
    assert_eq!(greedy(&folder, &prompt[..24])?, [31, 49, 42, 6, 45, 69]);
    assert_eq!(greedy(&folder, &prompt[..14])?, [94, 59, 59, 59, 59, 59]);
    assert_refused(greedy(&folder, &prompt), "context of 64");
    let [losses, _] = train(&folder, "tp=2", Train::new(2, 24).steps(2))?;
    assert_close(&losses, &[5.20464, 5.03622], "losses");
    Ok(())
}

#[test]
fn the_original_length_outside_the_rope_settings_overrides_theirs() -> Result<()> {
    let folder = changed("llama3", json!({"original_max_position_embeddings": 8}));
    assert_eq!(greedy(&folder, &[5, 17, 42, 9, 7, 33])?, [51, 19, 22, 22, 22, 22]);
    Ok(())
}
