//! `/status`: the state of the shards, pools and replicas, as JSON.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use serde_json::{Map, Value, json};
use shard::stats::{Durations, Outcome, PoolStats};

use super::{Admin, Failure};
use crate::fleet::tokenizers::TokenizerState;
use crate::fleet::{PoolState, ReplicaState};

pub async fn page(State(admin): State<Arc<Admin>>) -> Result<Json<Value>, Failure> {
    let reports = admin.reports().await?;
    let mut total = super::total(&reports);
    let shards = admin.fleet.gateway.shards.iter().zip(&admin.drivers).zip(&reports).map(|((shard, driver), stats)| {
        json!({
            "cpu": shard.settings.cpu,
            "driver": driver,
            "connections": shard.connections(),
            "cpu_seconds": stats.cpu_time.as_secs_f64(),
            "events": stats.events,
            "loop_delay_ms": quantiles(&stats.loop_delay),
            "settings": shard.settings,
        })
    });
    let pools: Map<_, _> = admin
        .fleet
        .pools()
        .iter()
        .map(|state| (state.name.to_string(), pool(state, total.pool(&state.name))))
        .collect();
    Ok(Json(json!({
        "version": env!("CARGO_PKG_VERSION"),
        "ready": admin.fleet.unready().is_none(),
        "shards": shards.collect::<Vec<_>>(),
        "pools": pools,
        "undiscovered_replicas": admin.fleet.undiscovered(),
        "overhead_ms": quantiles(&total.overhead),
        "errors": total.errors.iter().map(|(code, count)| (code.name().to_owned(), json!(count))).collect::<Map<_, _>>(),
        "tokenizer_fallbacks": total.tokenizer_fallbacks,
    })))
}

fn pool(state: &PoolState, stats: &PoolStats) -> Value {
    let pool = state.lock();
    let requests =
        Outcome::ALL.map(|outcome| (outcome.name().to_owned(), json!(stats.requests.get(&outcome).unwrap_or(&0))));
    json!({
        "model": pool.config.model,
        "aliases": pool.config.aliases,
        "tokenizer": match &pool.tokenizer {
            TokenizerState::Loading => json!({"state": "loading"}),
            TokenizerState::Loaded { source, tokenizer } => {
                json!({"state": "loaded", "source": source, "template_problem": tokenizer.template_problem()})
            }
            TokenizerState::Missing { cause } => json!({"state": "estimating", "cause": cause}),
        },
        "requests": Map::from_iter(requests),
        "input_tokens": stats.input_tokens,
        "output_tokens": stats.output_tokens,
        "ttft_ms": quantiles(&stats.ttft),
        "tpot_ms": quantiles(&stats.tpot),
        "replicas": pool.replicas.iter().map(replica).collect::<Vec<_>>(),
    })
}

fn replica(replica: &ReplicaState) -> Value {
    let problems: Vec<_> = [replica.problem(), replica.models_problem.clone(), replica.metrics_problem.clone()]
        .into_iter()
        .flatten()
        .collect();
    json!({
        "url": replica.shared.name,
        "zone": replica.config.zone,
        "healthy": replica.problem().is_none(),
        "problems": problems,
        "capacity": replica.capacity,
        "ledger": replica.shared.ledger.load(),
        "engines": replica.scrape.as_ref().filter(|_| replica.metrics_problem.is_none()).map(|scrape| &scrape.engines),
    })
}

fn quantiles(durations: &Durations) -> Value {
    let milliseconds = |quantile| durations.quantile(quantile).map(|duration| duration.as_micros() as f64 / 1000.0);
    json!({"p50": milliseconds(0.5), "p95": milliseconds(0.95), "p99": milliseconds(0.99)})
}
