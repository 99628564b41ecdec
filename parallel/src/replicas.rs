//! Compares a model's replicas on request.

use itertools::Itertools;
use shardwise_dtensor::seam::compare_replicas;
use shardwise_tensor::{Call, Result, context};

use crate::Module;

/// Fails on every rank unless all replicas of each parameter have the same bits. The error names the
/// parameter and a rank that differs, and the job can go on. All ranks must call it.
///
/// Collectives notice by themselves if ranks began with other weights, data or seeds. This also finds
/// what came about later, as from a card that miscalculates. It reads every replicated piece on the
/// host, so call it now and then.
///
/// ```
/// # use shardwise_mesh::{DeviceMesh, launch};
/// # use shardwise_parallel::*;
/// # use shardwise_tensor::Unary;
/// launch(3, |world| {
///     let layer = Linear::new(Weights::random(&DeviceMesh::new(&world, [("dp", 3)])?, 0), 4, 4)?;
///     check_replicas(&layer)?;
///     if world.rank() == 2 {
///         layer.parameters()[0].update(|value| {
///             value.update_local(|piece| piece.unary(Unary::Neg).map(|wrong| *piece = wrong))
///         })?;
///     }
///     assert!(check_replicas(&layer).unwrap_err().message().contains("rank 2"));
///     Ok(())
/// })?;
/// # Ok::<(), shardwise_tensor::Error>(())
/// ```
#[track_caller]
pub fn check_replicas(module: &(impl Module + ?Sized)) -> Result<()> {
    let (_call, mut values) = (Call::enter("check_replicas"), Vec::new());
    for (path, param) in module.named_parameters().into_iter().sorted_by(|a, b| a.0.cmp(&b.0)) {
        let _subject = context::subject(path.as_str());
        values.push((path, param.value()?));
    }
    values.iter().map(|(_, value)| value.mesh()).unique().try_for_each(|mesh| {
        let on_mesh = values.iter().filter(|(_, value)| value.mesh() == mesh);
        compare_replicas(mesh, &on_mesh.map(|(path, value)| (&path[..], value)).collect_vec())
    })
}
