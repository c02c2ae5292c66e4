//! Gateways and engines in virtual time. The network takes none.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::Duration;

use ahash::AHashMap;
use loadgen::engine::{self, Engine, Token};
use loadgen::workload;
use scheduler::Time;
use scheduler::replica::Capacity;

use super::job::{Job, JobId};
use super::outcome::{Outcome, Record, Sample, Served};
use super::scenario::{Change, Scenario};

const SAMPLE_INTERVAL: Duration = Duration::from_secs(1);

/// One gateway. It sees its own requests and, at each scrape, the engines' published metrics.
pub trait Router {
    fn scrape_interval(&self) -> Option<Duration>;
    fn handle_arrival(&mut self, job: Job);
    fn handle_first_token(&mut self, job: JobId, now: Time);
    fn handle_end(&mut self, job: JobId, output_tokens: u64, now: Time);
    fn handle_scrape(&mut self, engines: &[Engine], now: Time);
    fn handle_health(&mut self, replica: usize, healthy: bool, now: Time);
    fn poll(&mut self, now: Time) -> Vec<Decision>;
    fn next_deadline(&self) -> Option<Time>;
    /// Whether every reservation has returned.
    fn holds_nothing(&self) -> bool;
}

pub struct Decision {
    pub job: JobId,
    /// `None` refuses the job.
    pub replica: Option<usize>,
}

pub fn capacity_of(config: &engine::Config) -> Capacity {
    Capacity { kv_tokens: config.kv_tokens as u64, block_size: config.block_size as u32 }
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    StepEnds { engine: usize },
    Scrape { router: usize },
    Health { healthy: bool },
    Sample,
}

/// A request that has arrived and not ended.
struct Open {
    router: usize,
    record: Record,
    work: engine::Request,
    first_token: Time,
}

pub struct World {
    engines: Vec<Engine>,
    routers: Vec<Box<dyn Router>>,
    events: BinaryHeap<Reverse<(Time, Event)>>,
    open: AHashMap<JobId, Open>,
    balancer: fastrand::Rng,
    warm_up_requests: usize,
    outcome: Outcome,
}

impl World {
    pub fn new(scenario: &Scenario) -> Self {
        let mut routers: Vec<_> = (0..scenario.gateways).map(|_| scenario.router()).collect();
        let mut events = vec![(Time::ZERO, Event::Sample)];
        for (router, interval) in routers.iter().filter_map(|router| router.scrape_interval()).enumerate() {
            events.push((interval * router as u32 / scenario.gateways as u32, Event::Scrape { router }));
        }
        match scenario.change {
            Some(Change::Leaves(at)) => events.push((at, Event::Health { healthy: false })),
            Some(Change::Joins(at)) => {
                let last = scenario.engines.len() - 1;
                routers.iter_mut().for_each(|router| router.handle_health(last, false, Time::ZERO));
                events.push((at, Event::Health { healthy: true }));
            }
            None => {}
        }
        Self {
            engines: scenario.engines.iter().cloned().map(Engine::new).collect(),
            routers,
            events: events.into_iter().map(Reverse).collect(),
            open: AHashMap::new(),
            balancer: fastrand::Rng::with_seed(scenario.seed ^ 0xba1a),
            warm_up_requests: scenario.warm_up_requests(),
            outcome: Outcome::new(scenario.requests - scenario.warm_up_requests()),
        }
    }

    /// Runs until every request has ended, or until `gives_up` says so.
    ///
    /// # Panics
    /// If a router still holds something at the end.
    pub fn run(mut self, arrivals: impl Iterator<Item = workload::Request>, gives_up: fn(&Outcome) -> bool) -> Outcome {
        let mut arrivals = arrivals.enumerate().peekable();
        while arrivals.peek().is_some() || !self.open.is_empty() {
            let Reverse((next_event, _)) = *self.events.peek().expect("samples never end");
            let deadlines = self.routers.iter().filter_map(|router| router.next_deadline());
            let now = deadlines.chain(arrivals.peek().map(|(_, request)| request.at)).fold(next_event, Time::min);
            if let Some((id, request)) = arrivals.next_if(|(_, request)| request.at == now) {
                self.arrive(id, &request);
            } else if next_event == now {
                let Reverse((_, event)) = self.events.pop().expect("it was just seen");
                match event {
                    Event::StepEnds { engine } => {
                        if !self.end_step(engine, now) {
                            continue;
                        }
                    }
                    Event::Scrape { router } => self.scrape(router, now),
                    Event::Health { healthy } => {
                        let last = self.engines.len() - 1;
                        self.routers.iter_mut().for_each(|router| router.handle_health(last, healthy, now));
                    }
                    Event::Sample if gives_up(&self.outcome) => return self.outcome,
                    Event::Sample => self.sample(arrivals.peek().map(|(id, _)| *id), now),
                }
            }
            self.dispatch(now);
        }
        assert!(self.routers.iter().all(|router| router.holds_nothing()), "a reservation did not return");
        self.outcome
    }

    fn arrive(&mut self, id: JobId, request: &workload::Request) {
        let (job, work) = Job::new(id, request);
        let router = self.balancer.usize(..self.routers.len());
        let record = Record { at: job.at, tenant: job.tenant, prompt_tokens: job.prompt().tokens, served: None };
        self.open.insert(id, Open { router, record, work, first_token: Time::ZERO });
        self.routers[router].handle_arrival(job);
    }

    fn dispatch(&mut self, now: Time) {
        for router in 0..self.routers.len() {
            for Decision { job, replica } in self.routers[router].poll(now) {
                let Some(engine) = replica else {
                    self.close(job, None);
                    continue;
                };
                self.engines[engine].submit(&self.open[&job].work).expect("the study's requests fit its engines");
                self.start_step(engine, now);
            }
        }
    }

    fn start_step(&mut self, engine: usize, now: Time) {
        if let Some(end) = self.engines[engine].start_step(now) {
            self.events.push(Reverse((end, Event::StepEnds { engine })));
        }
    }

    /// Returns whether a router heard of anything. The next step starts before it can react.
    fn end_step(&mut self, engine: usize, now: Time) -> bool {
        let tokens = self.engines[engine].finish_step().iter();
        let news: Vec<Token> = tokens.filter(|token| token.index == 0 || token.last).copied().collect();
        self.start_step(engine, now);
        for token in &news {
            let job = token.request as JobId;
            let open = self.open.get_mut(&job).expect("only open jobs run");
            if token.index == 0 {
                open.first_token = now;
                self.routers[open.router].handle_first_token(job, now);
            }
            if token.last {
                self.routers[open.router].handle_end(job, token.index as u64 + 1, now);
                let (ttft, tpot) =
                    (open.first_token - open.record.at, (now - open.first_token) / token.index.max(1) as u32);
                self.close(job, Some(Served { ttft, tpot, cached_tokens: token.cached_tokens as u32 }));
            }
        }
        !news.is_empty()
    }

    fn close(&mut self, job: JobId, served: Option<Served>) {
        let open = self.open.remove(&job).expect("a job ends once");
        if job >= self.warm_up_requests {
            self.outcome.push(Record { served, ..open.record });
        }
    }

    fn scrape(&mut self, router: usize, now: Time) {
        self.routers[router].handle_scrape(&self.engines, now);
        let next = self.routers[router].scrape_interval().map(|interval| (now + interval, Event::Scrape { router }));
        self.events.extend(next.map(Reverse));
    }

    /// Only between the warm-up and the last arrival.
    fn sample(&mut self, next_arrival: Option<JobId>, now: Time) {
        if next_arrival.is_some_and(|id| id >= self.warm_up_requests) {
            self.outcome.samples.push(Sample::of(&self.engines, now));
        }
        self.events.push(Reverse((now + SAMPLE_INTERVAL, Event::Sample)));
    }
}
