//! What the other crates ask of a world, as functions, so that users do not see it among its methods.

use std::sync::Arc;

use shardwise_tensor::Result;
use shardwise_tensor::context::Rank;

use super::rank::{World, foreign};

/// What the threads of this world's rank share.
#[inline]
pub fn rank_of(world: &World) -> &Arc<Rank> {
    world.state()
}

/// Refuses the world of one launched rank on a thread of another.
#[inline]
pub fn check_owner(world: &World) -> Result<()> {
    world.check_owner()
}

/// Refuses two worlds whose tensors may not meet.
pub fn check_same_world(first: &World, second: &World) -> Result<()> {
    check_owner(first)?;
    if first.is_same(second) { Ok(()) } else { Err(foreign(second.rank(), first.rank())) }
}

/// Whether a [`World::record`] is under way.
#[inline]
pub fn is_recording(world: &World) -> bool {
    world.recorder().is_on()
}

/// Adds an operator that has just run to the recordings under way.
pub fn note_operator(
    world: &World,
    name: &'static str,
    inputs: Vec<String>,
    output: String,
    flops: u128,
) {
    world.recorder().operator(name, inputs, output, flops);
}
