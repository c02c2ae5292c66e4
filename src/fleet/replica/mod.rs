//! What the poller knows of one replica, and the candidates that follow from it.

mod spec;

use std::net::SocketAddr;
use std::sync::{Arc, LazyLock};

use futures_channel::{mpsc, oneshot};
use scheduler::Time;
use scheduler::adapters::Source;
use scheduler::candidate::Candidate;
use scheduler::engine::EngineKey;
use scheduler::health::{Health, Probe, Verdict};
use scheduler::loader::Loader;
use shard::clock;
use shard::table::pool::{AdapterNeed, Endpoint, cache_name};
use shard::wire::http::fields::write_field;

pub use self::spec::ReplicaSpec;
use super::engine::EngineState;
use super::identity::Identity;
use super::probe::{ModelCard, ProbeError};
use super::scrape::MetricsPage;
use crate::process::Task;

pub struct ReplicaState {
    pub name: String,
    pub spec: ReplicaSpec,
    /// By rank, and never empty.
    pub engines: Vec<EngineState>,
    endpoints: Vec<Arc<Endpoint>>,
    /// The one that last answered a probe.
    pub address: Option<SocketAddr>,
    pub health: Health,
    /// False until the first probe of a replica that the gateway starts with.
    starts_gradually: bool,
    /// By `expediter drain`.
    pub is_drained: bool,
    /// From the configuration. The replica stays listed until its last stream ends.
    pub is_removed: bool,
    pub loader: Loader<oneshot::Sender<bool>>,
    adapter_needs: mpsc::UnboundedSender<AdapterNeed>,
    /// Loads and unloads that have ended.
    pub adapter_calls: u64,
    listed_adapters: Vec<Source>,
    reported_slots: Option<u32>,
    /// The base models that the replica last listed.
    models: Option<Vec<ModelCard>>,
    start_time: Option<f64>,
    /// How often its cache has been lost.
    pub restarts: u64,
    pub identity: Identity,
    /// The count of `restarts` when `identity` was asked for. A restart may be an upgrade.
    pub identified_after: Option<u64>,
    /// As of the last probe.
    is_port_closed: bool,
    health_problem: Option<String>,
    pub models_problem: Option<String>,
    pub metrics_problem: Option<String>,
    pub task: Option<Task>,
}

impl ReplicaState {
    /// Also gives the far end of the channel by which shards ask for adapters.
    pub fn new(spec: ReplicaSpec, joins_serving_pool: bool) -> (Self, mpsc::UnboundedReceiver<AdapterNeed>) {
        let (adapter_needs, needs) = mpsc::unbounded();
        let mut state = Self {
            name: spec.name(),
            engines: vec![EngineState::new(&spec.name(), None, &spec.config)],
            spec,
            endpoints: Vec::new(),
            address: None,
            health: Health::default(),
            starts_gradually: joins_serving_pool,
            is_drained: false,
            is_removed: false,
            loader: Loader::default(),
            adapter_needs,
            adapter_calls: 0,
            listed_adapters: Vec::new(),
            reported_slots: None,
            models: None,
            start_time: None,
            restarts: 0,
            identity: Identity::default(),
            identified_after: None,
            is_port_closed: false,
            health_problem: Some("not probed yet".to_owned()),
            models_problem: None,
            metrics_problem: None,
            task: None,
        };
        state.set_adapter_slots();
        (state, needs)
    }

    /// Why the replica gets no requests, if it does not.
    pub fn problem(&self) -> Option<String> {
        if self.is_removed {
            return Some("removed".to_owned());
        }
        if self.is_drained {
            return Some("drained".to_owned());
        }
        if self.health.verdict() != Verdict::Up {
            return Some(self.health_problem.clone().unwrap_or_default());
        }
        if let Some(models) = &self.models
            && self.card().is_none()
        {
            let others: Vec<_> = models.iter().take(8).map(|card| &card.id).collect();
            return Some(format!("it does not serve `{}`, but {others:?}", self.spec.model));
        }
        None
    }

    pub fn problem_of(&self, engine: &EngineState) -> Option<String> {
        self.problem().or_else(|| engine.problem())
    }

    /// Carries what is known of the server over to its engines' candidates.
    pub fn refresh_candidates(&mut self, now: Time) {
        let is_up = self.problem().is_none();
        let context = self.card().and_then(|card| card.max_model_len);
        for engine in &mut self.engines {
            let is_asleep = engine.is_asleep();
            let candidate = &mut engine.candidate;
            candidate.set_healthy(is_up && !is_asleep, now);
            candidate.is_unresponsive = is_asleep || self.health.verdict() == Verdict::Unresponsive;
            candidate.context = context;
            candidate.is_local = self.spec.is_local;
            candidate.role = self.spec.config.role;
        }
    }

    pub fn healthy_engines(&self) -> usize {
        self.engines.iter().filter(|engine| engine.candidate.healthy).count()
    }

    /// Of the pool's model.
    pub fn card(&self) -> Option<&ModelCard> {
        self.models.iter().flatten().find(|card| card.id == self.spec.model)
    }

    /// A DNS name also stands for each of its replicas.
    pub fn is_called(&self, name: &str) -> bool {
        self.name == name || self.spec.config.url.to_string() == name
    }

    /// Every engine has the same adapters registered, so one is unloaded only if it is idle on all.
    pub fn sweep_adapters(&mut self, now: Time) {
        let candidates: Vec<_> = self.engines.iter().map(|engine| &engine.candidate).collect();
        self.loader.handle_tick(&candidates, &self.spec.adapters, now);
    }

    pub fn handle_adapter_call(&mut self, name: &str, succeeded: bool) {
        self.adapter_calls += 1;
        if succeeded {
            self.listed_adapters.retain(|source| source.name != name);
        }
        self.loader.handle_done(name, succeeded, clock::now());
    }

    /// The weights behind a name that the engine uses, which are the configured ones unless it lists others.
    fn adapter(&self, name: &str) -> Option<&Source> {
        self.listed_adapters.iter().find(|source| source.name == name).or_else(|| self.spec.adapter(name))
    }

    /// What shards file the blocks of the model or of one of its adapters under.
    pub fn cache_name(&self, adapter: Option<&str>) -> String {
        let unknown = |name: &str| Source { name: name.to_owned(), path: String::new() };
        let source = adapter.map(|name| self.adapter(name).cloned().unwrap_or_else(|| unknown(name)));
        cache_name(&self.spec.model, source.as_ref())
    }

    /// What this gateway still has on the replica.
    pub fn sequences(&self) -> u64 {
        self.engines.iter().map(|engine| engine.engine().ledger.load().sequences).sum()
    }

    pub fn handle_spec(&mut self, spec: ReplicaSpec) {
        for engine in &mut self.engines {
            engine.handle_config(&spec.config);
        }
        self.spec = spec;
        self.is_removed = false;
        self.set_keys();
        self.set_adapter_slots();
        self.rebuild_endpoints();
    }

    pub fn handle_health(&mut self, result: Result<SocketAddr, ProbeError>) {
        let probe = match &result {
            Ok(_) => Probe::Passed,
            Err(ProbeError::Refused(_) | ProbeError::Unreachable(_) | ProbeError::Status(..)) => Probe::Failed,
            Err(ProbeError::TimedOut(_) | ProbeError::Local(_) | ProbeError::Dropped(_) | ProbeError::Invalid(_)) => {
                Probe::Missed
            }
        };
        let last_output = self.engines.iter().filter_map(|engine| engine.engine().vitals.last_output()).max();
        self.health.handle_probe(probe, last_output, clock::now());
        // Without metrics, a closed port is the only sign of a restart that we get.
        let was_port_closed = self.is_port_closed;
        self.is_port_closed = matches!(result, Err(ProbeError::Refused(_))) && self.health.verdict() == Verdict::Down;
        if self.is_port_closed && !was_port_closed {
            self.handle_restart();
        }
        self.health_problem = result.as_ref().err().map(|error| format!("/health: {error}"));
        if let Ok(address) = result
            && self.address != Some(address)
        {
            self.address = Some(address);
            self.set_keys();
            self.rebuild_endpoints();
        }
        if !self.starts_gradually {
            self.starts_gradually = true;
            self.refresh_candidates(clock::now());
            for engine in &mut self.engines {
                engine.candidate.ramp_start = None;
            }
        }
    }

    /// `adapter_calls` is as of when the list was asked for.
    pub fn handle_models(&mut self, result: Result<Vec<ModelCard>, ProbeError>, adapter_calls: u64) {
        self.models_problem = result.as_ref().err().map(|error| format!("/v1/models: {error}"));
        let Ok(cards) = result else { return };
        let (adapters, bases): (Vec<_>, Vec<_>) = cards.into_iter().partition(|card| card.parent.is_some());
        self.models = Some(bases);
        // The list may be older than a load or an unload that has ended since.
        if adapter_calls != self.adapter_calls {
            return;
        }
        self.listed_adapters =
            adapters.into_iter().map(|card| Source::new(&card.id, &card.root.unwrap_or_default())).collect();
        self.loader.handle_listing(self.listed_adapters.clone(), clock::now());
    }

    pub fn handle_metrics(&mut self, result: Result<MetricsPage, ProbeError>, now: Time) {
        self.metrics_problem = result.as_ref().err().map(|error| format!("/metrics: {error}"));
        let Ok(mut page) = result else { return };
        if page.engines.is_empty() {
            self.metrics_problem = Some("/metrics: the page has none of vLLM's series".to_owned());
            return;
        }
        if !self.identity.heeds_rank() {
            page.merge_engines();
        }
        self.set_ranks(page.engines.keys().copied().collect());
        if self.shows_restart(&page) {
            self.handle_restart();
        }
        self.start_time = page.start_time;
        self.set_keys();
        self.reported_slots = page.adapter_slots.or(self.reported_slots);
        self.set_adapter_slots();
        for name in &page.running_adapters {
            self.loader.handle_running(name, now);
        }
        // The page does not say which of several engines runs an adapter.
        let mut running = Vec::new();
        if self.engines.len() == 1 {
            running = page.running_adapters.iter().filter_map(|name| self.adapter(name)).map(Source::id).collect();
        }
        for (engine, scrape) in self.engines.iter_mut().zip(page.engines.into_values()) {
            engine.handle_scrape(scrape, running.clone(), &self.spec.config);
        }
    }

    fn shows_restart(&self, page: &MetricsPage) -> bool {
        let has_new_process = self.start_time.is_some() && self.start_time != page.start_time;
        let mut engines = self.engines.iter().zip(page.engines.values());
        has_new_process || engines.any(|(engine, scrape)| engine.has_restarted(scrape))
    }

    /// Each engine of a data-parallel server is routed to by itself.
    fn set_ranks(&mut self, ranks: Vec<u32>) {
        let ranks = if ranks.len() == 1 { vec![None] } else { ranks.into_iter().map(Some).collect() };
        if self.engines.iter().map(|engine| engine.rank).eq(ranks.iter().copied()) {
            return;
        }
        self.engines = ranks.into_iter().map(|rank| EngineState::new(&self.name, rank, &self.spec.config)).collect();
        self.rebuild_endpoints();
    }

    /// In another fleet the same URL may be another process, and on loopback it is one of another host.
    fn set_keys(&mut self) {
        static BOOT_ID: LazyLock<String> =
            LazyLock::new(|| std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default());
        let is_loopback = self.address.is_some_and(|address| address.ip().is_loopback());
        let host = if is_loopback { BOOT_ID.trim() } else { "" };
        let process = match (self.start_time, self.address) {
            (Some(seconds), _) => ((seconds * 1e3) as u64).to_string(),
            (None, Some(address)) => address.to_string(),
            (None, None) => String::new(),
        };
        for EngineState { candidate, .. } in &mut self.engines {
            let name = &candidate.engine.name;
            candidate.key = EngineKey::of(&format!("{name}\n{}\n{host}\n{process}", self.spec.model));
        }
    }

    fn set_adapter_slots(&mut self) {
        let slots = self.reported_slots.or(self.spec.adapter_slots);
        for engine in &mut self.engines {
            engine.candidate.adapter_slots = slots;
        }
    }

    fn handle_restart(&mut self) {
        self.restarts += 1;
        for engine in &mut self.engines {
            engine.candidate.handle_restart();
        }
        self.listed_adapters.clear();
        self.loader.handle_listing(Vec::new(), clock::now());
    }

    fn rebuild_endpoints(&mut self) {
        let Some(address) = self.address else { return };
        let peer = self.spec.peer(address);
        self.endpoints.clear();
        for (place, engine) in self.engines.iter().enumerate() {
            let mut headers = self.spec.headers();
            if engine.rank.is_some() {
                // Metrics name an engine by its rank among all servers, but a request by its place on this one.
                write_field(&mut headers, shard::vllm::RANK_HEADER, place.to_string());
            }
            self.endpoints.push(Arc::new(Endpoint {
                peer: peer.clone(),
                base_path: self.spec.config.url.base_path().to_owned(),
                headers,
                adapter_needs: self.adapter_needs.clone(),
            }));
        }
    }

    /// None until the replica has answered once, since its address is not known before.
    pub fn candidates(&self) -> impl Iterator<Item = (Candidate, Arc<Endpoint>)> {
        let adapters = self.loader.registered();
        let candidate =
            move |engine: &EngineState| Candidate { adapters: adapters.clone(), ..engine.candidate.clone() };
        self.engines.iter().map(candidate).zip(self.endpoints.iter().cloned())
    }
}

#[cfg(test)]
mod tests;
