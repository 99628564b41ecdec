//! Which family a `config.json` describes, and what that family assumes of the keys it leaves out.

use itertools::Itertools;
use shardwise_tensor::{Result, ensure, usage};

use crate::json::Object;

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

pub(crate) struct Family {
    pub architecture: Architecture,
    /// Its usual `model_type`, then any other under which transformers saves it.
    model_types: &'static [&'static str],
    /// Other names of keys, each with the key that it overrides.
    aliases: &'static [(&'static str, &'static str)],
    pub eps: f64,
    pub rope_theta: f32,
    pub context: usize,
    /// Without this, each head has its own.
    pub kv_heads: Option<usize>,
}

const LLAMA: Family = Family {
    architecture: Architecture::Llama,
    model_types: &["llama"],
    aliases: &[],
    eps: 1e-6,
    rope_theta: 1e4,
    context: 2048,
    kv_heads: None,
};

const FAMILIES: [Family; 5] = [
    LLAMA,
    Family {
        architecture: Architecture::Mistral,
        model_types: &["mistral", "ministral"],
        context: 131_072,
        kv_heads: Some(8),
        ..LLAMA
    },
    Family {
        architecture: Architecture::Qwen2,
        model_types: &["qwen2"],
        context: 32_768,
        kv_heads: Some(32),
        ..LLAMA
    },
    Family {
        architecture: Architecture::Mixtral,
        model_types: &["mixtral"],
        aliases: &[("num_experts", "num_local_experts")],
        eps: 1e-5,
        rope_theta: 1e6,
        context: 131_072,
        kv_heads: Some(8),
    },
    Family {
        architecture: Architecture::Gpt2,
        model_types: &["gpt2"],
        aliases: &[
            ("hidden_size", "n_embd"),
            ("max_position_embeddings", "n_positions"),
            ("num_attention_heads", "n_head"),
            ("num_hidden_layers", "n_layer"),
        ],
        eps: 1e-5,
        context: 1024,
        ..LLAMA
    },
];

/// The heads of transformers' classes, after their family's name, and whether each takes the place
/// of the one that gives logits.
const HEADS: [(&str, bool); 7] = [
    ("forcausallm", false),
    ("lmheadmodel", false),
    ("doubleheadsmodel", false),
    ("model", false),
    ("forsequenceclassification", true),
    ("fortokenclassification", true),
    ("forquestionanswering", true),
];

impl Family {
    /// `model_type` decides, as in transformers, since `architectures` has the name of whatever
    /// class did the saving. That serves only where the type is missing.
    pub fn of(json: &Object) -> Result<&'static Self> {
        let (model_type, class) = (json.get::<String>("model_type")?, class(json)?);
        let (key, name, family) = match (&model_type, &class) {
            (Some(name), _) => {
                ("model_type", name, FAMILIES.iter().find(|f| f.model_types.contains(&&name[..])))
            }
            (None, Some(name)) => {
                ("architecture", name, FAMILIES.iter().find(|f| f.lacks_logits(name).is_some()))
            }
            (None, None) => return Err(usage!("model_type is missing")),
        };
        family.ok_or_else(|| {
            usage!(
                "the {key} {name:?} is not supported; the causal language models of {} are",
                FAMILIES.iter().map(|family| family.model_types[0]).join(", ")
            )
        })
    }

    /// Makes `json` name the family's language model, whatever class saved it.
    pub fn name_language_model(json: &mut Object) -> Result<()> {
        let model_type = json.get_or("model_type", Self::of(json)?.model_types[0].to_owned())?;
        let class = match model_type.as_str() {
            "gpt2" => "GPT2LMHeadModel".to_owned(),
            name => format!("{}{}ForCausalLM", name[..1].to_uppercase(), &name[1..]),
        };
        json.0.insert("architectures".into(), [class].into());
        json.0.insert("model_type".into(), model_type.into());
        Ok(())
    }

    /// Gives each key that has an alias in `json` the value of that.
    pub fn resolve_aliases(&self, json: &mut Object) {
        for (alias, key) in self.aliases {
            if let Some(value) = json.0.remove(*alias).filter(|value| !value.is_null()) {
                json.0.insert((*key).into(), value);
            }
        }
    }

    /// Refuses a class whose weights don't make up this family's language model.
    pub fn check_class(&self, json: &Object, tied: bool) -> Result<()> {
        let Some(class) = class(json)? else { return Ok(()) };
        let lacks_logits = self.lacks_logits(&class);
        ensure!(
            tied || lacks_logits != Some(true),
            "the architecture {class:?} has no head that gives logits, and without \
             tie_word_embeddings the embedding is none"
        );
        ensure!(
            lacks_logits.is_some() || json.object("auto_map")?.is_none(),
            "the architecture {class:?} is not supported: it has code of its own, in auto_map"
        );
        Ok(())
    }

    /// Whether `class` has another head than a language model, if it is one of this family's.
    /// Wrappers such as FSDP put their own name first.
    fn lacks_logits(&self, class: &str) -> Option<bool> {
        let class = class.to_lowercase();
        let mut known = self.model_types.iter().cartesian_product(HEADS);
        let found = known.find(|(family, (head, _))| class.ends_with(&format!("{family}{head}")));
        found.map(|(_, (_, lacks_logits))| lacks_logits)
    }
}

fn class(json: &Object) -> Result<Option<String>> {
    Ok(json.get_or("architectures", Vec::new())?.into_iter().next())
}
