//! What the members of a group take to be the same on all of them.

use std::hash::Hash;

use shardwise_tensor::Error;
use shardwise_tensor::context::LABELS;

use super::group::Group;
use super::rank::World;
use crate::members::fingerprint;

/// Notes that this member has the `what`, such as "values", with this fingerprint, and takes the others
/// to have them too. Gives a number that is the same for the others' claims about the same thing.
pub fn note_claim(group: &Group, what: &'static str, values: u64) -> u64 {
    group.world().journal().claim(
        group.membership().members.id(),
        what,
        LABELS.get().subject,
        values,
    )
}

/// Notes that the host has read the tensor `identity`, which was computed from `values`. The members'
/// notes are compared when the job ends.
pub fn note_read(group: &Group, identity: u64, values: u64) {
    group.world().journal().read(group.membership().members.id(), identity, values);
}

/// Notes that a `parameter` was updated from `values`. The members' last notes are compared when the
/// job ends.
pub fn note_update(group: &Group, parameter: u64, values: u64) {
    group.world().journal().update(group.membership().members.id(), parameter, values);
}

/// Notes an error that came of this rank's own piece, for the report if the ranks then drift apart.
/// If it happened on no mesh, it also counts for [`take_own_errors`].
pub fn note_error(group: &Group, error: &Error) {
    let journal = group.world().journal();
    journal.error(group.membership().members.id(), error);
    if group.size() == 1 {
        journal.add_own_error();
    }
}

/// How many errors have come of pieces on this rank's own mesh since it was last asked.
pub fn take_own_errors(world: &World) -> u64 {
    world.journal().take_own_errors()
}

/// How often this rank has asked for `key`.
pub fn count(world: &World, key: impl Hash) -> u64 {
    world.journal().count(fingerprint(key))
}

/// [`count`] for a key that is the group's own.
pub fn count_in(group: &Group, key: impl Hash) -> u64 {
    count(group.world(), (group.membership().members.id(), key))
}
