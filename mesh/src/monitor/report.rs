//! The words for calls that disagree, are missing, or wait for each other.

use std::collections::{HashMap, VecDeque};

use itertools::Itertools;

use crate::collective::Signature;
use crate::members::{Members, name_ranks};

/// A report lists at most this many different calls.
const MAX_LINES: usize = 12;

/// The report on calls that do not fit, each given with its rank.
pub(super) fn mismatch(place: &str, calls: &[(usize, &Signature)]) -> String {
    let mut wholes = calls.iter().filter_map(|(_, call)| call.whole.as_ref());
    let cut_differently =
        wholes.clone().map(|whole| &whole.shape).all_equal() && !wholes.all_equal();
    let cuts =
        if cut_differently { "\n  they redistribute from or to different layouts" } else { "" };
    format!("ranks disagree on {place}{}{cuts}", lines(calls))
}

/// The report on a rank that ended without making the call that others made.
pub(super) fn left_early(rank: usize, place: &str, calls: &[(usize, &Signature)]) -> String {
    format!("rank {rank} returned without joining {place}{}", lines(calls))
}

/// The report on ranks of which each waits, in the given collective, for the next.
pub(crate) fn cycle(waits: &[(usize, &Members, u64, &Signature)]) -> String {
    let mut text = String::from("ranks wait for each other in a cycle");
    for (&(rank, members, number, call), (next, ..)) in waits.iter().circular_tuple_windows() {
        let place = members.place(number, &call.group);
        text += &format!("\n  rank {rank} waits for rank {next} in {place}: {call}");
    }
    text
}

/// The shortest cycle through `start`, from its lowest rank, given whom each rank waits for.
pub(crate) fn find_cycle(
    start: usize,
    awaited: impl Fn(usize) -> Vec<usize>,
) -> Option<Vec<usize>> {
    let mut reached_from = HashMap::new();
    let mut queue = VecDeque::from([start]);
    while let Some(rank) = queue.pop_front() {
        for next in awaited(rank) {
            if next == start {
                let back = std::iter::successors(Some(rank), |at| reached_from.get(at).copied());
                let mut cycle = back.collect_vec();
                cycle.reverse();
                let lowest = cycle.iter().position_min()?;
                cycle.rotate_left(lowest);
                return Some(cycle);
            }
            reached_from.entry(next).or_insert_with(|| {
                queue.push_back(next);
                rank
            });
        }
    }
    None
}

/// A line for each different call, in columns, each beginning with a newline.
fn lines(calls: &[(usize, &Signature)]) -> String {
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
