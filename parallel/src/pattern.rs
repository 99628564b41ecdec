//! Dotted paths, and keys that match several of them.

use std::fmt::Display;

use itertools::Itertools;

pub(crate) fn join(prefix: &str, name: impl Display) -> String {
    match name.to_string() {
        name if prefix.is_empty() => name,
        name if name.is_empty() => prefix.to_owned(),
        name => format!("{prefix}.{name}"),
    }
}

fn segments(path: &str) -> Vec<&str> {
    if path.is_empty() { Vec::new() } else { path.split('.').collect() }
}

/// In `key`, `*` stands for any text within a segment, and the segment `**` for any segments.
pub(crate) fn matches(key: &str, path: &str) -> bool {
    let segment = |key: &&str, name: &&str| glob(key.as_bytes(), name.as_bytes(), &b'*', u8::eq);
    glob(&segments(key), &segments(path), &"**", segment)
}

/// Only the latest star ever has to take more, so this is never worse than quadratic.
fn glob<T: PartialEq>(key: &[T], text: &[T], star: &T, same: impl Fn(&T, &T) -> bool) -> bool {
    let (mut k, mut t, mut retry) = (0, 0, None);
    while t < text.len() {
        (k, t) = match (key.get(k), retry) {
            (Some(item), _) if item == star => *retry.insert((k + 1, t)),
            (Some(item), _) if same(item, &text[t]) => (k + 1, t + 1),
            (_, Some((k, t))) => *retry.insert((k, t + 1)),
            (_, None) => return false,
        };
    }
    key[k..].iter().all(|item| item == star)
}

/// The path that `key` was most likely meant to be, with the key's `*` segments left in.
pub(crate) fn nearest<'a>(key: &str, paths: impl Iterator<Item = &'a str>) -> Option<String> {
    let wanted = segments(key);
    let starred = |path: &str| {
        let keep = |(at, name)| if wanted.get(at) == Some(&"*") { "*" } else { name };
        path.split('.').enumerate().map(keep).join(".")
    };
    // A key that lacks only its prefix is nearer than its length says.
    let suffix = format!(".{key}");
    paths.map(starred).min_by_key(|path| (!path.ends_with(&suffix), strsim::levenshtein(key, path)))
}
