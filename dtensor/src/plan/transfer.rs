//! Carries out plans. Tensors whose next steps are alike share one collective.

use std::hash::{DefaultHasher, Hash, Hasher};

use itertools::Itertools;
use shardwise_mesh::{Collective, Group, Handle, context};
use shardwise_tensor::{DType, Device, Reduction, Result, Tensor};
use smallvec::{SmallVec, smallvec};

use super::region::{self, Region};
use super::routes::{Route, Routes};
use super::{Action, Redistribution, Step, Steps, dry};
use crate::layout::{Layout, Shape};

/// One tensor on its way.
pub(crate) struct Job {
    piece: Tensor,
    at: Layout,
    steps: Steps,
    /// What the piece is cast to once nothing is pending; it may be wider until then.
    dtype: DType,
}

impl Job {
    pub fn new(piece: Tensor, dtype: DType, plan: Redistribution) -> Result<Self> {
        let mut job = Self { piece, at: plan.from, steps: plan.steps, dtype };
        if job.at.mesh().coordinate().is_none()
            && let Some(last) = job.steps.drain(..).next_back()
        {
            job.piece = Tensor::empty(&last.to.piece_shape(), dtype, Device::Meta)?;
            job.at = last.to;
        }
        job.advance()?;
        Ok(job)
    }

    /// Does all that comes before the next collective.
    fn advance(&mut self) -> Result<()> {
        loop {
            if !self.at.is_pending() && self.piece.dtype() != self.dtype {
                self.piece = self.piece.to_dtype(self.dtype)?;
            }
            self.piece = match self.steps.first() {
                Some(Step { action: Action::Slice, to, .. }) => {
                    region::take(&self.piece, &self.at, to)?
                }
                Some(Step { action: Action::Pad, to, .. }) => {
                    region::pad(&self.piece, &self.at, to)?
                }
                _ => return Ok(()),
            };
            self.at = self.steps.remove(0).to;
        }
    }

    fn collectives_left(&self) -> usize {
        self.steps.iter().filter_map(Step::collective).count()
    }

    /// A permute has a single peer, so it can't be shared.
    fn can_join(&self, other: &Job) -> bool {
        let (Some(mine), Some(theirs)) = (self.steps.first(), other.steps.first()) else {
            return false;
        };
        (mine.action, mine.axes) == (theirs.action, theirs.axes)
            && mine.collective() != Some(Collective::Permute)
            && self.piece.dtype() == other.piece.dtype()
            && self.at.reduction() == other.at.reduction()
            && self.at.mesh() == other.at.mesh()
    }
}

/// Jobs whose last collectives are under way. All earlier ones are done when `start` returns, so
/// transfers can be finished in any order, or never.
pub(crate) struct Transfer {
    jobs: SmallVec<[Job; 1]>,
    flights: SmallVec<[(Indices, Flight); 1]>,
}

type Indices = SmallVec<[usize; 1]>;

impl Transfer {
    pub fn start(jobs: SmallVec<[Job; 1]>) -> Result<Self> {
        let mut transfer = Self { jobs, flights: SmallVec::new() };
        let mut grounded: Indices = (0..transfer.jobs.len()).collect();
        loop {
            let jobs = &transfer.jobs;
            grounded.retain(|job| !jobs[*job].steps.is_empty());
            // The job with the longest way ahead leads, so that the others can join it later too.
            let longest = grounded.iter().rev().max_by_key(|&&job| jobs[job].collectives_left());
            let Some(&leader) = longest else { return Ok(transfer) };
            let aboard = |job: usize| job == leader || jobs[job].can_join(&jobs[leader]);
            let indices: Indices = grounded.iter().copied().filter(|&job| aboard(job)).collect();
            let flight = launch(jobs, &indices, &jobs[leader])?;
            if jobs[leader].collectives_left() > 1 {
                transfer.land(&indices, flight)?;
            } else {
                grounded.retain(|job| !aboard(*job));
                transfer.flights.push((indices, flight));
            }
        }
    }

    /// The new pieces, in the order of the jobs.
    pub fn finish(mut self) -> Result<SmallVec<[Tensor; 1]>> {
        for (indices, flight) in std::mem::take(&mut self.flights) {
            self.land(&indices, flight)?;
        }
        Ok(self.jobs.into_iter().map(|job| job.piece).collect())
    }

    fn land(&mut self, indices: &[usize], flight: Flight) -> Result<()> {
        for (&index, piece) in indices.iter().zip(flight.land()?) {
            let job = &mut self.jobs[index];
            (job.piece, job.at) = (piece, job.steps.remove(0).to);
            job.advance()?;
        }
        Ok(())
    }
}

fn launch(jobs: &[Job], indices: &[usize], leader: &Job) -> Result<Flight> {
    let step = &leader.steps[0];
    let group = leader.at.mesh().group_over(&step.axes.to_list())?;
    let collective = step.collective().unwrap_or(Collective::AllToAll);
    let legs = indices.iter().map(|&index| (&jobs[index].at, &jobs[index].steps[0].to));
    let _whole = context::whole(leader.at.shape(), fingerprint(legs.clone()));
    let is_dry = leader.at.device() == Device::Meta
        && indices.len() > 1
        && matches!(collective, Collective::AllGather | Collective::ReduceScatter);
    let cargo = indices.iter().map(|&index| &jobs[index]).map(|job| Cargo {
        routes: if is_dry { Routes::default() } else { Routes::new(&job.at, &job.steps[0]) },
        piece: job.piece.clone(),
        new_shape: job.steps[0].to.piece_shape(),
    });
    if !is_dry {
        return Flight::start(&group, collective, leader.at.reduction(), cargo.collect());
    }
    let counts = dry::counts(&legs.collect_vec(), step.axes);
    let packed = |elements| Tensor::empty(&[elements], leader.piece.dtype(), Device::Meta);
    let handle = if collective == Collective::AllGather {
        group.all_gather_uneven(&packed(counts[group.index().unwrap_or(0)])?, &counts)
    } else {
        group.reduce_scatter_uneven(&packed(counts.iter().sum())?, &counts, leader.at.reduction())
    }?;
    Ok(Flight { cargo: cargo.collect(), handle })
}

/// A number for these changes of layout that is the same in every process.
pub(super) fn fingerprint<'a>(legs: impl IntoIterator<Item = (&'a Layout, &'a Layout)>) -> u64 {
    let mut hasher = DefaultHasher::new();
    legs.into_iter().for_each(|(from, to)| (from.dims(), to.dims()).hash(&mut hasher));
    hasher.finish()
}

/// One tensor's share of a collective.
pub(super) struct Cargo {
    pub piece: Tensor,
    pub routes: Routes,
    pub new_shape: Shape,
}

/// A collective under way. Its buffers are flat: member by member, and within that cargo by cargo.
pub(super) struct Flight {
    cargo: SmallVec<[Cargo; 1]>,
    handle: Handle,
}

impl Flight {
    pub fn start(
        group: &Group,
        collective: Collective,
        reduction: Reduction,
        cargo: SmallVec<[Cargo; 1]>,
    ) -> Result<Self> {
        let outgoing = match &cargo[..] {
            [only] if collective == Collective::AllReduce => only.piece.clone(),
            _ => pack(&cargo)?,
        };
        let counts = |side: Side| {
            let mut counts = vec![0; group.size()];
            let routes = cargo.iter().flat_map(|cargo| side(&cargo.routes));
            routes.for_each(|(member, region)| counts[*member] += region.numel());
            counts
        };
        let handle = match collective {
            Collective::AllReduce => group.all_reduce(&outgoing, reduction),
            Collective::ReduceScatter => {
                group.reduce_scatter_uneven(&outgoing, &counts(SEND), reduction)
            }
            Collective::AllGather => group.all_gather_uneven(&outgoing, &counts(RECEIVE)),
            Collective::Permute => {
                let peer = |side: Side| side(&cargo[0].routes).first().map(|(member, _)| *member);
                group.permute(&outgoing, peer(SEND), peer(RECEIVE), &[counts(RECEIVE).iter().sum()])
            }
            _ => group.all_to_all_uneven(&outgoing, &counts(SEND), &counts(RECEIVE)),
        }?;
        Ok(Self { cargo, handle })
    }

    /// Waits, and gives each cargo's new piece.
    pub fn land(self) -> Result<SmallVec<[Tensor; 1]>> {
        let arrived = self.handle.wait()?;
        if let [only] = &self.cargo[..]
            && region::tile(only.routes.receive.iter().map(|(_, region)| region), &only.new_shape)
        {
            return Ok(smallvec![arrived.reshape(&only.new_shape)?]);
        }
        let arrived = arrived.reshape(&[arrived.numel()])?;
        let mut blocks = vec![Vec::new(); self.cargo.len()];
        let mut offset = 0;
        for (index, region) in in_buffer_order(&self.cargo, RECEIVE) {
            blocks[index]
                .push(arrived.narrow(0, offset, region.numel())?.reshape(&region.shape())?);
            offset += region.numel();
        }
        let assemble = |(cargo, blocks): (&Cargo, Vec<Tensor>)| {
            if let [block] = &blocks[..]
                && block.shape() == &cargo.new_shape[..]
            {
                return Ok(block.clone());
            }
            let mut piece = Tensor::empty(&cargo.new_shape, arrived.dtype(), arrived.device())?;
            if let Some((old, new)) = &cargo.routes.keep {
                new.write(&mut piece, &old.read(&cargo.piece)?)?;
            }
            for ((_, region), block) in cargo.routes.receive.iter().zip(&blocks) {
                region.write(&mut piece, block)?;
            }
            Ok(piece)
        };
        self.cargo.iter().zip(blocks).map(assemble).collect()
    }
}

type Side = fn(&Routes) -> &[Route];
const SEND: Side = |routes| &routes.send;
const RECEIVE: Side = |routes| &routes.receive;

fn in_buffer_order(cargo: &[Cargo], side: Side) -> impl Iterator<Item = (usize, &Region)> {
    let routes = cargo.iter().enumerate().flat_map(|(index, cargo)| {
        side(&cargo.routes).iter().map(move |(member, region)| (*member, index, region))
    });
    routes.sorted_by_key(|(member, ..)| *member).map(|(_, index, region)| (index, region))
}

fn pack(cargo: &[Cargo]) -> Result<Tensor> {
    let first = &cargo[0].piece;
    if let [only] = cargo
        && region::tile(only.routes.send.iter().map(|(_, region)| region), first.shape())
    {
        return first.reshape(&[first.numel()]);
    }
    let blocks =
        in_buffer_order(cargo, SEND).map(|(index, region)| region.read(&cargo[index].piece));
    let blocks: Vec<Tensor> = blocks.try_collect()?;
    if blocks.is_empty() {
        return Tensor::empty(&[0], first.dtype(), first.device());
    }
    Tensor::pack(&blocks.iter().collect_vec())
}
