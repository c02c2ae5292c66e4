//! `/metrics`. Every label's value comes from the configuration or a fixed list, never from a client.

use std::sync::Arc;

use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use shard::api::error::Code;
use shard::prompt::Fallback;
use shard::stats::{Outcome, Stats};

use super::exposition::Exposition;
use super::{Admin, Failure};
use crate::fleet::{PoolState, ReplicaState};

const TTFT_BOUNDS: &[f64] = &[0.025, 0.05, 0.1, 0.18, 0.25, 0.4, 0.6, 1.0, 2.5, 5.0, 10.0, 30.0, 120.0];
const TPOT_BOUNDS: &[f64] = &[0.005, 0.01, 0.015, 0.02, 0.03, 0.04, 0.05, 0.075, 0.1, 0.25, 1.0];
const OVERHEAD_BOUNDS: &[f64] = &[0.000_05, 0.000_1, 0.000_25, 0.000_5, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 1.0];

pub async fn page(State(admin): State<Arc<Admin>>) -> Result<impl IntoResponse, Failure> {
    let reports = admin.reports().await?;
    let mut total = super::total(&reports);
    let pools = admin.fleet.pools();
    // A series that starts at zero shows its first increase.
    for pool in &pools {
        total.pool(&pool.name);
    }
    let mut page = Exposition::default();
    requests(&mut page, &total);
    replicas(&mut page, &pools);
    shards(&mut page, &admin, &reports);
    page.begin(
        "log_lines_dropped_total",
        "counter",
        "Log lines lost because the log could not be written fast enough.",
    )
    .sample(&[], admin.dropped_log_lines.dropped_lines());
    Ok(([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], page.text))
}

fn requests(page: &mut Exposition, total: &Stats) {
    page.begin("requests_total", "counter", "Requests for a pool, by how they ended.");
    for (pool, stats) in &total.pools {
        for outcome in Outcome::ALL {
            page.sample(&[("pool", pool), ("outcome", outcome.name())], stats.requests.get(&outcome).unwrap_or(&0));
        }
    }
    page.begin("errors_total", "counter", "Errors sent to clients, by code.");
    for code in Code::ALL {
        page.sample(&[("code", code.name())], total.errors.get(code).unwrap_or(&0));
    }
    page.begin("tokens_total", "counter", "Tokens served.");
    for (pool, stats) in &total.pools {
        page.sample(&[("pool", pool), ("kind", "input")], stats.input_tokens);
        page.sample(&[("pool", pool), ("kind", "output")], stats.output_tokens);
    }
    page.begin("tokenizer_fallbacks_total", "counter", "Requests whose prompt was estimated from its bytes.");
    for cause in Fallback::ALL.map(Fallback::name) {
        page.sample(&[("cause", cause)], total.tokenizer_fallbacks.get(cause).unwrap_or(&0));
    }
    page.begin("ttft_seconds", "histogram", "From a streamed request's first byte to its first output.");
    total.pools.iter().for_each(|(pool, stats)| page.histogram(&[("pool", pool)], TTFT_BOUNDS, &stats.ttft));
    page.begin("tpot_seconds", "histogram", "The mean time between a streamed request's tokens.");
    total.pools.iter().for_each(|(pool, stats)| page.histogram(&[("pool", pool)], TPOT_BOUNDS, &stats.tpot));
    page.begin("overhead_seconds", "histogram", "From a request's last byte until it is ready to dispatch.").histogram(
        &[],
        OVERHEAD_BOUNDS,
        &total.overhead,
    );
}

fn replicas(page: &mut Exposition, pools: &[Arc<PoolState>]) {
    let mut gauge = |name, help, read: fn(&ReplicaState) -> Option<f64>| {
        page.begin(name, "gauge", help);
        for pool in pools {
            for (replica, value) in pool.lock().replicas.iter().filter_map(|replica| Some((replica, read(replica)?))) {
                page.sample(&[("pool", &pool.name), ("replica", &replica.shared.name)], value);
            }
        }
    };
    gauge("replica_up", "Whether the replica gets requests.", |replica| Some(replica.problem().is_none().into()));
    gauge("replica_sequences", "Sequences that this gateway has on the replica.", |replica| {
        Some(replica.shared.ledger.load().sequences as f64)
    });
    gauge("replica_pending_prefill_tokens", "Uncached prompt tokens that await a first token.", |replica| {
        Some(replica.shared.ledger.load().prefill_tokens as f64)
    });
    gauge("replica_kv_promised_tokens", "KV tokens that this gateway's requests hold or will.", |replica| {
        Some(replica.shared.ledger.load().kv_tokens as f64)
    });
    gauge("replica_kv_usage_ratio", "The share of KV memory in use, as the replica reports it.", |replica| {
        replica.scrape.as_ref().filter(|_| replica.metrics_problem.is_none())?.engines.values().next()?.kv_usage
    });
}

fn shards(page: &mut Exposition, admin: &Admin, reports: &[Stats]) {
    let shards: Vec<_> = admin
        .fleet
        .gateway
        .shards
        .iter()
        .zip(reports)
        .map(|(shard, stats)| (shard.settings.cpu.to_string(), shard, stats))
        .collect();
    page.begin("shard_connections", "gauge", "Open client connections.");
    shards.iter().for_each(|(cpu, shard, _)| page.sample(&[("cpu", cpu)], shard.connections()));
    page.begin("shard_cpu_seconds_total", "counter", "CPU time of the shard's thread.");
    shards.iter().for_each(|(cpu, _, stats)| page.sample(&[("cpu", cpu)], stats.cpu_time.as_secs_f64()));
    page.begin("shard_events_total", "counter", "Stream events relayed.");
    shards.iter().for_each(|(cpu, _, stats)| page.sample(&[("cpu", cpu)], stats.events));
    page.begin("shard_loop_delay_seconds", "histogram", "How late the shard's timer rings. Rounding adds up to 2 ms.");
    shards.iter().for_each(|(cpu, _, stats)| page.histogram(&[("cpu", cpu)], &OVERHEAD_BOUNDS[4..], &stats.loop_delay));
}
