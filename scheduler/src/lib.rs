//! Every decision that the gateway makes. Nothing here has a socket, a clock or a runtime:
//! callers pass the time in, so the same code runs on a shard and in virtual time.
//!
//! The scheduler routes to *engines*. A replica is one engine, unless it is data-parallel and has several.

pub mod adapters;
pub mod attempt;
pub mod background;
pub mod blocks;
pub mod candidate;
pub mod demand;
pub mod engine;
pub mod failings;
pub mod gossip;
pub mod health;
pub mod kv_events;
pub mod ledger;
pub mod loader;
pub mod patience;
pub mod prefix;
pub mod queue;
pub mod quota;
pub mod request;
pub mod retry;
pub mod review;
pub mod router;
pub mod scrape;
pub mod sessions;
pub mod sizing;
pub mod speed;
pub mod vitals;

mod census;
mod estimate;
mod feedback;
mod offers;
mod others;
mod overload;
mod scheduler;
#[cfg(test)]
mod testing;

use std::time::Duration;

pub use self::scheduler::{DEFAULT_HEADROOM, Scheduler};

/// A moment, counted from any origin that all callers in the process share.
pub type Time = Duration;

/// Forecasts are in seconds. One beyond a day is as good as a day.
fn seconds(seconds: f64) -> Duration {
    Duration::try_from_secs_f64(seconds.clamp(0.0, 86_400.0)).unwrap_or_default()
}

/// A quick hash of two words, the same in every process.
fn mix(a: u64, b: u64) -> u64 {
    let product = u128::from(a ^ 0x9e37_79b9_7f4a_7c15) * u128::from(b ^ 0xbf58_476d_1ce4_e5b9);
    (product >> 64) as u64 ^ product as u64
}

/// Of two in the middle, the lesser.
fn median(figures: &mut [f64]) -> Option<f64> {
    let middle = figures.len().checked_sub(1)? / 2;
    let (_, median, _) = figures.select_nth_unstable_by(middle, f64::total_cmp);
    Some(*median)
}
