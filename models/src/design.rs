//! The families, and the ways in which those that are built like Llama differ.

/// A built-in family of models, or the one that a [`Family`](crate::Family) of your own is based on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Architecture {
    /// Llama 2 and 3, and SmolLM2.
    Llama,
    /// Llama with a sliding window.
    Mistral,
    /// Llama with biases on q, k and v.
    Qwen2,
    /// Mistral with a mixture of experts.
    Mixtral,
    /// GPT-2.
    Gpt2,
    /// Llama with norms on each head's queries and keys.
    Qwen3,
    /// Qwen3 with a mixture of experts.
    Qwen3Moe,
    /// Gemma 3, for text alone.
    Gemma3,
}

/// How a family's layers differ from Llama's, which are the default. See [`Family`](crate::Family).
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Design {
    /// Whether `q_proj`, `k_proj` and `v_proj` have biases.
    pub qkv_bias: bool,
    /// Whether `o_proj` has one.
    pub output_bias: bool,
    /// Whether the layers of `mlp` have them.
    pub mlp_bias: bool,
    /// Whether each head's queries and keys go through `q_norm` and `k_norm` before rope.
    pub qk_norm: bool,
    /// Whether attention and `mlp` have a norm after them, as well as before.
    pub sandwich_norms: bool,
    /// Whether norms scale by `1 + weight`.
    pub zero_centered_norms: bool,
    /// The factor on the embeddings.
    pub embedding_scale: f64,
    /// The factor on attention's scores, if it is not `1 / sqrt(head_dim)`.
    pub attention_scale: Option<f64>,
    /// The factor on what attention and `mlp` add to the residual stream.
    pub residual_scale: f64,
    /// The factor on the logits.
    pub logit_scale: f64,
    /// With this, logits become `cap * tanh(logits / cap)`.
    pub logit_cap: Option<f64>,
}

impl Default for Design {
    fn default() -> Self {
        Self {
            qkv_bias: false,
            output_bias: false,
            mlp_bias: false,
            qk_norm: false,
            sandwich_norms: false,
            zero_centered_norms: false,
            embedding_scale: 1.0,
            attention_scale: None,
            residual_scale: 1.0,
            logit_scale: 1.0,
            logit_cap: None,
        }
    }
}

impl Design {
    /// Its factors, by name.
    pub(crate) fn factors(&self) -> [(&'static str, f64); 5] {
        [
            ("embedding_scale", self.embedding_scale),
            ("attention_scale", self.attention_scale.unwrap_or(1.0)),
            ("residual_scale", self.residual_scale),
            ("logit_scale", self.logit_scale),
            ("logit_cap", self.logit_cap.unwrap_or(1.0)),
        ]
    }
}
