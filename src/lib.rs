//! The program around the shards: the command line, the configuration and the poller core.

mod admin;
mod check;
pub mod cli;
pub mod config;
mod control;
mod demo;
mod explain;
mod fleet;
pub mod hub;
mod key;
mod load;
mod logging;
mod panel;
pub mod process;
pub mod quota;
pub mod redis;
pub mod rig;
mod running;
mod secret;
mod serve;
mod sim;
mod spans;
mod tenant;
mod tenants;
pub mod tls;
mod tokenizers;
mod usage;
mod verify;

/// To the microsecond, so that it prints with three decimals at most.
fn millis(time: std::time::Duration) -> f64 {
    time.as_micros() as f64 / 1e3
}
