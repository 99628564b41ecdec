//! Modules, styles, data parallelism, optimizers and checkpoints, each against one device.

mod optim;
