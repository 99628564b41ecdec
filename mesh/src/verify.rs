//! Checking a program's collectives without running its ranks together.

use std::collections::{BTreeMap, HashMap, HashSet};

use itertools::Itertools;
use shardwise_tensor::{Device, Error, ErrorKind, Result, ensure};

use crate::board::{describe_cycle, find_cycle, left_early};
use crate::collective::{Agreement, Signature};
use crate::group::Members;
use crate::world::{check_ranks, check_size};
use crate::{FakeWorld, World};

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
}

impl Verify {
    /// Plays every rank of a world of `size`, on the CPU.
    pub fn new(size: usize) -> Self {
        Self { size, ranks: None, device: Device::Cpu, zeros: false }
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
            let world = fake.build_with(Some(Schedule::default()))?;
            let result = world.context().enter(|| body(world.clone()));
            results.push(result.map_err(|error| error.on_rank(rank))?);
            schedules.insert(rank, world.take_schedule().sharing(&mut groups));
        }
        Replay::new(&schedules).run()?;
        Ok(results)
    }
}

/// The collectives that one rank started and waited for, in order.
#[derive(Default)]
pub(crate) struct Schedule {
    steps: Vec<Step>,
}

enum Step {
    Post(Members, Box<Signature>),
    /// Waits for what an earlier step posted.
    Wait(usize),
}

impl Schedule {
    pub fn post(&mut self, members: &Members, mut signature: Signature) -> usize {
        // Here a tensor may lack values only because a collective made it, on some ranks.
        signature.meta = false;
        self.steps.push(Step::Post(members.clone(), Box::new(signature)));
        self.steps.len() - 1
    }

    pub fn wait(&mut self, step: usize) {
        self.steps.push(Step::Wait(step));
    }

    /// Keeps one copy of each group's ranks, rather than one for each of its members.
    fn sharing(mut self, groups: &mut HashSet<Members>) -> Self {
        for step in &mut self.steps {
            if let Step::Post(members, _) = step {
                match groups.get(members) {
                    Some(known) => members.clone_from(known),
                    None => groups.extend([members.clone()]),
                }
            }
        }
        self
    }
}

/// Plays schedules against each other. Posting never blocks and nothing is ever taken back, so if
/// one order of the ranks reaches the end, all do.
struct Replay<'a> {
    players: BTreeMap<usize, Player<'a>>,
    lines: Vec<Line<'a>>,
    line_of: HashMap<&'a Members, usize>,
}

struct Player<'a> {
    steps: &'a [Step],
    next: usize,
    /// The line and round of each step that was posted.
    rounds: HashMap<usize, (usize, usize)>,
}

/// The collectives of one group.
struct Line<'a> {
    members: &'a Members,
    agreement: Agreement,
    /// For each member that is played, by rank: its position, and its calls so far.
    calls: BTreeMap<usize, (usize, Vec<&'a Signature>)>,
    /// How many played members have joined each round.
    joined: Vec<usize>,
}

impl<'a> Replay<'a> {
    fn new(schedules: &'a BTreeMap<usize, Schedule>) -> Self {
        let player = |steps| Player { steps, next: 0, rounds: HashMap::new() };
        let players = schedules.iter().map(|(&rank, schedule)| (rank, player(&schedule.steps)));
        Self { players: players.collect(), lines: Vec::new(), line_of: HashMap::new() }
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
        for line in &self.lines {
            let ended = |rank: &usize| self.waits_in(*rank).is_none();
            let rounds = 0..line.joined.len();
            let lacking = |round| Some((round, line.absent(round).find(ended)?));
            if let Some((round, rank)) = rounds.into_iter().find_map(lacking) {
                let calls = line.calls.iter().filter_map(|(&r, (_, c))| Some((r, *c.get(round)?)));
                let calls = calls.collect_vec();
                let place = line.members.place(round as u64 + 1, &calls[0].1.group);
                let report = left_early(rank, &place, &calls) + &line.agreement.hint();
                return Err(Error::new(ErrorKind::PeerFailed, report));
            }
        }
        let awaited =
            |rank| self.waits_in(rank).map_or(vec![], |(line, round)| line.absent(round).collect());
        let Some(cycle) = ranks.iter().find_map(|&rank| find_cycle(rank, awaited)) else {
            return Ok(());
        };
        let waits = cycle.iter().filter_map(|&rank| {
            let (line, round) = self.waits_in(rank)?;
            Some((rank, line.members, round as u64 + 1, line.calls[&rank].1[round]))
        });
        Err(Error::new(ErrorKind::Mismatch, describe_cycle(&waits.collect_vec())))
    }

    /// Takes the next step of `rank`, if it has one and can.
    fn step(&mut self, rank: usize) -> Result<bool> {
        let Player { steps, next, .. } = self.players[&rank];
        let posted = match steps.get(next) {
            Some(Step::Post(members, call)) => {
                let line = self.line(members);
                Some((line, self.lines[line].post(rank, call)?))
            }
            Some(Step::Wait(_)) if self.waits_in(rank).is_none() => None,
            _ => return Ok(false),
        };
        self.players.entry(rank).and_modify(|player| {
            player.rounds.extend(posted.map(|round| (next, round)));
            player.next += 1;
        });
        Ok(true)
    }

    /// The unfinished round that `rank` is waiting for.
    fn waits_in(&self, rank: usize) -> Option<(&Line<'a>, usize)> {
        let player = &self.players[&rank];
        let Some(Step::Wait(step)) = player.steps.get(player.next) else { return None };
        let (line, round) = player.rounds[step];
        let line = &self.lines[line];
        (line.joined[round] < line.calls.len()).then_some((line, round))
    }

    fn line(&mut self, members: &'a Members) -> usize {
        *self.line_of.entry(members).or_insert_with(|| {
            let ranks = members.ranks.iter().enumerate();
            let played = ranks.filter(|(_, rank)| self.players.contains_key(rank));
            let calls = played.map(|(index, &rank)| (rank, (index, Vec::new()))).collect();
            self.lines.push(Line {
                members,
                agreement: Agreement::default(),
                calls,
                joined: vec![],
            });
            self.lines.len() - 1
        })
    }
}

impl<'a> Line<'a> {
    /// Adds a call to its round, which is returned, and checks the round if that completes it.
    fn post(&mut self, rank: usize, call: &'a Signature) -> Result<usize> {
        let round = self.calls[&rank].1.len();
        self.calls.entry(rank).and_modify(|(_, calls)| calls.push(call));
        self.joined.resize(self.joined.len().max(round + 1), 0);
        self.joined[round] += 1;
        if self.joined[round] == self.calls.len() {
            let calls = self.calls.values().map(|(index, calls)| (*index, calls[round]));
            let calls = calls.sorted_by_key(|(index, _)| *index).collect_vec();
            (self.agreement.check(self.members, round as u64 + 1, &calls))
                .map_err(|report| Error::new(ErrorKind::Mismatch, report))?;
        }
        Ok(round)
    }

    fn absent(&self, round: usize) -> impl Iterator<Item = usize> {
        self.calls.iter().filter(move |(_, (_, calls))| calls.len() <= round).map(|(&rank, _)| rank)
    }
}
