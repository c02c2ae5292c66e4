//! `[pools.NAME]`: the replicas of one model, and the names that lead to them.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::num::{NonZeroU16, NonZeroU32, NonZeroU64};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use scheduler::DEFAULT_HEADROOM;
use scheduler::adapters::Source;
use scheduler::engine::Role;
use scheduler::retry::RetryPolicy;
use serde::de::value::MapAccessDeserializer;
use serde::de::{self, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};

use super::files::{locate, read_text};
use super::secret::Secret;
use super::values::ReplicaUrl;

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PoolConfig {
    pub model: String,
    #[serde(default, deserialize_with = "replicas")]
    pub replicas: Vec<ReplicaConfig>,
    pub replicas_file: Option<PathBuf>,
    /// The replicas in `replicas_file`.
    #[serde(skip)]
    pub listed: Vec<ReplicaConfig>,
    #[serde(default)]
    pub aliases: Vec<String>,
    /// Settles which pool a model's own name leads to, where several serve it.
    #[serde(default)]
    pub owns_model: bool,
    pub tokenizer: Option<String>,
    /// A template or its path; once the file is loaded, always the template.
    pub chat_template: Option<String>,
    pub media_tokens: Option<u32>,
    /// For replicas whose metrics report neither.
    pub kv_tokens: Option<NonZeroU64>,
    pub block_size: Option<NonZeroU32>,
    pub adapter_slots: Option<NonZeroU32>,
    /// Whether to follow the KV events of replicas that publish them; by default, yes.
    pub kv_events: Option<bool>,
    /// For replicas that lack `/kv_event_sources`.
    pub kv_events_port: Option<NonZeroU16>,
    pub kv_replay_port: Option<NonZeroU16>,
    #[serde(default)]
    pub adapters: BTreeMap<String, AdapterConfig>,
    pub headroom: Option<f64>,
    pub max_waiting: Option<usize>,
    pub token_weight: Option<f64>,
    pub cached_token_weight: Option<f64>,
    pub max_output_tokens: Option<NonZeroU32>,
    pub default_output_tokens: Option<u32>,
    pub retry_ratio: Option<f64>,
    pub retry_burst: Option<u32>,
    #[serde(default)]
    pub resume: bool,
    /// The authority that signed the replicas' certificates.
    pub ca_file: Option<PathBuf>,
    pub api_key_env: Option<String>,
    pub api_key_file: Option<PathBuf>,
    #[serde(skip)]
    pub api_key: Option<Secret>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AdapterConfig {
    /// As the replicas see it.
    pub path: String,
    #[serde(default)]
    pub tenants: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Deserialize, serde::Serialize)]
#[serde(deny_unknown_fields)]
pub struct ReplicaConfig {
    pub url: ReplicaUrl,
    /// Each address of the URL's host is a replica of its own.
    #[serde(default)]
    pub all_addresses: bool,
    pub zone: Option<String>,
    #[serde(default)]
    pub role: Role,
    pub kv_tokens: Option<NonZeroU64>,
    pub block_size: Option<NonZeroU32>,
    pub kv_events_port: Option<NonZeroU16>,
    pub kv_replay_port: Option<NonZeroU16>,
}

impl From<ReplicaUrl> for ReplicaConfig {
    fn from(url: ReplicaUrl) -> Self {
        Self {
            url,
            all_addresses: false,
            zone: None,
            role: Role::Decode,
            kv_tokens: None,
            block_size: None,
            kv_events_port: None,
            kv_replay_port: None,
        }
    }
}

impl PoolConfig {
    /// Where both name a replica, the configuration's entry counts.
    pub fn members(&self) -> impl Iterator<Item = &ReplicaConfig> {
        let is_only_listed = |listed: &&ReplicaConfig| self.replicas.iter().all(|own| own.url != listed.url);
        self.replicas.iter().chain(self.listed.iter().filter(is_only_listed))
    }

    pub fn adapter_sources(&self) -> Vec<Source> {
        self.adapters.iter().map(|(name, adapter)| Source::new(name, &adapter.path)).collect()
    }

    /// With the pool's settings where the replica has none of its own.
    pub fn filled(&self, replica: &ReplicaConfig) -> ReplicaConfig {
        ReplicaConfig {
            kv_tokens: replica.kv_tokens.or(self.kv_tokens),
            block_size: replica.block_size.or(self.block_size),
            kv_events_port: replica.kv_events_port.or(self.kv_events_port),
            kv_replay_port: replica.kv_replay_port.or(self.kv_replay_port),
            ..replica.clone()
        }
    }

    pub fn headroom(&self) -> f64 {
        self.headroom.unwrap_or(DEFAULT_HEADROOM)
    }

    pub fn retry_policy(&self) -> RetryPolicy {
        let usual = RetryPolicy::default();
        RetryPolicy { ratio: self.retry_ratio.unwrap_or(usual.ratio), burst: self.retry_burst.unwrap_or(usual.burst) }
    }

    /// No client could have meant the spaces round a name. Gives the names that had some.
    pub(super) fn trim_names(&mut self) -> Vec<String> {
        let mut spaced = Vec::new();
        for name in self.aliases.iter_mut().chain([&mut self.model]) {
            if name.trim() != name {
                spaced.push(name.clone());
                *name = name.trim().to_owned();
            }
        }
        spaced
    }

    /// Reads what the pool refers to. Relative paths start at `folder`, where the file is.
    pub(super) fn read_files(&mut self, folder: &Path) -> Result<()> {
        if let Some(source) = &mut self.tokenizer {
            let local = locate(folder, &*source);
            if local.exists() {
                *source = local.to_string_lossy().into_owned();
            }
        }
        if let Some(template) = &mut self.chat_template {
            let is_path = !template.contains("{{") && !template.contains("{%");
            if is_path {
                *template = read_text(&locate(folder, &*template)).context("chat_template")?;
            }
        }
        self.replicas_file = self.replicas_file.take().map(|path| locate(folder, path));
        self.ca_file = self.ca_file.take().map(|path| locate(folder, path));
        self.api_key = Secret::read("api_key", self.api_key_env.as_deref(), self.api_key_file.as_deref(), folder)?;
        Ok(())
    }
}

pub(super) fn check(pools: &BTreeMap<String, PoolConfig>) -> Result<()> {
    let mut seen = BTreeSet::new();
    for (name, pool) in pools {
        for (key, value, range) in [
            ("headroom", pool.headroom, 0.0..=0.9),
            ("token_weight", pool.token_weight, 0.0..=10_000.0),
            ("cached_token_weight", pool.cached_token_weight, 0.0..=10_000.0),
            ("retry_ratio", pool.retry_ratio, 0.0..=10.0),
        ] {
            ensure!(
                value.is_none_or(|value| range.contains(&value)),
                "[pools.{name}] {key} must be from {} to {}",
                range.start(),
                range.end()
            );
        }
        // A replica in two places would have two ledgers, each blind to the other.
        for replica in pool.members() {
            ensure!(seen.insert(&replica.url), "[pools.{name}] lists {}, which is listed already", replica.url);
            let replica = pool.filled(replica);
            ensure!(
                replica.kv_events_port.is_some() || replica.kv_replay_port.is_none(),
                "[pools.{name}] gives {} a kv_replay_port but no kv_events_port",
                replica.url
            );
        }
    }
    Ok(())
}

/// Each entry is a URL or a table. An untagged enum would hide what is wrong inside one.
fn replicas<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<ReplicaConfig>, D::Error> {
    struct ReplicaEntry(ReplicaConfig);
    struct ReplicaVisitor;

    impl<'de> Deserialize<'de> for ReplicaEntry {
        fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
            deserializer.deserialize_any(ReplicaVisitor).map(Self)
        }
    }

    impl<'de> Visitor<'de> for ReplicaVisitor {
        type Value = ReplicaConfig;

        fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
            formatter.write_str("a URL, or a table with `url`")
        }

        fn visit_str<E: de::Error>(self, text: &str) -> Result<Self::Value, E> {
            text.trim().parse::<ReplicaUrl>().map(Into::into).map_err(E::custom)
        }

        fn visit_map<A: MapAccess<'de>>(self, table: A) -> Result<Self::Value, A::Error> {
            ReplicaConfig::deserialize(MapAccessDeserializer::new(table))
        }
    }

    Ok(Vec::deserialize(deserializer)?.into_iter().map(|ReplicaEntry(replica)| replica).collect())
}

/// Whether a model's name gives it 30 billion parameters or more, as `Llama-3.1-70B` does.
pub fn is_large_model(name: &str) -> bool {
    let words = name.split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '.');
    let billions_in = |word: &str| word.strip_suffix(['b', 'B'])?.parse::<f64>().ok();
    words.filter_map(billions_in).any(|billions| billions >= 30.0)
}
