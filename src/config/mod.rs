//! The configuration file. `configs/reference.toml` has every key.

mod admins;
mod aliases;
mod allowance;
mod batches;
mod digest;
mod files;
pub mod listing;
mod mistakes;
mod names;
mod outline;
mod pools;
pub mod quota;
pub mod redis;
mod secret;
mod server;
mod shards;
mod sign_in;
mod tenants;
mod tiers;
pub mod usage;
mod values;

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use scheduler::scrape::TRUSTED_FOR;
use serde::Deserialize;
use tracing::level_filters::LevelFilter;

pub use self::admins::{AdminConfig, Role};
pub use self::aliases::AliasConfig;
pub use self::allowance::AllowanceConfig;
pub use self::batches::BatchesConfig;
pub use self::digest::Digest;
pub use self::files::read_text;
pub use self::mistakes::{Mistake, explain, from_json, nearest, suggest};
use self::outline::Outline;
pub use self::pools::{PoolConfig, ReplicaConfig, is_large_model};
use self::quota::QuotaConfig;
pub use self::secret::Secret;
pub use self::server::{ServerConfig, TlsConfig, scheme};
pub use self::shards::{LimitsConfig, ShardsConfig};
pub use self::sign_in::{SignInConfig, is_on_loopback};
pub use self::tenants::TenantConfig;
pub use self::tiers::TierConfig;
use self::usage::UsageConfig;
pub use self::values::{Address, Cpus, LogLevel, ReplicaUrl, TimeSpan, Timeout};

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub server: ServerConfig,
    pub poller: PollerConfig,
    pub shards: ShardsConfig,
    pub workers: WorkersConfig,
    pub limits: LimitsConfig,
    pub log: LogConfig,
    pub pools: BTreeMap<String, PoolConfig>,
    pub aliases: BTreeMap<String, AliasConfig>,
    pub tiers: BTreeMap<String, TierConfig>,
    pub tenants: BTreeMap<String, TenantConfig>,
    pub admins: BTreeMap<String, AdminConfig>,
    pub sign_in: Option<SignInConfig>,
    pub quota: QuotaConfig,
    pub usage: UsageConfig,
    pub batches: Option<BatchesConfig>,
    pub tracing: Option<TracingConfig>,
    #[serde(skip)]
    pub outline: Arc<Outline>,
    #[serde(skip)]
    pub notes: Vec<Note>,
}

/// Something in the file that was not taken as it is written.
#[derive(Clone, Debug, PartialEq)]
pub struct Note {
    pub text: String,
    pub remedy: &'static str,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct PollerConfig {
    pub cpu: Option<usize>,
    pub interval: Timeout,
    pub timeout: Timeout,
    /// For names that stand for a set of replicas.
    pub dns_interval: Timeout,
}

impl PollerConfig {
    pub fn warning(&self) -> Option<String> {
        let Timeout(interval) = self.interval;
        if interval < TRUSTED_FOR {
            return None;
        }
        Some(format!(
            "metrics are read every {interval:?} but trusted for {TRUSTED_FOR:?}, so others' load goes unseen"
        ))
    }
}

impl Default for PollerConfig {
    fn default() -> Self {
        Self {
            cpu: None,
            interval: Timeout(Duration::from_millis(500)),
            timeout: Timeout(Duration::from_secs(2)),
            dns_interval: Timeout(Duration::from_secs(5)),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct WorkersConfig {
    pub threads: Option<NonZeroUsize>,
    pub cpus: Option<Cpus>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct LogConfig {
    pub level: LogLevel,
    pub format: Option<LogFormat>,
}

impl Default for LogConfig {
    fn default() -> Self {
        Self { level: LogLevel(LevelFilter::INFO), format: None }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LogFormat {
    Json,
    Text,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TracingConfig {
    pub otlp: ReplicaUrl,
    pub sample: Option<f64>,
}

impl Config {
    pub fn load(path: &Path) -> Result<Self> {
        Self::load_beside(path, &Self::default())
    }

    /// A `replicas_file` that `running` follows is not read again, since it may be half written.
    pub fn load_beside(path: &Path, running: &Self) -> Result<Self> {
        let folder = std::path::absolute(path)?.parent().map(Path::to_owned).unwrap_or_default();
        let mut config = Self::parse(&read_text(path)?, &folder).with_context(|| path.display().to_string())?;
        for (name, pool) in &mut config.pools {
            let Some(file) = &pool.replicas_file else { continue };
            let is_followed = running.pools.get(name).is_some_and(|known| known.replicas_file == pool.replicas_file);
            if !is_followed {
                pool.listed = listing::read(file).with_context(|| format!("[pools.{name}] replicas_file"))?;
            }
        }
        config.check()?;
        Ok(config)
    }

    /// Relative paths in `text` start at `folder`.
    pub fn parse(text: &str, folder: &Path) -> Result<Self> {
        let mut config: Self = toml::from_str(text).map_err(|error| explain(&error, text))?;
        ensure!(!config.pools.is_empty(), "there is no pool; add [pools.NAME] with `model` and `replicas`");
        for (name, pool) in &mut config.pools {
            for spaced in pool.trim_names() {
                let text = format!("[pools.{name}] has {spaced:?}, which is read without its spaces");
                config.notes.push(Note { text, remedy: "remove them" });
            }
            pool.read_files(folder).with_context(|| format!("[pools.{name}]"))?;
        }
        config.notes.extend(config.note_on_flex());
        config.server.read_files(folder).context("[server]")?;
        config.quota.read_files(folder).context("[quota]")?;
        config.usage.anchor_paths(folder);
        if let Some(batches) = &mut config.batches {
            batches.anchor_path(folder);
        }
        if let Some(sign_in) = &mut config.sign_in {
            sign_in.anchor_path(folder);
        }
        let file: toml::Table = text.parse()?;
        // An empty list is a choice, but no list at all is a mistake.
        if let Some(name) = first_lacking(&file, "pools", &["replicas", "replicas_file"]) {
            bail!("[pools.{name}]: the key `replicas` is missing; or give it a `replicas_file`");
        }
        if config.server.state.is_none()
            && config.sign_in.is_none()
            && let Some(name) = first_lacking(&file, "tenants", &["key_sha256"])
        {
            bail!(
                "[tenants.{name}]: the key `key_sha256` is missing; or set `state` in [server], and use `expediter key add`"
            );
        }
        config.outline = Arc::new(Outline::of(&file));
        config.check()?;
        Ok(config)
    }

    /// The rules that span keys.
    pub fn check(&self) -> Result<()> {
        for (name, alias) in &self.aliases {
            alias.check(name, &self.pools).map_err(|error| anyhow!("[aliases.{name}] {error}"))?;
        }
        self.model_names()?;
        let sample = self.tracing.as_ref().and_then(|tracing| tracing.sample);
        ensure!(sample.is_none_or(|share| (0.0..=1.0).contains(&share)), "[tracing] sample must be from 0 to 1");
        pools::check(&self.pools)?;
        self.check_tenants()?;
        if let Some(sign_in) = &self.sign_in {
            sign_in.check().map_err(|error| anyhow!("[sign_in] {error}"))?;
        }
        ensure!(
            self.usage.ship.is_none() || self.usage.path.is_some(),
            "[usage.ship] ships the journal, so [usage] needs a `path`"
        );
        self.check_admins()?;
        self.server.check()
    }

    /// Whether callers need no key, unless there are tenants that were set at run time.
    /// A gateway that `had_tenants` is not opened by losing the last, nor one with a state by losing that.
    pub fn is_open(&self, had_tenants: bool) -> bool {
        let had_tenants = had_tenants || self.server.state.is_some();
        let is_open_by_default = self.server.listen.0.ip().is_loopback() && !had_tenants && self.sign_in.is_none();
        self.tenants.is_empty() && (self.server.allow_anonymous || is_open_by_default)
    }

    /// A gateway that would let nobody in is not worth starting.
    pub fn check_door(&self) -> Result<()> {
        let has_callers = !self.tenants.is_empty() || self.server.state.is_some() || self.is_open(false);
        ensure!(
            has_callers || self.sign_in.is_none(),
            "[sign_in] has no tenant that a token could name; add [tenants.NAME], or set `state` in [server]"
        );
        ensure!(
            has_callers,
            "anyone who can reach {} could use the fleet; add a tenant, or to allow that, set \
             `allow_anonymous = true` in [server] or pass --allow-anonymous",
            self.server.listen.0
        );
        Ok(())
    }

    pub fn check_cpus(&self, allowed: &[usize]) -> Result<()> {
        let lists = [&self.shards.cpus, &self.workers.cpus].into_iter().flatten();
        for cpu in lists.flat_map(|cpus| &cpus.0).chain(&self.poller.cpu) {
            ensure!(
                allowed.contains(cpu),
                "CPU {cpu} is not one that this process may use: {}",
                host::cpus::format(allowed)
            );
        }
        Ok(())
    }

    /// Keeps from `running` what only a new process can change, and names what differed.
    pub fn keep_fixed_parts(&mut self, running: &Self) -> Vec<&'static str> {
        let mut differing = Vec::new();
        macro_rules! keep {
            ($($first:ident $(.$rest:ident)*),*) => {$(
                if self.$first$(.$rest)* != running.$first$(.$rest)* {
                    differing.push(concat!(stringify!($first) $(, ".", stringify!($rest))*));
                    self.$first$(.$rest)*.clone_from(&running.$first$(.$rest)*);
                }
            )*};
        }
        keep!(server.listen, server.admin, server.name, server.state, poller.cpu, shards, workers, log, quota);
        keep!(usage.path, usage.on_failure, usage.keep, usage.ship, batches, tracing);
        differing
    }
}

/// The name of the first table under `section` that has none of the `keys`.
fn first_lacking<'a>(file: &'a toml::Table, section: &str, keys: &[&str]) -> Option<&'a String> {
    let tables = file.get(section)?.as_table()?;
    let (name, _) = tables.iter().find(|(_, table)| keys.iter().all(|key| table.get(key).is_none()))?;
    Some(name)
}

#[cfg(test)]
mod tests;
