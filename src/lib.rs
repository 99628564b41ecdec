//! Device meshes, distributed tensors and tensor parallelism.

pub use shardwise_dtensor::*;
pub use shardwise_mesh::*;
pub use shardwise_tensor::*;

/// What most programs need.
pub mod prelude {
    pub use shardwise_dtensor::{DTensor, Keep, Layout, Placement, Shard, distribute_tensor};
    pub use shardwise_mesh::{Collective, DeviceKind, DeviceMesh, Launch, World, launch};
    pub use shardwise_tensor::{DType, Result, Tensor};
}
