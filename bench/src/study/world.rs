//! Clients, gateways and replicas in virtual time. Only bulletins take any to travel.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap};
use std::time::Duration;

use loadgen::engine::{self, KvEvent, Leg, Server, Sickness, Token};
use loadgen::workload;
use scheduler::Time;
use scheduler::gossip::SenderId;
use scheduler::kv_events::{self, Parent};
use scheduler::retry::Fault;

use super::crowd::{Crowd, Sender};
use super::job::{self, Job, JobId, Limits};
use super::network::{Link, Network};
use super::outcome::{Fate, Outcome, Record, Sample, Served};
use super::router::{Decision, End, Router};

const SAMPLE_INTERVAL: Duration = Duration::from_secs(1);
/// The longest pause of OpenAI's SDKs between two tries.
const RETRY_PAUSE: Duration = Duration::from_secs(8);

#[derive(Clone, Copy)]
pub struct Clients {
    pub are_streamed: bool,
    /// They leave once they have heard nothing for this long beyond their TTFT goal.
    pub patience: Option<Duration>,
    /// They leave when the whole answer has not come in this time.
    pub timeout: Option<Duration>,
    /// They send again whatever was not served.
    pub retry: bool,
}

impl Clients {
    pub const PATIENT: Self = Self { are_streamed: true, patience: None, timeout: None, retry: false };
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Change {
    /// Of the last replica. One that leaves finishes what it has.
    Health(bool),
    /// Of the replicas from this one on.
    Sickness(usize, Option<Sickness>),
    /// The last gateway starts, and is down until then.
    GatewayJoins,
    /// The last gateway dies, with the requests that it has.
    GatewayDies,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    StepEnds { server: usize },
    WorkArrives { server: usize },
    Scrape { router: usize },
    Change { index: usize },
    Sample,
    Timeout { job: JobId },
    Retry { job: JobId },
}

/// A request that has arrived and not ended.
struct Open {
    router: usize,
    request: workload::Request,
    agent: Option<Sender>,
    /// When its first token was forecast, if a replica then swallowed it.
    swallowed_due: Option<Time>,
    record: Record,
    work: engine::Request,
    server: Option<usize>,
    /// The replica that holds its prefill.
    lessor: Option<usize>,
    /// Of its present attempt.
    tokens: u64,
    first_token: Time,
    heard_at: Time,
}

pub struct Setting {
    pub servers: Vec<Server>,
    pub routers: Vec<Box<dyn Router>>,
    pub link: Option<Link>,
    /// Whether each tenant stays with one gateway. Otherwise requests are spread at random.
    pub pins_tenants: bool,
    pub changes: Vec<(Time, Change)>,
    pub limits: Limits,
    pub reports_cached_tokens: bool,
    pub clients: Clients,
    /// The requests that are not measured.
    pub warm_up: usize,
    pub seed: u64,
}

pub struct World {
    setting: Setting,
    pub crowd: Crowd,
    events: BinaryHeap<Reverse<(Time, Event)>>,
    /// By id, which is quicker than a map for something that every token looks up.
    jobs: Vec<Option<Box<Open>>>,
    open: BTreeSet<JobId>,
    /// Those that will be sent again.
    unserved: BTreeMap<JobId, workload::Request>,
    /// For each server: whether a step is in flight, and when it is to be woken.
    stepping: Vec<(bool, Option<Time>)>,
    balancer: fastrand::Rng,
    /// The first so many routers are up.
    live_routers: usize,
    network: Option<Network>,
    outcome: Outcome,
}

impl World {
    pub fn new(setting: Setting, outcome: Outcome) -> Self {
        let mut events = vec![(Time::ZERO, Event::Sample)];
        let intervals = setting.routers.iter().filter_map(|router| router.scrape_interval());
        for (router, interval) in intervals.enumerate() {
            events.push((interval * router as u32 / setting.routers.len() as u32, Event::Scrape { router }));
        }
        let routers = setting.routers.len();
        let has_late_router = setting.changes.iter().any(|(_, change)| *change == Change::GatewayJoins);
        events.extend(setting.changes.iter().enumerate().map(|(index, (at, _))| (*at, Event::Change { index })));
        events.extend((0..setting.servers.len()).map(|server| (Time::ZERO, Event::WorkArrives { server })));
        let link = if routers > 1 { setting.link } else { None };
        let mut world = Self {
            events: events.into_iter().map(Reverse).collect(),
            jobs: Vec::new(),
            open: BTreeSet::new(),
            unserved: BTreeMap::new(),
            stepping: vec![(false, None); setting.servers.len()],
            balancer: fastrand::Rng::with_seed(setting.seed ^ 0xba1a),
            live_routers: 0,
            network: link.map(|link| Network::new(link, routers, setting.seed)),
            setting,
            crowd: Crowd::default(),
            outcome,
        };
        while world.live_routers < routers - usize::from(has_late_router) {
            world.start_last_router(Time::ZERO);
        }
        world
    }

    /// Runs until every request has ended, or until `gives_up` says so.
    ///
    /// # Panics
    /// If a router still holds something at the end.
    pub fn run(mut self, arrivals: impl Iterator<Item = workload::Request>, gives_up: fn(&Outcome) -> bool) -> Outcome {
        let mut arrivals = arrivals.peekable();
        while arrivals.peek().is_some() || self.has_work() {
            let Reverse((next_event, _)) = *self.events.peek().expect("samples never end");
            let deadlines = self.setting.routers.iter().filter_map(|router| router.next_deadline());
            let deadlines = deadlines.chain(self.network.as_ref().and_then(Network::next_deadline));
            let deadlines = deadlines.chain(self.crowd.next_due());
            let now = deadlines.chain(arrivals.peek().map(|request| request.at)).fold(next_event, Time::min);
            if let Some(request) = arrivals.next_if(|request| request.at == now) {
                self.arrive(request, None);
            } else if let Some((request, sender)) = self.crowd.take_due(now) {
                self.arrive(request, Some(sender));
            } else if next_event == now {
                match self.events.pop().expect("it was just seen").0.1 {
                    Event::StepEnds { server } => self.end_step(server, now),
                    Event::WorkArrives { server } => self.start_step(server, now),
                    Event::Scrape { router } => self.scrape(router, now),
                    Event::Change { index } => self.change(self.setting.changes[index].1, now),
                    Event::Sample if gives_up(&self.outcome) => return self.outcome,
                    Event::Sample => self.sample(arrivals.peek().is_some() || self.crowd.is_active(now), now),
                    Event::Timeout { job } if self.open.contains(&job) => self.give_up(job, now),
                    Event::Timeout { .. } => {}
                    Event::Retry { job } => {
                        let request = self.unserved.remove(&job).expect("it was kept");
                        self.arrive(workload::Request { at: now, ..request }, None);
                    }
                }
            }
            while self.dispatch(now) {}
            if let Some(network) = &mut self.network {
                network.carry(&mut self.setting.routers, now);
                while self.dispatch(now) {}
            }
        }
        assert!(self.setting.routers.iter().all(|router| router.holds_nothing()), "a reservation did not return");
        self.outcome
    }

    fn has_work(&self) -> bool {
        !self.open.is_empty() || !self.unserved.is_empty() || self.crowd.next_due().is_some()
    }

    fn job(&mut self, job: JobId) -> &mut Open {
        self.jobs[job].as_mut().expect("the job is open")
    }

    fn arrive(&mut self, request: workload::Request, agent: Option<Sender>) {
        let (mut job, work) = Job::new(self.jobs.len(), &request, self.setting.limits);
        job.session = agent.map(|agent| agent.session);
        if self.setting.servers[0].engine().config().kv_events {
            job.hash_token_ids(&work);
        }
        let at_random = self.balancer.usize(..self.live_routers);
        let router = if self.setting.pins_tenants { job.tenant as usize % self.live_routers } else { at_random };
        let at = job.at;
        let prompt_tokens = job.prompt().tokens;
        let record = Record {
            at: agent.map_or(at, |agent| agent.first_try),
            ended: at,
            tenant: job.tenant,
            prompt_tokens,
            first_replica: None,
            is_split: false,
            was_restarted: false,
            discarded_work: 0,
            swallowed_for: None,
            fate: Fate::Refused,
        };
        if let Some(timeout) = self.setting.clients.timeout {
            self.events.push(Reverse((at + timeout, Event::Timeout { job: job.id })));
        }
        self.open.insert(job.id);
        self.jobs.push(Some(Box::new(Open {
            router,
            request,
            agent,
            swallowed_due: None,
            record,
            work,
            server: None,
            lessor: None,
            tokens: 0,
            first_token: at,
            heard_at: at,
        })));
        self.setting.routers[router].handle_arrival(job);
    }

    /// Says whether a router has more to decide.
    fn dispatch(&mut self, now: Time) -> bool {
        let mut has_failure = false;
        for router in 0..self.setting.routers.len() {
            for (job, decision) in self.setting.routers[router].poll(now) {
                match decision {
                    Decision::Withdraw => {
                        let open = self.job(job);
                        if open.server.is_some() {
                            open.record.was_restarted = true;
                            open.record.discarded_work += u64::from(open.record.prompt_tokens) + 2 * open.tokens;
                            open.tokens = 0;
                        }
                        self.leave_server(job);
                    }
                    Decision::Refuse => self.close(job, Fate::Refused, now),
                    Decision::Fail => self.close(job, Fate::Failed, now),
                    Decision::Send(server, leg) => {
                        self.job(job).work.leg = leg;
                        has_failure |= !self.send(job, server, now);
                    }
                }
            }
        }
        has_failure
    }

    /// Gives `false` if the attempt fails at once.
    fn send(&mut self, job: JobId, server: usize, now: Time) -> bool {
        let open = self.job(job);
        open.record.first_replica.get_or_insert(server);
        let router = open.router;
        let mut work = open.work.clone();
        if work.leg == Leg::Prefill {
            work.output_tokens = 1;
        }
        let sickness = self.setting.servers[server].sickness;
        if Sickness::swallows(sickness, &mut self.balancer) {
            let forecast = self.setting.routers[router].ttft_forecast(job);
            self.job(job).swallowed_due.get_or_insert(now + forecast);
            return true;
        }
        let fault = match sickness {
            Some(Sickness::Errors | Sickness::Nonsense) => Fault::Broke,
            Some(Sickness::Declines) => Fault::Declined,
            _ => {
                self.job(job).server = Some(server);
                self.setting.servers[server].submit(work, now).expect("the study's requests fit its engines");
                self.start_step(server, now);
                return true;
            }
        };
        self.setting.routers[router].handle_end(job, End::Failed(fault), now);
        false
    }

    fn leave_server(&mut self, job: JobId) {
        if let Some(server) = self.job(job).server.take() {
            self.setting.servers[server].abort(job as u64);
            self.end_lease(job);
        }
    }

    fn end_lease(&mut self, job: JobId) {
        if let Some(server) = self.job(job).lessor.take() {
            self.setting.servers[server].end_lease(job as u64);
        }
    }

    fn start_step(&mut self, index: usize, now: Time) {
        let server = &mut self.setting.servers[index];
        let (is_stepping, wake_at) = &mut self.stepping[index];
        if *is_stepping {
            return;
        }
        if let Some(end) = server.start_step(now) {
            *is_stepping = true;
            self.events.push(Reverse((end, Event::StepEnds { server: index })));
        } else if let Some(at) = server.next_arrival().filter(|&at| wake_at.replace(at) != Some(at)) {
            self.events.push(Reverse((at, Event::WorkArrives { server: index })));
        }
    }

    /// The next step starts before a router can react.
    fn end_step(&mut self, server: usize, now: Time) {
        self.publish_kv_events(server);
        let tokens = Vec::from_iter(self.setting.servers[server].finish_step());
        self.stepping[server].0 = false;
        self.start_step(server, now);
        let sickness = self.setting.servers[server].sickness;
        for token in tokens {
            let job = token.request as JobId;
            match sickness {
                Some(Sickness::Stalls) if token.index > 0 => self.leave_server(job),
                Some(Sickness::Breaks | Sickness::Aborts) if token.index > 0 => {
                    let router = self.job(job).router;
                    self.setting.routers[router].handle_end(job, End::Failed(Fault::Broke), now);
                }
                _ => self.deliver(job, token, now),
            }
        }
    }

    fn publish_kv_events(&mut self, server: usize) {
        let medium = || "CPU".to_owned();
        let numbers = |hashes: Vec<engine::BlockHash>| hashes.into_iter().map(u64::from).collect();
        let mut events = Vec::new();
        for event in self.setting.servers[server].drain_kv_events() {
            events.push(match event {
                KvEvent::Stored { request, first_block, parent, hashes } => {
                    let Some(open) = &self.jobs[request as JobId] else { continue };
                    let token_ids = job::token_ids(&open.work.block_contents[first_block..][..hashes.len()]);
                    let parent = parent.map_or(Parent::Root(0), |hash| Parent::Block(hash.into()));
                    kv_events::Event::Stored { hashes: numbers(hashes), parent, token_ids }
                }
                KvEvent::Removed(hash) => kv_events::Event::Removed(vec![hash.into()]),
                KvEvent::Offloaded(hashes) => {
                    kv_events::Event::Offloaded { medium: medium(), hashes: numbers(hashes), block_size: 0 }
                }
                KvEvent::Dropped(hashes) => kv_events::Event::Dropped { medium: medium(), hashes: numbers(hashes) },
            });
        }
        if !events.is_empty() {
            for router in &mut self.setting.routers {
                router.handle_kv_events(server, &events);
            }
        }
    }

    fn deliver(&mut self, job: JobId, token: Token, now: Time) {
        let open = self.job(job);
        if open.work.leg == Leg::Prefill {
            let router = open.router;
            open.lessor = open.server.take();
            open.record.is_split = true;
            return self.setting.routers[router].handle_end(job, End::Prefilled, now);
        }
        open.heard_at = now;
        open.tokens += 1;
        if token.index == 0 {
            open.first_token = now;
            self.end_lease(job);
        }
        let open = self.job(job);
        let router = open.router;
        let at = open.record.at;
        let first_token = open.first_token;
        let tokens = token.index as u64 + 1;
        self.setting.routers[router].handle_token(job, tokens, now);
        if token.last {
            let cached_tokens = self.setting.reports_cached_tokens.then_some(token.cached_tokens as u64);
            self.setting.routers[router].handle_end(job, End::Completed { output_tokens: tokens, cached_tokens }, now);
            let ttft = first_token - at;
            let tpot = (now - first_token) / token.index.max(1) as u32;
            let served = Served { ttft, tpot, cached_tokens: token.cached_tokens as u32, output_tokens: tokens as u32 };
            self.close(job, Fate::Served(served), now);
        }
    }

    fn close(&mut self, job: JobId, fate: Fate, now: Time) {
        self.open.remove(&job);
        let open = self.jobs[job].take().expect("a job ends once");
        let is_served = matches!(fate, Fate::Served(_));
        let waited_until = if is_served { open.first_token } else { now };
        let swallowed_for = open.swallowed_due.map(|due| waited_until.saturating_sub(due));
        let is_over = open.agent.is_none_or(|agent| self.crowd.handle_end(agent, is_served, now));
        if is_over && job >= self.setting.warm_up {
            self.outcome.push(Record { fate, ended: now, swallowed_for, ..open.record });
        }
        if self.setting.clients.retry && !is_served {
            self.unserved.insert(job, open.request);
            self.events.push(Reverse((now + RETRY_PAUSE, Event::Retry { job })));
        }
    }

    fn give_up(&mut self, job: JobId, now: Time) {
        self.leave_server(job);
        let router = self.job(job).router;
        self.setting.routers[router].handle_end(job, End::Left, now);
        self.close(job, Fate::Failed, now);
    }

    fn scrape(&mut self, index: usize, now: Time) {
        let router = &mut self.setting.routers[index];
        if index < self.live_routers {
            router.handle_scrape(&self.setting.servers, now);
        }
        if let Some(interval) = router.scrape_interval() {
            self.events.push(Reverse((now + interval, Event::Scrape { router: index })));
        }
    }

    fn start_last_router(&mut self, now: Time) {
        if self.network.is_some() {
            self.setting.routers[self.live_routers].start_gossip(SenderId(self.live_routers as u64), now);
        }
        self.live_routers += 1;
    }

    fn kill_last_router(&mut self, now: Time) {
        self.live_routers -= 1;
        self.setting.routers[self.live_routers].stop_gossip();
        for job in Vec::from_iter(self.open.iter().copied()) {
            if self.job(job).router == self.live_routers {
                self.give_up(job, now);
            }
        }
    }

    fn change(&mut self, change: Change, now: Time) {
        let last = self.setting.servers.len() - 1;
        let (first, sickness) = match change {
            Change::Health(healthy) => {
                for router in &mut self.setting.routers {
                    router.handle_health(last, healthy, now);
                }
                return;
            }
            Change::Sickness(first, sickness) => (first, sickness),
            Change::GatewayJoins => return self.start_last_router(now),
            Change::GatewayDies => return self.kill_last_router(now),
        };
        for server in first..=last {
            self.setting.servers[server].sickness = sickness;
            self.start_step(server, now);
        }
    }

    fn sample(&mut self, has_arrivals: bool, now: Time) {
        if has_arrivals && self.jobs.len() >= self.setting.warm_up {
            self.outcome.samples.push(Sample::of(&self.setting.servers, self.setting.routers[0].needs(), now));
        }
        self.events.push(Reverse((now + SAMPLE_INTERVAL, Event::Sample)));
        let Some(patience) = self.setting.clients.patience else { return };
        // Up to a sample early, and never late.
        let gives_up = |job: &&JobId| {
            let Open { record, heard_at, .. } = **self.jobs[**job].as_ref().expect("the job is open");
            heard_at + patience + self.outcome.standard.goals.ttft_for(record.prompt_tokens) <= now + SAMPLE_INTERVAL
        };
        for job in Vec::from_iter(self.open.iter().filter(gives_up).copied()) {
            self.give_up(job, now);
        }
    }
}
