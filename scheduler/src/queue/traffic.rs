//! What the queue measures of itself: how fast it drains, and who fills it.

use std::time::Duration;

use crate::estimate::Rate;
use crate::request::TenantId;
use crate::{Time, mix, seconds};

/// Fewer grants than this say nothing about the pace.
const TELLING_GRANTS: u32 = 16;
/// Beyond this, the older half of the measurement is forgotten.
const PACE_MEMORY: Duration = Duration::from_secs(120);
/// Tenants that share a bucket count as one, which can only deny them a favour.
const TENANT_BUCKETS: usize = 1024;
/// A tenant is light if another asks for this many times as much.
const HEAVY_RATIO: f64 = 4.0;

/// The pace of grants since the queue was last empty.
#[derive(Default)]
pub(super) struct GrantPace {
    since: Time,
    tokens: u64,
    grants: u32,
}

impl GrantPace {
    pub fn starting(now: Time) -> Self {
        Self { since: now, ..Self::default() }
    }

    pub fn note_grant(&mut self, tokens: u64, now: Time) {
        let elapsed = now.saturating_sub(self.since);
        if elapsed > PACE_MEMORY {
            self.since = now - elapsed / 2;
            self.tokens /= 2;
        }
        self.tokens += tokens;
        self.grants = self.grants.saturating_add(1);
    }

    pub fn time_for(&self, tokens: u64, now: Time) -> Option<Duration> {
        if self.grants < TELLING_GRANTS {
            return None;
        }
        let per_token = now.saturating_sub(self.since).as_secs_f64() / self.tokens.max(1) as f64;
        Some(seconds(tokens as f64 * per_token))
    }
}

/// The tokens that each tenant has brought to the queue lately.
pub(super) struct TenantRates {
    rates: Box<[Rate<10_000>]>,
    heaviest: usize,
}

impl Default for TenantRates {
    fn default() -> Self {
        Self { rates: (0..TENANT_BUCKETS).map(|_| Rate::default()).collect(), heaviest: 0 }
    }
}

impl TenantRates {
    pub fn note_ticket(&mut self, tenant: TenantId, tokens: u64, now: Time) {
        let rate = &self.rates[bucket(tenant)];
        rate.add(tokens as f64, now);
        if rate.per_second(now) > self.rates[self.heaviest].per_second(now) {
            self.heaviest = bucket(tenant);
        }
    }

    pub fn is_light(&self, tenant: TenantId, now: Time) -> bool {
        self.rates[bucket(tenant)].per_second(now) * HEAVY_RATIO < self.rates[self.heaviest].per_second(now)
    }
}

fn bucket(tenant: TenantId) -> usize {
    mix(tenant.0, 0) as usize % TENANT_BUCKETS
}
