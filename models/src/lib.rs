//! Language models with their parallel plans, for Shardwise.
