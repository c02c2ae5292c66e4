//! `/status`: the state of the shards, pools and replicas, as JSON.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use axum::Json;
use axum::extract::{Query, State};
use scheduler::engine::Role;
use scheduler::failings::Failing;
use scheduler::router::Considered;
use serde_json::{Map, Value, json};
use shard::clock;
use shard::limits::allowance::LIMITS;
use shard::reporting::punctuality::Latency;
use shard::reporting::record::Outcome;
use shard::reporting::stats::{Decision, Durations, PoolStats};
use shard::table::tenant::Tenant;

use super::targets::{self, Facts};
use super::window::{Sample, Window};
use super::{Admin, Failure, summary};
use crate::fleet::TokenizerState;
use crate::fleet::{EngineState, PoolState, ReplicaState};
use crate::millis;

const MAX_DECISIONS: usize = 64;

pub async fn page(State(admin): State<Arc<Admin>>) -> Result<Json<Value>, Failure> {
    // Taken first, so that none of it is newer than the reports.
    let past = admin.recent.samples();
    let reports = admin.reports().await?;
    let window = Window::new(past, Sample::new(&admin.running, &reports));
    let (total, config, idle) = (&window.last.total, admin.running.config(), PoolStats::default());
    let shards = admin.running.gateway.shards.iter().zip(&admin.drivers).zip(&reports).enumerate();
    let shards = shards.map(|(index, ((shard, driver), stats))| {
        let (cpu_share, events_per_second, loop_delay) = window.shard(index);
        json!({
            "cpu": shard.settings.cpu,
            "driver": driver,
            "connections": shard.connections(),
            "cpu_seconds": stats.cpu_time.as_secs_f64(),
            "events": stats.events,
            "loop_delay_ms": quantiles(&stats.loop_delay),
            "settings": shard.settings,
            "recent": {
                "cpu_share": cpu_share,
                "events_per_second": events_per_second,
                "loop_delay_ms": quantiles(&loop_delay),
            },
        })
    });
    let states = admin.running.fleet.pools();
    let facts = Vec::from_iter(states.iter().map(|state| Facts::gather(state, &window, &admin.running)));
    let describe = |(state, facts): (&Arc<PoolState>, _)| {
        (state.name.to_string(), pool(state, total.pools.get(&state.name).unwrap_or(&idle), &window, facts))
    };
    let pools: Map<_, _> = states.iter().zip(&facts).map(describe).collect();
    Ok(Json(json!({
        "version": env!("CARGO_PKG_VERSION"),
        "name": config.server.name,
        "process_id": std::process::id(),
        "ready": admin.running.gateway.unready().is_none(),
        "summary": summary::summary(&admin, &window, &facts),
        "shards": shards.collect::<Vec<_>>(),
        "pools": pools,
        "tenants": admin.running.tenants.served().iter().map(|state| tenant(state, &window)).collect::<Map<_, _>>(),
        "redis": admin.running.tenants.quotas.status(),
        "journal": admin.running.journal.as_ref().map(|journal| journal.status()),
        "buffered_bytes": admin.running.gateway.buffered.used(),
        "undiscovered_replicas": admin.running.undiscovered(),
        "overhead_ms": quantiles(&total.overhead),
        "errors": total.errors.iter().map(|(code, count)| (code.name().to_owned(), json!(count))).collect::<Map<_, _>>(),
        "tokenizer_fallbacks": total.tokenizer_fallbacks,
        "recent": {"seconds": window.seconds, "overhead_ms": quantiles(&window.overhead())},
    })))
}

fn pool(state: &PoolState, stats: &PoolStats, window: &Window, facts: &Facts) -> Value {
    let pool = state.lock();
    let [need, prefill_need] = Role::ALL.map(|role| pool.review.sizing.need(role));
    let prefill = state.dispatch.replicas.load().has_prefillers.then(|| {
        let transfer = state.dispatch.scheduler.transfer();
        json!({
            "load_ratio": prefill_need.load_ratio(),
            "replicas_wanted": prefill_need.wanted(),
            "transfer_ms": transfer.base * 1e3,
            "transfer_us_per_token": transfer.per_token * 1e6,
            "splits_per_second": facts.traffic.splits as f64 / window.seconds,
        })
    });
    let has_standing_queue = facts.waiting > 0 && facts.need.serving > 0 && need.load_ratio() > 1.0;
    let engines =
        pool.replicas.iter().flat_map(|state| state.engines.iter().map(move |engine| replica(state, engine, window)));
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
        "requests": by_outcome(|outcome| stats.requests.get(&outcome).copied().unwrap_or(0)),
        "waiting": state.queue.waiting(),
        "overloaded": state.dispatch.scheduler.is_overloaded(clock::now()) || has_standing_queue,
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
        "replicas": engines.collect::<Vec<_>>(),
    })
}

fn replica(replica: &ReplicaState, engine: &EngineState, window: &Window) -> Value {
    let problems = [replica.problem_of(engine), replica.models_problem.clone(), replica.metrics_problem.clone()];
    let (now, speed) = (clock::now(), engine.candidate.speed);
    let failings = window.failings(engine.engine()).into_iter();
    let registered = replica.loader.registered();
    let adapters = replica.spec.adapters.iter().filter(|source| registered.contains(&source.id()));
    json!({
        "name": engine.engine().name,
        "zone": replica.spec.config.zone,
        "role": engine.candidate.role,
        "version": replica.identity.version,
        "healthy": replica.problem_of(engine).is_none(),
        "rotation": engine.candidate.rotation,
        "failures": engine.candidate.failures,
        "slowness": engine.candidate.slowness,
        "ramp": engine.candidate.ramp(now),
        "problems": problems.into_iter().flatten().collect::<Vec<_>>(),
        "capacity": engine.candidate.capacity,
        "ledger": engine.engine().ledger.load(),
        "foreign_sequences": engine.candidate.observed_at(now).map(|observed| observed.foreign.sequences),
        "reported": engine.scrape.as_ref().filter(|_| replica.metrics_problem.is_none()),
        "prefill_us_per_token": speed.prefill_per_token * 1e6,
        "step_ms": speed.step_base * 1e3,
        "delay_ms": speed.delay(engine.engine().ledger.load().sequences as f64) * 1e3,
        "kv_events": engine.kv_events,
        "adapters": adapters.map(|source| &source.name).collect::<Vec<_>>(),
        "last_failure": engine.engine().failings.latest().map(Failing::habit),
        "recent": {
            "cache_hit_share": window.cache_hit_share([engine.engine().name.as_str()]),
            "failures": Map::from_iter(failings.map(|(failing, count)| (failing.name().to_owned(), count.into()))),
        },
    })
}

fn tenant(tenant: &Tenant, window: &Window) -> (String, Value) {
    let (state, recent, allowance) = (&tenant.state, window.tenant(&tenant.name), &tenant.allowance);
    let (contract, used) = (allowance.quota.contract(), allowance.meter.reading());
    let refusals = LIMITS.into_iter().zip(recent.refusals).filter(|(_, count)| *count > 0);
    let budget = allowance
        .budget
        .map(|budget| json!({"amount": budget.amount, "per": budget.per, "left": allowance.meter.left_of(budget)}));
    let figures = json!({
        "tier": tenant.tier_name,
        "tokens_per_second": contract.tokens_per_second,
        "max_in_flight": contract.max_in_flight,
        "budget": budget,
        "in_flight": allowance.quota.in_flight(),
        "requests": by_outcome(|outcome| state.requests[outcome as usize].load(Relaxed)),
        "input_tokens": used.input_tokens,
        "output_tokens": used.output_tokens,
        "recent": {
            "requests": by_outcome(|outcome| recent.requests[outcome as usize]),
            "refusals": refusals.map(|(limit, count)| (limit.to_owned(), count.into())).collect::<Map<_, _>>(),
            "tokens_per_second": recent.tokens as f64 / window.seconds,
            "charged_tokens_per_second": recent.charged_tokens as f64 / window.seconds,
        },
    });
    (tenant.name.to_string(), figures)
}

fn by_outcome(count: impl Fn(Outcome) -> u64) -> Map<String, Value> {
    Outcome::ALL.into_iter().map(|outcome| (outcome.name().to_owned(), count(outcome).into())).collect()
}

/// The candidates listed for each decision unless more are asked for, so that the page does not grow with the fleet.
const USUAL_SHORTLIST: usize = 64;

#[derive(serde::Deserialize)]
pub struct Shortlist {
    /// How many candidates to list for each decision.
    best: Option<usize>,
}

/// `/decisions`: why recent requests went where they did, newest first.
pub async fn decisions(
    State(admin): State<Arc<Admin>>,
    Query(shortlist): Query<Shortlist>,
) -> Result<Json<Vec<Value>>, Failure> {
    let mut decisions = Vec::from(super::total(&admin.reports().await?).decisions);
    decisions.sort_by_key(|decision| std::cmp::Reverse(decision.time));
    let describe = |decision: &Arc<Decision>| {
        let mut candidates: Vec<&Considered> = decision.candidates.iter().collect();
        if let Some(best) = shortlist.best.or(Some(USUAL_SHORTLIST).filter(|&most| most < candidates.len())) {
            candidates.sort_by(|a, b| b.chosen.cmp(&a.chosen).then(a.cost.total_cmp(&b.cost)));
            candidates.truncate(best);
        }
        json!({
            "time": humantime::format_rfc3339_millis(decision.time).to_string(),
            "request_id": decision.request_id,
            "tenant": decision.tenant,
            "pool": decision.pool,
            "prompt_tokens": decision.prompt_tokens,
            "queue_ms": millis(decision.queued),
            "considered": decision.candidates.len(),
            "candidates": candidates,
        })
    };
    Ok(Json(decisions.iter().take(MAX_DECISIONS).map(describe).collect()))
}

fn quantiles(durations: &Durations) -> Value {
    let milliseconds = |quantile| durations.quantile(quantile).map(millis);
    json!({"p50": milliseconds(0.5), "p95": milliseconds(0.95), "p99": milliseconds(0.99)})
}
