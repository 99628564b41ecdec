//! Which family a `config.json` describes, and reading it as that family does.

use std::path::Path;
use std::str::FromStr;
use std::sync::{PoisonError, RwLock};

use itertools::Itertools;
use shardwise_tensor::{Error, Result, ensure, usage};

use crate::config::MAX_HEADS;
use crate::families::{FAMILIES, Family};
use crate::json::Keys;
use crate::{Architecture, Config, Design};

/// Switches, each with the one position that is implemented.
const FIXED: [(&str, bool); 2] = [("is_causal", true), ("is_encoder_decoder", false)];
/// Keys by which settings from elsewhere replace those that are read here.
const OVERRIDES: [&str; 2] = ["per_layer_config", "configuration_files"];

/// The families that the program has added.
static ADDED: RwLock<Vec<Family>> = RwLock::new(Vec::new());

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

impl Config {
    /// Reads a `config.json`.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        Keys::read(path.as_ref(), Self::from_json)
    }

    pub(crate) fn from_json(mut json: Keys) -> Result<Self> {
        let family = Family::of(&json)?;
        family.complete(&mut json)?;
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
        let mut config = match family.architecture {
            Architecture::Gpt2 => Self::gpt2(&json)?,
            _ => Self::llama(&json, family.architecture, family.kv_heads)?,
        };
        (family.describe)(&json, &mut config)?;
        (family.adjust)(&json, &mut config.design)?;
        for (name, factor) in config.design.factors() {
            ensure!(
                factor > 0.0 && factor.is_finite(),
                "the settings give the model the {name} {factor}, which is not positive"
            );
        }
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
}

impl FromStr for Config {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::from_json(Keys::parse(text)?)
    }
}

impl Family {
    /// From now on, this process reads a model of `model_type` as one of `base`, whose design `adjust`
    /// then changes. It loads, shards, trains and exports as the built-in ones do.
    ///
    /// `adjust` should refuse any key that changes the model in a way that a [`Design`] can't say.
    pub fn register(
        model_type: &'static str,
        base: Architecture,
        adjust: fn(&Keys, &mut Design) -> Result<()>,
    ) -> Result<()> {
        let is_free = !model_type.is_empty()
            && FAMILIES.iter().all(|family| !family.model_types().contains(&model_type));
        ensure!(is_free, "{model_type:?} can't be the model_type of a new family");
        let base = FAMILIES
            .iter()
            .find(|family| family.architecture == base && base != Architecture::Gpt2);
        let base = base
            .ok_or_else(|| usage!("a family can't be based on GPT-2, whose layers are its own"))?;
        let mut added = ADDED.write().unwrap_or_else(PoisonError::into_inner);
        added.retain(|family| family.model_type != model_type);
        added.push(Self { model_type, other_type: None, adjust, ..*base });
        Ok(())
    }

    /// `model_type` decides, as in transformers, since `architectures` has the name of whatever
    /// class did the saving. That serves only where the type is missing.
    pub(crate) fn of(json: &Keys) -> Result<Self> {
        let (model_type, class) = (json.get::<String>("model_type")?, class(json)?);
        let all = [&FAMILIES[..], &ADDED.read().unwrap_or_else(PoisonError::into_inner)].concat();
        let (key, name, family) = match (&model_type, &class) {
            (Some(name), _) => {
                ("model_type", name, all.iter().find(|f| f.model_types().any(|own| own == name)))
            }
            (None, Some(name)) => {
                ("architecture", name, all.iter().find(|f| f.lacks_logits(name).is_some()))
            }
            (None, None) => return Err(usage!("model_type is missing")),
        };
        family.copied().ok_or_else(|| {
            usage!(
                "the {key} {name:?} is not supported; the causal language models of {} are",
                all.iter().map(|family| family.model_type).join(", ")
            )
        })
    }

    /// Makes `json` name the family's language model, whatever class saved it.
    pub(crate) fn name_language_model(json: &mut Keys) -> Result<()> {
        let model_type = json.get_or("model_type", Self::of(json)?.model_type.to_owned())?;
        let capitalized = |word: &str| {
            let mut letters = word.chars();
            letters
                .next()
                .into_iter()
                .flat_map(char::to_uppercase)
                .chain(letters)
                .collect::<String>()
        };
        let class = match model_type.trim_end_matches("_text") {
            "gpt2" => "GPT2LMHeadModel".to_owned(),
            name => name.split('_').map(capitalized).join("") + "ForCausalLM",
        };
        json.0.insert("architectures".into(), [class].into());
        json.0.insert("model_type".into(), model_type.into());
        Ok(())
    }

    /// Gives each key that `json` leaves out its default, and each that has an alias the value of that.
    pub(crate) fn complete(&self, json: &mut Keys) -> Result<()> {
        for (key, default) in Keys::parse(self.defaults)?.0 {
            if json.0.get(&key).is_none_or(|value| value.is_null()) {
                json.0.insert(key, default);
            }
        }
        for (alias, key) in self.aliases {
            if let Some(value) = json.0.remove(*alias).filter(|value| !value.is_null()) {
                json.0.insert((*key).into(), value);
            }
        }
        Ok(())
    }

    fn model_types(&self) -> impl Iterator<Item = &'static str> + Clone {
        [self.model_type].into_iter().chain(self.other_type)
    }

    /// Refuses a class whose weights don't make up this family's language model.
    pub(crate) fn check_class(&self, json: &Keys, tied: bool) -> Result<()> {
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
        let names = self.model_types().flat_map(|name| [name, name.trim_end_matches("_text")]);
        let mut known = names.map(|name| name.replace('_', "")).cartesian_product(HEADS);
        let found = known.find(|(family, (head, _))| class.ends_with(&format!("{family}{head}")));
        found.map(|(_, (_, lacks_logits))| lacks_logits)
    }
}

fn class(json: &Keys) -> Result<Option<String>> {
    Ok(json.get_or("architectures", Vec::new())?.into_iter().next())
}
