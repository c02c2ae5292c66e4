//! The strictest target among the tiers that have used a pool lately.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use crate::Time;

/// How long after a tier's last request lower tiers still leave room for it.
const PROTECTION: Duration = Duration::from_secs(30);

/// The target's microseconds are in the high half, and the second at which it lapses in the low.
/// The word is written about once a second, so every core keeps it cached.
#[derive(Default)]
pub(super) struct Strictest(AtomicU64);

impl Strictest {
    /// The least of `target` and the one that is held. If `target` is the least, it is held from now on.
    pub fn including(&self, target: Option<Duration>, now: Time) -> Option<Duration> {
        let packed = self.0.load(Relaxed);
        let held_micros = packed >> 32;
        let is_held = now.as_secs() < packed & u64::from(u32::MAX);
        let Some(target) = target else {
            return is_held.then(|| Duration::from_micros(held_micros));
        };
        let micros = target.as_micros().min(u32::MAX.into()) as u64;
        if is_held && held_micros < micros {
            return Some(Duration::from_micros(held_micros));
        }
        let renewed = micros << 32 | u64::from((now + PROTECTION).as_secs() as u32);
        if renewed != packed {
            self.0.store(renewed, Relaxed);
        }
        Some(target)
    }
}
