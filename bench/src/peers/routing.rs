//! The share of the Shared workload that eight simulated engines serve in time, behind each router.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use loadgen::load::{Plan, Report};
use loadgen::workload::{Arrivals, Mix};

use super::EXPEDITER;
use super::arena::{Arena, REPLICAS};
use super::contender::Contender::{Expediter, Nginx, Smg, SmgPrefixHash, VllmRouter};
use super::contender::Proxy;
use super::finding::{Bound, Finding};
use crate::rig::tenant_keys;

/// The study's first seed, which the policy was not tuned on.
pub const SEED: u64 = 101;
/// The longest answer, 3,000 tokens, would be late after 150 s. Under one in a thousand is longer than this allows.
pub const TIMEOUT: Duration = Duration::from_secs(100);

pub fn run(arena: &Arena) -> Result<Finding> {
    let rig = &arena.rig;
    let rate = arena.args.routing_rate;
    let duration = arena.args.routing_duration;
    let mut names = Vec::new();
    let mut reports = Vec::new();
    for contender in arena.chosen(&[Expediter, Smg, SmgPrefixHash, VllmRouter, Nginx]) {
        let flags = ["--profile", "linear", "--kv-tokens", "224000"];
        let mut replicas = rig.tokenizing_replicas(REPLICAS, &flags)?;
        let proxy = if contender == Expediter {
            Proxy::gateway(rig, EXPEDITER, &with_tier(rig.config(&replicas.urls, &tenant_keys(1))))?
        } else {
            arena.start(contender, &replicas)?
        };
        let plan = arena.plan(&proxy, Mix::shared(), Arrivals::Poisson(rate));
        let mut plan = Plan { warm_up: duration, duration, timeout: TIMEOUT, ..plan };
        plan.workload.seed = SEED;
        reports.push(vec![plan.run(&Arc::default())?]);
        proxy.check()?;
        replicas.child.check_running()?;
        names.push(proxy.name);
    }

    let title = format!("Shared at {rate} requests/s on eight simulated engines");
    let mut finding = Finding::new(title, names.iter().copied());
    let in_time = |Report { requests, large_prompts, .. }: &Report| {
        percent(requests.in_time - large_prompts.in_time, requests.offered - large_prompts.offered)
    };
    let in_time = finding.figure("Prompts up to 4,000 tokens served in time, %", &reports, in_time);
    finding.figure("All in time, %", &reports, |report| percent(report.requests.in_time, report.requests.offered));
    finding.figure("Completed, %", &reports, |report| percent(report.requests.completed, report.requests.offered));
    finding.figure("Cache hits, %", &reports, |report| percent(report.tokens.cached, report.tokens.cache_reported));
    finding.figure("p50 TTFT, ms", &reports, |report| report.ttft_ms.map_or(f64::NAN, |ttft| ttft.p50));
    finding.figure("p99 TTFT, ms", &reports, |report| report.ttft_ms.map_or(f64::NAN, |ttft| ttft.p99));
    finding.target("Served in time, %", in_time.of(EXPEDITER), Bound::AtLeast(99.0));
    for (name, report) in names.iter().zip(reports.iter().flatten()) {
        for errors in &report.errors {
            finding.notes.push(format!("{name}: {} × {}.", errors.count, errors.cause));
        }
        if let Some(why) = &report.generator_bottleneck {
            finding.notes.push(format!("{name}: the load lagged: {why}."));
        }
    }
    Ok(finding)
}

pub fn with_tier(mut config: toml::Table) -> toml::Table {
    config.extend(toml::toml! { tiers = { default = { ttft = "400ms", tpot = "50ms" } } });
    config
}

pub fn percent(part: u64, whole: u64) -> f64 {
    100.0 * part as f64 / whole as f64
}
