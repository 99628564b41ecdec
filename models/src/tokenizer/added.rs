//! The tokens that a model's other files add to its `tokenizer.json`.
//!
//! A token that the vocabulary lacks takes the next free id, whatever id a file gives it, so the
//! order here is that of transformers.

use std::collections::{BTreeMap, HashSet};

use itertools::Itertools;
use serde::Deserialize;
use serde_json::{Map, Value};
use shardwise_tensor::{Result, usage};
use tokenizers::AddedToken;

use super::File;
use super::class::Class;

/// The roles that every tokenizer knows. Any other key that ends in `_token` is one too.
const ROLES: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];
const EXTRA: &str = "extra_special_tokens";
const ADDITIONAL: &str = "additional_special_tokens";

/// A token as the files spell it out.
#[derive(Default, Deserialize, PartialEq, Eq, Hash)]
struct Entry {
    content: String,
    id: Option<u32>,
    single_word: Option<bool>,
    lstrip: Option<bool>,
    rstrip: Option<bool>,
    normalized: Option<bool>,
    special: Option<bool>,
}

impl Entry {
    fn special(content: &str) -> Self {
        Self { content: content.to_owned(), special: Some(true), ..Self::default() }
    }

    /// A token under `key`, which may be its text alone.
    fn parse(file: &File, key: &str, value: &Value) -> Result<Self> {
        match value {
            Value::String(content) => Ok(Self::special(content)),
            _ => Self::deserialize(value).map_err(|_| usage!("{}: {key} is no token", file.name)),
        }
    }

    fn token(&self, has_role: bool) -> AddedToken {
        let special = has_role || self.special == Some(true);
        AddedToken::from(&self.content, special)
            .single_word(self.single_word == Some(true))
            .lstrip(self.lstrip == Some(true))
            .rstrip(self.rstrip == Some(true))
            .normalized(self.normalized.unwrap_or(!special))
    }
}

pub(super) struct Added {
    /// Those that are listed with an id.
    listed: BTreeMap<u32, Entry>,
    /// Those that have a role, such as the end of a text.
    roles: Vec<Entry>,
    /// The text of each of those, by its role.
    pub by_role: BTreeMap<String, String>,
    /// Special tokens with no role.
    extra: Vec<Entry>,
    class: Class,
}

impl Added {
    /// `older` is `special_tokens_map.json` and `added_tokens.json`. They count, as the added
    /// tokens of `saved` do, only where `settings` lists none.
    pub fn read(
        class: Class,
        settings: &File,
        older: Option<&[File; 2]>,
        saved: &File,
    ) -> Result<Self> {
        let mut roles = Roles(ROLES.map(|role| (role.to_owned(), None)).into());
        let padding = saved.get::<Value>("padding")?.unwrap_or_default();
        roles.set("pad_token", padding["pad_token"].as_str().map(Entry::special));
        for (role, content) in class.default_tokens() {
            roles.set(role, content.map(Entry::special));
        }
        roles.read(settings)?;
        let mut extra = list(settings, EXTRA)?;
        let has_roles = settings
            .json
            .0
            .get(EXTRA)
            .and_then(Value::as_object)
            .is_some_and(|roles| !roles.is_empty());
        if extra.as_ref().is_none_or(Vec::is_empty) && !has_roles {
            extra = list(settings, ADDITIONAL)?.or(extra);
        }

        let mut listed = BTreeMap::new();
        if let Some([map, ids]) = older {
            roles.read(map)?;
            if let Some(more) = list(map, EXTRA)? {
                let more = more.into_iter().map(|entry| Entry { special: Some(true), ..entry });
                extra.get_or_insert_default().extend(more);
            }
            // Here transformers overlooks the tokens that `settings` spells out as objects.
            let named = ROLES.iter().filter_map(|&role| match map.json.0.get(role) {
                Some(token) => token.get("content").unwrap_or(token).as_str(),
                None => settings.json.0.get(role)?.as_str(),
            });
            let others = extra.iter().flatten().map(|entry| entry.content.as_str());
            let named: HashSet<_> = named.chain(others).collect();
            for content in ids.json.0.keys() {
                let special = named.contains(content.as_str());
                let (special, normalized) = (Some(special), Some(!special));
                let entry = Entry { special, normalized, ..Entry::special(content) };
                listed.extend(ids.get::<u32>(content)?.map(|id| (id, entry)));
            }
            extra = extra.or(list(map, ADDITIONAL)?);
            let own = saved.get::<Vec<Entry>>("added_tokens")?.into_iter().flatten();
            listed.extend(own.filter_map(|entry| Some((entry.id?, entry))));
        } else {
            listed = settings.get("added_tokens_decoder")?.unwrap_or_default();
        }
        let extra = extra.or(list(settings, ADDITIONAL)?).unwrap_or_default();
        let text_of = |(role, entry): &(String, Option<Entry>)| {
            Some((role.clone(), entry.as_ref()?.content.clone()))
        };
        let by_role = roles.0.iter().filter_map(text_of).collect();
        let roles = roles.0.into_iter().filter_map(|(_, entry)| entry).collect();
        Ok(Self { listed, roles, by_role, extra, class })
    }

    pub fn add_to(&self, tokenizer: &mut tokenizers::Tokenizer) -> tokenizers::Result<()> {
        let present = tokenizer.get_added_tokens_decoder();
        let listed = self.listed.values().map(|entry| &entry.content);
        let known: HashSet<_> =
            present.values().map(|token| &token.content).chain(listed).collect();
        let special = || self.roles.iter().chain(&self.extra);
        let new = special().filter(|entry| !known.contains(&entry.content)).unique();
        let has_role = |entry: &Entry| self.roles.iter().any(|role| role.content == entry.content);
        let all = self.listed.values().chain(new);
        tokenizer.add_tokens(all.map(|entry| entry.token(has_role(entry))))?;
        if self.class == Class::Qwen2 {
            // Its special tokens lose any options that they had.
            tokenizer.add_tokens(special().map(|entry| AddedToken::from(&entry.content, true)))?;
        }
        Ok(())
    }
}

/// Each role with its token, in the order in which the roles were first named.
struct Roles(Vec<(String, Option<Entry>)>);

impl Roles {
    fn set(&mut self, role: &str, entry: Option<Entry>) {
        match self.0.iter_mut().find(|(known, _)| known == role) {
            Some((_, old)) => *old = entry,
            None => self.0.push((role.to_owned(), entry)),
        }
    }

    fn read(&mut self, file: &File) -> Result<()> {
        // A switch such as `add_bos_token` is no role.
        let is_role = |(key, value): &(&String, &Value)| {
            ROLES.contains(&key.as_str())
                || key.ends_with("_token") && (value.is_string() || value.get("content").is_some())
        };
        let inner = [EXTRA, "model_specific_special_tokens"];
        let inner = inner.iter().filter_map(|&key| file.json.0.get(key)?.as_object());
        let outer = in_order(file, &file.json.0).filter(is_role);
        let outer = outer.sorted_by_key(|(_, value)| value.is_string());
        for (role, value) in outer.chain(inner.flat_map(|roles| in_order(file, roles))) {
            let entry = (!value.is_null()).then(|| Entry::parse(file, role, value));
            self.set(role, entry.transpose()?);
        }
        Ok(())
    }
}

/// The members of an object as `file` has them, since parsing sorts them.
fn in_order<'a>(
    file: &File,
    object: &'a Map<String, Value>,
) -> impl Iterator<Item = (&'a String, &'a Value)> {
    object.iter().sorted_by_cached_key(|(key, _)| file.text.find(&format!("\"{key}\"")))
}

/// The list of tokens under `key`. An object there holds roles instead.
fn list(file: &File, key: &str) -> Result<Option<Vec<Entry>>> {
    if file.json.0.get(key).is_some_and(Value::is_object) {
        return Ok(None);
    }
    let parse = |all: Vec<Value>| all.iter().map(|value| Entry::parse(file, key, value)).collect();
    file.get(key)?.map(parse).transpose()
}
