//! Ranks, collectives and device meshes, for Shardwise.
