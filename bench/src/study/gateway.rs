//! Expediter's router, admission, queue and review, wired as the shards and the poller wire them.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use loadgen::engine::{self, Leg, Server, Sickness};
use scheduler::Scheduler;
use scheduler::Time;
use scheduler::adapters::AdapterId;
use scheduler::attempt::{Attempt, Booking, Lease, Silence, Usage};
use scheduler::candidate::Candidate;
use scheduler::engine::{Engine, Role};
use scheduler::gossip::{Bulletin, Gossip, SenderId};
use scheduler::kv_events::{Event, Mirror};
use scheduler::ledger::Load;
use scheduler::patience::ClientId;
use scheduler::queue::{Queue, TicketId};
use scheduler::request::{Request, Splitting, TenantId, Tier};
use scheduler::retry::{Failures, Fault, RetryCredit, RetryPolicy};
use scheduler::review::{self, Review};
use scheduler::router::{self, Admission, Grant};
use scheduler::scrape::Scrape;
use scheduler::sizing::Need;

use super::job::{Job, JobId};
use super::router::{Decision, End, Router, capacity_of};

/// The gateway's defaults.
const SCRAPE_INTERVAL: Duration = Duration::from_millis(500);
const SILENCE_TIMEOUT: Duration = Duration::from_secs(120);
const MAX_TICKETS: usize = 10_000;
/// All requests come from one program.
const CLIENT: ClientId = ClientId(0);

/// Which replicas only prefill, and which requests they get.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Roles {
    /// So many of the first replicas.
    pub prefillers: usize,
    /// Splits every request of which each other replica lacks this many tokens, as other routers do. Without it, ours decides.
    pub threshold: Option<u32>,
}

pub struct Gateway {
    threshold: Option<u32>,
    tier: Tier,
    /// For the first tenants, in place of that.
    pub tenant_tiers: Vec<Tier>,
    pub unstreamed_tenant: Option<u32>,
    is_streamed: bool,
    /// Requests beyond this many are refused, as by a tenant's `max_in_flight`.
    cap: usize,
    pool: Arc<Scheduler>,
    candidates: Vec<Candidate>,
    /// For each candidate, with the number of its last batch.
    mirrors: Vec<(Mirror, u64)>,
    queue: Queue<JobId>,
    is_woken: Arc<AtomicBool>,
    review: Review,
    gossip: Option<Gossip>,
    next_review: Time,
    retry_credit: RetryCredit,
    /// By id, which is quicker than a map for something that every token looks up.
    jobs: Vec<Option<Box<Open>>>,
    open: BTreeSet<JobId>,
    decisions: Vec<(JobId, Decision)>,
}

struct Open {
    request: Request,
    arrived: Time,
    adapter: Option<AdapterId>,
    failures: Failures,
    has_output: bool,
    ttft_forecast: Duration,
    ticket: Option<TicketId>,
    attempt: Option<Attempt>,
    second_leg: Option<Booking>,
    lease: Option<Lease>,
}

impl Gateway {
    pub fn new(tier: Tier, cap: usize, engines: &[engine::Config], roles: Roles, is_streamed: bool) -> Self {
        let is_woken = Arc::new(AtomicBool::new(false));
        let flag = Arc::clone(&is_woken);
        let pool = Scheduler::new(move || flag.store(true, Relaxed));
        let candidate = |(index, config): (usize, &engine::Config)| Candidate {
            role: if index < roles.prefillers { Role::Prefill } else { Role::Decode },
            adapter_slots: Some(config.max_loras as u32),
            ..Candidate::new(Engine::new(format!("replica-{index}")), Some(capacity_of(config)))
        };
        Self {
            threshold: roles.threshold,
            tier,
            tenant_tiers: Vec::new(),
            unstreamed_tenant: None,
            is_streamed,
            cap,
            candidates: engines.iter().enumerate().map(candidate).collect(),
            mirrors: engines.iter().map(|_| Default::default()).collect(),
            queue: Queue::new(Arc::clone(&pool), MAX_TICKETS),
            pool,
            is_woken,
            review: Review::default(),
            gossip: None,
            next_review: Time::ZERO,
            retry_credit: RetryCredit::default(),
            jobs: Vec::new(),
            open: BTreeSet::new(),
            decisions: Vec::new(),
        }
    }

    fn job(&mut self, job: JobId) -> &mut Open {
        self.jobs[job].as_mut().expect("the job is open")
    }

    fn close(&mut self, job: JobId) -> Box<Open> {
        self.open.remove(&job);
        self.jobs[job].take().expect("a job ends once")
    }

    fn admit(&mut self, job: JobId, now: Time) {
        let request = self.job(job).request.clone();
        match router::admit(&self.pool, &self.candidates, &request, now) {
            Admission::Granted(grant) => self.settle(job, Some(grant)),
            Admission::Refused(_) => self.settle(job, None),
            Admission::Wait => self.job(job).ticket = Some(self.queue.handle_ticket(request, job, now)),
        }
    }

    fn settle(&mut self, job: JobId, grant: Option<Grant>) {
        let Some(Grant { attempt, grounds, second_leg, must_load_adapter, .. }) = grant else {
            let is_retry = self.close(job).request.is_retry;
            return self.decisions.push((job, if is_retry { Decision::Fail } else { Decision::Refuse }));
        };
        let leg = if second_leg.is_some() { Leg::Prefill } else { Leg::Whole };
        let index = self.send(job, attempt, leg);
        let open = self.job(job);
        open.second_leg = second_leg.map(|leg| leg.0);
        open.ticket = None;
        open.ttft_forecast = Duration::from_secs_f32(grounds.ttft);
        // The engine model charges for the load when the adapter takes a slot.
        if must_load_adapter && let Some(adapter) = open.adapter {
            self.candidates[index].adapters.push(adapter);
        }
    }

    fn send(&mut self, job: JobId, attempt: Attempt, leg: Leg) -> usize {
        let is_chosen = |candidate: &Candidate| candidate.engine.id == attempt.engine().id;
        let index = self.candidates.iter().position(is_chosen).expect("grants are for candidates");
        self.job(job).attempt = Some(attempt);
        self.decisions.push((job, Decision::Send(index, leg)));
        index
    }

    fn splitting(&self, job: &Job) -> Splitting {
        if job.adapter.is_some() {
            return Splitting::Never;
        }
        let Some(threshold) = self.threshold else { return Splitting::WhereItPays };
        let decoders = self.candidates.iter().filter(|candidate| candidate.role == Role::Decode);
        let cached = decoders.map(|candidate| candidate.prefixes.cached_tokens(job.prompt())).max().unwrap_or(0);
        if job.prompt().tokens - cached >= threshold { Splitting::Always } else { Splitting::Never }
    }

    fn retry(&mut self, job: JobId, fault: Fault, stays: bool, now: Time) {
        let open = self.jobs[job].as_mut().expect("the job is open");
        let attempt = open.attempt.take().expect("only an attempt fails");
        if stays {
            open.request.start_again(SILENCE_TIMEOUT, now);
        } else {
            open.request.retry(attempt.engine().id, SILENCE_TIMEOUT, now);
        }
        attempt.fail(fault, now);
        self.decisions.push((job, Decision::Withdraw));
        let was_split = open.second_leg.is_some() || open.lease.is_some();
        open.second_leg = None;
        open.lease = None;
        let tenant = open.request.tenant;
        let spend = || self.retry_credit.spend(tenant, RetryPolicy::default(), now);
        if !open.has_output && (was_split || open.failures.may_retry(fault, spend)) {
            return self.admit(job, now);
        }
        self.settle(job, None);
    }

    fn check_room(&mut self, job: JobId, now: Time) {
        let open = self.job(job);
        let can_stop = !open.has_output && open.second_leg.is_none() && open.lease.is_none();
        if can_stop && let Some(attempt) = open.attempt.take_if(|attempt| attempt.check_room(now).is_some()) {
            open.request.note_stop(attempt.age(now));
            drop(attempt);
            self.decisions.push((job, Decision::Withdraw));
            self.admit(job, now);
        }
    }

    fn look_at_silence(&mut self, job: JobId, now: Time) {
        let open = self.jobs[job].as_mut().expect("the job is open");
        let Some(attempt) = open.attempt.as_mut().filter(|it| it.next_look(SILENCE_TIMEOUT) <= now) else { return };
        let silence = attempt.handle_silence(SILENCE_TIMEOUT, false, now);
        match silence {
            Silence::TimedOut(_) => self.retry(job, Fault::Broke, false, now),
            Silence::Lost | Silence::Stalled if !open.has_output && open.failures.has_attempts_left() => {
                let own = attempt.engine().id;
                let has_other = router::has_other_engine(&self.pool, &self.candidates, &open.request, own, now);
                if has_other || silence == Silence::Lost {
                    open.request.note_loss(!has_other);
                    self.retry(job, Fault::Lost, !has_other, now);
                }
            }
            _ => {}
        }
    }
}

fn adapter_id(adapter: impl ToString) -> AdapterId {
    AdapterId::new(&adapter.to_string(), "")
}

impl Router for Gateway {
    fn scrape_interval(&self) -> Option<Duration> {
        Some(SCRAPE_INTERVAL)
    }

    fn handle_arrival(&mut self, job: Job) {
        if self.open.len() >= self.cap {
            return self.decisions.push((job.id, Decision::Refuse));
        }
        let adapter = job.adapter.map(adapter_id);
        let is_streamed = self.is_streamed && self.unstreamed_tenant != Some(job.tenant);
        let mut request = Request {
            tier: self.tenant_tiers.get(job.tenant as usize).copied().unwrap_or(self.tier),
            tenant: TenantId(job.tenant.into()),
            adapter,
            is_streamed,
            can_always_stop: !is_streamed,
            splitting: self.splitting(&job),
            ..Request::new(job.demand, job.at)
        };
        // A cap is a yardstick, so it gets no help from what we learn of clients.
        if self.cap == usize::MAX {
            self.pool.fit_to_client(&mut request, CLIENT, job.at);
        }
        let open = Open {
            request,
            arrived: job.at,
            adapter,
            failures: Failures::default(),
            has_output: false,
            ttft_forecast: Duration::ZERO,
            ticket: None,
            attempt: None,
            second_leg: None,
            lease: None,
        };
        self.retry_credit.note_request(open.request.tenant, RetryPolicy::default());
        self.jobs.resize_with(job.id, || None);
        self.jobs.push(Some(Box::new(open)));
        self.open.insert(job.id);
        self.admit(job.id, job.at);
    }

    fn handle_token(&mut self, job: JobId, tokens: u64, now: Time) {
        let open = self.job(job);
        if !open.request.is_streamed {
            return;
        }
        open.has_output = true;
        if let Some(lease) = open.lease.take() {
            lease.release();
        }
        open.attempt.as_mut().expect("a token comes from an attempt").handle_event(tokens, now);
    }

    fn handle_end(&mut self, job: JobId, end: End, now: Time) {
        match end {
            End::Failed(fault) => self.retry(job, fault, false, now),
            End::Prefilled => {
                let open = self.job(job);
                open.lease = open.attempt.take().map(|attempt| attempt.hand_over(None, now));
                let attempt = open.second_leg.take().expect("a prefill has a second leg").begin(now);
                self.send(job, attempt, Leg::Decode);
            }
            End::Completed { output_tokens, cached_tokens } => {
                let usage = Usage { output_tokens, cached_tokens };
                self.close(job).attempt.expect("an answer comes from an attempt").complete(Some(usage), now);
            }
            End::Left => {
                let open = self.close(job);
                self.pool.timeouts.note_departure(CLIENT, now - open.arrived, open.has_output, now);
                if let Some(lease) = open.lease {
                    lease.release();
                }
                if let Some(ticket) = open.ticket {
                    self.queue.handle_cancel(ticket);
                }
                if let Some(attempt) = open.attempt
                    && !open.has_output
                {
                    attempt.abandon(now);
                }
            }
        }
    }

    fn handle_scrape(&mut self, servers: &[Server], now: Time) {
        for (candidate, server) in self.candidates.iter_mut().zip(servers) {
            let stats = server.engine().stats();
            let scrape = Scrape {
                running: stats.running as u64,
                waiting: stats.waiting as u64,
                kv_usage: stats.kv_usage,
                prefill_tokens_total: Some(stats.prefix_queries - stats.prefix_hits - stats.fetched_tokens),
                tokens_total: Some(stats.prompt_tokens + stats.generation_tokens),
                running_adapters: server.engine().running_adapters().map(adapter_id).collect(),
            };
            candidate.handle_scrape(&scrape, now);
            // This one sickness is in the metrics.
            let is_asleep = server.sickness == Some(Sickness::Asleep);
            if candidate.is_unresponsive != is_asleep {
                candidate.is_unresponsive = is_asleep;
                candidate.set_healthy(!is_asleep, now);
            }
        }
    }

    fn handle_kv_events(&mut self, replica: usize, events: &[Event]) {
        let (mirror, sequence) = &mut self.mirrors[replica];
        *sequence += 1;
        mirror.handle_batch(*sequence, events, &self.candidates[replica].prefixes).expect("no batch is lost");
    }

    fn handle_health(&mut self, replica: usize, healthy: bool, now: Time) {
        self.candidates[replica].set_healthy(healthy, now);
    }

    fn poll(&mut self, now: Time) -> Vec<(JobId, Decision)> {
        if now >= self.next_review {
            self.next_review = now + review::INTERVAL;
            self.review.run(&self.pool, &mut Vec::from_iter(&mut self.candidates), now);
            for job in Vec::from_iter(self.open.iter().copied()) {
                self.check_room(job, now);
                if self.open.contains(&job) {
                    self.look_at_silence(job, now);
                }
            }
        }
        if self.is_woken.swap(false, Relaxed) || self.queue.next_deadline().is_some_and(|due| due <= now) {
            for (job, outcome) in self.queue.poll(&self.candidates, now) {
                self.settle(job, outcome.ok());
            }
        }
        std::mem::take(&mut self.decisions)
    }

    fn next_deadline(&self) -> Option<Time> {
        let next_gossip = self.gossip.as_ref().map(Gossip::next_poll);
        [Some(self.next_review), self.queue.next_deadline(), next_gossip].into_iter().flatten().min()
    }

    fn start_gossip(&mut self, id: SenderId, now: Time) {
        // The world asks after every event whether the gossip is due.
        self.gossip = Some(Gossip::new(id, Arc::clone(&self.pool), || {}, now));
    }

    fn poll_gossip(&mut self, now: Time) -> Option<Bulletin> {
        let gossip = self.gossip.as_mut()?;
        if gossip.is_due(now) { gossip.poll(&self.candidates, now) } else { None }
    }

    fn handle_bulletins(&mut self, bulletins: &[Arc<Bulletin>], now: Time) -> Duration {
        match &mut self.gossip {
            Some(gossip) => gossip.handle_bulletins(bulletins.iter().map(Arc::as_ref), now),
            None => Duration::ZERO,
        }
    }

    fn stop_gossip(&mut self) {
        self.gossip = None;
    }

    fn ttft_forecast(&self, job: JobId) -> Duration {
        self.jobs[job].as_ref().expect("the job is open").ttft_forecast
    }

    fn needs(&self) -> [Need; 2] {
        Role::ALL.map(|role| self.review.sizing.need(role))
    }

    fn holds_nothing(&self) -> bool {
        self.queue.is_empty() && self.candidates.iter().all(|c| c.engine.ledger.load() == Load::default())
    }
}
