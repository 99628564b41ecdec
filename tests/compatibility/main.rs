//! Programs written against the released API, with nothing but `shardwise` and the standard library.
//!
//! Later changes may add programs here. If one stops compiling or passing, the change breaks users'
//! programs too, and it is the change that must be mended. Only a break that has its upgrade step
//! in `CHANGELOG.md` edits a program.

mod encoder;
mod extensions;
mod modules;
mod plan;
mod searches;
mod steps;
mod support;
mod tensors;
mod training;
