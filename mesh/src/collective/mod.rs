//! What each collective means, and one member's call of one.

mod kind;
mod signature;

pub use kind::{Collective, ReduceOp, reduce};
pub(crate) use signature::{Pattern, Shape, Signature, Site, Split, Whole, rows};
