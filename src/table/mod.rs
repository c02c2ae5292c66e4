//! The configuration in force, and all that follows from it. This is the only writer of the shards' table.

pub mod discover;
mod drains;
mod handover;
pub mod listings;
mod models;
mod settling;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::SystemTime;

use anyhow::{Context, Result};
use shard::Gateway;
use shard::table::Table;
use shard::wire::proxy::Proxies;

use crate::config::{Config, ReplicaUrl};
use crate::fleet::{Fleet, TokenizerState};
use crate::process::Task;
use crate::records::JournalWriter;
use crate::records::spans::Exporter;
use crate::tenants::Tenants;

pub struct Running {
    pub gateway: Arc<Gateway>,
    pub fleet: Fleet,
    pub tenants: Arc<Tenants>,
    pub journal: Option<JournalWriter>,
    pub exporter: Option<Exporter>,
    /// In records and spans.
    pub name: String,
    _following: Task,
    saving_drains: tokio::sync::Mutex<()>,
    created: u64,
    /// Locked only on the poller core, and never across an await.
    inner: Mutex<Inner>,
}

/// What an upgrade carries over, since the file does not say it.
#[derive(Clone, Default)]
pub struct Inheritance {
    pub drained: BTreeSet<String>,
    pub had_tenants: bool,
}

#[derive(Default)]
struct Inner {
    tls: Option<Arc<rustls::ServerConfig>>,
    /// Replicas given by `--replica` that have not said what they serve, and why.
    undiscovered: BTreeMap<String, String>,
}

impl Running {
    /// It has the tenants and the journal of `config`, but none of its pools until that is applied.
    pub fn new(gateway: Arc<Gateway>, config: &Config, inheritance: Inheritance) -> Result<Arc<Self>> {
        let host = || rustix::system::uname().nodename().to_string_lossy().into_owned();
        let name = config.server.name.clone().unwrap_or_else(host);
        let journal = JournalWriter::start(&config.usage, &name).context("[usage]")?;
        let exporter =
            config.tracing.as_ref().map(|tracing| Exporter::start(tracing, &name)).transpose().context("[tracing]")?;
        let tenants = Arc::new(Tenants::open(Arc::clone(&gateway), Arc::new(config.clone()), inheritance.had_tenants)?);
        let followed = Arc::clone(&tenants);
        let running = Arc::new_cyclic(|running: &Weak<Self>| {
            let running = running.clone();
            let on_tokenizer = move || {
                if let Some(running) = running.upgrade() {
                    running.publish();
                }
            };
            Self {
                gateway,
                fleet: Fleet::new(Arc::new(on_tokenizer)),
                tenants,
                journal,
                exporter,
                name,
                _following: Task::spawn(async move { followed.follow().await }),
                saving_drains: Default::default(),
                created: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(),
                inner: Mutex::default(),
            }
        });
        running.fleet.inherit_drained(inheritance.drained);
        running.restore_drains();
        Ok(running)
    }

    fn lock(&self) -> MutexGuard<'_, Inner> {
        self.inner.lock().expect("a panic on the poller core ends the process")
    }

    pub fn config(&self) -> Arc<Config> {
        self.fleet.config()
    }

    pub fn hand_over(&self) -> Inheritance {
        Inheritance { drained: self.fleet.drained(), had_tenants: self.tenants.has_had_tenants() }
    }

    /// What an operator would not expect of the configuration in force.
    pub fn warnings(&self) -> Vec<String> {
        let (config, mut warnings) = (self.config(), Vec::new());
        warnings.extend(config.notes.iter().map(|[note, _]| note.clone()));
        if self.tenants.served().is_empty() {
            warnings
                .push("no tenant is left, so nobody is let in; `allow_anonymous = true` would let anyone in".into());
        }
        warnings.extend(self.tenants.problems());
        for pool in self.fleet.pools() {
            let (name, pool) = (&pool.name, pool.lock());
            let listed = || pool.replicas.iter().filter(|replica| !replica.is_removed);
            if listed().all(|replica| replica.problem().is_some()) {
                let example = listed().find_map(|replica| Some(format!(" ({}: {})", replica.name, replica.problem()?)));
                warnings.push(format!("[pools.{name}] has no replica in rotation{}", example.unwrap_or_default()));
            }
        }
        warnings
    }

    pub fn undiscovered(&self) -> BTreeMap<String, String> {
        self.lock().undiscovered.clone()
    }

    pub fn note_undiscovered(&self, url: &ReplicaUrl, cause: Option<String>) {
        let undiscovered = &mut self.lock().undiscovered;
        let Some(cause) = cause else { return drop(undiscovered.remove(&url.to_string())) };
        if undiscovered.insert(url.to_string(), cause.clone()).is_none() {
            tracing::warn!(replica = %url, cause, "a replica has not said which model it serves");
        }
    }

    /// Puts `config` in force, and returns once each new replica has been polled.
    /// If it fails, nothing has changed. Calls must not overlap.
    pub async fn apply(&self, config: Config) -> Result<()> {
        config.check()?;
        config.poller.warning().inspect(|warning| tracing::warn!("{warning}"));
        config.notes.iter().for_each(|[note, _]| tracing::warn!("{note}"));
        let tls =
            config.server.tls.as_ref().map(crate::process::tls::toward_clients).transpose().context("[server.tls]")?;
        self.tenants.check_config(&config)?;
        self.fleet.apply(config).await?;
        // Before the table, so that nobody reaches a new pool under old rules.
        self.tenants.set_config(self.config());
        self.lock().tls = tls;
        self.publish();
        Ok(())
    }

    /// Gives the shards a new table.
    fn publish(&self) {
        let (config, pools, inner, table) = (self.config(), self.fleet.pools(), self.lock(), self.gateway.table.load());
        let loading = pools.iter().find(|pool| matches!(pool.lock().tokenizer, TokenizerState::Loading));
        let was_ready = !table.is_empty() && table.unready.is_none();
        let unready = match loading {
            _ if pools.is_empty() => Some("no replica has said which model it serves".to_owned()),
            // A pool that a reload adds must not take the whole gateway out of its balancer.
            Some(pool) if !was_ready => Some(format!("the tokenizer of pool `{}` is loading", pool.name)),
            _ => None,
        };
        let (models, aliases) = models::by_name(&config, &pools);
        let trusted = config.server.trusted_proxies.iter().map(|network| network.0).collect();
        self.gateway.table.store(Arc::new(Table {
            models,
            aliases,
            proxies: Proxies { trusted, send_header: config.server.proxy_protocol },
            tracer: self.exporter.as_ref().map(|exporter| Arc::clone(&exporter.tracer)),
            journal: self.journal.as_ref().map(JournalWriter::journal),
            limits: config.limits.limits(),
            tls: inner.tls.clone(),
            cors_origins: config.server.cors_origins.iter().map(|origin| origin.0.clone()).collect(),
            unready,
            created: self.created,
        }));
    }
}
