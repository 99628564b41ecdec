//! Programs written against the released API, with nothing but `shardwise` and the standard library.
//!
//! Later changes may add programs here, but never edit these: if one stops compiling or passing,
//! the change breaks users' programs too, and it is the change that must be mended.

mod encoder;
mod extensions;
mod plan;
mod support;
mod training;
