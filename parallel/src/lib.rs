//! Modules, parallel styles, optimizers and checkpoints, for Shardwise.
