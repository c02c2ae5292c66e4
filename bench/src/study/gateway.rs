//! Expediter's router, admission and queue, wired as the shards and the poller wire them.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use ahash::AHashMap;
use loadgen::engine::{self, Engine};
use scheduler::Time;
use scheduler::adapters::AdapterId;
use scheduler::health;
use scheduler::ledger::{Charge, Load, Usage};
use scheduler::pool::Pool;
use scheduler::queue::Queue;
use scheduler::replica::{Candidate, Replica};
use scheduler::request::{Request, TenantId, Tier};
use scheduler::router::{self, Admission, Grant};
use scheduler::scrape::Scrape;

use super::job::{Job, JobId};
use super::world::{Decision, Router, capacity_of};

const SCRAPE_INTERVAL: Duration = Duration::from_millis(500);
const MAX_TICKETS: usize = 10_000;

pub struct Gateway {
    tier: Tier,
    pool: Arc<Pool>,
    candidates: Vec<Candidate>,
    joined: Option<(usize, Time)>,
    queue: Queue<Job>,
    is_woken: Arc<AtomicBool>,
    charges: AHashMap<JobId, Charge>,
    decisions: Vec<Decision>,
}

impl Gateway {
    pub fn new(tier: Tier, engines: &[engine::Config]) -> Self {
        let is_woken = Arc::new(AtomicBool::new(false));
        let flag = Arc::clone(&is_woken);
        let pool = Pool::new(move || flag.store(true, Relaxed));
        let candidate = |(index, config): (usize, &engine::Config)| Candidate {
            adapter_slots: Some(config.max_loras as u32),
            ..Candidate::new(Replica::new(format!("replica-{index}")), Some(capacity_of(config)))
        };
        Self {
            tier,
            candidates: engines.iter().enumerate().map(candidate).collect(),
            joined: None,
            queue: Queue::new(Arc::clone(&pool), MAX_TICKETS),
            pool,
            is_woken,
            charges: AHashMap::new(),
            decisions: Vec::new(),
        }
    }

    fn settle(&mut self, job: &Job, grant: Option<Grant>) {
        let replica = grant.map(|grant| {
            let is_chosen = |candidate: &Candidate| candidate.replica.id == grant.charge.replica().id;
            let index = self.candidates.iter().position(is_chosen).expect("grants are for candidates");
            // The engine model charges for the load when the adapter takes a slot.
            self.candidates[index].adapters.extend(job.adapter.filter(|_| grant.must_load_adapter).map(adapter_id));
            self.charges.insert(job.id, grant.charge);
            index
        });
        self.decisions.push(Decision { job: job.id, replica });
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
        let request = Request {
            tier: self.tier,
            tenant: TenantId(job.tenant.into()),
            adapter: job.adapter.map(adapter_id),
            ..Request::new(Arc::clone(&job.demand), job.at)
        };
        match router::admit(&self.pool, &self.candidates, &request, job.at) {
            Admission::Granted(grant) => self.settle(&job, Some(grant)),
            Admission::Refused(_) => self.settle(&job, None),
            Admission::Wait => {
                let now = job.at;
                self.queue.handle_ticket(request, job, &self.candidates, now);
            }
        }
    }

    fn handle_first_token(&mut self, job: JobId, now: Time) {
        self.charges.get_mut(&job).expect("a running job has a charge").handle_first_token(now);
    }

    fn handle_end(&mut self, job: JobId, output_tokens: u64, now: Time) {
        // As on a default vLLM, the engine does not report its cached tokens.
        let usage = Usage { output_tokens, cached_tokens: None };
        self.charges.remove(&job).expect("a running job has a charge").finish(usage, now);
    }

    fn handle_scrape(&mut self, engines: &[Engine], now: Time) {
        for (candidate, engine) in self.candidates.iter_mut().zip(engines) {
            let stats = engine.stats();
            let scrape = Scrape {
                running: stats.running as u64,
                waiting: stats.waiting as u64,
                kv_usage: stats.kv_usage,
                prefill_tokens_total: Some(stats.prefix_queries - stats.prefix_hits),
                running_adapters: engine.running_adapters().map(adapter_id).collect(),
            };
            candidate.handle_scrape(&scrape, now);
        }
        if let Some((replica, at)) = self.joined {
            self.candidates[replica].ramp = health::ramp_after(now - at);
        }
    }

    fn handle_health(&mut self, replica: usize, healthy: bool, now: Time) {
        self.candidates[replica].healthy = healthy;
        self.joined = healthy.then_some((replica, now));
    }

    fn poll(&mut self, now: Time) -> Vec<Decision> {
        if self.is_woken.swap(false, Relaxed) || self.queue.next_deadline().is_some_and(|due| due <= now) {
            for (job, outcome) in self.queue.poll(&self.candidates, now) {
                self.settle(&job, outcome.ok());
            }
        }
        std::mem::take(&mut self.decisions)
    }

    fn next_deadline(&self) -> Option<Time> {
        self.queue.next_deadline()
    }

    fn holds_nothing(&self) -> bool {
        self.queue.is_empty() && self.candidates.iter().all(|c| c.replica.ledger.load() == Load::default())
    }
}
