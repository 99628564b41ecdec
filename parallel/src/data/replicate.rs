//! Whole weights on every rank, and gradients that are reduced in buckets.

use itertools::Itertools;
use shardwise_mesh::DeviceMesh;
use shardwise_tensor::{Call, DType, Result};

use super::member::Member;
use super::reduce::Reducer;
use super::unit::{Draft, Unit};
use super::{DataParallel, broadcast_non_trainable, first_piece, unclaimed};
use crate::module::Tree;
use crate::{Module, Param};

/// Has backward reduce the gradients of `module` over the axes of `submesh`, in buckets, each of
/// which starts as soon as it is complete. This is PyTorch's `DistributedDataParallel`.
///
/// Cut the batch along the same axes. The gradients are then those of one device that saw the
/// whole batch: nothing is averaged. Parameters that hold values take the first replica's, so all
/// ranks must make this call. [`replicate_with`] takes options.
///
/// ```
/// # use shardwise_dtensor::DTensor;
/// # use shardwise_mesh::{DeviceMesh, launch};
/// # use shardwise_parallel::*;
/// launch(2, |world| {
///     let mesh = DeviceMesh::new(&world, [("dp", 2)])?;
///     let mut layer = Linear::new(Weights::random(&mesh, 0), 4, 4)?;
///     let parallel = replicate(&mut layer, &mesh)?;
///     let step = || layer.forward(&DTensor::ones([6, 4], &mesh, "S(0)")?)?.sum(..)?.backward();
///     let ((), log) = world.record(|| {
///         parallel.no_sync(step)?;
///         step()
///     })?;
///     assert_eq!(log.total(), 1);
///     Ok(())
/// })?;
/// # Ok::<(), shardwise_tensor::Error>(())
/// ```
#[track_caller]
pub fn replicate(
    module: &mut (impl Module + ?Sized),
    submesh: &DeviceMesh,
) -> Result<DataParallel> {
    replicate_with(module, submesh, &ReplicateOptions::new())
}

/// The options of [`replicate_with`].
#[derive(Clone, Debug)]
#[must_use]
pub struct ReplicateOptions {
    bucket_bytes: usize,
    reduce_dtype: Option<DType>,
}

impl Default for ReplicateOptions {
    fn default() -> Self {
        Self { bucket_bytes: 25 << 20, reduce_dtype: None }
    }
}

impl ReplicateOptions {
    /// Buckets of 25 MiB, reduced in f32, or in f64 for parameters of that dtype.
    pub fn new() -> Self {
        Self::default()
    }

    /// The most bytes in a bucket, unless one parameter has more. Smaller buckets start sooner,
    /// and larger ones take fewer collectives.
    pub fn bucket_bytes(self, bucket_bytes: usize) -> Self {
        Self { bucket_bytes, ..self }
    }

    /// Gradients travel and are summed as `dtype`, rather than in f32.
    pub fn reduce_dtype(self, dtype: DType) -> Self {
        Self { reduce_dtype: Some(dtype), ..self }
    }
}

/// [`replicate`] with options.
#[track_caller]
pub fn replicate_with(
    module: &mut (impl Module + ?Sized),
    submesh: &DeviceMesh,
    options: &ReplicateOptions,
) -> Result<DataParallel> {
    let _call = Call::enter("replicate");
    let tree = Tree::of(module);
    tree.check_submesh(submesh)?;
    let reducer = Reducer::new(submesh.names().to_vec(), options.reduce_dtype)?;
    let (mut buckets, mut room) = (Vec::<Vec<_>>::new(), 0);
    for (path, param) in unclaimed(&tree)? {
        param.move_to(&param.layout().reduced(), submesh.names())?;
        let (bytes, member) = (largest_piece(param), Member::new(path, param, Vec::new()));
        match buckets.last_mut() {
            Some(bucket) if bytes <= room => bucket.push((member, param)),
            _ => {
                buckets.push(vec![(member, param)]);
                room = options.bucket_bytes;
            }
        }
        room = room.saturating_sub(bytes);
    }
    broadcast_non_trainable(&tree, submesh.names())?;
    tree.label_scopes();
    let drafts = buckets.into_iter().map(|members| Draft { members, scope: None });
    Ok(DataParallel(Unit::install(reducer, drafts.collect_vec())))
}

/// The bytes that the first rank holds: unlike this rank's, a number on which all ranks agree.
fn largest_piece(param: &Param) -> usize {
    first_piece(&param.layout()).iter().product::<usize>() * param.dtype().size()
}
