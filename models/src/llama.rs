//! The layers of all the families that are built like Llama. Fields have the checkpoints' names.

use shardwise_dtensor::DTensor;
use shardwise_parallel::{Embedding, Experts, Linear, Module, RmsNorm, Scope, Visitor, Weights};
use shardwise_tensor::{DType, Result, bf16, f16};

use crate::Design;
use crate::attention::{Pass, split_heads};
use crate::config::{Activation, Config, Mixture};
use crate::layers::{head, linear};
use crate::rope::{Angles, Tables};

#[derive(Module)]
pub(crate) struct Llama {
    model: Decoder,
    pub lm_head: Linear,
    /// One for each rope that some layer has.
    #[module(skip)]
    tables: Vec<Tables>,
    #[module(skip)]
    design: Design,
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
    /// The norm before `feed_forward`.
    middle_norm: RmsNorm,
    feed_forward: FeedForward,
    /// The norms after both.
    sandwich: Option<[RmsNorm; 2]>,
    residual_scale: f64,
    scope: Scope,
}

enum FeedForward {
    Dense(Mlp),
    /// With its name.
    Sparse(&'static str, Moe),
}

/// The norm of this name follows attention in all families, but only in a sandwich does it take its result.
const AFTER_ATTENTION: &str = "post_attention_layernorm";
const BEFORE_FEED_FORWARD: &str = "pre_feedforward_layernorm";
const AFTER_FEED_FORWARD: &str = "post_feedforward_layernorm";

impl Module for Layer {
    fn visit(&self, visitor: &mut Visitor) {
        visitor.child("input_layernorm", &self.input_layernorm);
        visitor.child("self_attn", &self.self_attn);
        match &self.sandwich {
            None => visitor.child(AFTER_ATTENTION, &self.middle_norm),
            Some([after_attention, after_feed_forward]) => {
                visitor.child(AFTER_ATTENTION, after_attention);
                visitor.child(BEFORE_FEED_FORWARD, &self.middle_norm);
                visitor.child(AFTER_FEED_FORWARD, after_feed_forward);
            }
        }
        match &self.feed_forward {
            FeedForward::Dense(mlp) => visitor.child("mlp", mlp),
            FeedForward::Sparse(name, moe) => visitor.child(name, moe),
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
    q_norm: Option<RmsNorm>,
    k_norm: Option<RmsNorm>,
    scope: Scope,
    #[module(skip)]
    head_width: usize,
    #[module(skip)]
    scale: f64,
    /// Which of the model's tables it uses.
    #[module(skip)]
    rope: usize,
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
    #[module(skip)]
    normalizes: bool,
}

impl Llama {
    pub fn new(config: &Config, weights: &Weights) -> Result<Self> {
        let at = weights.at("model");
        let layer = |index| Layer::new(config, &at.at("layers").at(index), index);
        let embedding = Embedding::new(at.at("embed_tokens"), config.vocabulary, config.width)?;
        let model = Decoder {
            embed_tokens: config.padding.into_iter().try_fold(embedding, Embedding::padding)?,
            layers: (0..config.layers).map(layer).collect::<Result<_>>()?,
            norm: norm(config, at.at("norm"), config.width)?,
        };
        let lm_head = head(config, weights, &model.embed_tokens)?;
        let tables =
            [&config.rope].into_iter().chain(&config.window_rope).map(Tables::new).collect();
        // transformers rounds this factor to the dtype of the weights.
        let mut design = config.design;
        design.embedding_scale = match model.embed_tokens.weight().dtype() {
            DType::BF16 => bf16::from_f64(design.embedding_scale).to_f64(),
            DType::F16 => f16::from_f64(design.embedding_scale).to_f64(),
            _ => design.embedding_scale,
        };
        Ok(Self { lm_head, model, tables, design })
    }

    /// What the head takes.
    pub fn hidden(&self, ids: &DTensor, pass: &mut Pass) -> Result<DTensor> {
        let angles = self.tables.iter().map(|tables| tables.at(&pass.positions, pass.horizon));
        let angles = angles.collect::<Result<Vec<_>>>()?;
        let mut x = scaled(self.model.embed_tokens.forward(ids)?, self.design.embedding_scale)?;
        for (index, layer) in self.model.layers.iter().enumerate() {
            x = layer.forward(&x, index, &angles[layer.self_attn.rope], pass)?;
        }
        scaled(self.model.norm.forward(&x)?, self.design.logit_scale)
    }
}

impl Layer {
    fn new(config: &Config, weights: &Weights, index: usize) -> Result<Self> {
        let norm = |name| norm(config, weights.at(name), config.width);
        let is_sandwich = config.design.sandwich_norms;
        Ok(Self {
            input_layernorm: norm("input_layernorm")?,
            self_attn: Attention::new(config, &weights.at("self_attn"), index)?,
            middle_norm: norm(if is_sandwich { BEFORE_FEED_FORWARD } else { AFTER_ATTENTION })?,
            feed_forward: match config.mixture_of(index) {
                None => FeedForward::Dense(Mlp::new(config, &weights.at("mlp"))?),
                Some(mixture @ Mixture { module, .. }) => {
                    FeedForward::Sparse(module, Moe::new(config, mixture, &weights.at(module))?)
                }
            },
            sandwich: if is_sandwich {
                Some([norm(AFTER_ATTENTION)?, norm(AFTER_FEED_FORWARD)?])
            } else {
                None
            },
            residual_scale: config.design.residual_scale,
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
        let finished = |branch: usize, y| {
            scaled(
                normed(self.sandwich.as_ref().map(|norms| &norms[branch]), y)?,
                self.residual_scale,
            )
        };
        self.scope.run(x, |x| {
            let attended =
                self.self_attn.forward(&self.input_layernorm.forward(x)?, index, angles, pass)?;
            let x = pass.still_needed(index, x.add(finished(0, attended)?)?)?;
            let normed = self.middle_norm.forward(&x)?;
            let fed = match &self.feed_forward {
                FeedForward::Dense(mlp) => mlp.forward(&normed)?,
                FeedForward::Sparse(_, moe) => moe.forward(&normed, pass)?,
            };
            x.add(finished(1, fed)?)
        })
    }
}

impl Attention {
    fn new(config: &Config, weights: &Weights, index: usize) -> Result<Self> {
        let Config { width, head_width, heads, kv_heads, design, .. } = *config;
        let project = |name, heads: usize| {
            linear(weights.at(name), width, heads * head_width, design.qkv_bias)
        };
        let head_norm =
            |name| design.qk_norm.then(|| norm(config, weights.at(name), head_width)).transpose();
        let own_rope = config.window_rope.as_ref().filter(|_| config.slides(index));
        let scale = design.attention_scale.unwrap_or((head_width as f64).sqrt().recip());
        Ok(Self {
            q_proj: project("q_proj", heads)?,
            k_proj: project("k_proj", kv_heads)?,
            v_proj: project("v_proj", kv_heads)?,
            o_proj: linear(weights.at("o_proj"), heads * head_width, width, design.output_bias)?,
            q_norm: head_norm("q_norm")?,
            k_norm: head_norm("k_norm")?,
            scope: Scope::named(weights),
            head_width,
            scale: scale * own_rope.unwrap_or(&config.rope).attention_factor.powi(2),
            rope: own_rope.is_some().into(),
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
            let heads = |projection: &Linear, norm: Option<&RmsNorm>| {
                normed(norm, split_heads(&projection.forward(x)?, self.head_width)?)?
                    .transpose(1, 2)
            };
            let q = heads(&self.q_proj, self.q_norm.as_ref())?.rope(cos, sin)?;
            let k = heads(&self.k_proj, self.k_norm.as_ref())?.rope(cos, sin)?;
            self.o_proj.forward(&pass.attend(
                index,
                [q, k, heads(&self.v_proj, None)?],
                self.scale,
            )?)
        })
    }
}

impl Mlp {
    fn new(config: &Config, weights: &Weights) -> Result<Self> {
        let Config { width, inner, design, activation, .. } = *config;
        Ok(Self {
            gate_proj: linear(weights.at("gate_proj"), width, inner, design.mlp_bias)?,
            up_proj: linear(weights.at("up_proj"), width, inner, design.mlp_bias)?,
            down_proj: linear(weights.at("down_proj"), inner, width, design.mlp_bias)?,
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
    fn new(config: &Config, mixture: &Mixture, weights: &Weights) -> Result<Self> {
        let Mixture { experts, per_token, inner, normalizes, .. } = *mixture;
        Ok(Self {
            gate: Linear::without_bias(weights.at("gate"), config.width, experts)?,
            experts: Experts::new(weights.at("experts"), experts, config.width, inner)?,
            scope: Scope::named(weights),
            per_token,
            normalizes,
        })
    }

    fn forward(&self, x: &DTensor, pass: &mut Pass) -> Result<DTensor> {
        self.scope.run(x, |x| {
            let scores = self.gate.forward(x)?;
            let (best, choices) = scores.topk(self.per_token, -1)?;
            pass.routing.iter_mut().try_for_each(|routing| routing.note(&scores, &choices))?;
            let gates = match self.normalizes {
                true => best.softmax(-1)?,
                false => scores.softmax(-1)?.gather(-1, &choices)?,
            };
            self.experts.forward(x, &choices, &gates)
        })
    }
}

fn norm(config: &Config, weights: Weights, width: usize) -> Result<RmsNorm> {
    match config.design.zero_centered_norms {
        true => RmsNorm::zero_centered(weights, width, config.eps),
        false => RmsNorm::new(weights, width, config.eps),
    }
}

fn normed(norm: Option<&RmsNorm>, x: DTensor) -> Result<DTensor> {
    norm.map_or(Ok(x.clone()), |norm| norm.forward(&x))
}

fn scaled(x: DTensor, factor: f64) -> Result<DTensor> {
    if factor == 1.0 { Ok(x) } else { x.mul(factor) }
}
