//! BERT, written as for one device. Its paths are those of transformers' `BertModel`.

use std::path::Path;

use serde::Deserialize;
use shardwise::models::Hardware;
use shardwise::prelude::*;
use shardwise::{Error, MeshShape, Suggest, ensure};

/// The keys of `config.json` that decide the outputs.
#[derive(Clone, Debug, Deserialize)]
#[serde(default)]
pub struct Config {
    pub model_type: String,
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub num_hidden_layers: usize,
    pub num_attention_heads: usize,
    pub intermediate_size: usize,
    pub max_position_embeddings: usize,
    pub type_vocab_size: usize,
    pub layer_norm_eps: f64,
    pub hidden_act: String,
    pub position_embedding_type: String,
    pub is_decoder: bool,
}

/// BERT base, whose values transformers takes for the keys that a file leaves out.
impl Default for Config {
    fn default() -> Self {
        Self {
            model_type: "bert".into(),
            vocab_size: 30522,
            hidden_size: 768,
            num_hidden_layers: 12,
            num_attention_heads: 12,
            intermediate_size: 3072,
            max_position_embeddings: 512,
            type_vocab_size: 2,
            layer_norm_eps: 1e-12,
            hidden_act: "gelu".into(),
            position_embedding_type: "absolute".into(),
            is_decoder: false,
        }
    }
}

impl Config {
    pub fn read(path: &Path) -> Result<Self> {
        let text = std::fs::read_to_string(path).map_err(|cause| Error::io(path, cause))?;
        serde_json::from_str(&text).map_err(|cause| Error::io(path, cause))
    }

    /// Other models have weights of the same names, and would load but give wrong numbers.
    fn check(&self) -> Result<()> {
        for (key, given, supported) in [
            ("model_type", &self.model_type, "bert"),
            ("hidden_act", &self.hidden_act, "gelu"),
            ("position_embedding_type", &self.position_embedding_type, "absolute"),
        ] {
            ensure!(given == supported, "{key} is {given:?}, but only {supported:?} is supported");
        }
        ensure!(!self.is_decoder, "is_decoder is set, but only an encoder is supported");
        let (width, heads) = (self.hidden_size, self.num_attention_heads);
        ensure!(
            heads > 0 && width.is_multiple_of(heads),
            "{heads} attention heads don't divide a hidden_size of {width}"
        );
        Ok(())
    }
}

/// The weights in a safetensors file. One that was saved with a head has `bert.` before each name,
/// and an old one calls a norm's parameters `gamma` and `beta`.
pub fn stored_weights(mesh: &DeviceMesh, file: &Path) -> Result<Weights> {
    let weights = Weights::safetensors(mesh, [file])?;
    let names = weights.names();
    let prefix = if names.iter().any(|name| name.starts_with("bert.")) { "bert." } else { "" };
    Ok(weights.renamed(move |path| {
        let name = format!("{prefix}{path}");
        let old = name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta");
        if names.contains(&old) { old } else { name }
    }))
}

/// The tokens of one text or pair of texts. A token's type says which text of a pair it is in.
#[derive(Clone, Debug, Deserialize)]
pub struct Sequence {
    pub ids: Vec<i64>,
    pub types: Vec<i64>,
}

/// Sequences that are padded on the right.
pub struct Batch {
    /// Both are `[rows, positions]`.
    pub ids: DTensor,
    pub types: DTensor,
    /// `[rows]`.
    pub lengths: DTensor,
}

impl Batch {
    pub fn new(mesh: &DeviceMesh, rows: &[Sequence]) -> Result<Self> {
        ensure!(
            !rows.is_empty()
                && rows.iter().all(|row| !row.ids.is_empty() && row.ids.len() == row.types.len()),
            "a batch needs a sequence, each sequence a token, and each token a type"
        );
        let longest = rows.iter().map(|row| row.ids.len()).max().unwrap_or(0);
        let padded = |field: fn(&Sequence) -> &[i64]| {
            let row = |row| field(row).iter().copied().chain(std::iter::repeat(0)).take(longest);
            DTensor::from_vec(
                rows.iter().flat_map(row).collect(),
                [rows.len(), longest],
                mesh,
                Placement::Replicate,
            )
        };
        let lengths = rows.iter().map(|row| row.ids.len() as i64).collect();
        Ok(Self {
            ids: padded(|row| &row.ids)?,
            types: padded(|row| &row.types)?,
            lengths: DTensor::from_vec(lengths, [rows.len()], mesh, Placement::Replicate)?,
        })
    }
}

#[derive(Module)]
struct Embeddings {
    word_embeddings: Embedding,
    position_embeddings: Embedding,
    token_type_embeddings: Embedding,
    #[module(rename = "LayerNorm")]
    norm: LayerNorm,
}

impl Embeddings {
    fn new(config: &Config, weights: &Weights) -> Result<Self> {
        let table = |name, rows| Embedding::new(weights.at(name), rows, config.hidden_size);
        Ok(Self {
            word_embeddings: table("word_embeddings", config.vocab_size)?,
            position_embeddings: table("position_embeddings", config.max_position_embeddings)?,
            token_type_embeddings: table("token_type_embeddings", config.type_vocab_size)?,
            norm: norm(config, weights.at("LayerNorm"))?,
        })
    }

    fn forward(&self, batch: &Batch) -> Result<DTensor> {
        let ([_, count], most) = (batch.ids.sizes()?, self.position_embeddings.weight().shape()[0]);
        ensure!(count <= most, "a sequence has {count} tokens, but the model takes up to {most}");
        let positions = DTensor::arange(0..count as i64, batch.ids.mesh(), Placement::Replicate)?;
        let x = self.word_embeddings.forward(&batch.ids)?;
        let x = x.add(self.token_type_embeddings.forward(&batch.types)?)?;
        self.norm.forward(&x.add(self.position_embeddings.forward(&positions)?)?)
    }
}

#[derive(Module)]
struct Layer {
    #[module(rename = "attention.self.query")]
    query: Linear,
    #[module(rename = "attention.self.key")]
    key: Linear,
    #[module(rename = "attention.self.value")]
    value: Linear,
    #[module(rename = "attention.output.dense")]
    out: Linear,
    #[module(rename = "attention.output.LayerNorm")]
    attention_norm: LayerNorm,
    #[module(rename = "intermediate.dense")]
    up: Linear,
    #[module(rename = "output.dense")]
    down: Linear,
    #[module(rename = "output.LayerNorm")]
    mlp_norm: LayerNorm,
    #[module(skip)]
    heads: usize,
}

impl Layer {
    fn new(config: &Config, weights: &Weights) -> Result<Self> {
        let (width, inner) = (config.hidden_size, config.intermediate_size);
        let square = |name| Linear::new(weights.at(name), width, width);
        Ok(Self {
            query: square("attention.self.query")?,
            key: square("attention.self.key")?,
            value: square("attention.self.value")?,
            out: square("attention.output.dense")?,
            attention_norm: norm(config, weights.at("attention.output.LayerNorm"))?,
            up: Linear::new(weights.at("intermediate.dense"), width, inner)?,
            down: Linear::new(weights.at("output.dense"), inner, width)?,
            mlp_norm: norm(config, weights.at("output.LayerNorm"))?,
            heads: config.num_attention_heads,
        })
    }

    fn forward(&self, x: &DTensor, mask: &Mask) -> Result<DTensor> {
        let [rows, positions, width] = x.sizes()?;
        let shape = [rows, positions, self.heads, width / self.heads];
        let heads = |layer: &Linear| layer.forward(x)?.reshape(shape)?.transpose(1, 2);
        let (query, key, value) = (heads(&self.query)?, heads(&self.key)?, heads(&self.value)?);
        let mixed = query.attention(&key, &value, mask)?.transpose(1, 2)?.flatten(2, 3)?;
        let x = self.attention_norm.forward(&x.add(self.out.forward(&mixed)?)?)?;
        self.mlp_norm.forward(&x.add(self.down.forward(&self.up.forward(&x)?.gelu()?)?)?)
    }
}

fn norm(config: &Config, weights: Weights) -> Result<LayerNorm> {
    LayerNorm::new(weights, config.hidden_size, config.layer_norm_eps)
}

#[derive(Module)]
pub struct Bert {
    embeddings: Embeddings,
    #[module(rename = "encoder.layer")]
    layers: Vec<Layer>,
    /// Files that were saved with a head for each token have none.
    #[module(rename = "pooler.dense")]
    pooler: Option<Linear>,
}

pub struct Output {
    /// `[rows, positions, width]`. What padding gets has no meaning.
    pub hidden: DTensor,
    /// `[rows, width]`, from each row's first token.
    pub pooled: Option<DTensor>,
}

impl Bert {
    pub fn new(config: &Config, weights: &Weights) -> Result<Self> {
        config.check()?;
        let (width, pooler) = (config.hidden_size, weights.at("pooler.dense"));
        let layer = |index| Layer::new(config, &weights.at("encoder.layer").at(index));
        let has_pooler = pooler.contains("weight");
        Ok(Self {
            embeddings: Embeddings::new(config, &weights.at("embeddings"))?,
            layers: (0..config.num_hidden_layers).map(layer).collect::<Result<_>>()?,
            pooler: has_pooler.then(|| Linear::new(pooler, width, width)).transpose()?,
        })
    }

    pub fn forward(&self, batch: &Batch) -> Result<Output> {
        let mask = Mask::None.lengths(&batch.lengths)?;
        let embedded = self.embeddings.forward(batch)?;
        let hidden = self.layers.iter().try_fold(embedded, |x, layer| layer.forward(&x, &mask))?;
        let pool = |pooler: &Linear| pooler.forward(&hidden.select(1, 0)?)?.tanh();
        Ok(Output { pooled: self.pooler.as_ref().map(pool).transpose()?, hidden })
    }
}

/// The plan that a search finds for processor cores, and for batches of a usual size.
pub fn plan(config: &Config, shape: &MeshShape) -> Result<Plan> {
    let mut cores = Hardware::default();
    (cores.f32_flops_per_s, cores.memory_bytes_per_s) = (50e9, 10e9);
    (cores.host_bytes_per_s, cores.ranks_per_host) = (10e9, shape.size());
    let tokens = vec![0; config.max_position_embeddings.min(128)];
    let rows = vec![Sequence { ids: tokens.clone(), types: tokens }; 4096];
    Suggest::new().hardware(cores).plan(
        shape,
        |mesh| Bert::new(config, &Weights::random(mesh, 0)),
        |bert, mesh| {
            no_grad(|| bert.forward(&Batch::new(mesh, &rows)?))?.hidden.full_tensor().map(drop)
        },
    )
}
