//! Why a wait cannot end, in words.

use std::collections::{BTreeSet, HashMap, VecDeque};

use itertools::Itertools;
use shardwise_tensor::ErrorKind;

use super::channel::Round;
use super::{Board, Fate, Fault, Notice, Roll, Stall};
use crate::collective::{Signature, describe_calls};
use crate::group::{Members, name_ranks};
use crate::lock;

/// A timeout shows the last calls of at most this many ranks.
const MAX_RANKS_SHOWN: usize = 16;

impl Board {
    /// Why `round` will never complete, if the job was halted or a member that it lacks is gone.
    pub(super) fn hopeless(&self, roll: &Roll, round: &Round) -> Option<Fault> {
        if let Some(fault) = self.halted.get() {
            return Some(fault.clone());
        }
        let gone = round.absent().filter_map(|rank| Some((rank, roll.gone.get(&rank)?)));
        // A failure explains more than the early return that it may have caused.
        let (rank, fate) = gone.min_by_key(|(_, fate)| fate.fault().is_none())?;
        let report = match fate {
            Fate::Failed(fault) | Fate::Silent(fault) => return Some(fault.clone()),
            Fate::Returned => {
                let hint = self.channel(&round.members).agreement.hint();
                left_early(rank, &round.place(), &round.calls().collect_vec()) + &hint
            }
            Fate::Regrouping => {
                let faults =
                    roll.gone.iter().filter_map(|(rank, fate)| Some((rank, fate.fault()?)));
                if let Some((_, fault)) = faults.min_by_key(|(rank, _)| *rank) {
                    return Some(fault.clone());
                }
                format!("rank {rank} left {} to regroup with the survivors", round.place())
            }
        };
        Some(Fault::new(ErrorKind::PeerFailed, report))
    }

    /// The notice that fails a cycle of waits through `rank`, if there is one.
    ///
    /// Stalls may be stale and still prove it: each says that its rank had not made the call that
    /// the one before it waits for, and could not until its own wait ended.
    pub(super) fn deadlock(&self, roll: &Roll, rank: usize) -> Option<Notice> {
        let stalls = stalled_cycle(&roll.stalls, rank)?;
        let waits = stalls.iter().map(|&(rank, s)| (rank, &s.members, s.number, &*s.call));
        Some(Notice::Failed {
            fault: Fault::new(ErrorKind::Mismatch, describe_cycle(&waits.collect_vec())),
            rounds: stalls.iter().map(|(_, stall)| (stall.members.clone(), stall.number)).collect(),
        })
    }

    /// The report on a round that missed its deadline, and the ranks that are to blame: those it
    /// lacks, or if they are waiting too, those that they wait for.
    pub(super) fn diagnose_timeout(&self, roll: &Roll, round: &Round) -> (Fault, Vec<usize>) {
        let absent = round.absent().collect_vec();
        let (mut involved, mut culprits) = (BTreeSet::new(), Vec::new());
        let mut suspects = absent.clone();
        while let Some(rank) = suspects.pop() {
            match (involved.insert(rank), roll.stalls.get(&rank)) {
                (false, _) => {}
                (true, None) => culprits.push(rank),
                (true, Some(stall)) => {
                    let channel = self.channel(&stall.members);
                    suspects.extend(stall.members.ranks.iter().filter(|&&peer| {
                        let known = roll.stalls.get(&peer).map(|s| s.posted(&stall.members));
                        known.or(channel.posted_by(peer)) < Some(stall.number)
                    }));
                }
            }
        }
        culprits.sort_unstable();

        let (timeout, late, place) = (self.timeout, name_ranks(&absent), round.place());
        let mut report = format!("timed out after {timeout:?}: {late} never arrived at {place}");
        if !culprits.is_empty() && culprits.iter().ne(absent.iter().sorted()) {
            report += &format!(", held up by {}", name_ranks(&culprits));
        }
        let ranks = culprits.iter().chain(&involved).chain(&*round.members.ranks).copied();
        report += &self.last_calls(roll, &ranks.unique().collect_vec());
        report += &self.channel(&round.members).agreement.hint();
        report += "\n  if a rank is only slow, raise SHARDWISE_TIMEOUT (in seconds)";
        (Fault::new(ErrorKind::Timeout, report), culprits)
    }

    /// The last calls that this board has seen of the first few of `ranks`.
    pub(super) fn last_calls(&self, roll: &Roll, ranks: &[usize]) -> String {
        let mut text = String::new();
        for &rank in ranks.iter().take(MAX_RANKS_SHOWN).sorted() {
            let history = lock(&self.desks[rank].history);
            let state = if roll.stalls.contains_key(&rank) { " is waiting" } else { "" };
            text += &match (history.is_empty(), state) {
                (true, "") => format!("\n  rank {rank}: no calls seen"),
                (_, "") => format!("\n  rank {rank}, last calls:"),
                _ => format!("\n  rank {rank}{state}, last calls:"),
            };
            for (number, call) in &*history {
                text += &format!("\n    {} #{number}: {call}", call.group);
            }
        }
        if ranks.len() > MAX_RANKS_SHOWN {
            text += &format!("\n  and {} other ranks", ranks.len() - MAX_RANKS_SHOWN);
        }
        text
    }
}

impl Fate {
    pub(super) fn fault(&self) -> Option<&Fault> {
        match self {
            Self::Failed(fault) | Self::Silent(fault) => Some(fault),
            Self::Returned | Self::Regrouping => None,
        }
    }
}

impl Stall {
    fn posted(&self, members: &Members) -> u64 {
        self.posted.iter().find(|(group, _)| group == members).map_or(0, |(_, count)| *count)
    }
}

/// The stalls in a cycle through `rank`, if there is one.
pub(super) fn stalled_cycle(
    stalls: &HashMap<usize, Stall>,
    rank: usize,
) -> Option<Vec<(usize, &Stall)>> {
    let cycle = find_cycle(rank, |rank| {
        let Some(Stall { members, number, .. }) = stalls.get(&rank) else { return vec![] };
        let owes = |peer: &usize| stalls.get(peer).is_some_and(|s| s.posted(members) < *number);
        members.ranks.iter().copied().filter(owes).collect()
    })?;
    Some(cycle.into_iter().map(|rank| (rank, &stalls[&rank])).collect())
}

/// The report on a rank that ended without making the call that others made.
pub(crate) fn left_early(rank: usize, place: &str, calls: &[(usize, &Signature)]) -> String {
    format!("rank {rank} returned without joining {place}{}", describe_calls(calls))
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

/// The report on ranks of which each waits, in the given collective, for the next.
pub(crate) fn describe_cycle(waits: &[(usize, &Members, u64, &Signature)]) -> String {
    let mut text = String::from("ranks wait for each other in a cycle");
    for (&(rank, members, number, call), (next, ..)) in waits.iter().circular_tuple_windows() {
        let place = members.place(number, &call.group);
        text += &format!("\n  rank {rank} waits for rank {next} in {place}: {call}");
    }
    text
}
