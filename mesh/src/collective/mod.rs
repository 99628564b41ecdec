//! What each collective means, and one member's call of one.

mod kind;
mod signature;

pub use kind::{Collective, ReduceOp, reduce, wire_dtype};
pub(crate) use signature::{Pattern, Shape, Signature, Split, Whole, rows};
