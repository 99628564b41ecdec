//! What the other Shardwise crates build on. Users see none of it, and it may change freely.

pub use crate::collective::{reduce, wire_dtype};
pub use crate::device_mesh::{Stage, group_over, root, seen_from, slices, stage_mesh, stage_of};
pub use crate::hardware::{Rates, Spread};
pub use crate::members::fingerprint;
pub use crate::timeline::{Tally, Timeline};
pub use crate::world::{
    Exchange, check_owner, check_same_world, count, count_in, is_recording, note_claim, note_error,
    note_operator, note_read, note_update, rank_of, take_own_errors,
};
