//! JSON files as people leave them, read key by key so that an error names its key.

use std::fs::{self, File};
use std::io::Read;
use std::path::Path;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use shardwise_tensor::{Error, Result, ensure, usage};

/// The largest size in a configuration, so that products of sizes cannot overflow.
pub(crate) const MAX_SIZE: usize = 1 << 24;
/// The longest file that is read as an object. An index of a hundred thousand weights has 10 MB.
const MAX_BYTES: usize = 32 << 20;

/// The text of a file in UTF-8, or in the encoding that its byte order mark names.
pub(crate) fn read_text(path: &Path) -> Result<String> {
    decode(path, &fs::read(path).map_err(|cause| Error::io(path, cause))?)
}

pub(crate) fn decode(path: &Path, bytes: &[u8]) -> Result<String> {
    let (text, encoding, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    ensure!(!is_malformed, "{} is not {} text", path.display(), encoding.name());
    Ok(text.into_owned())
}

/// The keys of a `config.json`, or of another JSON object. A null counts as an absent key.
#[derive(Clone, Debug, Default)]
pub struct Keys(pub(crate) Map<String, Value>);

impl Keys {
    pub(crate) fn parse(text: &str) -> Result<Self> {
        let parsed = serde_json::from_str(text.trim_start_matches('\u{feff}'));
        parsed.map(Self).map_err(|cause| usage!("not a JSON object: {cause}"))
    }

    /// Reads the object in a file, and takes what `pick` wants of it. Errors name the file.
    pub(crate) fn read<T>(path: &Path, pick: impl FnOnce(Self) -> Result<T>) -> Result<T> {
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes))
            .map_err(|cause| Error::io(path, cause))?;
        let name = path.display();
        ensure!(bytes.len() <= MAX_BYTES, "{name} is longer than {} MiB", MAX_BYTES >> 20);
        Self::parse(&decode(path, &bytes)?).and_then(pick).map_err(|error| error.about(name))
    }

    /// Whether the key is there, even as a null.
    pub(crate) fn mentions(&self, key: &str) -> bool {
        self.0.contains_key(key)
    }

    /// Whether the key is absent, or has a list or an object with nothing in it.
    pub(crate) fn is_empty_at(&self, key: &str) -> bool {
        match self.0.get(key) {
            None | Some(Value::Null) => true,
            Some(Value::Array(list)) => list.is_empty(),
            Some(other) => other.as_object().is_some_and(Map::is_empty),
        }
    }

    /// The value of `key`, if it has one. One of another type is an error that names the key.
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let value = self.0.get(key).filter(|value| !value.is_null());
        value.map(T::deserialize).transpose().map_err(|cause| usage!("{key}: {cause}"))
    }

    /// The value of `key`, or `default`.
    pub fn get_or<T: DeserializeOwned>(&self, key: &str, default: T) -> Result<T> {
        Ok(self.get(key)?.unwrap_or(default))
    }

    pub(crate) fn require<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.get(key)?.ok_or_else(|| usage!("{key} is missing"))
    }

    pub(crate) fn object(&self, key: &str) -> Result<Option<Self>> {
        Ok(self.get(key)?.map(Self))
    }

    pub(crate) fn size(&self, key: &str) -> Result<usize> {
        self.size_or(key, self.require(key)?)
    }

    pub(crate) fn size_or(&self, key: &str, default: usize) -> Result<usize> {
        let size = self.get_or(key, default)?;
        ensure!((1..=MAX_SIZE).contains(&size), "{key} is {size}, not from 1 to {MAX_SIZE}");
        Ok(size)
    }

    /// One token id or a list. A negative id, which some files use for "none", is left out.
    pub(crate) fn tokens(&self, key: &str) -> Result<Vec<u32>> {
        let ids: Option<Vec<i64>> = match self.0.get(key) {
            Some(Value::Array(_)) => self.get(key)?,
            _ => self.get(key)?.map(|id| vec![id]),
        };
        Ok(ids.into_iter().flatten().filter_map(|id| id.try_into().ok()).collect())
    }
}
