//! Distributed tensors: layouts, the planner, sharding rules, operators and autograd. This crate
//! knows no backend.
//!
//! | module | job |
//! |---|---|
//! | `layout` | which rank holds what, and placements as its front end |
//! | `plan` | the fewest bytes from one layout to another |
//! | `tensor`, `create`, `random`, `buffer` | [`DTensor`], and the ways to make one |
//! | `redistribute`, `local`, [`collective`] | between layouts and meshes, and to and from one rank |
//! | `rule`, `strict` | which layouts an operator takes, and what it may move to get them |
//! | `ops` | the operators |
//! | `autograd` | their gradients |
//! | [`testing`] | tries an operator on all layouts against one device |

mod autograd;
mod buffer;
pub mod collective;
mod create;
mod layout;
mod local;
mod ops;
mod plan;
mod random;
mod redistribute;
mod rule;
mod scoped;
mod strict;
mod tensor;
pub mod testing;

// What parameters, data parallelism and experts are written against. None of it is a promise.
#[doc(hidden)]
pub use autograd::{Backward, Gradient, Saved, Sink, after_backward};
pub use autograd::{checkpoint, is_grad_enabled, no_grad};
pub use buffer::Buffer;
pub use create::distribute_tensor;
pub use layout::{Layout, Placement, Placements, Shard};
pub use local::{Piece, local_map};
pub use ops::{CrossEntropy, Dims, Extent, Keep, LossReduction, Mask, Operand};
pub use plan::Redistribution;
pub use random::Generator;
pub use redistribute::{Redistribute, Redistributing};
pub use rule::{Operands, Rule};
pub use strict::strict;
pub use tensor::DTensor;
