//! What each built-in family reads from its `config.json`, beyond the sizes that all have.

use shardwise_tensor::{Result, ensure};

use crate::config::{Config, Mixture};
use crate::json::Keys;
use crate::rope::Rope;
use crate::window::Window;
use crate::{Architecture, Design};

/// A `model_type`, and how its `config.json` describes its layers. [`register`](Self::register) adds one.
#[derive(Clone, Copy, Debug)]
pub struct Family {
    pub(crate) architecture: Architecture,
    pub(crate) model_type: &'static str,
    /// Another one under which transformers saves it.
    pub(crate) other_type: Option<&'static str>,
    /// Other names of keys, each with the key that it overrides.
    pub(crate) aliases: &'static [(&'static str, &'static str)],
    /// The values of the keys that a file leaves out, as JSON.
    pub(crate) defaults: &'static str,
    /// Without this, each head has its own.
    pub(crate) kv_heads: Option<usize>,
    pub(crate) describe: fn(&Keys, &mut Config) -> Result<()>,
    pub(crate) adjust: fn(&Keys, &mut Design) -> Result<()>,
}

const LLAMA: Family = Family {
    architecture: Architecture::Llama,
    model_type: "llama",
    other_type: None,
    aliases: &[],
    defaults: r#"{"rms_norm_eps": 1e-6, "rope_theta": 1e4, "max_position_embeddings": 2048}"#,
    kv_heads: None,
    describe: llama,
    adjust: |_, _| Ok(()),
};

pub(crate) const FAMILIES: [Family; 8] = [
    LLAMA,
    Family {
        architecture: Architecture::Mistral,
        model_type: "mistral",
        other_type: Some("ministral"),
        defaults: r#"{"rms_norm_eps": 1e-6, "rope_theta": 1e4, "max_position_embeddings": 131072}"#,
        kv_heads: Some(8),
        describe: mistral,
        ..LLAMA
    },
    Family {
        architecture: Architecture::Qwen2,
        model_type: "qwen2",
        defaults: r#"{"rms_norm_eps": 1e-6, "rope_theta": 1e4, "max_position_embeddings": 32768}"#,
        kv_heads: Some(32),
        describe: qwen2,
        ..LLAMA
    },
    Family {
        architecture: Architecture::Qwen3,
        model_type: "qwen3",
        defaults: r#"{"rms_norm_eps": 1e-6, "rope_theta": 1e4, "max_position_embeddings": 32768, "head_dim": 128}"#,
        kv_heads: Some(32),
        describe: qwen3,
        ..LLAMA
    },
    Family {
        architecture: Architecture::Gemma3,
        model_type: "gemma3_text",
        aliases: &[("hidden_activation", "hidden_act")],
        defaults: r#"{
            "rms_norm_eps": 1e-6, "rope_theta": 1e6, "max_position_embeddings": 131072, "head_dim": 256,
            "hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": true
        }"#,
        kv_heads: Some(4),
        describe: gemma3,
        ..LLAMA
    },
    Family {
        architecture: Architecture::Mixtral,
        model_type: "mixtral",
        aliases: &[("num_experts", "num_local_experts")],
        defaults: r#"{
            "rms_norm_eps": 1e-5, "rope_theta": 1e6, "max_position_embeddings": 131072,
            "num_local_experts": 8, "num_experts_per_tok": 2
        }"#,
        kv_heads: Some(8),
        describe: mixtral,
        ..LLAMA
    },
    Family {
        architecture: Architecture::Qwen3Moe,
        model_type: "qwen3_moe",
        aliases: &[("num_experts", "num_local_experts")],
        defaults: r#"{
            "rms_norm_eps": 1e-6, "rope_theta": 1e4, "max_position_embeddings": 32768,
            "num_local_experts": 128, "num_experts_per_tok": 8
        }"#,
        kv_heads: Some(4),
        describe: qwen3_moe,
        ..LLAMA
    },
    Family {
        architecture: Architecture::Gpt2,
        model_type: "gpt2",
        aliases: &[
            ("hidden_size", "n_embd"),
            ("max_position_embeddings", "n_positions"),
            ("num_attention_heads", "n_head"),
            ("num_hidden_layers", "n_layer"),
        ],
        defaults: r#"{"layer_norm_epsilon": 1e-5, "n_positions": 1024, "tie_word_embeddings": true}"#,
        describe: gpt2,
        ..LLAMA
    },
];

fn llama(keys: &Keys, config: &mut Config) -> Result<()> {
    config.design.mlp_bias = keys.get_or("mlp_bias", false)?;
    attention_biases(keys, config)
}

fn mistral(keys: &Keys, config: &mut Config) -> Result<()> {
    config.window = Window::read_mistral(keys, config.layers)?;
    Ok(())
}

fn qwen2(keys: &Keys, config: &mut Config) -> Result<()> {
    config.window = Window::read_qwen(keys, config.layers)?;
    config.design.qkv_bias = true;
    Ok(())
}

fn qwen3(keys: &Keys, config: &mut Config) -> Result<()> {
    config.window = Window::read_qwen(keys, config.layers)?;
    config.design.qk_norm = true;
    attention_biases(keys, config)
}

fn gemma3(keys: &Keys, config: &mut Config) -> Result<()> {
    ensure!(
        !keys.get_or("use_bidirectional_attention", false)?,
        "use_bidirectional_attention is not implemented"
    );
    config.window = Window::read_gemma3(keys, config.layers)?;
    config.window_rope = Some(Rope::read_local(keys, config.head_width, config.context)?);
    if !keys.mentions("pad_token_id") {
        config.padding = Some(0);
    }
    let design = &mut config.design;
    (design.qk_norm, design.sandwich_norms, design.zero_centered_norms) = (true, true, true);
    design.embedding_scale = (config.width as f64).sqrt();
    design.attention_scale = Some(keys.get_or("query_pre_attn_scalar", 256_f64)?.sqrt().recip());
    design.logit_cap = keys.get("final_logit_softcapping")?;
    attention_biases(keys, config)
}

fn mixtral(keys: &Keys, config: &mut Config) -> Result<()> {
    config.window = Window::read(keys, None)?;
    config.mixture = Some(Mixture::read(keys, config)?);
    Ok(())
}

fn qwen3_moe(keys: &Keys, config: &mut Config) -> Result<()> {
    if keys.get_or("use_sliding_window", false)? {
        config.window = Window::read(keys, Some(Window::USUAL_SIZE))?;
    }
    let (dense, step) =
        (keys.get_or("mlp_only_layers", Vec::new())?, keys.size_or("decoder_sparse_step", 1)?);
    let is_sparse = |layer: usize| (layer + 1).is_multiple_of(step) && !dense.contains(&layer);
    let mixture = Mixture {
        inner: keys.size_or("moe_intermediate_size", 768)?,
        layers: (0..config.layers).map(is_sparse).collect(),
        normalizes: keys.get_or("norm_topk_prob", false)?,
        module: "mlp",
        stored_names: ["gate_proj", "down_proj", "up_proj"],
        ..Mixture::read(keys, config)?
    };
    config.mixture = mixture.layers.contains(&true).then_some(mixture);
    config.design.qk_norm = true;
    attention_biases(keys, config)
}

fn gpt2(keys: &Keys, config: &mut Config) -> Result<()> {
    ensure!(!keys.get_or("add_cross_attention", false)?, "add_cross_attention is not implemented");
    config.scale_by_width = keys.get_or("scale_attn_weights", true)?;
    config.scale_by_layer = keys.get_or("scale_attn_by_inverse_layer_idx", false)?;
    Ok(())
}

fn attention_biases(keys: &Keys, config: &mut Config) -> Result<()> {
    let has_them = keys.get_or("attention_bias", false)?;
    (config.design.qkv_bias, config.design.output_bias) = (has_them, has_them);
    Ok(())
}
