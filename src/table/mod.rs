//! The configuration in force, and all that follows from it. This is the only writer of the shards' table.

pub mod discover;
mod drains;
mod handover;
pub mod listings;
mod models;
mod settling;
mod sign_in;
mod watcher;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::SystemTime;

use anyhow::{Context, Result};
use shard::Gateway;
use shard::table::Table;
use shard::wire::proxy::Proxies;

pub use self::handover::EarlyHandover;
use crate::batches::Batches;
use crate::bills::Bills;
use crate::config::Config;
use crate::fleet::gossip::Courier;
use crate::fleet::{Fleet, FleetSettings, PoolState, TokenizerState};
use crate::process::{Task, tls};
use crate::records::JournalWriter;
use crate::records::spans::Exporter;
use crate::sign_in::{KeptKeys, SignIn};
use crate::tenants::Tenants;

pub struct Running {
    pub gateway: Arc<Gateway>,
    pub fleet: Fleet,
    /// With Redis.
    pub courier: Option<Courier>,
    pub tenants: Arc<Tenants>,
    pub journal: Option<JournalWriter>,
    pub exporter: Option<Exporter>,
    pub batches: Option<Batches>,
    pub bills: Arc<Bills>,
    /// In records and spans.
    pub name: String,
    _following_tenants: Task,
    _answering_tenants: Task,
    /// Held through a whole change of the fleet, so that a reload, a `replicas_file` and DNS take turns.
    changing_fleet: tokio::sync::Mutex<()>,
    saving_drains: tokio::sync::Mutex<()>,
    /// In Unix seconds.
    created: u64,
    /// Locked only on the poller core, and never across an await.
    inner: Mutex<RunningInner>,
}

#[derive(Default)]
struct RunningInner {
    config: Arc<Config>,
    tls: Option<Arc<rustls::ServerConfig>>,
    admin_tls: Option<Arc<rustls::ServerConfig>>,
    sign_in: Option<Arc<SignIn>>,
    /// From the process that this one replaces, until sign-in has started.
    sign_in_keys: Option<KeptKeys>,
    /// Replicas given by `--replica` that have not said what they serve, and why.
    undiscovered: BTreeMap<String, String>,
}

impl Running {
    /// Opens the tenants and the journal of `config`. Its pools come when it is applied.
    pub fn new(gateway: Arc<Gateway>, config: &Config, handover: EarlyHandover) -> Result<Arc<Self>> {
        let name = config.server.name.clone().unwrap_or_else(host_name);
        let journal = JournalWriter::start(&config.usage, &name).context("[usage]")?;
        let exporter = match &config.tracing {
            Some(tracing) => Some(Exporter::start(tracing, &name).context("[tracing]")?),
            None => None,
        };
        let batches = match &config.batches {
            Some(batches) => Some(Batches::open(batches, Arc::clone(&gateway)).context("[batches]")?),
            None => None,
        };
        let tenants =
            Arc::new(Tenants::open(Arc::clone(&gateway), &name, Arc::new(config.clone()), handover.had_tenants)?);
        let courier = match &config.quota.redis {
            Some(redis) => Some(Courier::start(&config.quota, redis, &name)?),
            None => None,
        };
        let channel = journal.as_ref().map(JournalWriter::journal);
        let bills = Arc::new(Bills::start(config, &name, channel, tenants.quotas.lease()).context("[usage]")?);
        let answering = Task::spawn(Arc::clone(&bills).answer_tenants(&gateway)?);
        let followed = Arc::clone(&tenants);
        let mut drained = handover.drained;
        drained.extend(drains::saved_in(&tenants));
        Ok(Arc::new_cyclic(|running: &Weak<Self>| {
            let running = running.clone();
            let on_tokenizer = move || {
                if let Some(running) = running.upgrade() {
                    running.publish();
                }
            };
            Self {
                gateway,
                fleet: Fleet::new(drained, Arc::new(on_tokenizer)),
                courier,
                tenants,
                journal,
                exporter,
                batches,
                bills,
                name,
                _following_tenants: Task::spawn(async move { followed.follow().await }),
                _answering_tenants: answering,
                changing_fleet: Default::default(),
                saving_drains: Default::default(),
                created: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(),
                inner: Mutex::new(RunningInner { sign_in_keys: handover.sign_in_keys, ..RunningInner::default() }),
            }
        }))
    }

    fn lock(&self) -> MutexGuard<'_, RunningInner> {
        self.inner.lock().expect("a panic on the poller core ends the process")
    }

    pub fn config(&self) -> Arc<Config> {
        Arc::clone(&self.lock().config)
    }

    pub fn admin_tls(&self) -> Option<Arc<rustls::ServerConfig>> {
        self.lock().admin_tls.clone()
    }

    /// What an operator would not expect of the configuration in force.
    pub fn warnings(&self) -> Vec<String> {
        let mut warnings: Vec<_> = self.config().notes.iter().map(|note| note.text.clone()).collect();
        if self.tenants.served().is_empty() {
            warnings
                .push("no tenant is left, so nobody is let in; `allow_anonymous = true` would let anyone in".into());
        }
        warnings.extend(self.tenants.problems());
        warnings.extend(self.sign_in().and_then(|sign_in| sign_in.problem()).map(|cause| format!("sign-in: {cause}")));
        warnings.extend(self.fleet.pools().iter().filter_map(|pool| empty_rotation_warning(pool)));
        warnings
    }

    /// Puts `config` in force, and returns once each new replica has been polled.
    /// If it fails, nothing has changed. Calls must not overlap.
    pub async fn apply(&self, mut config: Config) -> Result<()> {
        config.check()?;
        if let Some(warning) = config.poller.warning() {
            tracing::warn!("{warning}");
        }
        for note in &config.notes {
            tracing::warn!("{}", note.text);
        }
        let tls = config.server.tls.as_ref().map(tls::toward_clients).transpose().context("[server.tls]")?;
        let admin_tls = config.server.admin_tls.as_ref().map(tls::toward_clients);
        let admin_tls = admin_tls.transpose().context("[server.admin_tls]")?;
        self.tenants.check_config(&config)?;
        let sign_in = self.sign_in_for(&config).await.context("[sign_in]")?;
        // Before taking a turn, since a download must not keep DNS from being followed.
        let tokenizers = self.fleet.new_tokenizers(FleetSettings::of(&config)).await?;

        let _turn = self.changing_fleet.lock().await;
        listings::keep_listed(&mut config, &self.config());
        self.set_config(config, tokenizers).await?;
        // Before the table, so that nobody reaches a new pool under old rules.
        self.tenants.set_config(self.config());
        self.bills.set_config(self.config());
        self.lock().tls = tls;
        self.lock().admin_tls = admin_tls;
        self.lock().sign_in = sign_in;
        self.publish();
        Ok(())
    }

    /// The caller holds `changing_fleet`.
    async fn set_config(&self, config: Config, tokenizers: BTreeMap<String, TokenizerState>) -> Result<()> {
        config.check()?;
        self.fleet.apply(FleetSettings::of(&config), tokenizers).await?;
        // With no await in between, so that nobody sees the new pools beside the old configuration.
        self.lock().config = Arc::new(config);
        Ok(())
    }

    /// Follows the DNS names that stand for sets of replicas, and lets go of pools that nobody needs.
    pub async fn follow_names(&self) -> Result<()> {
        loop {
            let interval = self.config().poller.dns_interval.0;
            tokio::time::sleep(interval).await;
            self.fleet.drop_unused_pools();
            let _turn = self.changing_fleet.lock().await;
            self.fleet.look_up_again(FleetSettings::of(&self.config())).await?;
        }
    }

    /// Gives the shards a new table.
    fn publish(&self) {
        let config = self.config();
        let pools = self.fleet.pools();
        if let Some(courier) = &self.courier {
            courier.add_pools(&pools);
        }
        let (models, aliases) = models::by_name(&config, &pools);
        let trusted = config.server.trusted_proxies.iter().map(|network| network.0).collect();
        let sign_in = self.sign_in().map(|sign_in| sign_in as _);
        let table = Table {
            models,
            aliases,
            proxies: Proxies { trusted, send_header: config.server.proxy_protocol },
            tracer: self.exporter.as_ref().map(|exporter| Arc::clone(&exporter.tracer)),
            journal: self.journal.as_ref().map(JournalWriter::journal),
            sign_in,
            limits: config.limits.limits(),
            tls: self.lock().tls.clone(),
            cors_origins: config.server.cors_origins.iter().map(|origin| origin.0.clone()).collect(),
            unready: self.why_unready(&pools),
            created: self.created,
        };
        self.gateway.table.store(Arc::new(table));
    }

    fn why_unready(&self, pools: &[Arc<PoolState>]) -> Option<String> {
        if pools.is_empty() {
            return Some("no replica has said which model it serves".to_owned());
        }
        // A pool that a reload adds must not take the whole gateway out of its balancer.
        let table = self.gateway.table.load();
        let was_ready = !table.is_empty() && table.unready.is_none();
        if was_ready {
            return None;
        }
        let loading = pools.iter().find(|pool| matches!(pool.lock().tokenizer, TokenizerState::Loading))?;
        Some(format!("the tokenizer of pool `{}` is loading", loading.name))
    }
}

fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// `None` if the pool has a replica in rotation.
fn empty_rotation_warning(pool: &PoolState) -> Option<String> {
    let mut example = None;
    for replica in pool.lock().replicas.iter().filter(|replica| !replica.is_removed) {
        let problem = replica.problem()?;
        if example.is_none() {
            example = Some(format!(" ({}: {problem})", replica.name));
        }
    }
    Some(format!("[pools.{}] has no replica in rotation{}", pool.name, example.unwrap_or_default()))
}
