//! Coding agents on four H200s, up to and beyond the number whose histories fit.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use loadgen::engine::Profile;
use loadgen::load::Goals;
use loadgen::workload::{Agents, Arrivals, Mix, Recording, Workload};
use rayon::prelude::*;
use scheduler::request::Tier;

use super::crowd::AGENTS_TENANT;
use super::outcome::{Outcome, Record};
use super::rules::Rule;
use super::scenario::{Policy, Scenario};
use super::table::{Bound, Target};

const REPLICAS: usize = 4;
const GOALS: Goals = Goals { ttft: Duration::from_secs(1), tpot: Duration::from_millis(100) };
const WARM_UP: Duration = Duration::from_secs(600);
const MEASURED: Duration = Duration::from_secs(1_800);
const NEAR_PEAK: [u32; 5] = [32, 36, 40, 44, 48];
const HOST_TOKENS: usize = 3_200_000;
const CHAT_RATE: f64 = 4.0;

/// What the agents got.
#[derive(Clone, Copy)]
pub struct Figures {
    pub tokens_per_second: f64,
    pub cache_hits: f64,
    /// In seconds, from a turn's first try to its first token.
    pub p99_wait: f64,
    pub longest_wait: f64,
    pub failed: usize,
    pub replicas_wanted: f64,
    /// Of the requests that were not the agents'.
    pub others_late: f64,
}

#[derive(Clone)]
pub struct Run {
    pub scenario: Scenario,
    pub agents: Agents,
    /// Requests a second of the scenario's own workload.
    pub rate: f64,
    pub measured: Duration,
}

/// The policy was tuned on every other recording, with seeds under 100. Higher seeds get the rest.
pub fn recordings_for(all: &[Recording], seed: u64) -> Arc<[Recording]> {
    all.iter().skip(usize::from(seed >= 100 && all.len() > 1)).step_by(2).cloned().collect()
}

pub fn read(folder: Option<&Path>) -> Result<Vec<Recording>> {
    folder.map_or_else(|| Ok(Agents::synthetic_recordings()), Recording::read_folder)
}

impl Run {
    pub fn new(recordings: &[Recording], count: u32, seed: u64) -> Self {
        let scenario = Scenario::default().with_fleet(Profile::H200, REPLICAS).with_goals(GOALS).with_mix(Mix::chat());
        let recordings = recordings_for(recordings, seed);
        let agents = Agents { recordings, count, max_pause: Agents::USUAL_MAX_PAUSE, seed };
        Self { scenario: Scenario { seed, ..scenario }, agents, rate: 0.0, measured: MEASURED }
    }

    pub fn by(mut self, policy: Policy) -> Self {
        self.scenario.policy = policy;
        self
    }

    pub fn without_tier(mut self) -> Self {
        self.scenario.tier = Tier::default();
        self
    }

    pub fn through_gateways(mut self, gateways: usize) -> Self {
        self.scenario.gateways = gateways;
        self
    }

    pub fn with_host_memory(mut self, tokens: usize, has_events: bool) -> Self {
        for engine in &mut self.scenario.engines {
            engine.host_kv_tokens = tokens;
            engine.kv_events = has_events;
        }
        // With events, the gateway gets no other sign of that memory.
        self.scenario.reports_cached_tokens = !has_events;
        self
    }

    pub fn measure(&self) -> Figures {
        let end = WARM_UP + self.measured;
        let others = Workload::new(self.scenario.source.clone(), Arrivals::Poisson(self.rate), self.scenario.seed);
        let mut outcome = self.scenario.run_with_agents(&self.agents, others.requests(), end);
        outcome.samples.retain(|sample| sample.at >= WARM_UP);
        let is_turn = |record: &Record| record.tenant == AGENTS_TENANT;
        let ended = outcome.records.iter().filter(|it| is_turn(it) && (WARM_UP..end).contains(&it.ended));
        let tokens: u64 = ended.filter_map(Record::served).map(|served| u64::from(served.output_tokens)).sum();
        outcome.records.retain(|record| record.at >= WARM_UP);
        let wait = |quantile| outcome.quantile_ms(quantile, |it| is_turn(it) && it.is_served(), |it| it.ttft) / 1e3;
        Figures {
            tokens_per_second: tokens as f64 / self.measured.as_secs_f64(),
            cache_hits: outcome.cache_hits(is_turn),
            p99_wait: wait(0.99),
            longest_wait: wait(1.0 - 1e-9),
            failed: outcome.records.iter().filter(|record| is_turn(record) && !record.is_served()).count(),
            replicas_wanted: mean_wanted(&outcome),
            others_late: 1.0 - outcome.in_time(|record| !is_turn(record)),
        }
    }
}

fn mean_wanted(outcome: &Outcome) -> f64 {
    outcome.samples.iter().map(|sample| sample.needs[0].engines).sum::<f64>() / outcome.samples.len() as f64
}

/// Each figure is a mean over the seeds, since a seed decides which sessions run.
struct Study<'a> {
    recordings: &'a [Recording],
    seeds: &'a [u64],
}

impl Study<'_> {
    fn mean(&self, count: u32, change: impl Fn(Run) -> Run + Sync) -> Figures {
        let runs: Vec<_> =
            self.seeds.par_iter().map(|&it| change(Run::new(self.recordings, count, it)).measure()).collect();
        let mean = |figure: fn(&Figures) -> f64| runs.iter().map(figure).sum::<f64>() / runs.len() as f64;
        Figures {
            tokens_per_second: mean(|it| it.tokens_per_second),
            cache_hits: mean(|it| it.cache_hits),
            p99_wait: mean(|it| it.p99_wait),
            longest_wait: runs.iter().map(|it| it.longest_wait).fold(0.0, f64::max),
            failed: runs.iter().map(|it| it.failed).sum(),
            replicas_wanted: mean(|it| it.replicas_wanted),
            others_late: mean(|it| it.others_late),
        }
    }

    /// Prints a row of the table too.
    fn row(&self, name: &str, count: u32, change: impl Fn(Run) -> Run + Sync) -> Figures {
        let figures = self.mean(count, change);
        let Figures { tokens_per_second, cache_hits, p99_wait, longest_wait, .. } = figures;
        let hits = 100.0 * cache_hits;
        println!("| {count} | {name} | {tokens_per_second:.0} | {hits:.0}% | {p99_wait:.0} | {longest_wait:.0} |");
        figures
    }

    /// The fewest sessions that give nearly the most tokens a second, and that most.
    fn peak(&self) -> (u32, f64) {
        let rates = NEAR_PEAK.map(|count| (count, self.row("Expediter", count, |run| run).tokens_per_second));
        let most = rates.iter().map(|(_, rate)| *rate).fold(0.0, f64::max);
        let (count, _) = rates.into_iter().find(|(_, rate)| *rate >= 0.98 * most).expect("one of them has the most");
        (count, most)
    }

    fn beyond_peak(&self, times: f64, (peak_count, peak): (u32, f64)) -> Vec<Target> {
        let count = (times * f64::from(peak_count)).round() as u32;
        let hash = self.row("Hash of the session", count, |run| run.by(Policy::Peer(Rule::SessionHash)));
        let gate = self.row("Simple gate", count, |run| run.by(Policy::Gate));
        let with_tier = self.row("Expediter", count, |run| run);
        let without = self.row("Expediter, no tier", count, Run::without_tier);
        let three = self.row("Expediter, three gateways", count, |run| run.through_gateways(3));
        let mut targets = Vec::new();
        let mut add = |what: &str, bound, figure| {
            targets.push(Target::new(format!("{times} × the peak: {what}"), bound, vec![figure]))
        };
        let better_rule = hash.tokens_per_second.max(gate.tokens_per_second);
        let longest = if times <= 2.0 { Bound::AtMost(300.0) } else { Bound::None };
        for (own, name) in [(with_tier, "a tier"), (without, "no tier")] {
            add(&format!("tokens/s ÷ the peak's, with {name}"), Bound::AtLeast(0.9), own.tokens_per_second / peak);
            add(&format!("÷ the better rule's, with {name}"), Bound::AtLeast(1.0), own.tokens_per_second / better_rule);
            add(&format!("p99 wait ÷ the gate's, with {name}"), Bound::AtMost(1.0), own.p99_wait / gate.p99_wait);
            add(&format!("longest wait in seconds, with {name}"), longest, own.longest_wait);
            add(&format!("failed turns, with {name}"), Bound::AtMost(0.0), own.failed as f64);
        }
        add("three gateways ÷ one", Bound::AtLeast(0.95), three.tokens_per_second / with_tier.tokens_per_second);
        targets
    }

    fn with_host_memory(&self, count: u32) -> [Target; 2] {
        let host = |has_events| move |run: Run| run.with_host_memory(HOST_TOKENS, has_events);
        let hash = self.row("Hash, host memory", count, |run| host(false)(run).by(Policy::Peer(Rule::SessionHash)));
        [(false, "replies"), (true, "KV events")].map(|(has_events, sign)| {
            let own = self.row(&format!("Expediter, host memory by {sign}"), count, host(has_events));
            let what = format!("Host memory, known from {sign}: tokens/s ÷ the hash's");
            Target::new(what, Bound::AtLeast(1.0), vec![own.tokens_per_second / hash.tokens_per_second])
        })
    }

    fn beside_chat(&self, peak_count: u32) -> Target {
        let late =
            |count| 100.0 * self.row("Expediter, beside chat", count, |run| Run { rate: CHAT_RATE, ..run }).others_late;
        let at_peak = late(peak_count);
        let what = "Chat that is late at twice the peak, %, against that at the peak";
        Target::new(what, Bound::AtMost((at_peak * 100.0).round() / 100.0), vec![late(2 * peak_count)])
    }

    /// A fleet will do if it gives nine tenths of the tokens that one of twice the size does. This uses one seed.
    fn replicas_wanted(&self, count: u32) -> Target {
        let run = Run::new(self.recordings, count, self.seeds[0]);
        let wanted = run.measure().replicas_wanted.ceil();
        let tokens_on =
            |replicas| Run { scenario: run.scenario.resized(replicas), ..run.clone() }.measure().tokens_per_second;
        let will_do = |replicas: &usize| {
            let (own, ample) = rayon::join(|| tokens_on(*replicas), || tokens_on(2 * replicas));
            own >= 0.9 * ample
        };
        let guess = wanted as usize;
        let needed = if will_do(&guess) {
            (1..guess).rev().take_while(will_do).last().unwrap_or(guess)
        } else {
            (guess + 1..2 * guess).find(will_do).unwrap_or(2 * guess)
        };
        let what = format!("Replicas wanted ÷ needed, for {count} sessions: {wanted} ÷ {needed}");
        Target::new(what, Bound::Within(0.8, 1.2), vec![wanted / needed as f64])
    }
}

pub fn measure(recordings: &[Recording], seeds: &[u64]) -> Vec<Target> {
    let study = Study { recordings, seeds };
    println!("| Sessions | Rule | Tokens/s | Cache hits | p99 wait, s | Longest wait, s |\n|---|---|---|---|---|---|");
    let peak = study.peak();
    let (peak_count, _) = peak;
    let mut targets = Vec::from_iter([1.3, 2.0, 3.0].into_iter().flat_map(|times| study.beyond_peak(times, peak)));
    targets.extend(study.with_host_memory(64));
    targets.push(study.beside_chat(peak_count));
    targets.extend([peak_count / 2, peak_count, 2 * peak_count, 3 * peak_count].map(|it| study.replicas_wanted(it)));
    println!();
    targets
}
