//! The checks of collectives, on every backend: mismatches, dead ranks, deadlocks and deadlines.
//!
//! Each process has one [`Monitor`], and each rank a [`Checker`], which posts the signature of each
//! collective in its group's [`Sequence`]. The nth calls of all members make a round, which gets one
//! verdict. The monitor also knows who has left and who is stalled, so a wait that cannot end fails
//! at once and says why. Monitors of different processes talk over a [`Link`].
//!
//! Each module uses only those above it.
//!
//! | module | job |
//! |---|---|
//! | `matching`, `report` | when calls agree, and the words when they don't |
//! | `sequence`, `membership` | a group's rounds, and one rank's place in them |
//! | `topology`, `message` | which processes talk, and what they say |
//! | `consensus` | one verdict for the members of a group that are processes |
//! | `peers` | news of the other processes, and parting from them |
//! | `state` | the monitor: who is where |
//! | `diagnose` | why a wait cannot end |
//! | `wait` | sleeping until a verdict, a death, a deadlock or the deadline |
//! | `checker` | one rank's calls, and the checks that it still owes |
//! | `watch` | what `wait` does, for work on a device and without sleeping |
//!
//! Lock order: the state, the map of sequences, one sequence, one history. The link is called with
//! none of them.

mod checker;
mod consensus;
mod diagnose;
mod matching;
mod membership;
mod message;
mod peers;
pub(crate) mod report;
mod sequence;
mod state;
mod topology;
mod wait;
#[cfg(feature = "cuda")]
mod watch;

pub(crate) use checker::{Check, Checker};
pub(crate) use membership::Membership;
pub(crate) use sequence::{Post, Round, Sequence};
pub(crate) use state::{Link, Monitor};
#[cfg(feature = "cuda")]
pub(crate) use topology::overlay;
