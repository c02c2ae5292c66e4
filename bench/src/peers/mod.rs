//! Expediter beside other proxies, over real sockets, against simulated replicas.
//!
//! Each scenario starts its own processes and gives a [`Finding`]. Targets are ratios within one
//! run, since the host decides the figures themselves.

mod arena;
mod ceiling;
mod contender;
mod counts;
mod feedback;
mod finding;
mod flood;
mod gateways;
mod hang_up;
mod install;
mod plot;
mod requests;
mod routing;
mod scale;
mod sessions;
mod streams;

use std::fs;
use std::num::{NonZeroU32, NonZeroUsize};
use std::path::{self, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use loadgen::load::{parse_duration, parse_rate};
use serde_json::json;

use self::arena::Arena;
use self::contender::Contender;
use self::finding::Finding;
use crate::rig;

const EXPEDITER: &str = Contender::Expediter.name();
const NGINX: &str = Contender::Nginx.name();
const LLM_ROUTERS: [&str; 2] = [Contender::Smg.name(), Contender::VllmRouter.name()];

#[derive(clap::Args)]
pub struct Args {
    /// [default: all]
    scenarios: Vec<Scenario>,
    /// Runs only these beside Expediter [default: all]
    #[arg(long, value_name = "LIST", value_delimiter = ',', num_args = 0..=1)]
    peers: Option<Vec<Contender>>,
    /// Another `expediter` to run in `shared`, `unique`, `agent`, `sessions`, `light` and `events`. It may be repeated
    #[arg(long, value_name = "PATH")]
    other_build: Vec<PathBuf>,
    /// Figures are medians over this many rounds
    #[arg(long, value_name = "N", default_value = "5")]
    rounds: NonZeroUsize,
    /// The timed part of a round, for each contender
    #[arg(long, default_value = "2s", value_parser = parse_duration)]
    duration: Duration,
    /// Requests a second in `shared` and `unique`. The other scenarios' rates keep their proportion to it
    #[arg(long, default_value = "5000", value_parser = parse_rate)]
    rate: f64,
    /// Open streams in `events` and `large`; `memory` and `scale` open 16 times as many
    #[arg(long, value_name = "N", default_value = "500")]
    streams: NonZeroU32,
    /// How many there are in `tenants` and `scale`
    #[arg(long, value_name = "N", default_value_t = 10_000, value_parser = clap::value_parser!(u32).range(10..=20_000))]
    tenants: u32,
    /// Requests a second in `routing`: 80% of the capacity that `study` finds
    #[arg(long, value_name = "RATE", default_value = "42.5", value_parser = parse_rate)]
    routing_rate: f64,
    /// The share of one gateway's capacity in `study` that `gateways` offers
    #[arg(long, value_name = "SHARE", default_value = "0.95", value_parser = parse_rate)]
    gateways_load: f64,
    /// The timed part of `stalls`, `overload`, `sick`, `routing` and `gateways`. The last two warm the caches for as long first
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = parse_duration)]
    routing_duration: Duration,
    /// Recorded sessions in the `weka_trace` format, one file each. Without them, `sessions` is left out
    #[arg(long, value_name = "FOLDER")]
    sessions: Option<PathBuf>,
    /// Where the peers are installed
    #[arg(long, value_name = "FOLDER", default_value = "target/peers")]
    install: PathBuf,
    /// Where to write peers.md, peers.json and peers.svg, and the profiles of `counts`
    #[arg(long, value_name = "FOLDER", default_value = "target/peers")]
    out: PathBuf,
    #[command(flatten)]
    rig: rig::Args,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Scenario {
    /// CPU and latency at a high rate, with shared system prompts
    Shared,
    /// The same, with no two prompts alike
    Unique,
    /// CPU for an agent's turn of 30,000 tokens, nearly all seen before
    Agent,
    /// CPU for a turn of the recorded agents in --sessions, among 400 at once
    Sessions,
    /// Instructions and cache misses for a request, an event and an agent's turn. It needs valgrind
    Counts,
    /// Twice what a core can take
    Flood,
    /// CPU at a tenth of the rate, which the LLM routers can carry
    Light,
    /// The highest rate with under 10 ms added at p99
    Ceiling,
    /// CPU per streamed token, singly and in groups, while streams start and end
    Events,
    /// Memory per open stream
    Memory,
    /// From a client's hang-up to the close of its upstream connection
    HangUp,
    /// What 32,000-token prompts do to other streams
    Large,
    /// The poller's CPU with 64 and with 640 replicas
    Poller,
    /// The share served in time by eight simulated engines
    Routing,
    /// The same through one gateway and through three, on three workloads
    Gateways,
    /// What gossip costs three gateways, and what eight cost Redis
    Gossip,
    /// A light load with long prompts on one simulated H200, with and without the gateway
    Stalls,
    /// Twice what that replica can serve, beside fixed caps on concurrency
    Overload,
    /// One of four simulated engines turns sick, in each way
    Sick,
    /// What Redis adds, and what many tenants do
    Tenants,
    /// Time and memory at ten times the prompt, the streams and the tenants
    Scale,
}

impl Scenario {
    fn run(self, arena: &Arena) -> Result<Vec<Finding>> {
        let scenario = match self {
            Self::Shared => requests::shared,
            Self::Unique => requests::unique,
            Self::Agent => requests::agent,
            Self::Sessions => return sessions::run(arena),
            Self::Counts => return counts::run(arena),
            Self::Flood => flood::run,
            Self::Light => requests::light,
            Self::Ceiling => ceiling::run,
            Self::Events => streams::events,
            Self::Memory => streams::memory,
            Self::HangUp => hang_up::run,
            Self::Large => streams::large_prompts,
            Self::Poller => return Ok(vec![scale::poller(arena, 64, 10.0)?, scale::poller(arena, 640, 35.0)?]),
            Self::Routing => routing::run,
            Self::Gateways => return gateways::routing(arena),
            Self::Gossip => return Ok(vec![gateways::cost(arena, 3, 0.6)?, gateways::cost(arena, 8, 1.0)?]),
            Self::Stalls => feedback::stalls,
            Self::Overload => feedback::overload,
            Self::Sick => feedback::sick,
            Self::Tenants => requests::tenants,
            Self::Scale => return Ok(vec![scale::prompts(arena)?, scale::streams(arena)?, scale::tenants(arena)?]),
        };
        Ok(vec![scenario(arena)?])
    }
}

pub fn run(args: &Args) -> Result<()> {
    ensure!(!args.duration.is_zero() && !args.routing_duration.is_zero(), "a duration must be more than zero");
    fs::create_dir_all(&args.out).with_context(|| format!("cannot create {}", args.out.display()))?;
    let arena = Arena::new(args, args.rig.rig()?, path::absolute(&args.install)?);
    ensure!(!arena.rig.cpus.overlap(), "this needs two CPUs: one for the proxy, one for the load");
    let method = describe(&arena)?;
    println!("{method}\n");

    // A scenario that fails does not cost the others their results.
    let mut findings = Vec::new();
    let mut failures = Vec::new();
    for scenario in if args.scenarios.is_empty() { Scenario::value_variants() } else { &args.scenarios } {
        match scenario.run(&arena) {
            Ok(found) => {
                for finding in found {
                    println!("{finding}");
                    findings.push(finding);
                }
            }
            Err(error) => {
                let failure = format!("{scenario:?} failed: {error:#}\n");
                println!("{failure}");
                failures.push(failure);
            }
        }
    }
    let targets = finding::targets(&findings);
    println!("## Targets\n\n{targets}");

    let sections = failures.iter().cloned().chain(findings.iter().map(Finding::to_string));
    fs::write(args.out.join("peers.md"), format!("{method}\n\n{targets}\n{}", Vec::from_iter(sections).join("\n")))?;
    let json = json!({"method": method, "findings": findings, "failures": failures});
    fs::write(args.out.join("peers.json"), format!("{json:#}\n"))?;
    plot::draw(&findings, &args.out.join("peers.svg"))?;

    let missed = findings.iter().flat_map(|finding| &finding.targets).filter(|target| !target.is_met).count();
    ensure!(missed == 0 && failures.is_empty(), "targets missed: {missed}; scenarios failed: {}", failures.len());
    Ok(())
}

/// Installs the peers, since that is how their versions are known.
fn describe(arena: &Arena) -> Result<String> {
    let versions = arena
        .chosen(Contender::value_variants())
        .map(|contender| Ok(format!("{} {}", contender.name(), contender.version(&arena.installed)?)));
    let versions = versions.collect::<Result<Vec<_>>>()?.join(", ");
    let cpus = fs::read_to_string("/proc/cpuinfo")?;
    let cpu = cpus.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
    Ok(format!(
        "{versions}.\nLinux {} on {}: the proxy on one CPU, the load and the simulated replicas on another.\n\
         Medians of {} rounds of {:?}, with their range.",
        fs::read_to_string("/proc/sys/kernel/osrelease")?.trim(),
        cpu.map_or(std::env::consts::ARCH, |(_, name)| name),
        arena.args.rounds,
        arena.args.duration,
    ))
}
