//! The program around the shards.

pub mod hub;
