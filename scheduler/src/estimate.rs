//! Figures that every shard reads and adjusts without locks.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use crate::Time;

/// Of two racing updates one may be lost, which costs an estimate nothing.
#[derive(Default)]
pub struct Estimate(AtomicU32);

impl Estimate {
    pub fn new(value: f64) -> Self {
        Self(AtomicU32::new((value as f32).to_bits()))
    }

    pub fn get(&self) -> f64 {
        f32::from_bits(self.0.load(Relaxed)).into()
    }

    pub fn set(&self, value: f64) {
        self.0.store((value as f32).to_bits(), Relaxed);
    }

    /// Moves `gain` of the way to `sample`, and returns the new value.
    pub fn approach(&self, sample: f64, gain: f64) -> f64 {
        let value = self.get() + gain * (sample - self.get());
        self.set(value);
        value
    }
}

/// An amount per second, in which the past fades with a time constant of `WINDOW_MS`.
///
/// The high half is the rate, and the low half the millisecond at which it held.
#[derive(Default)]
pub struct Rate<const WINDOW_MS: u32>(AtomicU64);

impl<const WINDOW_MS: u32> Rate<WINDOW_MS> {
    /// The most by which one core's reading of the clock may trail another's.
    const SKEW_MS: u32 = 60_000;

    pub fn per_second(&self, now: Time) -> f64 {
        Self::faded(self.0.load(Relaxed), now).into()
    }

    pub fn add(&self, amount: f64, now: Time) {
        self.0.update(Relaxed, Relaxed, |packed| {
            let rate = Self::faded(packed, now) + (amount * 1e3 / f64::from(WINDOW_MS)) as f32;
            u64::from(rate.to_bits()) << 32 | u64::from(millis(now))
        });
    }

    fn faded(packed: u64, now: Time) -> f32 {
        let elapsed_ms = millis(now).wrapping_sub(packed as u32);
        let elapsed_ms = if elapsed_ms > u32::MAX - Self::SKEW_MS { 0 } else { elapsed_ms };
        // (1 − x/64)⁶⁴ is within 0.005 of e⁻ˣ, and several times quicker.
        let root = (1.0 - elapsed_ms as f32 * (1.0 / 64.0 / WINDOW_MS as f32)).max(0.0);
        let fading = (0..6).fold(root, |power, _| power * power);
        f32::from_bits((packed >> 32) as u32) * fading
    }
}

/// Wraps after 49 days.
fn millis(time: Time) -> u32 {
    (time.as_secs() as u32).wrapping_mul(1_000).wrapping_add(time.subsec_millis())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::ms;

    #[test]
    fn a_rate_settles_and_fades_even_as_its_clock_wraps() {
        let rate = Rate::<1000>::default();
        let start = u64::from(u32::MAX) - 5_000;
        for tick in 0..1000 {
            rate.add(2.0, ms(start + tick * 10));
        }
        assert!((rate.per_second(ms(start + 10_000)) - 200.0).abs() < 2.0);
        assert!(rate.per_second(ms(start + 9_000)) < 205.0);
        assert!(rate.per_second(ms(start + 20_000)) < 0.1);
    }
}
