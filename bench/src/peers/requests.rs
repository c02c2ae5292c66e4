//! What a request costs: many of them, with short answers written back to back.

use std::time::Duration;

use anyhow::Result;
use loadgen::workload::{Arrivals, Mix, Owners};

use super::arena::{self, Arena, PROMPT_TOKENS, Run, shared_prompts, unique_prompts};
use super::contender::Contender::{Haproxy, Nginx, Smg, VllmRouter};
use super::contender::Proxy;
use super::finding::Bound::{AtMost, Under};
use super::finding::{Finding, Medians};
use super::{EXPEDITER, LLM_ROUTERS, NGINX};
use crate::rig::{self, Redis, SimProcess, tenant_keys};

struct Costs {
    finding: Finding,
    cpu: Medians,
    p99: Medians,
}

pub fn shared(arena: &Arena) -> Result<Finding> {
    let Costs { mut finding, cpu, p99 } = at_full_rate(arena, "shared system prompts", shared_prompts())?;
    finding.target("CPU per request, × nginx's", cpu.ratio(EXPEDITER, NGINX), AtMost(1.4));
    finding.target("p99 above nginx's, ms", p99.difference(EXPEDITER, NGINX), AtMost(2.0));
    Ok(finding)
}

pub fn unique(arena: &Arena) -> Result<Finding> {
    let Costs { mut finding, cpu, .. } = at_full_rate(arena, "no two prompts alike", unique_prompts(PROMPT_TOKENS))?;
    finding.target("CPU per request, × nginx's", cpu.ratio(EXPEDITER, NGINX), AtMost(2.1));
    // That bound can lie beyond what one core keeps up with.
    finding.target("Cores used", cpu.of(EXPEDITER).map(|micros| micros * arena.args.rate / 1e6), Under(1.0));
    Ok(finding)
}

pub fn agent(arena: &Arena) -> Result<Finding> {
    let replicas = arena.paced_replicas(Duration::ZERO, 0)?;
    let proxies = arena.line_up(&agents_config(arena, &replicas), &[Nginx, Haproxy], &replicas)?;
    let mix = Mix { output: shared_prompts().output, ..Mix::agent_turn() };
    let Costs { mut finding, cpu, .. } = compare(arena, &proxies, "agents' turns", mix, arena.args.rate / 10.0)?;
    finding.target("CPU per request, × nginx's", cpu.ratio(EXPEDITER, NGINX), AtMost(1.5));
    Ok(finding)
}

/// The model's own template leaves tools out.
pub fn agents_config(arena: &Arena, replicas: &SimProcess) -> toml::Table {
    let mut config = arena.rig.config(&replicas.urls, &tenant_keys(1));
    let template = include_str!("../../../tests/tokenizing/tools-template.jinja");
    config["pools"]["main"].as_table_mut().expect("it is a table").insert("chat_template".into(), template.into());
    config
}

/// The LLM routers are left out, since they cannot carry this rate.
fn at_full_rate(arena: &Arena, work: &str, mix: Mix) -> Result<Costs> {
    let replicas = arena.paced_replicas(Duration::ZERO, 0)?;
    let proxies = arena.line_up(&arena.rig.config(&replicas.urls, &tenant_keys(1)), &[Nginx, Haproxy], &replicas)?;
    compare(arena, &proxies, work, mix, arena.args.rate)
}

pub fn light(arena: &Arena) -> Result<Finding> {
    let replicas = arena.paced_replicas(Duration::ZERO, 0)?;
    let proxies = arena.line_up(
        &arena.rig.config(&replicas.urls, &tenant_keys(1)),
        &[Nginx, Haproxy, Smg, VllmRouter],
        &replicas,
    )?;
    let Costs { mut finding, cpu, .. } =
        compare(arena, &proxies, "shared system prompts", shared_prompts(), arena.args.rate / 10.0)?;
    let against_better = LLM_ROUTERS.into_iter().filter_map(|router| cpu.ratio(EXPEDITER, router)).reduce(f64::max);
    finding.target("CPU per request, × the better LLM router's", against_better, AtMost(0.3));
    Ok(finding)
}

pub fn tenants(arena: &Arena) -> Result<Finding> {
    const ONE: &str = "One tenant";
    const REDIS: &str = "One tenant, Redis";
    const MANY: &str = "Many tenants";
    let rig = &arena.rig;
    let count = arena.args.tenants;
    let replicas = arena.paced_replicas(Duration::ZERO, 0)?;
    let redis = Redis::start(rig, rig::free_port()?)?;
    let mut with_redis = rig.config(&replicas.urls, &tenant_keys(1));
    with_redis.extend(redis.table());
    let proxies = [
        Proxy::gateway(rig, ONE, &rig.config(&replicas.urls, &tenant_keys(1)))?,
        Proxy::gateway(rig, REDIS, &with_redis)?,
        Proxy::gateway(rig, MANY, &rig.config(&replicas.urls, &tenant_keys(count)))?,
    ];
    // Each tenant would have its own system prompt, so only unique prompts are the same work for all three.
    let mix = Mix { owners: Owners::Tenants { count, flood: 1.0 }, ..unique_prompts(PROMPT_TOKENS) };
    let Costs { mut finding, cpu, p99 } =
        compare(arena, &proxies, &format!("one tenant or {count}"), mix, arena.args.rate / 5.0)?;
    finding.target("p99 added by Redis, ms", p99.difference(REDIS, ONE), Under(2.0));
    finding.target("CPU per request, × one tenant's", cpu.ratio(MANY, ONE), AtMost(1.1));
    Ok(finding)
}

fn compare(arena: &Arena, proxies: &[Proxy], work: &str, mix: Mix, rate: f64) -> Result<Costs> {
    for proxy in proxies {
        arena.warm_up(proxy, mix, rate)?;
    }
    let runs =
        arena.rounds(proxies, |proxy| arena::measure(proxy, &arena.plan(proxy, mix, Arrivals::Poisson(rate))))?;
    let mut finding = Finding::new(format!("{rate} requests/s, {work}"), arena::names(proxies));
    let cpu = finding.figure("CPU per request, µs", &runs, Run::cpu_micros);
    finding.figure("p50, ms", &runs, Run::p50_ms);
    let p99 = finding.figure("p99, ms", &runs, Run::p99_ms);
    for (proxy, runs) in proxies.iter().zip(&runs) {
        if let Some(why) = runs.iter().find_map(|run| run.report.generator_bottleneck.as_ref()) {
            finding.notes.push(format!("In a round of {} the load generator lagged: {why}.", proxy.name));
        }
    }
    Ok(Costs { finding, cpu, p99 })
}
