//! Every name of the first release. This stops compiling if one is taken away.

#![allow(unused_imports)]

use shardwise::collective::{all_gather, all_reduce, all_to_all, exchange_counts, reduce_scatter};
use shardwise::context::{Cause, Guard, Phase, subject};
use shardwise::models::{
    Architecture, Cache, Config, Cost, Estimate, Footprint, Generate, Generation, Hardware,
    LanguageModel, Parallelism, Pretrained, Progress, Ranking, Step, Stop, Train, Trainer,
    Training, read_tokens,
};
use shardwise::testing::{LayoutCheck, check_redistribution};
use shardwise::{
    Abort, AdamW, Backend, Binary, Buffer, Call, CallGuard, Checkpoint, Clip, Collective,
    CollectiveEvent, ColwiseParallel, CrossEntropy, DTensor, DType, DataParallel, Device,
    DeviceKind, DeviceMesh, Dims, Distribution, Element, Embedding, Error, ErrorKind, Event,
    ExpertParallel, ExpertTensorParallel, Experts, Export, Extent, FakeWorld, FullyShard,
    Generator, Group, Handle, Init, Keep, Launch, Launcher, LauncherKind, LayerKind, LayerNorm,
    Layout, Linear, Log, LossReduction, MAX_AXES, MAX_RANKS, Mask, Memory, MemoryGuard, MeshShape,
    Module, Operand, Operands, OperatorEvent, Optimizer, OptimizerState, Param, ParamGroup, Piece,
    Placement, Placements, Plan, PrepareModuleInput, PrepareModuleOutput, Redistribute,
    Redistributing, Redistribution, ReduceOp, Reduction, ReplicateOptions, Restore, Result,
    RmsNorm, RowwiseParallel, Rule, Save, Scalar, Schedule, Scope, SequenceParallel, Sgd, Shard,
    Site, Style, Tensor, Threads, ThreadsGuard, Unary, Verify, Visitor, Weights, World, bf16,
    checkpoint, clip_grad_norm, collective, distribute_tensor, ensure, f16, fully_shard,
    is_grad_enabled, launch, local_map, move_module, move_optimizer, no_grad, parallelize_module,
    reduce_gradients, replicate, replicate_with, strict, usage, verify,
};
#[cfg(feature = "cuda")]
use shardwise::{CudaDevice, CudaLibrary, CudaReport};

mod prelude {
    use shardwise::prelude::{
        AdamW, Checkpoint, Collective, ColwiseParallel, DTensor, DType, DeviceKind, DeviceMesh,
        Embedding, FullyShard, Generator, Init, Keep, Launch, LayerNorm, Layout, Linear, Mask,
        Module, Optimizer, Param, Placement, Plan, PrepareModuleInput, PrepareModuleOutput, Result,
        RmsNorm, RowwiseParallel, Save, Schedule, Scope, SequenceParallel, Sgd, Shard, Tensor,
        Weights, World, clip_grad_norm, distribute_tensor, fully_shard, launch, no_grad,
        parallelize_module, replicate, strict, verify,
    };
}
