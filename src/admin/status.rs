//! `/status`: the state of the shards, pools and replicas, as JSON.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use axum::Json;
use axum::extract::State;
use scheduler::engine::Role;
use scheduler::failings::Failing;
use serde_json::{Map, Value, json};
use shard::clock;
use shard::limits::allowance::LIMITS;
use shard::limits::meter::Per;
use shard::limits::money::Money;
use shard::reporting::punctuality::Latency;
use shard::reporting::record::Outcome;
use shard::reporting::stats::{Durations, PoolStats, Stats};
use shard::table::tenant::Tenant;

use super::targets::{self, Facts};
use super::window::{Window, WindowSample, reported};
use super::{Admin, Failure, summary};
use crate::fleet::gossip::Courier;
use crate::fleet::{EngineState, PoolState, ReplicaState, TokenizerState};
use crate::millis;
use crate::process::allocator;

pub async fn page(State(admin): State<Arc<Admin>>) -> Result<Json<Value>, Failure> {
    // Read before this page allocates anything.
    let allocated_bytes = allocator::allocated_bytes();
    // Taken first, so that no sample is newer than the reports.
    let past = admin.recent.samples();
    let reports = admin.reports().await?;
    let window = Window::new(past, WindowSample::new(&admin.running, &reports));
    let total = &window.last.total;
    let config = admin.running.config();
    let shards: Vec<_> =
        reports.iter().enumerate().map(|(index, stats)| shard(&admin, index, stats, &window)).collect();

    let idle = PoolStats::default();
    let mut pools = Map::new();
    let mut all_facts = Vec::new();
    for state in admin.running.fleet.pools() {
        let facts = Facts::gather(&state, &window, &admin.running);
        let stats = total.pools.get(&state.name).unwrap_or(&idle);
        pools.insert(state.name.to_string(), pool(&state, stats, &window, &facts));
        all_facts.push(facts);
    }
    let mut tenants = Map::new();
    for state in admin.running.tenants.served() {
        tenants.insert(state.name.to_string(), tenant(&state, &window));
    }
    let errors: Map<_, _> = total.errors.iter().map(|(code, count)| (code.name().to_owned(), json!(count))).collect();

    Ok(Json(json!({
        "version": env!("CARGO_PKG_VERSION"),
        "name": config.server.name,
        "process_id": std::process::id(),
        "ready": admin.running.gateway.unready().is_none(),
        "summary": summary::summary(&admin, &window, &all_facts),
        "shards": shards,
        "pools": pools,
        "tenants": tenants,
        "redis": admin.running.tenants.quotas.status(),
        "other_gateways": admin.running.courier.as_ref().map(Courier::other_gateways).unwrap_or_default(),
        "gossip_problem": admin.running.courier.as_ref().and_then(Courier::problem),
        "journal": admin.running.journal.as_ref().map(|journal| journal.status()),
        "batches": admin.running.batches.as_ref().map(|batches| batches.status()),
        "remembered_bytes": shard::prompt::remembered_bytes(),
        "buffered_bytes": admin.running.gateway.buffered.used(),
        "allocated_bytes": allocated_bytes,
        "undiscovered_replicas": admin.running.undiscovered(),
        "overhead_ms": quantiles(&total.overhead),
        "errors": errors,
        "tokenizer_fallbacks": total.tokenizer_fallbacks,
        "recent": {"seconds": window.seconds, "overhead_ms": quantiles(&window.overhead())},
    })))
}

fn shard(admin: &Admin, index: usize, stats: &Stats, window: &Window) -> Value {
    let shard = &admin.running.gateway.shards[index];
    let recent = window.shard(index);
    json!({
        "cpu": shard.settings.cpu,
        "driver": admin.drivers[index],
        "connections": shard.connections(),
        "cpu_seconds": stats.cpu_time.as_secs_f64(),
        "events": stats.events,
        "loop_delay_ms": quantiles(&stats.loop_delay),
        "settings": shard.settings,
        "recent": {
            "cpu_share": recent.cpu_time.as_secs_f64() / window.seconds,
            "events_per_second": recent.events as f64 / window.seconds,
            "loop_delay_ms": quantiles(&recent.loop_delay),
        },
    })
}

fn pool(state: &PoolState, stats: &PoolStats, window: &Window, facts: &Facts) -> Value {
    let pool = state.lock();
    let need = pool.review.sizing.need(Role::Decode);
    let prefill = if state.dispatch.replicas.load().has_prefillers {
        let prefill_need = pool.review.sizing.need(Role::Prefill);
        let transfer = state.dispatch.scheduler.transfer();
        json!({
            "load_ratio": prefill_need.load_ratio(),
            "replicas_wanted": prefill_need.wanted(),
            "transfer_ms": transfer.base * 1e3,
            "transfer_us_per_token": transfer.per_token * 1e6,
            "splits_per_second": facts.traffic.splits as f64 / window.seconds,
        })
    } else {
        Value::Null
    };
    let has_standing_queue = facts.waiting > 0 && facts.need.serving > 0 && need.load_ratio() > 1.0;
    let sessions = &state.dispatch.scheduler.sessions;
    let mut engines = Vec::new();
    for replica in &pool.replicas {
        for state in &replica.engines {
            let mut row = engine(replica, state, window);
            row["sessions"] = json!(sessions.report_on(&state.candidate));
            engines.push(row);
        }
    }
    json!({
        "model": pool.config.model,
        "aliases": pool.config.aliases,
        "tokenizer": tokenizer(&pool.tokenizer),
        "requests": by_outcome(|outcome| stats.requests.get(&outcome).copied().unwrap_or(0)),
        "waiting": state.queue.waiting(),
        "overloaded": state.dispatch.scheduler.is_overloaded(clock::now()) || has_standing_queue,
        "sessions": sessions.counts(),
        "queue_ms": quantiles(&stats.queue_time),
        "input_tokens": stats.input_tokens,
        "output_tokens": stats.output_tokens,
        "ttft_ms": quantiles(&stats.times(Latency::Ttft)),
        "tpot_ms": quantiles(&stats.times(Latency::Tpot)),
        "headroom": facts.headroom,
        "load_ratio": need.load_ratio(),
        "replicas_wanted": need.wanted(),
        "prefill": prefill,
        "targets": targets::judge(facts),
        "tiers": targets::judge_tiers(facts),
        "recent": {
            "requests_per_second": facts.traffic.requests as f64 / window.seconds,
            "output_tokens_per_second": facts.traffic.output_tokens as f64 / window.seconds,
            "queue_ms": quantiles(&facts.traffic.queue_time),
            "cache_hit_share": facts.cache_hit_share,
        },
        "replicas": engines,
    })
}

fn tokenizer(state: &TokenizerState) -> Value {
    match state {
        TokenizerState::Loading => json!({"state": "loading"}),
        TokenizerState::Loaded { source, tokenizer } => {
            json!({"state": "loaded", "source": source, "template_problem": tokenizer.template_problem()})
        }
        TokenizerState::Missing { cause } => json!({"state": "estimating", "cause": cause}),
    }
}

fn engine(replica: &ReplicaState, engine: &EngineState, window: &Window) -> Value {
    let problems = [replica.problem_of(engine), replica.models_problem.clone(), replica.metrics_problem.clone()];
    let now = clock::now();
    let speed = engine.candidate.speed;
    let mut failures = Map::new();
    for (failing, count) in window.failings(engine.engine()) {
        failures.insert(failing.name().to_owned(), count.into());
    }
    let registered = replica.loader.registered();
    let adapters = replica.spec.adapters.iter().filter(|source| registered.contains(&source.id()));
    json!({
        "name": engine.engine().name,
        "zone": replica.spec.config.zone,
        "role": engine.candidate.role,
        "version": replica.identity.version,
        "healthy": replica.problem_of(engine).is_none(),
        "withdrawn": replica.is_drained || replica.is_removed,
        "rotation": engine.candidate.rotation,
        "failures": engine.candidate.failures,
        "slowness": engine.candidate.slowness,
        "ramp": engine.candidate.ramp(now),
        "problems": problems.into_iter().flatten().collect::<Vec<_>>(),
        "capacity": engine.candidate.capacity,
        "ledger": engine.engine().ledger.load(),
        "other_gateways": engine.engine().ledger.others_load(),
        "foreign_sequences": engine.candidate.observed_at(now).map(|observed| observed.foreign.sequences),
        "reported": reported(replica, engine),
        "prefill_us_per_token": speed.prefill_per_token * 1e6,
        "step_ms": speed.step_base * 1e3,
        "delay_ms": speed.delay(engine.engine().ledger.total_load().sequences as f64) * 1e3,
        "kv_events": engine.kv_events,
        "adapters": adapters.map(|source| &source.name).collect::<Vec<_>>(),
        "last_failure": engine.engine().failings.latest().map(Failing::habit),
        "recent": {
            "cache_hit_share": window.cache_hit_share([engine.engine().name.as_str()]),
            "failures": failures,
        },
    })
}

fn tenant(tenant: &Tenant, window: &Window) -> Value {
    let state = &tenant.state;
    let allowance = &tenant.allowance;
    let contract = allowance.quota.contract();
    let used = allowance.meter.reading();
    let recent = window.tenant(&tenant.name);
    let mut refusals = Map::new();
    for (limit, count) in LIMITS.into_iter().zip(recent.refusals) {
        if count > 0 {
            refusals.insert(limit.to_owned(), count.into());
        }
    }
    let mut other_refusals = Vec::new();
    for (kind, count) in window.other_refusals(&tenant.name) {
        other_refusals.push(json!({"cause": kind.cause, "key_id": kind.key_id.as_deref(), "count": count}));
    }
    // The period is that of `/v1/usage`. A gateway that keeps no state has none, and counts from its start.
    let per = allowance.budget.map_or(Per::Month, |budget| budget.per);
    let period = allowance.meter.period(per);
    let spend = Money(period.map_or(used.spend, |period| period.used.spend));
    let budget = allowance
        .budget
        .map(|budget| json!({"amount": budget.amount, "per": budget.per, "left": allowance.meter.left_of(budget)}));
    json!({
        "tier": tenant.tier.as_ref().map(|tier| &tier.name),
        "tokens_per_second": contract.tokens_per_second,
        "burst_tokens": contract.burst_tokens,
        "max_in_flight": contract.max_in_flight,
        "requests_per_minute": contract.requests_per_minute,
        "spend": {"amount": spend, "per": period.and(Some(per))},
        "budget": budget,
        "in_flight": allowance.quota.in_flight(),
        "requests": by_outcome(|outcome| state.requests[outcome as usize].load(Relaxed)),
        "input_tokens": used.input_tokens,
        "output_tokens": used.output_tokens,
        "recent": {
            "requests": by_outcome(|outcome| recent.requests[outcome as usize]),
            "refusals": refusals,
            "other_refusals": other_refusals,
            "tokens_per_second": recent.tokens as f64 / window.seconds,
            "charged_tokens_per_second": recent.charged_tokens as f64 / window.seconds,
        },
    })
}

fn by_outcome(count: impl Fn(Outcome) -> u64) -> Map<String, Value> {
    Outcome::ALL.into_iter().map(|outcome| (outcome.name().to_owned(), count(outcome).into())).collect()
}

fn quantiles(durations: &Durations) -> Value {
    let milliseconds = |quantile| durations.quantile(quantile).map(millis);
    json!({"p50": milliseconds(0.5), "p95": milliseconds(0.95), "p99": milliseconds(0.99)})
}
