//! When the calls of a group's members make one collective.
//!
//! They must have the same [`Terms`], and each must expect what the others send it. [`fit`] tests
//! that on the calls themselves, and [`Digest`] on a sum of hashes, of one size for any group.

use serde::{Deserialize, Serialize};

use crate::collective::{Collective, Pattern, Signature, Whole};
use crate::members::fingerprint;

/// What every member's call must have in common. A field that is added here is checked on every
/// backend, and adds no byte to any message.
#[derive(PartialEq, Hash)]
struct Terms<'a> {
    kind: Collective,
    /// The arguments, unless each member has its own.
    pattern: Option<&'a Pattern>,
    /// The dims in which the inputs are alike.
    shape: Option<&'a [usize]>,
    dtype: shardwise_tensor::DType,
    meta: bool,
    narrow: bool,
    subject: Option<&'a str>,
    whole: Option<&'a Whole>,
}

fn terms(call: &Signature) -> Terms<'_> {
    let (pattern, row) = (&call.pattern, call.shape.get(1..));
    let (kind, pattern, shape) = match pattern {
        Pattern::Send | Pattern::Recv => (Collective::Send, None, None),
        Pattern::Permute { .. } => (pattern.kind(), None, None),
        Pattern::AllToAll { .. } => (pattern.kind(), None, row),
        Pattern::AllGather(_) | Pattern::Gather { .. } => (pattern.kind(), Some(pattern), row),
        _ => (pattern.kind(), Some(pattern), Some(&call.shape[..])),
    };
    let (subject, whole) = (call.subject.as_deref(), call.whole.as_ref());
    let &Signature { dtype, meta, narrow, .. } = call;
    Terms { kind, pattern, shape, dtype, meta, narrow, subject, whole }
}

/// What passes between two members, where the terms leave that open.
#[derive(PartialEq, Hash)]
enum Payload<'a> {
    Rows(usize),
    Tensor(&'a [usize]),
}

/// The members with which `call` has a [`Payload`], each once.
fn partners(call: &Signature, members: usize) -> impl Iterator<Item = usize> {
    let (all, named) = match call.pattern {
        Pattern::AllToAll { .. } | Pattern::Send | Pattern::Recv => (0..members, [None; 2]),
        Pattern::Permute { to, from } => (0..0, [to, from.filter(|_| from != to)]),
        _ => (0..0, [None; 2]),
    };
    all.chain(named.into_iter().flatten())
}

fn sent(call: &Signature, member: usize) -> Option<Payload<'_>> {
    match &call.pattern {
        Pattern::AllToAll { send, .. } => Some(Payload::Rows(send.count(member))),
        Pattern::Permute { to, .. } if *to == Some(member) => Some(Payload::Tensor(&call.shape)),
        Pattern::Send if member == 1 => Some(Payload::Tensor(&call.shape)),
        _ => None,
    }
}

fn expected(call: &Signature, member: usize) -> Option<Payload<'_>> {
    match &call.pattern {
        Pattern::AllToAll { receive, .. } => Some(Payload::Rows(receive.count(member))),
        Pattern::Permute { from, .. } if *from == Some(member) => {
            Some(Payload::Tensor(&call.result))
        }
        Pattern::Recv if member == 0 => Some(Payload::Tensor(&call.result)),
        _ => None,
    }
}

/// Whether the calls of some or all of a group's `members` agree. They come by ascending position.
pub(super) fn fit(calls: &[(usize, &Signature)], members: usize) -> bool {
    let call_of = |member: usize| match calls.len() == members {
        true => Some(calls[member].1),
        false => calls.binary_search_by_key(&member, |call| call.0).ok().map(|at| calls[at].1),
    };
    let first = terms(calls[0].1);
    calls[1..].iter().all(|(_, call)| terms(call) == first)
        && calls.iter().all(|&(me, mine)| {
            partners(mine, members).all(|peer| {
                call_of(peer).is_none_or(|theirs| {
                    sent(mine, peer) == expected(theirs, me)
                        && expected(mine, peer) == sent(theirs, me)
                })
            })
        })
}

/// A summary of the calls of some members, to which those of others can be added in any order.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Digest {
    /// The hash of their terms, if they have the same.
    terms: Option<u64>,
    /// The hash of their call site, if they have the same.
    site: Option<u64>,
    /// The hashes of what they send, less those of what they expect.
    balance: u64,
}

impl Digest {
    /// The digest of the call of member `me`.
    pub fn of(call: &Signature, me: usize, members: usize) -> Self {
        let hash = |from, to, payload: Option<Payload>| {
            payload.map_or(0, |payload| fingerprint((from, to, payload)))
        };
        let balance = partners(call, members).fold(0u64, |sum, peer| {
            sum.wrapping_add(hash(me, peer, sent(call, peer))).wrapping_sub(hash(
                peer,
                me,
                expected(call, peer),
            ))
        });
        Self { terms: Some(fingerprint(terms(call))), site: Some(fingerprint(&call.site)), balance }
    }

    pub fn add(self, other: Self) -> Self {
        Self {
            terms: self.terms.filter(|_| self.terms == other.terms),
            site: self.site.filter(|_| self.site == other.site),
            balance: self.balance.wrapping_add(other.balance),
        }
    }

    /// Whether the calls [`fit`], once every member's has been added.
    pub fn fits(self) -> bool {
        self.terms.is_some() && self.balance == 0
    }

    pub fn has_one_site(self) -> bool {
        self.site.is_some()
    }
}
