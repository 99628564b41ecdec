//! The words for calls that disagree, are missing, or wait for each other.

use std::cmp::Reverse;
use std::collections::{HashMap, VecDeque};

use itertools::Itertools;

use crate::claims::drift;
use crate::collective::Signature;
use crate::members::{Members, name_ranks};

/// A report lists at most this many different calls.
const MAX_LINES: usize = 12;

/// The report on calls that do not fit, each given with its rank.
pub(super) fn mismatch(place: &str, calls: &[(usize, &Signature)]) -> String {
    let wholes = || calls.iter().filter_map(|(_, call)| call.whole.as_ref());
    let mut report = format!("ranks disagree on {place}{}", lines(calls));
    if wholes().map(|whole| &whole.shape).all_equal() {
        if !wholes().map(|whole| whole.cuts).all_equal() {
            report += "\n  they redistribute from or to different layouts";
        } else if let Some(why) = odd_origins(calls) {
            report += &format!("\n  {why}");
        }
    }
    if !calls.iter().map(|(_, call)| call.narrow).all_equal() {
        report += "\n  only some of them have a narrow wire";
    }
    report
}

/// Names the fewest ranks whose tensor has one origin, and says how it differs from that of most.
fn odd_origins(calls: &[(usize, &Signature)]) -> Option<String> {
    let origins = calls.iter().filter_map(|call| Some((call.1.whole.as_ref()?.origin, *call)));
    let camps = origins.into_group_map().into_values();
    let camps = camps.sorted_by_key(|camp| (Reverse(camp.len()), camp[0].0)).collect_vec();
    let [most, .., few] = &camps[..] else { return None };
    let who = name_ranks(&few.iter().map(|(rank, _)| *rank).collect_vec());
    Some(drift(&who, &few[0].1.claims(), most[0].0, &most[0].1.claims()))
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
