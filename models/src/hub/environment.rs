//! The variables that Hugging Face's tools read. An empty one counts as unset.

use std::env;
use std::path::PathBuf;
use std::time::Duration;

use shardwise_tensor::{Result, ensure, usage};

use crate::json::read_text;

/// The first of `names` that is set, with its value.
pub(super) fn first(names: &[&'static str]) -> Option<(&'static str, String)> {
    let set = names.iter().filter_map(|&name| Some((name, env::var(name).ok()?.trim().to_owned())));
    set.into_iter().find(|(_, value)| !value.is_empty())
}

fn path(names: &[&'static str]) -> Option<PathBuf> {
    let path = PathBuf::from(names.iter().filter_map(env::var_os).find(|path| !path.is_empty())?);
    // No shell expands a tilde in quotes, or in a container's settings.
    match path.strip_prefix("~") {
        Ok(rest) => Some(env::home_dir()?.join(rest)),
        Err(_) => Some(path),
    }
}

/// The name of the variable, if it is set to a word for yes.
fn flag(names: &[&'static str]) -> Option<&'static str> {
    let (name, value) = first(names)?;
    ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str()).then_some(name)
}

fn home() -> Option<PathBuf> {
    let caches = || path(&["XDG_CACHE_HOME"]).or_else(|| Some(env::home_dir()?.join(".cache")));
    path(&["HF_HOME"]).or_else(|| Some(caches()?.join("huggingface")))
}

pub(super) fn cache() -> Result<PathBuf> {
    path(&["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"])
        .or_else(|| Some(home()?.join("hub")))
        .ok_or_else(|| usage!("there is no home folder for the hub's cache; set HF_HOME"))
}

pub(super) fn endpoint() -> String {
    let endpoint = first(&["HF_ENDPOINT"]);
    let endpoint = endpoint.as_ref().map_or("https://huggingface.co", |(_, value)| value);
    endpoint.trim_end_matches('/').to_owned()
}

/// The variable that forbids requests, if one does.
pub(super) fn offline() -> Option<&'static str> {
    flag(&["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"])
}

pub(super) fn timeout(name: &'static str) -> Duration {
    let seconds = first(&[name]).and_then(|(_, value)| value.parse::<u32>().ok());
    Duration::from_secs(seconds.filter(|&seconds| seconds > 0).unwrap_or(10).into())
}

pub(super) fn token() -> Result<Option<String>> {
    if flag(&["HF_HUB_DISABLE_IMPLICIT_TOKEN"]).is_some() {
        return Ok(None);
    }
    let file = path(&["HF_TOKEN_PATH"]).or_else(|| Some(home()?.join("token")));
    let (place, token) = match (first(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]), file) {
        (Some((name, token)), _) => (name.to_owned(), token),
        // In a home that a team shares, the file is one member's, and closed to the others.
        (None, Some(file)) => (file.display().to_string(), read_text(&file).unwrap_or_default()),
        (None, None) => return Ok(None),
    };
    let token = token.trim();
    ensure!(token.bytes().all(|byte| byte.is_ascii_graphic()), "{place} does not hold one token");
    Ok(Some(token.to_owned()).filter(|token| !token.is_empty()))
}
