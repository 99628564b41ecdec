//! The way of each token to its experts and back.
//!
//! A visit is one token going to one of its choices. A rank sorts its visits by expert and sends
//! them to the experts' ranks, which sort what comes by expert again.

use std::ops::Range;

use itertools::Itertools;
use shardwise_dtensor::collective::{all_to_all, exchange_counts};
use shardwise_dtensor::{DTensor, Layout};
use shardwise_mesh::{Backend, Group};
use shardwise_tensor::{Result, ensure, usage};

pub(super) struct Route {
    /// This rank's visits in the order in which they leave. Visit `v` is of token `v / k`.
    leaving: Vec<usize>,
    k: usize,
    exchange: Option<Exchange>,
    /// The rows of each of this rank's experts.
    counts: Vec<usize>,
}

struct Exchange {
    group: Group,
    send: Vec<usize>,
    receive: Vec<usize>,
    /// The rows that arrive, in the order of their experts.
    by_expert: Vec<usize>,
}

impl Route {
    /// The route of `choices` to experts that lie along dim 0 of `weight`, which `axes` cut.
    pub fn new(choices: &DTensor, weight: &Layout, axes: &[usize]) -> Result<Self> {
        let (mesh, experts, k) = (weight.mesh(), weight.shape()[0], choices.size(-1)?);
        let (piece, rank) = (choices.local_tensor(), mesh.world().rank());
        ensure!(mesh.coordinate().is_some(), "rank {rank} is outside the experts' mesh {mesh}");
        let group = (!axes.is_empty()).then(|| mesh.group_over(axes)).transpose()?;
        let is_fake = piece.is_meta() || group.is_some() && mesh.world().backend() == Backend::Fake;
        let chosen: Vec<usize> = if is_fake {
            (0..experts).cycle().take(piece.numel()).collect()
        } else {
            let known = |id: i64| {
                let expert = usize::try_from(id).ok().filter(|&expert| expert < experts);
                expert.ok_or_else(|| usage!("a token chose expert {id}, but there are {experts}"))
            };
            piece.to_vec()?.into_iter().map(known).try_collect()?
        };
        let mut visits = vec![Vec::new(); experts];
        chosen.iter().enumerate().for_each(|(visit, &expert)| visits[expert].push(visit));
        let Some(group) = group else {
            let counts = visits.iter().map(Vec::len).collect();
            return Ok(Self { leaving: visits.concat(), k, exchange: None, counts });
        };

        let held_by = |rank: usize| -> Vec<usize> {
            weight
                .held_by(rank)
                .map_or(Vec::new(), |held| held[0].iter().cloned().flatten().collect())
        };
        let (owned, mine) =
            (group.ranks().iter().map(|&r| held_by(r)).collect_vec(), held_by(rank));
        // Every member is told as many counts as the one with most experts needs.
        let seats = owned.iter().map(Vec::len).max().unwrap_or(1);
        let told = |experts: &[usize], count: &dyn Fn(usize) -> usize| {
            experts.iter().map(|&expert| count(expert)).pad_using(seats, |_| 0).collect_vec()
        };
        let sent = owned.iter().flat_map(|own| told(own, &|e| visits[e].len())).collect_vec();
        let mut arriving = exchange_counts(&group, &sent)?;
        if is_fake {
            let evenly = |&member: &usize| {
                let total = elements(choices.layout().held_by(member).unwrap_or_default());
                told(&mine, &|expert| (total + experts - 1 - expert) / experts)
            };
            arriving = group.ranks().iter().flat_map(evenly).collect();
        }

        let seat_of_row = arriving.iter().enumerate().flat_map(|(at, &n)| vec![at % seats; n]);
        let by_expert =
            seat_of_row.enumerate().sorted_by_key(|row| row.1).map(|row| row.0).collect();
        let by_member = |counts: &[usize]| counts.chunks(seats).map(|c| c.iter().sum()).collect();
        Ok(Self {
            leaving: owned.iter().flatten().flat_map(|&expert| &visits[expert]).copied().collect(),
            k,
            counts: (0..mine.len()).map(|at| arriving[at..].iter().step_by(seats).sum()).collect(),
            exchange: Some(Exchange {
                send: by_member(&sent),
                receive: by_member(&arriving),
                group,
                by_expert,
            }),
        })
    }

    pub fn counts(&self) -> &[usize] {
        &self.counts
    }

    /// From this rank's tokens to the rows of its experts.
    pub fn dispatch(&self, tokens: &DTensor) -> Result<DTensor> {
        let leaving = pick(tokens, self.leaving.iter().map(|visit| visit / self.k))?;
        let Some(Exchange { group, send, receive, by_expert }) = &self.exchange else {
            return Ok(leaving);
        };
        pick(&all_to_all(&leaving, group, send, receive)?, by_expert.iter().copied())
    }

    /// From the rows of this rank's experts to one row for each of its own visits.
    pub fn combine(&self, rows: &DTensor) -> Result<DTensor> {
        let returned = match &self.exchange {
            Some(Exchange { group, send, receive, by_expert }) => {
                all_to_all(&pick(rows, inverse(by_expert))?, group, receive, send)?
            }
            None => rows.clone(),
        };
        pick(&returned, inverse(&self.leaving))
    }
}

fn elements(held: Vec<Vec<Range<usize>>>) -> usize {
    held.iter().map(|runs| runs.iter().map(Range::len).sum::<usize>()).product()
}

fn inverse(order: &[usize]) -> Vec<usize> {
    let mut inverse = vec![0; order.len()];
    order.iter().enumerate().for_each(|(place, &index)| inverse[index] = place);
    inverse
}

fn pick(rows: &DTensor, indices: impl IntoIterator<Item = usize>) -> Result<DTensor> {
    let indices = indices.into_iter().map(|index| index as i64).collect_vec();
    let shape = [indices.len()];
    rows.index_select(0, &DTensor::from_vec(indices, shape, rows.mesh(), Vec::new())?)
}
