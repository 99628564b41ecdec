//! Collectives on local pieces that carry gradients, for use within [`local_map`](crate::local_map).
//!
//! Each works along dim 0, takes lengths that may be known only at run time, and has its mirror
//! image as its backward.

use std::collections::HashSet;

use shardwise_mesh::seam::Exchange;
use shardwise_mesh::{Group, Handle, ReduceOp};
use shardwise_tensor::{Call, Result, Tensor, ensure};

use crate::local::in_step;
use crate::origin::{Origin, Owner};
use crate::{DTensor, Layout};

/// The sum of the members' pieces, on every member.
#[track_caller]
pub fn all_reduce(piece: &DTensor, group: &Group) -> Result<DTensor> {
    let _call = Call::enter("all_reduce");
    let sum = |group: &Group, x: &Tensor| group.all_reduce(x, ReduceOp::Sum);
    mirrored(piece, group, sum, sum).map(|sum| shared_in(group, sum))
}

/// The members' pieces one after another, on every member. Member `i` gives `counts[i]` rows.
#[track_caller]
pub fn all_gather(piece: &DTensor, group: &Group, counts: &[usize]) -> Result<DTensor> {
    let (_call, kept) = (Call::enter("all_gather"), counts.to_vec());
    mirrored(
        piece,
        group,
        |group, x| group.all_gather_uneven(x, counts),
        move |group, gradient| group.reduce_scatter_uneven(gradient, &kept, ReduceOp::Sum),
    )
    .map(|all| shared_in(group, all))
}

/// The sum of the members' pieces, of which member `i` gets the next `counts[i]` rows.
#[track_caller]
pub fn reduce_scatter(piece: &DTensor, group: &Group, counts: &[usize]) -> Result<DTensor> {
    let (_call, kept) = (Call::enter("reduce_scatter"), counts.to_vec());
    mirrored(
        piece,
        group,
        |group, x| group.reduce_scatter_uneven(x, counts, ReduceOp::Sum),
        move |group, gradient| group.all_gather_uneven(gradient, &kept),
    )
}

/// Sends the next `send[i]` rows to member `i`, and gives the `receive[i]` rows of each member.
/// [`exchange_counts`] finds `receive`.
#[track_caller]
pub fn all_to_all(
    piece: &DTensor,
    group: &Group,
    send: &[usize],
    receive: &[usize],
) -> Result<DTensor> {
    let (_call, back, forth) = (Call::enter("all_to_all"), receive.to_vec(), send.to_vec());
    mirrored(
        piece,
        group,
        |group, x| group.all_to_all_uneven(x, send, receive),
        move |group, gradient| group.all_to_all_uneven(gradient, &back, &forth),
    )
}

/// Divides `counts` evenly among the members, and gives what each has for this one. On the fake
/// backend every member is taken to have the same counts.
#[track_caller]
pub fn exchange_counts(group: &Group, counts: &[usize]) -> Result<Vec<usize>> {
    let (_call, members) = (Call::enter("exchange_counts"), group.size());
    ensure!(
        counts.len().is_multiple_of(members),
        "{} counts can't be divided among {members} members",
        counts.len()
    );
    Exchange::new(group.clone())?.all_to_all(counts)
}

fn shared_in(group: &Group, result: DTensor) -> DTensor {
    result.with_origin(Origin::owned_by(Owner::among(group.ranks())))
}

fn mirrored(
    piece: &DTensor,
    group: &Group,
    forward: impl FnOnce(&Group, &Tensor) -> Result<Handle>,
    backward: impl FnOnce(&Group, &Tensor) -> Result<Handle> + Send + 'static,
) -> Result<DTensor> {
    fn beside(input: &DTensor, handle: Handle) -> Result<DTensor> {
        let tensor = handle.wait()?;
        let layout = Layout::replicated(tensor.shape(), input.mesh());
        Ok(DTensor::new(tensor, layout))
    }
    piece.check_local()?;
    let (output, group) = (beside(piece, forward(group, piece.local_tensor())?)?, group.clone());
    Ok(in_step(piece, output, true, move |gradient, terms| {
        let (gradient, terms) = match terms {
            None => (gradient, None),
            Some(terms) => {
                ensure!(
                    !group.ranks().iter().any(|&rank| terms.is_in_another_slice(rank)),
                    "the result of a collective over {group} went into a tensor on a submesh, so the \
                     other slices' gradients may be copies or terms; make it on the whole mesh"
                );
                let members: HashSet<_> = group.ranks().iter().collect();
                let (gradient, terms) =
                    terms.before_sum(gradient, |rank| members.contains(&rank))?;
                (gradient, Some(terms))
            }
        };
        Ok((Some(beside(&gradient, backward(&group, gradient.local_tensor())?)?), terms))
    }))
}
