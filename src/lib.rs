//! The program around the shards: the command line, the configuration and the poller core.

mod admin;
pub mod cli;
pub mod config;
mod fleet;
pub mod hub;
mod logging;
mod serve;
