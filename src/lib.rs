//! Device meshes, distributed tensors and tensor parallelism.

pub use shardwise_dtensor::*;
pub use shardwise_mesh::{
    Abort, Backend, Collective, CollectiveEvent, DeviceKind, DeviceMesh, Event, FakeWorld, Group,
    Handle, Launch, Launcher, LauncherKind, Log, MAX_AXES, MAX_RANKS, MeshShape, OperatorEvent,
    ReduceOp, Verify, World, context, launch, verify,
};
pub use shardwise_models as models;
pub use shardwise_parallel::*;
pub use shardwise_tensor::*;

/// What most programs need.
pub mod prelude {
    pub use shardwise_dtensor::{DTensor, Keep, Layout, Placement, Shard, distribute_tensor};
    pub use shardwise_mesh::{Collective, DeviceKind, DeviceMesh, Launch, World, launch};
    pub use shardwise_parallel::{
        AdamW, Checkpoint, ColwiseParallel, Embedding, FullyShard, Init, LayerNorm, Linear, Module,
        Optimizer, Param, Plan, PrepareModuleInput, PrepareModuleOutput, RmsNorm, RowwiseParallel,
        Save, Scope, SequenceParallel, Sgd, Weights, clip_grad_norm, fully_shard,
        parallelize_module, replicate,
    };
    pub use shardwise_tensor::{DType, Result, Tensor};
}
