//! Turns the pools into the models that shards look up.

use std::collections::BTreeMap;
use std::sync::Arc;

use scheduler::adapters::Source;
use shard::api::defaults::Defaults;
use shard::limits::weights::Weights;
use shard::table::alias::Alias;
use shard::table::pool::{Adapter, Model, Pool, cache_name};

use crate::config::{AliasConfig, Config};
use crate::fleet::PoolState;

/// About what a 1,024-pixel square costs the common vision models.
const DEFAULT_MEDIA_TOKENS: u32 = 1024;
/// Above most answers, and small beside most bursts.
const DEFAULT_OUTPUT_TOKENS: u32 = 1024;

pub fn by_name(config: &Config, states: &[Arc<PoolState>]) -> (BTreeMap<String, Arc<Model>>, BTreeMap<String, Alias>) {
    let pools: BTreeMap<&str, _> = states.iter().map(|state| (&*state.name, pool(state))).collect();
    let model = |(name, pool): (&str, &str)| {
        let pool_config = &config.pools[pool];
        let adapter = pool_config.adapters.get(name).map(|adapter| Adapter {
            source: Source::new(name, &adapter.path),
            tenants: adapter.tenants.iter().cloned().collect(),
        });
        let source = adapter.as_ref().map(|adapter| &adapter.source);
        let served_name = source.map_or(&pool_config.model, |source| &source.name).clone();
        let cache_name = cache_name(&pool_config.model, source);
        Arc::new(Model { name: name.into(), served_name, cache_name, adapter, pool: Arc::clone(&pools[pool]) })
    };
    let alias = |(name, AliasConfig { pools, fallback, defaults }): (&String, &AliasConfig)| {
        let sides =
            pools.iter().filter(|(_, weight)| **weight > 0.0).map(|(pool, weight)| (model((name, pool)), *weight));
        let fallback = fallback.iter().map(|pool| model((name, pool))).collect();
        let defaults = Defaults::new(defaults);
        (name.clone(), Alias { sides: sides.collect(), fallback, defaults })
    };
    let names = config.model_names().expect("checked before it was applied");
    (
        names.into_iter().map(|names| (names.0.to_owned(), model(names))).collect(),
        config.aliases.iter().map(alias).collect(),
    )
}

fn pool(state: &PoolState) -> Arc<Pool> {
    let inner = state.lock();
    let config = &inner.config;
    Arc::new(Pool {
        name: Arc::clone(&state.name),
        tokenizer: inner.tokenizer.tokenizer(),
        media_tokens: config.media_tokens.unwrap_or(DEFAULT_MEDIA_TOKENS),
        weights: Weights {
            token_weight: config.token_weight.unwrap_or(1.0),
            cached_token_weight: config.cached_token_weight.or(config.token_weight).unwrap_or(1.0),
            max_output_tokens: config.max_output_tokens.map(Into::into),
            default_output_tokens: config.default_output_tokens.unwrap_or(DEFAULT_OUTPUT_TOKENS),
        },
        retry_policy: config.retry_policy(),
        resumes: config.resume,
        dispatch: Arc::clone(&state.dispatch),
    })
}
