//! The ranks of a save or a restore, which come to one decision, or one error.

use shardwise_mesh::seam::Exchange;
use shardwise_mesh::{Backend, DeviceMesh};
use shardwise_tensor::{Result, ensure};

/// All ranks of `mesh`. The first leads.
pub(super) fn of(mesh: &DeviceMesh) -> Result<Exchange> {
    let (world, rank) = (mesh.world(), mesh.world().rank());
    ensure!(
        world.backend() != Backend::Fake || mesh.size() == 1,
        "a checkpoint needs all ranks of its mesh, and the fake backend plays only one"
    );
    ensure!(mesh.coordinate().is_some(), "rank {rank} is outside mesh {mesh}");
    Exchange::new(mesh.whole_group()?)
}
