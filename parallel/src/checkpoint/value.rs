//! Small values as the index holds them. JSON has no infinity and no NaN, so a value with one is
//! stored as JSON5 text under the key [`JSON5`].

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use shardwise_tensor::{Error, Result, usage};

const JSON5: &str = "$json5";

/// Any JSON5, with sorted keys, so that equal values have equal texts on all ranks.
#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum Sorted {
    Null(()),
    Bool(bool),
    Natural(u64),
    Integer(i64),
    Float(f64),
    Text(String),
    List(Vec<Sorted>),
    Map(BTreeMap<String, Sorted>),
}

pub(super) fn encode(value: &(impl Serialize + ?Sized)) -> Result<Value> {
    let json = serde_json::to_value(value).map_err(refusal)?;
    let looks_encoded = json.get(JSON5).is_some();
    if !looks_encoded && !has_null(&json) {
        return Ok(json);
    }
    let text = json5::to_string(&value).map_err(refusal)?;
    if !looks_encoded && !text.contains("Infinity") && !text.contains("NaN") {
        return Ok(json);
    }
    let sorted: Sorted = json5::from_str(&text).map_err(refusal)?;
    Ok(json!({JSON5: json5::to_string(&sorted).map_err(refusal)?}))
}

pub(super) fn decode<T: DeserializeOwned>(stored: &Value) -> Result<T> {
    match stored.get(JSON5).and_then(Value::as_str) {
        Some(text) => json5::from_str(text).map_err(refusal),
        None => T::deserialize(stored).map_err(refusal),
    }
}

/// That is what JSON makes of a number that is not finite.
fn has_null(json: &Value) -> bool {
    match json {
        Value::Array(items) => items.iter().any(has_null),
        Value::Object(fields) => fields.values().any(has_null),
        other => other.is_null(),
    }
}

fn refusal(cause: impl std::fmt::Display) -> Error {
    usage!("{cause}")
}
