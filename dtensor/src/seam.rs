//! What parameters, data parallelism, experts and models build on. Users see none of it, and it may
//! change freely.

pub use crate::autograd::{Backward, Gradient, Saved, Sink, after_backward, from_source};
pub use crate::autograd::{abandon_gradients, on_stage, stand_in};
pub use crate::checkpoint::recomputed;
pub use crate::compile::Replayer;
pub use crate::create::read_pieces;
pub use crate::ops::{KvCache, grouped_matmul, low_rank_linear, swiglu};
pub use crate::origin::Origin;
pub use crate::random::{draw, own_streams, with_own_streams};
pub use crate::replicas::{
    as_rows, compare_replicas, computed, mending_replicas, named, note_updated, origin_of,
    with_claim,
};
pub use crate::rows::Survey;
pub use crate::stages::{Courier, Message, Turn, as_term_on, to_stage};
pub use crate::state::{Change, Number, State, at_start, changes, on_host, spoil_recording, uses};
