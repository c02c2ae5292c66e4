//! What the study says of stalls, overload and sick replicas, checked over real sockets.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::Result;
use clap::ValueEnum;
use loadgen::engine::Sickness;
use loadgen::load::{Plan, Report};
use loadgen::workload::{Arrivals, Mix, Size};
use toml::toml;

use super::EXPEDITER;
use super::arena::Arena;
use super::contender::Proxy;
use super::finding::{Bound, Finding};
use super::routing::{SEED, TIMEOUT, percent, with_tier};
use crate::rig::{SimProcess, tenant_keys};

/// Admission has this long to notice that the load has risen.
const SETTLING: Duration = Duration::from_secs(15);
/// Around the best cap that the study finds for one H200.
const CAPS: [u32; 3] = [95, 110, 125];
/// A sick replica has this long to leave.
const TO_LEAVE: Duration = Duration::from_secs(5);
/// Each pool takes about a quarter of the load's CPU.
const POOLS_AT_ONCE: usize = 3;

#[derive(Clone, Copy)]
enum Front {
    Direct,
    Tier,
    Cap(u32),
}

pub fn stalls(arena: &Arena) -> Result<Finding> {
    let reports = [on_one_h200(arena, Front::Tier, 12.0)?, on_one_h200(arena, Front::Direct, 12.0)?];
    let mut finding =
        Finding::new("Shared at 12 requests/s on one simulated H200".to_owned(), [EXPEDITER, "No gateway"]);
    let in_time = finding.figure("In time, %", &reports, in_time);
    let lost = finding.figure("Refused or failed", &reports, |it| (it.requests.offered - it.requests.completed) as f64);
    finding.target("Points fewer in time", in_time.difference("No gateway", EXPEDITER), Bound::AtMost(1.0));
    finding.target("Refused or failed", lost.of(EXPEDITER), Bound::AtMost(0.0));
    Ok(finding)
}

pub fn overload(arena: &Arena) -> Result<Finding> {
    let fronts = [Front::Tier].into_iter().chain(CAPS.map(Front::Cap));
    let reports = fronts.map(|front| on_one_h200(arena, front, 40.0)).collect::<Result<Vec<_>>>()?;
    let caps = CAPS.map(|cap| format!("A cap of {cap}"));
    let sides = [EXPEDITER].into_iter().chain(caps.iter().map(String::as_str));
    let mut finding = Finding::new("Shared at 40 requests/s on one simulated H200".to_owned(), sides);
    let in_time = finding.figure("In time, % of all", &reports, in_time);
    let admitted = finding
        .figure("In time, % of the admitted", &reports, |it| percent(it.requests.in_time, it.requests.completed));
    let against_best = caps.iter().filter_map(|cap| in_time.ratio(EXPEDITER, cap)).reduce(f64::min);
    finding.target("In time ÷ the best cap's", against_best, Bound::AtLeast(0.9));
    finding.target("Admitted in time, %", admitted.of(EXPEDITER), Bound::AtLeast(90.0));
    Ok(finding)
}

pub fn sick(arena: &Arena) -> Result<Finding> {
    let mut reports = Vec::new();
    for sicknesses in Sickness::value_variants().chunks(POOLS_AT_ONCE) {
        thread::scope(|scope| {
            let runs = Vec::from_iter(sicknesses.iter().map(|&it| scope.spawn(move || beside_one_sick(arena, it))));
            for run in runs {
                reports.push(run.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
            }
        });
    }
    let reports = reports.into_iter().collect::<Result<Vec<_>>>()?;
    let names = Vec::from_iter(Sickness::value_variants().iter().map(|sickness| format!("{sickness:?}")));
    let mut finding = Finding::new("One of four simulated engines turns sick, at 60% load".to_owned(), &names);
    let harm = finding.figure("Failed or hung from 5 s on, %", &reports, |it| {
        100.0 - percent(it.requests.completed, it.requests.offered)
    });
    finding.figure("In time, %", &reports, in_time);
    let worst = names.iter().filter_map(|name| harm.of(name)).reduce(f64::max);
    finding.target("Failed or hung under the worst sickness, %", worst, Bound::Under(0.5));
    Ok(finding)
}

fn on_one_h200(arena: &Arena, front: Front, rate: f64) -> Result<Vec<Report>> {
    let replicas = engines(arena, 1, "h200")?;
    let mut config = arena.rig.config(&replicas.urls, &tenant_keys(1));
    if let Front::Cap(cap) = front {
        config["tenants"]["tenant-0"]
            .as_table_mut()
            .expect("a tenant is a table")
            .extend(toml! { max_in_flight = cap });
    } else {
        config = with_tier(config);
    }
    let proxy = Proxy::gateway(&arena.rig, EXPEDITER, &config)?;
    let mut plan = plan(arena, &proxy, Mix { system_prompts: 75, ..Mix::shared() }, rate);
    if let Front::Direct = front {
        plan.targets = replicas.targets()?;
    }
    Ok(vec![plan.run(&Arc::default())?])
}

fn beside_one_sick(arena: &Arena, sickness: Sickness) -> Result<Vec<Report>> {
    let replicas = engines(arena, 4, "linear")?;
    let proxy = Proxy::gateway(&arena.rig, EXPEDITER, &with_tier(arena.rig.config(&replicas.urls, &tenant_keys(1))))?;
    // With answers of one length, a request that takes twice as long as a late one has hung.
    let mix = Mix { system_prompts: 300, output: Size::Exactly(300), ..Mix::shared() };
    let plan = Plan { timeout: Duration::from_secs(30), ..plan(arena, &proxy, mix, 14.5) };
    thread::scope(|scope| {
        let load = scope.spawn(|| plan.run(&Arc::default()));
        thread::sleep(SETTLING - TO_LEAVE);
        crate::rig::set_sickness(&replicas.urls[3], Some(sickness))?;
        Ok(vec![load.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?])
    })
}

fn engines(arena: &Arena, count: usize, profile: &str) -> Result<SimProcess> {
    arena.rig.tokenizing_replicas(count, &["--profile", profile])
}

fn plan(arena: &Arena, proxy: &Proxy, mix: Mix, rate: f64) -> Plan {
    let plan = arena.plan(proxy, mix, Arrivals::Poisson(rate));
    let mut plan = Plan { warm_up: SETTLING, duration: arena.args.routing_duration, timeout: TIMEOUT, ..plan };
    plan.workload.seed = SEED;
    plan
}

fn in_time(report: &Report) -> f64 {
    percent(report.requests.in_time, report.requests.offered)
}
