//! What the poller knows of one replica, and the candidates that follow from it.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use futures_channel::{mpsc, oneshot};
use rustls::pki_types::ServerName;
use scheduler::Time;
use scheduler::adapters::Source;
use scheduler::candidate::Candidate;
use scheduler::health::{Health, Probe, Verdict};
use scheduler::loader::Loader;
use shard::clock;
use shard::table::pool::{AdapterNeed, Endpoint, Peer, cache_name};
use shard::wire::http::fields::write_field;

use super::engine::EngineState;
use super::identity::Identity;
use super::probe::{Access, ModelCard, ProbeError, Prober};
use super::scrape::MetricsPage;
use crate::config::ReplicaConfig;
use crate::process::Task;

/// What the configuration says of one replica. A reload replaces it and leaves the rest.
#[derive(Clone)]
pub struct Spec {
    /// With the pool's defaults filled in.
    pub config: ReplicaConfig,
    /// Which of the host's addresses this is, where each is a replica.
    pub ip: Option<IpAddr>,
    pub model: String,
    pub adapters: Arc<[Source]>,
    pub adapter_slots: Option<u32>,
    pub follows_kv_events: bool,
    pub is_local: bool,
    pub access: Access,
    pub prober: Prober,
}

impl Spec {
    /// What `expediter drain` calls the replica. Records and metrics add `#RANK` if it is data-parallel.
    pub fn name(&self) -> String {
        self.ip.map_or_else(|| self.config.url.to_string(), |ip| self.config.url.at(ip).to_string())
    }

    pub fn adapter(&self, name: &str) -> Option<&Source> {
        self.adapters.iter().find(|source| source.name == name)
    }
}

pub struct ReplicaState {
    pub name: String,
    pub spec: Spec,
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
    /// From the configuration. It stays listed until its last stream ends.
    pub is_removed: bool,
    pub loader: Loader<oneshot::Sender<bool>>,
    adapter_needs: mpsc::UnboundedSender<AdapterNeed>,
    /// Loads and unloads that have ended.
    pub adapter_calls: u64,
    listed_adapters: Vec<Source>,
    reported_slots: Option<u32>,
    /// The base models that it last listed.
    models: Option<Vec<ModelCard>>,
    start_time: Option<f64>,
    /// How often its cache has been lost.
    pub restarts: u64,
    pub identity: Identity,
    /// The `restarts` that it had when that was asked for. A restart may be an upgrade.
    pub identified_after: Option<u64>,
    /// Its port, as of the last probe.
    is_closed: bool,
    health_problem: Option<String>,
    pub models_problem: Option<String>,
    pub metrics_problem: Option<String>,
    pub task: Option<Task>,
}

impl ReplicaState {
    /// Also gives the far end of the channel by which shards ask for adapters.
    pub fn new(spec: Spec, joins_serving_pool: bool) -> (Self, mpsc::UnboundedReceiver<AdapterNeed>) {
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
            is_closed: false,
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
        Some(match (self.health.verdict(), self.models.as_ref().filter(|_| self.card().is_none())) {
            _ if self.is_removed => "removed".to_owned(),
            _ if self.is_drained => "drained".to_owned(),
            (Verdict::Down | Verdict::Unresponsive, _) => self.health_problem.clone().unwrap_or_default(),
            (Verdict::Up, Some(others)) => {
                let others = Vec::from_iter(others.iter().take(8).map(|card| &card.id));
                format!("it does not serve `{}`, but {others:?}", self.spec.model)
            }
            (Verdict::Up, None) => return None,
        })
    }

    pub fn problem_of(&self, engine: &EngineState) -> Option<String> {
        self.problem().or_else(|| engine.problem())
    }

    /// Carries what is known of the server over to its engines' candidates.
    pub fn refresh_candidates(&mut self, now: Time) {
        let (is_up, context) = (self.problem().is_none(), self.card().and_then(|card| card.max_model_len));
        for engine in &mut self.engines {
            let (is_asleep, candidate) = (engine.is_asleep(), &mut engine.candidate);
            candidate.set_healthy(is_up && !is_asleep, now);
            candidate.is_unresponsive = is_asleep || self.health.verdict() == Verdict::Unresponsive;
            (candidate.context, candidate.is_local, candidate.role) =
                (context, self.spec.is_local, self.spec.config.role);
        }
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
        self.listed_adapters.retain(|source| !succeeded || source.name != name);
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

    pub fn handle_spec(&mut self, spec: Spec) {
        self.engines.iter_mut().for_each(|engine| engine.handle_config(&spec.config));
        (self.spec, self.is_removed) = (spec, false);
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
        let is_closed = matches!(result, Err(ProbeError::Refused(_))) && self.health.verdict() == Verdict::Down;
        if !std::mem::replace(&mut self.is_closed, is_closed) && is_closed {
            self.handle_restart();
        }
        self.health_problem = result.as_ref().err().map(|error| format!("/health: {error}"));
        if result.is_ok_and(|address| self.address.replace(address) != Some(address)) {
            self.rebuild_endpoints();
        }
        if !std::mem::replace(&mut self.starts_gradually, true) {
            self.refresh_candidates(clock::now());
            self.engines.iter_mut().for_each(|engine| engine.candidate.ramp_start = None);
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
        let Ok(mut scrape) = result else { return };
        if scrape.engines.is_empty() {
            return self.metrics_problem = Some("/metrics: the page has none of vLLM's series".to_owned());
        }
        if !self.identity.heeds_rank() {
            scrape.merge_engines();
        }
        self.set_ranks(&Vec::from_iter(scrape.engines.keys().copied()));
        let has_new_process = std::mem::replace(&mut self.start_time, scrape.start_time)
            .is_some_and(|time| Some(time) != scrape.start_time);
        if has_new_process
            || self.engines.iter().zip(scrape.engines.values()).any(|(engine, scrape)| engine.has_restarted(scrape))
        {
            self.handle_restart();
        }
        self.reported_slots = scrape.adapter_slots.or(self.reported_slots);
        self.set_adapter_slots();
        scrape.running_adapters.iter().for_each(|name| self.loader.handle_running(name, now));
        // The page does not say which engine runs them.
        let running = scrape.running_adapters.iter().filter(|_| self.engines.len() == 1);
        let running: Vec<_> = running.filter_map(|name| self.adapter(name)).map(Source::id).collect();
        for (engine, scrape) in self.engines.iter_mut().zip(scrape.engines.into_values()) {
            engine.handle_scrape(scrape, running.clone(), &self.spec.config);
        }
    }

    /// Each engine of a data-parallel server is routed to by itself.
    fn set_ranks(&mut self, ranks: &[u32]) {
        let ranks: Vec<_> = ranks.iter().map(|rank| (ranks.len() > 1).then_some(*rank)).collect();
        if !self.engines.iter().map(|engine| engine.rank).eq(ranks.iter().copied()) {
            self.engines =
                ranks.into_iter().map(|rank| EngineState::new(&self.name, rank, &self.spec.config)).collect();
            self.rebuild_endpoints();
        }
    }

    fn set_adapter_slots(&mut self) {
        let slots = self.reported_slots.or(self.spec.adapter_slots);
        self.engines.iter_mut().for_each(|engine| engine.candidate.adapter_slots = slots);
    }

    fn handle_restart(&mut self) {
        self.restarts += 1;
        self.engines.iter_mut().for_each(|engine| engine.candidate.handle_restart());
        self.listed_adapters.clear();
        self.loader.handle_listing(Vec::new(), clock::now());
    }

    fn rebuild_endpoints(&mut self) {
        let Some(address) = self.address else { return };
        let Spec { config: ReplicaConfig { url, .. }, access, .. } = &self.spec;
        let name = || ServerName::try_from(url.host().to_owned()).unwrap_or_else(|_| address.ip().into());
        let peer = Peer { address, tls: access.tls.clone().filter(|_| url.is_https()).map(|tls| (tls, name())) };
        let endpoint = |(index, engine): (usize, &EngineState)| {
            let mut headers = Vec::new();
            write_field(&mut headers, "host", url.authority());
            access
                .api_key
                .iter()
                .for_each(|key| write_field(&mut headers, "authorization", format!("Bearer {}", key.expose())));
            // Metrics name an engine by its rank among all servers, but a request by its place on this one.
            engine.rank.inspect(|_| write_field(&mut headers, shard::vllm::RANK_HEADER, index.to_string()));
            let (base_path, adapter_needs) = (url.base_path().to_owned(), self.adapter_needs.clone());
            Arc::new(Endpoint { peer: peer.clone(), base_path, headers, adapter_needs })
        };
        self.endpoints = self.engines.iter().enumerate().map(endpoint).collect();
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
