//! What open streams cost, and how evenly their tokens arrive.

use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use loadgen::load::{Plan, Report};
use loadgen::workload::{Arrivals, Mix, Size};

use super::arena::{self, Arena, PROMPT_TOKENS, shared_prompts, unique_prompts};
use super::contender::Contender::{self, Expediter, Haproxy, Nginx, Smg, VllmRouter};
use super::contender::Proxy;
use super::finding::Bound::{AtMost, Under};
use super::finding::{Finding, Medians};
use super::{EXPEDITER, NGINX};
use crate::rig::tenant_keys;

const PACE: Duration = Duration::from_millis(20);
/// Lets one core feed thousands of streams.
const SLOW_PACE: Duration = Duration::from_millis(500);
/// Many streams are this many times `--streams`.
pub const MANY: u32 = 16;
/// For the last stream to open before the timing starts.
const OPENING_MARGIN: Duration = Duration::from_secs(3);
/// For the timing to end before the first stream does.
const CLOSING_MARGIN: Duration = Duration::from_millis(200);

/// A proxy while a steady number of streams are open.
pub struct Held {
    pub cpu_share: f64,
    pub resident_bytes: f64,
    report: Report,
}

/// Whole answers at a steady rate, so the streams are out of step, and the requests' own cost is in the figure.
pub fn events(arena: &Arena) -> Result<Finding> {
    const GROUPED: &str = "Expediter, 4 tokens an event";
    const ANSWER_TOKENS: u32 = 300;
    let streams = arena.args.streams.get();
    let lifetime = PACE * ANSWER_TOKENS;
    let window = arena.args.duration;
    let replicas = arena.paced_replicas(PACE, streams)?;
    let mut config = arena.rig.config(&replicas.urls, &tenant_keys(1));
    let mut proxies = arena.line_up(&config, &[Nginx, Haproxy, Smg, VllmRouter], &replicas)?;
    config.extend(toml::toml! { tiers = { default = { tokens_per_event = 4 } } });
    proxies.push(Proxy::gateway(&arena.rig, GROUPED, &config)?);
    proxies.last_mut().expect("it was just added").tokens_per_event = 4;
    let round = |proxy: &Proxy| {
        let rate = f64::from(streams) / lifetime.as_secs_f64();
        let plan = arena.plan(proxy, Mix::fixed(PROMPT_TOKENS, ANSWER_TOKENS), Arrivals::Even(rate));
        let duration = lifetime + window + CLOSING_MARGIN;
        let plan = Plan { warm_up: Duration::ZERO, duration, token_pace: Some(PACE), ..plan };
        let (report, cpu) = arena::during(proxy, &plan, || {
            thread::sleep(lifetime);
            let before = proxy.process().cpu_time()?;
            thread::sleep(window);
            Ok(proxy.process().cpu_time()? - before)
        })?;
        Ok(Held { cpu_share: cpu.div_duration_f64(window), resident_bytes: 0.0, report })
    };
    let rounds = arena.rounds(&proxies, round)?;
    let per_second = f64::from(streams) / PACE.as_secs_f64();
    let mut finding = Finding::new(format!("{streams} streams, {per_second:.0} tokens/s"), arena::names(&proxies));
    let cpu = finding.figure("CPU per token, µs", &rounds, |held| held.cpu_share * 1e6 / per_second);
    let gap = finding.figure("p99 gap between events, ms", &rounds, |held| gap_p99_ms(&held.report));
    let delay = finding.figure("p50 delay of a token, ms", &rounds, |held| {
        match held.report.token_delay_ms {
            // Tokens that come in groups have no delay of their own.
            Some(delays) if held.report.tokens.output_events >= held.report.tokens.output => delays.p50,
            _ => f64::NAN,
        }
    });
    finding.target("CPU per token, × nginx's", cpu.ratio(EXPEDITER, NGINX), AtMost(0.9));
    finding.target("CPU per token in groups of four, × nginx's", cpu.ratio(GROUPED, NGINX), AtMost(0.35));
    // Holding some events until the next doubles their gaps, and holding all of them delays each by the pace.
    let paces = |figure: Medians| figure.of(EXPEDITER).map(|ms| ms / PACE.as_millis() as f64);
    finding.target("p99 gap between tokens, × the replicas' pace", paces(gap), Under(1.5));
    finding.target("p50 delay of a token, × the replicas' pace", paces(delay), Under(0.5));
    Ok(finding)
}

pub fn memory(arena: &Arena) -> Result<Finding> {
    let streams = arena.args.streams.get().saturating_mul(MANY);
    let contenders = Vec::from_iter(arena.chosen(&[Expediter, Nginx, Haproxy]));
    let held = contenders.iter().map(|&contender| Ok(vec![hold_afresh(arena, contender, streams)?]));
    let held = held.collect::<Result<Vec<_>>>()?;
    let mut finding = Finding::new(format!("{streams} open streams"), contenders.iter().map(|each| each.name()));
    let each = finding.figure("Resident KB per stream", &held, |held| held.resident_bytes / f64::from(streams) / 1e3);
    finding.target("Resident KB per stream", each.of(EXPEDITER), AtMost(16.0));
    Ok(finding)
}

/// Holds slow streams in a new process, which has no freed memory to reuse. The memory is what they added.
pub fn hold_afresh(arena: &Arena, contender: Contender, streams: u32) -> Result<Held> {
    let replicas = arena.paced_replicas(SLOW_PACE, arena.args.streams.get().saturating_mul(MANY))?;
    let proxy = arena.start(contender, &replicas)?;
    // A first token does not wait for the pace, so few of these are open at once.
    arena.warm_up(&proxy, Mix { output: Size::Exactly(1), ..shared_prompts() }, arena.args.rate / 2.0)?;
    let before = proxy.process().resident_bytes()? as f64;
    let held = hold(arena, &proxy, streams)?;
    Ok(Held { resident_bytes: held.resident_bytes - before, ..held })
}

fn hold(arena: &Arena, proxy: &Proxy, streams: u32) -> Result<Held> {
    let process = proxy.process();
    let window = arena.args.duration;
    // Thousands of streams take seconds to open even so.
    let rate = arena.args.rate / 2.0;
    let pace = SLOW_PACE;
    let opening = Duration::try_from_secs_f64(f64::from(streams) / rate)?;
    let lifetime = opening + OPENING_MARGIN + window + CLOSING_MARGIN;
    let tokens = lifetime.div_duration_f64(pace).ceil() as u32 + 1;
    let plan = arena.plan(proxy, Mix::fixed(PROMPT_TOKENS, tokens), Arrivals::Even(rate));
    let plan = Plan {
        warm_up: Duration::ZERO,
        duration: opening,
        timeout: lifetime + plan.timeout,
        max_connections: streams as usize,
        token_pace: Some(pace),
        ..plan
    };
    let (report, (cpu, resident_bytes)) = arena::during(proxy, &plan, || {
        thread::sleep(opening + OPENING_MARGIN);
        let before = process.cpu_time()?;
        thread::sleep(window);
        Ok((process.cpu_time()? - before, process.resident_bytes()? as f64))
    })?;
    let slowest_start = report.ttft_ms.unwrap_or_default().max / 1e3;
    ensure!(slowest_start < OPENING_MARGIN.as_secs_f64(), "{} did not open the streams in time", proxy.name);
    Ok(Held { cpu_share: cpu.div_duration_f64(window), resident_bytes, report })
}

pub fn large_prompts(arena: &Arena) -> Result<Finding> {
    const SIDES: [&str; 2] = ["Without", "With"];
    const LARGE_TOKENS: u32 = 32_000;
    /// A stream lasts a second, so as many start each second as are open.
    const OUTPUT_TOKENS: u32 = 50;
    let streams = arena.args.streams.get();
    let lifetime = PACE * OUTPUT_TOKENS;
    let replicas = arena.paced_replicas(PACE, streams)?;
    let gateway = arena.start(Expediter, &replicas)?;
    let gaps = arena.rounds(&[false, true], |&with_large| {
        let usual = arena.plan(&gateway, Mix::fixed(PROMPT_TOKENS, OUTPUT_TOKENS), Arrivals::Even(streams.into()));
        let usual = Plan { warm_up: lifetime, token_pace: Some(PACE), ..usual };
        let mix = Mix { output: Size::Exactly(1), ..unique_prompts(LARGE_TOKENS) };
        let large = arena.plan(&gateway, mix, Arrivals::Even(f64::from(streams) / 99.0));
        let large = Plan { warm_up: Duration::ZERO, duration: usual.duration + 2 * lifetime, ..large };
        let (report, ()) = arena::during(&gateway, &usual, || {
            if with_large {
                arena::measure(&gateway, &large)?;
            }
            Ok(())
        })?;
        Ok(gap_p99_ms(&report))
    })?;
    let mut finding = Finding::new(format!("{streams} streams, 1% of requests with {LARGE_TOKENS} tokens"), SIDES);
    let gap = finding.figure("p99 gap between the others' tokens, ms", &gaps, |&gap| gap);
    finding.target("Growth of the others' p99 gap, ms", gap.difference(SIDES[1], SIDES[0]), Under(2.0));
    Ok(finding)
}

fn gap_p99_ms(report: &Report) -> f64 {
    report.token_gap_ms.map_or(f64::NAN, |gaps| gaps.p99)
}
