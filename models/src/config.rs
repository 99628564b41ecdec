//! A model's `config.json`, in the old and new spellings of transformers.
//!
//! Unknown keys are ignored and a null counts as absent. A setting that would change the result,
//! and that we don't implement, is refused by name.

use std::hash::Hash;
use std::path::Path;
use std::str::FromStr;

use shardwise_dtensor::DTensor;
use shardwise_dtensor::seam::swiglu;
use shardwise_tensor::{DType, Error, Result, ensure, usage};

use crate::decoding::Decoding;
use crate::family::{Architecture, Family};
use crate::json::Object;
use crate::rope::Rope;
use crate::window::{CacheLimit, Window};

// Each layer, head and expert costs time and memory even where tensors are shape-only.
const MAX_LAYERS: usize = 4096;
const MAX_HEADS: usize = 1 << 16;
const MAX_EXPERTS: usize = 4096;
const MAX_EXPERTS_IN_ALL: usize = 1 << 16;

/// Switches, each with the one position that is implemented.
const FIXED: [(&str, bool); 2] = [("is_causal", true), ("is_encoder_decoder", false)];
/// Keys by which settings from elsewhere replace those that are read here.
const OVERRIDES: [&str; 2] = ["per_layer_config", "configuration_files"];

#[derive(Clone, Copy, Debug)]
pub(crate) struct Activation {
    pub name: &'static str,
    pub apply: fn(&DTensor) -> Result<DTensor>,
}

impl Activation {
    /// The activation of `gate`, times `up`.
    pub fn gated(&self, gate: &DTensor, up: &DTensor) -> Result<DTensor> {
        if self.name == "silu" { swiglu(gate, up) } else { (self.apply)(gate)?.mul(up) }
    }
}

/// A model's sizes and settings.
///
/// ```
/// let config: shardwise_models::Config = r#"{
///     "model_type": "llama", "vocab_size": 101, "hidden_size": 48, "intermediate_size": 70,
///     "num_hidden_layers": 2, "num_attention_heads": 6, "num_key_value_heads": 3
/// }"#.parse()?;
/// assert_eq!((config.heads(), config.kv_heads()), (6, 3));
/// # Ok::<(), shardwise_tensor::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Config {
    pub(crate) architecture: Architecture,
    pub(crate) vocabulary: usize,
    pub(crate) width: usize,
    /// The width inside a feed-forward block, or an expert.
    pub(crate) inner: usize,
    pub(crate) layers: usize,
    pub(crate) heads: usize,
    pub(crate) kv_heads: usize,
    pub(crate) head_width: usize,
    pub(crate) context: usize,
    pub(crate) window: Option<Window>,
    pub(crate) cache_limit: Option<CacheLimit>,
    pub(crate) eps: f64,
    pub(crate) activation: Activation,
    pub(crate) tied: bool,
    pub(crate) biases: Biases,
    /// Empty where positions are learned.
    pub(crate) rope: Rope,
    pub(crate) scale_by_width: bool,
    pub(crate) scale_by_layer: bool,
    pub(crate) mixture: Option<Mixture>,
    /// The row of the embedding that gets no gradient from being looked up.
    pub(crate) padding: Option<usize>,
    pub(crate) decoding: Decoding,
    pub(crate) dtype: Option<DType>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Biases {
    pub qkv: bool,
    pub output: bool,
    pub mlp: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Mixture {
    pub experts: usize,
    pub per_token: usize,
}

impl Config {
    /// Reads a `config.json`.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        Object::read(path.as_ref(), Self::from_json)
    }

    /// What decides its results, but shows in no shape. Hosts may differ in the last bits of a frequency.
    pub(crate) fn unseen_settings(&self) -> impl Hash {
        let rope = [self.rope.lowest_frequency().into(), self.rope.mean_frequency()]
            .map(|x| format!("{x:.3e}"));
        let (window, experts) =
            (self.window.as_ref().map(Window::to_string), self.mixture.map(|it| it.per_token));
        let scaling = [self.scale_by_width, self.scale_by_layer];
        (self.eps.to_bits(), self.activation.name, rope, window, experts, scaling, self.padding)
    }

    /// The model's family.
    pub fn architecture(&self) -> Architecture {
        self.architecture
    }

    /// The number of token ids.
    pub fn vocabulary(&self) -> usize {
        self.vocabulary
    }

    /// The number of layers.
    pub fn layers(&self) -> usize {
        self.layers
    }

    /// The number of attention heads.
    pub fn heads(&self) -> usize {
        self.heads
    }

    /// The number of key and value heads.
    pub fn kv_heads(&self) -> usize {
        self.kv_heads
    }

    /// The most positions that the model takes.
    pub fn context(&self) -> usize {
        self.context
    }

    /// The tokens that end a text.
    pub fn stop_tokens(&self) -> &[u32] {
        &self.decoding.stop_tokens
    }

    /// The dtype in which the weights were published, if the file says.
    pub fn dtype(&self) -> Option<DType> {
        self.dtype
    }

    pub(crate) fn check_positions(&self, positions: usize) -> Result<()> {
        let context = self.context;
        ensure!(
            positions <= context,
            "{positions} tokens are past the model's context of {context}"
        );
        Ok(())
    }

    pub(crate) fn check_tokens(&self, tokens: &[u32]) -> Result<()> {
        self.check_ids(tokens.iter().map(|&id| id.into()))
    }

    pub(crate) fn check_ids(&self, ids: impl Iterator<Item = i64>) -> Result<()> {
        let size = self.vocabulary;
        match ids.enumerate().find(|(_, id)| !(0..size as i64).contains(id)) {
            None => Ok(()),
            Some((at, id)) => Err(usage!(
                "token id {id} (at position {at}) is outside the model's vocabulary of {size}"
            )),
        }
    }

    pub(crate) fn from_json(mut json: Object) -> Result<Self> {
        let family = Family::of(&json)?;
        family.resolve_aliases(&mut json);
        if let Some(quantization) = json.object("quantization_config")? {
            let method = quantization.get_or("quant_method", "unnamed method".to_owned())?;
            return Err(usage!(
                "quantization_config: quantized weights ({}) are not supported",
                method.escape_debug()
            ));
        }
        for (key, implemented) in FIXED {
            let given = json.get_or(key, implemented)?;
            ensure!(given == implemented, "{key}: {given} is not implemented");
        }
        for key in OVERRIDES {
            ensure!(json.is_empty_at(key), "{key} is not implemented");
        }
        let config = match family.architecture {
            Architecture::Gpt2 => Self::gpt2(&json, family)?,
            _ => Self::llama(&json, family)?,
        };
        family.check_class(&json, config.tied)?;
        let Self { heads, kv_heads, eps, .. } = config;
        ensure!(heads <= MAX_HEADS, "a model has at most {MAX_HEADS} attention heads, not {heads}");
        ensure!(eps >= 0.0, "the norms' epsilon is {eps}; it can't be negative");
        ensure!(
            heads.is_multiple_of(kv_heads),
            "num_attention_heads {heads} is no multiple of num_key_value_heads {kv_heads}"
        );
        Ok(config)
    }

    fn llama(json: &Object, family: &Family) -> Result<Self> {
        use Architecture::{Llama, Mixtral, Qwen2};
        let architecture = family.architecture;
        let (width, heads) = (json.size("hidden_size")?, json.size("num_attention_heads")?);
        let head_width = json.size_or("head_dim", width / heads)?;
        let (vocabulary, layers) = (json.size("vocab_size")?, layers(json, "num_hidden_layers")?);
        // A null is not an absent key here: it gives each head its own.
        let usual = family.kv_heads.filter(|_| !json.mentions("num_key_value_heads"));
        let usual = usual.filter(|&usual| heads.is_multiple_of(usual)).unwrap_or(heads);
        let context = json.size_or("max_position_embeddings", family.context)?;
        let rope = Rope::read(json, head_width, family.rope_theta, context)?;
        let attention_bias = architecture == Llama && json.get_or("attention_bias", false)?;
        let activation = activation(json, "hidden_act", "silu")?;
        ensure!(
            architecture != Mixtral || activation.name == "silu",
            "the hidden_act {:?} is not implemented for experts; only silu is",
            activation.name
        );
        Ok(Self {
            architecture,
            vocabulary,
            width,
            inner: json.size("intermediate_size")?,
            layers,
            heads,
            kv_heads: json.size_or("num_key_value_heads", usual)?,
            head_width,
            context: rope.context(context),
            window: match architecture {
                Llama => None,
                Qwen2 => Window::read_qwen2(json, layers)?,
                Mixtral => Window::read(json, None)?,
                _ => Window::read_mistral(json, layers)?,
            },
            cache_limit: CacheLimit::read(json, architecture),
            eps: json.get_or("rms_norm_eps", family.eps)?,
            activation,
            tied: json.get_or("tie_word_embeddings", false)?,
            biases: Biases {
                qkv: attention_bias || architecture == Qwen2,
                output: attention_bias,
                mlp: architecture == Llama && json.get_or("mlp_bias", false)?,
            },
            rope,
            scale_by_width: true,
            scale_by_layer: false,
            mixture: (architecture == Mixtral).then(|| Mixture::read(json, layers)).transpose()?,
            padding: padding(json, vocabulary)?,
            decoding: Decoding::stop_tokens_of(json),
            dtype: published_dtype(json)?,
        })
    }

    fn gpt2(json: &Object, family: &Family) -> Result<Self> {
        ensure!(
            !json.get_or("add_cross_attention", false)?,
            "add_cross_attention is not implemented"
        );
        let (width, heads) = (json.size("n_embd")?, json.size("n_head")?);
        ensure!(width.is_multiple_of(heads), "n_embd {width} is no multiple of n_head {heads}");
        let activation = activation(json, "activation_function", "gelu_new")?;
        Ok(Self {
            architecture: Architecture::Gpt2,
            vocabulary: json.size("vocab_size")?,
            width,
            inner: json.size_or("n_inner", 4 * width)?,
            layers: layers(json, "n_layer")?,
            heads,
            kv_heads: heads,
            head_width: width / heads,
            context: json.size_or("n_positions", family.context)?,
            window: None,
            cache_limit: CacheLimit::read(json, Architecture::Gpt2),
            eps: json.get_or("layer_norm_epsilon", family.eps)?,
            activation,
            tied: json.get_or("tie_word_embeddings", true)?,
            biases: Biases { qkv: true, output: true, mlp: true },
            rope: Rope::default(),
            scale_by_width: json.get_or("scale_attn_weights", true)?,
            scale_by_layer: json.get_or("scale_attn_by_inverse_layer_idx", false)?,
            mixture: None,
            padding: None,
            decoding: Decoding::stop_tokens_of(json),
            dtype: published_dtype(json)?,
        })
    }
}

impl FromStr for Config {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::from_json(Object::parse(text)?)
    }
}

impl Mixture {
    fn read(json: &Object, layers: usize) -> Result<Self> {
        let experts = json.size_or("num_local_experts", 8)?;
        let per_token = json.size_or("num_experts_per_tok", 2)?;
        ensure!(
            per_token <= experts,
            "num_experts_per_tok {per_token} is more than num_local_experts {experts}"
        );
        ensure!(
            experts <= MAX_EXPERTS && experts * layers <= MAX_EXPERTS_IN_ALL,
            "num_local_experts is {experts} in each of {layers} layers, but a model has at most \
             {MAX_EXPERTS} experts in a layer, and {MAX_EXPERTS_IN_ALL} in all"
        );
        Ok(Self { experts, per_token })
    }
}

fn layers(json: &Object, key: &str) -> Result<usize> {
    let layers = json.size(key)?;
    ensure!(layers <= MAX_LAYERS, "{key} is {layers}, but a model has at most {MAX_LAYERS} layers");
    Ok(layers)
}

/// A negative id counts from the end, as in PyTorch. One outside the vocabulary names no row.
fn padding(json: &Object, vocabulary: usize) -> Result<Option<usize>> {
    let row = json.get::<i64>("pad_token_id")?.and_then(|id| {
        let from_start = if id < 0 { id + vocabulary as i64 } else { id };
        usize::try_from(from_start).ok()
    });
    Ok(row.filter(|&row| row < vocabulary))
}

fn activation(json: &Object, key: &str, usual: &str) -> Result<Activation> {
    let name = json.get_or(key, usual.to_owned())?;
    match name.as_str() {
        "silu" | "swish" => Ok(Activation { name: "silu", apply: DTensor::silu }),
        "gelu" | "gelu_python" => Ok(Activation { name: "gelu", apply: DTensor::gelu }),
        "gelu_new" | "gelu_pytorch_tanh" | "gelu_python_tanh" | "gelu_fast" | "gelu_accurate" => {
            Ok(Activation { name: "gelu_new", apply: DTensor::gelu_tanh })
        }
        "relu" => Ok(Activation { name: "relu", apply: DTensor::relu }),
        _ => {
            Err(usage!("the {key} {name:?} is not implemented; silu, gelu, gelu_new and relu are"))
        }
    }
}

fn published_dtype(json: &Object) -> Result<Option<DType>> {
    let name = json.get::<String>("dtype")?.or(json.get("torch_dtype")?);
    Ok(name.and_then(|name| name.parse().ok()).filter(|dtype: &DType| dtype.is_float()))
}
