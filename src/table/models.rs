//! Turns the pools into the models that shards look up.

use std::collections::BTreeMap;
use std::sync::Arc;

use scheduler::adapters::Source;
use shard::api::defaults::Defaults;
use shard::limits::weights::Weights;
use shard::table::alias::{Alias, AliasSide};
use shard::table::pool::{Adapter, Model, Pool, cache_name};

use crate::config::{Config, PoolConfig};
use crate::fleet::PoolState;

/// About what a 1,024-pixel square costs the common vision models.
const DEFAULT_MEDIA_TOKENS: u32 = 1024;
/// Above most answers, and small beside most bursts.
const DEFAULT_OUTPUT_TOKENS: u32 = 1024;

/// The names that lead straight to one pool, and those of `[aliases]`, which choose among pools for each request.
pub fn by_name(config: &Config, states: &[Arc<PoolState>]) -> (BTreeMap<String, Arc<Model>>, BTreeMap<String, Alias>) {
    let pools: BTreeMap<&str, _> = states.iter().map(|state| (&*state.name, pool(state))).collect();
    let model_in = |name: &str, pool: &str| model(name, &config.pools[pool], &pools[pool]);

    let mut models = BTreeMap::new();
    for (name, pool) in config.model_names().expect("checked before it was applied") {
        models.insert(name.to_owned(), model_in(name, pool));
    }
    let mut aliases = BTreeMap::new();
    for (name, alias) in &config.aliases {
        let weighted = alias.pools.iter().filter(|(_, weight)| **weight > 0.0);
        let sides = weighted.map(|(pool, weight)| AliasSide { model: model_in(name, pool), weight: *weight }).collect();
        let fallback = alias.fallback.iter().map(|pool| model_in(name, pool)).collect();
        aliases.insert(name.clone(), Alias { sides, fallback, defaults: Defaults::new(&alias.defaults) });
    }
    (models, aliases)
}

fn model(name: &str, config: &PoolConfig, pool: &Arc<Pool>) -> Arc<Model> {
    let adapter = config.adapters.get(name).map(|adapter| Adapter {
        source: Source::new(name, &adapter.path),
        tenants: adapter.tenants.iter().cloned().collect(),
    });
    let source = adapter.as_ref().map(|adapter| &adapter.source);
    let served_name = source.map_or(&config.model, |source| &source.name).clone();
    let cache_name = cache_name(&config.model, source);
    Arc::new(Model { name: name.into(), served_name, cache_name, adapter, pool: Arc::clone(pool) })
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
