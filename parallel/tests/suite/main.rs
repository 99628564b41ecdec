//! Modules, styles, data parallelism, optimizers and checkpoints, each against one device.

mod checkpoint;
mod checkpoint_background;
mod checkpoint_faults;
mod checkpoint_lists;
mod copy;
mod data_parallel;
mod experts;
mod formulas;
mod fully_shard;
mod lora;
mod modules;
mod non_trainable;
mod optim;
mod outputs;
mod padding;
mod plans;
mod recompute;
mod styles;
mod suggest;
mod survive;
mod toy;
mod weights;
mod wrappers;
