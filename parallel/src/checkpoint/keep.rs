//! Earlier checkpoints, each in a subfolder that is a checkpoint of its own.
//!
//! No file of a checkpoint ever changes, so hard links keep it at no cost in time.

use std::fs;
use std::path::Path;

use itertools::Itertools;
use shardwise_mesh::World;
use shardwise_tensor::{Error, Result};

use super::folder::{self, Folder};
use super::index::{self, Index};

/// Holds the checksum of the index beside it, to tell a kept checkpoint from a run that has gone on
/// in its folder.
const MARK: &str = "shardwise-kept";

/// Gives the checkpoint in `path`, if there is one, a subfolder named after its value `label`.
pub(super) fn set_aside(folder: &Folder, path: &Path, label: &str) -> Result<()> {
    let Some(index) = Index::read(path)? else { return Ok(()) };
    let number = index.values.get(label).and_then(|value| value.as_u64()).unwrap_or(0);
    let (place, staged) = (path.join(format!("{label}-{number}")), folder.temporary());
    let keep = || {
        let checksum = checksum(path)?;
        // A save that failed after this point has kept it already.
        if fs::read_to_string(place.join(MARK)).is_ok_and(|mark| mark == checksum) {
            return Ok(());
        }
        fs::create_dir(&staged)?;
        for name in index.files.keys().map(String::as_str).chain([index::NAME]) {
            folder::link(&path.join(name), &staged.join(name))?;
        }
        folder::write(&staged.join(MARK), checksum.as_bytes(), None)?;
        folder::sync(&staged)?;
        fs::rename(&staged, folder::numbered(&place, folder::create_fresh(&place)?))
    };
    keep().map_err(|cause| Error::io(&place, cause))
}

/// Deletes all but the `count` that were kept last. What can't go now is tried by the next save.
pub(super) fn prune(path: &Path, label: &str, count: usize, world: &World) {
    let kept = folder::listing(path).into_iter().filter_map(|name| {
        let number = name.strip_prefix(label)?.strip_prefix('-')?.split('-').next()?;
        let (number, place) = (number.parse::<u64>().ok()?, path.join(&name));
        let mark = place.join(MARK);
        let is_unchanged = fs::read_to_string(&mark).ok()? == checksum(&place).ok()?;
        let is_ours = is_unchanged && !place.is_symlink();
        is_ours.then_some((mark.metadata().and_then(|facts| facts.modified()).ok()?, number, place))
    });
    for (.., place) in kept.sorted().rev().skip(count) {
        // A run that is resuming from it has its lock.
        let Ok(folder) = Folder::take(&place, world) else { continue };
        // The index and the mark go last, so that what a kill leaves is still known to be ours.
        folder.sweep(folder::is_data_file);
        folder.sweep(|name| name == index::NAME || name == MARK);
        drop(folder);
        let _ = fs::remove_dir(place);
    }
}

fn checksum(folder: &Path) -> std::io::Result<String> {
    Ok(crc32fast::hash(&fs::read(folder.join(index::NAME))?).to_string())
}
