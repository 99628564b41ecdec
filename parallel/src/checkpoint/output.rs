//! Owning a folder for the length of a run.

use std::fmt;
use std::path::{Path, PathBuf};

use shardwise_mesh::DeviceMesh;
use shardwise_mesh::seam::Exchange;
use shardwise_tensor::{Call, Error, Result};

use super::folder::{self, Folder};
use super::team;

/// A folder to which no other job may save or export until this is dropped.
///
/// A [`Save`](super::Save) alone keeps others out only while it writes, so two runs would replace
/// each other's checkpoints in turn. A folder that was made for this and is still empty goes again.
///
/// ```
/// # use shardwise_mesh::{DeviceMesh, launch};
/// # use shardwise_parallel::{OutputFolder, Save};
/// # let path = tempfile::tempdir().unwrap();
/// launch(2, |world| {
///     let mesh = DeviceMesh::new(&world, [("dp", 2)])?;
///     let folder = OutputFolder::claim(&mesh, &path)?;
///     (1..=3).try_for_each(|step| Save::new(&mesh).value("step", &step).write(&folder))
/// })?;
/// # Ok::<(), shardwise_tensor::Error>(())
/// ```
#[must_use = "other jobs may write to the folder once this is dropped"]
pub struct OutputFolder {
    team: Exchange,
    path: PathBuf,
    /// On the first rank.
    taken: Option<Folder>,
}

impl OutputFolder {
    /// Makes the folder if need be, and fails if another job has it. All ranks
    /// of `mesh` must call it, and save or export with the same mesh.
    #[track_caller]
    pub fn claim(mesh: &DeviceMesh, path: impl AsRef<Path>) -> Result<Self> {
        let _call = Call::enter("OutputFolder::claim");
        let (team, path, mut taken) = (team::of(mesh)?, path.as_ref().to_owned(), None);
        team.lead(|| Folder::take(&path, mesh.world()).map(|folder| taken = Some(folder)))?;
        Ok(Self { team, path, taken })
    }

    /// Claims a new folder: `path` if there is no such thing, or else `path-2`, `path-3` and so on.
    #[track_caller]
    pub fn fresh(mesh: &DeviceMesh, path: impl AsRef<Path>) -> Result<Self> {
        let (_call, path) = (Call::enter("OutputFolder::fresh"), path.as_ref());
        let (team, mut taken) = (team::of(mesh)?, None);
        let number = team.lead(|| {
            let number = folder::create_fresh(path).map_err(|cause| Error::io(path, cause))?;
            taken.insert(Folder::take(&folder::numbered(path, number), mesh.world())?).made = 1;
            Ok(number)
        })?;
        Ok(Self { team, path: folder::numbered(path, number), taken })
    }

    /// Fails if the disk has no room for `bytes` more, in files of up to `largest`. All ranks must
    /// call it.
    #[track_caller]
    pub fn check_room(&self, bytes: u64, largest: u64) -> Result<()> {
        let _call = Call::enter("OutputFolder::check_room");
        let check = |folder: &Folder| folder.check_room(bytes, largest);
        self.team.lead(|| self.taken.iter().try_for_each(check))
    }
}

impl AsRef<Path> for OutputFolder {
    fn as_ref(&self) -> &Path {
        &self.path
    }
}

impl Drop for OutputFolder {
    fn drop(&mut self) {
        self.taken.take().into_iter().for_each(Folder::remove_if_unused);
    }
}

impl fmt::Debug for OutputFolder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "OutputFolder({:?})", self.path)
    }
}
