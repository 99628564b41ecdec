//! Who runs which pass when.

use std::fmt;
use std::str::FromStr;

use itertools::Itertools;
use serde::Serialize;
use shardwise_tensor::{Error, Result, ensure, usage};

use super::balance::even_parts;

/// The most passes that a step may have.
const MAX_ACTIONS: usize = 1 << 22;

/// The order in which a rank runs its passes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum PipelineSchedule {
    /// All forward passes, then all backward ones. It holds every micro-batch's activations.
    GPipe,
    /// Forward and backward in turn, once the pipeline is full. It idles as much as GPipe, and holds
    /// the activations of at most as many micro-batches as there are stages.
    #[default]
    OneFOneB,
    /// Likewise, with several stages a rank, which divides the idle time by their number.
    Interleaved,
}

const NAMES: [(&str, PipelineSchedule); 3] = [
    ("gpipe", PipelineSchedule::GPipe),
    ("1f1b", PipelineSchedule::OneFOneB),
    ("interleaved", PipelineSchedule::Interleaved),
];

impl FromStr for PipelineSchedule {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let known = NAMES.iter().find(|(name, _)| name.eq_ignore_ascii_case(text.trim()));
        known
            .map(|it| it.1)
            .ok_or_else(|| usage!("a schedule is gpipe, 1f1b or interleaved, not {text:?}"))
    }
}

impl fmt::Display for PipelineSchedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        NAMES.iter().filter(|it| it.1 == *self).try_for_each(|(name, _)| f.pad(name))
    }
}

/// One pass of one micro-batch through one stage.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Action {
    /// Whether it is the backward pass.
    pub is_backward: bool,
    /// The stage, from 0. Stage `s` is on the rank at `s` modulo their number.
    pub stage: usize,
    /// The micro-batch, from 0.
    pub micro_batch: usize,
    /// When it starts, if each forward pass takes 1 and each backward pass 2.
    pub start: usize,
}

impl Action {
    /// When it ends.
    pub fn end(&self) -> usize {
        self.start + 1 + usize::from(self.is_backward)
    }
}

/// A schedule as data: each rank's passes in their order, with the times that equal stages would take.
///
/// To have those times shows that no rank waits for ever.
///
/// ```
/// # use shardwise_parallel::Pipeline;
/// let timetable = Pipeline::new().micro_batches(5).timetable(4)?;
/// assert_eq!(timetable.idle_share(), 3.0 / 8.0);
/// println!("{timetable}");
/// # Ok::<(), shardwise_tensor::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Timetable {
    ranks: Vec<Vec<Action>>,
    micro_batches: usize,
    /// By stage, micro-batch and pass.
    ends: Vec<[Option<usize>; 2]>,
}

impl Timetable {
    /// `each` is the number of stages a rank. Unless it `trains`, it has only forward passes.
    pub(super) fn new(
        schedule: PipelineSchedule,
        ranks: usize,
        each: usize,
        micro_batches: usize,
        trains: bool,
    ) -> Result<Self> {
        let passes = ranks.saturating_mul(each).saturating_mul(micro_batches);
        ensure!(
            passes <= MAX_ACTIONS / 2,
            "{ranks} ranks with {each} stages each and {micro_batches} micro-batches are past the limit \
             of 2^22 passes a step"
        );
        let order = |rank| order(schedule, rank, ranks, each, micro_batches);
        let kept = |rank| order(rank).filter(|action| trains || !action.is_backward).collect();
        let mut table = Self {
            ranks: (0..ranks).map(kept).collect(),
            micro_batches,
            ends: vec![[None; 2]; passes],
        };
        table.play(ranks * each).map(|()| table)
    }

    /// The passes of the rank at `index` along the pipeline's axis.
    pub fn actions(&self, index: usize) -> &[Action] {
        self.ranks.get(index).map_or(&[], Vec::as_slice)
    }

    /// The share of the ranks' time in which they wait.
    pub fn idle_share(&self) -> f64 {
        let busy: usize =
            self.ranks.iter().flatten().map(|action| action.end() - action.start).sum();
        let all = self.length() * self.ranks.len();
        (all - busy) as f64 / all as f64
    }

    /// The most passes whose activations the rank at `index` holds at once.
    pub fn most_held(&self, index: usize) -> usize {
        let held = self.actions(index).iter().scan(0, |held, action| {
            *held = if action.is_backward { *held - 1 } else { *held + 1 };
            Some(*held)
        });
        held.max().unwrap_or(0)
    }

    /// When a pass ends.
    pub(super) fn end(&self, is_backward: bool, stage: usize, micro_batch: usize) -> Option<usize> {
        self.ends[stage * self.micro_batches + micro_batch][usize::from(is_backward)]
    }

    pub(super) fn ranks(&self) -> usize {
        self.ranks.len()
    }

    /// When each rank's last pass ends, if each pass `takes` so long, and a `message` between ranks so long.
    pub(super) fn ends_if(&self, takes: impl Fn(&Action) -> f64, message: f64) -> Vec<f64> {
        let (mut free, mut ready) =
            (vec![0.0_f64; self.ranks.len()], vec![[0.0_f64; 2]; self.ends.len()]);
        // What a pass waits for starts before it, however long they take.
        for action in self.ranks.iter().flatten().sorted_by_key(|action| action.start) {
            let (rank, pass) = (action.stage % free.len(), usize::from(action.is_backward));
            let at = action.stage * self.micro_batches + action.micro_batch;
            free[rank] = free[rank].max(ready[at][pass]) + takes(action);
            let next = if action.is_backward {
                at.checked_sub(self.micro_batches)
            } else {
                Some(at + self.micro_batches)
            };
            if let Some(next) = next.and_then(|next| ready.get_mut(next)) {
                next[pass] = free[rank] + message;
            }
        }
        free
    }

    fn length(&self) -> usize {
        self.ranks.iter().filter_map(|actions| actions.last()).map(Action::end).max().unwrap_or(0)
    }

    /// Starts each pass once its rank is free and the pass that it needs has ended.
    fn play(&mut self, stages: usize) -> Result<()> {
        let count = self.ranks.len();
        let (mut done, mut ready) = (vec![0; count], (0..count).collect_vec());
        while let Some(rank) = ready.pop() {
            while let Some(&Action { is_backward, stage, micro_batch, .. }) =
                self.ranks[rank].get(done[rank])
            {
                let needed = match is_backward {
                    false if stage == 0 => Some(0),
                    false => self.end(false, stage - 1, micro_batch),
                    true if stage + 1 == stages => self.end(false, stage, micro_batch),
                    true => self.end(true, stage + 1, micro_batch),
                };
                let Some(needed) = needed else { break };
                let free = self.ranks[rank][..done[rank]].last().map_or(0, Action::end);
                let action = &mut self.ranks[rank][done[rank]];
                (action.start, done[rank]) = (needed.max(free), done[rank] + 1);
                self.ends[stage * self.micro_batches + micro_batch][usize::from(is_backward)] =
                    Some(action.end());
                ready.push((if is_backward { rank + count - 1 } else { rank + 1 }) % count);
            }
        }
        let stuck = (0..count).find_map(|rank| self.ranks[rank].get(done[rank]));
        stuck.map_or(Ok(()), |action| Err(usage!("the schedule waits for ever at {action:?}")))
    }
}

/// The passes of one of `ranks`, without their times.
fn order(
    schedule: PipelineSchedule,
    rank: usize,
    ranks: usize,
    each: usize,
    micro_batches: usize,
) -> impl Iterator<Item = Action> {
    // A round of micro-batches goes through one of the rank's stages before it goes through the next.
    // With at least one for each rank, the first is back by then.
    let rounds = even_parts(micro_batches, (micro_batches / ranks).max(1));
    let passes = |is_backward: bool| {
        let stages =
            (0..each).map(move |at| rank + ranks * if is_backward { each - 1 - at } else { at });
        let all = rounds.iter().flat_map(|round| stages.clone().cartesian_product(round.clone()));
        all.map(|(stage, micro_batch)| Action { is_backward, stage, micro_batch, start: 0 })
            .collect_vec()
    };
    let (mut forward, later) = (passes(false), ranks - 1 - rank);
    let warm_up = match schedule {
        PipelineSchedule::GPipe => forward.len(),
        _ if each == 1 => later,
        _ => (each - 1) * rounds[0].len() + 2 * later,
    };
    let steady = forward.split_off(warm_up.min(forward.len()));
    forward.into_iter().chain(steady.into_iter().interleave(passes(true)))
}

/// A row for each rank. `F3` is the forward pass of micro-batch 3, and `B3` its backward pass. A rank's
/// second stage has small letters, its third capitals again.
impl fmt::Display for Timetable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let digits = |count: usize| (count - 1).to_string().len();
        let (cell, label) = (digits(self.micro_batches) + 2, digits(self.ranks.len()));
        for (rank, actions) in self.ranks.iter().enumerate() {
            let mut row = format!("rank {rank:label$} ");
            let mut now = 0;
            for action in actions {
                let letter = [['F', 'B'], ['f', 'b']][action.stage / self.ranks.len() % 2]
                    [usize::from(action.is_backward)];
                let (idle, width) = (action.start - now, (action.end() - action.start) * cell - 2);
                row += &format!(
                    "{} {letter}{:-<width$}",
                    format!(" {:cell$}", ".")[..cell].repeat(idle),
                    action.micro_batch
                );
                now = action.end();
            }
            write!(f, "{}{row}", if rank > 0 { "\n" } else { "" })?;
        }
        Ok(())
    }
}
