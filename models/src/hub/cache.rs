//! One model's part of the cache that all Hugging Face tools share.
//!
//! ```text
//! models--OWNER--NAME/refs/REVISION           the commit of a branch or a tag
//!                     blobs/ETAG              a file's bytes, there only once they are all there
//!                     snapshots/COMMIT/FILE   a link to its blob
//!                     .no_exist/COMMIT/FILE   empty; the commit has no such file
//!                     trees/COMMIT.json       the commit's files, if `hf download` listed them
//! .locks/models--OWNER--NAME/ETAG.lock        held by whoever downloads that blob
//! ```

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use serde::de::IgnoredAny;
use shardwise_tensor::{Error, Result};

use crate::json::Keys;

/// Whether `name`, joined to a folder, names something inside it.
pub(super) fn stays_inside(name: &str) -> bool {
    name.split('/').all(|part| !["", ".", ".."].contains(&part) && !part.contains(['\\', '\0']))
}

pub(super) fn is_commit(text: &str) -> bool {
    text.len() == 40 && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

/// Every name that is given to its methods [`stays_inside`].
pub(super) struct Cache {
    folder: PathBuf,
    locks: PathBuf,
}

impl Cache {
    pub fn new(root: &Path, id: &str) -> Self {
        let name = format!("models--{}", id.replace('/', "--"));
        Self { folder: root.join(&name), locks: root.join(".locks").join(name) }
    }

    pub fn reference(&self, revision: &str) -> PathBuf {
        self.folder.join("refs").join(revision)
    }

    pub fn commit(&self, revision: &str) -> Option<String> {
        let text = fs::read_to_string(self.reference(revision)).ok()?;
        Some(text.trim().to_owned()).filter(|commit| is_commit(commit))
    }

    /// Records the commit of a revision, and gives the one that holds. The first process to come
    /// decides, so ranks agree even if the branch moves while they start.
    pub fn settle(&self, revision: &str, commit: String) -> Result<String> {
        making(&self.reference(revision), |path| {
            let mut builder = tempfile::Builder::new();
            builder.permissions(Permissions::from_mode(0o666));
            let mut file = builder.tempfile_in(&self.folder)?;
            file.write_all(commit.as_bytes())?;
            let Err(lost) = file.persist_noclobber(path) else { return Ok(commit) };
            match self.commit(revision) {
                Some(first) => Ok(first),
                None => Ok(lost.file.persist(path).map(|_| commit)?),
            }
        })
    }

    pub fn snapshot(&self, commit: &str, file: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit).join(file)
    }

    /// The names of all files of a commit, if they were recorded.
    pub fn listing(&self, commit: &str) -> Option<Vec<String>> {
        let path = self.folder.join("trees").join(format!("{commit}.json"));
        let files = Keys::read(&path, |tree| tree.require::<BTreeMap<_, IgnoredAny>>("files"));
        Some(files.ok()?.into_keys().collect())
    }

    fn absence(&self, commit: &str, file: &str) -> PathBuf {
        self.folder.join(".no_exist").join(commit).join(file)
    }

    pub fn is_marked_absent(&self, commit: &str, file: &str) -> bool {
        self.absence(commit, file).is_file()
    }

    /// The mark only spares a request, so a cache that can't be written does without.
    pub fn mark_absent(&self, commit: &str, file: &str) {
        let _ = making(&self.absence(commit, file), |path| File::create(path));
    }

    /// Waits for the turn to download a blob, however long that takes. The turn lasts until the
    /// result is dropped or the process dies. Where there are no locks, all download at once.
    pub fn lock(&self, etag: &str, on_wait: impl FnOnce()) -> Option<File> {
        let path = self.locks.join(format!("{etag}.lock"));
        // Another user's file may only be readable.
        let file = making(&path, open).or_else(|_| File::open(&path)).ok()?;
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            on_wait();
            file.lock().ok()?;
        }
        Some(file)
    }

    /// Makes sure of the blob `etag`. If it is not there with the right `size`, `download` writes
    /// it from the start, and gives its length.
    pub fn store(
        &self,
        etag: &str,
        size: Option<u64>,
        download: impl FnOnce(&mut File, &Path) -> Result<u64>,
    ) -> Result<()> {
        let blob = self.folder.join("blobs").join(etag);
        let is_whole = || blob.metadata().is_ok_and(|blob| size.is_none_or(|n| n == blob.len()));
        if is_whole() {
            return Ok(());
        }
        // Writers that no lock keeps apart put the same bytes in the same places, so they do no
        // harm as long as none empties the file.
        let partial = blob.with_file_name(format!("{etag}.incomplete"));
        let mut file = making(&partial, open)?;
        let length = download(&mut file, &partial)?;
        let synced = file.set_len(length).and_then(|()| file.sync_all());
        match synced.and_then(|()| if is_whole() { Ok(()) } else { fs::rename(&partial, &blob) }) {
            Err(cause) if !is_whole() => Err(Error::io(partial, cause)),
            _ => Ok(()),
        }
    }

    /// Makes a stored blob a file of a commit.
    pub fn link(&self, commit: &str, file: &str, etag: &str) -> Result<()> {
        let target = "../".repeat(file.split('/').count() + 1) + "blobs/" + etag;
        making(&self.snapshot(commit, file), |path| match symlink(target, path) {
            // The file system has no links, or a link that leads nowhere is in the way.
            Err(_) if !path.exists() => fs::rename(self.folder.join("blobs").join(etag), path),
            _ => Ok(()),
        })
    }
}

fn open(path: &Path) -> io::Result<File> {
    File::options().write(true).create(true).truncate(false).open(path)
}

/// Runs `make` on `path`, once its folder exists.
fn making<T>(path: &Path, make: impl FnOnce(&Path) -> io::Result<T>) -> Result<T> {
    let folder = path.parent().map_or(Ok(()), fs::create_dir_all);
    folder.and_then(|()| make(path)).map_err(|cause| Error::io(path, cause))
}
