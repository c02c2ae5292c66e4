//! What a scrape adds to the ledger: the load that others sent, and how much KV sequences share.
//!
//! The ledger already knows our own requests, and sooner, so they are subtracted here. Ten streams
//! count as ten however often they are scraped.

use std::time::Duration;

use crate::Time;
use crate::adapters::AdapterId;
use crate::ledger::Load;
use crate::replica::Candidate;

/// An older scrape says nothing about the replica's load.
pub const TRUSTED_FOR: Duration = Duration::from_secs(5);
/// Bounds what a replica's counter can claim for one interval.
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
    pub running_adapters: Vec<AdapterId>,
}

#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
pub struct Observed {
    #[serde(skip)]
    pub at: Time,
    pub foreign: Foreign,
    /// The part of our requests' cached tokens that takes no room, because sequences share it.
    pub sharing: f64,
    /// The engine's count of prefill tokens and the ledger's, as of the same requests.
    #[serde(skip)]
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

impl Candidate {
    /// Call it as soon as the metrics arrive, since it compares them with the ledger as it is now.
    pub fn handle_scrape(&mut self, scrape: &Scrape, now: Time) {
        let own = self.replica.ledger.load();
        let all_sequences = scrape.running.saturating_add(scrape.waiting).min(u32::MAX.into());
        let sequences = all_sequences.saturating_sub(own.sequences);

        let usage = if scrape.kv_usage.is_nan() { 0.0 } else { scrape.kv_usage.clamp(0.0, 1.0) };
        let used = usage * self.capacity.map_or(0.0, |capacity| capacity.kv_tokens as f64);
        let used_by_us = used * (1.0 - sequences as f64 / all_sequences.max(1) as f64);
        let promised = own.kv_tokens.saturating_sub(own.prefill_tokens) as f64;
        let sharing = ((promised - used_by_us) / own.cached_tokens.max(1) as f64).clamp(0.0, 1.0);
        // Answers that outgrow what we expected of them count as foreign too.
        let kv_tokens = (used - used_by_us.min(promised)) as u64;

        let (prefill_tokens, prefill_totals) = self.foreign_prefill(scrape, own, now);
        self.replica.ledger.note_foreign_prefill(prefill_tokens, now);
        self.prefixes.note_unknown_tokens(prefill_tokens);
        for &adapter in &scrape.running_adapters {
            self.replica.slots.note_running(adapter, self.adapter_slots);
        }
        let foreign = Foreign { sequences, kv_tokens, prefill_tokens };
        self.observed = Some(Observed { at: now, foreign, sharing, prefill_totals });
    }

    /// The last scrape's findings, while they can be trusted.
    pub fn observed_at(&self, now: Time) -> Option<&Observed> {
        self.observed.as_ref().filter(|observed| now.saturating_sub(observed.at) <= TRUSTED_FOR)
    }

    fn foreign_prefill(&self, scrape: &Scrape, own: Load, now: Time) -> (u64, Option<(u64, u64)>) {
        let Some(begun) = scrape.prefill_tokens_total else { return (0, None) };
        let sent = self.replica.ledger.sent_prefill_tokens();
        let earlier = self.observed_at(now).and_then(|observed| observed.prefill_totals);
        let (begun_before, sent_before) = earlier.unwrap_or((begun, sent.wrapping_sub(own.prefill_tokens)));
        let (newly_begun, newly_sent) = (begun.saturating_sub(begun_before), sent.wrapping_sub(sent_before));
        // What we sent and the engine has yet to begin belongs to the next interval.
        let not_begun = newly_sent.saturating_sub(newly_begun).min(own.prefill_tokens);
        (newly_begun.saturating_sub(newly_sent).min(MAX_PREFILL_TOKENS), Some((begun, sent.wrapping_sub(not_begun))))
    }
}
