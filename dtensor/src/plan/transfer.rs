//! Carries out plans. Tensors whose next steps are alike share one collective, unless they are large.

use itertools::Itertools;
use shardwise_mesh::Collective;
use shardwise_mesh::seam::{fingerprint, group_over};
use shardwise_tensor::{DType, Device, Result, Tensor};
use smallvec::SmallVec;

use super::packing::{Packed, Share};
use super::routes::{Routes, carrying};
use super::{Action, Redistribution, Step, Steps, dry, region};
use crate::layout::Layout;
use crate::origin::Origin;

/// One tensor on its way.
pub(crate) struct Move {
    piece: Tensor,
    at: Layout,
    steps: Steps,
    /// What the piece is cast to once nothing is pending; it may be wider until then.
    dtype: DType,
    origin: Origin,
}

impl Move {
    pub fn new(piece: Tensor, dtype: DType, origin: Origin, plan: Redistribution) -> Result<Self> {
        let mut one = Self { piece, at: plan.from, steps: plan.steps, dtype, origin };
        if one.at.mesh().coordinate().is_none()
            && let Some(last) = one.steps.drain(..).next_back()
        {
            let dtype = if last.to.is_pending() { one.piece.dtype() } else { dtype };
            one.piece = Tensor::empty(&[], dtype, Device::Meta)?.expand(&last.to.piece_shape())?;
            one.at = last.to;
        }
        one.advance()?;
        Ok(one)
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

    /// Whether its next step is a gather or a scatter that is worth a collective of its own. That saves
    /// packing and unpacking it, which takes longer than the collective does to start.
    fn travels_alone(&self) -> bool {
        const LARGE: usize = 1 << 20;
        let (step, sizes) = (&self.steps[0], self.at.mesh().sizes());
        let shards = match step.collective() {
            Some(Collective::AllGather) => &self.at,
            Some(Collective::ReduceScatter) => &step.to,
            _ => return false,
        };
        shards.numel() / shards.cut_axes().ranks(sizes) >= LARGE / self.piece.dtype().size()
    }

    /// A permute has a single peer, so it can't be shared.
    fn can_join(&self, other: &Move) -> bool {
        let (Some(mine), Some(theirs)) = (self.steps.first(), other.steps.first()) else {
            return false;
        };
        (mine.action, mine.axes) == (theirs.action, theirs.axes)
            && mine.collective() != Some(Collective::Permute)
            && self.piece.dtype() == other.piece.dtype()
            && self.at.reduction() == other.at.reduction()
            && self.at.mesh() == other.at.mesh()
            && !(self.travels_alone() || other.travels_alone())
    }
}

/// Moves whose last collectives are under way. All earlier ones are done when `start` returns, so
/// transfers can be finished in any order, or never.
pub(crate) struct Transfer {
    moves: SmallVec<[Move; 1]>,
    under_way: SmallVec<[(Indices, Packed); 1]>,
}

type Indices = SmallVec<[usize; 1]>;

impl Transfer {
    pub fn start(moves: SmallVec<[Move; 1]>) -> Result<Self> {
        let mut transfer = Self { moves, under_way: SmallVec::new() };
        let mut waiting: Indices = (0..transfer.moves.len()).collect();
        loop {
            let moves = &transfer.moves;
            waiting.retain(|one| !moves[*one].steps.is_empty());
            // The move with the longest way ahead leads, so that the others can join it later too.
            let longest = waiting.iter().rev().max_by_key(|&&one| moves[one].collectives_left());
            let Some(&leader) = longest else { return Ok(transfer) };
            let joins = |one: usize| one == leader || moves[one].can_join(&moves[leader]);
            let indices: Indices = waiting.iter().copied().filter(|&one| joins(one)).collect();
            let packed = launch(moves, &indices, &moves[leader])?;
            if moves[leader].collectives_left() > 1 {
                transfer.wait(&indices, packed)?;
            } else {
                waiting.retain(|one| !joins(*one));
                transfer.under_way.push((indices, packed));
            }
        }
    }

    /// The new pieces, in the order of the moves.
    pub fn finish(mut self) -> Result<SmallVec<[Tensor; 1]>> {
        for (indices, packed) in std::mem::take(&mut self.under_way) {
            self.wait(&indices, packed)?;
        }
        Ok(self.moves.into_iter().map(|one| one.piece).collect())
    }

    fn wait(&mut self, indices: &[usize], packed: Packed) -> Result<()> {
        for (&index, piece) in indices.iter().zip(packed.wait()?) {
            let one = &mut self.moves[index];
            (one.piece, one.at) = (piece, one.steps.remove(0).to);
            one.advance()?;
        }
        Ok(())
    }
}

fn launch(moves: &[Move], indices: &[usize], leader: &Move) -> Result<Packed> {
    let step = &leader.steps[0];
    let group = group_over(leader.at.mesh(), &step.axes.to_list())?;
    let collective = step.collective().unwrap_or(Collective::AllToAll);
    let legs = indices.iter().map(|&index| (&moves[index].at, &moves[index].steps[0].to));
    let origins = indices.iter().map(|&index| moves[index].origin.shared_over(step.axes));
    let origin = origins.fold(0, |earlier, next| fingerprint((earlier, next)));
    let _whole = carrying(leader.at.shape(), origin, legs.clone());
    let is_dry = leader.at.device() == Device::Meta
        && indices.len() > 1
        && matches!(collective, Collective::AllGather | Collective::ReduceScatter);
    let shares = indices.iter().map(|&index| &moves[index]).map(|one| Share {
        routes: if is_dry { Routes::default() } else { Routes::new(&one.at, &one.steps[0]) },
        piece: one.piece.clone(),
        new_shape: one.steps[0].to.piece_shape(),
    });
    if !is_dry {
        return Packed::start(&group, collective, leader.at.reduction(), shares.collect());
    }
    let counts = dry::counts(&legs.collect_vec(), step.axes);
    let packed = |elements| Tensor::empty(&[elements], leader.piece.dtype(), Device::Meta);
    let handle = if collective == Collective::AllGather {
        group.all_gather_uneven(&packed(counts[group.index().unwrap_or(0)])?, &counts)
    } else {
        group.reduce_scatter_uneven(&packed(counts.iter().sum())?, &counts, leader.at.reduction())
    }?;
    Ok(Packed { shares: shares.collect(), handle })
}
