//! Checking a program's collectives without running its ranks together.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use itertools::Itertools;
use shardwise_tensor::{Device, Error, ErrorKind, Result, ensure};

use crate::backend::fake::{Schedule, Step};
use crate::collective::Signature;
use crate::members::{Members, check_ranks, check_size};
use crate::monitor::{Post, Round, Sequence, report};
use crate::sync::lock;
use crate::world::{FakeWorld, World};

/// Runs `body` as every rank of a fake world, one after another on this thread, and checks that
/// their collectives match and cannot deadlock. Returns each rank's result.
///
/// The errors are those that a real launch would give. A panic passes straight through, and a
/// debugger sees one thread. [`Verify`] has the options.
///
/// ```
/// # use shardwise_mesh::verify;
/// let error = verify(4, |world| match world.rank() {
///     3 => Ok(()),
///     _ => world.all().barrier()?.wait(),
/// });
/// assert!(error.unwrap_err().message().starts_with("rank 3 returned without joining"));
/// ```
pub fn verify<T>(ranks: usize, body: impl Fn(World) -> Result<T>) -> Result<Vec<T>> {
    Verify::new(ranks).run(body)
}

/// A [`verify`] with options.
#[derive(Clone, Debug)]
#[must_use = "nothing is checked until `run`"]
pub struct Verify {
    size: usize,
    ranks: Option<Vec<usize>>,
    device: Device,
    zeros: bool,
    in_order: bool,
}

impl Verify {
    /// Plays every rank of a world of `size`, on the CPU.
    pub fn new(size: usize) -> Self {
        Self { size, ranks: None, device: Device::Cpu, zeros: false, in_order: false }
    }

    /// Plays only these ranks, and takes the others to do whatever those need.
    pub fn ranks(self, ranks: impl IntoIterator<Item = usize>) -> Self {
        Self { ranks: Some(ranks.into_iter().take(self.size.saturating_add(1)).collect()), ..self }
    }

    /// See [`FakeWorld::device`].
    pub fn device(self, device: Device) -> Self {
        Self { device, ..self }
    }

    /// See [`FakeWorld::zeros`].
    pub fn zeros(self, zeros: bool) -> Self {
        Self { zeros, ..self }
    }

    /// Has each rank finish a collective, a send or a receive before it starts the next, as a GPU does
    /// on NCCL. A program that passes then can't deadlock on any backend.
    pub fn in_order(self, in_order: bool) -> Self {
        Self { in_order, ..self }
    }

    /// Runs `body` as each chosen rank, in the order given, and checks their schedules.
    pub fn run<T>(&self, body: impl Fn(World) -> Result<T>) -> Result<Vec<T>> {
        check_size(self.size)?;
        let ranks = self.ranks.clone().unwrap_or_else(|| (0..self.size).collect());
        ensure!(!ranks.is_empty(), "choose at least one rank to verify");
        check_ranks(&ranks, self.size)?;
        let (mut results, mut schedules) = (Vec::new(), BTreeMap::new());
        let mut groups = HashSet::new();
        for rank in ranks {
            let fake = FakeWorld::new(rank, self.size).device(self.device).zeros(self.zeros);
            let schedule = Schedule::default();
            let world = fake.build_with(Some(schedule.clone()))?;
            let result = world.context().enter(|| body(world.clone()));
            results.push(result.map_err(|error| error.on_rank(rank))?);
            let mut steps = std::mem::take(&mut *lock(&schedule));
            share_members(&mut steps, &mut groups);
            if self.in_order {
                let posts = steps.into_iter().filter(|step| matches!(step, Step::Post(..)));
                steps =
                    posts.enumerate().flat_map(|(at, post)| [post, Step::Wait(2 * at)]).collect();
            }
            schedules.insert(rank, steps);
        }
        Replay::new(&schedules).run()?;
        Ok(results)
    }
}

/// Keeps one copy of each group's ranks, rather than one for each of its members.
fn share_members(steps: &mut [Step], groups: &mut HashSet<Members>) {
    for step in steps {
        if let Step::Post(members, ..) = step {
            match groups.get(members) {
                Some(known) => members.clone_from(known),
                None => groups.extend([members.clone()]),
            }
        }
    }
}

/// Plays schedules against each other, in the sequences that a launch would use. Posting never
/// blocks and nothing is ever taken back, so if one order of the ranks reaches the end, all do.
struct Replay<'a> {
    players: BTreeMap<usize, Player<'a>>,
    /// In the order of their first use, so that the same error is always the one found.
    sequences: Vec<Sequence>,
    places: HashMap<&'a Members, usize>,
}

struct Player<'a> {
    steps: &'a [Step],
    next: usize,
    /// For each step that was posted and not waited for: its sequence, its round and its call.
    posted: HashMap<usize, (usize, Arc<Round>, &'a Signature)>,
}

impl<'a> Replay<'a> {
    fn new(schedules: &'a BTreeMap<usize, Vec<Step>>) -> Self {
        let player = |steps| Player { steps, next: 0, posted: HashMap::new() };
        let players = schedules.iter().map(|(&rank, steps)| (rank, player(steps)));
        Self { players: players.collect(), sequences: Vec::new(), places: HashMap::new() }
    }

    fn run(mut self) -> Result<()> {
        let ranks = self.players.keys().copied().collect_vec();
        let mut moved = true;
        while std::mem::take(&mut moved) {
            for &rank in &ranks {
                while self.step(rank)? {
                    moved = true;
                }
            }
        }
        // Whatever is unfinished now lacks a rank that has ended, or one that is itself waiting.
        for sequence in &self.sequences {
            for round in sequence.open_rounds() {
                if let Some(rank) = sequence.absent(&round).find(|&r| self.waits_in(r).is_none()) {
                    return Err(sequence.left_early(rank, &round).to_error());
                }
            }
        }
        let awaited = |rank| {
            self.waits_in(rank)
                .map_or(vec![], |(sequence, round, _)| sequence.absent(round).collect())
        };
        let Some(cycle) = ranks.iter().find_map(|&rank| report::find_cycle(rank, awaited)) else {
            return Ok(());
        };
        let waits = cycle.iter().filter_map(|&rank| {
            let (sequence, round, call) = self.waits_in(rank)?;
            Some((rank, &sequence.members, round.number, call))
        });
        Err(Error::new(ErrorKind::Mismatch, report::cycle(&waits.collect_vec())))
    }

    /// Takes the next step of `rank`, if it has one and can.
    fn step(&mut self, rank: usize) -> Result<bool> {
        let Player { steps, next, .. } = self.players[&rank];
        let (step, posted) = match steps.get(next) {
            Some(Step::Post(members, index, call)) => {
                let (at, post) =
                    (self.place(members), Post { signature: call.clone(), input: None });
                let (round, digest) = self.sequences[at].post(*index, post);
                if let Some(digest) = digest {
                    self.sequences[at].judge(&round, digest).map_err(|fault| fault.to_error())?;
                    round.decide(Ok(()));
                }
                (next, Some((at, round, &**call)))
            }
            Some(&Step::Wait(step)) if self.waits_in(rank).is_none() => (step, None),
            _ => return Ok(false),
        };
        self.players.entry(rank).and_modify(|player| {
            player.posted.remove(&step);
            player.posted.extend(posted.map(|posted| (step, posted)));
            player.next += 1;
        });
        Ok(true)
    }

    /// The unfinished round that `rank` is waiting for, and its call there.
    fn waits_in(&self, rank: usize) -> Option<(&Sequence, &Round, &'a Signature)> {
        let player = &self.players[&rank];
        let Some(Step::Wait(step)) = player.steps.get(player.next) else { return None };
        let (at, round, call) = &player.posted[step];
        round.verdict().is_none().then_some((&self.sequences[*at], round, call))
    }

    fn place(&mut self, members: &'a Members) -> usize {
        *self.places.entry(members).or_insert_with(|| {
            let is_played = |rank| self.players.contains_key(&rank);
            self.sequences.push(Sequence::new(members.clone(), is_played));
            self.sequences.len() - 1
        })
    }
}
