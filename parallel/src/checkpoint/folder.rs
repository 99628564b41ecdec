//! The folder that a save or an export writes to.
//!
//! Each save has a random id, and every file that it makes has that id in its name, so it touches
//! no earlier file until one rename commits it. Only files with such names are ever deleted.

use std::fs::{self, File, TryLockError};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use shardwise_tensor::{Error, Result};

const PREFIX: &str = "shardwise-";
const DATA: &str = ".safetensors";
const TEMPORARY: &str = ".tmp";
/// Is there until a folder's first save is done, to tell what a kill leaves from a lost index.
pub(super) const FIRST_SAVE: &str = "shardwise-first-save";

/// A folder that this job alone is writing to. Temporary files go when it is dropped.
pub(super) struct Folder {
    path: PathBuf,
    handle: File,
    pub id: u64,
}

impl Folder {
    /// Makes the folder if need be, locks it, and checks that it can be written to.
    pub fn take(path: &Path) -> Result<Self> {
        let take = || {
            let path = std::path::absolute(path)?;
            let new = path.ancestors().take_while(|folder| !folder.exists()).count();
            fs::create_dir_all(&path)?;
            for parent in path.ancestors().skip(1).take(new) {
                File::open(parent)?.sync_all()?;
            }
            let handle = File::open(&path)?;
            // A file system without locks only loses this protection.
            if let Err(TryLockError::WouldBlock) = handle.try_lock() {
                return Err(io::Error::other("another job is saving to this folder"));
            }
            let id = RandomState::new().hash_one(std::process::id());
            let folder = Self { path, handle, id };
            folder.sweep(is_temporary);
            File::create_new(folder.temporary()).and(fs::remove_file(folder.temporary()))?;
            Ok(folder)
        };
        take().map_err(|cause| Error::io(path, cause))
    }

    /// Where a file is written that is to [`commit`](Self::commit) later.
    pub fn temporary(&self) -> PathBuf {
        self.path.join(format!("{PREFIX}{:016x}-0{TEMPORARY}", self.id))
    }

    /// Gives the temporary file, which has been synced, its `name`. All that was made in the folder
    /// before is on the disk first.
    pub fn commit(&self, name: &str) -> Result<()> {
        let target = self.path.join(name);
        let commit = || {
            self.handle.sync_all()?;
            fs::rename(self.temporary(), &target)?;
            self.handle.sync_all()
        };
        commit().map_err(|cause| Error::io(&target, cause))
    }

    /// Replaces the file `name` all at once.
    pub fn replace(&self, name: &str, bytes: &[u8]) -> Result<()> {
        let write = || {
            let mut file = File::create_new(self.temporary())?;
            file.write_all(bytes)?;
            file.sync_all()
        };
        write().map_err(|cause| Error::io(self.path.join(name), cause))?;
        self.commit(name)
    }

    /// Deletes the files that `is_stale` names. What can't go now is tried again by the next save.
    pub fn sweep(&self, is_stale: impl Fn(&str) -> bool) {
        for name in listing(&self.path).iter().filter(|name| is_stale(name)) {
            let _ = fs::remove_file(self.path.join(name));
        }
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        self.sweep(is_temporary);
        // Closing is not enough while a process that was forked meanwhile has the handle too.
        let _ = self.handle.unlock();
    }
}

/// The names in a folder, as far as they can be read.
pub(super) fn listing(path: &Path) -> Vec<String> {
    let entries = fs::read_dir(path).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().into_string().ok()).collect()
}

/// The file that the rank at `position` writes in the save `id`.
pub(super) fn data_file(id: u64, position: usize) -> String {
    format!("{PREFIX}{id:016x}-{position}{DATA}")
}

pub(super) fn is_data_file(name: &str) -> bool {
    is_ours(name, DATA)
}

fn is_temporary(name: &str) -> bool {
    is_ours(name, TEMPORARY)
}

fn is_ours(name: &str, suffix: &str) -> bool {
    let middle = name.strip_prefix(PREFIX).and_then(|rest| rest.strip_suffix(suffix));
    middle.and_then(|middle| middle.split_once('-')).is_some_and(|(id, position)| {
        id.len() == 16
            && id.bytes().all(|digit| digit.is_ascii_hexdigit())
            && !position.is_empty()
            && position.bytes().all(|digit| digit.is_ascii_digit())
    })
}

/// A file to read, and its length.
pub(super) fn open(path: &Path) -> io::Result<(File, u64)> {
    // Opening a pipe would wait for a writer.
    if !path.metadata()?.is_file() {
        return Err(io::Error::other("not a file"));
    }
    let file = File::open(path)?;
    let length = file.metadata()?.len();
    Ok((file, length))
}
