//! The load generator, and the simulated vLLM fleet that it can be aimed at.

pub mod child;
pub mod cpus;
pub mod engine;
pub mod load;
pub mod process;
pub mod sim;
pub mod spread;
pub mod workload;
