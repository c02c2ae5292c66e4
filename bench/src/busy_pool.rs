//! The pool in which routing is timed: 64 replicas that are kept busy.

use std::collections::VecDeque;
use std::sync::Arc;

use scheduler::Scheduler;
use scheduler::Time;
use scheduler::attempt::Attempt;
use scheduler::candidate::Candidate;
use scheduler::engine::{Capacity, Engine};
use scheduler::request::{Request, Tier};
use scheduler::router::{self, Admission};
use scheduler::scrape::Scrape;

use crate::study::{Job, Limits};

const REPLICAS: usize = 64;
const CAPACITY: Capacity = Capacity { kv_tokens: 440_000, block_size: 16 };

pub struct BusyPool {
    pool: Arc<Scheduler>,
    candidates: Vec<Candidate>,
}

impl BusyPool {
    pub fn new(now: Time) -> Self {
        let candidate = |index| Candidate::new(Engine::new(format!("replica-{index}")), Some(CAPACITY));
        let mut busy = Self { pool: Scheduler::new(|| {}), candidates: (0..REPLICAS).map(candidate).collect() };
        for turn in 0..REPLICAS {
            busy.scrape(turn, now);
        }
        busy
    }

    /// Scrapes the replica whose turn it is.
    pub fn scrape(&mut self, turn: usize, now: Time) {
        self.candidates[turn % REPLICAS].handle_scrape(&Scrape::default(), now);
    }

    pub fn admit(&self, request: &Request, now: Time) -> Admission {
        router::admit(&self.pool, &self.candidates, request, now)
    }
}

pub fn request(request: &loadgen::workload::Request, tier: Tier, now: Time) -> Request {
    Request { tier, ..Request::new(Job::new(0, request, Limits::Reached).0.demand, now) }
}

/// Starts an admitted request's decoding, and ends the oldest of `running` beyond `most`.
pub fn keep_running(running: &mut VecDeque<Attempt>, most: usize, admission: Admission, now: Time) {
    let Admission::Granted(mut grant) = admission else { unreachable!("the pool has room for all that run") };
    grant.attempt.handle_event(1, now);
    running.push_back(grant.attempt);
    running.drain(..running.len().saturating_sub(most));
}
