//! Distributed tensors with automatic differentiation, for Shardwise.
