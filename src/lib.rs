//! The program around the shards: the command line, the configuration and the poller core.

mod admin;
mod batches;
mod bills;
pub mod cli;
pub mod config;
pub mod fleet;
pub mod process;
mod records;
pub mod redis;
mod serve;
mod sign_in;
mod table;
pub mod tenants;

/// To the microsecond, so that it prints with three decimals at most.
fn millis(time: std::time::Duration) -> f64 {
    time.as_micros() as f64 / 1e3
}
