//! One collective for the pieces of several tensors.

use itertools::Itertools;
use shardwise_mesh::{Collective, Group, Handle};
use shardwise_tensor::seam::fused;
use shardwise_tensor::{Reduction, Result, Tensor};
use smallvec::{SmallVec, smallvec};

use super::region::{self, Region};
use super::routes::{Route, Routes};
use crate::layout::Shape;

/// One tensor's share of a collective.
pub(super) struct Share {
    pub piece: Tensor,
    pub routes: Routes,
    pub new_shape: Shape,
}

/// A collective under way. Its buffers are flat: member by member, and within that share by share.
pub(super) struct Packed {
    pub shares: SmallVec<[Share; 1]>,
    pub handle: Handle,
}

impl Packed {
    pub fn start(
        group: &Group,
        collective: Collective,
        reduction: Reduction,
        shares: SmallVec<[Share; 1]>,
    ) -> Result<Self> {
        let outgoing = match &shares[..] {
            [only] if collective == Collective::AllReduce => only.piece.clone(),
            _ => pack(&shares)?,
        };
        let counts = |side: Side| {
            let mut counts = vec![0; group.size()];
            let routes = shares.iter().flat_map(|share| side(&share.routes));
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
                let peer = |side: Side| side(&shares[0].routes).first().map(|(member, _)| *member);
                group.permute(&outgoing, peer(SEND), peer(RECEIVE), &[counts(RECEIVE).iter().sum()])
            }
            _ => group.all_to_all_uneven(&outgoing, &counts(SEND), &counts(RECEIVE)),
        }?;
        Ok(Self { shares, handle })
    }

    /// Waits, and gives each share's new piece.
    pub fn wait(self) -> Result<SmallVec<[Tensor; 1]>> {
        let arrived = self.handle.wait()?;
        if let [only] = &self.shares[..]
            && region::tile(only.routes.receive.iter().map(|(_, region)| region), &only.new_shape)
        {
            return Ok(smallvec![arrived.reshape(&only.new_shape)?]);
        }
        let arrived = arrived.reshape(&[arrived.numel()])?;
        let mut blocks = vec![Vec::new(); self.shares.len()];
        let mut offset = 0;
        for (index, region) in in_buffer_order(&self.shares, RECEIVE) {
            blocks[index]
                .push(arrived.narrow(0, offset, region.numel())?.reshape(&region.shape())?);
            offset += region.numel();
        }
        let assemble = |(share, blocks): (&Share, Vec<Tensor>)| {
            if let [block] = &blocks[..]
                && block.shape() == &share.new_shape[..]
            {
                return Ok(block.clone());
            }
            let mut piece = Tensor::empty(&share.new_shape, arrived.dtype(), arrived.device())?;
            if let Some((old, new)) = &share.routes.keep {
                new.write(&mut piece, &old.read(&share.piece)?)?;
            }
            for ((_, region), block) in share.routes.receive.iter().zip(&blocks) {
                region.write(&mut piece, block)?;
            }
            Ok(piece)
        };
        self.shares.iter().zip(blocks).map(assemble).collect()
    }
}

type Side = fn(&Routes) -> &[Route];
const SEND: Side = |routes| &routes.send;
const RECEIVE: Side = |routes| &routes.receive;

fn in_buffer_order(shares: &[Share], side: Side) -> impl Iterator<Item = (usize, &Region)> {
    let routes = shares.iter().enumerate().flat_map(|(index, share)| {
        side(&share.routes).iter().map(move |(member, region)| (*member, index, region))
    });
    routes.sorted_by_key(|(member, ..)| *member).map(|(_, index, region)| (index, region))
}

fn pack(shares: &[Share]) -> Result<Tensor> {
    let first = &shares[0].piece;
    if let [only] = shares
        && region::tile(only.routes.send.iter().map(|(_, region)| region), first.shape())
    {
        return first.reshape(&[first.numel()]);
    }
    let blocks = in_buffer_order(shares, SEND)
        .map(|(index, region)| region.read_in_any_shape(&shares[index].piece));
    let blocks: Vec<Tensor> = blocks.try_collect()?;
    if blocks.is_empty() {
        return Tensor::empty(&[0], first.dtype(), first.device());
    }
    fused::pack(&blocks.iter().collect_vec())
}
