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
        if std::mem::take(&mut self.has_news) {
            self.heard_at = Some(now);
        } else if self.heard_at.take_if(|at| *at + MEMORY < now).is_some() {
            self.fit = Fit::default();
            pool.set_transfer(Transfer::USUAL);
        }
        self.abandoned_leases.extend(std::iter::from_fn(|| pool.abandoned_leases.pop()));
        for AbandonedLease { engine, kv_tokens, .. } in self.abandoned_leases.extract_if(.., |lease| lease.until <= now)
        {
            engine.ledger.subtract(Load { kv_tokens, ..Load::default() });
        }
    }
}
