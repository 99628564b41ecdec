//! What the other Shardwise crates build on. Users see none of it, and it may change freely.

pub use crate::collective::reduce;
pub use crate::device_mesh::{group_over, root, seen_from};
pub use crate::world::{
    Exchange, check_owner, check_same_world, is_recording, note_operator, rank_of,
};
