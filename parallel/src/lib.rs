//! Models as trees of parameters, and the ways to spread one over a mesh.
//!
//! | module | job |
//! |---|---|
//! | `pattern`, `target`, `skipped` | dotted paths with wildcards; changes to a layout; noticing a scope that never ran |
//! | `source`, `param`, `weights` | seeds and files, the [`Param`]s whose values come from them, and their names |
//! | `naming` | lists of parameters, in an order and under a name that ranks share |
//! | `scope`, `module` | the [`Wrapper`]s around a `forward`, and the tree of [`Module`]s, of which wrappers are part |
//! | `copy` | a second model with parameters of its own: [`DeepCopy`](trait@DeepCopy) |
//! | `layers` | the built-in layers |
//! | `experts` | a mixture of [`Experts`], and its styles |
//! | `style` | tensor parallelism, mixed precision, recomputation and adapters: styles, plans and [`parallelize_module`] |
//! | `shapes`, `suggest` | a rank that has only shapes, on which [`suggest_plan`] searches those styles for any module |
//! | `data` | data parallelism: [`replicate`] and [`fully_shard`] |
//! | `pipeline` | micro-batches, and a [`Pipeline`] of stages |
//! | `replicas` | [`check_replicas`] |
//! | `survive` | moves a replicated model to the ranks that outlive a failure |
//! | `optim` | [`Optimizer`]s with sharded state, schedules and clipping |
//! | `checkpoint` | [`Save`] on one mesh and [`Restore`] on any other; [`Export`] whole weights |

// The derive names this crate as its users do.
extern crate self as shardwise_parallel;

mod checkpoint;
mod copy;
mod data;
mod experts;
mod layers;
mod module;
mod naming;
mod optim;
mod param;
mod pattern;
mod pipeline;
mod replicas;
mod scope;
mod shapes;
mod skipped;
mod source;
mod style;
mod suggest;
mod survive;
mod target;
mod weights;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use checkpoint::{Checkpoint, Export, OutputFolder, Restore, Save, Saving};
pub use copy::{Copier, DeepCopy};
pub use data::{
    DataParallel, FullyShard, ReplicateOptions, fully_shard, replicate, replicate_with,
};
pub use experts::{ExpertParallel, ExpertTensorParallel, Experts};
pub use layers::{Embedding, LayerNorm, Linear, RmsNorm};
pub use module::{LayerKind, Module, Submodule, Visitor};
pub use optim::{
    AdamW, Clip, Formula, Optim, Optimizer, OptimizerState, ParamGroup, Schedule, Sgd, State,
    Update, clip_grad_norm, reduce_gradients,
};
pub use param::Param;
pub use pipeline::{Action, Pipeline, PipelineSchedule, Pipelined, Timetable};
pub use replicas::check_replicas;
pub use scope::{Inner, Level, Scope, Wrapper};
pub use shardwise_derive::{DeepCopy, Module};
pub use shardwise_tensor::Result;
pub use source::Init;
pub use style::{
    ColwiseParallel, Lora, MixedPrecision, NarrowWire, Plan, PrepareModuleInput,
    PrepareModuleOutput, Recompute, RowwiseParallel, SequenceParallel, Site, Style,
    parallelize_module,
};
pub use suggest::{Suggest, suggest_plan};
pub use survive::{move_module, move_optimizer};
pub use weights::Weights;

/// What the crate of models builds on. Users see none of it, and it may change freely.
pub mod seam {
    pub use crate::pipeline::{DryStep, micro_batching, stage_count};
    pub use crate::shapes::on_shapes;
}

/// Locks `mutex` even after a panic: what is locked in this crate is replaced whole.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
