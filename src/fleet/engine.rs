//! One engine of a replica: what the router sees as one candidate. A data-parallel server has several.

use std::sync::Arc;

use scheduler::adapters::AdapterId;
use scheduler::candidate::Candidate;
use scheduler::engine::{Engine, Rotation};
use scheduler::failings::Failing;
use scheduler::scrape::Scrape;
use shard::clock;

use super::scrape::EngineScrape;
use super::subscription::Subscription;
use crate::config::ReplicaConfig;

/// Why an engine is out of rotation, by how it last failed.
pub fn ejection(engine: &Engine) -> String {
    let habit = engine.failings.latest().map_or("did worse than its peers", Failing::habit);
    format!("ejected, because it {habit}")
}

pub struct EngineState {
    /// Absent for a server with one engine.
    pub rank: Option<u32>,
    pub candidate: Candidate,
    /// The last one that succeeded.
    pub scrape: Option<EngineScrape>,
    pub kv_events: Subscription,
    /// The size of the blocks in its KV events, which for a hybrid model is not the one that it reports.
    published_block_size: Option<u32>,
}

impl EngineState {
    pub fn new(replica: &str, rank: Option<u32>, config: &ReplicaConfig) -> Self {
        let name = match rank {
            Some(rank) => format!("{replica}#{rank}"),
            None => replica.to_owned(),
        };
        let candidate = Candidate { healthy: false, ..Candidate::new(Engine::new(name), None) };
        let mut engine =
            Self { rank, candidate, scrape: None, kv_events: Subscription::default(), published_block_size: None };
        engine.handle_config(config);
        engine
    }

    pub fn handle_config(&mut self, config: &ReplicaConfig) {
        let (kv_tokens, block_size) = cache_size(config, self.scrape.as_ref());
        self.candidate.set_capacity(kv_tokens, self.published_block_size.or(block_size));
    }

    pub fn handle_published_block_size(&mut self, size: u32, config: &ReplicaConfig) {
        self.published_block_size = Some(size);
        self.handle_config(config);
    }

    /// Whether the engine's counters have started again.
    pub fn has_restarted(&self, scrape: &EngineScrape) -> bool {
        let before = self.scrape.as_ref().and_then(|last| last.prefix_queries);
        matches!((before, scrape.prefix_queries), (Some(before), Some(now)) if now < before)
    }

    pub fn handle_scrape(&mut self, scrape: EngineScrape, running_adapters: Vec<AdapterId>, config: &ReplicaConfig) {
        let (kv_tokens, block_size) = cache_size(config, Some(&scrape));
        self.candidate.set_capacity(kv_tokens, self.published_block_size.or(block_size));
        // A page without the gauges leaves the load unknown, which is not the same as none.
        if let Some(running) = scrape.running {
            let hits = scrape.prefix_hits.map(|hits| hits.saturating_add(scrape.external_hits.unwrap_or(0)));
            let prefill_tokens_total = scrape.prefix_queries.zip(hits).map(|(all, hits)| all.saturating_sub(hits));
            let load = Scrape {
                running,
                waiting: scrape.waiting.unwrap_or(0),
                kv_usage: scrape.kv_usage.unwrap_or(f64::NAN),
                prefill_tokens_total,
                tokens_total: scrape.tokens_total,
                running_adapters,
            };
            self.candidate.handle_scrape(&load, clock::now());
        }
        self.scrape = Some(scrape);
    }

    pub fn is_asleep(&self) -> bool {
        self.scrape.as_ref().is_some_and(|scrape| scrape.is_asleep)
    }

    /// Why the engine gets no requests although its server could take them.
    pub fn problem(&self) -> Option<String> {
        if self.is_asleep() {
            return Some("asleep".to_owned());
        }
        match self.candidate.rotation {
            Rotation::Ejected => Some(ejection(self.engine())),
            Rotation::In | Rotation::Trial => None,
        }
    }

    pub fn engine(&self) -> &Arc<Engine> {
        &self.candidate.engine
    }
}

/// The KV tokens and the block size that the engine reports, or else that the configuration gives.
pub fn cache_size(config: &ReplicaConfig, reported: Option<&EngineScrape>) -> (Option<u64>, Option<u32>) {
    let kv_tokens = reported.and_then(|engine| engine.kv_tokens).or(config.kv_tokens.map(Into::into));
    let block_size = reported.and_then(|engine| engine.block_size).or(config.block_size.map(Into::into));
    (kv_tokens, block_size)
}
