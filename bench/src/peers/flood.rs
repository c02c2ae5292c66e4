//! Twice the requests that a core can take.
//!
//! One core of load cannot outrun one of the gateway. So busy threads take three quarters of the gateway's, which
//! also lengthens every pause.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use loadgen::load::{Plan, Report};
use loadgen::workload::{Arrivals, Mix};

use super::arena::{Arena, PROMPT_TOKENS, shared_prompts};
use super::contender::Proxy;
use super::finding::{Bound, Finding};
use super::{EXPEDITER, ceiling};
use crate::rig::{self, Connection, tenant_keys};

const RIVALS: usize = 3;
const PACE: Duration = Duration::from_millis(2);
const FLOOD: Duration = Duration::from_secs(10);
const MAX_WAIT_MS: f64 = 250.0;
const PROBE_INTERVAL: Duration = Duration::from_millis(20);

struct Flooded {
    best_rate: f64,
    flood: Report,
    /// Long answers that began before the flood.
    streams: Report,
    longest_probe: Duration,
    afterwards: Report,
}

pub fn run(arena: &Arena) -> Result<Finding> {
    let replicas = arena.paced_replicas(PACE, 2_000)?;
    let config = arena.rig.config(&replicas.urls, &tenant_keys(1));
    let is_over = AtomicBool::new(false);
    let flooded = thread::scope(|scope| {
        for _ in 0..RIVALS {
            scope.spawn(|| {
                let _ = host::cpus::pin(&arena.rig.cpus.gateway);
                while !is_over.load(Relaxed) {
                    std::hint::spin_loop();
                }
            });
        }
        let flooded = best_rate(arena, &config).and_then(|best_rate| flood(arena, &config, best_rate));
        is_over.store(true, Relaxed);
        flooded
    })?;

    let runs = [vec![flooded]];
    let mut finding = Finding::new("Twice what a quarter of a core can take".to_owned(), [EXPEDITER]);
    finding.figure("Best rate", &runs, |it| it.best_rate);
    let served = finding.figure("Served, % of that", &runs, |it| 100.0 * it.flood.completed_per_second / it.best_rate);
    let wait = finding.figure("Longest wait for a token or a refusal, ms", &runs, |it| {
        it.flood.ttft_ms.map_or(f64::NAN, |ttft| ttft.max).max(it.longest_probe.as_secs_f64() * 1e3)
    });
    let pause =
        finding.figure("Longest pause, ms", &runs, |it| it.streams.token_gap_ms.map_or(f64::NAN, |gaps| gaps.max));
    let refused = finding.figure("Refused afterwards", &runs, |it| it.afterwards.failed() as f64);
    finding.target("Served, % of the best rate", served.of(EXPEDITER), Bound::AtLeast(90.0));
    finding.target("Longest wait, ms", wait.of(EXPEDITER), Bound::Under(MAX_WAIT_MS));
    finding.target("Longest pause of a stream, ms", pause.of(EXPEDITER), Bound::Under(50.0));
    finding.target("Refused afterwards", refused.of(EXPEDITER), Bound::AtMost(0.0));
    if let Some(why) = &runs[0][0].flood.generator_bottleneck {
        finding.notes.push(format!("The load lagged: {why}."));
    }
    Ok(finding)
}

/// The highest rate at which a gateway that spares itself nothing answers every request in time.
fn best_rate(arena: &Arena, config: &toml::Table) -> Result<f64> {
    let proxy = Proxy::gateway(&arena.rig, EXPEDITER, config)?;
    arena.warm_up(&proxy, shared_prompts(), arena.args.rate / 10.0)?;
    ceiling::search(arena.args.rate / 10.0, |rate| {
        let report = arena.plan(&proxy, shared_prompts(), Arrivals::Poisson(rate)).run(&Arc::default())?;
        Ok(report.failed() == 0 && report.ttft_ms.is_some_and(|ttft| ttft.max < MAX_WAIT_MS))
    })
}

fn flood(arena: &Arena, config: &toml::Table, best_rate: f64) -> Result<Flooded> {
    let proxy = Proxy::shedding_gateway(&arena.rig, EXPEDITER, config)?;
    let plan =
        |mix, arrivals, duration| Plan { warm_up: Duration::ZERO, duration, ..arena.plan(&proxy, mix, arrivals) };
    let calm = || plan(shared_prompts(), Arrivals::Poisson(best_rate / 2.0), arena.args.duration).run(&Arc::default());
    calm()?;

    let opening = Duration::from_millis(500);
    let long_answer = Mix::fixed(PROMPT_TOKENS, (FLOOD + opening).div_duration_f64(PACE) as u32);
    let streams = Plan { token_pace: Some(PACE), ..plan(long_answer, Arrivals::Even(4.0), opening) };
    let flood = plan(shared_prompts(), Arrivals::Poisson(2.0 * best_rate), FLOOD);
    let (streams, flood, longest_probe) = thread::scope(|scope| {
        let streams = scope.spawn(|| streams.run(&Arc::default()));
        thread::sleep(opening);
        let flooding = scope.spawn(|| flood.run(&Arc::default()));
        let longest_probe = probe(&proxy, &flood);
        let finish = |load: thread::ScopedJoinHandle<_>| load.join().expect("the load does not panic");
        (finish(streams), finish(flooding), longest_probe)
    });
    let (streams, flood): (Report, Report) = (streams?, flood?);
    ensure!(streams.failed() == 0, "an open stream failed");
    if let Some(errors) = flood.errors.iter().find(|errors| !errors.cause.contains("503")) {
        anyhow::bail!("{} requests failed: {}: {}", errors.count, errors.cause, errors.example);
    }
    Ok(Flooded { best_rate, flood, streams, longest_probe: longest_probe?, afterwards: calm()? })
}

/// The longest wait for a status line, among requests like the flood's. The load itself times no refusals.
fn probe(proxy: &Proxy, flood: &Plan) -> Result<Duration> {
    let mut connection = Connection::open(rig::address(&proxy.url), FLOOD)?;
    let mut longest = Duration::ZERO;
    let end = Instant::now() + FLOOD;
    for request in flood.workload.requests().take_while(|_| Instant::now() < end) {
        let request = rig::chat_request(0, "", str::from_utf8(&flood.body(&request))?);
        let sent = Instant::now();
        connection.send(request.as_bytes())?;
        connection.read_head()?;
        longest = longest.max(sent.elapsed());
        while connection.read_piece()?.is_some() {}
        thread::sleep(PROBE_INTERVAL);
    }
    Ok(longest)
}
