//! Modules, styles, data parallelism, optimizers and checkpoints, each against one device.

mod checkpoint;
mod checkpoint_faults;
mod data_parallel;
mod experts;
mod fully_shard;
mod modules;
mod optim;
mod outputs;
mod padding;
mod plans;
mod styles;
mod survive;
mod toy;
mod weights;
mod wrappers;
