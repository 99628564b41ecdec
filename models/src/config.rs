//! A model's `config.json`, in the old and new spellings of transformers.
//!
//! Unknown keys are ignored and a null counts as absent. A setting that would change the result,
//! and that we don't implement, is refused by name.

use std::hash::Hash;

use shardwise_dtensor::DTensor;
use shardwise_dtensor::seam::swiglu;
use shardwise_tensor::{DType, Result, ensure, usage};

use crate::decoding::Decoding;
use crate::json::Keys;
use crate::rope::Rope;
use crate::window::{CacheLimit, Window};
use crate::{Architecture, Design};

// Each layer, head and expert costs time and memory even where tensors are shape-only.
const MAX_LAYERS: usize = 4096;
pub(crate) const MAX_HEADS: usize = 1 << 16;
const MAX_EXPERTS: usize = 4096;
const MAX_EXPERTS_IN_ALL: usize = 1 << 16;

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
    /// The width inside a feed-forward block.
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
    pub(crate) design: Design,
    /// Empty where positions are learned.
    pub(crate) rope: Rope,
    /// That of the layers with a window, if they have their own.
    pub(crate) window_rope: Option<Rope>,
    pub(crate) scale_by_width: bool,
    pub(crate) scale_by_layer: bool,
    pub(crate) mixture: Option<Mixture>,
    /// The row of the embedding that gets no gradient from being looked up.
    pub(crate) padding: Option<usize>,
    pub(crate) decoding: Decoding,
    pub(crate) dtype: Option<DType>,
}

#[derive(Clone, Debug)]
pub(crate) struct Mixture {
    pub experts: usize,
    pub per_token: usize,
    /// The width inside an expert.
    pub inner: usize,
    /// Whether each layer has experts.
    pub layers: Vec<bool>,
    /// Whether the gates of a token's experts add up to 1.
    pub normalizes: bool,
    /// What a layer calls the module of the router and the experts.
    pub module: &'static str,
    /// What files call each expert's `w1`, `w2` and `w3`.
    pub stored_names: [&'static str; 3],
}

impl Config {
    /// What decides its results, but shows in no shape. Hosts may differ in the last bits of a frequency.
    pub(crate) fn unseen_settings(&self) -> impl Hash {
        let rope = [self.rope.lowest_frequency().into(), self.rope.mean_frequency()]
            .map(|x| format!("{x:.3e}"));
        let (window, experts) = (
            self.window.as_ref().map(Window::to_string),
            self.mixture.as_ref().map(|it| it.per_token),
        );
        let scaling = [self.scale_by_width, self.scale_by_layer];
        (
            self.eps.to_bits(),
            self.activation.name,
            rope,
            window,
            experts,
            scaling,
            self.padding,
            self.factors(),
        )
    }

    /// The numbers of its design that are not Llama's, as text. Checkpoints store it.
    pub(crate) fn factors(&self) -> String {
        let of_ropes = [
            ("rope attention_factor", self.rope.attention_factor),
            (
                "local rope attention_factor",
                self.window_rope.as_ref().map_or(1.0, |rope| rope.attention_factor),
            ),
            ("local rope frequency", self.window_rope.as_ref().map_or(1.0, Rope::mean_frequency)),
        ];
        let numbers =
            self.design.factors().into_iter().chain(of_ropes).filter(|(_, factor)| *factor != 1.0);
        let switches = [
            ("zero-centered norms", self.design.zero_centered_norms),
            ("gates as they are", self.mixture.as_ref().is_some_and(|mixture| !mixture.normalizes)),
        ];
        let switches =
            switches.into_iter().filter(|(_, is_on)| *is_on).map(|(name, _)| name.to_owned());
        let all: Vec<_> =
            numbers.map(|(name, factor)| format!("{name} {factor:.4e}")).chain(switches).collect();
        if all.is_empty() { "none".into() } else { all.join(", ") }
    }

    /// The experts of `layer`, if it has any.
    pub(crate) fn mixture_of(&self, layer: usize) -> Option<&Mixture> {
        self.mixture.as_ref().filter(|mixture| mixture.layers[layer])
    }

    /// A model of only these `layers`, for a dry run. Their windows are not kept, since no shape shows them.
    pub(crate) fn with_layers(&self, layers: &[usize]) -> Self {
        let mixture = self.mixture.as_ref().map(|mixture| Mixture {
            layers: layers.iter().map(|&layer| mixture.layers[layer]).collect(),
            ..mixture.clone()
        });
        Self { layers: layers.len(), mixture, ..self.clone() }
    }

    /// Whether `layer` has the sliding window.
    pub(crate) fn slides(&self, layer: usize) -> bool {
        self.window.as_ref().is_some_and(|window| window.applies_to(layer))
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

    /// What all the families that are built like Llama read alike.
    pub(crate) fn llama(
        json: &Keys,
        architecture: Architecture,
        kv_heads: Option<usize>,
    ) -> Result<Self> {
        let (width, heads) = (json.size("hidden_size")?, json.size("num_attention_heads")?);
        let head_width = json.size_or("head_dim", width / heads)?;
        let (vocabulary, layers) = (json.size("vocab_size")?, layers(json, "num_hidden_layers")?);
        // A null is not an absent key here: it gives each head its own.
        let usual = kv_heads.filter(|_| !json.mentions("num_key_value_heads"));
        let usual = usual.filter(|&usual| heads.is_multiple_of(usual)).unwrap_or(heads);
        let context = json.size("max_position_embeddings")?;
        let rope = Rope::read(json, head_width, context, architecture == Architecture::Gemma3)?;
        Ok(Self {
            architecture,
            vocabulary,
            width,
            inner: json.size("intermediate_size")?,
            layers,
            heads,
            kv_heads: json.size_or("num_key_value_heads", usual)?,
            head_width,
            context: rope.context.max(context),
            window: None,
            cache_limit: CacheLimit::read(json, architecture),
            eps: json.require("rms_norm_eps")?,
            activation: activation(json, "hidden_act", "silu")?,
            tied: json.get_or("tie_word_embeddings", false)?,
            design: Design::default(),
            rope,
            window_rope: None,
            scale_by_width: true,
            scale_by_layer: false,
            mixture: None,
            padding: padding(json, vocabulary)?,
            decoding: Decoding::stop_tokens_of(json),
            dtype: published_dtype(json)?,
        })
    }

    pub(crate) fn gpt2(json: &Keys) -> Result<Self> {
        let (width, heads) = (json.size("n_embd")?, json.size("n_head")?);
        ensure!(width.is_multiple_of(heads), "n_embd {width} is no multiple of n_head {heads}");
        Ok(Self {
            architecture: Architecture::Gpt2,
            vocabulary: json.size("vocab_size")?,
            width,
            inner: json.size_or("n_inner", 4 * width)?,
            layers: layers(json, "n_layer")?,
            heads,
            kv_heads: heads,
            head_width: width / heads,
            context: json.size("n_positions")?,
            window: None,
            cache_limit: CacheLimit::read(json, Architecture::Gpt2),
            eps: json.require("layer_norm_epsilon")?,
            activation: activation(json, "activation_function", "gelu_new")?,
            tied: json.require("tie_word_embeddings")?,
            design: Design::default(),
            rope: Rope::default(),
            window_rope: None,
            scale_by_width: true,
            scale_by_layer: false,
            mixture: None,
            padding: None,
            decoding: Decoding::stop_tokens_of(json),
            dtype: published_dtype(json)?,
        })
    }
}

impl Mixture {
    /// Mixtral's, on every layer.
    pub fn read(json: &Keys, config: &Config) -> Result<Self> {
        let Config { layers, inner, activation, .. } = *config;
        let (experts, per_token) =
            (json.size("num_local_experts")?, json.size("num_experts_per_tok")?);
        ensure!(
            activation.name == "silu",
            "the hidden_act {:?} is not implemented for experts; only silu is",
            activation.name
        );
        ensure!(
            per_token <= experts,
            "num_experts_per_tok {per_token} is more than num_local_experts {experts}"
        );
        ensure!(
            experts <= MAX_EXPERTS && experts * layers <= MAX_EXPERTS_IN_ALL,
            "num_local_experts is {experts} in each of {layers} layers, but a model has at most \
             {MAX_EXPERTS} experts in a layer, and {MAX_EXPERTS_IN_ALL} in all"
        );
        Ok(Self {
            experts,
            per_token,
            inner,
            layers: vec![true; layers],
            normalizes: true,
            module: "block_sparse_moe",
            stored_names: ["w1", "w2", "w3"],
        })
    }
}

fn layers(json: &Keys, key: &str) -> Result<usize> {
    let layers = json.size(key)?;
    ensure!(layers <= MAX_LAYERS, "{key} is {layers}, but a model has at most {MAX_LAYERS} layers");
    Ok(layers)
}

/// A negative id counts from the end, as in PyTorch. One outside the vocabulary names no row.
fn padding(json: &Keys, vocabulary: usize) -> Result<Option<usize>> {
    let row = json.get::<i64>("pad_token_id")?.and_then(|id| {
        let from_start = if id < 0 { id + vocabulary as i64 } else { id };
        usize::try_from(from_start).ok()
    });
    Ok(row.filter(|&row| row < vocabulary))
}

fn activation(json: &Keys, key: &str, usual: &str) -> Result<Activation> {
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

fn published_dtype(json: &Keys) -> Result<Option<DType>> {
    let name = json.get::<String>("dtype")?.or(json.get("torch_dtype")?);
    Ok(name.and_then(|name| name.parse().ok()).filter(|dtype: &DType| dtype.is_float()))
}
