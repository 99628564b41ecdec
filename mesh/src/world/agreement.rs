//! What the members of a group take to be the same on all of them.

use shardwise_tensor::context::LABELS;

use super::group::Group;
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

/// A new number, which is the same on all members if all ask for each.
pub fn next_number(group: &Group) -> u64 {
    group.world().journal().count(fingerprint(group.membership().members.id()))
}
