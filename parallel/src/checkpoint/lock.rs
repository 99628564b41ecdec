//! Which job may write to a folder.
//!
//! The lock is a file within it. NFS does not lock a directory against other hosts, and where no
//! file can be locked either, the file's being there is the lock.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, Weak};

use rustix::fs::OFlags;
use rustix::io::Errno;
use rustix::process::{Pid, test_kill_process};
use shardwise_mesh::World;
use shardwise_mesh::seam::rank_of;
use shardwise_tensor::context::{self, Rank};

use crate::lock;

const NAME: &str = "shardwise.lock";

/// A rank that owns a folder for a whole run takes it again for each save.
static HELD: Mutex<Vec<Weak<Lock>>> = Mutex::new(Vec::new());

pub(super) struct Lock {
    path: PathBuf,
    file: Mutex<File>,
    /// Who took it. One thread may use several worlds of one, and a rank several threads.
    rank: Weak<Rank>,
    thread: u64,
    /// Whether a save is under way, whose files look like what a kill leaves.
    pub is_saving: AtomicBool,
}

impl Lock {
    pub fn take(folder: &Path, world: &World) -> io::Result<Arc<Self>> {
        let path = folder.join(NAME);
        let (rank, thread) = (Arc::downgrade(rank_of(world)), context::thread_id());
        let mut held = lock(&HELD);
        held.retain(|lock| lock.strong_count() > 0);
        let is_ours = |lock: &Arc<Self>| lock.rank.ptr_eq(&rank) || lock.thread == thread;
        let ours = || held.iter().filter_map(Weak::upgrade).filter(is_ours);
        if let Some(lock) = ours().find(|l| l.holds(&path)) {
            return Ok(lock);
        }
        if let Some(lost) = ours().find(|l| l.path == path) {
            // A folder that was deleted meanwhile holds nobody's work.
            if fs::read_dir(folder)?.next().is_some() {
                let cause = "another job has taken this folder since this one claimed it";
                return Err(io::Error::other(cause));
            }
            *lock(&lost.file) = Self::acquire(&path, File::try_lock)?;
            return Ok(lost);
        }
        let file = Mutex::new(Self::acquire(&path, File::try_lock)?);
        let taken = Arc::new(Self { path, file, rank, thread, is_saving: false.into() });
        held.push(Arc::downgrade(&taken));
        Ok(taken)
    }

    fn acquire(path: &Path, try_lock: fn(&File) -> Result<(), TryLockError>) -> io::Result<File> {
        let mut options = File::options();
        options.write(true).custom_flags((OFlags::NOFOLLOW | OFlags::NONBLOCK).bits() as i32);
        loop {
            let (mut file, is_new) = match options.clone().create_new(true).open(path) {
                Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => {
                    match options.open(path) {
                        Err(cause) if cause.kind() == io::ErrorKind::NotFound => continue,
                        Err(cause) => return Err(io::Error::other(format!("{NAME}: {cause}"))),
                        Ok(file) => (file, false),
                    }
                }
                created => (created?, true),
            };
            let busy = |advice: &str| {
                let owner = owner(path).map(|(pid, host)| format!(" (process {pid} on {host})"));
                let owner = owner.unwrap_or_default();
                Err(io::Error::other(format!("another job{owner} is using this folder; {advice}")))
            };
            match try_lock(&file) {
                Err(TryLockError::WouldBlock) => {
                    return busy("choose another, or wait for its end");
                }
                // Its last owner deleted it after it was opened here.
                Ok(()) if !is_at(&file, path) => continue,
                Err(_) if !is_new && has_ended(path) => {
                    fs::remove_file(path)?;
                    continue;
                }
                Err(_) if !is_new => return busy(&format!("if it has ended, delete {NAME} there")),
                _ => (),
            }
            // A full disk must not keep out the save that would clear it.
            let name = format!("{} {}\n", std::process::id(), this_host());
            let _ = file.set_len(0).and_then(|()| file.write_all(name.as_bytes()));
            let _ = file.sync_all();
            return Ok(file);
        }
    }

    /// Where locks don't reach across hosts, a job on another may have taken this one over.
    fn holds(&self, path: &Path) -> bool {
        is_at(&lock(&self.file), path)
            && owner(path).is_none_or(|owner| owner == (std::process::id(), this_host()))
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        if self.holds(&self.path) {
            let _ = fs::remove_file(&self.path);
        }
        // Closing is not enough while a process that was forked meanwhile has the file open too.
        let _ = lock(&self.file).unlock();
    }
}

fn is_at(file: &File, path: &Path) -> bool {
    let identity = |facts: fs::Metadata| (facts.dev(), facts.ino());
    file.metadata().map(identity).is_ok_and(|id| path.metadata().map(identity).ok() == Some(id))
}

fn this_host() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// The process and the host that a lock names.
fn owner(path: &Path) -> Option<(u32, String)> {
    let text = fs::read_to_string(path).ok()?;
    let (pid, host) = text.strip_suffix('\n')?.split_once(' ')?;
    Some((pid.parse().ok()?, host.to_owned()))
}

/// Only a process of this host can be known to have ended.
fn has_ended(path: &Path) -> bool {
    let local = owner(path).filter(|(_, host)| *host == this_host());
    let pid = local.and_then(|(pid, _)| Pid::from_raw(pid.try_into().ok()?));
    pid.is_some_and(|pid| test_kill_process(pid) == Err(Errno::SRCH))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn without_file_locks_only_an_ended_process_of_this_host_gives_way() {
        let folder = tempfile::tempdir().unwrap();
        let (path, host) = (folder.path().join(NAME), this_host());
        let acquire = || Lock::acquire(&path, |_| Err(TryLockError::Error(Errno::NOLCK.into())));
        let refusal = || acquire().unwrap_err().to_string();

        acquire().unwrap();
        assert!(refusal().contains(&format!("process {} on {host}", std::process::id())));
        fs::write(&path, format!("{} elsewhere\n", i32::MAX)).unwrap();
        assert!(refusal().contains("on elsewhere") && refusal().contains(NAME));

        fs::write(&path, format!("{} {host}\n", i32::MAX)).unwrap();
        acquire().unwrap();
        assert_eq!(owner(&path), Some((std::process::id(), host.clone())));
    }
}
