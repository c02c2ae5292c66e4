//! The program around the shards: the command line, the configuration and the poller core.

mod admin;
pub mod cli;
pub mod config;
mod demo;
mod fleet;
pub mod hub;
mod load;
mod logging;
pub mod quota;
pub mod redis;
mod serve;
mod sim;
mod tls;
pub mod usage;
mod verify;
