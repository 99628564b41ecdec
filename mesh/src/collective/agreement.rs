//! Whether the members' calls make one collective, and the report when they don't.

use std::sync::OnceLock;

use itertools::Itertools;

use super::{Pattern, Signature, Site, Split};
use crate::group::{Members, name_ranks};

/// A report lists at most this many different calls.
const MAX_LINES: usize = 12;

/// Compares the successive calls of one group.
#[derive(Default)]
pub(crate) struct Agreement {
    /// The first collective that members issued from different lines. That is legal, but after a
    /// skipped call it is where the trouble began.
    parted: OnceLock<(u64, [(usize, Site); 2])>,
}

impl Agreement {
    /// Checks collective `number`, given the calls of some or all members, by ascending position.
    pub(crate) fn check(
        &self,
        members: &Members,
        number: u64,
        calls: &[(usize, &Signature)],
    ) -> Result<(), String> {
        let (ranks, first) = (&members.ranks, calls[0]);
        if !calls.iter().all(|&(member, call)| fits(calls, member, call)) {
            let calls = calls.iter().map(|&(member, call)| (ranks[member], call)).collect_vec();
            let place = members.place(number, &first.1.group);
            let mut wholes = calls.iter().filter_map(|(_, call)| call.whole.as_ref());
            let cut_differently =
                wholes.clone().map(|whole| &whole.shape).all_equal() && !wholes.all_equal();
            return Err(format!(
                "ranks disagree on {place}{}{}{}",
                describe_calls(&calls),
                if cut_differently {
                    "\n  they redistribute from or to different layouts"
                } else {
                    ""
                },
                self.hint()
            ));
        }
        if !members.point_to_point
            && self.parted.get().is_none()
            && let Some(&other) = calls.iter().find(|(_, call)| call.site != first.1.site)
        {
            let sites = [first, other].map(|(member, call)| (ranks[member], call.site.clone()));
            self.parted.get_or_init(|| (number, sites));
        }
        Ok(())
    }

    /// A last line for a report, if call sites have differed.
    pub(crate) fn hint(&self) -> String {
        self.parted.get().map_or_else(String::new, |(number, [(a, here), (b, there)])| {
            format!(
                "\n  their call sites first differed at collective {number}: \
                 rank {a} at {here}, rank {b} at {there}"
            )
        })
    }
}

/// Whether the call of member `me` fits the first member's, and those of its peers.
fn fits(calls: &[(usize, &Signature)], me: usize, call: &Signature) -> bool {
    let first = calls[0].1;
    let same_rows = || call.shape.get(1..) == first.shape.get(1..);
    let alike = (call.dtype, call.meta) == (first.dtype, first.meta)
        && (&call.subject, &call.whole) == (&first.subject, &first.whole);
    alike
        && match (&first.pattern, &call.pattern) {
            (Pattern::Send, Pattern::Recv) => call.result == first.shape,
            (Pattern::AllToAll { .. }, Pattern::AllToAll { send, .. }) => {
                same_rows() && calls.iter().all(|&(to, peer)| expects(peer, me, send, to))
            }
            (Pattern::Permute { .. }, &Pattern::Permute { to, from }) => {
                let call_of = |peer: usize| {
                    calls.binary_search_by_key(&peer, |call| call.0).ok().map(|at| calls[at].1)
                };
                let receives = |peer: &Signature| {
                    matches!(peer.pattern, Pattern::Permute { from, .. } if from == Some(me))
                        && peer.result == call.shape
                };
                let sends = |peer: &Signature| match peer.pattern {
                    Pattern::Permute { to, .. } => to == Some(me),
                    _ => false,
                };
                to.and_then(call_of).is_none_or(receives)
                    && from.and_then(call_of).is_none_or(sends)
            }
            (Pattern::AllGather(_) | Pattern::Gather { .. }, _) => {
                call.pattern == first.pattern && same_rows()
            }
            _ => call.pattern == first.pattern && call.shape == first.shape,
        }
}

/// Whether member `to` expects as many rows from member `from` as that one sends it.
fn expects(call: &Signature, from: usize, send: &Split, to: usize) -> bool {
    let Pattern::AllToAll { receive, .. } = &call.pattern else { return false };
    receive.count(from) == send.count(to)
}

/// A line for each different call, in columns, each beginning with a newline.
pub(crate) fn describe_calls(calls: &[(usize, &Signature)]) -> String {
    let texts = calls.iter().map(|&(rank, call)| {
        ([call.pattern.to_string(), call.operand(), call.site.to_string()], rank)
    });
    let lines = (texts.into_group_map().into_iter())
        .sorted_by_key(|(_, ranks)| ranks[0])
        .map(|([pattern, operand, site], ranks)| [name_ranks(&ranks) + ":", pattern, operand, site])
        .collect_vec();
    let shown = &lines[..lines.len().min(MAX_LINES)];
    let [a, b, c] = [0, 1, 2].map(|at| shown.iter().map(|line| line[at].len()).max().unwrap_or(0));
    let mut text = String::new();
    for [ranks, pattern, operand, site] in shown {
        let gap = if c == 0 { "" } else { " " };
        text += &format!("\n  {ranks:a$} {pattern:b$}{gap}{operand:c$} at {site}");
    }
    if lines.len() > shown.len() {
        text += &format!("\n  and {} other calls", lines.len() - shown.len());
    }
    text
}
