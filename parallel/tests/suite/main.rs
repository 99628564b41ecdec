//! Modules, styles, data parallelism, optimizers and checkpoints, each against one device.

mod checkpoint;
mod checkpoint_faults;
mod data_parallel;
mod experts;
mod fully_shard;
mod optim;
mod survive;
mod toy;
