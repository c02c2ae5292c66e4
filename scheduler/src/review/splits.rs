//! What a pool's split requests leave behind: the times of their transfers, and leases that nobody will read.

use std::time::Duration;

use super::fit::{Fit, Term};
use crate::Time;
use crate::feedback::Fetch;
use crate::ledger::Load;
use crate::scheduler::{AbandonedLease, Scheduler};
use crate::speed::Transfer;

/// With no transfer for this long, what was learned is forgotten. A slow spell would otherwise end splitting for good.
const MEMORY: Duration = Duration::from_secs(60);
/// Above this many tokens, an error is put down to the link's speed more than to its latency.
const FEW_TOKENS: f64 = 1_000.0;

#[derive(Default)]
pub(super) struct Splits {
    fit: Fit,
    has_news: bool,
    heard_at: Option<Time>,
    abandoned_leases: Vec<AbandonedLease>,
}

impl Splits {
    pub fn handle_fetch(&mut self, pool: &Scheduler, Fetch { tokens, other_seconds }: Fetch, seconds: f64) {
        let mut transfer = pool.transfer();
        let terms = [
            Term { coefficient: &mut transfer.base, amount: 1.0, doubt: FEW_TOKENS },
            Term { coefficient: &mut transfer.per_token, amount: tokens, doubt: 1.0 },
        ];
        self.fit.update(terms, other_seconds.min(seconds), seconds);
        pool.set_transfer(transfer);
        self.has_news = true;
    }

    pub fn handle_tick(&mut self, pool: &Scheduler, now: Time) {
        if self.has_news {
            self.has_news = false;
            self.heard_at = Some(now);
        } else if self.heard_at.is_some_and(|at| at + MEMORY < now) {
            self.heard_at = None;
            self.fit = Fit::default();
            pool.set_transfer(Transfer::USUAL);
        }
        while let Some(lease) = pool.abandoned_leases.pop() {
            self.abandoned_leases.push(lease);
        }
        for AbandonedLease { engine, kv_tokens, .. } in self.abandoned_leases.extract_if(.., |lease| lease.until <= now)
        {
            engine.ledger.subtract(Load { kv_tokens, ..Load::default() });
        }
    }
}
