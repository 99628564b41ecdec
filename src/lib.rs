//! Device meshes, distributed tensors and tensor parallelism.
//!
//! Write a model once, as for one device. On any mesh it gives that device's result, up to the
//! order of summation, or it stops with an error that names the cause. Sizes need not divide.
//!
//! ```
//! use shardwise::prelude::*;
//!
//! launch(3, |world| {
//!     let mesh = DeviceMesh::new(&world, [("tp", 3)])?;
//!     let mut layer = Linear::new(Weights::random(&mesh, 0), 4, 10)?;
//!     parallelize_module(&mut layer, &mesh, &Plan::new().with("", ColwiseParallel::new()))?;
//!
//!     let y = layer.forward(&DTensor::ones([2, 4], &mesh, Placement::Replicate)?)?;
//!     assert_eq!(y.shape(), [2, 10]);
//!     assert_eq!(y.layout().local_shape(), [2, [4, 4, 2][world.rank()]]);
//!     y.sum(..)?.backward()
//! })?;
//! # Ok::<(), shardwise::Error>(())
//! ```
//!
//! A mesh has *axes*, a tensor has *dims*, and an operator has *factors*.
//!
//! | to | use |
//! |---|---|
//! | start ranks and arrange them | [`launch`], [`Launch`], [`World`], [`DeviceMesh`] |
//! | compute on distributed tensors | [`DTensor`], [`Placement`], [`Layout`], [`Generator`] |
//! | write a model | [`Module`](trait@Module), [`Param`], [`Weights`], [`Linear`], [`Scope`], [`DeepCopy`](trait@DeepCopy) |
//! | cut its layers | [`Plan`], [`ColwiseParallel`], [`RowwiseParallel`], [`parallelize_module`] |
//! | cut its batch | [`replicate`], [`fully_shard`] |
//! | keep fewer activations | [`Recompute`], [`checkpoint`], [`Linear::cross_entropy`] |
//! | cut its step, and its depth | [`Pipeline`] |
//! | record a step once, and replay it | [`compile`] |
//! | train only an adapter | [`Lora`] |
//! | train, save and resume it | [`Optimizer`], [`AdamW`], [`Schedule`], [`Save`], [`Checkpoint`] |
//! | see and test what it sends | [`World::record`], [`strict`], [`verify`], [`Redistribution`] |
//! | work on one rank's piece | [`local_map`], [`collective`], [`Tensor`], [`Group`] |
//! | add an operator, a style, a wrapper or an optimizer | [`Rule`], [`DTensor::with_gradient`], [`testing`], [`Style`], [`Wrapper`], [`Formula`] |
//! | share memory with another library, or add a kernel | [`RawParts`], [`DlPack`], [`CustomKernel`] |
//! | run a Hugging Face checkpoint | [`models`] |
//!
//! | feature | adds |
//! |---|---|
//! | `cuda` | NVIDIA GPUs and NCCL. Their libraries are loaded at run time, so it builds anywhere |
//! | `hub` | `models::Source`, which downloads models from the Hugging Face hub |
//! | `tokenizer` | `models::Tokenizer`, between text and token ids; chat templates; and files of records |
//! | `mpi` | CPU ranks in several processes. It links the system's MPI |
//!
//! A program that follows the manual (the README, `docs/` and `examples/`) keeps working in later
//! versions, or gets an upgrade step in `CHANGELOG.md`. Checkpoints of every release open in all
//! later ones. Anything else may change, as may the `shardwise-*` crates that this one is made of.

#[cfg(any(test, doctest))]
mod manual;

pub use shardwise_dtensor::{
    Buffer, Compiled, CrossEntropy, DTensor, Dims, Extent, Generator, Keep, Layout, LossReduction,
    LossTerms, Mask, Operand, Operands, Piece, Placement, Placements, Redistribute, Redistributing,
    Redistribution, Rule, Shard, checkpoint, collective, compile, distribute_tensor,
    is_grad_enabled, local_map, no_grad, strict,
};
pub use shardwise_mesh::{
    Abort, Backend, Collective, CollectiveEvent, DeviceKind, DeviceMesh, Event, FakeWorld, Group,
    Handle, Launch, Log, MAX_AXES, MAX_RANKS, MeshShape, OperatorEvent, ReduceOp, Verify, World,
    launch, verify,
};
#[doc(inline)]
pub use shardwise_models as models;
pub use shardwise_parallel::{
    Action, AdamW, Checkpoint, Clip, ColwiseParallel, Copier, DataParallel, DeepCopy, Embedding,
    ExpertParallel, ExpertTensorParallel, Experts, Export, Formula, FullyShard, Init, Inner,
    LayerKind, LayerNorm, Level, Linear, Lora, MixedPrecision, Module, NarrowWire, Optim,
    Optimizer, OptimizerState, OutputFolder, Param, ParamGroup, Pipeline, PipelineSchedule,
    Pipelined, Plan, PrepareModuleInput, PrepareModuleOutput, Recompute, ReplicateOptions, Restore,
    RmsNorm, RowwiseParallel, Save, Saving, Schedule, Scope, SequenceParallel, Sgd, Site, State,
    Style, Submodule, Suggest, Timetable, Update, Visitor, Weights, Wrapper, check_replicas,
    clip_grad_norm, fully_shard, move_module, move_optimizer, parallelize_module, reduce_gradients,
    replicate, replicate_with, suggest_plan,
};
pub use shardwise_tensor::{
    Binary, CustomKernel, DType, Device, Distribution, DlPack, Element, Error, ErrorKind,
    KernelArgs, KernelSpec, Memory, RawParts, Reduction, Result, Scalar, Tensor, Unary, bf16,
    ensure, f16, usage,
};
#[cfg(feature = "cuda")]
pub use shardwise_tensor::{CudaDevice, CudaKernel, CudaLibrary, CudaReport};

/// A rank's context, which its other threads enter, and the labels that recordings and mismatch
/// reports take from it.
pub mod context {
    pub use shardwise_tensor::context::{Cause, Context, Phase, subject};
}

/// Checks of operators and redistributions against one device.
pub mod testing {
    pub use shardwise_dtensor::testing::{LayoutCheck, check_redistribution};
}

/// What most programs need.
pub mod prelude {
    #[doc(no_inline)]
    pub use crate::{
        AdamW, Checkpoint, Collective, ColwiseParallel, DTensor, DType, DeepCopy, DeviceKind,
        DeviceMesh, Embedding, FullyShard, Generator, Init, Keep, Launch, LayerNorm, Layout,
        Linear, Mask, Module, Optimizer, Param, Pipeline, Placement, Plan, PrepareModuleInput,
        PrepareModuleOutput, Recompute, Result, RmsNorm, RowwiseParallel, Save, Schedule, Scope,
        SequenceParallel, Sgd, Shard, Tensor, Weights, World, clip_grad_norm, compile,
        distribute_tensor, fully_shard, launch, no_grad, parallelize_module, replicate, strict,
        suggest_plan, verify,
    };
}
