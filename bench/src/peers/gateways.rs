//! Several gateways and a real Redis in front of one fleet, with the requests spread over them.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use loadgen::load::{Plan, Report};
use loadgen::workload::{Arrivals, Mix};

use super::arena::{Arena, REPLICAS, shared_prompts};
use super::contender::Proxy;
use super::finding::{Bound, Finding};
use super::routing::{SEED, TIMEOUT, percent, with_tier};
use crate::rig::{self, Redis, tenant_keys};

const ONE: &str = "One gateway";
const GOSSIPING: &str = "With gossip";
const APART: &str = "Without gossip";

struct Gateways {
    proxies: Vec<Proxy>,
    redis: Redis,
}

/// What one round cost.
struct Cost {
    micros_per_request: f64,
    requests_per_second: f64,
    redis_cores: f64,
    /// In and out.
    redis_bytes_per_second: [f64; 2],
}

impl Gateways {
    /// Gateways that do not gossip have a prefix each, and so make the same calls for their quotas.
    fn start(arena: &Arena, count: usize, do_gossip: bool, config: &toml::Table) -> Result<Self> {
        let redis = Redis::start(&arena.rig, rig::free_port()?)?;
        let mut proxies = Vec::new();
        for index in 0..count {
            let mut config = config.clone();
            config.extend(redis.table());
            let quota = config["quota"].as_table_mut().expect("it is a table");
            // Redis shares its CPU with the load, and a slow call must not spare it the next ones.
            quota.insert("timeout".to_owned(), "2s".into());
            if !do_gossip {
                quota.insert("prefix".to_owned(), format!("gateway-{index}").into());
            }
            proxies.push(Proxy::gateway(&arena.rig, "a gateway", &config)?);
        }
        Ok(Self { proxies, redis })
    }

    fn plan(&self, arena: &Arena, mix: Mix, rate: f64) -> Plan {
        let targets = self.proxies.iter().map(|proxy| proxy.target.clone()).collect();
        Plan { targets, ..arena.plan(&self.proxies[0], mix, Arrivals::Poisson(rate)) }
    }

    fn cpu_time(&self) -> Result<Duration> {
        self.proxies.iter().map(|proxy| proxy.process().cpu_time()).sum()
    }

    fn cost(&self, plan: &Plan) -> Result<Cost> {
        let redis = self.redis.child.process();
        let cpu_before = self.cpu_time()?;
        let redis_cpu_before = redis.cpu_time()?;
        let bytes_before = self.redis.traffic()?;
        let started = std::time::Instant::now();
        let report = plan.run(&Arc::default())?;
        let seconds = started.elapsed().as_secs_f64();
        let bytes = self.redis.traffic()?;
        ensure!(report.errors.is_empty(), "requests failed: {}", report.errors[0].example);
        let requests = (report.warm_up.completed + report.requests.completed) as f64;
        Ok(Cost {
            micros_per_request: (self.cpu_time()? - cpu_before).as_secs_f64() * 1e6 / requests,
            requests_per_second: requests / seconds,
            redis_cores: (redis.cpu_time()? - redis_cpu_before).as_secs_f64() / seconds,
            redis_bytes_per_second: [0, 1].map(|way| (bytes[way] - bytes_before[way]) as f64 / seconds),
        })
    }
}

/// `load` is a share of `--rate`.
pub fn cost(arena: &Arena, count: usize, load: f64) -> Result<Finding> {
    let rate = load * arena.args.rate;
    let replicas = arena.paced_replicas(Duration::ZERO, 0)?;
    let config = arena.rig.config(&replicas.urls, &tenant_keys(1));
    // One side at a time, or the idle one's polls would take from the other.
    let mut rounds = Vec::new();
    for do_gossip in [true, false] {
        let gateways = Gateways::start(arena, count, do_gossip, &config)?;
        gateways.cost(&gateways.plan(arena, shared_prompts(), rate / 4.0))?;
        let round = |gateways: &&Gateways| gateways.cost(&gateways.plan(arena, shared_prompts(), rate));
        rounds.extend(arena.rounds(&[&gateways], round)?);
    }
    let mut finding = Finding::new(format!("{rate} requests/s over {count} gateways"), [GOSSIPING, APART]);
    let cpu = finding.figure("CPU per request, µs", &rounds, |cost| cost.micros_per_request);
    finding.figure("Served a second", &rounds, |cost| cost.requests_per_second);
    let redis = finding.figure("Redis, % of a core", &rounds, |cost| 100.0 * cost.redis_cores);
    finding.figure("Into Redis, MB/s", &rounds, |cost| cost.redis_bytes_per_second[0] / 1e6);
    finding.figure("Out of Redis, MB/s", &rounds, |cost| cost.redis_bytes_per_second[1] / 1e6);
    finding.target("CPU per request, × that without gossip", cpu.ratio(GOSSIPING, APART), Bound::Under(1.1));
    finding.target("Redis, % of a core", redis.of(GOSSIPING), Bound::Under(50.0));
    Ok(finding)
}

pub fn routing(arena: &Arena) -> Result<Vec<Finding>> {
    // With one gateway's capacity in the study, and the cache that it has there.
    let workloads = [
        ("Shared", Mix::shared(), 53.4, "224000"),
        ("Chat", Mix::chat(), 41.1, "224000"),
        ("Short agents", Mix::short_agent(), 12.7, "432000"),
    ];
    let mut findings = Vec::new();
    for (name, mix, capacity, kv_tokens) in workloads {
        let rate = capacity * arena.args.gateways_load;
        let mut reports = Vec::new();
        for (count, do_gossip) in [(1, true), (3, true), (3, false)] {
            reports.push(vec![route(arena, count, do_gossip, (mix, rate), kv_tokens)?]);
        }
        let mut finding = Finding::new(format!("{name} at {rate:.1} requests/s"), [ONE, GOSSIPING, APART]);
        let in_time = finding.figure("In time, %", &reports, |it| percent(it.requests.in_time, it.requests.offered));
        finding.figure("Completed, %", &reports, |it| percent(it.requests.completed, it.requests.offered));
        finding.figure("Cache hits, %", &reports, |it| percent(it.tokens.cached, it.tokens.cache_reported));
        finding.figure("p99 TTFT, ms", &reports, |it| it.ttft_ms.map_or(f64::NAN, |ttft| ttft.p99));
        finding.target("In time through three gateways ÷ one", in_time.ratio(GOSSIPING, ONE), Bound::AtLeast(0.95));
        if let Some(why) = reports.iter().flatten().find_map(|report| report.generator_bottleneck.as_ref()) {
            finding.notes.push(format!("The load lagged: {why}."));
        }
        findings.push(finding);
    }
    Ok(findings)
}

fn route(arena: &Arena, count: usize, do_gossip: bool, (mix, rate): (Mix, f64), kv_tokens: &str) -> Result<Report> {
    let flags = ["--profile", "linear", "--kv-tokens", kv_tokens, "--max-model-len", "131072"];
    let mut replicas = arena.rig.tokenizing_replicas(REPLICAS, &flags)?;
    let config = with_tier(arena.rig.config(&replicas.urls, &tenant_keys(1)));
    let gateways = Gateways::start(arena, count, do_gossip, &config)?;
    let duration = arena.args.routing_duration;
    let mut plan = Plan { warm_up: duration, duration, timeout: TIMEOUT, ..gateways.plan(arena, mix, rate) };
    plan.workload.seed = SEED;
    let report = plan.run(&Arc::default())?;
    replicas.child.check_running()?;
    Ok(report)
}
