//! The way of each token to its experts and back.
//!
//! A visit is one token going to one of its choices. A rank sorts its visits by expert and sends
//! them to the experts' ranks, which sort what comes by expert again.

use std::iter::repeat_n;
use std::ops::Range;

use itertools::Itertools;
use shardwise_dtensor::collective::{all_to_all, exchange_counts};
use shardwise_dtensor::{DTensor, Layout};
use shardwise_mesh::seam::group_over;
use shardwise_mesh::{Backend, Group};
use shardwise_tensor::{DType, Result, ensure, usage};

pub(super) struct Route {
    /// This rank's visits in the order in which they leave. Visit `v` is of token `v / k`.
    leaving: Order,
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
    by_expert: Order,
}

/// A permutation of rows. A dry run knows only how many there are.
enum Order {
    Known(Vec<usize>),
    Unknown(usize),
}

impl Route {
    /// The route of `choices` to experts that lie along dim 0 of `weight`, which `axes` cut.
    pub fn new(choices: &DTensor, weight: &Layout, axes: &[usize]) -> Result<Self> {
        let (mesh, experts, k) = (weight.mesh(), weight.shape()[0], choices.size(-1)?);
        let (piece, rank) = (choices.local_tensor(), mesh.world().rank());
        let group = (!axes.is_empty()).then(|| group_over(mesh, axes)).transpose()?;
        let members = group.as_ref().map_or(vec![rank], |group| group.ranks().to_vec());
        let owned = members
            .iter()
            .map(|&rank| held(weight, rank)[0].iter().cloned().flatten().collect_vec())
            .collect_vec();
        let mine = &owned[group.as_ref().and_then(Group::index).unwrap_or(0)];

        let is_dry = piece.is_meta() || group.is_some() && mesh.world().backend() == Backend::Fake;
        let evenly = |visits: usize, expert: usize| (visits + experts - 1 - expert) / experts;
        let (leaving, visitors) = if is_dry {
            let visitors = (0..experts).map(|expert| evenly(piece.numel(), expert));
            (Order::Unknown(piece.numel()), visitors.collect_vec())
        } else {
            let visits = visits_by_expert(piece.to_vec()?, experts)?;
            let leaving = owned.iter().flatten().flat_map(|&expert| &visits[expert]);
            (Order::Known(leaving.copied().collect()), visits.iter().map(Vec::len).collect())
        };
        let Some(group) = group else {
            return Ok(Self { leaving, k, exchange: None, counts: visitors });
        };

        // Every member is told as many counts as the one with most experts needs.
        let seats = owned.iter().map(Vec::len).max().unwrap_or(1);
        let told = |experts: &[usize], count: &dyn Fn(usize) -> usize| {
            experts.iter().map(|&expert| count(expert)).pad_using(seats, |_| 0).collect_vec()
        };
        let sent = owned.iter().flat_map(|own| told(own, &|expert| visitors[expert])).collect_vec();
        let mut arriving = exchange_counts(&group, &sent)?;
        let by_expert = if is_dry {
            let from = |&member: &usize| {
                let lengths = held(choices.layout(), member)
                    .into_iter()
                    .map(|runs| runs.iter().map(Range::len).sum::<usize>());
                let visits = lengths.product();
                told(mine, &|expert| evenly(visits, expert))
            };
            arriving = members.iter().flat_map(from).collect();
            Order::Unknown(arriving.iter().sum())
        } else {
            let seats = arriving.iter().enumerate().flat_map(|(at, &n)| repeat_n(at % seats, n));
            Order::Known(seats.enumerate().sorted_by_key(|row| row.1).map(|row| row.0).collect())
        };
        let by_member = |counts: &[usize]| counts.chunks(seats).map(|c| c.iter().sum()).collect();
        let (send, receive) = (by_member(&sent), by_member(&arriving));
        let counts = (0..mine.len()).map(|at| arriving[at..].iter().step_by(seats).sum()).collect();
        Ok(Self {
            leaving,
            k,
            counts,
            exchange: Some(Exchange { group, send, receive, by_expert }),
        })
    }

    pub fn counts(&self) -> &[usize] {
        &self.counts
    }

    /// From this rank's tokens to the rows of its experts.
    pub fn dispatch(&self, tokens: &DTensor) -> Result<DTensor> {
        let leaving = self.leaving.pick(tokens, self.k)?;
        match &self.exchange {
            Some(Exchange { group, send, receive, by_expert }) => {
                by_expert.pick(&all_to_all(&leaving, group, send, receive)?, 1)
            }
            None => Ok(leaving),
        }
    }

    /// From the rows of this rank's experts to one row for each of its own visits.
    pub fn combine(&self, rows: &DTensor) -> Result<DTensor> {
        let returned = match &self.exchange {
            Some(Exchange { group, send, receive, by_expert }) => {
                all_to_all(&by_expert.inverse().pick(rows, 1)?, group, receive, send)?
            }
            None => rows.clone(),
        };
        self.leaving.inverse().pick(&returned, 1)
    }
}

impl Order {
    fn inverse(&self) -> Self {
        match self {
            Self::Known(order) => {
                let mut inverse = vec![0; order.len()];
                order.iter().enumerate().for_each(|(place, &index)| inverse[index] = place);
                Self::Known(inverse)
            }
            Self::Unknown(count) => Self::Unknown(*count),
        }
    }

    /// `rows` in this order, as if each of them stood `copies` times in a row.
    fn pick(&self, rows: &DTensor, copies: usize) -> Result<DTensor> {
        let indices = match self {
            Self::Known(order) => {
                ensure!(u32::try_from(order.len()).is_ok(), "a rank routes fewer than 2^32 rows");
                let indices = order.iter().map(|index| (index / copies) as u32).collect();
                DTensor::from_vec(indices, [order.len()], rows.mesh(), Vec::new())
            }
            Self::Unknown(count) => DTensor::full([*count], 0, DType::U32, rows.mesh(), Vec::new()),
        };
        // They come from the host, so recomputation has to keep them as they came.
        rows.index_select(0, &indices?.to_dtype(DType::I64)?)
    }
}

fn visits_by_expert(choices: Vec<i64>, experts: usize) -> Result<Vec<Vec<usize>>> {
    let mut visits = vec![Vec::new(); experts];
    for (visit, id) in choices.into_iter().enumerate() {
        let own = usize::try_from(id).ok().and_then(|expert| visits.get_mut(expert));
        own.ok_or_else(|| usage!("a token chose expert {id}, but there are {experts}"))?
            .push(visit);
    }
    Ok(visits)
}

/// What a rank of the layout's mesh holds.
fn held(layout: &Layout, rank: usize) -> Vec<Vec<Range<usize>>> {
    layout.held_by(rank).unwrap_or_default()
}
