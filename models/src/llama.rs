//! The Llama family: Llama, Mistral, Qwen2 and Mixtral. Fields have the checkpoints' names.

use shardwise_dtensor::DTensor;
use shardwise_parallel::{Embedding, Experts, Linear, Module, RmsNorm, Scope, Visitor, Weights};
use shardwise_tensor::Result;

use crate::attention::{Pass, split_heads};
use crate::config::{Activation, Config, Mixture};
use crate::layers::{head, linear};
use crate::rope::{Angles, Tables};

#[derive(Module)]
pub(crate) struct Llama {
    model: Decoder,
    pub lm_head: Linear,
    #[module(skip)]
    tables: Tables,
}

#[derive(Module)]
struct Decoder {
    embed_tokens: Embedding,
    layers: Vec<Layer>,
    norm: RmsNorm,
}

struct Layer {
    input_layernorm: RmsNorm,
    self_attn: Attention,
    post_attention_layernorm: RmsNorm,
    feed_forward: FeedForward,
    scope: Scope,
}

enum FeedForward {
    Dense(Mlp),
    Sparse(Moe),
}

impl Module for Layer {
    fn visit(&self, visitor: &mut Visitor) {
        visitor.child("input_layernorm", &self.input_layernorm);
        visitor.child("self_attn", &self.self_attn);
        visitor.child("post_attention_layernorm", &self.post_attention_layernorm);
        match &self.feed_forward {
            FeedForward::Dense(mlp) => visitor.child("mlp", mlp),
            FeedForward::Sparse(moe) => visitor.child("block_sparse_moe", moe),
        }
        visitor.child("scope", &self.scope);
    }
}

#[derive(Module)]
struct Attention {
    q_proj: Linear,
    k_proj: Linear,
    v_proj: Linear,
    o_proj: Linear,
    scope: Scope,
    #[module(skip)]
    head_width: usize,
}

#[derive(Module)]
struct Mlp {
    gate_proj: Linear,
    up_proj: Linear,
    down_proj: Linear,
    scope: Scope,
    #[module(skip)]
    activation: Activation,
}

#[derive(Module)]
struct Moe {
    /// The router.
    gate: Linear,
    experts: Experts,
    scope: Scope,
    #[module(skip)]
    per_token: usize,
}

impl Llama {
    pub fn new(config: &Config, weights: &Weights) -> Result<Self> {
        let at = weights.at("model");
        let layer = |index| Layer::new(config, &at.at("layers").at(index));
        let embedding = Embedding::new(at.at("embed_tokens"), config.vocabulary, config.width)?;
        let model = Decoder {
            embed_tokens: config.padding.into_iter().try_fold(embedding, Embedding::padding)?,
            layers: (0..config.layers).map(layer).collect::<Result<_>>()?,
            norm: RmsNorm::new(at.at("norm"), config.width, config.eps)?,
        };
        let lm_head = head(config, weights, &model.embed_tokens)?;
        Ok(Self { lm_head, model, tables: Tables::new(&config.rope) })
    }

    /// What the head takes.
    pub fn hidden(&self, ids: &DTensor, pass: &mut Pass) -> Result<DTensor> {
        let angles = self.tables.at(&pass.positions, pass.horizon)?;
        let mut x = self.model.embed_tokens.forward(ids)?;
        for (index, layer) in self.model.layers.iter().enumerate() {
            x = layer.forward(&x, index, &angles, pass)?;
        }
        self.model.norm.forward(&x)
    }
}

impl Layer {
    fn new(config: &Config, weights: &Weights) -> Result<Self> {
        let norm = |name| RmsNorm::new(weights.at(name), config.width, config.eps);
        Ok(Self {
            input_layernorm: norm("input_layernorm")?,
            self_attn: Attention::new(config, &weights.at("self_attn"))?,
            post_attention_layernorm: norm("post_attention_layernorm")?,
            feed_forward: match config.mixture {
                None => FeedForward::Dense(Mlp::new(config, &weights.at("mlp"))?),
                Some(mixture) => {
                    FeedForward::Sparse(Moe::new(config, mixture, &weights.at("block_sparse_moe"))?)
                }
            },
            scope: Scope::named(weights),
        })
    }

    fn forward(
        &self,
        x: &DTensor,
        index: usize,
        angles: &Angles,
        pass: &mut Pass,
    ) -> Result<DTensor> {
        self.scope.run(x, |x| {
            let attended =
                self.self_attn.forward(&self.input_layernorm.forward(x)?, index, angles, pass)?;
            let x = pass.still_needed(index, x.add(attended)?)?;
            let normed = self.post_attention_layernorm.forward(&x)?;
            x.add(match &self.feed_forward {
                FeedForward::Dense(mlp) => mlp.forward(&normed)?,
                FeedForward::Sparse(moe) => moe.forward(&normed)?,
            })
        })
    }
}

impl Attention {
    fn new(config: &Config, weights: &Weights) -> Result<Self> {
        let Config { width, head_width, heads, kv_heads, biases, .. } = *config;
        let project =
            |name, heads: usize| linear(weights.at(name), width, heads * head_width, biases.qkv);
        Ok(Self {
            q_proj: project("q_proj", heads)?,
            k_proj: project("k_proj", kv_heads)?,
            v_proj: project("v_proj", kv_heads)?,
            o_proj: linear(weights.at("o_proj"), heads * head_width, width, biases.output)?,
            scope: Scope::named(weights),
            head_width,
        })
    }

    fn forward(
        &self,
        x: &DTensor,
        index: usize,
        (cos, sin): &Angles,
        pass: &mut Pass,
    ) -> Result<DTensor> {
        self.scope.run(x, |x| {
            let heads = |projection: &Linear| split_heads(&projection.forward(x)?, self.head_width);
            let q = heads(&self.q_proj)?.rope(cos, sin)?;
            let k = heads(&self.k_proj)?.rope(cos, sin)?;
            let scale = (self.head_width as f64).sqrt().recip();
            self.o_proj.forward(&pass.attend(index, [q, k, heads(&self.v_proj)?], scale)?)
        })
    }
}

impl Mlp {
    fn new(config: &Config, weights: &Weights) -> Result<Self> {
        let Config { width, inner, biases, activation, .. } = *config;
        Ok(Self {
            gate_proj: linear(weights.at("gate_proj"), width, inner, biases.mlp)?,
            up_proj: linear(weights.at("up_proj"), width, inner, biases.mlp)?,
            down_proj: linear(weights.at("down_proj"), inner, width, biases.mlp)?,
            scope: Scope::named(weights),
            activation,
        })
    }

    fn forward(&self, x: &DTensor) -> Result<DTensor> {
        self.scope.run(x, |x| {
            let (gate, up) = (self.gate_proj.forward(x)?, self.up_proj.forward(x)?);
            self.down_proj.forward(&self.activation.gated(&gate, &up)?)
        })
    }
}

impl Moe {
    fn new(config: &Config, mixture: Mixture, weights: &Weights) -> Result<Self> {
        let Mixture { experts, per_token } = mixture;
        Ok(Self {
            gate: Linear::without_bias(weights.at("gate"), config.width, experts)?,
            experts: Experts::new(weights.at("experts"), experts, config.width, config.inner)?,
            scope: Scope::named(weights),
            per_token,
        })
    }

    fn forward(&self, x: &DTensor) -> Result<DTensor> {
        self.scope.run(x, |x| {
            let (scores, choices) = self.gate.forward(x)?.topk(self.per_token, -1)?;
            self.experts.forward(x, &choices, &scores.softmax(-1)?)
        })
    }
}
