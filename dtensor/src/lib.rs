//! Distributed tensors: layouts, the planner, sharding rules, operators and autograd. This crate
//! knows no backend.
//!
//! | module | job |
//! |---|---|
//! | `layout` | which rank holds what, and placements as its front end |
//! | `origin` | what a tensor was computed from, which ranks compare |
//! | `plan` | the fewest bytes from one layout to another |
//! | `tensor`, `create`, `random`, `buffer` | [`DTensor`], and the ways to make one |
//! | `redistribute`, `pieces`, `local`, `replicas`, [`collective`] | between layouts and meshes, and to and from one rank |
//! | `stages`, `rows` | between the stages of a pipeline, and micro-batches that add up to their batch |
//! | `rule`, `strict` | which layouts an operator takes, and what it may move to get them |
//! | `ops` | the operators |
//! | `autograd`, `checkpoint` | their gradients, and recomputing what those need |
//! | `state`, `compile` | what lasts from step to step, and a step that is recorded and replayed |
//! | [`testing`] | tries an operator on all layouts against one device |
//! | [`seam`] | what the other crates build on |

mod autograd;
mod buffer;
mod checkpoint;
pub mod collective;
mod compile;
mod create;
mod layout;
mod local;
mod ops;
mod origin;
mod pieces;
mod plan;
mod random;
mod redistribute;
mod replicas;
mod rows;
mod rule;
pub mod seam;
mod stages;
mod state;
mod strict;
mod tensor;
pub mod testing;

use std::sync::{Mutex, MutexGuard, PoisonError};

use autograd::{Backward, Saved};
pub use autograd::{is_grad_enabled, no_grad};
pub use buffer::Buffer;
pub use checkpoint::checkpoint;
pub use compile::{Compiled, compile};
pub use create::distribute_tensor;
pub use layout::{Layout, Placement, Placements, Shard};
pub use local::{Piece, local_map};
pub use ops::{CrossEntropy, Dims, Extent, Keep, LossReduction, LossTerms, Mask, Operand};
pub use plan::Redistribution;
pub use random::Generator;
pub use redistribute::{Redistribute, Redistributing};
pub use rule::{Operands, Rule};
pub use strict::strict;
pub use tensor::DTensor;

/// Nothing that is locked here can be left half changed by a panic.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
