//! How an export of several files replaces another all at once.
//!
//! It is written to a temporary subfolder, and one rename to [`COMMITTED`] makes it the folder's
//! model. Then the old files are moved away and the new ones linked into their places, while the
//! subfolder stays whole. A failure puts the old files back. After a kill, the next export finishes.

use std::path::{Path, PathBuf};
use std::{fs, io};

use serde::{Deserialize, Serialize};
use shardwise_tensor::{Error, Result, ensure};

use crate::checkpoint::folder::{self, Folder};

pub(super) const COMMITTED: &str = "shardwise-export";
const CHANGES: &str = "shardwise-changes.json";

/// Files by name, in the order in which they are dealt with.
#[derive(Serialize, Deserialize)]
pub(super) struct Changes {
    pub removed: Vec<String>,
    pub added: Vec<String>,
}

/// Where the files of the folder's model lie.
pub(super) fn location(path: &Path) -> PathBuf {
    let committed = path.join(COMMITTED);
    if committed.join(CHANGES).is_file() { committed } else { path.to_owned() }
}

/// Commits the export in the temporary subfolder, and installs it.
pub(super) fn commit(folder: &Folder, path: &Path, changes: &Changes) -> Result<()> {
    let staged = folder.temporary();
    let close = || {
        folder::write(&staged.join(CHANGES), &serde_json::to_vec(changes)?, None)?;
        sync_parents(&staged, &changes.added)
    };
    close().map_err(|cause| Error::io(path, cause))?;
    let mut done = Vec::new();
    let installed = folder.commit(COMMITTED).and_then(|()| install(path, changes, &mut done));
    if installed.is_ok() || done.into_iter().rev().try_for_each(Step::undo).is_ok() {
        discard(folder, path);
    }
    installed
}

/// Installs the export that a killed job has committed, if there is one.
pub(super) fn finish(folder: &Folder, path: &Path) -> Result<()> {
    let file = path.join(COMMITTED).join(CHANGES);
    if !file.is_file() {
        return Ok(());
    }
    let text = fs::read(&file).map_err(|cause| Error::io(&file, cause))?;
    let changes: Changes =
        serde_json::from_slice(&text).map_err(|cause| Error::io(&file, cause))?;
    ensure!(
        changes.removed.iter().chain(&changes.added).all(|name| folder::is_inside(name)),
        "{} names a file outside the folder",
        file.display()
    );
    install(path, &changes, &mut Vec::new()).map(|()| discard(folder, path))
}

/// What has been done to one file.
enum Step {
    Moved { from: PathBuf, to: PathBuf },
    Added(PathBuf),
}

impl Step {
    fn undo(self) -> io::Result<()> {
        match self {
            Self::Moved { from, to } => fs::rename(to, from),
            Self::Added(file) if file.exists() => fs::remove_file(file),
            Self::Added(_) => Ok(()),
        }
    }
}

fn install(path: &Path, Changes { removed, added }: &Changes, done: &mut Vec<Step>) -> Result<()> {
    let committed = path.join(COMMITTED);
    for (at, name) in removed.iter().chain(added.iter().rev()).enumerate() {
        let (from, to) = (path.join(name), committed.join(format!("shardwise-old-{at}")));
        if from.symlink_metadata().is_ok() {
            fs::rename(&from, &to).map_err(|cause| Error::io(&from, cause))?;
            done.push(Step::Moved { from, to });
        }
    }
    folder::sync(path).map_err(|cause| Error::io(path, cause))?;
    for name in added {
        let file = path.join(name);
        done.push(Step::Added(file.clone()));
        let made = file.parent().map(fs::create_dir_all).transpose();
        let linked = made.and_then(|_| folder::link(&committed.join(name), &file));
        linked.map_err(|cause| Error::io(file, cause))?;
    }
    sync_parents(path, added).map_err(|cause| Error::io(path, cause))
}

/// The subfolder stops counting at once, and then goes.
fn discard(folder: &Folder, path: &Path) {
    if location(path) != path && fs::rename(path.join(COMMITTED), folder.temporary()).is_ok() {
        let _ = fs::remove_dir_all(folder.temporary());
    }
}

fn sync_parents(path: &Path, names: &[String]) -> io::Result<()> {
    let subfolders = names.iter().filter_map(|name| name.rsplit_once('/'));
    subfolders
        .map(|(subfolder, _)| subfolder)
        .chain([""])
        .try_for_each(|sub| folder::sync(&path.join(sub)))
}
