//! GPT-2. Fields have the checkpoints' names.

use shardwise_dtensor::DTensor;
use shardwise_parallel::{Embedding, LayerNorm, Linear, Module, Scope, Weights};
use shardwise_tensor::{DType, Result};

use crate::attention::{Pass, split_heads};
use crate::config::{Activation, Config};
use crate::layers::head;

#[derive(Module)]
pub(crate) struct Gpt2 {
    transformer: Decoder,
    pub lm_head: Linear,
}

#[derive(Module)]
struct Decoder {
    wte: Embedding,
    wpe: Embedding,
    h: Vec<Block>,
    ln_f: LayerNorm,
}

#[derive(Module)]
struct Block {
    ln_1: LayerNorm,
    attn: Attention,
    ln_2: LayerNorm,
    mlp: Mlp,
    scope: Scope,
}

#[derive(Module)]
struct Attention {
    /// q, k and v, packed.
    c_attn: Linear,
    c_proj: Linear,
    #[module(skip)]
    head_width: usize,
    #[module(skip)]
    scale: f64,
    scope: Scope,
}

#[derive(Module)]
struct Mlp {
    c_fc: Linear,
    c_proj: Linear,
    #[module(skip)]
    activation: Activation,
    scope: Scope,
}

impl Gpt2 {
    pub fn new(config: &Config, weights: &Weights) -> Result<Self> {
        let at = weights.at("transformer");
        let block = |index| Block::new(config, &at.at("h").at(index).transposed(), index);
        let transformer = Decoder {
            wte: Embedding::new(at.at("wte"), config.vocabulary, config.width)?,
            wpe: Embedding::new(at.at("wpe"), config.context, config.width)?,
            h: (0..config.layers).map(block).collect::<Result<_>>()?,
            ln_f: LayerNorm::new(at.at("ln_f"), config.width, config.eps)?,
        };
        Ok(Self { lm_head: head(config, weights, &transformer.wte)?, transformer })
    }

    /// What the head takes.
    pub fn hidden(&self, ids: &DTensor, pass: &mut Pass) -> Result<DTensor> {
        let Decoder { wte, wpe, h, ln_f } = &self.transformer;
        // Each id's position, laid out as the ids are.
        let ones = DTensor::full_in(ids.layout(), 1, DType::I64)?;
        let positions = ones.mul(&pass.positions)?;
        let mut x = wte.forward(ids)?.add(wpe.forward(&positions)?)?;
        for (index, block) in h.iter().enumerate() {
            x = block.forward(&x, index, pass)?;
        }
        ln_f.forward(&x)
    }
}

impl Block {
    fn new(config: &Config, weights: &Weights, index: usize) -> Result<Self> {
        let Config { width, inner, head_width, eps, activation, .. } = *config;
        let by_width = if config.scale_by_width { (head_width as f64).sqrt() } else { 1.0 };
        let by_layer = if config.scale_by_layer { (index + 1) as f64 } else { 1.0 };
        let (attn, mlp) = (weights.at("attn"), weights.at("mlp"));
        Ok(Self {
            ln_1: LayerNorm::new(weights.at("ln_1"), width, eps)?,
            attn: Attention {
                c_attn: Linear::new(attn.at("c_attn"), width, 3 * width)?,
                c_proj: Linear::new(attn.at("c_proj"), width, width)?,
                head_width,
                scale: (by_width * by_layer).recip(),
                scope: Scope::named(&attn),
            },
            ln_2: LayerNorm::new(weights.at("ln_2"), width, eps)?,
            mlp: Mlp {
                c_fc: Linear::new(mlp.at("c_fc"), width, inner)?,
                c_proj: Linear::new(mlp.at("c_proj"), inner, width)?,
                activation,
                scope: Scope::named(&mlp),
            },
            scope: Scope::named(weights),
        })
    }

    fn forward(&self, x: &DTensor, index: usize, pass: &mut Pass) -> Result<DTensor> {
        self.scope.run(x, |x| {
            let attended = self.attn.forward(&self.ln_1.forward(x)?, index, pass)?;
            let x = pass.still_needed(index, x.add(attended)?)?;
            x.add(self.mlp.forward(&self.ln_2.forward(&x)?)?)
        })
    }
}

impl Attention {
    fn forward(&self, x: &DTensor, index: usize, pass: &mut Pass) -> Result<DTensor> {
        self.scope.run(x, |x| {
            let packed = self.c_attn.forward(x)?.chunk(-1, 3)?;
            let heads = |part: usize| split_heads(&packed[part], self.head_width)?.transpose(1, 2);
            self.c_proj.forward(&pass.attend(
                index,
                [heads(0)?, heads(1)?, heads(2)?],
                self.scale,
            )?)
        })
    }
}

impl Mlp {
    fn forward(&self, x: &DTensor) -> Result<DTensor> {
        self.scope
            .run(x, |x| self.c_proj.forward(&(self.activation.apply)(&self.c_fc.forward(x)?)?))
    }
}
