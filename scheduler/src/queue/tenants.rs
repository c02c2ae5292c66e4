//! Who fills a pool's queues and who is served from them, on this gateway and on the others.

use std::time::Duration;

use crate::estimate::Rate;
use crate::others::{Claim, Waiter};
use crate::request::{Request, TenantId};
use crate::{Time, mix};

/// Tenants that share a bucket count as one, which can only deny them a favour.
const TENANT_BUCKETS: usize = 1024;
/// A tenant is light if another asks for this many times as much.
const HEAVY_RATIO: f64 = 4.0;
/// Tenants whose service is within this factor are level.
const LEVEL: f64 = 1.1;
/// Among one tenant's requests on different gateways, only a head start of this much gives a better claim.
const HEAD_START: Duration = Duration::from_secs(1);
/// A tenant that brings less work a second than this has left.
const NEGLIGIBLE: f64 = 1.0;

/// The tokens that each tenant has brought to this gateway's queue lately, and has had from it.
pub(super) struct TenantRates {
    buckets: Box<[Rates]>,
    heaviest: TenantId,
}

#[derive(Default)]
struct Rates {
    brought: Rate<10_000>,
    served: Rate<10_000>,
}

/// The same over all gateways.
pub(super) struct Standings<'a> {
    own: &'a TenantRates,
    elsewhere: &'a Elsewhere,
    now: Time,
}

/// The other gateways' claims, summed for each tenant.
#[derive(Default)]
pub(super) struct Elsewhere(Vec<Claim>);

impl Default for TenantRates {
    fn default() -> Self {
        Self { buckets: (0..TENANT_BUCKETS).map(|_| Rates::default()).collect(), heaviest: TenantId::default() }
    }
}

impl TenantRates {
    pub fn note_ticket(&mut self, tenant: TenantId, tokens: u64, now: Time) {
        self.of(tenant).brought.add(tokens as f64, now);
        if self.brought(tenant, now) > self.brought(self.heaviest, now) {
            self.heaviest = tenant;
        }
    }

    pub fn note_grant(&self, tenant: TenantId, tokens: u64, now: Time) {
        self.of(tenant).served.add(tokens as f64, now);
    }

    pub fn heaviest(&self, now: Time) -> Option<TenantId> {
        (self.brought(self.heaviest, now) > NEGLIGIBLE).then_some(self.heaviest)
    }

    pub fn claim(&self, tenant: TenantId, waiter: Option<Waiter>, now: Time) -> Claim {
        let served = self.of(tenant).served.per_second(now);
        Claim { tenant, brought: self.brought(tenant, now) as f32, served: served as f32, waiter }
    }

    pub fn with<'a>(&'a self, elsewhere: &'a Elsewhere, now: Time) -> Standings<'a> {
        Standings { own: self, elsewhere, now }
    }

    fn brought(&self, tenant: TenantId, now: Time) -> f64 {
        self.of(tenant).brought.per_second(now)
    }

    fn of(&self, tenant: TenantId) -> &Rates {
        &self.buckets[mix(tenant.0, 0) as usize % TENANT_BUCKETS]
    }
}

impl Elsewhere {
    pub fn of(claims: &[Claim]) -> Self {
        let mut sums = claims.to_vec();
        sums.sort_by_key(|claim| claim.tenant);
        sums.dedup_by(|claim, sum| {
            if claim.tenant != sum.tenant {
                return false;
            }
            sum.brought += claim.brought;
            sum.served += claim.served;
            sum.waiter = sum.waiter.max(claim.waiter);
            true
        });
        Self(sums)
    }

    fn find(&self, tenant: TenantId) -> Option<&Claim> {
        let index = self.0.binary_search_by_key(&tenant, |claim| claim.tenant).ok()?;
        self.0.get(index)
    }
}

impl Standings<'_> {
    pub fn is_light(&self, tenant: TenantId) -> bool {
        let limit = self.brought(tenant) * HEAVY_RATIO;
        let mut heavy = self.elsewhere.0.iter().map(|claim| claim.tenant).chain([self.own.heaviest]);
        heavy.any(|other| self.brought(other) > limit)
    }

    /// The requests on other gateways that one queue for all would try before this one.
    pub fn ahead_of(&self, request: &Request) -> impl Iterator<Item = Waiter> {
        self.elsewhere.0.iter().filter(|claim| self.goes_before(claim, request)).filter_map(|claim| claim.waiter)
    }

    fn goes_before(&self, claim: &Claim, request: &Request) -> bool {
        let Some(waiter) = claim.waiter else { return false };
        if waiter.priority != request.tier.priority {
            waiter.priority > request.tier.priority
        } else if claim.tenant != request.tenant {
            self.served(claim.tenant) * LEVEL < self.served(request.tenant)
        } else {
            Duration::from_millis(waiter.waited_ms.into()) > self.now.saturating_sub(request.since) + HEAD_START
        }
    }

    fn brought(&self, tenant: TenantId) -> f64 {
        let elsewhere = self.elsewhere.find(tenant).map_or(0.0, |claim| claim.brought);
        self.own.brought(tenant, self.now) + f64::from(elsewhere)
    }

    fn served(&self, tenant: TenantId) -> f64 {
        let elsewhere = self.elsewhere.find(tenant).map_or(0.0, |claim| claim.served);
        self.own.of(tenant).served.per_second(self.now) + f64::from(elsewhere)
    }
}
