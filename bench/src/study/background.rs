//! Chat beside endless background work, on the reference fleet's 8B model.

use std::f64::consts::TAU;
use std::time::Duration;

use loadgen::engine::Profile;
use loadgen::workload::{Agents, Arrivals, Mix, Recording, Request, Workload};
use rayon::prelude::*;
use scheduler::Time;
use scheduler::request::{Targets, Tier};

use super::crowd::AGENTS_TENANT;
use super::outcome::{Outcome, Record};
use super::scenario::{Scenario, TIER};
use super::table::{Bound, Target};

const PROMPT_TOKENS: u32 = 1_800;
const CHAT_BEGINS: Duration = Duration::from_secs(40);
const END: Duration = Duration::from_secs(340);
const DAY: Duration = Duration::from_secs(2_400);
/// The reference fleet's, for one A100.
const HOURLY_COST: f64 = 2_600.0 / 80.0;

const CHAT: Tier = Tier { priority: 10, ..TIER };
const UNHINDERED: Tier = Tier { priority: 0, ttft: None, tpot: None, max_queue: Some(DAY), yields_to: None };
const BACKGROUND: Tier = Tier { yields_to: Some(Targets { ttft: CHAT.ttft, tpot: CHAT.tpot }), ..UNHINDERED };

/// What the background's requests are like.
#[derive(Clone, Copy)]
pub struct Work {
    pub name: &'static str,
    pub output_tokens: u32,
    /// A stream that has begun cannot be stopped.
    pub is_streamed: bool,
}

pub const WORKS: [Work; 4] = [
    Work { name: "Short answers", output_tokens: 500, is_streamed: false },
    Work { name: "Long answers", output_tokens: 3_000, is_streamed: false },
    Work { name: "Long streams", output_tokens: 3_000, is_streamed: true },
    Work { name: "Embeddings", output_tokens: 1, is_streamed: false },
];

#[derive(Clone)]
pub struct Run {
    scenario: Scenario,
    clients: Agents,
}

impl Run {
    pub fn new(work: Work, replicas: usize, gateways: usize, seed: u64) -> Self {
        let mix = Mix { system_prompts: 75 * replicas as u32, ..Mix::chat() };
        let scenario = Scenario {
            tenant_tiers: vec![CHAT, BACKGROUND],
            unstreamed_tenant: (!work.is_streamed).then_some(AGENTS_TENANT),
            gateways,
            pins_tenants: true,
            seed,
            ..Scenario::default().with_fleet(Profile::Llama8b, replicas).with_mix(mix)
        };
        let sized = |tenths: u32| Recording::of_one_turn(PROMPT_TOKENS * tenths / 10, work.output_tokens * tenths / 10);
        let recordings = (5..=15).map(sized).collect();
        // More than an engine can run.
        let clients = Agents { recordings, count: 300 * replicas as u32, max_pause: Duration::ZERO, seed };
        Self { scenario, clients }
    }

    fn without_background(&self) -> Self {
        Self { clients: Agents { count: 0, ..self.clients.clone() }, ..self.clone() }
    }

    fn chats(&self, rate: f64) -> impl Iterator<Item = Request> + use<> {
        Workload::new(self.scenario.source.clone(), Arrivals::Poisson(rate), self.scenario.seed).requests()
    }

    /// The background has the pool to itself at first.
    pub fn with_late_chat(&self, rate: f64, end: Time) -> Outcome {
        let chats = self.chats(rate).map(|request| Request { at: request.at + CHAT_BEGINS, ..request });
        self.scenario.run_with_agents(&self.clients, chats, end)
    }

    /// Chat swings between a tenth of `peak` and all of it.
    fn through_a_day(&self, peak: f64) -> Outcome {
        let mut random = fastrand::Rng::with_seed(self.scenario.seed);
        let share = |at: Time| 0.55 - 0.45 * (TAU * at.div_duration_f64(DAY)).cos();
        let chats = self.chats(peak).filter(|request| random.f64() < share(request.at));
        self.scenario.run_with_agents(&self.clients, chats, DAY)
    }

    fn background_alone(&self, tier: Tier) -> f64 {
        let scenario = Scenario { tenant_tiers: vec![CHAT, tier], ..self.scenario.clone() };
        let outcome = scenario.run_with_agents(&self.clients, std::iter::empty(), DAY / 4);
        let ended = outcome.records.iter().filter(|record| (DAY / 16..DAY / 4).contains(&record.ended));
        ended.map(work_of).sum()
    }
}

pub fn is_chat(record: &Record) -> bool {
    record.tenant != AGENTS_TENANT
}

/// In prompt tokens, of which an output token counts as two.
fn work_of(record: &Record) -> f64 {
    record.served().map_or(0.0, |served| f64::from(record.prompt_tokens + 2 * served.output_tokens))
}

fn refused_chats(outcome: &Outcome) -> f64 {
    outcome.records.iter().filter(|record| is_chat(record) && !record.is_served()).count() as f64
}

fn percent_thrown_away(outcome: &Outcome) -> f64 {
    let background = || outcome.records.iter().filter(|record| !is_chat(record));
    100.0 * background().map(|record| record.discarded_work as f64).sum::<f64>()
        / background().map(work_of).sum::<f64>()
}

/// `figures` gives one for each of `targets`, on each seed.
fn on_each_seed<const N: usize>(
    name: &str,
    targets: [(&str, Bound); N],
    seeds: &[u64],
    figures: impl Fn(u64) -> [f64; N] + Sync,
) -> [Target; N] {
    let by_seed: Vec<_> = seeds.par_iter().map(|&seed| figures(seed)).collect();
    std::array::from_fn(|index| {
        let (what, bound) = targets[index];
        Target::new(format!("{name}: {what}"), bound, by_seed.iter().map(|figures| figures[index]).collect())
    })
}

fn chat_arrives(work: Work, gateways: usize, seeds: &[u64]) -> [Target; 4] {
    let targets = [
        ("points of chat in time that are lost", Bound::AtMost(1.0)),
        ("of its first 20 requests, those late", Bound::None),
        ("chats refused", Bound::AtMost(0.0)),
        ("% of the background thrown away", Bound::Under(5.0)),
    ];
    on_each_seed(&format!("{}, on {gateways}", work.name), targets, seeds, |seed| {
        let run = Run::new(work, 2, gateways, seed);
        let alone = run.without_background().with_late_chat(4.0, END);
        let beside = run.with_late_chat(4.0, END);
        let mut chats = Vec::from_iter(beside.records.iter().filter(|record| is_chat(record)));
        chats.sort_by_key(|record| record.at);
        let first_late = chats.iter().take(20).filter(|record| !record.is_in_time(beside.standard.goals)).count();
        let lost = 100.0 * (alone.in_time(is_chat) - beside.in_time(is_chat));
        [lost, first_late as f64, refused_chats(&beside), percent_thrown_away(&beside)]
    })
}

fn a_day(work: Work, seeds: &[u64]) -> [Target; 8] {
    const REPLICAS: usize = 4;
    let chat_alone = Scenario { requests: 8_000, ..Run::new(work, REPLICAS, 1, seeds[0]).scenario };
    let peak = chat_alone.capacity(30.0);
    let targets = [
        ("points of chat in time that are lost", Bound::AtMost(1.0)),
        ("chats refused", Bound::AtMost(0.0)),
        ("chats refused with chat alone", Bound::None),
        ("% of the background thrown away", Bound::Under(5.0)),
        ("tokens ÷ chat's alone", Bound::AtLeast(2.0)),
        ("million tokens a GPU-hour", Bound::None),
        ("$ a million", Bound::None),
        ("$ a million with chat alone", Bound::None),
    ];
    on_each_seed(&format!("A day of {}", work.name.to_lowercase()), targets, seeds, |seed| {
        let run = Run::new(work, REPLICAS, 1, seed);
        let alone = run.without_background().through_a_day(peak);
        let beside = run.through_a_day(peak);
        let millions = |outcome: &Outcome| {
            let served = outcome.records.iter().filter(|record| record.ended < DAY).filter_map(Record::served);
            let tokens: f64 = served.map(|served| f64::from(served.output_tokens)).sum();
            tokens / 1e6 / (REPLICAS as f64 * DAY.as_secs_f64() / 3_600.0)
        };
        [
            100.0 * (alone.in_time(is_chat) - beside.in_time(is_chat)),
            refused_chats(&beside),
            refused_chats(&alone),
            percent_thrown_away(&beside),
            millions(&beside) / millions(&alone),
            millions(&beside),
            HOURLY_COST / millions(&beside),
            HOURLY_COST / millions(&alone),
        ]
    })
}

pub fn measure(seeds: &[u64]) -> Vec<Target> {
    let mut targets = Vec::new();
    for work in WORKS {
        for gateways in [1, 2] {
            targets.extend(chat_arrives(work, gateways, seeds));
        }
        targets.extend(on_each_seed(work.name, [("alone ÷ unhindered", Bound::AtLeast(0.9))], seeds, |seed| {
            let run = Run::new(work, 2, 1, seed);
            [run.background_alone(BACKGROUND) / run.background_alone(UNHINDERED)]
        }));
    }
    for work in &WORKS[..2] {
        targets.extend(a_day(*work, seeds));
    }
    targets
}
