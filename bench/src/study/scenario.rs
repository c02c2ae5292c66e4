//! What one run consists of, and the search for the highest rate that it can carry.

use std::time::Duration;

use loadgen::engine::{self, Profile, Server, Surprise};
use loadgen::load::Goals;
use loadgen::workload::{Agents, Arrivals, Mix, Request, Source, Workload};
use scheduler::Time;
use scheduler::request::Tier;

use super::crowd::Crowd;
use super::gate::SimpleGate;
use super::gateway::{Gateway, Roles};
use super::job::Limits;
use super::network::Link;
use super::outcome::{Outcome, Standard};
use super::router::Router;
use super::rules::{Peer, Rule};
use super::world::{Change, Clients, Setting, World};

pub const TIER: Tier = tier_for(Goals::DEFAULT);
/// The search for capacity stops when its bounds are this close.
const PRECISION: f64 = 1.015;
/// Less than this many requests a second counts as no capacity.
const LOWEST_RATE: f64 = 0.2;
/// Ends the search on a trace so short that any rate can be carried.
const HIGHEST_RATE: f64 = 10_000.0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Policy {
    Expediter,
    /// Our router with no tier, behind a fixed cap on the requests in flight.
    Capped(usize),
    Peer(Rule),
    /// The [simple gate](super::gate) on whole sessions.
    Gate,
}

impl Policy {
    pub fn all() -> impl Iterator<Item = Self> {
        Rule::ALL.into_iter().map(Self::Peer).chain([Self::Expediter])
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Expediter => "Expediter",
            Self::Capped(_) => "Fixed cap",
            Self::Peer(rule) => rule.name(),
            Self::Gate => "Simple gate",
        }
    }
}

/// The requests at the start of a run, which are not measured.
#[derive(Clone, Copy)]
pub enum WarmUp {
    /// A fifth of the run. Its first half comes at half the rate, since cold caches would bring down a
    /// rule without admission at rates that it can carry.
    Gentle,
    Steady(usize),
    /// These come at a quarter of the rate, so the load rises when measuring starts.
    BeforeRise(usize),
}

#[derive(Clone)]
pub struct Scenario {
    pub policy: Policy,
    pub source: Source,
    pub engines: Vec<engine::Config>,
    pub roles: Roles,
    pub tier: Tier,
    /// For the first tenants, in place of that.
    pub tenant_tiers: Vec<Tier>,
    /// Whatever the other clients do.
    pub unstreamed_tenant: Option<u32>,
    pub gateways: usize,
    /// Between the gateways. Without one, they know nothing of each other.
    pub link: Option<Link>,
    /// As in [`Setting`].
    pub pins_tenants: bool,
    pub changes: Vec<(Time, Change)>,
    pub surprise: Option<Surprise>,
    pub limits: Limits,
    pub reports_cached_tokens: bool,
    pub clients: Clients,
    pub standard: Standard,
    /// The warm-up included.
    pub requests: usize,
    pub warm_up: WarmUp,
    pub seed: u64,
}

/// Expediter and *Shared*, on eight replicas with the linear step time.
impl Default for Scenario {
    fn default() -> Self {
        Self {
            policy: Policy::Expediter,
            source: Source::Mix(Mix::shared()),
            engines: vec![engine::Config::new(Profile::Linear); 8],
            roles: Roles::default(),
            tier: TIER,
            tenant_tiers: Vec::new(),
            unstreamed_tenant: None,
            gateways: 1,
            link: Some(Link::USUAL),
            pins_tenants: false,
            changes: Vec::new(),
            surprise: None,
            limits: Limits::Mixed,
            reports_cached_tokens: false,
            clients: Clients::PATIENT,
            standard: Standard { goals: Goals::DEFAULT, times_large_prompts: false },
            warm_up: WarmUp::Gentle,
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

    /// Also makes them the tier's targets.
    pub fn with_goals(self, goals: Goals) -> Self {
        Self { tier: tier_for(goals), standard: Standard { goals, ..self.standard }, ..self }
    }

    /// *Shared*, with as many system prompts for each replica as eight have.
    pub fn shared_on(profile: Profile, replicas: usize) -> Self {
        let mix = Mix { system_prompts: 75 * replicas as u32, ..Mix::shared() };
        Self::default().with_fleet(profile, replicas).with_mix(mix)
    }

    /// Offers `rate` requests a second, and runs until the last has ended.
    pub fn run(&self, rate: f64) -> Outcome {
        self.world().run(self.arrivals(rate), |_| false)
    }

    /// Runs these requests beside agents, until `end`. Every request is recorded.
    pub fn run_with_agents(&self, agents: &Agents, arrivals: impl Iterator<Item = Request>, end: Time) -> Outcome {
        let mut world = Self { warm_up: WarmUp::Steady(0), ..self.clone() }.world();
        world.crowd = Crowd::new(agents, end);
        world.run(arrivals.take_while(|request| request.at < end), |_| false)
    }

    /// The capacity under each seed. Each search starts from the last one's result.
    pub fn capacities(&self, seeds: &[u64], guess: f64) -> Vec<f64> {
        let search = |guess: &mut f64, &seed| {
            *guess = Self { seed, ..self.clone() }.capacity(guess.max(LOWEST_RATE));
            Some(*guess)
        };
        seeds.iter().scan(guess, search).collect()
    }

    pub fn holds(&self, rate: f64) -> bool {
        self.world().run(self.arrivals(rate), Outcome::is_lost).meets_targets()
    }

    /// With `replicas` like its first.
    pub fn resized(&self, replicas: usize) -> Self {
        Self { engines: vec![self.engines[0].clone(); replicas], ..self.clone() }
    }

    /// The highest rate at which the targets hold.
    pub fn capacity(&self, guess: f64) -> f64 {
        let holds = |rate| self.holds(rate);
        let mut low = guess;
        let mut high = guess;
        let mut stride = PRECISION.powf(3.9);
        if holds(guess) {
            high *= stride;
            while high < HIGHEST_RATE && holds(high) {
                stride *= stride;
                low = high;
                high *= stride;
            }
        } else {
            low /= stride;
            while !holds(low) {
                if low <= LOWEST_RATE {
                    return 0.0;
                }
                stride = (stride * stride).min(1.5);
                high = low;
                low /= stride;
            }
        }
        while high / low > PRECISION {
            let middle = (low * high).sqrt();
            if holds(middle) { low = middle } else { high = middle }
        }
        low
    }

    fn world(&self) -> World {
        let server = |(index, config): (u64, &engine::Config)| {
            Server::new(engine::Config { surprise: self.surprise, seed: self.seed << 16 | index, ..config.clone() })
        };
        let warm_up = match self.warm_up {
            WarmUp::Gentle => self.requests / 5,
            WarmUp::Steady(requests) | WarmUp::BeforeRise(requests) => requests,
        };
        let setting = Setting {
            servers: (0..).zip(&self.engines).map(server).collect(),
            routers: (0..self.gateways).map(|_| self.router()).collect(),
            link: self.link,
            pins_tenants: self.pins_tenants,
            changes: self.changes.clone(),
            limits: self.limits,
            reports_cached_tokens: self.reports_cached_tokens,
            clients: self.clients,
            warm_up,
            seed: self.seed,
        };
        World::new(setting, Outcome::new(self.requests - warm_up, self.standard))
    }

    fn router(&self) -> Box<dyn Router> {
        let gateway = |tier, cap| Gateway::new(tier, cap, &self.engines, self.roles, self.clients.are_streamed);
        match self.policy {
            Policy::Expediter => {
                let mut gateway = gateway(self.tier, usize::MAX);
                gateway.tenant_tiers.clone_from(&self.tenant_tiers);
                gateway.unstreamed_tenant = self.unstreamed_tenant;
                Box::new(gateway)
            }
            Policy::Capped(cap) => Box::new(gateway(Tier::default(), cap)),
            Policy::Peer(rule) => Box::new(Peer::new(rule, &self.engines)),
            Policy::Gate => Box::new(SimpleGate::new(&self.engines)),
        }
    }

    fn arrivals(&self, rate: f64) -> impl Iterator<Item = Request> + use<> {
        let (slow_requests, stretch) = match self.warm_up {
            WarmUp::Gentle => (self.requests / 10, 1),
            WarmUp::Steady(_) => (0, 0),
            WarmUp::BeforeRise(requests) => (requests, 3),
        };
        let slow = Duration::from_secs_f64(slow_requests as f64 / rate);
        let requests = Workload::new(self.source.clone(), Arrivals::Poisson(rate), self.seed).requests();
        requests.take(self.requests).map(move |it| Request { at: it.at + stretch * it.at.min(slow), ..it })
    }
}

const fn tier_for(goals: Goals) -> Tier {
    Tier { priority: 0, ttft: Some(goals.ttft), tpot: Some(goals.tpot), max_queue: None, yields_to: None }
}
