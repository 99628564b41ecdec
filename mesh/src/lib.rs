//! Ranks, collectives and device meshes. This crate knows no placements.
//!
//! Each part uses only those above it.
//!
//! | module | job |
//! |---|---|
//! | `sync` | locks and threads |
//! | `stopwatch` | the clock of deadlines |
//! | `fault` | the form in which an error travels between ranks |
//! | `members` | lists of ranks |
//! | `claims` | what a rank takes to be the same on others |
//! | `collective` | what each collective means, and the signature of a call |
//! | `launcher` | recognises torchrun, mpirun and srun |
//! | `monitor` | the checks: sequence numbers, mismatches, dead ranks, deadlocks, deadlines |
//! | `abort` | stops a job from outside |
//! | `rendezvous` | how GPU ranks in separate processes find and admit each other |
//! | `hardware`, `timeline` | a cluster's rates, and the time that a fake rank's work would take there |
//! | `backend` | what moves and reduces buffers: threads, NCCL, MPI, or a fake |
//! | `record` | what a rank did and why: counts and tables |
//! | `world` | one rank's view of the job, its groups, and their handles |
//! | `trace` | recordings as Chrome traces |
//! | `device_mesh` | ranks arranged along named axes |
//! | `verify` | checks a program's schedule without running its ranks together |
//! | `launch` | joins a job, and runs its ranks |
//! | [`seam`] | what the other crates build on |

mod abort;
mod backend;
mod claims;
mod collective;
mod device_mesh;
mod fault;
mod hardware;
mod launch;
mod launcher;
mod members;
mod monitor;
mod record;
#[cfg(feature = "cuda")]
mod rendezvous;
pub mod seam;
mod stopwatch;
mod sync;
#[cfg(all(test, feature = "cuda"))]
mod tests;
mod timeline;
mod trace;
mod verify;
mod world;

// The tests share a file with those outside the crate.
#[cfg(test)]
extern crate self as shardwise_mesh;

pub use abort::Abort;
pub use backend::{Backend, DeviceKind};
pub use collective::{Collective, ReduceOp};
pub use device_mesh::{DeviceMesh, MAX_AXES, MeshShape};
pub use hardware::Hardware;
pub use launch::{Launch, launch};
pub use launcher::{Launcher, LauncherKind};
pub use members::MAX_RANKS;
pub use record::{CollectiveEvent, Event, Log, OperatorEvent};
pub use verify::{Verify, verify};
pub use world::{FakeWorld, Group, Handle, World};
