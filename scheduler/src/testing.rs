//! What the crate's tests share.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use crate::blocks::hash_tokens;
use crate::candidate::Candidate;
use crate::demand::{Demand, Prompt};
use crate::engine::{Capacity, Engine};
use crate::request::{Request, Targets, Tier};
use crate::review::Review;
use crate::router::{Admission, Grant, admit};
use crate::scheduler::Scheduler;

pub const INTERACTIVE: Tier =
    Tier { priority: 10, ttft: Some(ms(400)), tpot: Some(ms(50)), max_queue: None, yields_to: None };
pub const BACKGROUND: Tier =
    Tier { priority: 0, ttft: None, tpot: None, max_queue: None, yields_to: Some(Targets { ttft: None, tpot: None }) };
pub const CAPACITY: Capacity = Capacity { kv_tokens: 100_000, block_size: 16 };

pub const fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

pub fn prompt(tokens: impl IntoIterator<Item = u32>) -> Prompt {
    let tokens: Vec<u32> = tokens.into_iter().collect();
    Prompt { tokens: tokens.len() as u32, hashes: hash_tokens(0, &tokens).collect() }
}

/// The request arrives at time zero, and is expected to produce 300 tokens.
pub fn request(tokens: Range<u32>) -> Request {
    Request::new(Demand { prompts: vec![prompt(tokens)], choices: 1, output_limit: None }, ms(0))
}

pub fn fleet(size: usize) -> Vec<Candidate> {
    (0..size).map(|index| Candidate::new(Engine::new(format!("engine-{index}")), Some(CAPACITY))).collect()
}

pub fn pool() -> Arc<Scheduler> {
    Scheduler::new(|| {})
}

#[track_caller]
pub fn granted(pool: &Arc<Scheduler>, fleet: &[Candidate], request: &Request) -> Grant {
    match admit(pool, fleet, request, request.since) {
        Admission::Granted(grant) => grant,
        Admission::Wait => panic!("told to wait"),
        Admission::Refused(refusal) => panic!("{refusal:?}"),
    }
}

/// One review, with nothing known from before.
pub fn review(pool: &Scheduler, fleet: &mut [Candidate], now: Duration) {
    Review::default().run(pool, &mut Vec::from_iter(fleet), now);
}
