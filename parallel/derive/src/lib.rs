//! The Module derive of Shardwise.
