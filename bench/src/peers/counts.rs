//! Instructions and cache misses in user space, under callgrind. Unlike timings, they repeat on a noisy host.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use loadgen::load::Plan;
use loadgen::workload::{Arrivals, Mix};

use super::arena::{self, Arena, PROMPT_TOKENS, shared_prompts};
use super::contender::{Contender, Proxy};
use super::finding::{Bound, Finding};
use super::requests::agents_config;
use super::{EXPEDITER, install};
use crate::rig::{Rig, SimProcess, tenant_keys};

/// How far a count may lie above the recorded one.
const TOLERANCE: f64 = 1.03;
const REPLICAS: usize = 4;
const ANSWER_TOKENS: u32 = 300;

struct Work {
    name: &'static str,
    /// With `cargo build --release` on x86-64. Whoever raises one says why in the commit.
    recorded_instructions: f64,
    mix: Mix,
    pace: &'static str,
    /// The requests a second that fill the caches, and those that are counted. Callgrind keeps up with both.
    warm_up_rate: f64,
    rate: f64,
    seconds: u64,
    /// Whether the figure is for each event on the shard, and not for each request on all threads but the poller.
    is_per_event: bool,
}

#[derive(Clone, Copy, Default)]
struct Counts {
    instructions: f64,
    code_misses: f64,
    data_misses: f64,
}

pub fn run(arena: &Arena) -> Result<Vec<Finding>> {
    let request = Work {
        name: "request",
        recorded_instructions: 249_000.0,
        mix: shared_prompts(),
        pace: "0us",
        warm_up_rate: 1_500.0,
        rate: 100.0,
        seconds: 5,
        is_per_event: false,
    };
    let event = Work {
        name: "event",
        recorded_instructions: 5_290.0,
        mix: Mix::fixed(PROMPT_TOKENS, ANSWER_TOKENS),
        pace: "10ms",
        rate: 3.0,
        seconds: 4,
        is_per_event: true,
        ..request
    };
    let turn = Work {
        name: "turn",
        recorded_instructions: 1_200_000.0,
        mix: Mix { output: shared_prompts().output, ..Mix::agent_turn() },
        warm_up_rate: 50.0,
        rate: 20.0,
        ..request
    };
    [request, event, turn].iter().map(|work| compare(arena, work)).collect()
}

fn compare(arena: &Arena, work: &Work) -> Result<Finding> {
    let flags = ["--fixed-pace", work.pace, "--kv-tokens", "440000", "--max-model-len", "131072", "--pad-metrics"];
    let replicas = arena.rig.replicas(REPLICAS, &flags)?;
    let contenders = Vec::from_iter(arena.chosen(&[Contender::Expediter, Contender::Nginx]));
    let mut counts = Vec::new();
    for &contender in &contenders {
        let folder = std::path::absolute(arena.args.out.join(format!("{}-{}", work.name, contender.name())))?;
        let _ = fs::remove_dir_all(&folder);
        fs::create_dir_all(&folder)?;
        let proxy = start(arena, work, contender, &replicas, &folder)?;
        counts.push(vec![count(arena, work, &proxy, &folder)?]);
    }
    let mut finding = Finding::new(format!("Counts for one {}", work.name), contenders.iter().map(|it| it.name()));
    let instructions = finding.figure("Instructions", &counts, |it| it.instructions);
    finding.figure("Misses in the instruction cache", &counts, |it| it.code_misses);
    finding.figure("Misses in the data cache", &counts, |it| it.data_misses);
    finding.target("Instructions", instructions.of(EXPEDITER), Bound::AtMost(TOLERANCE * work.recorded_instructions));
    Ok(finding)
}

fn start(arena: &Arena, work: &Work, contender: Contender, replicas: &SimProcess, folder: &Path) -> Result<Proxy> {
    let flags = "--tool=callgrind --cache-sim=yes --separate-threads=yes --instr-atstart=no --fair-sched=yes";
    let mut launcher = vec!["valgrind".to_owned(), format!("--callgrind-out-file={}/profile", folder.display())];
    launcher.extend(flags.split(' ').map(str::to_owned));
    let rig = Rig { launcher, ..arena.rig.clone() };
    if contender != Contender::Expediter {
        return Proxy::start(&rig, &arena.installed, contender, &replicas.urls);
    }
    let mut config =
        if work.mix.tools > 0 { agents_config(arena, replicas) } else { rig.config(&replicas.urls, &tenant_keys(1)) };
    // Valgrind cannot see what io_uring writes.
    config.extend(toml::toml! { shards = { driver = "epoll" } });
    Proxy::gateway(&rig, EXPEDITER, &config)
}

fn count(arena: &Arena, work: &Work, proxy: &Proxy, folder: &Path) -> Result<Counts> {
    let load = |mix, rate, seed| {
        let plan = arena.plan(proxy, mix, Arrivals::Even(rate));
        let mut plan = Plan { warm_up: Duration::ZERO, duration: Duration::from_secs(work.seconds), ..plan };
        plan.workload.seed = seed;
        arena::measure(proxy, &plan)
    };
    let order = |words: &str| {
        install::output(Command::new("vgdb").arg(format!("--pid={}", proxy.process().0)).args(words.split(' ')))
    };
    load(Mix { output: shared_prompts().output, ..work.mix }, work.warm_up_rate, 1)?;
    order("instrumentation on")?;
    // Valgrind now translates the code anew, which is slow enough to change how much each wake finds to do.
    let first = arena.plan(proxy, Mix { output: shared_prompts().output, ..work.mix }, Arrivals::Even(10.0));
    arena::measure(proxy, &Plan { duration: Duration::from_secs(1), ..first })?;
    order("zero")?;
    let report = load(work.mix, work.rate, u64::MAX)?.report;
    order("dump")?;

    let mut paths = fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    paths.sort();
    let mut threads = Vec::new();
    for path in paths {
        threads.extend(totals_in(&fs::read_to_string(path)?));
    }
    // A gateway's first thread is the poller, whose work goes by the second and not by the request.
    if threads.len() > 1 {
        threads.remove(0);
    }
    threads.sort_by(|a, b| b.instructions.total_cmp(&a.instructions));
    let busiest = threads.get(..1).context("callgrind wrote no profile")?;
    let (counted, units) = if work.is_per_event {
        (busiest, report.tokens.output_events)
    } else {
        (&threads[..], report.requests.completed)
    };
    let each = |count: fn(&Counts) -> f64| counted.iter().map(count).sum::<f64>() / units as f64;
    Ok(Counts {
        instructions: each(|it| it.instructions),
        code_misses: each(|it| it.code_misses),
        data_misses: each(|it| it.data_misses),
    })
}

/// Of one thread's profile. The misses are those in the first level.
fn totals_in(profile: &str) -> Option<Counts> {
    let words_after = |key| Some(profile.lines().find_map(|line| line.strip_prefix(key))?.split_whitespace());
    let totals = Vec::from_iter(words_after("events:")?.zip(words_after("totals:")?));
    // Trailing zeros are left out.
    let total =
        |event| totals.iter().find(|(name, _)| *name == event).and_then(|(_, it)| it.parse().ok()).unwrap_or(0.0);
    Some(Counts { instructions: total("Ir"), code_misses: total("I1mr"), data_misses: total("D1mr") + total("D1mw") })
}
