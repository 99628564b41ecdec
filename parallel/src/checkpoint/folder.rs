//! The folder that a save or an export writes to.
//!
//! Each save has a random id, and every file that it makes has that id in its name, so it touches
//! no earlier file until one rename commits it. Only files with such names are ever deleted.

use std::fs::{self, File, Permissions};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rustix::io::Errno;
use shardwise_mesh::World;
use shardwise_tensor::{Error, Result, ensure};

use super::lock::Lock;

const PREFIX: &str = "shardwise-";
const DATA: &str = ".safetensors";
const TEMPORARY: &str = ".tmp";
/// Is there until a folder's first save is done, to tell what a kill leaves from a lost index.
pub(super) const FIRST_SAVE: &str = "shardwise-first-save";

/// A folder that this job alone is writing to. Temporary files go when it is dropped.
pub(super) struct Folder {
    path: PathBuf,
    lock: Arc<Lock>,
    is_saving: bool,
    pub id: u64,
    /// How many folders at the end of the path were made for it.
    pub made: usize,
}

impl Folder {
    /// Makes the folder if need be, and locks it.
    pub fn take(path: &Path, world: &World) -> Result<Self> {
        let take = || {
            let path = std::path::absolute(path)?;
            if path.exists() && !path.is_dir() {
                return Err(io::Error::from(Errno::NOTDIR));
            }
            let made = path.ancestors().take_while(|folder| !folder.exists()).count();
            fs::create_dir_all(&path)?;
            path.ancestors().skip(1).take(made).try_for_each(sync)?;
            let id = RandomState::new().hash_one(std::process::id());
            let folder = Self { lock: Lock::take(&path, world)?, is_saving: false, path, id, made };
            folder.sweep(is_temporary);
            Ok(folder)
        };
        take().map_err(|cause| Error::io(path, cause))
    }

    /// Keeps this job's other saves out too, until it is dropped.
    pub fn for_save(mut self) -> Result<Self> {
        self.is_saving = !self.lock.is_saving.swap(true, Relaxed);
        ensure!(
            self.is_saving,
            "a save to {} is still under way; `wait` for it first",
            self.path.display()
        );
        Ok(self)
    }

    /// Fails unless `total` more bytes can be written, in files of up to `largest`.
    pub fn check_room(&self, total: u64, largest: u64) -> Result<()> {
        let check = || {
            // Only writing shows a spent quota, or a limit on the size of files.
            let file = write(&self.temporary(), b"\n", None)?;
            let grown = file.set_len(largest).and(file.set_len(0));
            fs::remove_file(self.temporary()).and(grown)?;
            // Some file systems over a network tell no size.
            let disk = rustix::fs::statvfs(&self.path).ok().filter(|disk| disk.f_blocks > 0);
            match disk.map(|disk| disk.f_bavail.saturating_mul(disk.f_frsize)) {
                Some(free) if free < total => Err(io::Error::other(format!(
                    "its disk has {} MB free, and {} MB are to be written",
                    free / 1_000_000,
                    total.div_ceil(1_000_000)
                ))),
                _ => Ok(()),
            }
        };
        check().map_err(|cause| Error::io(&self.path, cause))
    }

    /// Where a file or a subfolder is written that is to [`commit`](Self::commit) later.
    pub fn temporary(&self) -> PathBuf {
        self.path.join(format!("{PREFIX}{:016x}-0{TEMPORARY}", self.id))
    }

    /// Gives the temporary, which has been synced, its `name`. All that was made in the folder
    /// before is on the disk first.
    pub fn commit(&self, name: &str) -> Result<()> {
        let target = self.path.join(name);
        let commit = || {
            sync(&self.path)?;
            fs::rename(self.temporary(), &target)?;
            sync(&self.path)
        };
        commit().map_err(|cause| Error::io(&target, cause))
    }

    /// Replaces the file `name` all at once, and keeps its mode.
    pub fn replace(&self, name: &str, bytes: &[u8]) -> Result<()> {
        let target = self.path.join(name);
        write(&self.temporary(), bytes, mode(&target))
            .map_err(|cause| Error::io(&target, cause))?;
        self.commit(name)
    }

    /// Deletes what `is_stale` names. What can't go now is tried again by the next save.
    pub fn sweep(&self, is_stale: impl Fn(&str) -> bool) {
        for name in listing(&self.path).iter().filter(|name| is_stale(name)) {
            let path = self.path.join(name);
            if fs::remove_file(&path).is_err() && is_temporary(name) {
                let _ = fs::remove_dir_all(path);
            }
        }
    }

    /// Unlocks it, and deletes the folders that were made for it if they hold nothing.
    pub fn remove_if_unused(self) {
        let (path, made) = (self.path.clone(), self.made);
        drop(self);
        let _ = path.ancestors().take(made).try_for_each(fs::remove_dir);
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        self.sweep(is_temporary);
        self.lock.is_saving.fetch_and(!self.is_saving, Relaxed);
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

/// The mode of the file at `path`, for the one that replaces it.
pub(super) fn mode(path: &Path) -> Option<Permissions> {
    path.metadata().ok().map(|facts| facts.permissions())
}

/// A new file that is never open to more users than `mode` allows.
pub(super) fn create(path: &Path, mode: Option<Permissions>) -> io::Result<File> {
    let first = mode.as_ref().map_or(0o666, PermissionsExt::mode);
    let file = File::options().write(true).create_new(true).mode(first).open(path)?;
    // This only gives back what the umask took, and some file systems have no modes.
    let _ = mode.map(|mode| file.set_permissions(mode));
    Ok(file)
}

/// Returns once the new file is on the disk.
pub(super) fn write(path: &Path, bytes: &[u8], mode: Option<Permissions>) -> io::Result<File> {
    let mut file = create(path, mode)?;
    file.write_all(bytes)?;
    file.sync_all().map(|()| file)
}

/// Gives a file a second name, or a copy where there are no hard links.
pub(super) fn link(from: &Path, to: &Path) -> io::Result<()> {
    fs::hard_link(from, to).or_else(|_| {
        let mut copy = create(to, mode(from))?;
        io::copy(&mut File::open(from)?, &mut copy)?;
        copy.sync_all()
    })
}

/// Puts the names in a folder on the disk.
pub(super) fn sync(folder: &Path) -> io::Result<()> {
    File::open(folder)?.sync_all()
}

/// Whether `name` is a path below a folder.
pub(super) fn is_inside(name: &str) -> bool {
    let mut parts = Path::new(name).components();
    !name.is_empty() && parts.all(|part| matches!(part, Component::Normal(_)))
}

/// `path` for 1, and then `path-2`, `path-3` and so on.
pub(super) fn numbered(path: &Path, number: usize) -> PathBuf {
    let mut name = path.components().as_path().as_os_str().to_owned();
    if number > 1 {
        name.push(format!("-{number}"));
    }
    name.into()
}

/// Makes the first of the [`numbered`] folders that is not there yet, and gives its number.
pub(super) fn create_fresh(path: &Path) -> io::Result<usize> {
    let mut number = 1;
    loop {
        match fs::create_dir(numbered(path, number)) {
            Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => number += 1,
            made => return made.map(|()| number),
        }
    }
}
