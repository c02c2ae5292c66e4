//! What a scrape adds to the ledger: the load that no gateway has told of, and how much KV sequences share.
//!
//! The ledger already knows the gateways' requests, and sooner, so they are subtracted here. Ten streams
//! count as ten however often they are scraped.

use std::time::Duration;

use crate::Time;
use crate::adapters::AdapterId;
use crate::census::{Census, Gauges};
use crate::engine::{Capacity, Engine};
use crate::ledger::Load;
use crate::vitals::{Activity, Presence};

/// An older scrape says nothing about the engine's load.
pub const TRUSTED_FOR: Duration = Duration::from_secs(5);
/// Bounds what an engine's counter can claim for one interval.
const MAX_PREFILL_TOKENS: u64 = 1 << 24;

/// One engine's metrics.
#[derive(Clone, Debug, Default)]
pub struct Scrape {
    pub running: u64,
    pub waiting: u64,
    /// From 0 to 1.
    pub kv_usage: f64,
    /// `prefix_cache_queries_total` less `prefix_cache_hits_total`: every prefill token begun.
    pub prefill_tokens_total: Option<u64>,
    /// `generation_tokens_total` and `prompt_tokens_total`, summed.
    pub tokens_total: Option<u64>,
    pub running_adapters: Vec<AdapterId>,
}

#[derive(Clone, Copy)]
pub struct Observed {
    pub foreign: Foreign,
    /// The part of our requests' cached tokens that takes no room, because sequences share it.
    pub sharing: f64,
    /// When the foreign prefill began, on average: halfway since the scrape before.
    pub(crate) prefill_began: Time,
    pub(crate) activity: Activity,
    pub(crate) census: Census,
    kv_usage: f64,
    tokens_total: Option<u64>,
    prefill_totals: Option<PrefillTotals>,
}

/// The engine's count of prefill tokens and the ledger's, as of the same requests.
#[derive(Clone, Copy)]
struct PrefillTotals {
    begun: u64,
    sent: u64,
}

/// Load that the ledger does not explain.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize)]
pub struct Foreign {
    pub sequences: u64,
    pub kv_tokens: u64,
    /// Prefill begun since the scrape before.
    pub prefill_tokens: u64,
}

impl Foreign {
    pub(crate) fn weight(&self) -> f64 {
        Load { sequences: self.sequences, kv_tokens: self.kv_tokens, ..Load::default() }.weight()
    }
}

impl Observed {
    pub(crate) fn new(
        scrape: &Scrape,
        earlier: Option<&Self>,
        engine: &Engine,
        capacity: Option<Capacity>,
        now: Time,
    ) -> Self {
        let known = engine.ledger.total_load();
        let all_sequences = scrape.running.saturating_add(scrape.waiting).min(u32::MAX.into());
        let sequences = all_sequences.saturating_sub(known.sequences);

        let usage = if scrape.kv_usage.is_nan() { 0.0 } else { scrape.kv_usage.clamp(0.0, 1.0) };
        let used = usage * capacity.map_or(0.0, |capacity| capacity.kv_tokens as f64);
        let used_by_us = used * (1.0 - sequences as f64 / all_sequences.max(1) as f64);
        // Pending prefill is weighed by its positions, so it may count for more tokens than it has.
        let unwritten = known.prefill_tokens.min(known.kv_tokens.saturating_sub(known.cached_tokens));
        let promised = (known.kv_tokens - unwritten) as f64;
        let spared = if scrape.kv_usage.is_nan() { 0.0 } else { promised - used_by_us };
        let sharing = (spared / known.cached_tokens.max(1) as f64).clamp(0.0, 1.0);
        // Answers that outgrow what we expected of them count as foreign too.
        let kv_tokens = (used - used_by_us.min(promised)) as u64;

        let (prefill_tokens, prefill_totals) =
            foreign_prefill(scrape, earlier, known, engine.ledger.total_sent_prefill_tokens());

        let gauges = Gauges {
            running: scrape.running,
            waiting: scrape.waiting,
            has_counters: scrape.tokens_total.is_some(),
            kv_usage: usage,
        };
        let earlier_census = earlier.map(|earlier| earlier.census).unwrap_or_default();
        let census = earlier_census.after(gauges, &engine.ledger, now);
        let activity = Activity {
            at: now,
            counted_at: counted_at(scrape, earlier, now),
            moved_at: moved_at(scrape, usage, earlier, now),
            covered_at: census.covered_at,
            matched_at: census.matched_at,
            presence: presence(scrape, all_sequences, engine.ledger.load()),
        };
        Self {
            foreign: Foreign { sequences, kv_tokens, prefill_tokens },
            sharing,
            prefill_began: earlier.map_or(now, |earlier| (earlier.activity.at + now) / 2),
            activity,
            census,
            kv_usage: usage,
            tokens_total: scrape.tokens_total,
            prefill_totals,
        }
    }
}

fn presence(scrape: &Scrape, all_sequences: u64, own: Load) -> Presence {
    if all_sequences == 0 {
        Presence::None
    } else if scrape.running >= own.sequences {
        Presence::Running
    } else if 2 * all_sequences < own.sequences {
        Presence::Few
    } else if scrape.waiting > 0 {
        Presence::Queueing
    } else {
        Presence::Most
    }
}

fn counted_at(scrape: &Scrape, earlier: Option<&Observed>, now: Time) -> Option<Time> {
    let total = scrape.tokens_total?;
    let Some(earlier) = earlier else { return Some(Time::ZERO) };
    if earlier.tokens_total.is_some_and(|before| before != total) {
        Some(now)
    } else {
        Some(earlier.activity.counted_at.unwrap_or(Time::ZERO))
    }
}

/// No token is counted during a long prefill, but each of its steps takes blocks.
fn moved_at(scrape: &Scrape, kv_usage: f64, earlier: Option<&Observed>, now: Time) -> Time {
    let Some(earlier) = earlier else { return now };
    let is_unchanged = earlier.tokens_total == scrape.tokens_total && earlier.kv_usage == kv_usage;
    if is_unchanged { earlier.activity.moved_at } else { now }
}

/// The foreign prefill tokens since the `earlier` scrape, and the totals to compare the next with.
fn foreign_prefill(
    scrape: &Scrape,
    earlier: Option<&Observed>,
    known: Load,
    sent: u64,
) -> (u64, Option<PrefillTotals>) {
    let Some(begun) = scrape.prefill_tokens_total else { return (0, None) };
    let before = earlier.and_then(|observed| observed.prefill_totals);
    let before = before.unwrap_or(PrefillTotals { begun, sent: sent.wrapping_sub(known.prefill_tokens) });
    let newly_begun = begun.saturating_sub(before.begun);
    let newly_sent = sent.wrapping_sub(before.sent);
    let foreign_tokens = newly_begun.saturating_sub(newly_sent).min(MAX_PREFILL_TOKENS);
    // What we sent and the engine has yet to begin belongs to the next interval.
    let not_begun = newly_sent.saturating_sub(newly_begun).min(known.prefill_tokens);
    (foreign_tokens, Some(PrefillTotals { begun, sent: sent.wrapping_sub(not_begun) }))
}
