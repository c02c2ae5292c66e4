//! What one run consists of, and the search for the highest rate that it can carry.

use std::time::Duration;

use loadgen::engine::{self, Profile};
use loadgen::workload::{Arrivals, Mix, Request, Source, Workload};
use scheduler::request::Tier;

use super::gateway::Gateway;
use super::outcome::{GOALS, Outcome};
use super::rules::{Peer, Rule};
use super::world::{Router, World};

pub const TIER: Tier = Tier { priority: 0, ttft: Some(GOALS.ttft), tpot: Some(GOALS.tpot), max_queue: None };
/// The search for capacity stops when its bounds are this close.
const PRECISION: f64 = 1.015;
/// Less than this many requests a second counts as no capacity.
const LOWEST_RATE: f64 = 0.2;
/// Ends the search on a trace so short that any rate can be carried.
const HIGHEST_RATE: f64 = 10_000.0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Policy {
    Expediter,
    Peer(Rule),
}

impl Policy {
    pub fn all() -> impl Iterator<Item = Self> {
        Rule::ALL.into_iter().map(Self::Peer).chain([Self::Expediter])
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Expediter => "Expediter",
            Self::Peer(rule) => rule.name(),
        }
    }
}

/// What happens to the last replica. One that leaves finishes what it has.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Change {
    Leaves(Duration),
    Joins(Duration),
}

#[derive(Clone)]
pub struct Scenario {
    pub policy: Policy,
    pub source: Source,
    pub engines: Vec<engine::Config>,
    pub tier: Tier,
    /// Each gets a random share of the requests, and knows nothing of the others.
    pub gateways: usize,
    pub change: Option<Change>,
    /// The first fifth of them warm the caches, and are not measured.
    pub requests: usize,
    pub seed: u64,
}

/// Expediter and *Shared*, on eight replicas with the linear step time.
impl Default for Scenario {
    fn default() -> Self {
        Self {
            policy: Policy::Expediter,
            source: Source::Mix(Mix::shared()),
            engines: vec![engine::Config::new(Profile::Linear); 8],
            tier: TIER,
            gateways: 1,
            change: None,
            requests: 20_000,
            seed: 0,
        }
    }
}

impl Scenario {
    pub fn with_mix(self, mix: Mix) -> Self {
        Self { source: Source::Mix(mix), ..self }
    }

    pub fn with_fleet(self, profile: Profile, replicas: usize) -> Self {
        Self { engines: vec![engine::Config::new(profile); replicas], ..self }
    }

    pub fn warm_up_requests(&self) -> usize {
        self.requests / 5
    }

    /// Offers `rate` requests a second, and runs until the last has ended.
    pub fn run(&self, rate: f64) -> Outcome {
        World::new(self).run(self.arrivals(rate), |_| false)
    }

    /// The capacity under each seed. Each search starts from the last one's result.
    pub fn capacities(&self, seeds: &[u64], guess: f64) -> Vec<f64> {
        let search = |guess: &mut f64, &seed| {
            *guess = Self { seed, ..self.clone() }.capacity(guess.max(LOWEST_RATE));
            Some(*guess)
        };
        seeds.iter().scan(guess, search).collect()
    }

    /// The highest rate at which the targets hold.
    pub fn capacity(&self, guess: f64) -> f64 {
        let holds = |rate| World::new(self).run(self.arrivals(rate), Outcome::is_lost).meets_targets();
        let (mut low, mut high, mut stride) = (guess, guess, PRECISION.powf(3.9));
        if holds(guess) {
            high *= stride;
            while high < HIGHEST_RATE && holds(high) {
                stride *= stride;
                (low, high) = (high, high * stride);
            }
        } else {
            low /= stride;
            while !holds(low) {
                if low <= LOWEST_RATE {
                    return 0.0;
                }
                stride = (stride * stride).min(1.5);
                (low, high) = (low / stride, low);
            }
        }
        while high / low > PRECISION {
            let middle = (low * high).sqrt();
            if holds(middle) { low = middle } else { high = middle }
        }
        low
    }

    pub fn router(&self) -> Box<dyn Router> {
        match self.policy {
            Policy::Expediter => Box::new(Gateway::new(self.tier, &self.engines)),
            Policy::Peer(rule) => Box::new(Peer::new(rule, &self.engines)),
        }
    }

    /// The first half of the warm-up comes at half the rate: cold caches would bring down a rule
    /// without admission at rates that it can carry.
    fn arrivals(&self, rate: f64) -> impl Iterator<Item = Request> + use<> {
        let slow = Duration::from_secs_f64(self.warm_up_requests() as f64 / 2.0 / rate);
        let workload = Workload::new(self.source.clone(), Arrivals::Poisson(rate), self.seed);
        workload
            .requests()
            .take(self.requests)
            .map(move |request| Request { at: request.at + request.at.min(slow), ..request })
    }
}
