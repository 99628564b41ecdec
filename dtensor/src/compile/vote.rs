//! Whether all ranks are about to replay the same program, on values that they agree on.
//!
//! A replay's collectives carry the origins of the run that was recorded. So the origins of what it
//! starts from are compared here instead. If they differ, the closure runs, and names the difference.

use shardwise_mesh::seam::fingerprint;
use shardwise_mesh::{DeviceMesh, MAX_AXES, ReduceOp};
use shardwise_tensor::context::{self, CAUSE, Cause, UNCOUNTED};
use shardwise_tensor::seam::program::Executable;
use shardwise_tensor::{Result, Tensor};

use crate::origin::{Origin, has_peers};

/// What a rank is about to replay.
#[derive(Default)]
pub(super) struct Ballot {
    /// For each mesh, a sum of hashes that all its ranks must share, and one for each axis that the ranks
    /// along it must.
    origins: Vec<(DeviceMesh, u64, [u32; MAX_AXES])>,
    /// From [`of_collectives`].
    pub collectives: i64,
}

pub(super) enum Verdict {
    Replay,
    RunClosure,
    /// The ranks have coalesced different collectives.
    Uncoalesce,
    /// Some rank has stopped trying.
    GiveUp,
}

/// The first rank of a set counts against all the others, so ranks that agree add up to nothing.
fn term(size: usize, is_first: bool, hash: u64) -> i64 {
    i64::from(hash as u32) * if is_first { 1 - size as i64 } else { 1 }
}

/// The term of `rank` for the collectives of its program.
pub(super) fn of_collectives(executable: &Executable, rank: usize) -> i64 {
    executable
        .sequences()
        .iter()
        .map(|(ranks, hash)| term(ranks.len(), ranks[0] == rank, *hash))
        .sum()
}

impl Ballot {
    pub fn add(&mut self, mesh: &DeviceMesh, origin: &Origin) {
        if !has_peers(mesh) {
            return;
        }
        let at = self.origins.iter().position(|(known, ..)| known == mesh).unwrap_or_else(|| {
            self.origins.push((mesh.clone(), 0, [0; MAX_AXES]));
            self.origins.len() - 1
        });
        let (_, shared, along) = &mut self.origins[at];
        *shared = shared.wrapping_add(origin.shared());
        along.iter_mut().zip(origin.along()).for_each(|(sum, lane)| *sum = sum.wrapping_add(lane));
    }

    fn of_origins(&self) -> i64 {
        let of_mesh = |(mesh, shared, along): &(DeviceMesh, u64, [u32; MAX_AXES])| {
            let here = mesh.coordinate().unwrap_or_default();
            let lines = mesh.sizes().iter().zip(here).zip(along);
            let lines = lines.map(|((&size, &at), lane)| term(size, at == 0, fingerprint(lane)));
            lines.sum::<i64>()
                + term(mesh.size(), here.iter().all(|&at| at == 0), fingerprint(shared))
        };
        self.origins.iter().map(of_mesh).sum()
    }
}

/// All ranks of `mesh` call it, each with a `ballot` if it has a program to replay.
pub(super) fn vote(mesh: &DeviceMesh, ballot: Option<&Ballot>, gives_up: bool) -> Result<Verdict> {
    let mut sums =
        vec![gives_up.into(), ballot.is_none().into(), ballot.map_or(0, Ballot::of_origins), 0];
    if has_peers(mesh) {
        sums[3] = ballot.map_or(0, |it| it.collectives);
        let _labels = (
            context::subject("the choice to replay a step"),
            CAUSE.set(Cause::Statistic),
            UNCOUNTED.set(true),
        );
        let mine = Tensor::from_vec(sums, &[4])?.to_device(mesh.device())?;
        let all = mesh.whole_group()?.all_reduce(&mine, ReduceOp::Sum)?.wait()?;
        mesh.world().synchronize()?;
        sums = all.to_vec()?;
    }
    Ok(match sums[..] {
        [0, 0, 0, 0] => Verdict::Replay,
        [0, 0, 0, _] => Verdict::Uncoalesce,
        [0, ..] => Verdict::RunClosure,
        _ => Verdict::GiveUp,
    })
}
