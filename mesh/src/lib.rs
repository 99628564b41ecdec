//! Ranks, collectives and device meshes. This crate knows no placements.
//!
//! | module | job |
//! |---|---|
//! | `launch`, `abort` | start a job's ranks, and stop them |
//! | `launcher` | recognises torchrun, mpirun and srun |
//! | `meeting` | how GPU ranks in separate processes find each other |
//! | `world` | one rank's view of the job |
//! | `device_mesh` | ranks arranged along named axes |
//! | `group`, `collective` | the collectives: validation, signatures, handles |
//! | `board` | where calls meet: sequence numbers, mismatches, dead ranks, deadlocks, deadlines |
//! | `stopwatch` | the clock of those deadlines |
//! | `backend` | what moves and reduces the buffers |
//! | `record` | what a rank did and why: counts, tables, traces |
//! | `verify` | checks a program's schedule without running its ranks together |
//! | [`seam`] | what the other crates, and backends under test, build on |

mod abort;
mod backend;
mod board;
mod collective;
mod device_mesh;
mod group;
mod launch;
mod launcher;
#[cfg(feature = "cuda")]
mod meeting;
mod record;
pub mod seam;
mod stopwatch;
mod verify;
mod world;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use abort::Abort;
pub use backend::{Backend, DeviceKind};
pub use collective::{Collective, Handle, ReduceOp};
pub use device_mesh::{DeviceMesh, MAX_AXES, MAX_RANKS, MeshShape};
pub use group::Group;
pub use launch::{Launch, launch};
pub use launcher::{Launcher, LauncherKind};
pub use record::{CollectiveEvent, Event, Log, OperatorEvent};
pub use verify::{Verify, verify};
pub use world::{FakeWorld, World};

/// Locks `mutex` even if a rank panicked with it: no update in this crate is left half done, and
/// the other ranks need the state to learn of the panic.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
