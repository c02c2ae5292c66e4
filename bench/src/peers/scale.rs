//! How the gateway's time and memory grow with its prompts, streams, tenants and replicas.

use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use loadgen::workload::Arrivals;

use super::EXPEDITER;
use super::arena::{self, Arena, PROMPT_TOKENS, unique_prompts};
use super::contender::Contender::Expediter;
use super::finding::{Bound, Finding};
use super::streams::{MANY, hold_afresh};
use crate::rig::tenant_keys;

/// Ten times, and a fifth for noise. Growth by the square would be a hundred.
const IN_PROPORTION: Bound = Bound::AtMost(12.0);

pub fn prompts(arena: &Arena) -> Result<Finding> {
    let replicas = arena.paced_replicas(Duration::ZERO, 0)?;
    tenfold("prompt tokens", 10 * PROMPT_TOKENS, ["CPU per request, µs", "Resident MB"], |tokens| {
        let gateway = arena.start(Expediter, &replicas)?;
        let rate = arena.args.rate / 25.0;
        arena.warm_up(&gateway, unique_prompts(tokens), rate)?;
        let run = arena::measure(&gateway, &arena.plan(&gateway, unique_prompts(tokens), Arrivals::Poisson(rate)))?;
        Ok([run.cpu_micros(), gateway.process().resident_bytes()? as f64 / 1e6])
    })
}

pub fn streams(arena: &Arena) -> Result<Finding> {
    let most = arena.args.streams.get().saturating_mul(MANY);
    tenfold("streams", most, ["CPU, % of a core", "Resident MB added"], |streams| {
        hold_afresh(arena, Expediter, streams).map(|held| [held.cpu_share * 100.0, held.resident_bytes / 1e6])
    })
}

pub fn tenants(arena: &Arena) -> Result<Finding> {
    let replicas = arena.paced_replicas(Duration::ZERO, 0)?;
    tenfold("tenants", arena.args.tenants, ["CPU to start, ms", "Resident MB"], |tenants| {
        let gateway = arena.rig.gateway(&arena.rig.config(&replicas.urls, &tenant_keys(tenants)))?;
        let process = gateway.child.process();
        Ok([process.cpu_time()?.as_secs_f64() * 1e3, process.resident_bytes()? as f64 / 1e6])
    })
}

/// Measures a time and a size at a tenth of `most`, and at `most`. A hundredth shows how much of each is constant.
fn tenfold(
    unit: &str,
    most: u32,
    figures: [&'static str; 2],
    measure: impl Fn(u32) -> Result<[f64; 2]>,
) -> Result<Finding> {
    let counts = [most.div_ceil(100), most / 10, most];
    let sides @ [_, few, many] = &counts.map(|count| format!("{count} {unit}"));
    let rounds = counts.into_iter().map(|count| Ok(vec![measure(count)?])).collect::<Result<Vec<_>>>()?;
    let mut finding = Finding::new(format!("Ten times the {unit}"), sides);
    for (index, name) in figures.into_iter().enumerate() {
        let figure = finding.figure(name, &rounds, |figures| figures[index]);
        finding.target(&format!("{name}: growth"), figure.ratio(many, few), IN_PROPORTION);
    }
    Ok(finding)
}

/// With no traffic, all the gateway's CPU is taken for the poller's.
pub fn poller(arena: &Arena, count: usize, most_percent: f64) -> Result<Finding> {
    let replicas = arena.rig.replicas(count, &["--fixed-pace", "0", "--kv-tokens", "440000", "--pad-metrics"])?;
    let gateway = arena.rig.gateway(&arena.rig.config(&replicas.urls, &tenant_keys(1)))?;
    let rounds = arena.rounds(&[gateway.child.process()], |process| {
        let before = process.cpu_time()?;
        thread::sleep(arena.args.duration);
        Ok((process.cpu_time()? - before).div_duration_f64(arena.args.duration))
    })?;
    let status = gateway.status()?;
    let rows = status["pools"]["main"]["replicas"].as_array().into_iter().flatten();
    let scraped = rows.filter(|replica| replica["reported"].is_object()).count();
    ensure!(scraped == count, "the gateway has the metrics of only {scraped} replicas");

    let mut finding = Finding::new(format!("Polling {count} replicas' 62 kB of metrics"), [EXPEDITER]);
    let share = finding.figure("CPU, % of a core", &rounds, |share| share * 100.0);
    finding.target("CPU, % of a core", share.of(EXPEDITER), Bound::Under(most_percent));
    Ok(finding)
}
