//! Keeps one tenant's small prompts from taking a shard away from the others.
//!
//! A shard tokenizes small bodies itself, in the order in which they come. Once that has taken half of its time,
//! those who have had some go to the workers, which take tenants in turn and yield to the shards.

use std::time::{Duration, Instant};

use ahash::AHashMap;
use scheduler::request::TenantId;

/// Half of this is the longest that a tenant waits for the others' prompts.
const WINDOW: Duration = Duration::from_millis(20);
/// What each tenant may have of a window, however busy the shard is: a few prompts.
const LEAST_SHARE: Duration = Duration::from_millis(1);
/// A longer time is more likely a pause of the whole thread than work.
const MAX_OWED: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct ReadingTime {
    window_end: Option<Instant>,
    total: Duration,
    by_tenant: AHashMap<TenantId, Duration>,
}

impl ReadingTime {
    pub fn is_left_for(&mut self, tenant: TenantId, now: Instant) -> bool {
        if self.window_end.is_none_or(|end| end <= now) {
            // What went beyond the last window's half is owed, or slow prompts would get a window each.
            let passed = self.window_end.map_or(WINDOW, |end| now - end + WINDOW);
            self.total = self.total.saturating_sub(passed / 2);
            self.window_end = Some(now + WINDOW);
            if self.total < WINDOW / 2 {
                self.by_tenant.clear();
            }
        }
        let has_spare_time = self.total < WINDOW / 2;
        has_spare_time || self.by_tenant.get(&tenant).is_none_or(|&had| had < LEAST_SHARE)
    }

    pub fn charge(&mut self, tenant: TenantId, time: Duration) {
        self.total = (self.total + time).min(MAX_OWED);
        *self.by_tenant.entry(tenant).or_default() += time;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_gets_half_of_the_shard_and_a_light_tenant_is_never_sent_away() {
        for cost in [100, 3_000, 30_000].map(Duration::from_micros) {
            let mut reading = ReadingTime::default();
            let start = Instant::now();
            let mut now = start;
            let mut flooded = Duration::ZERO;
            let mut light_is_due = now;
            while now < start + Duration::from_secs(10) {
                if reading.is_left_for(TenantId(1), now) {
                    reading.charge(TenantId(1), cost);
                    flooded += cost;
                    now += cost;
                }
                now += Duration::from_micros(10);
                if now >= light_is_due {
                    assert!(reading.is_left_for(TenantId(2), now));
                    reading.charge(TenantId(2), Duration::from_micros(200));
                    light_is_due = now + Duration::from_millis(50);
                }
            }
            assert!((4.5..5.1).contains(&flooded.as_secs_f64()), "{flooded:?} at {cost:?}");
        }
    }
}
