//! How a whole tensor gets to the rank that writes it, with no help from outside the export's mesh.

use itertools::{Itertools, izip};
use shardwise_dtensor::{DTensor, Placement};
use shardwise_mesh::DeviceMesh;
use shardwise_mesh::seam::{root, seen_from};
use shardwise_tensor::{Result, Tensor, ensure};

pub(super) enum Route {
    /// Other ranks bring the writer all that it lacks.
    Idle,
    /// The writer is the first along each axis that does not replicate, so it is a redistribution.
    Within,
    /// It is a move to another mesh.
    Across,
}

impl Route {
    /// This rank's part in bringing `tensor` to the first rank of `team`.
    pub fn of(tensor: &DTensor, team: &DeviceMesh) -> Result<Self> {
        let (mesh, writer) = (tensor.mesh(), team.ranks()[0]);
        ensure!(
            !mesh.names().is_empty() || team.size() == 1,
            "it is one rank's own; join the ranks' pieces with from_local"
        );
        let slice = seen_from(mesh, writer);
        let spread = tensor.placements().iter().map(|on| *on != Placement::Replicate).collect_vec();
        let is_first = |at: &Vec<usize>| izip!(at, &spread).all(|(&at, spread)| !spread || at == 0);
        let start = slice.coordinate_of(writer).filter(is_first);
        let Some(start) = start.filter(|_| tensor.ndim() < Tensor::MAX_DIMS) else {
            return check_within(root(mesh).ranks(), team).map(|()| Self::Across);
        };
        let is_in_line = |rank: &usize| {
            let at = slice.coordinate_of(*rank).into_iter().flatten();
            izip!(at, &start, &spread).all(|(at, &start, &spread)| spread || at == start)
        };
        let holders = slice.ranks().iter().copied().filter(is_in_line).collect_vec();
        check_within(&holders, team)?;
        Ok(if holders.contains(&mesh.world().rank()) { Self::Within } else { Self::Idle })
    }

    /// On the writer, a tensor whose piece has all elements of `tensor`.
    pub fn follow(&self, tensor: &DTensor, team: &DeviceMesh) -> Result<DTensor> {
        match self {
            Self::Idle => Ok(tensor.clone()),
            Self::Within => {
                // To cut a dim of size 1 leaves all elements with the first rank.
                let cut = |on| if on == Placement::Replicate { on } else { Placement::shard(0) };
                let placements = tensor.placements().into_iter().map(cut).collect_vec();
                tensor.unsqueeze(0)?.redistribute(placements)
            }
            Self::Across => {
                let writer =
                    DeviceMesh::with_ranks(team.world(), [("writer", 1)], [team.ranks()[0]])?;
                tensor.to_mesh(&writer, Placement::Replicate)
            }
        }
    }
}

fn check_within(ranks: &[usize], team: &DeviceMesh) -> Result<()> {
    for &rank in ranks {
        ensure!(
            team.coordinate_of(rank).is_some(),
            "gathering it takes rank {rank}, which is outside the export's mesh {team}"
        );
    }
    Ok(())
}
