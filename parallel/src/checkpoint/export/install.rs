//! How an export of several files replaces another all at once.
//!
//! It is written to a temporary subfolder, and one rename to [`COMMITTED`] makes it the folder's
//! model. Then the old files go and the new ones are linked into their places. Until that is done
//! the folder itself has no weights, and the subfolder is whole. Whatever stops it, the next export
//! does it again.

use std::path::{Path, PathBuf};
use std::{fs, io};

use serde::{Deserialize, Serialize};
use shardwise_tensor::{Error, Result};

use crate::checkpoint::folder::{self, Folder};

const COMMITTED: &str = "shardwise-export";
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
    folder.commit(COMMITTED)?;
    finish(folder, path)
}

/// Installs the committed export, if there is one.
pub(super) fn finish(folder: &Folder, path: &Path) -> Result<()> {
    let committed = location(path);
    let install = || {
        let Changes { removed, added } =
            serde_json::from_slice(&fs::read(committed.join(CHANGES))?)?;
        if !removed.iter().chain(&added).all(|name| folder::is_inside(name)) {
            return Err(io::Error::other(format!("{CHANGES} names a file outside the folder")));
        }
        for name in removed.iter().chain(added.iter().rev()) {
            match fs::remove_file(path.join(name)) {
                Err(cause) if cause.kind() == io::ErrorKind::NotFound => (),
                removal => removal?,
            }
        }
        folder::sync(path)?;
        for name in &added {
            path.join(name).parent().map(fs::create_dir_all).transpose()?;
            folder::link(&committed.join(name), &path.join(name))?;
        }
        sync_parents(path, &added)?;
        fs::rename(&committed, folder.temporary())
            .and_then(|()| fs::remove_dir_all(folder.temporary()))
    };
    if committed == path {
        return Ok(());
    }
    install().map_err(|cause| {
        Error::io(&committed, format!("the export is whole here, but can't be moved up: {cause}"))
    })
}

fn sync_parents(path: &Path, names: &[String]) -> io::Result<()> {
    let subfolders = names.iter().filter_map(|name| name.rsplit_once('/'));
    subfolders
        .map(|(subfolder, _)| subfolder)
        .chain([""])
        .try_for_each(|sub| folder::sync(&path.join(sub)))
}
