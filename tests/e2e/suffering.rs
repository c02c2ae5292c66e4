//! The verdict beside what the load generator saw: for every sickness and surprise, streamed and not, with both
//! targets, one or none, and on one replica or all.

use std::collections::BTreeSet;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use clap::ValueEnum;
use loadgen::engine::{Sickness, Surprise};
use loadgen::load::{ApiKey, Goals, Plan, Report, Target};
use loadgen::sim::Fleet;
use loadgen::workload::{Arrivals, Mix, Prose, Source, Workload};
use serde_json::Value;

use crate::support::*;

const OUTPUT_TOKENS: u32 = 16;
const TIMEOUT: Duration = Duration::from_secs(7);
const TIERS: &str = "[tiers.both]\nttft = '1s'\ntpot = '40ms'\n[tiers.one]\nttft = '1s'\n";
/// A time this close to its target may be on either side of it for the client and for the gateway.
const MARGIN: f64 = 1.25;
/// A load generator that sends this late was kept off its core. With as much on the way back, that uses up the margin.
const STALL_MS: f64 = 50.0;
const MOST_RUNS: usize = 3;
/// Each has twelve pools under load.
const GATEWAYS_AT_ONCE: usize = 5;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Trouble {
    None,
    Sickness(Sickness),
    Surprise(Surprise),
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Targets {
    Both,
    One,
    None,
}

/// A pool of two replicas, and its one client.
struct Case {
    name: String,
    trouble: Trouble,
    is_streamed: bool,
    targets: Targets,
    troubled: usize,
    replicas: [Fleet; 2],
}

struct Finding {
    /// Whether the case's clients surely did.
    has_suffered: bool,
    was_stalled: bool,
    /// What is wrong with the verdict.
    flaw: Option<String>,
}

impl Trouble {
    fn cause(self) -> &'static str {
        match self {
            Self::None => "nothing",
            Self::Sickness(Sickness::Slow) | Self::Surprise(Surprise::Slowdown) => "slow_replica",
            Self::Sickness(_) => "sick_replica",
            Self::Surprise(Surprise::Delay) => "delay",
            Self::Surprise(Surprise::Bypass) => "bypass",
        }
    }
}

impl Case {
    fn new(trouble: Trouble, is_streamed: bool, targets: Targets, troubled: usize) -> Self {
        let name = format!("{}-{targets:?}-{troubled}", if is_streamed { "streamed" } else { "whole" }).to_lowercase();
        let replica = |index: usize| {
            simulate(|settings| {
                settings.model.clone_from(&name);
                settings.seed = index as u64;
                if let Trouble::Surprise(surprise) = trouble {
                    settings.surprise = Some(surprise).filter(|_| index < troubled);
                }
            })
        };
        Self { replicas: [0, 1].map(replica), name, trouble, is_streamed, targets, troubled }
    }

    fn urls(&self) -> Vec<String> {
        self.replicas.iter().flat_map(Fleet::urls).collect()
    }

    fn config(&self) -> String {
        let tier = match self.targets {
            Targets::Both => "tier = 'both'",
            Targets::One => "tier = 'one'",
            Targets::None => "",
        };
        format!("[pools.{0}]\nmodel = '{0}'\nreplicas = {1:?}\n{2}", self.name, self.urls(), tenant(&self.name, tier))
    }

    /// In milliseconds. With no tier, they are the reference fleet's.
    fn goals(&self) -> (f64, f64) {
        match self.targets {
            Targets::Both => (1_000.0, 40.0),
            Targets::One => (1_000.0, f64::INFINITY),
            Targets::None => (Goals::DEFAULT.ttft.as_secs_f64() * 1e3, Goals::DEFAULT.tpot.as_secs_f64() * 1e3),
        }
    }

    fn load(&self, gateway: &Gateway, seconds: u64) -> Report {
        static PROSE: LazyLock<Arc<Prose>> = LazyLock::new(|| Arc::new(Prose::new(None)));
        let target = Target::find(&format!("http://{}", gateway.address)).unwrap();
        let workload = Workload::new(Source::Mix(Mix::fixed(30, OUTPUT_TOKENS)), Arrivals::Even(1.5), seconds);
        let plan = Plan {
            keys: vec![ApiKey::new(&self.name).unwrap()],
            is_streamed: self.is_streamed,
            timeout: TIMEOUT,
            ..Plan::new(vec![target], self.name.clone(), workload, Arc::clone(&PROSE), Duration::from_secs(seconds))
        };
        plan.run(&Arc::default()).unwrap()
    }

    /// The time of the latest request, as a share of its target.
    fn lateness(&self, report: &Report) -> f64 {
        let (ttft, tpot) = self.goals();
        if self.is_streamed {
            let first = report.ttft_ms.map_or(0.0, |times| times.max / ttft);
            first.max(report.tpot_ms.map_or(0.0, |times| times.max / tpot))
        } else {
            report.end_to_end_ms.map_or(0.0, |times| times.max / (ttft + tpot * f64::from(OUTPUT_TOKENS)))
        }
    }

    fn run(&self, gateway: &Gateway) -> Finding {
        let before = self.load(gateway, 4);
        if let Trouble::Sickness(sickness) = self.trouble {
            for url in &self.urls()[..self.troubled] {
                set_sickness(url, Some(sickness));
            }
        }
        let after = self.load(gateway, 6);
        let pool = eventually("the gateway has counted every request", || {
            let pool = gateway.status()["pools"][&self.name].take();
            let counted: u64 = pool["requests"].as_object().unwrap().values().filter_map(Value::as_u64).sum();
            (counted == before.requests.offered + after.requests.offered).then_some(pool)
        });

        let has_failures = after.requests.completed < after.requests.offered;
        let lateness = self.lateness(&before).max(self.lateness(&after));
        let has_suffered = has_failures || lateness > MARGIN;
        // A whole answer hides its first token, which only the gateway can then see to be late.
        let hides_lateness = !self.is_streamed && after.end_to_end_ms.is_some_and(|times| times.max > self.goals().0);
        let is_spared = !has_failures && !hides_lateness && lateness < 1.0 / MARGIN;
        // A busy host makes requests late by itself, but not so late.
        let is_injected = has_failures || self.lateness(&after) > 1.5 * self.lateness(&before).max(1.0);

        let verdicts = ["ttft", "tpot", "unserved"].map(|target| &pool["targets"][target]);
        let missed = Vec::from_iter(verdicts.into_iter().filter(|verdict| verdict["state"] == "missed"));
        let causes = missed.iter().flat_map(|verdict| verdict["causes"].as_array().unwrap());
        let causes = BTreeSet::from_iter(causes.filter_map(Value::as_str));
        let why = String::from_iter(missed.iter().map(|verdict| verdict["why"].to_string()));
        let urls = self.urls();
        let is_named = |url: &String| why.contains(&format!("{url} ("));
        let flaw = if has_suffered && missed.is_empty() {
            Some("it is green")
        } else if is_spared && missed.iter().any(|verdict| verdict["percentile"] != 50) {
            Some("it is red")
        } else if is_injected && !causes.contains(self.trouble.cause()) {
            Some("it does not name the cause")
        } else if has_failures
            && (!urls[..self.troubled].iter().all(is_named) || urls[self.troubled..].iter().any(is_named))
        {
            Some("it does not name the replicas")
        } else {
            None
        };
        let describe = |flaw| {
            format!("{:?}, {}: {flaw}. Lateness {lateness:.2}, {:?}, {why}", self.trouble, self.name, after.errors)
        };
        let was_stalled = [&before, &after].iter().any(|it| it.send_lag_ms.is_some_and(|lag| lag.max > STALL_MS));
        Finding { has_suffered, was_stalled, flaw: flaw.map(describe) }
    }
}

fn try_trouble(trouble: Trouble) -> Vec<Finding> {
    let mut cases = Vec::new();
    for is_streamed in [true, false] {
        for targets in [Targets::Both, Targets::One, Targets::None] {
            cases.extend([1, 2].map(|troubled| Case::new(trouble, is_streamed, targets, troubled)));
        }
    }
    let config = Gateway::full_config(&(String::from_iter(cases.iter().map(Case::config)) + TIERS));
    let gateway = Gateway::start_exactly(&config.replace("'100ms'", "'500ms'"), &mut expediter());
    in_parallel(&cases, |case| case.run(&gateway))
}

/// A flaw beside a stall of the host shows nothing, so such a run is repeated.
fn try_without_stall(trouble: Trouble) -> Vec<Finding> {
    for _ in 1..MOST_RUNS {
        let findings = try_trouble(trouble);
        let is_void = findings.iter().any(|it| it.was_stalled) && findings.iter().any(|it| it.flaw.is_some());
        if !is_void {
            return findings;
        }
    }
    try_trouble(trouble)
}

fn in_parallel<T: Sync, R: Send>(items: &[T], work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    std::thread::scope(|scope| {
        let threads = Vec::from_iter(items.iter().map(|item| scope.spawn(|| work(item))));
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

#[test]
fn the_verdict_is_what_clients_got() {
    let mut troubles = vec![Trouble::None];
    troubles.extend(Sickness::value_variants().iter().copied().map(Trouble::Sickness));
    troubles.extend(Surprise::value_variants().iter().copied().map(Trouble::Surprise));
    let batches = troubles.chunks(GATEWAYS_AT_ONCE);
    let results = Vec::from_iter(batches.flat_map(|batch| in_parallel(batch, |&trouble| try_without_stall(trouble))));
    let findings = Vec::from_iter(results.into_iter().flatten());
    let suffered = findings.iter().filter(|finding| finding.has_suffered).count();
    let flaws = Vec::from_iter(findings.into_iter().filter_map(|finding| finding.flaw));
    assert!(flaws.is_empty(), "{}", flaws.join("\n"));
    assert!((50..150).contains(&suffered), "{suffered} of 180 cases show too little of one side");
}
