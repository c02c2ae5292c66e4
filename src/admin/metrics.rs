//! `/metrics`. Every label's value comes from the configuration or a fixed list, never from a client.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use scheduler::engine::Role;
use scheduler::ledger::Load;
use scheduler::retry::Fault;
use scheduler::router::is_out_of_reach;
use shard::api::error::Code;
use shard::limits::allowance::LIMITS;
use shard::prompt::Fallback;
use shard::reporting::punctuality::Latency;
use shard::reporting::record::Lack;
use shard::reporting::record::Outcome;
use shard::reporting::stats::Stats;
use shard::table::tenant::Tenant;

use super::exposition::Exposition;
use super::targets::cost_target;
use super::{Admin, Failure};
use crate::config::Config;
use crate::fleet::{EngineState, PoolState, ReplicaState};
use crate::table::Running;

const TTFT_BOUNDS: &[f64] = &[0.025, 0.05, 0.1, 0.18, 0.25, 0.4, 0.6, 1.0, 2.5, 5.0, 10.0, 30.0, 120.0];
const QUEUE_BOUNDS: &[f64] = &[0.001, 0.01, 0.05, 0.1, 0.25, 0.5, 1.0, 5.0, 30.0, 120.0, 600.0];
const TPOT_BOUNDS: &[f64] = &[0.005, 0.01, 0.015, 0.02, 0.03, 0.04, 0.05, 0.075, 0.1, 0.25, 1.0];
const OVERHEAD_BOUNDS: &[f64] = &[0.000_05, 0.000_1, 0.000_25, 0.000_5, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 1.0];

pub async fn page(State(admin): State<Arc<Admin>>) -> Result<impl IntoResponse, Failure> {
    let reports = admin.reports().await?;
    let mut total = super::total(&reports);
    let pools = admin.running.fleet.pools();
    // A series that starts at zero shows its first increase.
    for pool in &pools {
        total.pool(&pool.name);
    }
    let mut page = Exposition::default();
    requests(&mut page, &total);
    targets(&mut page, &total, &pools, &admin.running.config());
    self::pools(&mut page, &pools, &admin.running.config());
    replicas(&mut page, &pools);
    tenants(&mut page, &admin.running.tenants.served());
    services(&mut page, &admin.running);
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
    page.begin("prompt_drift_tokens_total", "counter", "Differences between the engine's prompt counts and ours.");
    total.pools.iter().for_each(|(pool, stats)| page.sample(&[("pool", pool)], stats.drift_tokens));
    page.begin("retries_total", "counter", "Attempts made again on another replica, by what ended the last one.");
    for (pool, stats) in &total.pools {
        for (fault, cause) in [
            (Fault::Unreachable, "unreachable"),
            (Fault::Lost, "lost"),
            (Fault::Declined, "declined"),
            (Fault::Broke, "broke"),
        ] {
            page.sample(&[("pool", pool), ("cause", cause)], stats.retries.get(&fault).unwrap_or(&0));
        }
    }
    page.begin("resumes_total", "counter", "Broken streams that went on at another replica.");
    total.pools.iter().for_each(|(pool, stats)| page.sample(&[("pool", pool)], stats.resumes));
    page.begin(
        "fallbacks_total",
        "counter",
        "Requests that left the pool for another of their alias, by what it lacked.",
    );
    for (pool, stats) in &total.pools {
        Lack::ALL.iter().for_each(|lack| {
            page.sample(&[("pool", pool), ("cause", lack.name())], stats.moves.get(lack).unwrap_or(&0))
        });
    }
    page.begin("splits_total", "counter", "Requests that were sent to a prefill replica.");
    total.pools.iter().for_each(|(pool, stats)| page.sample(&[("pool", pool)], stats.splits));
    page.begin("failed_splits_total", "counter", "Those of them in which either leg failed before any output.");
    total.pools.iter().for_each(|(pool, stats)| page.sample(&[("pool", pool)], stats.failed_splits));
    page.begin("tokenizer_fallbacks_total", "counter", "Requests whose prompt was estimated from its bytes.");
    for cause in Fallback::ALL.map(Fallback::name) {
        page.sample(&[("cause", cause)], total.tokenizer_fallbacks.get(cause).unwrap_or(&0));
    }
    page.begin("ttft_seconds", "histogram", "From a streamed request's first byte to its first output.");
    total
        .pools
        .iter()
        .for_each(|(pool, stats)| page.histogram(&[("pool", pool)], TTFT_BOUNDS, &stats.times(Latency::Ttft)));
    page.begin("tpot_seconds", "histogram", "The mean time between a streamed request's tokens.");
    total
        .pools
        .iter()
        .for_each(|(pool, stats)| page.histogram(&[("pool", pool)], TPOT_BOUNDS, &stats.times(Latency::Tpot)));
    page.begin("queue_seconds", "histogram", "How long a dispatched request waited for a replica.");
    total.pools.iter().for_each(|(pool, stats)| page.histogram(&[("pool", pool)], QUEUE_BOUNDS, &stats.queue_time));
    page.begin(
        "overhead_seconds",
        "histogram",
        "From a request's last byte to its dispatch, less any wait for a replica.",
    )
    .histogram(&[], OVERHEAD_BOUNDS, &total.overhead);
}

/// What alerts need in order to hold a pool to its targets without repeating the configuration.
fn targets(page: &mut Exposition, total: &Stats, pools: &[Arc<PoolState>], config: &Config) {
    page.begin(
        "target_requests_total",
        "counter",
        "Requests that had a latency target, as soon as it is sure how they did.",
    );
    let tiers =
        config.tiers.iter().map(|(name, tier)| (Some(Arc::from(&**name)), Some(tier.tier()))).chain([(None, None)]);
    for ((pool, stats), (name, tier)) in total.pools.iter().flat_map(|pool| tiers.clone().map(move |tier| (pool, tier)))
    {
        for latency in Latency::ALL.into_iter().filter(|latency| latency.target(tier).is_some()) {
            let tally = stats.tiers.get(&name).map(|stats| stats.tallies[latency as usize]).unwrap_or_default();
            for (result, count) in [("met", tally.met), ("missed", tally.missed)] {
                let labels = [("pool", &**pool), ("target", latency.name()), ("result", result)];
                page.sample(
                    &Vec::from_iter(labels.into_iter().chain(name.as_deref().map(|name| ("tier", name)))),
                    count,
                );
            }
        }
    }
    page.begin("left_early_total", "counter", "Requests whose client left before their first output was due.");
    total.pools.iter().for_each(|(pool, stats)| page.sample(&[("pool", pool)], stats.left_early));
    page.begin("limited_total", "counter", "Requests that a limit of their tenant or key refused.");
    total.pools.iter().for_each(|(pool, stats)| page.sample(&[("pool", pool)], stats.limited));
    page.begin(
        "unserved_total",
        "counter",
        "Requests that failed, were turned away or were given up on through no fault of their own.",
    );
    total.pools.iter().for_each(|(pool, stats)| page.sample(&[("pool", pool)], stats.unserved.values().sum::<u64>()));
    page.begin("headroom_ratio", "gauge", "The share of KV memory that admission leaves free.");
    for pool in pools {
        page.sample(&[("pool", &pool.name)], pool.lock().config.headroom());
    }
    let costs = || pools.iter().filter_map(|pool| Some((pool, config.usage.costs.pools.get(&*pool.name)?)));
    page.begin("hourly_cost", "gauge", "What the pool costs an hour, as configured.");
    costs().for_each(|(pool, cost)| page.sample(&[("pool", &pool.name)], cost.hourly));
    page.begin("cost_target", "gauge", "The most that a million output tokens should cost.");
    for (pool, cost) in costs() {
        page.sample(&[("pool", &pool.name)], cost_target(Some(cost), &pool.lock().config.model));
    }
}

fn pools(page: &mut Exposition, pools: &[Arc<PoolState>], config: &Config) {
    page.begin("queue_waiting", "gauge", "Requests that wait for a replica.");
    pools.iter().for_each(|pool| page.sample(&[("pool", &pool.name)], pool.queue.waiting()));
    for (role, [ratio, wanted]) in Role::ALL
        .into_iter()
        .zip([["pool_load_ratio", "replicas_wanted"], ["prefill_load_ratio", "prefill_replicas_wanted"]])
    {
        let has_role = |pool: &&Arc<PoolState>| role == Role::Decode || pool.dispatch.replicas.load().has_prefillers;
        let needs = Vec::from_iter(
            pools.iter().filter(has_role).map(|pool| (&*pool.name, pool.lock().review.sizing.need(role))),
        );
        page.begin(
            ratio,
            "gauge",
            "Offered work, refused and waiting included, over what the replicas can serve within their targets.",
        );
        needs.iter().for_each(|(pool, need)| page.sample(&[("pool", pool)], need.load_ratio()));
        page.begin(wanted, "gauge", "The replicas that would serve the offered work within their targets.");
        needs.iter().for_each(|(pool, need)| page.sample(&[("pool", pool)], need.wanted()));
    }
    page.begin("cached_tokens_total", "counter", "Cached prompt tokens, as predicted and as the engine reported them.");
    for pool in pools {
        let accuracy = pool.dispatch.scheduler.cache_accuracy();
        for (kind, tokens) in [
            ("predicted", accuracy.predicted_tokens),
            ("actual", accuracy.actual_tokens),
            ("mispredicted", accuracy.mispredicted_tokens),
        ] {
            page.sample(&[("pool", &pool.name), ("kind", kind)], tokens);
        }
    }
    page.begin(
        "target_out_of_reach",
        "gauge",
        "Whether the pool would miss the tier's target even with nothing else to do.",
    );
    for pool in pools {
        let replicas = pool.dispatch.replicas.load();
        for (name, tier) in &config.tiers {
            page.sample(
                &[("pool", &pool.name), ("tier", name)],
                u8::from(is_out_of_reach(&replicas.candidates, &tier.tier())),
            );
        }
    }
}

fn replicas(page: &mut Exposition, pools: &[Arc<PoolState>]) {
    let mut gauge = |name, help, read: fn(&ReplicaState, &EngineState, Load) -> Option<f64>| {
        page.begin(name, "gauge", help);
        for pool in pools {
            for (replica, engine) in pool
                .lock()
                .replicas
                .iter()
                .flat_map(|replica| replica.engines.iter().map(move |engine| (replica, engine)))
            {
                if let Some(value) = read(replica, engine, engine.engine().ledger.load()) {
                    page.sample(&[("pool", &pool.name), ("replica", &engine.engine().name)], value);
                }
            }
        }
    };
    gauge("replica_up", "Whether the replica gets requests.", |replica, engine, _| {
        Some(replica.problem_of(engine).is_none().into())
    });
    gauge("replica_sequences", "Sequences that this gateway has on the replica.", |_, _, load| {
        Some(load.sequences as f64)
    });
    gauge("replica_pending_prefill_tokens", "Uncached prompt tokens that await a first token.", |_, _, load| {
        Some(load.prefill_tokens as f64)
    });
    gauge("replica_kv_promised_tokens", "KV tokens that this gateway's requests hold or will.", |_, _, load| {
        Some(load.kv_tokens as f64)
    });
    gauge(
        "replica_kv_usage_ratio",
        "The share of KV memory in use, as the replica reports it.",
        |replica, engine, _| engine.scrape.as_ref().filter(|_| replica.metrics_problem.is_none())?.kv_usage,
    );
}

fn tenants(page: &mut Exposition, tenants: &[Arc<Tenant>]) {
    page.begin("tenant_tokens_total", "counter", "Tokens billed.");
    for tenant in tenants {
        let used = tenant.allowance.meter.reading();
        page.sample(&[("tenant", &tenant.name), ("kind", "input")], used.input_tokens);
        page.sample(&[("tenant", &tenant.name), ("kind", "output")], used.output_tokens);
    }
    page.begin("tenant_in_flight", "gauge", "Sequences in flight through this gateway.");
    tenants.iter().for_each(|tenant| page.sample(&[("tenant", &tenant.name)], tenant.allowance.quota.in_flight()));
    page.begin("tenant_refusals_total", "counter", "Requests that a limit refused. A series starts with its first.");
    for tenant in tenants {
        let counts = LIMITS.iter().zip(&tenant.state.refusals).map(|(limit, count)| (limit, count.load(Relaxed)));
        counts
            .filter(|(_, count)| *count > 0)
            .for_each(|(limit, count)| page.sample(&[("tenant", &tenant.name), ("limit", limit)], count));
    }
    let budgets = || tenants.iter().filter_map(|tenant| Some((tenant, tenant.allowance.budget?)));
    page.begin("tenant_budget", "gauge", "What the tenant may spend in its day or month.");
    budgets().for_each(|(tenant, budget)| page.sample(&[("tenant", &tenant.name)], budget.amount));
    page.begin("tenant_budget_left", "gauge", "What is left of that, over all gateways.");
    budgets()
        .for_each(|(tenant, budget)| page.sample(&[("tenant", &tenant.name)], tenant.allowance.meter.left_of(budget)));
}

fn services(page: &mut Exposition, running: &Running) {
    if let Some(redis) = running.tenants.quotas.status() {
        page.begin("redis_degraded", "gauge", "Whether quotas are being enforced without Redis.")
            .sample(&[], u8::from(redis.is_degraded));
        page.begin("redis_gateways", "gauge", "The gateways that share the quotas.").sample(&[], redis.gateways);
        page.begin("redis_errors_total", "counter", "Calls to Redis that failed or timed out.")
            .sample(&[], redis.errors);
    }
    if let Some(journal) = running.journal.as_ref().map(|journal| journal.status()) {
        page.begin("journal_healthy", "gauge", "Whether usage records can be written.")
            .sample(&[], u8::from(journal.healthy));
        page.begin("journal_waiting_records", "gauge", "Usage records that are not written yet.")
            .sample(&[], journal.waiting);
        if let Some(size) = journal.size {
            page.begin("journal_bytes", "gauge", "The size of the journal's files.").sample(&[], size.bytes);
            page.begin("journal_disk_bytes", "gauge", "The size of the journal's file system.")
                .sample(&[], size.disk_bytes);
            page.begin("journal_disk_free_bytes", "gauge", "The room that is left there.")
                .sample(&[], size.disk_free_bytes);
        }
        page.begin("journal_records_total", "counter", "Usage records, and requests refused for want of room for one.");
        let counts = [
            ("written", Some(journal.written)),
            ("refused", Some(journal.refused)),
            ("dropped", Some(journal.dropped)),
            ("shipped", journal.shipped),
        ];
        counts
            .into_iter()
            .filter_map(|(fate, count)| Some((fate, count?)))
            .for_each(|(fate, count)| page.sample(&[("fate", fate)], count));
    }
    if let Some(exporter) = &running.exporter {
        page.begin("traces_dropped_total", "counter", "Sampled requests whose spans did not reach the collector.")
            .sample(&[], exporter.tracer.dropped.load(Relaxed));
    }
    if running.config().server.state.is_some() {
        page.begin("state_healthy", "gauge", "Whether keys, tenants and spend are being stored and shared.")
            .sample(&[], u8::from(running.tenants.problems().is_empty()));
    }
    page.begin("buffered_bytes", "gauge", "Request bodies and unstreamed answers in memory.")
        .sample(&[], running.gateway.buffered.used());
}

fn shards(page: &mut Exposition, admin: &Admin, reports: &[Stats]) {
    let shards: Vec<_> = admin
        .running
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
