//! What the poller knows of one replica, and the row of the replica table that follows from it.

use std::net::SocketAddr;
use std::sync::Arc;

use scheduler::replica::{Candidate, Capacity, Replica};
use shard::http::fields::write_field;
use shard::table::Endpoint;

use super::probe::{ModelCard, ProbeError};
use super::scrape::{EngineScrape, Scrape};
use crate::config::{PoolConfig, ReplicaConfig};

/// Sizes the prefix map of a replica that reports nothing and has nothing configured.
const ASSUMED_CAPACITY: Capacity = Capacity { kv_tokens: 400_000, block_size: 16 };
/// A busy engine may miss a probe; a refused connection or an error status counts at once.
const MAX_MISSED_PROBES: u32 = 3;

pub struct ReplicaState {
    pub config: ReplicaConfig,
    pub shared: Arc<Replica>,
    model: String,
    pub capacity: Capacity,
    row: Candidate,
    pub endpoint: Option<Arc<Endpoint>>,
    missed_probes: u32,
    /// Why the replica gets no requests.
    health_problem: Option<String>,
    pub card: Option<ModelCard>,
    other_models: Option<Vec<String>>,
    pub models_problem: Option<String>,
    pub scrape: Option<Scrape>,
    pub metrics_problem: Option<String>,
}

impl ReplicaState {
    pub fn new(config: &ReplicaConfig, pool: &PoolConfig) -> Self {
        let mut config = config.clone();
        config.kv_tokens = config.kv_tokens.or(pool.kv_tokens);
        config.block_size = config.block_size.or(pool.block_size);
        let capacity = capacity(&config, None);
        let shared = Replica::new(config.url.to_string());
        Self {
            row: Candidate::new(Arc::clone(&shared), Some(capacity)),
            shared,
            config,
            model: pool.model.clone(),
            capacity,
            endpoint: None,
            missed_probes: 0,
            health_problem: Some("not probed yet".to_owned()),
            card: None,
            other_models: None,
            models_problem: None,
            scrape: None,
            metrics_problem: None,
        }
    }

    /// Why the replica gets no requests, if it does not.
    pub fn problem(&self) -> Option<String> {
        let wrong_model = |others: &Vec<String>| format!("it does not serve `{}`, but {others:?}", self.model);
        self.health_problem.clone().or_else(|| self.other_models.as_ref().map(wrong_model))
    }

    pub fn handle_health(&mut self, result: Result<SocketAddr, ProbeError>) {
        match result {
            Ok(address) => {
                (self.missed_probes, self.health_problem) = (0, None);
                if self.endpoint.as_ref().is_none_or(|endpoint| endpoint.address != address) {
                    let mut headers = Vec::new();
                    write_field(&mut headers, "host", self.config.url.authority());
                    let base_path = self.config.url.base_path().to_owned();
                    self.endpoint = Some(Arc::new(Endpoint { address, base_path, headers }));
                }
            }
            Err(error) => {
                self.missed_probes += 1;
                let is_certain = matches!(error, ProbeError::Unreachable(_) | ProbeError::Status(_));
                if is_certain && self.health_problem.is_none() {
                    self.forget_cache();
                }
                if is_certain || self.missed_probes >= MAX_MISSED_PROBES || self.health_problem.is_some() {
                    self.health_problem = Some(format!("/health: {error}"));
                }
            }
        }
    }

    pub fn handle_models(&mut self, result: Result<Vec<ModelCard>, ProbeError>) {
        self.models_problem = result.as_ref().err().map(|error| format!("/v1/models: {error}"));
        if let Ok(cards) = result {
            self.card = cards.iter().find(|card| card.id == self.model).cloned();
            self.other_models = self.card.is_none().then(|| cards.into_iter().take(8).map(|card| card.id).collect());
        }
    }

    pub fn handle_metrics(&mut self, result: Result<Scrape, ProbeError>) {
        self.metrics_problem = result.as_ref().err().map(|error| format!("/metrics: {error}"));
        let Ok(scrape) = result else { return };
        let sequences = scrape.engines.values().filter_map(|engine| Some(engine.running? + engine.waiting?));
        if let Some(running) = sequences.reduce(|a, b| a + b) {
            self.row.handle_scrape(&scheduler::scrape::Scrape { running, ..Default::default() }, shard::clock::now());
        }

        let capacity = capacity(&self.config, scrape.engines.values().next());
        let queries = |scrape: &Scrape| scrape.engines.values().filter_map(|engine| engine.prefix_queries).sum::<u64>();
        let has_restarted =
            |before: &Scrape| before.start_time != scrape.start_time || queries(&scrape) < queries(before);
        if std::mem::replace(&mut self.capacity, capacity) != capacity
            || self.scrape.as_ref().is_some_and(has_restarted)
        {
            self.forget_cache();
        }
        self.scrape = Some(scrape);
    }

    fn forget_cache(&mut self) {
        self.row.set_capacity(Some(self.capacity));
        self.row.handle_restart();
    }

    pub fn candidate(&self) -> Candidate {
        let healthy = self.health_problem.is_none() && self.other_models.is_none();
        // With no capacity, admission holds nothing back, and the engine's own queue does the waiting.
        Candidate { healthy, capacity: None, ..self.row.clone() }
    }
}

fn capacity(config: &ReplicaConfig, reported: Option<&EngineScrape>) -> Capacity {
    let kv_tokens = reported.and_then(|engine| engine.kv_tokens).or(config.kv_tokens.map(Into::into));
    let block_size = reported.and_then(|engine| engine.block_size).or(config.block_size.map(Into::into));
    Capacity {
        kv_tokens: kv_tokens.unwrap_or(ASSUMED_CAPACITY.kv_tokens),
        block_size: block_size.unwrap_or(ASSUMED_CAPACITY.block_size),
    }
}
