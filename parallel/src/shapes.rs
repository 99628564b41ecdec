//! Running a rank on shapes alone.

use shardwise_mesh::{DeviceMesh, FakeWorld, MeshShape};
use shardwise_tensor::{Device, Result};

/// Runs `body` as `rank` of a fake mesh whose tensors have no values. The caller may be a rank itself,
/// whose count of memory this stays out of.
pub fn on_shapes<T>(
    shape: &MeshShape,
    rank: usize,
    body: impl FnOnce(&DeviceMesh) -> Result<T>,
) -> Result<T> {
    let world = FakeWorld::new(rank, shape.size()).device(Device::Meta).build()?;
    world.context().enter(|| body(&DeviceMesh::new(&world, shape)?))
}
