//! Which of a model's files hold its weights.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::fs;
use std::path::{Component, Path, PathBuf};

use itertools::Itertools;
use shardwise_tensor::{Error, Result, ensure, usage};

use crate::json::Keys;

const WEIGHTS: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
/// The key of `config.json` that names another file of weights, or another index.
pub(crate) const CHOSEN: &str = "transformers_weights";

/// The file that a `config.json` names for its weights.
pub(crate) fn chosen(config: &Keys) -> Result<Option<String>> {
    let chosen = config.get::<String>(CHOSEN)?;
    chosen.as_deref().map(check_inside).transpose().map_err(|error| error.about(CHOSEN))?;
    Ok(chosen)
}

/// The weights' files of the model `name`, whose configuration lies in `folder`.
pub(crate) fn find(
    name: impl Display,
    folder: &Path,
    chosen: Option<String>,
    mut file: impl FnMut(&str) -> Result<Option<PathBuf>>,
) -> Result<Vec<PathBuf>> {
    let missing = |part: &str, by| usage!("{name} has no {part}, which its {by} names");
    let (first, is_index) = if let Some(chosen) = chosen {
        (file(&chosen)?.ok_or_else(|| missing(&chosen, CHOSEN))?, chosen.ends_with(".json"))
    } else if let Some(path) = file(WEIGHTS)? {
        (path, false)
    } else if let Some(path) = file(INDEX)? {
        (path, true)
    } else {
        let files = files_of_ranks(folder)?;
        ensure!(
            !files.is_empty(),
            "{name} has no {WEIGHTS} and no {INDEX}; weights in other formats (pytorch_model.bin, \
             GGUF) are not supported, so convert them to safetensors"
        );
        return Ok(files);
    };
    if !is_index {
        return Ok(vec![first]);
    }
    let parts = Keys::read(&first, indexed_files)?;
    parts.iter().map(|part| file(part)?.ok_or_else(|| missing(part, "index"))).collect()
}

/// What the ranks of a distributed checkpoint wrote. No index lists these.
fn files_of_ranks(folder: &Path) -> Result<Vec<PathBuf>> {
    let listed =
        fs::read_dir(folder.join(".")).and_then(Iterator::collect::<std::io::Result<Vec<_>>>);
    let names =
        listed.map_err(|cause| Error::io(folder, cause))?.into_iter().map(|file| file.file_name());
    let is_of_rank = |name: &String| {
        let numbered = name.replace(|letter: char| letter.is_ascii_digit(), "");
        numbered == "shard--model--of-.safetensors"
    };
    let names = names.filter_map(|name| name.into_string().ok()).filter(is_of_rank);
    Ok(names.sorted().map(|name| folder.join(name)).collect())
}

/// The files that an index names, each once.
fn indexed_files(index: Keys) -> Result<BTreeSet<String>> {
    let files: BTreeSet<_> =
        index.require::<BTreeMap<String, String>>("weight_map")?.into_values().collect();
    files.iter().try_for_each(|file| check_inside(file))?;
    Ok(files)
}

fn check_inside(file: &str) -> Result<()> {
    let inside = Path::new(file).components().all(|part| matches!(part, Component::Normal(_)));
    ensure!(inside && !file.is_empty(), "{file:?} is not a file inside the model's folder");
    Ok(())
}
