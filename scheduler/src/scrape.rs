//! What a scrape adds to the ledger: the load that others sent, and how much KV sequences share.
//!
//! The ledger already knows our own requests, and sooner, so they are subtracted here. Ten streams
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
    /// The engine's count of prefill tokens and the ledger's, as of the same requests.
    prefill_totals: Option<(u64, u64)>,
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
        let own = engine.ledger.load();
        let all_sequences = scrape.running.saturating_add(scrape.waiting).min(u32::MAX.into());
        let sequences = all_sequences.saturating_sub(own.sequences);

        let usage = if scrape.kv_usage.is_nan() { 0.0 } else { scrape.kv_usage.clamp(0.0, 1.0) };
        let used = usage * capacity.map_or(0.0, |capacity| capacity.kv_tokens as f64);
        let used_by_us = used * (1.0 - sequences as f64 / all_sequences.max(1) as f64);
        let promised = own.kv_tokens.saturating_sub(own.prefill_tokens) as f64;
        let sharing = ((promised - used_by_us) / own.cached_tokens.max(1) as f64).clamp(0.0, 1.0);
        // Answers that outgrow what we expected of them count as foreign too.
        let kv_tokens = (used - used_by_us.min(promised)) as u64;

        let (prefill_tokens, prefill_totals) =
            foreign_prefill(scrape, earlier, own, engine.ledger.sent_prefill_tokens());
        let presence = match all_sequences {
            0 => Presence::None,
            _ if scrape.running >= own.sequences => Presence::Running,
            all if 2 * all < own.sequences => Presence::Few,
            _ if scrape.waiting > 0 => Presence::Queueing,
            _ => Presence::Most,
        };
        let counted_at = scrape.tokens_total.map(|total| match earlier {
            Some(Self { tokens_total: Some(before), .. }) if *before != total => now,
            _ => earlier.and_then(|earlier| earlier.activity.counted_at).unwrap_or_default(),
        });
        // No token is counted during a long prefill, but each of its steps takes blocks.
        let moved_at = match earlier {
            Some(earlier) if earlier.tokens_total == scrape.tokens_total && earlier.kv_usage == usage => {
                earlier.activity.moved_at
            }
            _ => now,
        };
        let gauges =
            Gauges { running: scrape.running, waiting: scrape.waiting, has_counters: scrape.tokens_total.is_some() };
        let census = earlier.map(|earlier| earlier.census).unwrap_or_default().after(gauges, &engine.ledger, now);
        let Census { covered_at, matched_at, .. } = census;
        Self {
            foreign: Foreign { sequences, kv_tokens, prefill_tokens },
            sharing,
            prefill_began: earlier.map_or(now, |earlier| (earlier.activity.at + now) / 2),
            activity: Activity { at: now, counted_at, moved_at, covered_at, matched_at, presence },
            census,
            kv_usage: usage,
            tokens_total: scrape.tokens_total,
            prefill_totals,
        }
    }
}

fn foreign_prefill(scrape: &Scrape, earlier: Option<&Observed>, own: Load, sent: u64) -> (u64, Option<(u64, u64)>) {
    let Some(begun) = scrape.prefill_tokens_total else { return (0, None) };
    let earlier = earlier.and_then(|observed| observed.prefill_totals);
    let (begun_before, sent_before) = earlier.unwrap_or((begun, sent.wrapping_sub(own.prefill_tokens)));
    let (newly_begun, newly_sent) = (begun.saturating_sub(begun_before), sent.wrapping_sub(sent_before));
    // What we sent and the engine has yet to begin belongs to the next interval.
    let not_begun = newly_sent.saturating_sub(newly_begun).min(own.prefill_tokens);
    (newly_begun.saturating_sub(newly_sent).min(MAX_PREFILL_TOKENS), Some((begun, sent.wrapping_sub(not_begun))))
}
