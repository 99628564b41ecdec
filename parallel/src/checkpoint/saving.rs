//! A save under way: the leader locks the folder, each rank writes a file, and one rename of the index
//! commits them.

use std::fmt;
use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::thread::{self, JoinHandle};

use itertools::Itertools;
use shardwise_mesh::seam::Exchange;
use shardwise_mesh::{DeviceMesh, World};
use shardwise_tensor::{Call, Error, Result};

use super::data::{self, Entry};
use super::folder::{self, Folder};
use super::index::{self, DataFile, Index};
use super::share::{self, Offer};
use super::{keep, team};

/// A save whose files are being written in the background, from [`Save::start`](super::Save::start).
///
/// It becomes the folder's checkpoint in [`wait`](Self::wait). If it is dropped instead, the earlier one stays.
#[must_use = "a save counts only once `wait` has returned"]
pub struct Saving {
    /// It comes first, so that it has stopped writing before the folder is unlocked.
    writer: Background,
    job: Job,
}

/// What a rank has written, if it had anything to write.
type Written = Result<Option<DataFile>>;

struct Background(Result<Option<JoinHandle<Written>>>);

/// A save on which the ranks have agreed.
pub(super) struct Job {
    team: Exchange,
    world: World,
    path: PathBuf,
    id: u64,
    /// That of the files which it replaces.
    mode: Option<u32>,
    kept: Option<(String, usize)>,
    /// On the leader.
    taken: Option<(Folder, Index)>,
}

impl Job {
    /// Checks the ranks' offers and takes the folder. Also gives what this rank is to write.
    pub fn begin(
        mesh: &DeviceMesh,
        path: &Path,
        offer: impl FnOnce() -> Result<Offer>,
        kept: Option<(String, usize)>,
    ) -> Result<(Self, Vec<Entry>)> {
        let (team, world, mut taken) = (team::of(mesh)?, mesh.world().clone(), None);
        let offer = offer();
        let (share, (id, mode)) =
            share::deal(&team, mesh.ranks(), offer.as_ref().map_err(Error::clone), |index| {
                let (folder, _) = taken.insert((take(path, &world)?, index));
                if !path.join(index::NAME).exists() {
                    folder.replace(folder::FIRST_SAVE, &[])?;
                }
                kept.iter().try_for_each(|(label, _)| keep::set_aside(folder, path, label))?;
                let earlier =
                    folder::listing(path).into_iter().find(|name| folder::is_data_file(name));
                Ok((
                    folder.id,
                    earlier.and_then(|name| folder::mode(&path.join(name))).map(|m| m.mode()),
                ))
            })?;
        let tensors = offer?.tensors;
        let entries = share.into_iter().map(|at| Entry::new(&tensors[at])).collect();
        Ok((Self { team, world, path: path.to_owned(), id, mode, kept, taken }, entries))
    }

    /// Writes `entries` on this thread, one at a time, and commits.
    pub fn write(self, entries: Vec<Entry>) -> Result<()> {
        let written = self.writing(entries)();
        self.finish(written)
    }

    /// Copies `entries` to the host, and has another thread write them. A failure shows at the end.
    pub fn start(self, entries: Vec<Entry>) -> Saving {
        let spawn = |copies| {
            let thread =
                thread::Builder::new().name("shardwise-save".into()).spawn(self.writing(copies));
            thread.map(Some).map_err(|cause| Error::io(&self.path, cause))
        };
        let writer =
            Background(entries.into_iter().map(Entry::copied).try_collect().and_then(spawn));
        Saving { writer, job: self }
    }

    fn writing(&self, entries: Vec<Entry>) -> impl FnOnce() -> Written + use<> {
        let (path, mode) =
            (self.path.join(folder::data_file(self.id, self.team.index())), self.mode);
        move || data::write(&path, mode.map(Permissions::from_mode), entries)
    }

    fn finish(self, written: Written) -> Result<()> {
        let Self { team, world, path, kept, mut taken, .. } = self;
        let outcome = team.decide(written, |files| {
            taken.as_mut().map_or(Ok(()), |(folder, index)| commit(index, files, folder, &path))
        });
        if let Some((folder, _)) = taken {
            sweep(&folder, &path);
            if let (Ok(()), Some((label, count))) = (&outcome, &kept) {
                keep::prune(&path, label, *count, &world);
            }
        }
        // No rank returns before the leader has tidied up and unlocked.
        let tidied = team.lead(|| Ok(()));
        outcome.and(tidied)
    }
}

impl Saving {
    /// Whether every rank has ended its writing, so that [`wait`](Self::wait) will be quick. All ranks
    /// must call it, and they get the same answer.
    #[track_caller]
    pub fn is_written(&self) -> Result<bool> {
        let _call = Call::enter("Saving::is_written");
        self.job.team.all(self.writer.0.iter().flatten().all(JoinHandle::is_finished))
    }

    /// Waits for the files, and makes them the folder's checkpoint. All ranks must call it, and they all
    /// succeed or all get the same error.
    #[track_caller]
    pub fn wait(mut self) -> Result<()> {
        let _call = Call::enter("Saving::wait");
        self.job.finish(self.writer.join())
    }
}

impl Background {
    fn join(&mut self) -> Written {
        let Some(thread) = std::mem::replace(&mut self.0, Ok(None))? else { return Ok(None) };
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        if let Ok(Some(thread)) = std::mem::replace(&mut self.0, Ok(None)) {
            drop(thread.join());
        }
    }
}

impl fmt::Debug for Saving {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Saving(to {:?})", self.job.path)
    }
}

/// `files` are those of the ranks, in their order.
fn commit(
    index: &mut Index,
    files: Vec<Option<DataFile>>,
    folder: &Folder,
    path: &Path,
) -> Result<()> {
    for (position, facts) in files.into_iter().enumerate() {
        let (name, Some(facts)) = (folder::data_file(folder.id, position), facts) else { continue };
        if !path.join(&name).is_file() {
            let cause =
                format!("another rank wrote {name}, but not here; all must share the folder");
            return Err(Error::io(path, cause));
        }
        index.files.insert(name, facts);
    }
    folder.replace(index::NAME, index.to_text()?.as_bytes())
}

/// Locks a folder whose checkpoint may be replaced.
pub(super) fn take(path: &Path, world: &World) -> Result<Folder> {
    let folder = Folder::take(path, world)?.for_save()?;
    Index::check_replaceable(path)?;
    // What a killed save left may be why the disk is full.
    sweep(&folder, path);
    Ok(folder)
}

/// Deletes the data files that the index on the disk does not name, so it is safe at any moment.
fn sweep(folder: &Folder, path: &Path) {
    if let Ok(index) = Index::read(path) {
        let is_named = |name: &str| index.iter().any(|index| index.files.contains_key(name));
        folder.sweep(|name| folder::is_data_file(name) && !is_named(name));
        folder.sweep(|name| index.is_some() && name == folder::FIRST_SAVE);
    }
}
