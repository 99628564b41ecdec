//! Modules, styles, data parallelism, optimizers and checkpoints, each against one device.

mod data_parallel;
mod experts;
mod fully_shard;
mod optim;
mod survive;
mod toy;
