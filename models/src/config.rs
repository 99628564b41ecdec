//! A model's `config.json`, in the old and new spellings of transformers.
//!
//! Unknown keys are ignored and a null counts as absent. A setting that would change the result,
//! and that we don't implement, is refused by name.

use std::path::Path;
use std::str::FromStr;

use shardwise_dtensor::DTensor;
use shardwise_tensor::{DType, Error, Result, ensure, usage};

use crate::json::{Object, read_text};
use crate::rope::Rope;
use crate::window::Window;

/// The most layers that a model can have.
const MAX_LAYERS: usize = 4096;

/// A family of models.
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
}

/// Each family with its `model_type`, and the start of its classes' names.
const FAMILIES: [(Architecture, &str, &str); 5] = [
    (Architecture::Llama, "llama", "Llama"),
    (Architecture::Mistral, "mistral", "Mistral"),
    (Architecture::Qwen2, "qwen2", "Qwen2"),
    (Architecture::Mixtral, "mixtral", "Mixtral"),
    (Architecture::Gpt2, "gpt2", "GPT2"),
];

#[derive(Clone, Copy, Debug)]
pub(crate) struct Activation {
    pub name: &'static str,
    pub apply: fn(&DTensor) -> Result<DTensor>,
}

impl Activation {
    /// The activation of `gate`, times `up`.
    pub fn gated(&self, gate: &DTensor, up: &DTensor) -> Result<DTensor> {
        if self.name == "silu" { gate.swiglu(up) } else { (self.apply)(gate)?.mul(up) }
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
    pub(crate) eps: f64,
    pub(crate) activation: Activation,
    pub(crate) tied: bool,
    pub(crate) biases: Biases,
    /// Empty where positions are learned.
    pub(crate) rope: Rope,
    pub(crate) scale_by_width: bool,
    pub(crate) scale_by_layer: bool,
    pub(crate) mixture: Option<Mixture>,
    pub(crate) stop_tokens: Vec<u32>,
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
        let path = path.as_ref();
        read_text(path)?.parse().map_err(|error: Error| error.about(path.display()))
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
        &self.stop_tokens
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

    fn llama(json: &Object, architecture: Architecture) -> Result<Self> {
        use Architecture::{Llama, Mixtral, Qwen2};
        let (eps, theta, context) = match architecture {
            Llama => (1e-6, 1e4, 2048),
            Qwen2 => (1e-6, 1e4, 32_768),
            Mixtral => (1e-5, 1e6, 131_072),
            _ => (1e-6, 1e4, 131_072),
        };
        let (width, heads) = (json.size("hidden_size")?, json.size("num_attention_heads")?);
        let head_width = json.size_or("head_dim", width / heads)?;
        let layers = json.size("num_hidden_layers")?;
        let context = json.size_or("max_position_embeddings", context)?;
        let attention_bias = architecture == Llama && json.get_or("attention_bias", false)?;
        let activation = json.get_or("hidden_act", "silu".to_owned())?;
        ensure!(
            architecture != Mixtral || activation == "silu",
            "the activation {activation:?} is not implemented for experts; only silu is"
        );
        Ok(Self {
            architecture,
            vocabulary: json.size("vocab_size")?,
            width,
            inner: json.size("intermediate_size")?,
            layers,
            heads,
            kv_heads: json.size_or("num_key_value_heads", heads)?,
            head_width,
            context,
            window: match architecture {
                Llama => None,
                Qwen2 => Window::read_qwen2(json, layers)?,
                Mixtral => Window::read(json, None)?,
                _ => Window::read_mistral(json, layers)?,
            },
            eps: json.get_or("rms_norm_eps", eps)?,
            activation: activation_named(&activation)?,
            tied: json.get_or("tie_word_embeddings", false)?,
            biases: Biases {
                qkv: attention_bias || architecture == Qwen2,
                output: attention_bias,
                mlp: architecture == Llama && json.get_or("mlp_bias", false)?,
            },
            rope: Rope::read(json, head_width, theta, context)?,
            scale_by_width: true,
            scale_by_layer: false,
            mixture: (architecture == Mixtral).then(|| Mixture::read(json)).transpose()?,
            stop_tokens: json.tokens("eos_token_id")?.unwrap_or_default(),
            dtype: published_dtype(json)?,
        })
    }

    fn gpt2(json: &Object) -> Result<Self> {
        ensure!(
            !json.get_or("add_cross_attention", false)?,
            "add_cross_attention is not implemented"
        );
        let (width, heads) = (json.size("n_embd")?, json.size("n_head")?);
        ensure!(width.is_multiple_of(heads), "n_embd {width} is no multiple of n_head {heads}");
        let activation = json.get_or("activation_function", "gelu_new".to_owned())?;
        Ok(Self {
            architecture: Architecture::Gpt2,
            vocabulary: json.size("vocab_size")?,
            width,
            inner: json.size_or("n_inner", 4 * width)?,
            layers: json.size("n_layer")?,
            heads,
            kv_heads: heads,
            head_width: width / heads,
            context: json.size_or("n_positions", 1024)?,
            window: None,
            eps: json.get_or("layer_norm_epsilon", 1e-5)?,
            activation: activation_named(&activation)?,
            tied: json.get_or("tie_word_embeddings", true)?,
            biases: Biases { qkv: true, output: true, mlp: true },
            rope: Rope::default(),
            scale_by_width: json.get_or("scale_attn_weights", true)?,
            scale_by_layer: json.get_or("scale_attn_by_inverse_layer_idx", false)?,
            mixture: None,
            stop_tokens: json.tokens("eos_token_id")?.unwrap_or_default(),
            dtype: published_dtype(json)?,
        })
    }
}

impl FromStr for Config {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let json = Object::parse(text)?;
        let architecture = architecture(&json)?;
        if let Some(quantization) = json.object("quantization_config")? {
            let method = quantization.get_or("quant_method", "unnamed method".to_owned())?;
            return Err(usage!("quantized weights ({method}) are not supported"));
        }
        ensure!(json.get_or("is_causal", true)?, "is_causal: false is not implemented");
        let config = match architecture {
            Architecture::Gpt2 => Self::gpt2(&json)?,
            _ => Self::llama(&json, architecture)?,
        };
        let Self { layers, heads, kv_heads, eps, .. } = config;
        ensure!(layers <= MAX_LAYERS, "a model has at most {MAX_LAYERS} layers, not {layers}");
        ensure!(eps >= 0.0, "the norms' epsilon is {eps}; it can't be negative");
        ensure!(
            heads.is_multiple_of(kv_heads),
            "num_attention_heads {heads} is no multiple of num_key_value_heads {kv_heads}"
        );
        Ok(config)
    }
}

impl Mixture {
    fn read(json: &Object) -> Result<Self> {
        let experts = json.size_or("num_local_experts", 8)?;
        let per_token = json.size_or("num_experts_per_tok", 2)?;
        ensure!(
            per_token <= experts,
            "num_experts_per_tok {per_token} is more than num_local_experts {experts}"
        );
        Ok(Self { experts, per_token })
    }
}

fn architecture(json: &Object) -> Result<Architecture> {
    let model_type: Option<String> = json.get("model_type")?;
    let class = json.get_or("architectures", Vec::<String>::new())?.into_iter().next();
    ensure!(model_type.is_some() || class.is_some(), "model_type is missing");
    let fits = |name: &str, stem: &str| {
        let is_ours = |head: &str| ["ForCausalLM", "LMHeadModel", "Model"].contains(&head);
        let class = class.as_ref().map(|class| class.replace("LLaMA", "Llama"));
        model_type.as_ref().is_none_or(|model_type| model_type == name)
            && class.is_none_or(|class| class.strip_prefix(stem).is_some_and(is_ours))
    };
    let family = FAMILIES.iter().find(|(_, name, stem)| fits(name, stem));
    family.map(|family| family.0).ok_or_else(|| {
        let named: Vec<_> =
            [class.as_deref(), model_type.as_deref()].into_iter().flatten().collect();
        usage!(
            "the architecture {:?} is not supported; the causal language models of {} are",
            named.join(", of type "),
            FAMILIES.map(|family| family.1).join(", ")
        )
    })
}

fn activation_named(name: &str) -> Result<Activation> {
    match name {
        "silu" | "swish" => Ok(Activation { name: "silu", apply: DTensor::silu }),
        "gelu" => Ok(Activation { name: "gelu", apply: DTensor::gelu }),
        "gelu_new" | "gelu_pytorch_tanh" => {
            Ok(Activation { name: "gelu_new", apply: DTensor::gelu_tanh })
        }
        "relu" => Ok(Activation { name: "relu", apply: DTensor::relu }),
        _ => Err(usage!(
            "the activation {name:?} is not implemented; silu, gelu, gelu_new and relu are"
        )),
    }
}

fn published_dtype(json: &Object) -> Result<Option<DType>> {
    let name = json.get::<String>("dtype")?.or(json.get("torch_dtype")?);
    Ok(name.and_then(|name| name.parse().ok()).filter(|dtype: &DType| dtype.is_float()))
}
