//! `/metrics`. Every label's value comes from the configuration or a fixed list, never from a client.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use scheduler::engine::Role;
use scheduler::ledger::Load;
use scheduler::request::Tier;
use scheduler::retry::Fault;
use scheduler::router::is_out_of_reach;
use scheduler::sessions::CacheReport;
use shard::api::error::Code;
use shard::clock;
use shard::limits::allowance::LIMITS;
use shard::prompt::Fallback;
use shard::reporting::punctuality::Latency;
use shard::reporting::record::{Lack, Outcome};
use shard::reporting::stats::{PoolStats, Stats};
use shard::table::tenant::Tenant;

use super::exposition::Exposition;
use super::targets::cost_target;
use super::window::reported;
use super::{Admin, Failure};
use crate::batches::BatchesStatus;
use crate::config::Config;
use crate::fleet::{EngineState, PoolState, ReplicaState};
use crate::table::Running;

const TTFT_BOUNDS: &[f64] = &[0.025, 0.05, 0.1, 0.18, 0.25, 0.4, 0.6, 1.0, 2.5, 5.0, 10.0, 30.0, 120.0];
const QUEUE_BOUNDS: &[f64] = &[0.001, 0.01, 0.05, 0.1, 0.25, 0.5, 1.0, 5.0, 30.0, 120.0, 600.0];
const TPOT_BOUNDS: &[f64] = &[0.005, 0.01, 0.015, 0.02, 0.03, 0.04, 0.05, 0.075, 0.1, 0.25, 1.0];
const OVERHEAD_BOUNDS: &[f64] = &[0.000_05, 0.000_1, 0.000_25, 0.000_5, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 1.0];
const LOOP_DELAY_BOUNDS: &[f64] = &[0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 1.0];

pub async fn page(State(admin): State<Arc<Admin>>) -> Result<impl IntoResponse, Failure> {
    let reports = admin.reports().await?;
    let mut total = super::total(&reports);
    let pools = admin.running.fleet.pools();
    // A series that starts at zero shows its first increase.
    for pool in &pools {
        total.pool(&pool.name);
    }
    let config = admin.running.config();
    let mut page = Exposition::default();
    requests(&mut page, &total);
    latencies(&mut page, &total);
    targets(&mut page, &total, &pools, &config);
    self::pools(&mut page, &pools, &config);
    replicas(&mut page, &pools);
    tenants(&mut page, &admin.running.tenants.served());
    services(&mut page, &admin.running);
    if let Some(kept) = &admin.running.batches {
        batches(&mut page, &kept.status());
    }
    shards(&mut page, &admin, &reports);
    page.begin_counter("log_lines_dropped_total", "Log lines lost because the log could not be written fast enough.");
    page.sample(&[], admin.dropped_log_lines.dropped_lines());
    Ok(([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], page.text))
}

fn requests(page: &mut Exposition, total: &Stats) {
    page.begin_counter("requests_total", "Requests for a pool, by how they ended.");
    for (pool, stats) in &total.pools {
        for outcome in Outcome::ALL {
            page.sample(&[("pool", pool), ("outcome", outcome.name())], stats.requests.get(&outcome).unwrap_or(&0));
        }
    }
    page.begin_counter("errors_total", "Errors sent to clients, by code.");
    for code in Code::ALL {
        page.sample(&[("code", code.name())], total.errors.get(code).unwrap_or(&0));
    }
    page.begin_counter("tokens_total", "Tokens served.");
    for (pool, stats) in &total.pools {
        page.sample(&[("pool", pool), ("kind", "input")], stats.input_tokens);
        page.sample(&[("pool", pool), ("kind", "output")], stats.output_tokens);
    }
    page.begin_counter("tier_tokens_total", "Tokens served, in and out, by the tier that served them.");
    for (pool, stats) in &total.pools {
        for (name, tier) in &stats.tiers {
            page.sample(&[("pool", pool), ("tier", name.as_deref().unwrap_or_default())], tier.tokens);
        }
    }
    page.begin_counter("gave_way_total", "Attempts at background work that were stopped, to be run again.");
    for (pool, stats) in &total.pools {
        page.sample(&[("pool", pool)], stats.stops);
    }
    page.begin_counter("prompt_drift_tokens_total", "Differences between the engine's prompt counts and ours.");
    for (pool, stats) in &total.pools {
        page.sample(&[("pool", pool)], stats.drift_tokens);
    }
    page.begin_counter("retries_total", "Attempts made again on another replica, by what ended the last one.");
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
    page.begin_counter("resumes_total", "Broken streams that went on at another replica.");
    for (pool, stats) in &total.pools {
        page.sample(&[("pool", pool)], stats.resumes);
    }
    page.begin_counter("fallbacks_total", "Requests that left the pool for another of their alias, by what it lacked.");
    for (pool, stats) in &total.pools {
        for lack in Lack::ALL {
            page.sample(&[("pool", pool), ("cause", lack.name())], stats.moves.get(&lack).unwrap_or(&0));
        }
    }
    page.begin_counter("splits_total", "Requests that were sent to a prefill replica.");
    for (pool, stats) in &total.pools {
        page.sample(&[("pool", pool)], stats.splits);
    }
    page.begin_counter("failed_splits_total", "Those of them in which either leg failed before any output.");
    for (pool, stats) in &total.pools {
        page.sample(&[("pool", pool)], stats.failed_splits);
    }
    page.begin_counter("tokenizer_fallbacks_total", "Requests whose prompt was estimated from its bytes.");
    for cause in Fallback::ALL.map(Fallback::name) {
        page.sample(&[("cause", cause)], total.tokenizer_fallbacks.get(cause).unwrap_or(&0));
    }
}

fn latencies(page: &mut Exposition, total: &Stats) {
    page.begin_histogram("ttft_seconds", "From a streamed request's first byte to its first output.");
    for (pool, stats) in &total.pools {
        page.histogram(&[("pool", pool)], TTFT_BOUNDS, &stats.times(Latency::Ttft));
    }
    page.begin_histogram("tpot_seconds", "The mean time between a streamed request's tokens.");
    for (pool, stats) in &total.pools {
        page.histogram(&[("pool", pool)], TPOT_BOUNDS, &stats.times(Latency::Tpot));
    }
    page.begin_histogram("queue_seconds", "How long a dispatched request waited for a replica.");
    for (pool, stats) in &total.pools {
        page.histogram(&[("pool", pool)], QUEUE_BOUNDS, &stats.queue_time);
    }
    page.begin_histogram(
        "overhead_seconds",
        "From a request's last byte to its dispatch, less any wait for a replica.",
    );
    page.histogram(&[], OVERHEAD_BOUNDS, &total.overhead);
}

/// What alerts need in order to hold a pool to its targets without repeating the configuration.
fn targets(page: &mut Exposition, total: &Stats, pools: &[Arc<PoolState>], config: &Config) {
    page.begin_counter(
        "target_requests_total",
        "Requests that had a latency target, as soon as it is sure how they did.",
    );
    for (pool, stats) in &total.pools {
        for name in config.tiers.keys() {
            tier_results(page, pool, stats, Some(name), config.tier_rules(name));
        }
        tier_results(page, pool, stats, None, None);
    }
    page.begin_counter("left_early_total", "Requests whose client left before their first output was due.");
    for (pool, stats) in &total.pools {
        page.sample(&[("pool", pool)], stats.left_early);
    }
    page.begin_counter("limited_total", "Requests that a limit of their tenant or key refused.");
    for (pool, stats) in &total.pools {
        page.sample(&[("pool", pool)], stats.limited);
    }
    page.begin_counter(
        "unserved_total",
        "Requests that failed, were turned away or were given up on through no fault of their own.",
    );
    for (pool, stats) in &total.pools {
        page.sample(&[("pool", pool)], stats.unserved.values().sum::<u64>());
    }
    page.begin_gauge("headroom_ratio", "The share of KV memory that admission leaves free.");
    for pool in pools {
        page.sample(&[("pool", &pool.name)], pool.lock().config.headroom());
    }
    let costs = || pools.iter().filter_map(|pool| Some((pool, config.usage.costs.pools.get(&*pool.name)?)));
    page.begin_gauge("hourly_cost", "What the pool costs an hour, as configured.");
    for (pool, cost) in costs() {
        page.sample(&[("pool", &pool.name)], cost.hourly);
    }
    page.begin_gauge("cost_target", "The most that a million output tokens should cost.");
    for (pool, cost) in costs() {
        page.sample(&[("pool", &pool.name)], cost_target(Some(cost), &pool.lock().config.model));
    }
}

/// The samples of `target_requests_total` for one tier of a pool, or for its requests with no tier.
fn tier_results(page: &mut Exposition, pool: &str, stats: &PoolStats, name: Option<&str>, tier: Option<Tier>) {
    let tier_stats = stats.tiers.get(&name.map(Arc::from));
    for latency in Latency::ALL {
        if latency.target(tier).is_none() {
            continue;
        }
        let tally = tier_stats.map(|stats| stats.tallies[latency as usize]).unwrap_or_default();
        for (result, count) in [("met", tally.met), ("missed", tally.missed)] {
            let mut labels = vec![("pool", pool), ("target", latency.name()), ("result", result)];
            if let Some(name) = name {
                labels.push(("tier", name));
            }
            page.sample(&labels, count);
        }
    }
}

fn needs(page: &mut Exposition, pools: &[Arc<PoolState>], role: Role) {
    let (load_ratio, wanted) = match role {
        Role::Decode => ("pool_load_ratio", "replicas_wanted"),
        Role::Prefill => ("prefill_load_ratio", "prefill_replicas_wanted"),
    };
    let mut needs = Vec::new();
    for pool in pools {
        if role == Role::Decode || pool.dispatch.replicas.load().has_prefillers {
            needs.push((&*pool.name, pool.lock().review.sizing.need(role)));
        }
    }
    page.begin_gauge(
        load_ratio,
        "Offered work, refused and waiting included, over what the replicas can serve within their targets.",
    );
    for (pool, need) in &needs {
        page.sample(&[("pool", pool)], need.load_ratio());
    }
    page.begin_gauge(wanted, "The replicas that would serve the offered work within their targets.");
    for (pool, need) in &needs {
        page.sample(&[("pool", pool)], need.wanted());
    }
}

fn sessions(page: &mut Exposition, pools: &[Arc<PoolState>]) {
    page.begin_gauge("sessions", "Agents' sessions on all gateways.");
    for pool in pools {
        let counts = pool.dispatch.scheduler.sessions.counts();
        page.sample(&[("pool", &pool.name), ("state", "resident")], counts.resident);
        page.sample(&[("pool", &pool.name), ("state", "waiting")], counts.waiting);
    }
    let mut sample_caches = |name, help, figure: fn(CacheReport) -> Option<f64>| {
        page.begin_gauge(name, help);
        for pool in pools {
            for candidate in &pool.dispatch.replicas.load().candidates {
                if let Some(value) = pool.dispatch.scheduler.sessions.report_on(candidate).and_then(figure) {
                    page.sample(&[("pool", &pool.name), ("replica", &candidate.engine.name)], value);
                }
            }
        }
    };
    sample_caches("replica_session_tokens", "The histories of the replica's resident sessions.", |cache| {
        Some(cache.working_set_tokens as f64)
    });
    sample_caches("replica_remembered_tokens", "What the replica can keep cached, in host memory too.", |cache| {
        Some(cache.remembered_tokens as f64)
    });
    sample_caches("replica_prefix_survival_seconds", "How long an idle session's history stays cached.", |cache| {
        cache.survival_seconds
    });
}

fn pools(page: &mut Exposition, pools: &[Arc<PoolState>], config: &Config) {
    page.begin_gauge("queue_waiting", "Requests that wait for a replica.");
    for pool in pools {
        page.sample(&[("pool", &pool.name)], pool.queue.waiting());
    }
    for role in Role::ALL {
        needs(page, pools, role);
    }
    sessions(page, pools);
    page.begin_counter("cached_tokens_total", "Cached prompt tokens, as predicted and as the engine reported them.");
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
    page.begin_gauge(
        "target_out_of_reach",
        "Whether the pool would miss the tier's target even with nothing else to do.",
    );
    for pool in pools {
        let replicas = pool.dispatch.replicas.load();
        for name in config.tiers.keys() {
            let is_out_of_reach = is_out_of_reach(&replicas.candidates, &config.tier_rules(name).unwrap_or_default());
            page.sample(&[("pool", &pool.name), ("tier", name)], u8::from(is_out_of_reach));
        }
    }
}

fn replicas(page: &mut Exposition, pools: &[Arc<PoolState>]) {
    page.begin_gauge("replica_up", "Whether the replica gets requests.");
    sample_engines(page, pools, |replica, engine| Some(replica.problem_of(engine).is_none().into()));
    page.begin_gauge("replica_sequences", "Sequences that this gateway has on the replica.");
    sample_engines(page, pools, |_, engine| Some(load(engine).sequences as f64));
    page.begin_gauge("replica_other_gateways_sequences", "Sequences that other gateways say they have there.");
    sample_engines(page, pools, |_, engine| Some(engine.engine().ledger.others_load().sequences as f64));
    page.begin_gauge("replica_foreign_sequences", "Sequences there that no gateway has told of.");
    sample_engines(page, pools, |_, engine| Some(engine.candidate.observed_at(clock::now())?.foreign.sequences as f64));
    page.begin_gauge(
        "replica_pending_prefill_tokens",
        "Uncached prompt tokens that await a first token. One that is late in a long prompt counts for more.",
    );
    sample_engines(page, pools, |_, engine| Some(load(engine).prefill_tokens as f64));
    page.begin_gauge("replica_kv_promised_tokens", "KV tokens that this gateway's requests hold or will.");
    sample_engines(page, pools, |_, engine| Some(load(engine).kv_tokens as f64));
    page.begin_gauge("replica_kv_usage_ratio", "The share of KV memory in use, as the replica reports it.");
    sample_engines(page, pools, |replica, engine| reported(replica, engine)?.kv_usage);
}

fn sample_engines(
    page: &mut Exposition,
    pools: &[Arc<PoolState>],
    read: fn(&ReplicaState, &EngineState) -> Option<f64>,
) {
    for pool in pools {
        for replica in &pool.lock().replicas {
            for engine in &replica.engines {
                if let Some(value) = read(replica, engine) {
                    page.sample(&[("pool", &pool.name), ("replica", &engine.engine().name)], value);
                }
            }
        }
    }
}

fn load(engine: &EngineState) -> Load {
    engine.engine().ledger.load()
}

fn tenants(page: &mut Exposition, tenants: &[Arc<Tenant>]) {
    page.begin_counter("tenant_tokens_total", "Tokens billed.");
    for tenant in tenants {
        let used = tenant.allowance.meter.reading();
        page.sample(&[("tenant", &tenant.name), ("kind", "input")], used.input_tokens);
        page.sample(&[("tenant", &tenant.name), ("kind", "output")], used.output_tokens);
    }
    page.begin_gauge("tenant_in_flight", "Sequences in flight through this gateway.");
    for tenant in tenants {
        page.sample(&[("tenant", &tenant.name)], tenant.allowance.quota.in_flight());
    }
    page.begin_counter("tenant_refusals_total", "Requests that a limit refused. A series starts with its first.");
    for tenant in tenants {
        for (limit, count) in LIMITS.iter().zip(&tenant.state.refusals) {
            let count = count.load(Relaxed);
            if count > 0 {
                page.sample(&[("tenant", &tenant.name), ("limit", limit)], count);
            }
        }
    }
    let budgets = || tenants.iter().filter_map(|tenant| Some((tenant, tenant.allowance.budget?)));
    page.begin_gauge("tenant_budget", "What the tenant may spend in its day or month.");
    for (tenant, budget) in budgets() {
        page.sample(&[("tenant", &tenant.name)], budget.amount);
    }
    page.begin_gauge("tenant_budget_left", "What is left of that, over all gateways.");
    for (tenant, budget) in budgets() {
        page.sample(&[("tenant", &tenant.name)], tenant.allowance.meter.left_of(budget));
    }
}

fn batches(page: &mut Exposition, status: &BatchesStatus) {
    page.begin_gauge("batches_healthy", "Whether the folder of batches can be read and written.");
    page.sample(&[], u8::from(status.problem.is_none()));
    page.begin_gauge("batches_open", "Batches in the folder that have not ended, whichever gateway runs them.");
    page.sample(&[], status.open);
    page.begin_gauge("batches_running", "Batches that this gateway runs.");
    page.sample(&[], status.running.len());
    page.begin_gauge("batch_unfinished_lines", "The lines of those batches that have no result yet.");
    page.sample(&[("state", "waiting")], status.running.iter().map(|batch| batch.waiting).sum::<usize>());
    page.sample(&[("state", "in_flight")], status.running.iter().map(|batch| batch.in_flight).sum::<usize>());
    page.begin_counter("batch_lines_total", "Results that this gateway has stored.");
    page.sample(&[("outcome", "completed")], status.completed_lines);
    page.sample(&[("outcome", "failed")], status.failed_lines);
}

fn services(page: &mut Exposition, running: &Running) {
    if let Some(redis) = running.tenants.quotas.status() {
        page.begin_gauge("redis_degraded", "Whether quotas are being enforced without Redis.");
        page.sample(&[], u8::from(redis.is_degraded));
        page.begin_gauge("redis_gateways", "The gateways that share the quotas.");
        page.sample(&[], redis.gateways);
        page.begin_counter("redis_errors_total", "Calls to Redis that failed or timed out.");
        page.sample(&[], redis.errors);
    }
    if let Some(courier) = &running.courier {
        page.begin_gauge("gossip_healthy", "Whether the fleet's load can be shared through Redis.");
        page.sample(&[], u8::from(courier.problem().is_none()));
        page.begin_gauge("gossip_gateways", "The other gateways that this one hears from, on any of its replicas.");
        page.sample(&[], courier.other_gateways().iter().filter(|gateway| gateway.is_understood).count());
    }
    if let Some(journal) = running.journal.as_ref().map(|journal| journal.status()) {
        page.begin_gauge("journal_healthy", "Whether usage records can be written.");
        page.sample(&[], u8::from(journal.healthy));
        page.begin_gauge("journal_waiting_records", "Usage records that are not written yet.");
        page.sample(&[], journal.waiting);
        if let Some(size) = journal.size {
            page.begin_gauge("journal_bytes", "The size of the journal's files.");
            page.sample(&[], size.bytes);
            page.begin_gauge("journal_disk_bytes", "The size of the journal's file system.");
            page.sample(&[], size.disk_bytes);
            page.begin_gauge("journal_disk_free_bytes", "The room that is left there.");
            page.sample(&[], size.disk_free_bytes);
        }
        page.begin_counter("journal_records_total", "Usage records, and requests refused for want of room for one.");
        page.sample(&[("fate", "written")], journal.written);
        page.sample(&[("fate", "refused")], journal.refused);
        page.sample(&[("fate", "dropped")], journal.dropped);
        if let Some(shipped) = journal.shipped {
            page.sample(&[("fate", "shipped")], shipped);
        }
    }
    if let Some(exporter) = &running.exporter {
        page.begin_counter("traces_dropped_total", "Sampled requests whose spans did not reach the collector.");
        page.sample(&[], exporter.tracer.dropped.load(Relaxed));
    }
    if running.config().server.state.is_some() {
        page.begin_gauge("state_healthy", "Whether keys, tenants and spend are being stored and shared.");
        page.sample(&[], u8::from(running.tenants.problems().is_empty()));
    }
    if let Some(sign_in) = running.sign_in() {
        page.begin_gauge("sign_in_healthy", "Whether the provider's signing keys can be fetched.");
        page.sample(&[], u8::from(sign_in.problem().is_none()));
        page.begin_counter("sign_in_checks_total", "Checks of tokens that no shard remembered.");
        page.sample(&[], crate::sign_in::checks_so_far());
    }
    page.begin_gauge("buffered_bytes", "Request bodies and unstreamed answers in memory.");
    page.sample(&[], running.gateway.buffered.used());
    page.begin_gauge("remembered_bytes", "What is kept of conversations, so that they are not tokenized again.");
    page.sample(&[], shard::prompt::remembered_bytes());
}

fn shards(page: &mut Exposition, admin: &Admin, reports: &[Stats]) {
    let shards = &admin.running.gateway.shards;
    let cpus: Vec<_> = shards.iter().map(|shard| shard.settings.cpu.to_string()).collect();
    page.begin_gauge("shard_connections", "Open client connections.");
    for (cpu, shard) in cpus.iter().zip(shards.iter()) {
        page.sample(&[("cpu", cpu)], shard.connections());
    }
    page.begin_counter("shard_cpu_seconds_total", "CPU time of the shard's thread.");
    for (cpu, stats) in cpus.iter().zip(reports) {
        page.sample(&[("cpu", cpu)], stats.cpu_time.as_secs_f64());
    }
    page.begin_counter("shard_events_total", "Stream events relayed.");
    for (cpu, stats) in cpus.iter().zip(reports) {
        page.sample(&[("cpu", cpu)], stats.events);
    }
    page.begin_histogram("shard_loop_delay_seconds", "How late the shard's timer rings. Rounding adds up to 2 ms.");
    for (cpu, stats) in cpus.iter().zip(reports) {
        page.histogram(&[("cpu", cpu)], LOOP_DELAY_BOUNDS, &stats.loop_delay);
    }
}
