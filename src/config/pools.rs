//! `[pools.NAME]`: the replicas of one model, and the names that lead to them.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::num::{NonZeroU32, NonZeroU64};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::de::value::MapAccessDeserializer;
use serde::de::{self, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};

use super::values::ReplicaUrl;

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PoolConfig {
    pub model: String,
    #[serde(deserialize_with = "replicas")]
    pub replicas: Vec<ReplicaConfig>,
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
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ReplicaConfig {
    pub url: ReplicaUrl,
    pub zone: Option<String>,
    pub kv_tokens: Option<NonZeroU64>,
    pub block_size: Option<NonZeroU32>,
}

impl From<ReplicaUrl> for ReplicaConfig {
    fn from(url: ReplicaUrl) -> Self {
        Self { url, zone: None, kv_tokens: None, block_size: None }
    }
}

impl PoolConfig {
    /// Reads what the pool refers to. Relative paths start at `folder`, where the file is.
    pub(super) fn read_files(&mut self, folder: &Path) -> Result<()> {
        if let Some(local) = self.tokenizer.as_ref().map(|source| folder.join(source)).filter(|path| path.exists()) {
            self.tokenizer = Some(local.to_string_lossy().into_owned());
        }
        if let Some(template) = self.chat_template.as_mut().filter(|text| !text.contains("{{") && !text.contains("{%"))
        {
            *template = super::read_text(&folder.join(&*template)).context("chat_template")?;
        }
        Ok(())
    }
}

/// Maps each name that clients may use to its pool's name.
pub fn model_names(pools: &BTreeMap<String, PoolConfig>) -> Result<BTreeMap<&str, &str>> {
    let mut names = BTreeMap::new();
    for (name, pool) in pools {
        let rivals: Vec<_> = pools.iter().filter(|(_, other)| other.model == pool.model).collect();
        if rivals.len() > 1 && rivals.iter().filter(|(_, other)| other.owns_model).count() != 1 {
            let rivals: Vec<_> = rivals.iter().map(|(name, _)| format!("[pools.{name}]")).collect();
            bail!("{} serve `{}`: set `owns_model = true` in exactly one", rivals.join(" and "), pool.model);
        }
        let own = (rivals.len() == 1 || pool.owns_model).then_some(&pool.model);
        ensure!(
            own.is_some() || !pool.aliases.is_empty(),
            "[pools.{name}] does not own its model, so it needs an alias"
        );
        for model in own.into_iter().chain(&pool.aliases) {
            ensure!(!model.trim().is_empty(), "[pools.{name}] has an empty model or alias");
            if let Some(other) = names.insert(model.as_str(), name.as_str()).filter(|other| other != name) {
                bail!("`{model}` leads to both [pools.{other}] and [pools.{name}]");
            }
        }
    }
    Ok(names)
}

/// A replica in two places would have two ledgers, each blind to the other.
pub(super) fn check_replicas(pools: &BTreeMap<String, PoolConfig>) -> Result<()> {
    let mut seen = BTreeSet::new();
    for (name, pool) in pools {
        ensure!(!pool.replicas.is_empty(), "[pools.{name}] has no replicas");
        for replica in &pool.replicas {
            ensure!(seen.insert(&replica.url), "[pools.{name}] lists {}, which is listed already", replica.url);
        }
    }
    Ok(())
}

/// Each entry is a URL or a table. An untagged enum would hide what is wrong inside one.
fn replicas<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<ReplicaConfig>, D::Error> {
    struct Entry(ReplicaConfig);
    struct UrlOrTable;

    impl<'de> Deserialize<'de> for Entry {
        fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
            deserializer.deserialize_any(UrlOrTable).map(Self)
        }
    }

    impl<'de> Visitor<'de> for UrlOrTable {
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

    Ok(Vec::deserialize(deserializer)?.into_iter().map(|Entry(replica)| replica).collect())
}
