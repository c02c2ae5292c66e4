//! Whether a failed attempt may be made again on another engine.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::request::TenantId;
use crate::{Time, mix};

/// Credit is counted in thousandths of a retry.
const RETRY: u64 = 1000;
/// What the credit gains each millisecond with no traffic at all: ten retries a second.
const FLOOR_PER_MILLISECOND: u64 = 10;
const TENANT_BUCKETS: usize = 32;
/// Enough to get past a lost zone before the probes have noticed it.
const MAX_ATTEMPTS: u32 = 8;
/// A request that has broken two engines is not offered a third.
const MAX_BREAKS: u32 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    /// The request itself is wrong, and would fail anywhere.
    Request,
    /// The engine never saw the request.
    Unreachable,
    /// The engine lost it, or stalled before it gave any output.
    Lost,
    /// The engine declined it: its queue is full, or it lacks the adapter.
    Declined,
    /// The engine took it and broke, which may be the doing of either.
    Broke,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RetryPolicy {
    /// The retries that each request earns.
    pub ratio: f64,
    /// The most that can be saved up: enough for all the requests on one lost engine.
    pub burst: u32,
}

impl Default for RetryPolicy {
    fn default() -> Self {
        Self { ratio: 0.2, burst: 1000 }
    }
}

/// One for each pool, to keep retries from multiplying an outage.
#[derive(Default)]
pub struct RetryCredit {
    /// The pool may owe two bursts and a tenant only one, so that no tenant's bad requests use up the others' retries.
    pool: Credit,
    tenants: [Credit; TENANT_BUCKETS],
}

impl RetryCredit {
    /// Only reads while nothing is owed.
    pub fn note_request(&self, tenant: TenantId, policy: RetryPolicy) {
        for credit in [&self.pool, self.of(tenant)] {
            credit.earn((policy.ratio * RETRY as f64) as u64);
        }
    }

    pub fn spend(&self, tenant: TenantId, policy: RetryPolicy, now: Time) -> bool {
        let burst = u64::from(policy.burst);
        self.of(tenant).spend(burst, now) && self.pool.spend(2 * burst, now)
    }

    fn of(&self, tenant: TenantId) -> &Credit {
        &self.tenants[mix(tenant.0, 0) as usize % TENANT_BUCKETS]
    }
}

#[derive(Default)]
struct Credit {
    /// What has been spent and not yet earned back, so that a new credit is full.
    debt: AtomicU64,
    /// In milliseconds.
    floor_paid_until: AtomicU64,
}

impl Credit {
    fn spend(&self, burst: u64, now: Time) -> bool {
        let now = now.as_millis() as u64;
        let paid_until = self.floor_paid_until.fetch_max(now, Relaxed);
        self.earn(now.saturating_sub(paid_until) * FLOOR_PER_MILLISECOND);
        let borrow = |debt: u64| Some(debt + RETRY).filter(|debt| *debt <= burst * RETRY);
        self.debt.fetch_update(Relaxed, Relaxed, borrow).is_ok()
    }

    fn earn(&self, credit: u64) {
        let _ = self.debt.fetch_update(Relaxed, Relaxed, |debt| (debt > 0).then(|| debt.saturating_sub(credit)));
    }
}

/// The failures of one request.
#[derive(Default, PartialEq)]
pub struct Failures {
    attempts: u32,
    breaks: u32,
}

impl Failures {
    /// Notes a failure, and says whether to try again. An attempt that cost no engine anything is free.
    pub fn may_retry(&mut self, fault: Fault, spend: impl FnOnce() -> bool) -> bool {
        self.attempts += 1;
        if fault == Fault::Broke {
            self.breaks += 1;
        }
        if self.attempts >= MAX_ATTEMPTS || self.breaks >= MAX_BREAKS {
            return false;
        }
        match fault {
            Fault::Request => false,
            Fault::Unreachable | Fault::Lost => true,
            Fault::Declined | Fault::Broke => spend(),
        }
    }

    /// Whether the request has broken on as many engines as it may, and no more.
    pub fn has_just_broken_out(&self) -> bool {
        self.breaks == MAX_BREAKS
    }

    /// Whether the present attempt may be given up for another. If not, waiting is all that is left.
    pub fn has_attempts_left(&self) -> bool {
        self.attempts + 1 < MAX_ATTEMPTS
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_outage_gets_the_burst_and_then_only_what_is_earned() {
        let credit = RetryCredit::default();
        let policy = RetryPolicy { ratio: 0.2, burst: 50 };
        let retried = |_: &u32| {
            credit.note_request(TenantId(1), policy);
            credit.spend(TenantId(1), policy, Time::ZERO)
        };
        assert_eq!((0..1001).filter(retried).count(), 50 + 200);
        assert_eq!((0..100).filter(|_| credit.spend(TenantId(1), policy, Time::from_secs(1))).count(), 10);
        assert_eq!((0..100).filter(|_| credit.spend(TenantId(2), policy, Time::from_secs(1))).count(), 50);
    }

    #[test]
    fn each_fault_has_its_own_number_of_retries() {
        let retries = |fault, has_credit| {
            let mut failures = Failures::default();
            (0..100).take_while(|_| failures.may_retry(fault, || has_credit)).count()
        };
        let faults = [Fault::Request, Fault::Unreachable, Fault::Declined, Fault::Broke];
        assert_eq!(faults.map(|fault| retries(fault, true)), [0, 7, 7, 1]);
        assert_eq!(faults.map(|fault| retries(fault, false)), [0, 7, 0, 0]);
    }
}
