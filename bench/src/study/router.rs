//! What the world asks of a gateway, whichever rule it follows.

use std::sync::Arc;
use std::time::Duration;

use loadgen::engine::{self, Server};
use scheduler::Time;
use scheduler::engine::Capacity;
use scheduler::gossip::{Bulletin, SenderId};
use scheduler::kv_events::Event;
use scheduler::retry::Fault;
use scheduler::sizing::Need;

use super::job::{Job, JobId};

/// It sees its own requests and, at each scrape, the engines' published metrics.
pub trait Router {
    fn scrape_interval(&self) -> Option<Duration>;
    fn handle_arrival(&mut self, job: Job);
    /// `tokens` is how many the job has had, this one included.
    fn handle_token(&mut self, job: JobId, tokens: u64, now: Time);
    fn handle_end(&mut self, job: JobId, end: End, now: Time);
    fn handle_scrape(&mut self, servers: &[Server], now: Time);
    fn handle_kv_events(&mut self, _replica: usize, _events: &[Event]) {}

    fn handle_health(&mut self, replica: usize, healthy: bool, now: Time);
    fn poll(&mut self, now: Time) -> Vec<(JobId, Decision)>;
    fn next_deadline(&self) -> Option<Time>;
    /// A router that can gossip does so from now on.
    fn start_gossip(&mut self, _id: SenderId, _now: Time) {}

    /// The bulletin to send, if one is due.
    fn poll_gossip(&mut self, _now: Time) -> Option<Bulletin> {
        None
    }

    /// Says how long it rests before it reads more.
    fn handle_bulletins(&mut self, _bulletins: &[Arc<Bulletin>], _now: Time) -> Duration {
        Duration::ZERO
    }

    /// It sends nothing more.
    fn stop_gossip(&mut self) {}

    /// For the job's present attempt, if the router makes forecasts.
    fn ttft_forecast(&self, _job: JobId) -> Duration {
        Duration::ZERO
    }
    /// By role, if the router says.
    fn needs(&self) -> [Need; 2] {
        Default::default()
    }
    /// Whether every reservation has returned.
    fn holds_nothing(&self) -> bool;
}

#[derive(Clone, Copy)]
pub enum End {
    Completed {
        output_tokens: u64,
        /// A default vLLM does not report them.
        cached_tokens: Option<u64>,
    },
    /// The first leg of a split request is over.
    Prefilled,
    /// Its replica failed. The router decides what comes next.
    Failed(Fault),
    /// Its client has given up.
    Left,
}

#[derive(Clone, Copy)]
pub enum Decision {
    Send(usize, engine::Leg),
    /// From the replica that it is on. Another decision follows.
    Withdraw,
    Refuse,
    Fail,
}

pub fn capacity_of(config: &engine::Config) -> Capacity {
    Capacity { kv_tokens: config.kv_tokens as u64, block_size: config.block_size as u32 }
}
