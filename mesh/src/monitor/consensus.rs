//! How the members of a group reach one verdict when each is a process of its own.
//!
//! They add up [`Digest`]s over a tree, which costs a member at most five small messages. Only if
//! the sum does not fit do the calls themselves travel, for the report.
//!
//! A member that has waited a while sends a probe along the same tree. That is how a rank that has
//! returned learns that it is missed. A stalled rank that is missed adds itself to the probe's
//! chain and passes it on to the round that it waits for. The longest chain wins, so one that goes
//! round a cycle comes back to a rank that is in it.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;

use itertools::Itertools;
use shardwise_tensor::ErrorKind;

use super::matching::Digest;
use super::membership::Posted;
use super::message::{Counts, GroupMessage, Message, Outbox, Waiter};
use super::sequence::Sequence;
use super::topology::{Neighbours, Tally, tree};
use crate::claims::{Journal, Site};
use crate::collective::Signature;
use crate::fault::Fault;
use crate::members::GroupId;

/// Probes are kept for this many of a group's latest rounds.
const PROBED_ROUNDS: u64 = 64;

/// One rank's part in the checks of all its groups.
#[derive(Default)]
pub(super) struct Consensus {
    groups: HashMap<GroupId, GroupState>,
    /// Calls whose digests have not left, each with the earlier calls that must pass first.
    held: VecDeque<(Posted, Digest, Vec<Posted>)>,
    /// Verdicts that have been reached, for the monitor to hand out.
    pub verdicts: Vec<(Posted, Result<(), Fault>)>,
}

/// Messages may come for a group that this rank has not used, and so knows only by its id.
#[derive(Default)]
struct GroupState {
    /// From its first call on.
    known: Option<(Arc<Sequence>, Neighbours)>,
    posted: u64,
    /// How many of those calls are no longer held.
    released: u64,
    rounds: BTreeMap<u64, OpenRound>,
    /// The round whose digests did not fit. No later one passes.
    disputed: Option<u64>,
    /// The longest chain for each round, and who sent it.
    probes: BTreeMap<(u64, Waiter), (Vec<usize>, Option<usize>)>,
    /// An id that came before the first call, and who sent it.
    early_id: Option<(Box<[u8]>, Option<usize>)>,
}

#[derive(Default)]
struct OpenRound {
    own: Option<Posted>,
    tally: Tally,
    /// The members' calls, in a dispute.
    calls: BTreeMap<usize, Arc<Signature>>,
}

impl Consensus {
    /// Takes this rank's next call. Its peers hear of it once the calls of `after` have passed.
    pub fn post(&mut self, call: Posted, digest: Digest, after: Vec<Posted>, outbox: &mut Outbox) {
        let (members, id) = (call.members(), call.members().id());
        let group = self.groups.entry(id).or_default();
        group.posted += 1;
        if group.known.is_none() {
            let neighbours = tree(call.index, members.ranks.len());
            let ranks = neighbours.into_iter().map(|member| members.ranks[member]).collect();
            group.known = Some((call.sequence().clone(), ranks));
            if let Some((bytes, from)) = group.early_id.take() {
                self.hear(id, from, GroupMessage::CommunicatorId(bytes), outbox);
            }
        }
        self.held.push_back((call, digest, after));
    }

    /// Sends the digests of the held calls that wait for nothing.
    pub fn release(&mut self, outbox: &mut Outbox) {
        while self.blocker().is_none()
            && let Some((call, digest, _)) = self.held.pop_front()
        {
            let (id, number) = (call.members().id(), call.round.number);
            let group = self.groups.entry(id).or_default();
            let open = group.rounds.entry(number).or_default();
            open.tally.own = Some(digest);
            (open.own, group.released) = (Some(call), number);
            self.verdicts.extend(group.advance(id, number, outbox));
            for waiter in [Waiter::Host, Waiter::Stream] {
                group.pass_on_probe(id, number, waiter, outbox);
            }
        }
    }

    /// The earlier call for which all held calls wait.
    pub fn blocker(&self) -> Option<&Posted> {
        self.held.front()?.2.iter().find(|call| !matches!(call.round.verdict(), Some(Ok(()))))
    }

    /// Takes in a message from a neighbour, or with no sender, from this rank itself.
    pub fn hear(
        &mut self,
        id: GroupId,
        from: Option<usize>,
        message: GroupMessage,
        outbox: &mut Outbox,
    ) {
        let group = self.groups.entry(id).or_default();
        match message {
            GroupMessage::Digest { number, digest } => {
                let tally = &mut group.rounds.entry(number).or_default().tally;
                from.into_iter().for_each(|from| tally.hear(from, digest));
                self.verdicts.extend(group.advance(id, number, outbox));
            }
            GroupMessage::Call { number, member, mut call, claims, divergence } => {
                Arc::make_mut(&mut call).journal = Some(Journal::with_latest(claims));
                let call = (member, call, divergence);
                self.verdicts.extend(group.collect(id, number, from, call, outbox));
            }
            GroupMessage::Probe { number, waiter, chain } => {
                let known = group.probes.get(&(number, waiter));
                if known.is_none_or(|(longest, _)| chain.len() > longest.len()) {
                    group.probes.retain(|&(older, _), _| number < older + PROBED_ROUNDS);
                    group.probes.insert((number, waiter), (chain, from));
                    group.pass_on_probe(id, number, waiter, outbox);
                }
            }
            GroupMessage::CommunicatorId(bytes) => match &group.known {
                None => group.early_id = Some((bytes, from)),
                Some((sequence, _)) => {
                    if sequence.communicator_id.set(bytes.clone()).is_ok() {
                        group.spread(id, from, GroupMessage::CommunicatorId(bytes), outbox);
                    }
                }
            },
        }
    }

    /// The longest chain of ranks that wait for a round which the `waiter` has not `reached`.
    pub fn longest_chain(&self, waiter: Waiter, reached: &Counts) -> &[usize] {
        let chains = self.groups.iter().flat_map(|(&id, group)| {
            let owed = group.probes.range((reached.of(id) + 1, Waiter::Host)..);
            owed.filter(|((_, kind), _)| *kind == waiter).map(|(_, (chain, _))| &chain[..])
        });
        chains.max_by_key(|chain| chain.len()).unwrap_or_default()
    }

    /// Whether a peer has made a call that this rank has not.
    pub fn is_missed(&self) -> bool {
        self.groups.values().any(|group| {
            let probed = group.probes.last_key_value().map(|((number, _), _)| number);
            probed.max(group.rounds.last_key_value().map(|(number, _)| number))
                > Some(&group.posted)
        })
    }

    /// How many calls this rank has made in each group, with or without those that are held.
    pub fn counts(&self, with_held: bool) -> Counts {
        let count = |group: &GroupState| if with_held { group.posted } else { group.released };
        Counts(self.groups.iter().map(|(&id, group)| (id, count(group))).collect())
    }

    /// The sequence of a group that this rank has used.
    pub fn sequence(&self, id: GroupId) -> Option<&Sequence> {
        self.groups.get(&id)?.known.as_ref().map(|(sequence, _)| &**sequence)
    }

    /// For each group whose call sites have differed, when that was and where `rank` stood.
    pub fn divergences(&self, rank: usize) -> Vec<(GroupId, u64, Site)> {
        let of =
            |&id: &GroupId| self.sequence(id)?.divergence(rank).map(|(at, site)| (id, at, site));
        self.groups.keys().filter_map(of).collect()
    }
}

type Verdict = (Posted, Result<(), Fault>);

impl GroupState {
    /// Moves the tally of a round along.
    fn advance(&mut self, id: GroupId, number: u64, outbox: &mut Outbox) -> Option<Verdict> {
        let ((sequence, neighbours), open) = (self.known.as_ref()?, self.rounds.get_mut(&number)?);
        let sum = open.tally.advance(neighbours, |to, digest| {
            outbox.send([to], &Message::Group(id, GroupMessage::Digest { number, digest }));
        })?;
        let own = open.own.as_ref().filter(|_| self.disputed.is_none())?;
        if !sum.fits() {
            self.disputed = Some(number);
            let call = (own.index, own.signature().clone(), sequence.divergence(own.rank()));
            return self.collect(id, number, None, call, outbox);
        }
        if !sum.has_one_site() {
            sequence.note_divergence(number, own.rank(), &own.signature().site);
        }
        Some((self.rounds.remove(&number)?.own?, Ok(())))
    }

    /// Passes on a member's call in a dispute, and judges the round once it has them all.
    fn collect(
        &mut self,
        id: GroupId,
        number: u64,
        from: Option<usize>,
        (member, call, divergence): (usize, Arc<Signature>, Option<(u64, Site)>),
        outbox: &mut Outbox,
    ) -> Option<Verdict> {
        let sequence = self.known.as_ref()?.0.clone();
        let (ranks, open) = (&sequence.members.ranks, self.rounds.get_mut(&number)?);
        let rank = *ranks.get(member)?;
        divergence.iter().for_each(|(at, site)| sequence.note_divergence(*at, rank, site));
        open.calls.insert(member, call.clone());
        let is_complete = open.calls.len() == ranks.len();
        let claims = call.claims();
        self.spread(
            id,
            from,
            GroupMessage::Call { number, member, call, claims, divergence },
            outbox,
        );
        if !is_complete {
            return None;
        }
        let OpenRound { own, calls, .. } = self.rounds.remove(&number)?;
        let calls = calls.iter().map(|(&member, call)| (member, &**call)).collect_vec();
        let fault = sequence.compare(number, &calls).err().unwrap_or_else(|| {
            let place = sequence.members.place(number, &calls[0].1.group);
            let report = format!("ranks hash {place} differently; do all run the same build?");
            Fault::new(ErrorKind::Mismatch, report)
        });
        Some((own?, Err(fault)))
    }

    /// A rank that has not reached the round keeps its probes until it has. Those that it hides
    /// meanwhile are not what holds the round up.
    fn pass_on_probe(&self, id: GroupId, number: u64, waiter: Waiter, outbox: &mut Outbox) {
        let is_open = waiter == Waiter::Stream || self.rounds.contains_key(&number);
        if let Some((chain, from)) = self.probes.get(&(number, waiter))
            && number <= self.released
            && is_open
        {
            let probe = GroupMessage::Probe { number, waiter, chain: chain.clone() };
            self.spread(id, *from, probe, outbox);
        }
    }

    fn spread(&self, id: GroupId, from: Option<usize>, message: GroupMessage, outbox: &mut Outbox) {
        let neighbours = self.known.iter().flat_map(|(_, neighbours)| neighbours.iter().copied());
        outbox.send(neighbours.filter(|&to| Some(to) != from), &Message::Group(id, message));
    }
}
