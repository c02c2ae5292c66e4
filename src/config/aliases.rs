//! `[aliases.NAME]`: a name that spreads over pools, and falls back to others.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use serde::Deserialize;
use shard::vllm::{FieldClass, class_of};

use super::mistakes::defined;
use super::pools::PoolConfig;

/// These fields decide what the client gets back, or are the request itself.
const NO_DEFAULTS: [&str; 6] = ["model", "stream", "stream_options", "messages", "prompt", "input"];

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AliasConfig {
    /// Each with its weight.
    pub pools: BTreeMap<String, f64>,
    #[serde(default)]
    pub fallback: Vec<String>,
    #[serde(default)]
    pub defaults: serde_json::Map<String, serde_json::Value>,
}

impl AliasConfig {
    pub fn pool_names(&self) -> impl Iterator<Item = &String> {
        self.pools.keys().chain(&self.fallback)
    }

    /// An alias may take over the name of a pool's model, but no other name.
    pub(super) fn check(&self, name: &str, pools: &BTreeMap<String, PoolConfig>) -> Result<()> {
        ensure!(!name.is_empty() && name.trim() == name, "has a name that is empty, or has spaces round it");
        for pool in self.pool_names() {
            defined("pools", "pool", pool, pools)?;
        }
        let are_in_range = self.pools.values().all(|weight| (0.0..=1e9).contains(weight));
        let has_positive = self.pools.values().any(|weight| *weight > 0.0);
        ensure!(are_in_range && has_positive, "needs weights from 0 to 10^9 in `pools`, and at least one above 0");
        for (pool, config) in pools {
            let is_taken = config.aliases.iter().any(|alias| alias == name) || config.adapters.contains_key(name);
            ensure!(!is_taken, "is a name of [pools.{pool}] already");
        }
        for field in self.defaults.keys() {
            let is_allowed = !NO_DEFAULTS.contains(&field.as_str()) && class_of(field) != Some(FieldClass::Dropped);
            let is_plain = field.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
            ensure!(is_allowed && is_plain, "cannot give `{field}` a default");
        }
        Ok(())
    }
}
