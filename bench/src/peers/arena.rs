//! What the scenarios share: how replicas and proxies start, and how rounds are run and measured.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use anyhow::{Result, bail};
use loadgen::load::{Plan, Progress, Report};
use loadgen::workload::{Arrivals, Mix, Size, Source, Workload};

use super::Args;
use super::contender::{Contender, Proxy};
use crate::rig::{MODEL, Rig, SimProcess};

pub const REPLICAS: usize = 8;
pub const PROMPT_TOKENS: u32 = 1_800;
/// Enough to be a stream, and few enough that the request's own cost shows.
pub const SHORT_ANSWER_TOKENS: u32 = 5;
/// An 8B model's on one card. It decides the size of the gateway's prefix maps.
const KV_TOKENS: u32 = 440_000;
/// How long a request may outlast its stream before it counts as failed.
const PATIENCE: Duration = Duration::from_secs(20);

pub struct Arena<'a> {
    pub args: &'a Args,
    pub rig: Rig,
    pub installed: PathBuf,
    last_seed: AtomicU64,
}

/// A load that all completed, and the proxy's CPU time over it.
pub struct Run {
    pub report: Report,
    cpu: Duration,
}

impl Run {
    pub fn cpu_micros(&self) -> f64 {
        self.cpu.as_secs_f64() * 1e6 / (self.report.warm_up.completed + self.report.requests.completed) as f64
    }

    pub fn p50_ms(&self) -> f64 {
        self.report.end_to_end_ms.unwrap_or_default().p50
    }

    pub fn p99_ms(&self) -> f64 {
        self.report.end_to_end_ms.unwrap_or_default().p99
    }
}

/// Five sixths of each prompt is one of 200 system prompts.
pub fn shared_prompts() -> Mix {
    Mix::fixed(PROMPT_TOKENS, SHORT_ANSWER_TOKENS)
}

pub fn unique_prompts(tokens: u32) -> Mix {
    Mix { system_tokens: 0, question: Size::Exactly(tokens), ..shared_prompts() }
}

impl<'a> Arena<'a> {
    pub fn new(args: &'a Args, rig: Rig, installed: PathBuf) -> Self {
        Self { args, rig, installed, last_seed: AtomicU64::new(0) }
    }

    /// Replicas that send a token every `pace`, with real-sized metrics and KV room for `streams` of the usual size.
    pub fn paced_replicas(&self, pace: Duration, streams: u32) -> Result<SimProcess> {
        let kv_tokens = KV_TOKENS.max(streams.saturating_mul(2 * PROMPT_TOKENS) / REPLICAS as u32).to_string();
        let pace = format!("{}us", pace.as_micros());
        let flags = ["--fixed-pace", &pace, "--kv-tokens", &kv_tokens, "--max-model-len", "131072", "--pad-metrics"];
        self.rig.replicas(REPLICAS, &flags)
    }

    /// Those of `contenders` that the flags have not left out.
    pub fn chosen(&self, contenders: &[Contender]) -> impl Iterator<Item = Contender> {
        contenders.iter().copied().filter(|contender| {
            *contender == Contender::Expediter || self.args.peers.as_ref().is_none_or(|peers| peers.contains(contender))
        })
    }

    pub fn start(&self, contender: Contender, replicas: &SimProcess) -> Result<Proxy> {
        Proxy::start(&self.rig, &self.installed, contender, &replicas.urls)
    }

    /// This build and any others, all with `config`, and then the chosen of `peers`.
    pub fn line_up(&self, config: &toml::Table, peers: &[Contender], replicas: &SimProcess) -> Result<Vec<Proxy>> {
        let mut proxies = vec![Proxy::gateway(&self.rig, Contender::Expediter.name(), config)?];
        for program in &self.args.other_build {
            proxies.push(Proxy::other_build(&self.rig, program, config)?);
        }
        for peer in self.chosen(peers) {
            proxies.push(self.start(peer, replicas)?);
        }
        Ok(proxies)
    }

    /// A round's load. Each has a new seed, or a proxy would have seen its unique text before.
    pub fn plan(&self, proxy: &Proxy, mix: Mix, arrivals: Arrivals) -> Plan {
        let workload = Workload::new(Source::Mix(mix), arrivals, self.last_seed.fetch_add(1, Relaxed) + 1);
        let targets = vec![proxy.target.clone()];
        let prose = Arc::clone(&self.rig.prose);
        Plan {
            keys: proxy.keys.clone(),
            warm_up: self.args.duration / 8,
            timeout: PATIENCE,
            cpus: self.rig.cpus.load.clone(),
            ..Plan::new(targets, MODEL.to_owned(), workload, prose, self.args.duration)
        }
    }

    /// Fills the proxy's caches and its pools of connections.
    pub fn warm_up(&self, proxy: &Proxy, mix: Mix, rate: f64) -> Result<()> {
        let plan = self.plan(proxy, mix, Arrivals::Even(rate));
        measure(proxy, &Plan { warm_up: Duration::ZERO, duration: self.args.duration / 2, ..plan })?;
        Ok(())
    }

    /// Each side's rounds. The order turns round every time, so that the host's drift falls on all alike.
    pub fn rounds<S, T>(&self, sides: &[S], mut measure: impl FnMut(&S) -> Result<T>) -> Result<Vec<Vec<T>>> {
        let mut results: Vec<_> = sides.iter().map(|_| Vec::new()).collect();
        let mut order: Vec<_> = (0..sides.len()).collect();
        for _ in 0..self.args.rounds.get() {
            for &side in &order {
                results[side].push(measure(&sides[side])?);
            }
            order.reverse();
        }
        Ok(results)
    }
}

pub fn names(proxies: &[Proxy]) -> impl Iterator<Item = &'static str> {
    proxies.iter().map(|proxy| proxy.name)
}

pub fn measure(proxy: &Proxy, plan: &Plan) -> Result<Run> {
    let before = proxy.process().cpu_time()?;
    let report = plan.run(&Arc::default())?;
    let cpu = proxy.process().cpu_time()? - before;
    check(proxy, &report)?;
    Ok(Run { report, cpu })
}

/// Runs `watch` while the plan's load is on, and waits for both.
pub fn during<T>(proxy: &Proxy, plan: &Plan, watch: impl FnOnce() -> Result<T>) -> Result<(Report, T)> {
    let progress = Arc::<Progress>::default();
    thread::scope(|scope| {
        let load = scope.spawn(|| plan.run(&progress));
        let seen = match watch() {
            Ok(seen) => seen,
            Err(error) => {
                progress.stop();
                return Err(error);
            }
        };
        let report = load.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
        check(proxy, &report)?;
        Ok((report, seen))
    })
}

/// A proxy that drops work would look cheap.
fn check(proxy: &Proxy, report: &Report) -> Result<()> {
    proxy.check()?;
    match report.errors.first() {
        Some(errors) => bail!("{} failed {} requests: {}: {}", proxy.name, errors.count, errors.cause, errors.example),
        None if report.requests.completed == 0 => bail!("no request fell in a round: raise the rate or the duration"),
        None if report.tokens.output_events * proxy.tokens_per_event < report.tokens.output => {
            bail!("{} lost events", proxy.name)
        }
        None => Ok(()),
    }
}
