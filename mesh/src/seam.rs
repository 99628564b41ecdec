//! What the other Shardwise crates build on, and what a backend is written against. Users see none
//! of it, and it may change freely.

pub use crate::backend::{Checks, Job, Settings, Transfer, Transport, reduce};
pub use crate::board::{Board, Link, Seat, Ticket};
pub use crate::collective::{Pattern, Signature, Split};
pub use crate::device_mesh::{group_over, root, seen_from};
pub use crate::launch::run_each_on;
pub use crate::world::{check_owner, check_same_world, is_recording, note_operator, rank_of};
