//! Holds replicas against each other, by their values.

use std::hash::Hash;

use itertools::Itertools;
use shardwise_mesh::seam::{Exchange, fingerprint, group_over, note_update};
use shardwise_mesh::{Backend, DeviceMesh, ReduceOp};
use shardwise_tensor::seam::raw::checksum;
use shardwise_tensor::{Call, Device, Error, ErrorKind, Result, Tensor, context};

use crate::layout::Axes;
use crate::origin::{Origin, Rows, has_peers};
use crate::{DTensor, Layout};

/// Claims that the replicas of this rank's `piece` under `layout` are like it. A piece on a GPU is
/// taken on trust, since reading it would make the host wait.
pub(crate) fn claim_piece(piece: &Tensor, layout: &Layout) -> Result<Origin> {
    let axes = if piece.device() == Device::Cpu { layout.replica_axes() } else { Axes::NONE };
    Origin::of_replica(layout.mesh(), axes, "pieces", || checksum(piece).map(u64::from))
}

impl DTensor {
    /// Changes this rank's piece, in place if no other tensor shares it. This is how an optimizer
    /// steps: replicas must end up alike, and the result has no history.
    #[track_caller]
    pub fn update_local<T>(&mut self, update: impl FnOnce(&mut Tensor) -> Result<T>) -> Result<T> {
        let (result, _call) = (self.change_piece(update)?, Call::enter("update_local"));
        self.parts_mut().origin = claim_piece(self.local_tensor(), self.layout())?;
        Ok(result)
    }
}

/// `tensor`, as one that depends on the `what`, such as "weights", of which all ranks of its mesh must
/// have the same `values`. They are asked for only if there are other ranks.
pub fn with_claim<T: Hash>(
    tensor: DTensor,
    what: &'static str,
    values: impl FnOnce() -> Result<T>,
) -> Result<DTensor> {
    let claim = Origin::of_whole(tensor.mesh(), what, || values().map(fingerprint))?;
    let origin = tensor.origin().and(&claim);
    Ok(tensor.with_origin(origin))
}

/// `tensor`, as one that ranks can't mistake for another with a different `name`, or other detail.
pub fn named(tensor: DTensor, name: impl Hash) -> DTensor {
    tensor.depending_on(name)
}

/// The tensor in `layout` of which this rank has `piece`, which it computed as its replicas did theirs.
pub fn computed(piece: Tensor, layout: &Layout, origin: Origin) -> DTensor {
    DTensor::new(piece, layout.clone()).with_origin(origin)
}

/// `tensor`, as one whose dim 0 has the rows of a batch.
pub fn as_rows(tensor: &DTensor) -> DTensor {
    let rows = Rows::Singly { unit: 1, stride: tensor.shape().iter().skip(1).product() };
    tensor.clone().with_origin(tensor.origin().having(rows))
}

/// What `tensor` was computed from.
pub fn origin_of(tensor: &DTensor) -> Origin {
    *tensor.origin()
}

/// Has the ranks compare, when the job ends, what they last computed a `parameter` from. No
/// collective may come after its last update.
pub fn note_updated(parameter: u64, value: &DTensor) -> Result<()> {
    let mesh = value.mesh();
    if has_peers(mesh) {
        let all = group_over(mesh, &Axes::spanning(mesh.sizes()).to_list())?;
        note_update(&all, parameter, value.origin().shared());
    }
    Ok(())
}

/// What `mend` makes of `tensor`, whose replicas along `axes` may differ until then. Those along other
/// axes must agree afterwards, whatever they were computed from.
pub fn mending_replicas(
    tensor: &DTensor,
    axes: &[String],
    mend: impl FnOnce(DTensor) -> Result<DTensor>,
) -> Result<DTensor> {
    let mended: Axes = tensor.mesh().names().iter().positions(|name| axes.contains(name)).collect();
    if !mended.meets(tensor.layout().replica_axes()) {
        return mend(tensor.clone());
    }
    let tensor = mend(tensor.clone().with_origin(Origin::default()))?;
    let others = tensor.layout().replica_axes() - mended;
    let origin = Origin::of_replica(tensor.mesh(), others, "values", || values_of(&tensor))?;
    Ok(tensor.with_origin(origin))
}

fn values_of(tensor: &DTensor) -> Result<u64> {
    let piece = tensor.local_tensor();
    Ok(if piece.is_meta() { 0 } else { checksum(piece)?.into() })
}

/// Fails on every rank of `mesh` unless the replicas of each tensor have the same bits, and all its
/// pieces the same origin. All give the same names, and the tensors are on `mesh` or on parts of it.
///
/// While all is well it takes one all-reduce of two numbers a tensor, however many ranks there are.
pub fn compare_replicas(mesh: &DeviceMesh, tensors: &[(&str, &DTensor)]) -> Result<()> {
    if mesh.size() == 1 || mesh.coordinate().is_none() || tensors.is_empty() {
        return Ok(());
    }
    let names = fingerprint(tensors.iter().map(|(name, _)| name).collect_vec()) as u32;
    let _subject =
        context::subject(format!("the replicas of {} tensors (#{names:08x})", tensors.len()));
    let group = group_over(mesh, &Axes::spanning(mesh.sizes()).to_list())?;
    let votes: Vec<_> =
        tensors.iter().map(|(_, tensor)| Vote::of(tensor)).flatten_ok().try_collect()?;
    let terms = Tensor::from_vec(votes.iter().map(Vote::term).collect(), &[votes.len()])?;
    let sums = group.all_reduce(&terms.to_device(mesh.device())?, ReduceOp::Sum)?.wait()?;
    if mesh.world().backend() == Backend::Fake {
        return Ok(());
    }
    mesh.world().synchronize()?;
    let Some(at) = sums.to_vec::<i64>()?.iter().position(|&sum| sum != 0) else { return Ok(()) };
    let all =
        Exchange::new(group.clone())?.all_gather(&[votes[at].first, votes[at].hash as usize])?;
    let voters =
        group.ranks().iter().zip(all.chunks(2)).map(|(&rank, vote)| (vote[0], (vote[1], rank)));
    let sets = voters.into_group_map().into_values().sorted_by_key(|set| set[0].1);
    let (odd, usual) = sets.filter_map(|set| odd_one_out(&set)).next().unwrap_or_default();
    let (name, how) = (tensors[at / 2].0, ["has other values in", "computed its piece of"][at % 2]);
    let than = ["than", "from other values than"][at % 2];
    let report = format!("rank {odd} {how} {name:?} {than} rank {usual}, with which it must agree");
    Err(Error::new(ErrorKind::Mismatch, report))
}

/// A rank with the rarest hash, and one with the commonest, unless all have one.
fn odd_one_out(votes: &[(usize, usize)]) -> Option<(usize, usize)> {
    let counts = votes.iter().map(|(hash, _)| hash).counts();
    let order = |(hash, rank): &&(usize, usize)| (usize::MAX - counts[hash], *rank);
    let (usual, odd) = votes.iter().minmax_by_key(order).into_option()?;
    (counts.len() > 1).then_some((odd.1, usual.1))
}

/// One rank's hash of something on which a set of ranks must agree.
struct Vote {
    /// The first rank of the set.
    first: usize,
    /// The first rank has minus the number of the others, so a set that agrees adds up to nothing.
    weight: i64,
    hash: u32,
}

impl Vote {
    /// On the values of its piece, and on its origin.
    fn of(tensor: &DTensor) -> Result<[Vote; 2]> {
        let (mesh, me) = (tensor.mesh(), tensor.mesh().world().rank());
        let (replicas, all) = (tensor.layout().replica_axes(), Axes::spanning(mesh.sizes()));
        let vote = |axes: Axes, hash: &dyn Fn() -> Result<u64>| {
            if axes.is_empty() || !has_peers(mesh) {
                return Ok(Vote { first: me, weight: 0, hash: 0 });
            }
            let set = group_over(mesh, &axes.to_list())?;
            let (first, others) = (set.ranks()[0], set.size() as i64 - 1);
            let weight = if first == me { -others } else { 1 };
            Result::Ok(Vote { first, weight, hash: fingerprint((first, hash()?)) as u32 })
        };
        // Where every rank has all the values, those say all there is to say.
        let pieces = if replicas == all { Axes::NONE } else { all };
        Ok([
            vote(replicas, &|| values_of(tensor))?,
            vote(pieces, &|| Ok(tensor.origin().shared()))?,
        ])
    }

    fn term(&self) -> i64 {
        self.weight * i64::from(self.hash)
    }
}
